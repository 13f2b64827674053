"""Writing the shard format, a layer at a time, so that a kill costs at most one layer."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import xxhash

from . import card, mlxlm, report
from .errors import Damaged, ShardError, explain
from .files import (
    PARTIAL,
    atomic,
    checksum,
    folder_size,
    read_state,
    require_disk,
    write_bytes,
    write_json,
)
from .formats import manifest
from .formats.arrays import as_bytes, filled, placeholder, set_cache_limit
from .formats.catalog import BLOCK, Blob, Extent, Layer, Layout, Quantization
from .formats.counts import Counts
from .formats.manifest import Manifest, Place, TrunkFile
from .formats.tensorfile import PAGE, Spec, make_header
from .power import awake
from .recipe import Blueprint, Recipe, convert, requantize
from .sources.checkpoint import Checkpoint
from .sources.folder import INDEX, JOURNAL, PROFILE, Source
from .sources.local_files import LocalFiles
from .sources.trunk import read_trunk

# The source's copies of these describe the source.
_NOT_COPIED = {INDEX, manifest.NAME, "config.json", "README.md", "hf_quant_config.json", PROFILE}


def shard(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    bits: int | None = None,
    experts_per_shard: int = 1,
    *,
    revision: str | None = None,
    expert_bits: int | None = None,
    cold_bits: int | None = None,
    cold_share: float = 0.5,
    bake: str | None = None,
    keep: float = 0.5,
    profile: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Split `source`, a folder, GGUF file or hub repository, into `out`, and return that.

    Calling it again resumes an interrupted split, and repairs a damaged one. `profile` names a
    profile file to ship and to choose experts by; the source's own is the default.
    """
    try:
        recipe = Recipe(bits, experts_per_shard, expert_bits, cold_bits, cold_share, bake, keep)
        checkpoint = Checkpoint(source, revision, trust_remote_code)
        path = Path(profile).expanduser() if profile else checkpoint.source.folder / PROFILE
        counts = None
        if profile or path.exists():
            shape = Blueprint(checkpoint, Recipe())
            counts = Counts.load(path, shape.structure, shape.shape)
        return split(checkpoint, Path(out).expanduser(), recipe, counts)
    except OSError as error:
        raise ShardError(explain(error)) from error


def split(
    checkpoint: Checkpoint,
    out: Path,
    recipe: Recipe,
    counts: Counts | None = None,
    wait: bool = False,
) -> Path:
    """With `wait`, another process that is writing the same shards is waited for."""
    plan = Blueprint(checkpoint, recipe, counts)
    if recipe.ranks and (out / PROFILE).exists() and _recipe_in(out) not in plan.recipes:
        # The profile has learned more since this build began, and now ranks experts otherwise.
        with contextlib.suppress(ShardError):
            counts = Counts.load(out / PROFILE, plan.structure, plan.shape)
            plan = Blueprint(checkpoint, recipe, counts)
            report.inform(f"Keeping the choice of experts that {out} was begun with.")
    plan.drop_model()
    if out.is_file():
        raise ShardError(f"{out} is a file. Name a new or empty folder for the shards.")
    with _locked(out, wait) as waited, awake():
        _check_folder(out, plan.recipes)
        if not (waited and (out / manifest.NAME).exists()):
            _split(checkpoint, out, recipe, counts, plan)
    return out


@contextlib.contextmanager
def _locked(out: Path, wait: bool) -> Iterator[bool]:
    """Locks the folder itself, which outlasts any file in it. Yields whether it had to wait."""
    new, waited = not out.exists(), False
    out.mkdir(parents=True, exist_ok=True)
    fd = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise ShardError(
                    f"Another process is writing {out}. Wait for it to finish."
                ) from None
            report.warn("Waiting for another process that is sharding the same model.")
            fcntl.flock(fd, fcntl.LOCK_EX)
            waited = True
        except OSError:
            pass  # NFS can't lock a folder. Every file is still written atomically.
        yield waited
    finally:
        if new:
            with contextlib.suppress(OSError):
                out.rmdir()  # Only if it is still empty.
        os.close(fd)


def _split(
    checkpoint: Checkpoint, out: Path, recipe: Recipe, counts: Counts | None, plan: Blueprint
) -> None:
    if recipe.ranks and counts and counts.vital is None:
        report.warn(
            "This profile doesn't mark the rare experts that the model can't do without, so the "
            "build may be ruined. Use one from `mep calibrate`, and check with `mep eval`."
        )
    if not any(re.search(r"token|vocab|\.model$", name) for name in checkpoint.source.names):
        report.warn(
            f"{checkpoint.source.name} has no tokenizer files. Copy them into {out} afterwards, "
            "or the shards won't load."
        )
    headers = PAGE * sum(1 for _ in plan.experts()) // recipe.experts_per_shard
    require_disk(out, plan.trunk_bytes + plan.expert_bytes + headers - folder_size(out))
    checkpoint.source.download(checkpoint.files)
    journal, doubtful = out / JOURNAL, _recipe_in(out) not in (None, plan.recipes[0])
    previous = set_cache_limit(0)
    try:
        splitter = (_GgufSplitter if checkpoint.gguf else _Splitter)(
            checkpoint, out, recipe, counts
        )
        if doubtful and not splitter.has_same_weights():
            raise ShardError(
                f"{out} holds shards of another model. Name another folder, or remove that one."
            )
        write_json(journal / "recipe.json", {"version": 1, "recipe": plan.recipes[0]})
        if counts and counts.uses:
            counts.save(out / PROFILE)
        for leftover in out.rglob(f".*{PARTIAL}"):
            leftover.unlink()
        splitter.run()
        shutil.rmtree(journal)
    finally:
        set_cache_limit(previous)


def _recipe_in(out: Path) -> str | None:
    state = read_state(out / JOURNAL / "recipe.json") or read_state(out / manifest.NAME)
    return state.get("recipe") if state else None


def _check_folder(out: Path, recipes: list[str]) -> None:
    found, elsewhere = _recipe_in(out), "Name another folder, or remove that one."
    if found not in (None, *recipes):
        raise ShardError(
            f"{out} holds shards of another model or copy of it, or made with other options. "
            + elsewhere
        )
    names = sorted(os.listdir(out)) if out.exists() else []
    others = [n for n in names if n not in (JOURNAL, ".DS_Store") and not n.startswith("._")]
    if not found and manifest.TRUNK in others:
        raise ShardError(f"{out} holds shards whose manifest can't be read. {elsewhere}")
    if not found and others:
        raise ShardError(f"{out} holds other files, such as {others[0]}. Name an empty folder.")


class _Splitter:
    def __init__(self, checkpoint: Checkpoint, out: Path, recipe: Recipe, counts: Counts | None):
        self.checkpoint, self.out = checkpoint, out
        self.per_shard = recipe.experts_per_shard
        self.inputs = LocalFiles(checkpoint.source, keep_open=False)
        self.outputs = LocalFiles(Source(out), keep_open=False)
        self.plan = Blueprint(checkpoint, recipe, counts, self._source_weights())
        # From here on each array has one owner, so that it is freed once it is written.
        self.trunk = mlxlm.parameters(self.plan.model)
        self.trunk = {spec.name: self.trunk[spec.name] for spec in self.plan.trunk}
        del self.plan.model
        try:
            self.finished = Manifest.load(out) if (out / manifest.NAME).exists() else None
        except ShardError:
            self.finished = None

    def _source_weights(self) -> mlxlm.Weights:
        if self.checkpoint.manifest:
            return read_trunk(self.checkpoint.manifest, self.inputs.read)
        return mlxlm.load_weights(self.checkpoint.source, self.checkpoint.files)

    def has_same_weights(self) -> bool:
        """Version 1 knew files by their sizes and times alone, so one expert is compared."""
        for index, layer in enumerate(self.plan.layers):
            for expert, place in enumerate(self._resume(index) or []):
                if place and (layout := layer.layouts[expert]):
                    arrays = self._expert(index, expert)
                    return place.checksum == checksum(
                        as_bytes(arrays[s.name]) for s in layout.tensors
                    )
        return True

    def run(self) -> None:
        plan, source = self.plan, self.checkpoint.source
        total, done = plan.trunk_bytes + plan.expert_bytes, 0
        places = []
        for index, layer in enumerate(plan.layers):
            report.progress("Sharding", done, total, "bytes")
            row = self._resume(index)
            if row is None:
                row = self._write_layer(index, layer)
                write_json(self.out / JOURNAL / f"{index}.json", {"version": 1, "places": row})
            plan.stacks[index] = {}
            places.append(row)
            done += sum(layout.nbytes for layout in layer.layouts if layout)
        trunk = self._write_trunk()
        origin = {"name": source.short_name, "revision": source.revision}
        if self.checkpoint.manifest:
            origin = self.checkpoint.manifest.source
        result = Manifest(
            origin, plan.recipes[0], plan.trunk, trunk, plan.layers, places, plan.lossy
        )
        for name in sorted({*source.small_files()} - _NOT_COPIED | {"config.json"}):
            if (source.folder / name).is_file():
                data = (source.folder / name).read_bytes()
                data = mlxlm.config_bytes(plan.config) if name == "config.json" else data
                write_bytes(self.out / name, data)
                result.companions[name] = checksum([data])
        write_bytes(self.out / "README.md", card.render(result, source.folder).encode())
        result.save(self.out)
        report.progress("Sharding", total, total, "bytes")

    def _resume(self, index: int) -> list[Place | None] | None:
        """The layer's places, if an earlier run wrote it and it is still sound."""
        if state := read_state(self.out / JOURNAL / f"{index}.json"):
            row = [Place(*place) if place else None for place in state["places"]]
        elif self.finished:
            row = self.finished.places[index]
        else:
            return None
        try:
            for place, layout in zip(row, self.plan.layers[index].layouts):
                if place and layout:
                    blob = Blob([Extent(place.file, place.offset, layout.nbytes)], place.checksum)
                    self.outputs.read(blob, [memoryview(bytearray(layout.nbytes))])
        except Damaged:
            return None
        return row

    def _expert(self, index: int, expert: int) -> mlxlm.Weights:
        old, new = self.plan.originals[index][expert], self.plan.layers[index].layouts[expert]
        assert old and new
        return convert(self._source_expert(index, expert, old), old, new)

    def _source_expert(self, index: int, expert: int, old: Layout) -> mlxlm.Weights:
        if self.checkpoint.manifest:
            data = memoryview(bytearray(old.nbytes))
            self.inputs.read(self.checkpoint.manifest.expert(index, expert), [data])
            arrays, offset = {}, 0
            for spec in old.tensors:
                arrays[spec.name] = filled(spec, data[offset : offset + spec.nbytes])
                offset += spec.nbytes
                if self.plan.quantizes:
                    arrays[spec.name] = arrays[spec.name].astype(
                        self.plan.stacks[index][spec.name].dtype
                    )
            return arrays
        stacks = self.plan.stacks[index]
        for stack in stacks.values():
            mx.eval(stack)  # One at a time, and for a layer's first expert only.
        return {name: stack[expert] for name, stack in stacks.items()}

    def _write_layer(self, index: int, layer: Layer) -> list[Place | None]:
        present = [(e, layout) for e, layout in enumerate(layer.layouts) if layout]
        places: list[Place | None] = [None] * layer.num_experts
        number = self._number(index)
        for start in range(0, len(present), self.per_shard):
            group = present[start : start + self.per_shard]
            name = f"experts/{number}/{group[0][0]}.safetensors"
            with atomic(self.out / name, durable=False) as file:
                file.write(
                    make_header(
                        Spec(f"{expert}.{spec.name}", spec.dtype, spec.shape)
                        for expert, layout in group
                        for spec in layout.tensors
                    )
                )
                for expert, layout in group:
                    arrays = self._expert(index, expert)
                    parts = [_checked_bytes(arrays[spec.name], spec) for spec in layout.tensors]
                    places[expert] = Place(name, file.tell(), checksum(parts))
                    file.writelines(parts)
        return places

    def _number(self, index: int) -> int:
        """The model's own number for the layer, where every MoE layer has a different one."""
        numbers = [re.findall(r"\.(\d+)(?:\.|$)", layer.path)[:1] for layer in self.plan.layers]
        unique = len({number[0] for number in numbers if number}) == len(numbers)
        return int(numbers[index][0]) if unique else index

    def _write_trunk(self) -> TrunkFile:
        header = make_header(self.plan.trunk)
        digests: list[xxhash.xxh3_64] = []
        with atomic(self.out / manifest.TRUNK) as file:

            def write(data: memoryview) -> None:
                while data:
                    room = BLOCK - file.tell() % BLOCK
                    if room == BLOCK:
                        digests.append(xxhash.xxh3_64())
                    digests[-1].update(data[:room])
                    file.write(data[:room])
                    data = data[room:]

            write(memoryview(header))
            for spec in self.plan.trunk:
                for data in self._trunk_bytes(spec):
                    write(data)
        return TrunkFile(manifest.TRUNK, len(header), [digest.hexdigest() for digest in digests])

    def _trunk_bytes(self, spec: Spec) -> Iterator[memoryview]:
        yield _checked_bytes(self.trunk.pop(spec.name), spec)


class _GgufSplitter(_Splitter):
    """GGUF has no lazy arrays. The plan is all placeholders, and weights are read as needed."""

    def __init__(self, checkpoint: Checkpoint, out: Path, recipe: Recipe, counts: Counts | None):
        super().__init__(checkpoint, out, recipe, counts)
        assert checkpoint.gguf
        self._weights = checkpoint.gguf
        self._stored = {spec.name: spec for spec in checkpoint.specs}
        self._waiting: dict[str, bytearray] = {}  # Scales and biases, which follow all the weights.

    def _source_weights(self) -> mlxlm.Weights:
        return {}

    def _source_expert(self, index: int, expert: int, old: Layout) -> mlxlm.Weights:
        return self._weights.expert(self.plan.layers[index].path, expert, self.inputs.read)

    def _trunk_bytes(self, spec: Spec) -> Iterator[memoryview]:
        if spec.name in self._waiting:
            yield memoryview(self._waiting.pop(spec.name))
            return
        module, stored, changed = spec.name.removesuffix(".weight"), self._stored[spec.name], {}
        if spec != stored:  # --bits quantises it.
            width, groups = stored.shape[-1], self.trunk[f"{module}.scales"].shape[-1]
            changed[module] = Quantization(width // groups, 32 * spec.shape[-1] // width, "affine")
        for chunk in self._weights.chunks(spec.name, self.inputs.read):
            arrays = requantize(chunk, {}, changed)
            yield as_bytes(arrays.pop(spec.name))
            for name, array in arrays.items():
                self._waiting.setdefault(name, bytearray()).extend(as_bytes(array))


def _checked_bytes(array: mx.array, spec: Spec) -> memoryview:
    wanted = placeholder(spec)
    assert (array.shape, array.dtype) == (wanted.shape, wanted.dtype), spec
    return as_bytes(array)

"""Writing a blueprint's shards, a layer at a time, so that a kill costs at most one layer."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import xxhash

from . import card, companions, mlxlm, report
from .errors import Damaged, ShardError
from .files import atomic, checksum, read_state, write_bytes, write_json
from .formats import manifest
from .formats.arrays import as_bytes, dtype_of, filled, placeholder
from .formats.catalog import BLOCK, Blob, Extent, Layer, Layout, Quantization
from .formats.counts import Counts
from .formats.manifest import Manifest, Place, TrunkFile
from .formats.tensorfile import Spec, make_header
from .formats.tower import write_tower
from .recipe import Blueprint, Recipe, convert, requantize
from .sources.checkpoint import Checkpoint
from .sources.folder import JOURNAL, Source
from .sources.local_files import LocalFiles
from .sources.trunk import read_trunk


def write_shards(checkpoint: Checkpoint, out: Path, recipe: Recipe, counts: Counts | None) -> None:
    """The checkpoint's files must be local, and `out` locked. Sound layers there are kept."""
    (_GgufWriter if checkpoint.gguf else _Writer)(checkpoint, out, recipe, counts).run()


class _Writer:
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
        result = Manifest(origin, plan.recipe, plan.trunk, trunk, plan.layers, places, plan.lossy)
        if tower := self.checkpoint.tower:
            result.tower = write_tower(tower, self.out, self.inputs.read)
        result.companions = self._write_companions()
        result.profile = self.finished.profile if self.finished else None
        card.write(self.out, result, source.folder, self.finished)
        result.save(self.out)
        report.progress("Sharding", total, total, "bytes")

    def _write_companions(self) -> dict[str, str]:
        """Returns their checksums. Licences have none, since they are the publisher's to edit."""
        source, checksums = self.checkpoint.source.folder, {}
        for name in companions.licences(source):
            if not (self.out / name).exists():
                write_bytes(self.out / name, (source / name).read_bytes())
        changed = self.finished.changed_companions(self.out) if self.finished else []
        for name in companions.needed(source):
            path, data = self.out / name, (source / name).read_bytes()
            data = mlxlm.config_bytes(self.plan.config) if name == "config.json" else data
            if name in changed and path.is_file():
                _set_aside(path)
            write_bytes(path, data)
            checksums[name] = checksum([data])
        return checksums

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


class _GgufWriter(_Writer):
    """GGUF has no lazy arrays. The plan is all placeholders, and weights are read as needed."""

    def __init__(self, checkpoint: Checkpoint, out: Path, recipe: Recipe, counts: Counts | None):
        super().__init__(checkpoint, out, recipe, counts)
        assert checkpoint.gguf
        self._weights = checkpoint.gguf
        self._weights.check_fixed(self.inputs.read)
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
        if spec.shape != stored.shape:  # --bits quantises it.
            width, groups = stored.shape[-1], self.trunk[f"{module}.scales"].shape[-1]
            changed[module] = Quantization(width // groups, 32 * spec.shape[-1] // width, "affine")
        for chunk in self._weights.chunks(spec.name, self.inputs.read):
            arrays = requantize(chunk, {}, changed)
            yield as_bytes(arrays.pop(spec.name).astype(dtype_of(spec)))
            for name, array in arrays.items():
                self._waiting.setdefault(name, bytearray()).extend(as_bytes(array))


def _set_aside(path: Path) -> None:
    """An edit can't be told from damage, so the file is repaired and the changed one is kept."""
    names = (path.with_name(f"{path.name}.changed-{number}") for number in itertools.count(1))
    aside = path.rename(next(name for name in names if not name.exists()))
    report.warn(f"{path} had changed, and is restored. The changed one is now {aside.name}.")


def _checked_bytes(array: mx.array, spec: Spec) -> memoryview:
    wanted = placeholder(spec)
    assert (array.shape, array.dtype) == (wanted.shape, wanted.dtype), spec
    return as_bytes(array)

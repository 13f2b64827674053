"""A model's vision tower. It stays on disk, and a picture passes through it a block at a time."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub import constants

from shard_tools import mlxlm, report
from shard_tools.files import fingerprint, saving
from shard_tools.formats.arrays import dtype_of, filled
from shard_tools.formats.tensorfile import Spec
from shard_tools.routers import module_at

from ...backends import stand_ins
from ...errors import Cancelled, PagerError, TowerNotHere
from ...pictures import DECODING_BYTES, NEEDS_EXTRA, Picture, Placed
from ...storage.download import pull
from ...storage.store import Store
from .family import Config, Family
from .gemma import Gemma
from .qwen import Qwen

if TYPE_CHECKING:
    from ..spec import ModelSpec

FAMILIES: dict[str, type[Family]] = {"qwen3_5_moe": Qwen, "gemma4": Gemma}
PROGRESS = "Looking at the picture"
MB = 10**6
ROWS = 1024  # Patches that go through an MLP, or a fused attention, at once.
SCORES = 2**22  # That attention holds at once, where no kernel fuses it.
# Arrays of the tower's width that a block holds, in its own type and as many again in float32.
ARRAYS = 8


class Tower:
    """It holds no weights between pictures. Any thread may call it, and one at a time `encode`."""

    def __init__(self, spec: "ModelSpec"):
        self._checkpoint, self._system, self._name = spec.original, spec.system, spec.name
        self._catalog, self._options = spec.whole_catalog, spec.options
        self._tensors, self._fetching = spec.original.tower, threading.Lock()

    @property
    def absent(self) -> str | None:
        """Why this model has no tower that mep can run, if so."""
        checkpoint, blind = self._checkpoint, f"{self._name} can't see pictures"
        if checkpoint.config["model_type"] not in FAMILIES:
            return f"{blind}. Qwen3.6 and Gemma 4 can."
        configured = checkpoint.config.get("vision_config")
        if configured and self._tensors:
            return None
        if configured and checkpoint.manifest:
            return (
                f"{blind}, because its shards have no vision tower. Run `mep shard` on "
                f"{checkpoint.manifest.source['name']} again, or use that model as it is."
            )
        return f"{blind}, because its files have no vision tower. Use the model's MLX version."

    @property
    def problem(self) -> str | None:
        """Why this model can't be shown pictures, if so."""
        return self.absent or (None if importlib.util.find_spec("mlx_vlm") else NEEDS_EXTRA)

    @cached_property
    def family(self) -> Family:
        config = self._checkpoint.config
        try:
            return FAMILIES[config["model_type"]](config, self._processing())
        except KeyError as error:
            raise PagerError(f"The config of {self._name} lacks {error}. Restore it.") from error

    @cached_property
    def identity(self) -> str:
        """Of what decides a picture's features and is no part of the model's own identity."""
        return fingerprint([self.family.processing, [b.checksum for b in self._tensors.values()]])

    @property
    def markers(self) -> tuple[int, int]:
        return self.family.markers

    def place(self, picture: Picture, start: int) -> Placed:
        grid = self.family.grid(picture.width, picture.height)
        return Placed(picture, grid, start, self.family.two_way)

    def fetch(self) -> int:
        """Download what isn't here, and return how many bytes that was."""
        blobs = list(self._tensors.values())
        with self._fetching, closing(self._store()) as store:
            if needed := store.missing(blobs):
                if constants.HF_HUB_OFFLINE:  # As it is in a server of every local model.
                    revision = self._options.revision
                    raise TowerNotHere(
                        f"The part of {self._name} that looks at pictures is not on this machine. "
                        f"Run `mep pull {self._name} --pictures"
                        f"{f' --revision {revision}' if revision else ''}`."
                    )
                report.warn(f"Downloading the vision tower of {store.name}: {report.size(needed)}.")
                with saving("What is fetched"):
                    pull(store, blobs, "Downloading the vision tower")
        return needed

    @staticmethod
    def library_bytes() -> int:
        """What importing mlx-vlm adds. transformers also imports torch, if it is there."""
        if "torch" in sys.modules:
            return 200 * MB
        return 450 * MB if importlib.util.find_spec("torch") else 30 * MB

    def encoding_bytes(self, tokens: int, pixels: int) -> int:
        """A bound on what `encode` holds, for a picture of so many tokens from so many pixels."""
        family, backend = self.family, self._system.backend
        vision, patches = family.vision, tokens * family.merge**2
        itemsize = self._dtype.size
        in_blocks = sum(s.nbytes for s in self._tensors if s.name.startswith(family.blocks))
        block = in_blocks // vision.get("depth", vision.get("num_hidden_layers"))
        weights = sum(spec.nbytes for spec in self._tensors) - in_blocks + 2 * block
        work = patches * ARRAYS * vision["hidden_size"] * (itemsize + 4)
        work += 4 * itemsize * max(ROWS * vision["intermediate_size"], SCORES)
        # The processor's float32 copies of the scaled picture.
        scaled = 6 * 12 * patches * family.patch**2
        arrays = (weights * itemsize // 2 + work) * (2 if backend.frees_late else 1)
        return max(DECODING_BYTES * pixels, scaled + arrays + backend.scratch_bytes(patches))

    def encode(self, placed: Placed, itemsize: int, cancelled: Callable[[], bool]) -> mx.array:
        """Its features, with items of that size. All else is freed when this returns."""
        side, system = self.family.patch * self.family.merge, self._system
        try:
            image = placed.picture.scaled(placed.grid.columns * side, placed.grid.rows * side)
            with closing(self._store()) as store:
                pieces = SimpleNamespace(**{self.family.attention: self._attend})
                run = self.family.features, self._build(store, cancelled), image, self._dtype
                features = system.backend.run(stand_ins.run, pieces, *run)
                features = features.astype(mx.float32 if itemsize == 4 else self._stored_dtype)
                mx.eval(features)
                del run, image
            return features
        except ImportError as error:
            raise PagerError(f"mlx-vlm can't be imported ({error}). {NEEDS_EXTRA}") from error
        finally:
            report.progress(PROGRESS, 1, 1)
            system.return_freed_memory()
            system.sleep(system.linger_seconds)

    def _processing(self) -> Config:
        source = self._checkpoint.source
        newer, older = (
            source.read_json(file) if file in source.names else {}
            for file in ("processor_config.json", "preprocessor_config.json")
        )
        return newer.get("image_processor") or older

    def _store(self) -> Store:
        disk, bypass = self._options.disk_budget_bytes, self._options.setting("bypass_cache")
        return Store(self._checkpoint.source, self._catalog, disk, bypass)

    @cached_property
    def _stored_dtype(self) -> mx.Dtype:
        return dtype_of(max(self._tensors, key=lambda spec: "norm" in spec.name))  # Never packed.

    @property
    def _dtype(self) -> mx.Dtype:
        """MLX's 16-bit arithmetic is slow on the CPU."""
        return self._stored_dtype if self._system.backend.parallel_rows else mx.float32

    def _build(self, store: Store, cancelled: Callable[[], bool]) -> nn.Module:
        """With all its weights but the blocks', each of which reads its own and then lets go."""
        family, specs = self.family, {spec.name: spec for spec in self._tensors}
        tower = family.build()
        mx.eval(mx.random.state)  # Or the key would keep the graph of the initial weights.
        nn.quantize(tower, class_predicate=partial(_quantization, specs))
        holder, _, name = family.blocks.rpartition(".")
        blocks = module_at(tower, holder)[name]

        def load(module: nn.Module, path: str) -> None:
            try:
                read = {n: self._read(store, specs[path + n]) for n in mlxlm.parameters(module)}
                module.load_weights(list(family.sanitize(tower, read).items()))
                mx.eval(module.parameters())
            except (KeyError, ValueError) as error:
                raise PagerError(
                    f"The vision tower of {self._name} doesn't match its config ({error}). Check "
                    "that the files are complete and belong together."
                ) from error

        waiting = dict(enumerate(blocks))

        def run(index: int, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
            if cancelled():
                raise Cancelled()
            report.progress(PROGRESS, index, index + len(waiting))
            mx.eval(x)
            load(block := waiting.pop(index), f"{family.blocks}.{index}.")
            block["mlp"] = partial(_in_pieces, block.mlp)
            mx.eval(output := block(x, *args, **kwargs))
            return output

        blocks[:] = [partial(run, index) for index in waiting]
        load(tower, "")
        return tower

    def _read(self, store: Store, spec: Spec) -> mx.array:
        array = filled(spec, lambda view: store.read_block(self._tensors[spec], [view]))
        return array.astype(self._dtype) if mx.issubdtype(array.dtype, mx.floating) else array

    def _attend(self, q: mx.array, k: mx.array, v: mx.array, scale: float, **_: Any) -> mx.array:
        """A few queries at a time, which bounds the scores and how long a GPU is held. A lone
        picture has no padding, so its mask hides nothing."""
        backend = self._system.backend
        fused = backend.fuses_attention or (
            q.shape[-1] in backend.fused_head_dims and q.itemsize == 2
        )
        rows = ROWS if fused else max(1, SCORES // (q.shape[1] * k.shape[2]))
        return _in_pieces(
            lambda q: mx.fast.scaled_dot_product_attention(q, k, v, scale=scale), q, rows
        )


def _in_pieces(function: Callable[[mx.array], mx.array], x: mx.array, rows: int = ROWS) -> mx.array:
    pieces = []
    for start in range(0, x.shape[-2], rows):
        pieces.append(function(x[..., start : start + rows, :]))
        mx.eval(pieces[-1])
    return mx.concatenate(pieces, -2)


def _quantization(specs: dict[str, Spec], path: str, module: nn.Module) -> Any:
    """A module's settings, from the shapes that are stored for it."""
    if not (scales := specs.get(f"{path}.scales")):
        return False
    width = module.weight.shape[-1]
    size, bits = width // scales.shape[-1], 32 * specs[f"{path}.weight"].shape[-1] // width
    mode = "affine" if f"{path}.biases" in specs else "nvfp4" if size == 16 else f"mxfp{bits}"
    return {"group_size": size, "bits": bits, "mode": mode}

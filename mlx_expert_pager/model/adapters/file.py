"""An adapter on disk, checked against the model before any weight is read."""

import json
import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm
from shard_tools.errors import ShardError, explain
from shard_tools.files import checksum, fingerprint
from shard_tools.formats.arrays import filled
from shard_tools.formats.tensorfile import Tensor, parse_header
from shard_tools.sources.local_files import read_fully

from ...errors import PagerError, UsageError
from . import layers

CONFIG, WEIGHTS = "adapter_config.json", "adapters.safetensors"
HALVES = ("lora_a", "lora_b")
_WAY_OUT = "Give a folder that mlx_lm.lora wrote."
_KINDS: dict[type, type[layers.Adapted]] = {
    nn.Linear: layers.Linear,
    nn.QuantizedLinear: layers.Linear,
    nn.Embedding: layers.Embedding,
    nn.QuantizedEmbedding: layers.Embedding,
    mlxlm.switch_layers.SwitchLinear: layers.Switch,
    mlxlm.switch_layers.QuantizedSwitchLinear: layers.Switch,
}


@dataclass(frozen=True)
class AdapterFile:
    name: str
    path: Path
    scale: float
    tensors: dict[str, Tensor]
    checksums: dict[str, str]
    # The modules that it changes, by their paths.
    trunk: dict[str, type[layers.Adapted]]  # What stands in for each.
    experts: dict[str, tuple[int, str]]  # Each one's MoE layer and projection.

    @classmethod
    def open(cls, name: str, given: str | os.PathLike[str], model: nn.Module) -> "AdapterFile":
        """`given` is the folder that mlx_lm.lora wrote, or one of the checkpoints in it."""
        path = Path(given).expanduser().absolute()
        if not path.exists():
            raise UsageError(f"The adapter {name!r} is not at {path}. Name its folder.")
        if path.is_dir() or path.name == CONFIG:
            path = (path if path.is_dir() else path.parent) / WEIGHTS
        try:
            if path.suffix.lower() == ".gguf":
                raise _foreign("in GGUF format", _WAY_OUT)
            scale = _read_scale(path.with_name(CONFIG))
            with path.open("rb", buffering=0) as file:
                fd = file.fileno()
                size = os.fstat(fd).st_size
                tensors = parse_header(str(path), size, lambda at, n: os.pread(fd, n, at))
                trunk, experts = _find_modules(tensors, model)
                checksums = {key: _check(fd, tensor) for key, tensor in tensors.items()}
        except (ShardError, UsageError, OSError) as error:
            cause = explain(error) if isinstance(error, OSError) else error
            raise UsageError(f"The adapter {name!r} can't be used. {cause}") from error
        return cls(name, path, scale, tensors, checksums, trunk, experts)

    @cached_property
    def identity(self) -> str:
        """Of what it computes, whatever it is called and wherever it lies."""
        return fingerprint([self.scale, self.checksums])

    @property
    def nbytes(self) -> int:
        """In memory, where it is float32."""
        keys = (f"{path}.{half}" for path in (*self.trunk, *self.experts) for half in HALVES)
        return sum(4 * math.prod(self.tensors[key].spec.shape) for key in keys)

    def read(self, module: str) -> tuple[mx.array, mx.array]:
        """The two matrices for a module's path, in float32 as mlx-lm trains them."""
        with self.path.open("rb", buffering=0) as file:
            a, b = (self._read(file.fileno(), f"{module}.{half}") for half in HALVES)
        return a, b

    def _read(self, fd: int, key: str) -> mx.array:
        def fill(view: memoryview) -> None:
            read_fully(fd, [view], self.tensors[key].offset, len(view))
            if checksum([view]) != self.checksums[key]:
                raise PagerError(
                    f"The adapter {self.name!r} has changed on disk since the model was loaded. "
                    "Load the model again."
                )

        return filled(self.tensors[key].spec, fill).astype(mx.float32)


def _check(fd: int, tensor: Tensor) -> str:
    """Returns its checksum. One NaN would make every reply the same token, without end."""
    data = memoryview(os.pread(fd, tensor.spec.nbytes, tensor.offset))
    if not np.isfinite(np.asarray(filled(tensor.spec, data).astype(mx.float32))).all():
        raise UsageError(
            f"{tensor.spec.name} holds numbers that are not finite, so its training diverged. "
            "Name an earlier checkpoint, or train with a lower learning rate."
        )
    return checksum([data])


def _foreign(kind: str, way_out: str) -> UsageError:
    return UsageError(f"It is {kind}, and mep reads only mlx-lm's LoRA. {way_out}")


def _read_scale(path: Path) -> float:
    try:
        config = json.loads(path.read_bytes())
        is_peft, method = "peft_type" in config, config.get("fine_tune_type", "lora")
        if not is_peft and method == "lora":
            if not math.isfinite(scale := float(config["lora_parameters"]["scale"])):
                raise ValueError(f"its scale is {scale}")
            return scale
    except FileNotFoundError as error:
        raise UsageError(f"{path.parent} has no {CONFIG}. {_WAY_OUT}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{path} is damaged ({cause}). {_WAY_OUT}") from error
    if is_peft:
        raise _foreign("in PEFT's format", _WAY_OUT)
    raise _foreign(f"a {method} fine-tune", "Make a model of it with mlx_lm.fuse.")


def _find_modules(
    tensors: dict[str, Tensor], model: nn.Module
) -> tuple[dict[str, type[layers.Adapted]], dict[str, tuple[int, str]]]:
    """Those of the trunk and those of the experts. Raises UsageError if a tensor doesn't fit."""
    way_out = "Use it with the model that it was trained on."
    modules = dict(model.named_modules())
    projections = {
        f"{path}.{name}": (layer, name)
        for layer, (path, module) in enumerate(mlxlm.expert_modules(model))
        for name in mlxlm.projections(module)
    }
    paths = sorted({key.rpartition(".")[0] for key in tensors})
    if not paths:
        raise UsageError("It has no tensors. Train it again.")
    if odd := tensors.keys() ^ {f"{path}.{half}" for path in paths for half in HALVES}:
        how = "has" if min(odd) in tensors else "lacks"
        raise UsageError(f"It {how} {min(odd)}, so it is not mlx-lm's LoRA. Train it again.")
    trunk = {}
    for path in paths:
        kind = next((_KINDS[t] for t in type(modules.get(path)).__mro__ if t in _KINDS), None)
        if kind is None:
            raise UsageError(f"It changes {path}, which this model lacks. {way_out}")
        a, b = (tensors[f"{path}.{half}"].spec.shape for half in HALVES)
        wanted = _shapes(modules[path], kind, rank=a[1] if len(a) > 1 else 0)
        if (a, b) != wanted:
            raise UsageError(
                f"For {path} it has the shapes {a} and {b}, and this model needs {wanted[0]} and "
                f"{wanted[1]}. {way_out}"
            )
        if path not in projections:
            trunk[path] = kind
    return trunk, {path: projections[path] for path in paths if path in projections}


def _shapes(module: nn.Module, kind: type, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the two matrices that mlx-lm gives this module."""
    *experts, rows, columns = module.weight.shape
    if "scales" in module:
        columns = columns * 32 // module.bits
    if kind is layers.Switch:
        return (*experts, rank, columns), (*experts, rows, rank)
    inputs, outputs = (rows, columns) if kind is layers.Embedding else (columns, rows)
    return (inputs, rank), (rank, outputs)

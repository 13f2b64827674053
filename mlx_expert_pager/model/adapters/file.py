"""An adapter on disk, checked against the model before any weight is read."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm
from shard_tools.errors import ShardError, explain
from shard_tools.files import checksum, fingerprint
from shard_tools.formats.arrays import filled, placeholder
from shard_tools.formats.tensorfile import Tensor, parse_header
from shard_tools.sources.local_files import read_fully

from ...errors import PagerError, UsageError
from . import formats, layers
from .formats import ITS_OWN_MODEL, Contents

CONFIG = "adapter_config.json"
WEIGHTS, PEFT_WEIGHTS = "adapters.safetensors", "adapter_model.safetensors"
_WAY_OUT = "Give a folder that mlx_lm.lora or PEFT wrote."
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
    contents: Contents
    tensors: dict[str, Tensor]
    checksums: dict[str, str]
    # The modules that it changes, by their paths.
    trunk: dict[str, type[layers.Adapted]]  # What stands in for each.
    experts: dict[str, tuple[int, str]]  # Each one's MoE layer and projection.
    sizes: dict[str, int]

    @classmethod
    def open(
        cls, name: str, given: str | os.PathLike[str], model: nn.Module, model_config: mlxlm.Config
    ) -> "AdapterFile":
        """`given` is the folder that mlx_lm.lora or PEFT wrote, or one of the files in it."""
        path = Path(given).expanduser().absolute()
        if not path.exists():
            raise UsageError(f"The adapter {name!r} is not at {path}. Name its folder.")
        try:
            if path.is_dir() or path.name == CONFIG:
                path = _weights_in(path if path.is_dir() else path.parent)
            if path.suffix.lower() == ".gguf":
                raise UsageError(
                    f"It is in GGUF format, and mep reads only safetensors. {_WAY_OUT}"
                )
            config = _read_config(path.with_name(CONFIG))
            with path.open("rb", buffering=0) as file:
                fd = file.fileno()
                size = os.fstat(fd).st_size
                tensors = parse_header(str(path), size, lambda at, n: os.pread(fd, n, at))
                with _naming_damage(path.with_name(CONFIG)):
                    if "peft_type" in config:
                        contents = formats.from_peft(config, tensors, model, model_config)
                    else:
                        contents = formats.from_mlx_lm(config, tensors)
                    modules = _fit(contents, tensors, model)
                checksums = {k: _check(fd, t) for k, t in tensors.items() if ".lora_" in k}
        except (ShardError, UsageError, OSError) as error:
            cause = explain(error) if isinstance(error, OSError) else error
            raise UsageError(f"The adapter {name!r} can't be used. {cause}") from error
        return cls(name, path, contents, tensors, checksums, *modules)

    @property
    def scale(self) -> float:
        return self.contents.scale

    @cached_property
    def identity(self) -> str:
        """Of what it computes, whatever it is called and wherever it lies."""
        return fingerprint([self.scale, self.checksums, *self.contents.folded_scales])

    @property
    def nbytes(self) -> int:
        """In memory, where it is float32."""
        return sum(self.sizes[path] for path in (*self.trunk, *self.experts))

    def read(self, module: str) -> tuple[mx.array, mx.array]:
        """The two matrices for a module's path, in float32 as mlx-lm trains them."""
        with self.path.open("rb", buffering=0) as file:
            return self.contents.modules[module](partial(self._read, file.fileno()))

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


def _weights_in(folder: Path) -> Path:
    if (folder / "adapter_model.bin").exists() and not (folder / PEFT_WEIGHTS).exists():
        raise UsageError("It is a pickle, which could run code. Save it again as safetensors.")
    return folder / (PEFT_WEIGHTS if (folder / PEFT_WEIGHTS).exists() else WEIGHTS)


def _read_config(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise UsageError(f"{path.parent} has no {CONFIG}. {_WAY_OUT}")
    with _naming_damage(path):
        config = json.loads(path.read_bytes())
        formats.check_method(config)
    return config


@contextmanager
def _naming_damage(config: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, re.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{config} is damaged ({cause}). {_WAY_OUT}") from error


def _fit(
    contents: Contents, tensors: dict[str, Tensor], model: nn.Module
) -> tuple[dict[str, type[layers.Adapted]], dict[str, tuple[int, str]], dict[str, int]]:
    """The modules of the trunk, those of the experts, and each one's bytes in float32. Raises
    UsageError if a tensor doesn't fit."""
    modules = dict(model.named_modules())
    projections = {
        f"{path}.{name}": (layer, name)
        for layer, (path, module) in enumerate(mlxlm.expert_modules(model))
        for name in mlxlm.projections(module)
    }
    if not contents.modules:
        raise UsageError("It has no tensors for the language model. Train it again.")
    trunk, sizes = {}, {}
    for path, matrices in contents.modules.items():
        kind = next((_KINDS[t] for t in type(modules.get(path)).__mro__ if t in _KINDS), None)
        if kind is None:
            raise UsageError(
                f"It changes {path}, which this model lacks or holds in another form. "
                f"{ITS_OWN_MODEL} If this is that model, merge the adapter into it."
            )
        a, b = (matrix.shape for matrix in matrices(lambda key: placeholder(tensors[key].spec)))
        wanted = _shapes(modules[path], kind, rank=a[1] if len(a) > 1 else 0)
        if (a, b) != wanted:
            raise UsageError(
                f"For {path} it has the shapes {a} and {b}, and this model needs {wanted[0]} and "
                f"{wanted[1]}. {ITS_OWN_MODEL}"
            )
        sizes[path] = 4 * (math.prod(a) + math.prod(b))
        if path not in projections:
            only_lookup = kind is layers.Embedding and not contents.adapts_tied_head
            trunk[path] = layers.Lookup if only_lookup else kind
    return trunk, {path: projections[path] for path in sizes if path in projections}, sizes


def _shapes(module: nn.Module, kind: type, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the two matrices that mlx-lm gives this module."""
    *experts, rows, columns = module.weight.shape
    if "scales" in module:
        columns = columns * 32 // module.bits
    if kind is layers.Switch:
        return (*experts, rank, columns), (*experts, rows, rank)
    inputs, outputs = (rows, columns) if kind is layers.Embedding else (columns, rows)
    return (inputs, rank), (rank, outputs)

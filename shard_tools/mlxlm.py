"""Everything that mep takes from mlx-lm's internals to build a model.

Import this before anything else of mlx-lm's: it guards the import.
"""

import contextlib
import copy
import functools
import importlib.util
import io
import json
import math
import resource
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

from .arrays import spec_of
from .catalog import Layout, Quantization
from .errors import ShardError
from .source import Source
from .tensorfile import Spec

_set_limit = resource.setrlimit


def _raise_limit(kind: int, limits: tuple[int, int]) -> None:
    """mlx-lm sets the open-file limit on import, which fails under a hard limit of 256."""
    soft, hard = resource.getrlimit(kind)
    if soft != resource.RLIM_INFINITY:
        wanted = max(soft, limits[0])
        _set_limit(kind, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))


with mock.patch.object(resource, "setrlimit", _raise_limit):
    from mlx_lm import sample_utils, utils
    from mlx_lm.models import cache, gated_delta, switch_layers

__all__ = ["cache", "gated_delta", "sample_utils", "switch_layers", "utils"]

Config = dict[str, Any]
Weights = dict[str, mx.array]


def load_config(source: Source) -> Config:
    if "config.json" not in source.names:
        raise ShardError(source.why_no_model())
    if "model_type" not in source.read_json("config.json"):
        raise ShardError(f"config.json in {source.name} has no model_type. Name a language model.")
    try:
        config = utils.load_config(source.folder)
    except (ValueError, AttributeError) as error:
        raise ShardError(
            f"mlx-lm can't read the config files of {source.name} ({error}). "
            "Save them as plain UTF-8 JSON."
        ) from error
    nested = config.get("text_config") or {}
    if "hf_quant_config.json" in source.names and "quantization_config" not in config | nested:
        config["quantization_config"] = source.read_json("hf_quant_config.json")
    return config


def config_bytes(config: Config) -> bytes:
    return json.dumps(utils._encode_tagged_floats(config), indent=2, sort_keys=True).encode()


def model_classes(config: Config, folder: Path, trust_remote_code: bool) -> tuple[Any, Any]:
    if file := config.get("model_file"):
        if not trust_remote_code:
            raise ShardError(
                f"This model runs its own code ({file}). Read it, and if you trust it, "
                "pass --trust-remote-code."
            )
        spec = importlib.util.spec_from_file_location("custom_model", folder / file)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.Model, module.ModelArgs
    try:
        return utils._get_classes(config)
    except (ValueError, AttributeError, TypeError) as error:
        raise ShardError(
            f"mlx-lm has no architecture called {config['model_type']!r}. "
            "A newer mlx-lm and mep may have it."
        ) from error


def load_weights(source: Source, files: list[str]) -> Weights:
    """Lazy arrays of `files`, which must be local."""
    weights: Weights = {}
    for file in files:
        weights.update(mx.load(str(source.local(file)), format="safetensors"))
    return weights


def build(
    classes: tuple[Any, Any], config: Config, weights: Weights, sanitize: bool
) -> tuple[nn.Module, Config]:
    """A lazy model that holds `weights`, built by mlx-lm's own loader."""

    def make(args: Any) -> nn.Module:
        model = classes[0](args)
        own, load = getattr(model, "sanitize", dict), model.load_weights
        # The loader finds no weight files, so its two calls on the model are redirected.
        model.sanitize = lambda _: own(dict(weights)) if sanitize else dict(weights)
        model.load_weights = lambda pairs, strict: load(pairs, strict=True)
        return model

    with tempfile.TemporaryDirectory() as empty:
        (Path(empty) / "config.json").write_text("{}")
        try:
            model, built = utils.load_model(
                Path(empty),
                lazy=True,
                strict=False,
                model_config={**copy.deepcopy(config), "model_file": None},
                get_model_classes=lambda config: (make, classes[1]),
            )
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            cause = " ".join(str(error).split())[:200]
            raise ShardError(
                f"mlx-lm can't build this {config['model_type']} model from its config and "
                f"weights ({cause}). Check that the files are complete and belong together."
            ) from error
    del vars(model)["sanitize"], vars(model)["load_weights"], built["model_file"]
    return model, {**built, **{key: config[key] for key in ("model_file",) if key in config}}


def cast_as_convert(model: nn.Module, config: Config) -> None:
    """`mlx_lm.convert` casts to the config's type before it quantises."""
    name = config.get("torch_dtype") or (config.get("text_config") or {}).get("dtype")
    if name not in ("float16", "bfloat16", "float32"):
        return
    wanted = getattr(model, "cast_predicate", lambda _: True)

    def cast(path: str, array: mx.array) -> mx.array:
        floating = mx.issubdtype(array.dtype, mx.floating)
        return array.astype(getattr(mx, name)) if floating and wanted(path) else array

    model.update(tree_map_with_path(cast, model.parameters()))


def quantize(model: nn.Module, config: Config, bits: int) -> Config:
    with contextlib.redirect_stdout(io.StringIO()):  # It prints, and stdout is for results.
        return utils.quantize_model(model, config, None, bits)[1]


def parameters(model: nn.Module) -> Weights:
    return dict(tree_flatten(model.parameters()))


def evaluate(model: nn.Module, but: Sequence[nn.Module] = ()) -> None:
    """Leave no lazy array in the model, except in the modules `but`.

    Only the thread that made a lazy array can compute it, and `parameters()` leaves out those
    that a module derives for itself, such as scaled RoPE's frequencies.
    """
    arrays, seen = [], set(map(id, but))
    pending: list[Any] = [model]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, mx.array):
            arrays.append(value)
        elif isinstance(value, (dict, list, tuple)):
            pending += value.values() if isinstance(value, dict) else value
        if isinstance(value, nn.Module) or type(value).__module__.startswith("mlx_lm."):
            pending += getattr(value, "__dict__", {}).values()
    mx.eval(arrays)


def expert_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules to page, found by type, in the order of their layers."""
    kinds = (switch_layers.SwitchGLU, switch_layers.SwitchMLP)
    found = [(path, module) for path, module in model.named_modules() if isinstance(module, kinds)]
    return sorted(found, key=lambda pair: [part.zfill(9) for part in pair[0].split(".")])


def projections(module: nn.Module) -> dict[str, nn.Module]:
    kinds = (switch_layers.SwitchLinear, switch_layers.QuantizedSwitchLinear)
    return {name: child for name, child in module.items() if isinstance(child, kinds)}


def stacks(module: nn.Module) -> Weights:
    """The module's tensors that have one row for each expert."""
    return {
        f"{name}.{kind}": array
        for name, projection in projections(module).items()
        for kind, array in parameters(projection).items()
    }


def layout_of(module: nn.Module) -> Layout:
    specs = [spec_of(name, array) for name, array in stacks(module).items()]
    quantization = {
        name: Quantization(child.group_size, child.bits, child.mode)
        for name, child in projections(module).items()
        if "scales" in child
    }
    return Layout.of([Spec(s.name, s.dtype, s.shape[1:]) for s in specs], quantization)


@functools.cache
def _rows(inputs: tuple[int, ...], indices: tuple[int, ...]) -> mx.array:
    rows = mx.arange(math.prod(inputs), dtype=mx.uint32).reshape(inputs)
    rows = mx.contiguous(mx.broadcast_to(rows, mx.broadcast_shapes(inputs, indices)))
    mx.eval(rows)
    return rows


class _Quantized(switch_layers.QuantizedSwitchLinear):
    """The same product. Left to itself, MLX numbers the input's rows anew for each call, and
    in decoding that takes more kernels than the products do."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if sorted_indices or "bias" in self or "global_scale" in self:
            return super().__call__(x, indices, sorted_indices)
        weights = self["weight"], self["scales"], self.get("biases")
        rows = _rows(x.shape[:-2], indices.shape)
        return mx.gather_qmm(
            x, *weights, rows, indices, True, self.group_size, self.bits, self.mode
        )


def bind(module: nn.Module, layout: Layout, arrays: Weights, numbered: bool = True) -> nn.Module:
    """A copy of an expert module that computes with `arrays`, stacked in `layout`."""
    bound, settings = copy.copy(module), dict(layout.quantization)
    for name in projections(module):
        quantized = _Quantized if numbered else switch_layers.QuantizedSwitchLinear
        child = _blank(quantized if name in settings else switch_layers.SwitchLinear)
        if name in settings:
            child.group_size, child.bits, child.mode = settings[name]
            child.global_scale = None
        for key, array in arrays.items():
            if key.startswith(f"{name}."):
                setattr(child, key[len(name) + 1 :], array)
        bound[name] = child
    return bound


def compiled(module: nn.Module, layout: Layout) -> Callable[..., mx.array] | None:
    """`bind` as one call on the input, the indices and the tensors, which spares Python's time.

    Only for the plain block, whose activation mlx-lm fuses too: more fusing could round otherwise.
    """
    plain = type(module) is switch_layers.SwitchGLU
    plain = plain and type(module.activation) is switch_layers.SwiGLU
    biased = any(spec.name.endswith(".bias") for spec in layout.tensors)
    return _compiled_glu(layout) if plain and not biased else None


@functools.cache
def _compiled_glu(layout: Layout) -> Callable[..., mx.array]:
    """The tensors are arguments, because MLX's cache would keep captured ones alive."""
    module = _blank(switch_layers.SwitchGLU)
    module.activation = switch_layers.SwiGLU()
    module.gate_proj = module.up_proj = module.down_proj = _blank(switch_layers.SwitchLinear)
    names = [spec.name for spec in layout.tensors]
    return mx.compile(lambda x, ids, *own: bind(module, layout, dict(zip(names, own)))(x, ids))


def _blank(kind: Any) -> nn.Module:
    module = kind.__new__(kind)  # Its constructor would draw and quantise random weights.
    nn.Module.__init__(module)
    return module


def load_tokenizer(source: Source, config: Config, trust_remote_code: bool) -> Any:
    try:
        extra = {"trust_remote_code": trust_remote_code}
        tokenizer = utils.load_tokenizer(source.folder, extra, config.get("eos_token_id"))
        if len(tokenizer) < 8:  # Without its files, transformers makes an empty one.
            raise FileNotFoundError
        return tokenizer
    except Exception as error:  # transformers raises many kinds.
        way_out = "Check that its tokenizer files are complete."
        if "trust_remote_code" in str(error):
            way_out = "It runs the repository's own code; if you trust that, pass "
            way_out += "--trust-remote-code."
        raise ShardError(
            f"Can't load the tokenizer of {source.name} ({type(error).__name__}). {way_out}"
        ) from error

"""Everything that mep takes from mlx-lm's internals to build a model.

Import this before anything else of mlx-lm's: it guards the import.
"""

import contextlib
import copy
import importlib.util
import io
import json
import re
import resource
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

from ..errors import ShardError
from ..formats.arrays import spec_of
from ..formats.catalog import Layout, Quantization
from ..formats.tensorfile import Spec
from ..sources.folder import Source

_set_limit = resource.setrlimit


def _raise_limit(kind: int, limits: tuple[int, int]) -> None:
    """mlx-lm sets the open-file limit on import, which fails under a hard limit of 256."""
    soft, hard = resource.getrlimit(kind)
    if soft != resource.RLIM_INFINITY:
        wanted = max(soft, limits[0])
        _set_limit(kind, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))


with mock.patch.object(resource, "setrlimit", _raise_limit):
    from mlx_lm import sample_utils, utils
    from mlx_lm.models import base, cache, gated_delta, switch_layers

__all__ = ["base", "cache", "gated_delta", "sample_utils", "switch_layers", "utils"]

# Under a name of its own, because mep wraps the one in mlx-lm.
quantized_attention = base.quantized_scaled_dot_product_attention

Config = dict[str, Any]
Weights = dict[str, mx.array]
_PER_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)\.(weight|scales|biases|bias)")
# What else mlx-lm may call a publisher's projection.
_PROJECTIONS = {
    "w1": ["gate_proj"],
    "w2": ["down_proj"],
    "w3": ["up_proj"],
    "up_proj": ["fc1"],
    "down_proj": ["fc2"],
}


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
        settings = source.read_json("hf_quant_config.json")
        config["quantization_config"] = {"quant_method": "modelopt", **settings}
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
    classes: tuple[Any, Any],
    config: Config,
    weights: Weights,
    sanitize: bool,
    method: str | None = None,
) -> tuple[nn.Module, Config]:
    """A lazy model that holds `weights`, built by mlx-lm's own loader.

    `method` names the publisher's quantisation, for the message if that fails.
    """

    def make(args: Any) -> nn.Module:
        model = classes[0](args)
        own, load = getattr(model, "sanitize", dict), model.load_weights
        # The loader finds no weight files, so its two calls on the model are redirected.
        model.sanitize = lambda _: (
            _stack_experts(model, own(dict(weights))) if sanitize else dict(weights)
        )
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
            way_out = "Check that the files are complete and belong together."
            if method:
                way_out = f"It may not read {method} for this family: use the unquantised version."
            raise ShardError(
                f"mlx-lm can't build this {config['model_type']} model from its config and "
                f"weights ({cause}). {way_out}"
            ) from error
    del vars(model)["sanitize"], vars(model)["load_weights"], built["model_file"]
    return model, {**built, **{key: config[key] for key in ("model_file",) if key in config}}


def _stack_experts(model: nn.Module, weights: Weights) -> Weights:
    """Stack what a checkpoint has one of for each expert, where `sanitize` has left it so."""
    homes = {
        path.rpartition(".")[0].removesuffix(".experts"): (path, projections(module))
        for path, module in expert_modules(model)
    }
    stacks: dict[str, dict[int, mx.array]] = {}
    rest = {}
    for key, array in weights.items():
        if (match := _PER_EXPERT.fullmatch(key)) and match[1] in homes:
            path, known = homes[match[1]]
            projection = next((n for n in _PROJECTIONS.get(match[3], ()) if n in known), match[3])
            name = f"{path}.{projection}.{match[4]}"
            stacks.setdefault(name, {})[int(match[2])] = array
        else:
            rest[key] = array
    return rest | {
        name: mx.stack([rows[i] for i in range(len(rows))]) for name, rows in stacks.items()
    }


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

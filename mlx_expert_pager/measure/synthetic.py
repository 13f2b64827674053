"""Checkpoints of any config's shape with random weights, written in bounded memory."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shard_tools import mlxlm, report
from shard_tools.files import atomic, require_disk, write_bytes, write_json
from shard_tools.formats.arrays import as_bytes, dtype_of, spec_of
from shard_tools.formats.tensorfile import Spec, make_header

FILE_BYTES = 5 * 10**9
_NOISE = 2**22 + 1  # Items drawn for each kind of tensor, then repeated from a random start.
_SMALL = 2**16  # Tensors of up to so many items keep mlx-lm's own initial values.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{% set tool_call = call.function %}"
    '<tool_call>{"name": "{{ tool_call.name }}", "arguments": {{ tool_call.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def lazy_model(config: dict[str, Any], bits: int | None) -> tuple[nn.Module, dict[str, Any]]:
    """Quantised as the config says or else to `bits`, and the config that says so."""
    config = {k: v for k, v in config.items() if k not in ("quantization_config", "eos_token_id")}
    model_class, args_class = mlxlm.model_classes(config, Path(), trust_remote_code=False)
    model = model_class(args_class.from_dict(config))
    model.set_dtype(mx.bfloat16)
    if table := config.get("quantization"):

        def settings(path: str, module: nn.Module) -> Any:
            fits = (
                hasattr(module, "to_quantized")
                and not module.weight.shape[-1] % table["group_size"]
            )
            return table.get(path, fits)

        mode = table.get("mode", "affine")
        nn.quantize(model, table["group_size"], table["bits"], mode=mode, class_predicate=settings)
    elif bits:
        config = mlxlm.quantize(model, config, bits)
    return model, config


def write_checkpoint(config: dict[str, Any], out: Path, bits: int | None = None) -> Path:
    """In mlx-community's layout."""
    model, config = lazy_model(config, bits)
    weights = mlxlm.parameters(model)
    schemes = {path: (m.bits, m.mode) for path, m in model.named_modules() if "scales" in m}
    specs = [spec_of(*pair) for pair in weights.items()]
    total, done = sum(spec.nbytes for spec in specs), 0
    require_disk(out, total)
    offsets = itertools.accumulate(spec.nbytes for spec in specs)
    groups = itertools.groupby(zip(specs, offsets), lambda pair: pair[1] // FILE_BYTES)
    files = [[spec for spec, _ in group] for _, group in groups]
    noise = _Noise()
    for number, held in enumerate(files, 1):
        with atomic(out / f"model-{number:05}-of-{len(files):05}.safetensors", False) as file:
            file.write(make_header(held))
            for spec in held:
                scheme = schemes.get(spec.name.rpartition(".")[0])
                if scheme is None and weights[spec.name].size <= _SMALL:
                    file.write(as_bytes(weights[spec.name]))
                else:
                    file.writelines(noise.pieces(spec, scheme))
                done += spec.nbytes
                report.progress("Writing random weights", done, total, "bytes")
    write_tokenizer(out, (config.get("text_config") or config)["vocab_size"])
    write_bytes(
        out / "config.json", mlxlm.config_bytes({"transformers_version": "5.0.0", **config})
    )
    return out


class _Noise:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._drawn: dict[tuple[Any, ...], memoryview] = {}

    def pieces(self, spec: Spec, scheme: tuple[int, str] | None) -> Iterator[memoryview]:
        kind = (spec.dtype, spec.name.rpartition(".")[2], scheme)
        if kind not in self._drawn:
            self._drawn[kind] = memoryview(bytes(as_bytes(self._draw(spec, *kind[1:]))))
        data = self._drawn[kind]
        start, left = int(self._random.integers(_NOISE)) * (len(data) // _NOISE), spec.nbytes
        while left:
            piece = data[start : start + left]
            yield piece
            start, left = 0, left - len(piece)

    def _draw(self, spec: Spec, role: str, scheme: tuple[int, str] | None) -> mx.array:
        """Weights come out centred and small, so that activations stay finite."""
        bits, mode = scheme or (0, "")
        if spec.dtype == "U32":
            return mx.array(self._random.integers(0, 2**32, _NOISE, np.uint32))
        if spec.dtype == "U8":
            # 2^-7, as an 8-bit float or as an exponent.
            return mx.full(_NOISE, 4 if mode == "nvfp4" else 120, mx.uint8)
        if bits and role in ("scales", "biases"):
            return mx.full(
                _NOISE, 0.06 / (2**bits - 1) if role == "scales" else -0.03, dtype_of(spec)
            )
        return mx.array(self._random.normal(0, 0.02, _NOISE).astype(np.float32)).astype(
            dtype_of(spec)
        )


def write_tokenizer(out: Path, size: int) -> None:
    """One token for each byte, padded out to `size` so that it weighs what a real one does."""
    special = ["<|im_start|>", "<|im_end|>"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    filler = map("".join, itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=5))
    words = itertools.islice(itertools.chain(alphabet, filler), size - len(special))
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    write_json(out / "tokenizer.json", json.loads(tokenizer.to_str()))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[1]}
    write_json(out / "tokenizer_config.json", {**settings, "chat_template": TEMPLATE})

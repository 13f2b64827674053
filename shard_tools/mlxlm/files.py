"""A checkpoint's config, weights and tokenizer, read as mlx-lm reads them."""

import json
from array import array
from itertools import accumulate
from typing import Any

import mlx.core as mx

from ..errors import ShardError
from ..sources.folder import Source
from .imports import utils
from .modules import Weights
from .settings import Config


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


def load_weights(source: Source, files: list[str]) -> Weights:
    """Lazy arrays of `files`, which must be local."""
    weights: Weights = {}
    for file in files:
        weights.update(mx.load(str(source.local(file)), format="safetensors"))
    return weights


def load_tokenizer(source: Source, config: Config, trust_remote_code: bool) -> Any:
    try:
        extra = {"trust_remote_code": trust_remote_code}
        tokenizer = utils.load_tokenizer(source.folder, extra, config.get("eos_token_id"))
        if len(tokenizer) < 8:  # Without its files, transformers makes an empty one.
            raise FileNotFoundError
        return _compacted(tokenizer)
    except Exception as error:  # transformers raises many kinds.
        way_out = "Check that its tokenizer files are complete."
        if "trust_remote_code" in str(error):
            way_out = "It runs the repository's own code; if you trust that, pass "
            way_out += "--trust-remote-code."
        raise ShardError(
            f"Can't load the tokenizer of {source.name} ({type(error).__name__}). {way_out}"
        ) from error


def _compacted(tokenizer: Any) -> Any:
    """Free what loading left behind, which is over 100 MB for a vocabulary of 250,000 tokens."""
    inner = tokenizer._tokenizer
    if inner.is_fast and type(inner).__module__.startswith("transformers."):
        for name in ("_vocab", "_merges"):  # Copies that its constructor alone reads.
            vars(inner).pop(name, None)
    if pieces := getattr(tokenizer._detokenizer, "tokenmap", None):
        tokenizer._detokenizer.tokenmap = _Pieces(pieces)
    return tokenizer


class _Pieces:
    """Each token's text, in one string. A list of them takes five times the memory, and its small
    objects keep the freed heap around them from going back to the system."""

    def __init__(self, pieces: list[Any]):
        empty = b"" if isinstance(pieces[0], bytes) else ""
        pieces = [piece or empty for piece in pieces]  # An id may be unused.
        self._text = empty.join(pieces)
        self._starts = array("I", accumulate(map(len, pieces), initial=0))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, token: int) -> Any:
        return self._text[self._starts[token] : self._starts[token + 1]]

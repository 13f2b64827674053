"""mlx-lm's modules, and what mep knows of how it reads a checkpoint and builds a model."""

from .builder import build, misreadings, model_classes
from .corrections import correct
from .files import config_bytes, load_config, load_tokenizer, load_weights
from .imports import base, cache, gated_delta, sample_utils, switch_layers, utils
from .modules import Weights, evaluate, expert_modules, layout_of, parameters, projections, stacks
from .names import Names
from .quantizing import cast_as_convert, quantize
from .settings import Config, longest_context, text_of, top_k
from .weights import DROPPED

__all__ = [
    "DROPPED",
    "Config",
    "Names",
    "Weights",
    "base",
    "build",
    "cache",
    "cast_as_convert",
    "config_bytes",
    "correct",
    "evaluate",
    "expert_modules",
    "gated_delta",
    "layout_of",
    "load_config",
    "load_tokenizer",
    "load_weights",
    "longest_context",
    "misreadings",
    "model_classes",
    "parameters",
    "projections",
    "quantize",
    "sample_utils",
    "stacks",
    "switch_layers",
    "text_of",
    "top_k",
    "utils",
]

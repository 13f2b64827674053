"""Rotary position embeddings as transformers defines them, for wherever mlx-lm's differ."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..errors import ShardError

Config = dict[str, Any]
# What each kind of scaling can't do without.
_NEEDS = {
    "default": (),
    "proportional": (),
    "linear": ("factor",),
    "dynamic": (),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}
_OTHER_NAMES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn"}
ORIGINAL = "original_max_position_embeddings"


def is_per_layer(config: Config) -> bool:
    """Whether each type of layer has settings of its own."""
    return any(isinstance(value, dict) for value in (config.get("rope_parameters") or {}).values())


def settings_of(config: Config, layer_type: str | None = None) -> Config:
    """In transformers 5's spelling, from that or the older one. Where a config has both,
    `rope_scaling` was added by hand, and counts."""
    newer, older = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if is_per_layer(config):
        newer, older = newer.get(layer_type) or {}, {}
    beside = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    found: Config = {}
    for part in (beside, newer, older):
        found |= {key: value for key, value in part.items() if value is not None}
        found["rope_type"] = part.get("rope_type") or part.get("type") or found.get("rope_type")
    kind = str(found["rope_type"] or "default")
    found["type"] = found["rope_type"] = kind = _OTHER_NAMES.get(kind, kind)
    longest = config.get("max_position_embeddings")
    if kind in ("yarn", "llama3", "longrope"):
        found[ORIGINAL] = config.get(ORIGINAL) or found.get(ORIGINAL) or longest
        if longest and kind != "llama3" and ORIGINAL in config | newer | older:
            found.setdefault("factor", longest / found[ORIGINAL])
    return found


def check(settings: Config) -> None:
    kind = settings["rope_type"]
    if kind not in _NEEDS:
        raise ShardError(
            f"config.json has the rope_type {kind!r}, which mep can't honour. It knows "
            f"{', '.join(_NEEDS)}."
        )
    if lacking := [key for key in _NEEDS[kind] if key not in settings]:
        raise ShardError(f"config.json has {kind} RoPE scaling without its {lacking[0]}. Add it.")


def longest_context(settings: Config, configured: int, context: int | None) -> int:
    """Model cards say to add YaRN and leave `max_position_embeddings` as it is."""
    if settings["rope_type"] == "yarn":
        return max(configured, int(settings["factor"] * (settings[ORIGINAL] or 0)))
    if settings["rope_type"] == "longrope" and not _is_long(settings, context):
        return settings[ORIGINAL]
    changes_midway = settings["rope_type"] == "dynamic" and not settings.get("alpha")
    if changes_midway and settings.get("factor", 1) != 1 and (context or 0) > configured:
        raise ShardError(
            f"config.json has dynamic RoPE scaling, which mep can't honour past {configured} "
            "tokens. Lower --context to that, or change the rope_type to yarn."
        )
    return configured


class ScaledRoPE(nn.Module):
    def __init__(self, dims: int, traditional: bool, settings: Config, context: int | None):
        super().__init__()
        self.dims, self.traditional = dims, traditional
        periods, self.magnitude = _periods(dims, settings, context)
        self._freqs = mx.array(periods.astype(np.float32))

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        if self.magnitude != 1:
            x = x.at[..., : self.dims].multiply(self.magnitude)
        more = {"base": None, "scale": 1.0, "offset": offset, "freqs": self._freqs}
        return mx.fast.rope(x, self.dims, traditional=self.traditional, **more)


def correction(
    module: nn.Module, settings: Config, interleaved: bool | None, context: int | None
) -> ScaledRoPE | None:
    """What must take the place of this RoPE module of mlx-lm's, or None if it is right."""
    dims = getattr(module, "dims", None) or 2 * len(module._freqs)
    # One unit in the first place, turned by one position: it moves into the place paired with it.
    pairs_neighbours = bool(module(mx.eye(1, dims)[None, None], offset=1)[0, 0, 0, 1].item())
    wanted = ScaledRoPE(
        dims, pairs_neighbours if interleaved is None else interleaved, settings, context
    )
    # A slow rotation shows its error only far out, where a fast one's is lost in rounding.
    periods = np.asarray(wanted._freqs)
    periods = np.repeat(periods, 2) if wanted.traditional else np.tile(periods, 2)
    ones = mx.ones((1, 1, 1, dims))
    for position in (1, 30, 1000):
        error = np.abs(np.asarray(module(ones, offset=position) - wanted(ones, offset=position)))
        if (error > 2e-5 * (1 + position / periods)).any():
            return wanted
    return None


def _is_long(settings: Config, context: int | None) -> bool:
    """A cache can't change its factors midway, so the context chooses them, as in llama.cpp."""
    return (context or 0) > settings[ORIGINAL]


def _periods(dims: int, settings: Config, context: int | None) -> tuple[np.ndarray, float]:
    """The positions in which each pair turns by one radian, and the factor for its length."""
    kind, theta, factor = settings["rope_type"], settings["rope_theta"], settings.get("factor", 1)
    if kind == "dynamic" and settings.get("alpha"):  # Hunyuan's, which never changes.
        theta *= settings["alpha"] ** (dims / (dims - 2))
    periods = float(theta) ** (np.arange(0, dims, 2) / dims)
    if kind == "linear":
        return periods * factor, 1.0
    if kind == "proportional":
        periods[int(settings.get("partial_rotary_factor", 1) * dims // 2) :] = np.inf
        return periods * factor, 1.0
    if kind == "yarn":
        return _blended(periods, factor, _yarn_ramp(dims, settings)), _yarn_magnitude(settings)
    if kind == "llama3":
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        turns = settings[ORIGINAL] / (2 * math.pi * periods)
        return _blended(periods, factor, (high - turns) / max(high - low, 1e-9)), 1.0
    if kind == "longrope":
        which = "long" if _is_long(settings, context) else "short"
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(settings[ORIGINAL]))
        magnitude: Any = settings.get(f"{which}_mscale", settings.get("attention_factor", usual))
        return periods * np.array(settings[f"{which}_factor"]), magnitude
    return periods, 1.0  # Dynamic scaling acts only on a context that is refused.


def _blended(periods: np.ndarray, factor: float, ramp: np.ndarray) -> np.ndarray:
    """Unchanged where `ramp` is 0 or less, and longer by `factor` where it is 1 or more."""
    share = ramp.clip(0, 1)
    return periods / (1 - share + share / factor)


def _yarn_ramp(dims: int, settings: Config) -> np.ndarray:
    low, high = (
        dims * math.log(settings[ORIGINAL] / (2 * math.pi * turns), settings["rope_theta"]) / 2
        for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    )
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dims - 1)
    return (np.arange(dims // 2) - low) / (high - low or 0.001)


def _yarn_magnitude(settings: Config) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(settings["factor"], 1))

    if "attention_factor" in settings:
        return settings["attention_factor"]
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return gain(settings["mscale"]) / gain(settings["mscale_all_dim"])
    return gain(1)

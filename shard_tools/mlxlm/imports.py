"""mlx-lm's modules. Take them from here, which guards their import."""

import resource

_set_limit = resource.setrlimit


def _raise_limit(kind: int, limits: tuple[int, int]) -> None:
    """mlx-lm sets the open-file limit on import, which fails under a hard limit of 256."""
    soft, hard = resource.getrlimit(kind)
    if soft != resource.RLIM_INFINITY:
        wanted = max(soft, limits[0])
        _set_limit(kind, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))


resource.setrlimit = _raise_limit
try:
    from mlx_lm import sample_utils, utils
    from mlx_lm.models import activations, base, cache, gated_delta, switch_layers
finally:
    resource.setrlimit = _set_limit

__all__ = ["activations", "base", "cache", "gated_delta", "sample_utils", "switch_layers", "utils"]

"""Routing traces on disk: an .npz of `experts[layers, tokens, top_k]` and `num_experts`."""

from pathlib import Path

import numpy as np

from shard_tools.files import atomic
from shard_tools.formats.counts import open_npz

from ..errors import PagerError

VERSION = 1  # A file without one is of version 1.
MAX_EXPERTS = 2**15 - 1


def save_trace(path: Path, experts: np.ndarray, num_experts: int) -> None:
    with atomic(path) as file:
        np.savez_compressed(
            file,
            version=VERSION,
            experts=experts.astype(np.int16, copy=False),
            num_experts=num_experts,
        )


def load_trace(path: Path) -> tuple[np.ndarray, int]:
    try:
        with open_npz(path) as arrays:
            data = dict(arrays)
        if data.get("version", VERSION) > VERSION:
            raise PagerError(f"The trace {path} was made by a newer mep. Upgrade to use it.")
        experts, count = data["experts"], int(data["num_experts"].item())
        if experts.ndim != 3 or not experts.size or experts.dtype.kind not in "iu":
            raise ValueError("`experts` must be integers shaped [layers, tokens, top_k]")
        if not 0 <= experts.min() <= experts.max() < count <= MAX_EXPERTS:
            raise ValueError(f"`experts` must lie below `num_experts`, at most {MAX_EXPERTS}")
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise PagerError(f"{path} is not a trace: {cause}. Record one with --trace.") from error
    return experts, count

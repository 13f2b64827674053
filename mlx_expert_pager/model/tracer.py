"""Recording the routing of a model's whole life, for the option `trace`."""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np

from shard_tools import report
from shard_tools.files import scratch_folder
from shard_tools.formats.counts import MAX_BYTES

from ..paging.observer import Observer
from ..storage.traces import save_trace

LONGEST = MAX_BYTES - 4096  # Bytes of routing that can be read back, beside the archive's headers.


class Tracer(Observer):
    """Owns a nameless file, in which the routing waits so that it takes none of the budget."""

    needs_routing = True

    def __init__(self, path: Path, layers: int, experts: int):
        self._path, self._layers, self._experts = path, layers, experts
        self._file = tempfile.TemporaryFile(buffering=0, dir=scratch_folder())  # noqa: SIM115
        self._pending: dict[int, np.ndarray] = {}
        self._tokens = self._top_k = 0
        self._stopped = False

    def routed(self, layer: int, ids: np.ndarray) -> None:
        self._pending[layer] = ids.astype(np.int16)

    def pass_ended(self) -> None:
        pending, self._pending = self._pending, {}
        if self._stopped or len(pending) < self._layers:
            return
        chosen = np.stack([pending[layer] for layer in range(self._layers)], axis=1)
        start = self._tokens * chosen[0].nbytes
        if start + chosen.nbytes > LONGEST:
            return self._stop("a longer one could not be read back")
        written = 0
        with contextlib.suppress(OSError):
            written = os.pwrite(self._file.fileno(), chosen.tobytes(), start)
        if written < chosen.nbytes:
            return self._stop(f"{scratch_folder()} has no room for more")
        self._tokens, self._top_k = self._tokens + len(chosen), chosen.shape[2]

    def close(self) -> None:
        with contextlib.closing(self._file) as file:
            if self._tokens:
                shape = self._tokens, self._layers, self._top_k
                routing = np.memmap(file, np.int16, "r", shape=shape)
                save_trace(self._path, routing.swapaxes(0, 1), self._experts)
                report.inform(f"Wrote the routing of {self._tokens} tokens to {self._path}.")

    def _stop(self, reason: str) -> None:
        self._stopped = True
        report.warn(f"The trace ends after {self._tokens} tokens, since {reason}.")

"""Recording the routing of a model's whole life, for the option `trace`."""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np

from shard_tools import report
from shard_tools.files import scratch_folder
from shard_tools.formats.counts import MAX_BYTES

from ..paging.observer import RoutingRecorder
from ..storage.traces import save_trace

LONGEST = MAX_BYTES - 4096  # Bytes of routing that can be read back, beside the archive's headers.


class Tracer(RoutingRecorder):
    """Owns a nameless file, in which the routing waits so that it takes none of the budget."""

    def __init__(self, path: Path, layers: int, experts: int):
        super().__init__(layers)
        self._path, self._experts = path, experts
        self._file = tempfile.TemporaryFile(buffering=0, dir=scratch_folder())  # noqa: SIM115
        self._tokens = self._top_k = 0
        self._stopped = False

    def pass_ended(self) -> None:
        try:
            super().pass_ended()
            if not self._stopped and (routing := self.routing()) is not None:
                self._write(routing.swapaxes(0, 1))
        finally:
            self.passes = [[] for _ in self.passes]

    def _write(self, chosen: np.ndarray) -> None:
        """`[tokens, layers, top_k]`, so that each pass follows the last in the file."""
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
                shape = self._tokens, len(self.passes), self._top_k
                routing = np.memmap(file, np.int16, "r", shape=shape)
                save_trace(self._path, routing.swapaxes(0, 1), self._experts)
                report.inform(f"Wrote the routing of {self._tokens} tokens to {self._path}.")

    def _stop(self, reason: str) -> None:
        self._stopped = True
        report.warn(f"The trace ends after {self._tokens} tokens, since {reason}.")

"""The profile file: how often each task used each expert. It holds counts, never text."""

import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ShardError
from ..files import write_bytes

VERSION = 1
MAX_BYTES = 256 * 2**20


@dataclass
class Counts:
    """For each task, `uses[layers, experts]` over so many `tokens`."""

    structure: str
    uses: dict[str, np.ndarray] = field(default_factory=dict)
    tokens: dict[str, float] = field(default_factory=dict)
    # Experts that no build may lose, however rarely they are used. None until they are looked for.
    vital: np.ndarray | None = None

    def rates(self) -> dict[str, np.ndarray]:
        """The share of a task's tokens that use each expert."""
        return {task: self.uses[task] / n for task, n in self.tokens.items() if n > 0}

    def popularity(self, task: str | None = None) -> np.ndarray | None:
        """One task's rates, or the mean of all tasks'; None if there is nothing to go by."""
        rates = self.rates()
        if task is not None:
            return rates.get(task)
        return np.mean(list(rates.values()), axis=0) if rates else None

    def save(self, path: Path) -> None:
        tasks = sorted(self.uses)
        buffer = io.BytesIO()
        optional: dict[str, Any] = {} if self.vital is None else {"vital": self.vital}
        np.savez(
            buffer,
            **optional,
            version=VERSION,
            structure=self.structure,
            tasks=np.array(tasks, dtype=str),
            uses=np.array([self.uses[task] for task in tasks], dtype=np.float32),
            tokens=np.array([self.tokens[task] for task in tasks], dtype=np.float64),
        )
        write_bytes(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path, structure: str, shape: tuple[int, int]) -> "Counts":
        """Raises ShardError unless the file is a sound profile of such a model."""
        try:
            data = read_npz(path)
            if int(data["version"]) > VERSION:
                raise ShardError(f"The profile {path} was made by a newer mep. Upgrade to use it.")
            tasks, uses, tokens = [str(t) for t in data["tasks"]], data["uses"], data["tokens"]
            if str(data["structure"]) != structure or (tasks and uses.shape[1:] != shape):
                raise ShardError(f"The profile {path} belongs to another model.")
            if not all(np.isfinite(x).all() and (x >= 0).all() for x in (uses, tokens)):
                raise ValueError("impossible counts")
            return cls(
                structure,
                dict(zip(tasks, uses.astype(np.float32), strict=True)),
                dict(zip(tasks, map(float, tokens), strict=True)),
                data["vital"].astype(bool).reshape(shape) if "vital" in data else None,
            )
        except (ValueError, KeyError, TypeError) as error:
            raise ShardError(f"The profile {path} is damaged, or is not a profile.") from error


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Raises ValueError on anything but a sound archive of bounded size."""
    data = path.read_bytes() if path.stat().st_size <= MAX_BYTES else b""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError("too large")
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return dict(arrays)
    except Exception as error:  # zipfile, zlib and numpy's header parser each have their own.
        raise ValueError(f"not an .npz archive of at most {MAX_BYTES >> 20} MiB") from error

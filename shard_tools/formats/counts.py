"""The profile file: how often each task used each expert, and the learned score's weights. It holds
numbers and the tasks' names, never text. Version 1 had no weights."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShardError
from ..files import atomic

VERSION = 2
MAX_BYTES = 256 * 2**20
MAX_WEIGHT = 1e3  # Far beyond any that training gives.


class Weights(NamedTuple):
    """Of the learned score, in float32."""

    affinity: np.ndarray  # [layers, experts, experts]: what using one expert says of each other.
    bias: np.ndarray  # [layers, experts]


@dataclass
class Counts:
    """For each task, `uses[layers, experts]` over so many `tokens`."""

    structure: str
    uses: dict[str, np.ndarray] = field(default_factory=dict)
    tokens: dict[str, float] = field(default_factory=dict)
    # Experts that no build may lose, however rarely they are used. None until they are looked for.
    vital: np.ndarray | None = None
    # For each task that was calibrated: (router weight × output norm)², summed over its tokens.
    saliency: dict[str, np.ndarray] = field(default_factory=dict)

    def rates(self) -> dict[str, np.ndarray]:
        """The share of a task's tokens that use each expert."""
        return {task: self.uses[task] / n for task, n in self.tokens.items() if n > 0}

    def popularity(self, task: str | None = None) -> np.ndarray | None:
        """One task's rates, or the mean of all tasks'; None if there is nothing to go by."""
        rates = self.rates()
        if task is not None:
            return rates.get(task)
        return np.mean(list(rates.values()), axis=0) if rates else None

    def save(self, path: Path, weights: Weights | None = None) -> None:
        tasks = sorted(self.uses)
        optional: dict[str, Any] = {} if self.vital is None else {"vital": self.vital}
        if self.saliency and tasks:
            rows = [self.saliency.get(task, 0 * self.uses[task]) for task in tasks]
            optional["saliency"] = np.array(rows, dtype=np.float32)
        # A model with so many experts that the file couldn't be read back learns anew in each run.
        if weights and weights.affinity.nbytes < 0.75 * MAX_BYTES:
            # Layer by layer, because numpy copies each array that it writes or reads.
            optional |= {f"affinity_{n}": layer for n, layer in enumerate(weights.affinity)}
            optional["bias"] = weights.bias
        with atomic(path) as file:
            np.savez(
                file,
                **optional,
                version=VERSION,
                structure=self.structure,
                tasks=np.array(tasks, dtype=str),
                uses=np.array([self.uses[task] for task in tasks], dtype=np.float32),
                tokens=np.array([self.tokens[task] for task in tasks], dtype=np.float64),
            )

    @classmethod
    def load(cls, path: Path, structure: str, shape: tuple[int, int]) -> "Counts":
        """Raises ShardError unless the file is a sound profile of such a model."""
        with _opened(path) as data:
            if int(data["version"]) > VERSION:
                raise ShardError(f"The profile {path} was made by a newer mep. Upgrade to use it.")
            tasks, uses, tokens = [str(t) for t in data["tasks"]], data["uses"], data["tokens"]
            if str(data["structure"]) != structure or (tasks and uses.shape[1:] != shape):
                raise ShardError(f"The profile {path} belongs to another model.")
            saliency = data["saliency"].reshape(uses.shape) if "saliency" in data else 0 * uses
            if not all(np.isfinite(x).all() and (x >= 0).all() for x in (uses, tokens, saliency)):
                raise ValueError("impossible counts")
            if "bias" in data:
                _check_weights(data["bias"], shape)
                for layer in range(shape[0]):
                    _check_weights(data[f"affinity_{layer}"], (shape[1], shape[1]))
            return cls(
                structure,
                dict(zip(tasks, uses.astype(np.float32), strict=True)),
                dict(zip(tasks, map(float, tokens), strict=True)),
                data["vital"].astype(bool).reshape(shape) if "vital" in data else None,
                {task: sums for task, sums in zip(tasks, saliency) if sums.any()},
            )


def read_weights(path: Path, into: Weights) -> bool:
    """Of a profile that `Counts.load` has accepted. False if it has none."""
    with _opened(path) as data:
        if "bias" not in data:
            return False
        into.bias[:] = data["bias"]
        for layer, affinity in enumerate(into.affinity):
            affinity[:] = data[f"affinity_{layer}"]
        return True


def _check_weights(array: np.ndarray, shape: tuple[int, int]) -> None:
    if array.shape != shape or array.dtype.kind != "f" or not (abs(array) < MAX_WEIGHT).all():
        raise ValueError("impossible weights")


@contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with open_npz(path) as data:
            yield data
    except (ValueError, KeyError, TypeError) as error:
        raise ShardError(f"The profile {path} is damaged, or is not a profile.") from error


@contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Each array is read when it is asked for. Raises ValueError on anything but a sound archive of
    bounded size."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as arrays:
                assert arrays.zip
                if sum(entry.file_size for entry in arrays.zip.infolist()) > MAX_BYTES:
                    raise zipfile.LargeZipFile
                yield arrays
        except (ShardError, KeyError):
            raise
        except Exception as error:  # zipfile, zlib and numpy's header parser each have their own.
            raise ValueError(f"not an .npz archive of at most {MAX_BYTES >> 20} MiB") from error

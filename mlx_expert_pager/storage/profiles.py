"""Each model's profile on this machine: learned from use, faded with age, shared by processes."""

import os
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from shard_tools import report
from shard_tools.errors import ShardError
from shard_tools.files import data_home, fingerprint, saving
from shard_tools.formats.catalog import Catalog
from shard_tools.formats.counts import Counts, Weights, read_weights
from shard_tools.formats.manifest import Manifest
from shard_tools.sources.folder import PROFILE, Source

HALF_LIFE = 20_000  # A task's counts halve over so many further tokens of that task.
MAX_TASKS = 32  # A server's clients can name tasks, and each takes memory.
MIN_TOKENS = 32  # Fewer say more about one sentence than about a task.


def plain_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "--", name)[-120:].lstrip(".")


def model_key(source: Source, catalog: Catalog) -> str:
    """The same for a checkpoint and the builds made from it, unless baking changed the routing."""
    name = catalog.source["name"] if isinstance(catalog, Manifest) else source.short_name
    absent = [[layout is None for layout in layer.layouts] for layer in catalog.layers]
    mark = fingerprint(absent) if any(map(any, absent)) else catalog.structure
    return f"{plain_name(str(name))}-{mark[:8]}"


class Profiles:
    """Owns what has been learned and not yet saved. Any thread may call it."""

    def __init__(self, source: Source, catalog: Catalog):
        self.path = data_home() / "profiles" / f"{model_key(source, catalog)}.npz"
        # What calibration alone has taught. It says nothing of private use, so it may be published.
        self.calibration = self.path.with_suffix(".calibration.npz")
        self._shipped: Path | None = source.folder / PROFILE
        self._structure, self._shape = catalog.structure, catalog.shape
        self._unsaved = Counts(self._structure)
        self._lock = threading.Lock()
        self.counts = self._read()

    def learn(self, task: str, uses: np.ndarray, tokens: int) -> None:
        with self._lock:
            known = self.counts.tokens.keys() | self._unsaved.tokens.keys()
            if task not in known and len(known) >= MAX_TASKS:
                return
            self._unsaved.uses[task] = self._unsaved.uses.get(task, 0) + uses.reshape(self._shape)
            self._unsaved.tokens[task] = self._unsaved.tokens.get(task, 0) + tokens

    @property
    def unsaved_tokens(self) -> float:
        with self._lock:
            return sum(self._unsaved.tokens.values())

    def rates(self) -> dict[str, np.ndarray]:
        counts = self.counts
        return {t: rate for t, rate in counts.rates().items() if counts.tokens[t] >= MIN_TOKENS}

    def save(self, weights: Weights | None = None, calibrated: Weights | None = None) -> None:
        """Add the new counts to the file as it is now, which another process may have changed.
        Weights can't be added up, so these replace the file's. With the weights that calibration
        alone has trained, the counts go to its file too."""
        with self._lock:
            new, self._unsaved = self._unsaved, Counts(self._structure)
        if new.tokens:
            self.counts = _merged(self.counts, new)  # It stands if the file can't be written.
            with saving("The profile"):
                self.merge(new, weights, calibrated)

    def merge(
        self, new: Counts, weights: Weights | None = None, calibrated: Weights | None = None
    ) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            counts = _merged(self._read(), new)
            counts.save(self.path, weights or self._weights_of(self.path))
            if calibrated:
                _merged(self._read_own(self.calibration), new).save(self.calibration, calibrated)
        self.counts = counts

    def add_file(self, path: Path) -> None:
        """Its counts are added to ours. If it has weights, they replace ours."""
        self.merge(self.load(path), self._weights_of(path))

    def export(self, path: Path) -> None:
        self.counts.save(path, self._weights_of(self.path, self._shipped))

    def read_weights(self, into: Weights) -> bool:
        """Those learned here, or else those that came with the shards. False if there are none."""
        return _read_first([self.path, self._shipped], into)

    def read_calibrated_weights(self, into: Weights) -> bool:
        self._read_own(self.calibration)  # Sets it aside if it is damaged.
        return _read_first([self.calibration], into)

    def _weights_of(self, *paths: Path | None) -> Weights | None:
        shape = self._shape
        weights = Weights(np.empty((*shape, shape[1]), np.float32), np.empty(shape, np.float32))
        return weights if _read_first(paths, weights) else None

    def load(self, path: Path) -> Counts:
        return Counts.load(path, self._structure, self._shape)

    def _read_own(self, path: Path) -> Counts:
        if os.path.exists(path):
            try:
                return self.load(path)
            except ShardError as error:
                aside = next(
                    name
                    for n in range(10**6)
                    if not (name := path.with_suffix(f".set-aside-{n}")).exists()
                )
                with saving("The profile"):
                    path.replace(aside)
                    report.warn(f"{error} It is set aside as {aside.name}, and a new one begins.")
        return Counts(self._structure)

    def _read(self) -> Counts:
        counts = self._read_own(self.path)
        if self._shipped and self._shipped.exists():
            try:
                shipped = self.load(self._shipped)
                counts.uses = shipped.uses | counts.uses
                counts.tokens = shipped.tokens | counts.tokens
                counts.saliency = shipped.saliency | counts.saliency
                counts.vital = shipped.vital if counts.vital is None else counts.vital
            except ShardError as error:
                self._shipped = None
                report.warn(f"{error} It is ignored.")
        return counts


def _read_first(paths: Iterable[Path | None], into: Weights) -> bool:
    for path in paths:
        # A damaged file that couldn't be set aside has been reported already.
        with suppress(ShardError, OSError):
            if path and read_weights(path, into):
                return True
    return False


def _merged(old: Counts, new: Counts) -> Counts:
    vital = old.vital if new.vital is None else new.vital
    added = {task: old.saliency.get(task, 0) + sums for task, sums in new.saliency.items()}
    merged = Counts(old.structure, dict(old.uses), dict(old.tokens), vital, old.saliency | added)
    for task, tokens in new.tokens.items():
        uses = new.uses[task].astype(np.float32)
        # Whole layers don't report their routing; they keep the rates they had.
        unseen = ~uses.any(axis=1)
        if unseen.any() and not unseen.all():
            before = old.popularity(task)
            uses[unseen] = uses[~unseen].mean() if before is None else tokens * before[unseen]
        fade = 0.5 ** (tokens / HALF_LIFE)
        merged.uses[task] = old.uses.get(task, 0) * fade + uses
        merged.tokens[task] = old.tokens.get(task, 0) * fade + tokens
    return merged

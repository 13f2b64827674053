"""Prefixes on disk, which outlast the process.

A *segment* has the keys and values of up to 512 tokens, for the layers that keep every token. It is
named by a hash of the whole prefix up to its first token. So from any point of a prompt one name
leads to the segment that goes on from there, and there is no index to keep in step. A prompt that
parts from a segment in the middle uses its start, and goes on in a segment of its own.

A *state* is a checkpoint of the other layers, named by its length and a hash of its prefix.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

import numpy as np
import xxhash

from shard_tools import report
from shard_tools.errors import ShardError
from shard_tools.files import fingerprint, require_disk, saving
from shard_tools.sources.folder import Source

from ...backends import Backend
from ...chat.prompt import shared_length
from ...model.kvcache import slices
from ...storage.prompts import PromptStore, expire_prompts, prompts_home
from ..prompt_cache import SHORT, SPACING, PromptCache
from .kvfile import KvFile, Writer, is_kind

VERSION = 2
KIND = "mep.prefix"
# The version of the files' names, and the last release that changed what a model puts in its cache.
# After a change to either, no earlier file is used.
NAMING, COMPUTED_AS = 1, "0.1.0"
SPARE_DISK = 500 * 10**6  # Left free for other programs.
TIDY_SECONDS = 3600


def open_disk(model: Source, identity: Any, backend: Backend, limit: int) -> "DiskPrefixes | None":
    """None if `limit` is zero. What earlier runs stored expires even then."""
    if not limit:
        expire_prompts()
        return None
    report.inform(
        f"Up to {report.size(limit)} of prompts and replies are kept for a week in "
        f"{prompts_home()}, for you alone to read. `mep cache remove --prompts` deletes them."
    )
    code = [found.version for name in ("mlx", "mlx-lm") for found in distributions(name=name)]
    kernels = [type(backend).__name__, backend.describe()]
    return DiskPrefixes(model, [identity, kernels, [*code, COMPUTED_AS]], limit)


@dataclass(frozen=True)
class _Segment:
    """A file, and the tokens of a prompt that it holds."""

    name: str
    file: KvFile
    start: int
    end: int


class _Names:
    """Of the files for each start of one list of tokens, from the store's folder."""

    def __init__(self, folder: str, key: str, cache: PromptCache, tokens: list[int]):
        scope = [key, cache.adapter, *([cache.salt] if cache.salt else [])]
        self.tokens, self._folder = tokens, folder
        self._scope, self._ids = fingerprint(scope).encode(), np.array(tokens, "<u4")

    def segment(self, start: int) -> str:
        return f"{self._folder}/{self._hash(start + 1)}.kv"

    def state(self, length: int) -> str:
        return f"{self._folder}/{length}-{self._hash(length)}.state"

    def _hash(self, length: int) -> str:
        return xxhash.xxh3_128_hexdigest(self._scope + self._ids[:length].tobytes())


class _Unreadable(Exception):
    """The file of this name is missing, damaged or of a newer version."""


class DiskPrefixes:
    """Owns the one write that may be under way, on a thread of its own. Only the engine's thread
    calls it. A write that fails is reported once, and loses nothing but the prefix."""

    def __init__(self, model: Source, identity: Any, limit: int):
        """`identity` is all that decides a cache's contents, besides its adapter and tokens."""
        self._key = fingerprint([NAMING, identity])
        self._folder = model.stored_in(prompts_home(), self._key[:12]).name
        self._store, self._limit = PromptStore(limit), limit
        self._writer: threading.Thread | None = None
        # Whether there is memory for a copy of what is written. If not, the caller writes it.
        self.in_background = False
        self._said_too_small = False
        with saving("The prompt cache"):
            self._tidy()

    @property
    def busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def load(self, cache: PromptCache, tokens: list[int], cut: Callable[[int], int]) -> None:
        """Extend `cache`, which holds a start of `tokens`, by as much of them as is on disk.
        Given how many tokens that is, `cut` says how many of them to keep."""
        self.wait()
        names, damaged = self._names(cache, tokens), set[str]()
        while True:
            try:
                return self._load(cache, names, damaged, cut)
            except _Unreadable as error:
                damaged.add(error.args[0])
                self._remove(error.args[0])

    def write_next(self, cache: PromptCache, finished: bool) -> bool:
        """The first settled segment that isn't on disk, or else the state of a `finished` cache.
        Returns whether there may be more."""
        if cache.settled < SHORT:
            return False
        self.wait()
        names = self._names(cache, cache.tokens[: cache.settled])
        chain = self._chain(names, set())
        needs, start = [segment.name for segment in chain], chain[-1].end if chain else 0
        if start < cache.stored:
            return False  # The last write failed or didn't fit, and so would this one.
        if start == cache.settled:
            if finished:
                self.write_state(cache)
            self._store.used(needs)
            return False
        cache.stored = end = min(start + SPACING, cache.settled)
        spans = [slices.span(layer, start, end) for layer in cache.rewindable_layers]
        self._write(names.segment(start), cache.tokens[start:end], spans, needs)
        return True

    def write_state(self, cache: PromptCache) -> None:
        """Of the cache as it is now, unless one is on disk for about the same place."""
        length = len(cache.tokens)
        if cache.rewinds or length < SHORT:
            return
        self.wait()
        names = self._names(cache, cache.tokens)
        near = length if length % SPACING == 0 else length - SHORT
        if found := self._last_state(names, near, length, set()):
            self._store.used([names.state(found)])
        else:
            needs = [segment.name for segment in self._chain(names, set())]
            self._write(names.state(length), [], list(cache.snapshot().items()), needs)

    def _names(self, cache: PromptCache, tokens: list[int]) -> _Names:
        return _Names(self._folder, self._key, cache, tokens)

    def _load(
        self, cache: PromptCache, names: _Names, damaged: set[str], cut: Callable[[int], int]
    ) -> None:
        held, chain = len(cache.tokens), self._chain(names, damaged)
        length = chain[-1].end if chain else 0
        if not cache.rewinds:
            length = self._last_state(names, held + 1, length, damaged)
        else:  # Always cut, or `cached_tokens` would tell a right guess at a prompt from a wrong.
            length = cut(length)
        if length <= held:
            return
        used = [segment.name for segment in chain if segment.start < length]
        snapshot, parts = {}, []
        if not cache.rewinds:
            used.append(name := names.state(length))
            snapshot = dict(_read(name, self._open(name)))
        for segment in chain:
            first, last = max(segment.start, held), min(segment.end, length)
            if first < last:
                start, end = first - segment.start, last - segment.start
                parts.append(slices.part(_read(segment.name, segment.file), start, end))
        cache.append(names.tokens[held:length], parts, snapshot)
        if cache.store:  # Even a file's time would tell of the request.
            self._store.used(used)

    def _chain(self, names: _Names, damaged: set[str]) -> list[_Segment]:
        """The segments that hold the longest start of the tokens, in order."""
        chain, start = [], 0
        while start < len(names.tokens) and (name := names.segment(start)) not in damaged:
            try:
                file = self._open(name)
            except _Unreadable as error:
                if not isinstance(error.__cause__, FileNotFoundError):
                    self._remove(name)
                break
            wanted = names.tokens[start : start + SPACING]
            end = start + shared_length(file.record["tokens"], wanted)
            chain.append(_Segment(name, file, start, end))
            start = end
        return chain

    def _last_state(self, names: _Names, least: int, most: int, damaged: set[str]) -> int:
        """The greatest length from `least` to `most` that has a state, or 0."""
        try:
            files = os.listdir(self._store.folder / self._folder)
        except OSError:
            return 0
        lengths = {int(head) for name in files if (head := name.partition("-")[0]).isdecimal()}
        for length in sorted((n for n in lengths if least <= n <= most), reverse=True):
            if (name := names.state(length)) not in damaged and self._store.has(name):
                return length
        return 0

    def _open(self, name: str) -> KvFile:
        path = self._store.folder / name
        try:
            file = KvFile.open(path, KIND) if is_kind(path, KIND) else KvFile.open_version_1(path)
        except (OSError, ShardError) as error:
            raise _Unreadable(name) from error
        record = file.record
        if not file.intact or record.get("name") != path.name or record["version"] > VERSION:
            raise _Unreadable(name)
        return file

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            (self._store.folder / name).unlink()

    def _tidy(self) -> None:
        self._tidied = time.time()
        self._store.tidy()

    def _write(self, name: str, tokens: list[int], tree: Any, needs: list[str]) -> None:
        """It is of no use without the files that it `needs`, so they will outlast it."""
        record = {"version": VERSION, "name": os.path.basename(name), "tokens": tokens}
        writer, store = Writer(KIND, record | {"cache": tree}), self._store
        if writer.nbytes > self._limit and not self._said_too_small:
            self._said_too_small = True
            report.warn(
                f"A prompt cache of {report.size(self._limit)} can't hold a file of "
                f"{report.size(writer.nbytes)}, so long prompts are not kept. Make it larger."
            )

        def write() -> None:
            with saving("The prompt cache"):
                if time.time() - self._tidied > TIDY_SECONDS:
                    self._tidy()
                with store.adding(name, writer.nbytes, self._folder, needs=set(needs)) as file:
                    if file:
                        require_disk(store.folder, writer.nbytes + SPARE_DISK)
                        writer.write(file)
                store.used([*needs, name])

        if not self.in_background:
            return write()
        writer.detach()
        self._writer = threading.Thread(target=write, name="mep-prompt-cache", daemon=True)
        self._writer.start()


def _read(name: str, file: KvFile) -> Any:
    try:
        return file.cache()
    except (OSError, ShardError) as error:
        raise _Unreadable(name) from error

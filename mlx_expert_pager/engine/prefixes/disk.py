"""Prefixes on disk, which outlast the process.

A *segment* has the keys and values of up to 512 tokens, for the layers that keep every token. It is
named by a hash of the whole prefix up to its first token. So from any point of a prompt one name
leads to the segment that goes on from there, and there is no index to keep in step. A prompt that
parts from a segment in the middle uses its start, and goes on in a segment of its own.

A *state* is a checkpoint of the other layers, named by its length and a hash of its prefix.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from shard_tools import report
from shard_tools.files import fingerprint, saving

from ...chat.prompt import shared_length
from ...model.kvcache import slices
from ...storage.prompts import PromptFolder
from ..prompt_cache import SHORT, SPACING, PromptCache
from .entry import VERSION, Entry, NewEntry, Unreadable


@dataclass(frozen=True)
class _Link:
    """A segment, and the tokens of a prompt that it holds."""

    entry: Entry
    start: int
    end: int


class _Names:
    """Of the files for each start of one list of tokens."""

    def __init__(self, key: str, cache: PromptCache, tokens: list[int]):
        scope = [key, cache.adapter, *([cache.salt] if cache.salt else [])]
        self.tokens = tokens
        self._salt, self._ids = fingerprint(scope).encode(), np.array(tokens, "<u4")

    def segment(self, start: int) -> str:
        return f"{self._hash(start + 1)}.kv"

    def state(self, length: int) -> str:
        return f"{length}-{self._hash(length)}.state"

    def _hash(self, length: int) -> str:
        return xxhash.xxh3_128_hexdigest(self._salt + self._ids[:length].tobytes())


class DiskPrefixes:
    """Owns the one write that may be under way, on a thread of its own. Only the engine's thread
    calls it. A write that fails is said once, and loses nothing but the prefix."""

    def __init__(self, model: str, identity: Any, limit: int):
        """`identity` is all that decides a cache's contents, besides its adapter and tokens."""
        self._key = fingerprint([VERSION, identity])
        self._folder = PromptFolder(f"{model.replace('/', '--')}@{self._key[:12]}", limit)
        self._writer: threading.Thread | None = None
        # Whether there is memory for a copy of what is written. If not, the caller writes it.
        self.in_background = False
        self._said_too_small = False
        with saving("The prompt cache"):
            self._folder.tidy()

    @property
    def busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def load(self, cache: PromptCache, tokens: list[int], cut: Callable[[int], int]) -> None:
        """Extend `cache`, which holds a start of `tokens`, by as much of them as is on disk. If
        they part from a segment in its middle, `cut` says how many to keep of those before."""
        self.wait()
        names, damaged = _Names(self._key, cache, tokens), set[str]()
        while True:
            try:
                return self._load(cache, names, damaged, cut)
            except Unreadable as error:
                damaged.add(error.name)
                self._folder.remove(error.name)

    def write_next(self, cache: PromptCache, finished: bool) -> bool:
        """The first settled segment that isn't on disk, or else the state of a `finished` cache.
        Returns whether there may be more."""
        if cache.settled < SHORT:
            return False
        self.wait()
        names = _Names(self._key, cache, cache.tokens[: cache.settled])
        chain = self._chain(names, set())
        needs, start = [link.entry.path.name for link in chain], chain[-1].end if chain else 0
        if start < cache.stored:
            return False  # The last write failed or didn't fit, and so would this one.
        if start == cache.settled:
            if finished:
                self.write_state(cache)
            self._folder.touch(needs)
            return False
        cache.stored = end = min(start + SPACING, cache.settled)
        segment = [slices.span(layer, start, end) for layer in cache.rewindable_layers]
        self._write(NewEntry(names.segment(start), cache.tokens[start:end], segment), needs)
        return True

    def write_state(self, cache: PromptCache) -> None:
        """Of the cache as it is now, unless one is on disk for about the same place."""
        length = len(cache.tokens)
        if cache.rewinds or length < SHORT:
            return
        self.wait()
        names = _Names(self._key, cache, cache.tokens)
        near = length if length % SPACING == 0 else length - SHORT
        if found := self._last_state(names, near, length, set()):
            self._folder.touch([names.state(found)])
        else:
            needs = [link.entry.path.name for link in self._chain(names, set())]
            self._write(NewEntry(names.state(length), [], list(cache.snapshot().items())), needs)

    def _load(
        self, cache: PromptCache, names: _Names, damaged: set[str], cut: Callable[[int], int]
    ) -> None:
        held, chain = len(cache.tokens), self._chain(names, damaged)
        length = chain[-1].end if chain else 0
        if not cache.rewinds:
            length = self._last_state(names, held + 1, length, damaged)
        elif chain and length - chain[-1].start < len(chain[-1].entry.index["tokens"]):
            length = cut(length)
        if length <= held:
            return
        used = [link.entry.path.name for link in chain if link.start < length]
        snapshot, segments = {}, []
        if not cache.rewinds:
            used.append(names.state(length))
            snapshot = dict(Entry.open(self._folder.path / used[-1]).read())
        for link in chain:
            first, last = max(link.start, held), min(link.end, length)
            if first < last:
                segments.append(
                    slices.part(link.entry.read(), first - link.start, last - link.start)
                )
        cache.append(names.tokens[held:length], segments, snapshot)
        self._folder.touch(used if cache.store else [])

    def _chain(self, names: _Names, damaged: set[str]) -> list[_Link]:
        """The segments that hold the longest start of the tokens, in order."""
        chain, start = [], 0
        while start < len(names.tokens) and (name := names.segment(start)) not in damaged:
            try:
                entry = Entry.open(self._folder.path / name)
            except Unreadable as error:
                if not isinstance(error.__cause__, FileNotFoundError):
                    self._folder.remove(name)
                break
            end = start + shared_length(
                entry.index["tokens"], names.tokens[start : start + SPACING]
            )
            chain.append(_Link(entry, start, end))
            start = end
        return chain

    def _last_state(self, names: _Names, least: int, most: int, damaged: set[str]) -> int:
        """The greatest such length that has a state, or 0."""
        files = set(self._folder.names()) - damaged
        lengths = {int(head) for name in files if (head := name.partition("-")[0]).isdecimal()}
        fitting = sorted((n for n in lengths if least <= n <= most), reverse=True)
        return next((n for n in fitting if names.state(n) in files), 0)

    def _write(self, entry: NewEntry, needs: list[str]) -> None:
        if entry.nbytes > self._folder.limit and not self._said_too_small:
            self._said_too_small = True
            report.warn(
                f"A prompt cache of {report.size(self._folder.limit)} can't hold a file of "
                f"{report.size(entry.nbytes)}, so long prompts are not kept. Make it larger."
            )

        def write() -> None:
            with (
                saving("The prompt cache"),
                self._folder.adding(entry.name, entry.nbytes, needs) as file,
            ):
                if file:
                    entry.write(file)

        if not self.in_background:
            return write()
        entry.detach()
        self._writer = threading.Thread(target=write, name="mep-prompt-cache", daemon=True)
        self._writer.start()

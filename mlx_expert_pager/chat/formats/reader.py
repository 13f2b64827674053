"""Reading text that is still being written.

A format is parsed by a generator, written as if the whole text were there. Each of the Reader's
calls yields until its answer can no longer change, so no result depends on how the text is cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Write = Callable[[str], object]
Marker = str | tuple[str, ...]  # Whitespace may stand between the parts of a tuple.
END = "\udfff"  # It follows the last character. No decoded text holds a lone surrogate.
_SPACE, _NO, _UNDECIDED = re.compile(r"\s*"), -1, -2


class Malformed(Exception):
    """The text is not the call that it seemed to start."""


class Reader:
    """Owns the text and a position in it, which a parser may set back. One thread uses it."""

    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.marker_start = 0  # Of the last one that `until` found.
        self.cut = False  # A limit ended the text, and not its writer.

    @property
    def marker(self) -> str:
        """The text of the one that `until` has just found."""
        return self.text[self.marker_start : self.at]

    def until(self, markers: Sequence[Marker], write: Write) -> Parse[Marker]:
        """Writes what comes before the first of `markers`, and consumes the marker. END is one.

        Of two that start at the same place, the one that is listed first counts.
        """
        markers = (*markers, END)
        firsts = {marker[0][:1] for marker in markers}  # Empty for one that starts with whitespace.
        while True:
            start, end = self.at, _NO
            while self.at < len(self.text):
                letter = self.text[self.at]
                if letter in firsts or ("" in firsts and not letter.isalnum()):
                    found, end = self._first(markers, self.at)
                    if end != _NO:
                        break
                self.at += 1
            if start < self.at:
                write(self.text[start : self.at])
            if end >= 0:
                self.marker_start, self.at = self.at, end
                return found
            yield

    def collect(self, markers: Sequence[Marker]) -> Parse[tuple[str, Marker]]:
        start = self.at
        found = yield from self.until(markers, len)
        return self.text[start : self.marker_start], found

    def take(self, *markers: Marker) -> Parse[Marker | None]:
        """Consumes whitespace and one of `markers`, if that is what comes next."""
        while True:
            found, end = self._first(markers, self._after_space(self.at))
            if end == _NO:
                return None
            if end >= 0:
                self.at = end
                return found
            yield

    def sees(self, *markers: Marker) -> Parse[Marker | None]:
        start = self.at
        found = yield from self.take(*markers)
        self.at = start
        return found

    def expect(self, *markers: Marker) -> Parse[Marker]:
        if (found := (yield from self.take(*markers))) is None:
            raise Malformed
        return found

    def run(self, letters: re.Pattern[str]) -> Parse[str]:
        """Consumes what `letters` matches. It must match each prefix of a match, even ""."""
        while (end := letters.match(self.text, self.at).end()) == len(self.text):  # type: ignore[union-attr]
            yield
        start, self.at = self.at, end
        return self.text[start:end]

    def skip_space(self) -> Parse[str]:
        return self.run(_SPACE)

    def check_whole(self) -> None:
        """A missing closing tag is forgiven, unless a limit cut the text off there."""
        if self.cut and self.text.startswith(END, self._after_space(self.at)):
            raise Malformed

    def _after_space(self, at: int) -> int:
        return _SPACE.match(self.text, at).end()  # type: ignore[union-attr]

    def _first(self, markers: Sequence[Marker], at: int) -> tuple[Marker, int]:
        for marker in markers:
            if (end := self._end_of(marker, at)) != _NO:
                return marker, end
        return END, _NO

    def _end_of(self, marker: Marker, at: int) -> int:
        for index, part in enumerate((marker,) if isinstance(marker, str) else marker):
            at = self._after_space(at) if index else at
            if not self.text.startswith(part, at):
                return _UNDECIDED if part.startswith(self.text[at : at + len(part)]) else _NO
            at += len(part) if part != END else 0  # Every later call must meet END too.
        return at

"""Sorting generated text into reasoning, answer and calls as it arrives."""

from contextlib import suppress

from .formats.base import Format, Job, State, Style
from .formats.events import Events, Finished
from .formats.reader import END, Parse
from .replies import Chunk
from .request import Request


class Parser:
    """Owns one reply's text. What may be the start of a marker is held back until that is known."""

    def __init__(self, format: Format, style: Style, request: Request, state: State, begun: str):
        most = 0 if request.tool_choice == "none" else None if request.parallel_tool_calls else 1
        self.found = Events(most)
        self.finished = False  # By a stop string, an end marker or the last call that may be made.
        self._format, self._job = format, Job(request, style, state, self.found, begun)
        self._parse = self._read()

    @property
    def is_reasoning(self) -> bool:
        return self._job.state is State.REASONING

    @property
    def may_yet_reason(self) -> bool:
        return self._format.reasons_again or not (self.found.text or self.found.calls)

    @property
    def worth_a_checkpoint(self) -> bool:
        """Whether the next round's prompt is likely to diverge from the reply here."""
        job = self._job
        return bool(job.request.names) and self._format.may_be_rewritten_after(job.reader.text)

    @property
    def stopped_by(self) -> str | None:
        return self._job.stopped_by

    def feed(self, piece: str) -> list[Chunk]:
        """Each chunk is of one kind."""
        self._job.reader.text += piece
        next(self._parse, None)
        return self.found.take()

    def close(self, cut: bool) -> list[Chunk]:
        """`cut` says that a limit ended the reply. A call that it cut is no call."""
        self._job.reader.cut = cut
        return self.feed(END)

    def _read(self) -> Parse[None]:
        job = self._job
        with suppress(Finished):
            yield from job.read_text() if job.state is State.PLAIN else self._format.read(job)
        self.finished = True

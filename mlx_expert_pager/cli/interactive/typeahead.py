"""Reading a message while it is typed, so that little is left to read after Enter.

Each finished word is read as it comes. Whenever the message may be complete, it is read whole, with
the tokens that the chat template puts after it. The prefix cache takes back what turns out wrong.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ...errors import PagerError
from ..replies import ReplyStream

PAUSE = 0.3  # Seconds without a key, after which the message may be complete.
PASTE = 8  # Characters that arrive at once were pasted, and may be a complete message too.
_ENDS = tuple(".?!。？！")
LONGEST_WORD = 16  # Characters. Some languages have no spaces.


class Draft(NamedTuple):
    text: str
    whole: bool  # Otherwise it is read only as far as more typing can't change its tokens.


class Typeahead:
    """Owns one thread while a message is typed, and the request that this thread waits for."""

    def __init__(self, read: Callable[[Draft], ReplyStream]):
        """`read` starts a request that reads the conversation and the draft, and writes nothing."""
        self._read = read
        self._changed = threading.Condition()
        self._text: str | None = None  # None while no message is being typed.
        self._whole_at = 0.0  # When the text will count as complete.
        self._thread: threading.Thread | None = None
        self._reading: tuple[Draft, ReplyStream] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """It starts with what stands before any message, such as the system prompt."""
        self.finish(useful=False)
        self._text = ""
        self._thread = threading.Thread(target=self._run, name="mep-typeahead", daemon=True)
        self._thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._text = None
                self._changed.notify()

    def finish(self, useful: bool) -> None:
        """After `running`: wait for what is being read, or stop it if no message follows."""
        while self._thread and self._thread.is_alive():
            if not useful and (reading := self._reading):
                reading[1].cancel()
            self._thread.join(0.05)

    def typed(self, text: str) -> None:
        """For each change. It returns at once."""
        with self._changed:
            if self._text is None:
                return
            at_once = text.endswith(_ENDS) or len(text) - len(self._text) >= PASTE
            self._text, self._whole_at = text, time.monotonic() + (0 if at_once else PAUSE)
            if self._reading and not text.startswith(self._reading[0].text):
                self._reading[1].cancel()
            self._changed.notify()

    def _run(self) -> None:
        done = None
        while done := self._next(done):
            with suppress(PagerError):  # What is wrong with the message is said when it is sent.
                self._reading = done, (stream := self._read(done))
                stream.result()
            self._reading = None

    def _next(self, done: Draft | None) -> Draft | None:
        """Waits until there is something new to read. None once the message is sent."""
        with self._changed:
            while (text := self._text) is not None:
                left = self._whole_at - time.monotonic()
                # People mostly pause between words, and after a space another is to come.
                if text and left <= 0 and not text.endswith(" "):
                    draft = Draft(text, True)
                else:
                    draft = Draft(_finished_words(text), False)
                # After a whole reading, the words in it need not be read again.
                is_known = done and not draft.whole and done.text.startswith(draft.text)
                if draft != done and not is_known:
                    return draft
                self._changed.wait(left if left > 0 else None)
        return None


def _finished_words(text: str) -> str:
    return text[: max(0, text.rfind(" "), text.rfind("\n"), len(text) - LONGEST_WORD)].rstrip()

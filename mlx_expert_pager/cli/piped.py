"""The prompt of `mep run`: what is piped in, and then its argument."""

import select
import sys
from contextlib import suppress
from io import BufferedReader
from typing import cast

from shard_tools import report

from .. import texts
from ..chat.messages import joined
from ..errors import ContextError, UsageError

FIRST_READ = 2**18  # Characters of stdin that are read, and checked, before the model loads.
PATIENCE = 2.0  # Seconds of silence on stdin before it says what it is waiting for.


class PipedPrompt:
    """An argument of - stands for stdin alone, which is then read even from a terminal."""

    def __init__(self, argument: str | None, has_stdin: bool):
        if not has_stdin and (argument in ("-", None) or _has_piped_text()):
            raise UsageError(
                "mlx.launch does not pass on the end of stdin, so text can't be piped in. Give the "
                "whole prompt as an argument."
            )
        self._argument = texts.tidy(argument) if argument and argument != "-" else ""
        self._stdin, self._start = None, ""
        if has_stdin and sys.stdin and (argument == "-" or not sys.stdin.isatty()):
            if argument != "-" and _is_silent(PATIENCE):
                report.warn("Waiting for text on stdin. If there is none, add < /dev/null.")
            self._stdin = texts.TextReader(sys.stdin.buffer, "stdin")
            self._start = self._stdin.read(FIRST_READ)

    @property
    def is_empty(self) -> bool:
        return not (self._start + self._argument).strip()

    def whole(self, longest: int) -> str:
        """How much is worth reading depends on the context, which is known only after the load."""
        piped = self._start
        if self._stdin and len(piped) == FIRST_READ:
            piped += self._stdin.read(max(0, longest - len(piped)))
            if self._stdin.read(1):
                raise ContextError(
                    "The text on stdin is far longer than the context holds. Send a part of it, "
                    "or use a larger --context."
                )
        return joined(piped.removesuffix("\n") if piped.strip() else "", self._argument)


def _has_piped_text() -> bool:
    if not sys.stdin or sys.stdin.isatty() or _is_silent(0):
        return False
    return bool(cast(BufferedReader, sys.stdin.buffer).read1().strip())


def _is_silent(seconds: float) -> bool:
    with suppress(OSError, ValueError):  # It may have no descriptor.
        return not select.select([sys.stdin], [], [], seconds)[0]
    return False

"""Reading the chat's messages, from a terminal or from a pipe."""

import os
import sys
from collections.abc import Callable, Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from shard_tools.files import data_home, saving

from ... import texts

FENCE = '"""'


class _History(FileHistory):
    """The chat goes on if its history can't be kept."""

    def __init__(self) -> None:
        super().__init__(data_home() / "history")

    def load_history_strings(self) -> Iterable[str]:
        with saving("The chat's history"):
            return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        with saving("The chat's history"):
            data_home().mkdir(parents=True, exist_ok=True)
            os.close(os.open(self.filename, os.O_CREAT, 0o600))  # What people type is theirs alone.
            super().store_string(string)


def reader(commands: list[str], longest: int, typed: Callable[[str], None]) -> Callable[[], str]:
    """Each call of the result gives one message, or raises EOFError. `typed` sees each change."""
    if sys.stdin.isatty() and sys.stdout.isatty():
        return _terminal(commands, typed)
    # One character more than can fit, so that a longer line is refused, and not cut.
    lines = texts.TextReader(sys.stdin.buffer, "stdin").lines(longest + 1)

    def read() -> str:
        if (text := next(lines, None)) is None:
            raise EOFError
        text = text.rstrip("\n")
        while _is_open(text) and (line := next(lines, None)) is not None:
            text += "\n" + line.rstrip("\n") if len(text) <= longest or FENCE in line else ""
        return _unfenced(text)

    return read


def _terminal(commands: list[str], typed: Callable[[str], None]) -> Callable[[], str]:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _is_open(buffer.text):
            buffer.insert_text("\n")
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    prompt: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=keys,
        history=_History(),
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
    )
    prompt.default_buffer.on_text_changed += lambda buffer: typed(buffer.text)
    return lambda: _unfenced(prompt.prompt())


def _split(text: str) -> tuple[str, str]:
    """A command, if the text starts with one, and the rest."""
    word, _, rest = text.strip().partition(" ")
    return (f"{word} ", rest.lstrip()) if word.startswith("/") else ("", text.strip())


def _is_open(text: str) -> bool:
    body = _split(text)[1]
    return body.startswith(FENCE) and body.count(FENCE) % 2 == 1


def _unfenced(text: str) -> str:
    command, body = _split(text)
    if not (body.startswith(FENCE) and body[len(FENCE) :].endswith(FENCE)):
        return text
    return command + body[len(FENCE) : -len(FENCE)].strip("\n")

"""Reading the chat's messages, from a terminal or from a pipe."""

import os
import sys
from collections.abc import Callable, Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from shard_tools.files import data_home, replacing, saving

from ... import texts

FENCE = '"""'


class History(FileHistory):
    """What Up and Ctrl-R recall. The chat goes on if it can't be kept."""

    def __init__(self) -> None:
        self._path, self._new = data_home() / "history", list[str]()
        super().__init__(self._path)

    def load_history_strings(self) -> Iterable[str]:
        with saving("The chat's history"):
            return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        self._new.append(string)
        with saving("The chat's history"):
            data_home().mkdir(parents=True, exist_ok=True)
            os.close(os.open(self._path, os.O_CREAT, 0o600))  # What people type is theirs alone.
            super().store_string(string)

    def take_new(self) -> list[str]:
        """The lines that were typed since this was last called."""
        new, self._new = self._new, []
        return new

    def forget(self, lines: Iterable[str]) -> None:
        unwanted, stored = set(map(_bare, lines)), list(self.load_history_strings())
        kept = [line for line in stored if _bare(line) not in unwanted]
        self._loaded_strings = kept
        if kept != stored:
            with replacing(self._path) as temporary:
                temporary.touch(0o600)
                for line in reversed(kept):
                    FileHistory(temporary).store_string(line)


def at_a_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def from_pipe(longest: int) -> Callable[[], str]:
    """Each call of the result gives one message, or raises EOFError."""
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


def from_terminal(
    commands: list[str], history: History, typed: Callable[[str], None]
) -> Callable[[], str]:
    """The same from the keyboard. `typed` is given the text after each change."""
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
        history=history,
        enable_suspend=True,
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
    )
    prompt.default_buffer.on_text_changed += lambda buffer: typed(buffer.text)
    return lambda: _unfenced(prompt.prompt())


def so_far(text: str) -> str:
    """The message that would be sent if this text were finished now."""
    return _unfenced(text + FENCE * _is_open(text))


def _bare(line: str) -> str:
    return _unfenced(line).encode(errors="replace").decode().strip()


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

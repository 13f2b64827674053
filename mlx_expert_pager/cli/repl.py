"""The interactive chat."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory
from rich.console import Console

from shard_tools.files import data_home, saving
from shard_tools.report import size

from .. import texts
from ..api.conversation import Conversation
from ..api.session import Session
from ..api.stream import Stream
from ..chat.replies import Reply
from ..errors import PagerError, UsageError
from ..placement.classifier import GENERAL
from .display import display, show_table
from .expert_map import draw_map

HELP = {
    "/help": "this list",
    "/stats": "counters since the model loaded",
    "/map": "which experts are hot, resident, on disk or remote",
    "/task [NAME]": "show or set the task; auto lets the classifier choose",
    "/budget [SIZE]": "show or change the budget",
    "/save FILE": "save the conversation with its cache",
    "/load FILE": "resume a saved conversation",
    "/reset": "forget the conversation",
    "/exit": "leave; so does Ctrl-D",
}


def write_reply(stream: Stream) -> Reply:
    screen, thinking = display(), False
    try:
        for chunk in stream:
            screen.write(chunk.reasoning, reasoning=True)
            if thinking and chunk.text:
                screen.write("\n\n", reasoning=True)
            thinking = bool(chunk.reasoning or thinking) and not chunk.text
            screen.write(chunk.text)
    finally:
        screen.stop()
        screen.write("\n" * screen.mid_line, reasoning=thinking)
    return stream.result()


def summary(reply: Reply) -> str:
    s = reply.stats
    parts = [
        f"{s.decode_tps:.1f} tokens/s",
        f"prompt {s.prompt_tokens} ({s.cached_tokens} reused)",
        f"{s.hit_rate:.0%} hits",
        f"peak {size(s.peak_memory_bytes)}",
        s.task,
    ]
    parts += [f"fetched {size(s.bytes_fetched)}"] * bool(s.bytes_fetched)
    parts += {"cancelled": ["stopped"], "length": ["cut off at the limit"]}.get(
        reply.finish_reason, []
    )
    return " · ".join(parts)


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


class Chat:
    def __init__(self, session: Session, sampling: dict[str, Any]):
        self.session, self.sampling = session, sampling
        self.conversation: Conversation = session
        self._warming: str | None = None

    def run(self) -> None:
        read, fraction = self._reader(), self.session.stats().resident_fraction
        display().say(
            f"{self.session.name}: {fraction:.0%} of experts have slots, context "
            f"{self.session.context}. /help lists commands."
        )
        while True:
            try:
                line = texts.tidy(read()).strip()
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            if line.lower() in ("/exit", "/quit"):
                return
            try:
                self._handle(line)
            except KeyboardInterrupt:
                continue
            except PagerError as error:
                display().say(f"Error: {error}", "red")

    def _handle(self, line: str) -> None:
        word, _, argument = ("/help" if line == "/?" else line).partition(" ")
        # A path such as /etc/hosts starts a message, not a command.
        if word.startswith("/") and word[1:].isalpha():
            command = getattr(self, f"do_{word[1:].lower()}", None)
            if command is None:
                raise UsageError(f"There is no command {word}. /help lists them.")
            command(argument.strip())
        elif line:
            stream = self.conversation.stream(line, **self.sampling)
            try:
                write_reply(stream)
            except KeyboardInterrupt:
                stream.close()
            display().say(summary(stream.result()))
            self._warming = None

    def _reader(self) -> Callable[[], str]:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            reader = texts.TextReader(sys.stdin.buffer, "stdin")
            # One character more than can fit, so that a longer line is refused, and not cut.
            lines = reader.lines(texts.TOKEN_CHARACTERS * self.session.context + 1)

            def read_line() -> str:
                if (line := next(lines, None)) is None:
                    raise EOFError
                return line

            return read_line
        names = WordCompleter([name.split()[0] for name in HELP], sentence=True)
        prompt: PromptSession[str] = PromptSession(
            ">>> ", history=_History(), completer=names, complete_while_typing=False
        )
        prompt.default_buffer.on_text_changed += lambda buffer: self._typed(buffer.text)
        return prompt.prompt

    def _typed(self, text: str) -> None:
        if text.endswith(" ") and not text.startswith("/") and not self.session.task:
            task = self.session.classify(text)
            if task not in (GENERAL, self._warming):
                self._warming = task
                self.session.prefetch(task)

    def do_help(self, _: str) -> None:
        keys = [("Ctrl-C", "stop a reply")]
        show_table(None, [*HELP.items(), *keys])

    def do_stats(self, _: str) -> None:
        s, budget = self.session.stats(), self.session.budget
        rows = [
            ("hits", f"{s.hits} ({s.hit_rate:.1%})"),
            ("misses", f"{s.misses}, of which {s.foreseen} were already being read"),
            ("prefetched", s.prefetched),
            ("read", size(s.bytes_read)),
            ("fetched", size(s.bytes_fetched)),
            ("resident", f"{s.resident_fraction:.1%} of experts"),
            ("peak memory", size(s.peak_memory_bytes) + (f" of {size(budget)}" if budget else "")),
        ]
        show_table(None, rows)

    def do_map(self, _: str) -> None:
        console = Console(highlight=False)
        console.print(draw_map(self.session.expert_map(), console.width))

    def do_task(self, name: str) -> None:
        if name:
            self.session.set_task(name)
        click.echo(f"Task: {self.session.task or 'auto'}")

    def do_budget(self, budget: str) -> None:
        if budget:
            self.session.set_budget(budget)
        now, fraction = (
            self.session.budget,
            self.session.stats().resident_fraction,
        )
        click.echo(f"Budget: {size(now) if now else 'none'}. {fraction:.0%} of experts have slots.")

    def do_save(self, file: str) -> None:
        self.conversation.save(_path(file))
        click.echo(f"Saved to {_path(file)}.")

    def do_load(self, file: str) -> None:
        self.conversation = self.session.resume(_path(file))
        click.echo(f"Resumed {len(self.conversation.messages)} messages.")

    def do_reset(self, _: str) -> None:
        self.conversation.reset()
        click.echo("The conversation is forgotten.")


def _path(file: str) -> Path:
    if not file:
        raise UsageError("Name a file after the command.")
    return Path(file.strip("'\"")).expanduser()

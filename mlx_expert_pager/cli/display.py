"""Notes and progress go to stderr, results to stdout."""

import json
import logging
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Table

from shard_tools.report import log, size

if TYPE_CHECKING:
    from .markdown import MarkdownStream

QUIET_SECONDS = 10.0  # Between lines of progress, where there is no terminal to draw on.
PATIENCE = 0.5  # A job that is over sooner gets no bar.
# A terminal would obey these, so they are shown as Unicode's pictures of them.
_HARMLESS = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"},
    **dict.fromkeys(range(0x7F, 0xA0), 0xFFFD),
    ord("\r"): None,
}


class Display(logging.Handler):
    """Bars vanish when they finish, and are held back while a reply is being written."""

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True, highlight=False, markup=False)
        self.mid_line = self._muted = False
        self._markdown: MarkdownStream | None = None
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._began: dict[str, tuple[float, float, float]] = {}  # When, how far, and of what.
        self._said = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            if not self._muted:
                self._progress(*progress)
        elif record.levelno >= logging.INFO:
            self.say(self.format(record), "yellow" if record.levelno > logging.INFO else "dim")

    def say(self, text: str, style: str = "dim") -> None:
        if self._markdown:
            self._markdown.erase()
        text = "\n" * (self.mid_line and not self._markdown) + text.translate(_HARMLESS)
        self.console.print(text, style=style, soft_wrap=True)
        self.mid_line = bool(self._markdown)

    def write(self, text: str, reasoning: bool = False, markdown: bool = False) -> None:
        """Part of a reply. Reasoning is not the result, so it goes to stderr. Only a terminal is
        shown `markdown` drawn, and only a terminal needs guarding from control characters."""
        if not text:
            return
        terminal = (sys.stderr if reasoning else sys.stdout).isatty()
        text = text.translate(_HARMLESS) if terminal else text
        assert self.lock
        with self.lock:
            self.stop()
            if markdown and terminal and not reasoning:
                from .markdown import MarkdownStream

                self._markdown = self._markdown or MarkdownStream(Console(highlight=False))
                self._markdown.write(text)
                self.mid_line = True
            else:
                self._close_markdown()
                styled = click.style(text, dim=True) if reasoning and terminal else text
                click.echo(styled, nl=False, err=reasoning, color=True)  # Or it strips escapes.
                self.mid_line = not text.endswith("\n")

    def end_reply(self, reasoning: bool) -> None:
        assert self.lock
        with self.lock:
            self.stop()
            self._close_markdown()
            self.write("\n" * self.mid_line, reasoning)

    @contextmanager
    def diverted(self, file: IO[str]) -> Iterator[None]:
        """Notes and progress go to `file` meanwhile."""
        self.stop()
        console, self.console = self.console, Console(file=file, highlight=False, markup=False)
        try:
            yield
        finally:
            self.console = console

    @contextmanager
    def without_progress(self) -> Iterator[None]:
        """A bar would be drawn over what the user is typing."""
        self._muted = True
        self.stop()
        try:
            yield
        finally:
            self._muted = False

    def _close_markdown(self) -> None:
        if markdown := self._markdown:
            self._markdown, self.mid_line = None, False
            markdown.close()

    def stop(self) -> None:
        if self._bars:
            self._bars.stop()
        self._bars, self._tasks = None, {}

    def _progress(self, label: str, done: float, total: float, unit: str) -> None:
        now = time.monotonic()
        if done >= total:
            self._began.pop(label, None)
            if self._bars and label in self._tasks:
                self._bars.remove_task(self._tasks.pop(label))
                if not self._tasks:
                    self.stop()
            return
        began, first, whole = self._began.setdefault(label, (now, done, total))
        if whole != total and unit == "tokens":  # Another request's prompt.
            began, first, _ = self._began[label] = now, done, total
        detail = f"{done:.0f}/{total:.0f} {unit}" if total > 1 else unit
        if unit == "bytes":
            detail = (
                f"{size(done)} of {size(total)}, {size((done - first) / max(now - began, 0.1))}/s"
            )
        if total > 1 and done > first and now - began > PATIENCE:
            detail += f", {_duration((total - done) * (now - began) / (done - first))} left"
        if self.mid_line or not self.console.is_terminal:
            if now - (self._said if label == "Hub" else max(self._said, began)) > QUIET_SECONDS:
                self._said = now
                self.say(f"{label}: {detail}")
        elif unit != "bytes" or now - began > PATIENCE:
            self._draw(label, done, total, detail)

    def _draw(self, label: str, done: float, total: float, detail: str) -> None:
        if self._bars is None:
            columns = (
                TextColumn("{task.description}"),
                BarColumn(24),
                TextColumn("{task.fields[detail]}"),
            )
            self._bars = Progress(
                *columns,
                console=self.console,
                transient=True,
                redirect_stdout=False,
            )
            self._bars.start()
        if label not in self._tasks:
            self._tasks[label] = self._bars.add_task(label, total=total, detail=detail)
        self._bars.update(self._tasks[label], completed=done, total=total, detail=detail)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextmanager
def showing() -> Iterator[None]:
    handler, level = Display(), log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        yield
    finally:
        handler.stop()
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True


def display() -> Display:
    return next(handler for handler in log.handlers if isinstance(handler, Display))


def show_json(value: Any) -> None:
    display().stop()
    click.echo(json.dumps(value, indent=2))


def show_table(header: Sequence[str] | None, rows: Sequence[Sequence[object]]) -> None:
    display().stop()
    table = Table(
        *header or (),
        box=box.SIMPLE_HEAD if header else None,
        show_header=bool(header),
        show_edge=False,
    )
    for row in rows:
        table.add_row(*(str(cell).translate(_HARMLESS) for cell in row))
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)

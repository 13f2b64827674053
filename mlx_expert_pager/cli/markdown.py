"""Drawing Markdown on a terminal while it is being written."""

import re
import time
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, ListItem, Markdown, TableElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.table import Table

REFRESH_SECONDS = 0.05
SHORT_BLOCK = 1000  # Characters. A longer one costs more to draw, so it is drawn less often.
# rich would leave out HTML, such as `List<String>`, and the addresses of references and images. An
# autolink's %-escapes would be decoded, into control characters too.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable(["reference", "image", "autolink"])
_OPERAND = re.compile(r"[A-Za-z0-9)\]]")


class _Code(CodeBlock):
    """With no frame and no padding, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        syntax = Syntax("", self.lexer_name, theme="ansi_dark", background_color="default")
        text = syntax.highlight(str(self.text).rstrip())
        text.rstrip()
        text.justify, text.no_wrap, text.overflow = "default", False, "fold"
        yield text


class _Table(TableElement):
    """A long word is wrapped, and not cut."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Item(ListItem):
    """With the number that was written, and not the next in line."""

    number: int

    @classmethod
    def create(cls, markdown: Markdown, token: Token) -> "_Item":
        item = cls()
        item.number = int(token.info or 0)
        return item

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        return super().render_number(console, options, self.number, max(self.number, last_number))


class _Markdown(Markdown):
    elements: ClassVar = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
        "list_item_open": _Item,
    }

    def __init__(self, text: str):
        super().__init__("", hyperlinks=False)  # A link's text could hide where it leads.
        self.parsed = list(_blocks(text))
        for token in self.parsed:
            _mend_line(token.children or [])


def _blocks(text: str) -> Iterator[Token]:
    tokens, lines, before = iter(_PARSER.parse(text)), text.split("\n"), ""
    for token in tokens:
        if token.type == "table_open" and token.map:
            rows = lines[slice(*token.map)]
            bars = [row.replace("\\|", "").strip(" >").strip("|").count("|") for row in rows]
            if max(bars) > bars[0]:  # A bar in a cell would push the last cell out of the table.
                next(end for end in tokens if end.type == "table_close")
                token = Token("code_block", "code", 0, content="\n".join(rows), block=True)
        elif (before, token.type) == ("list_item_open", "list_item_close"):
            yield from _PARSER.parse("&nbsp;")  # rich skips an empty item, and "42." is one.
        before = token.type
        yield token


def _mend_line(parts: list[Token]) -> None:
    literal: list[bool] = []  # For each emphasis that is open.
    for before, part in zip([Token("text", "", 0), *parts], parts):
        if part.type == "softbreak":  # Verse and addresses keep their lines.
            part.type = "hardbreak"
        elif part.tag in ("em", "strong"):
            if part.nesting > 0:  # `__init__` and `2*3*4` are no emphasis.
                literal.append(part.markup == "__" or bool(_OPERAND.match(before.content[-1:])))
            if literal[-1] if part.nesting > 0 else literal.pop():
                part.type, part.tag, part.nesting, part.content = "text", "", 0, part.markup


class MarkdownStream:
    """Owns the end of the screen. Blocks that are complete are printed for good, and only the last
    is drawn again as it grows. One thread at a time uses it."""

    def __init__(self, console: Console):
        self._console = console
        self._text = ""  # From the start of the block that is still being written.
        self._printed = 0  # Lines of it that have gone beyond the reach of a redraw.
        self._drawn = 0.0
        self._live: Live | None = None

    def write(self, text: str) -> None:
        self._text += text
        if time.monotonic() - self._drawn >= REFRESH_SECONDS * max(
            1, len(self._text) / SHORT_BLOCK
        ):
            self._draw(final=False)
            self._drawn = time.monotonic()

    def close(self) -> None:
        self.erase()
        self._draw(final=True)

    def erase(self) -> None:
        """Makes way for other output. The next `write` draws it again."""
        if self._live:
            self._live.update(SegmentLines([]))
            self._live.stop()
        self._live = None

    def _draw(self, final: bool) -> None:
        # An unfinished line may yet turn out to belong to the block before it.
        whole_lines = self._text.split("\n")[:-1]
        tokens = _PARSER.parse("\n".join(whole_lines))
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        done: list[list[Segment]] = []
        if len(starts) > 1:
            finished = "\n".join(whole_lines[: starts[-1]])
            done = [*self._lines(finished)[self._printed :], []]
            self._text, self._printed = self._text[len(finished) + 1 :], 0
        lines = self._lines(self._text)[self._printed :]
        beyond = len(lines) if final else max(0, len(lines) - max(1, self._console.height - 2))
        self._printed += beyond
        if not (final or self._live):
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        with self._console:  # In one write, so that nothing flickers.
            if done := done + lines[:beyond]:
                if self._live:  # Or printing would draw what it last held again.
                    self._live.update(SegmentLines([]), refresh=True)
                self._console.print(SegmentLines(done, new_lines=True), end="")
            if self._live:
                self._live.update(SegmentLines(lines[beyond:], new_lines=True), refresh=True)

    def _lines(self, text: str) -> list[list[Segment]]:
        lines = [_trimmed(line) for line in self._console.render_lines(_Markdown(text), pad=False)]
        filled = [index for index, line in enumerate(lines) if line]
        return lines[filled[0] : filled[-1] + 1] if filled else []


def _trimmed(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip():
        line = line[:-1]
    return [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)] if line else []

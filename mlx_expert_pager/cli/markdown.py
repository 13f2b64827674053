"""Drawing Markdown on a terminal while it is being written."""

import time
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax

REFRESH_SECONDS = 0.05
# Without HTML, which rich would leave out: `List<String>` is text.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


class _Code(CodeBlock):
    """With no frame and no padding, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        syntax = Syntax("", self.lexer_name, theme="ansi_dark", background_color="default")
        text = syntax.highlight(str(self.text).rstrip())
        text.rstrip()
        text.justify, text.no_wrap, text.overflow = "default", False, "fold"
        yield text


class _Markdown(Markdown):
    elements: ClassVar = Markdown.elements | {"fence": _Code, "code_block": _Code}

    def __init__(self, text: str):
        super().__init__("", hyperlinks=False)  # A link's text could hide where it leads.
        self.parsed = _PARSER.parse(text)
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # Verse and addresses keep their lines.
                    child.type = "hardbreak"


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
        if time.monotonic() - self._drawn >= REFRESH_SECONDS:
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

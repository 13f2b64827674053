"""Writing a reply as it comes, and the line of figures after it."""

from collections.abc import Iterator
from typing import Protocol

from shard_tools.report import size

from ..chat.replies import Chunk, Reply
from .display import display

_ENDINGS = {"cancelled": "stopped", "length": "cut off at the limit"}


class ReplyStream(Protocol):
    """A Session's stream, or a server's."""

    def __iter__(self) -> Iterator[Chunk]: ...
    def result(self) -> Reply: ...
    def cancel(self) -> None: ...
    def close(self) -> None: ...


def write_reply(stream: ReplyStream, as_markdown: bool = False) -> Reply:
    screen, thinking = display(), False
    try:
        for chunk in stream:
            screen.write(chunk.reasoning, reasoning=True)
            if thinking and chunk.text:
                screen.write("\n\n", reasoning=True)
            thinking = bool(chunk.reasoning or thinking) and not chunk.text
            screen.write(chunk.text, markdown=as_markdown)
    finally:
        screen.end_reply(thinking)
    return stream.result()


def summary(reply: Reply) -> str:
    s = reply.stats
    figures = [
        f"{s.decode_tps:.1f} tokens/s",
        f"prompt {s.prompt_tokens} ({s.cached_tokens} reused)",
        f"{s.hit_rate:.0%} from memory",
        s.biased_choices and f"{s.changed_fraction:.0%} of choices changed",
        f"peak {size(s.peak_memory_bytes)}",
        s.task,
        s.bytes_fetched and f"downloaded {size(s.bytes_fetched)}",
    ]
    # A server sends no figures for a reply that was stopped.
    parts = [*(figures if s.prompt_tokens else ()), _ENDINGS.get(reply.finish_reason)]
    return " · ".join(part for part in parts if part)

"""One request for a reply, with all of its state."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import mlx.core as mx

from ..chat.parser import Parser
from ..chat.prompt import Prompt
from ..chat.replies import Chunk, Reply, ReplyStats
from ..chat.request import Request
from ..chat.template import ChatTemplate
from ..counters import Stats
from .prompt_cache import PromptCache
from .sampler import Sampler
from .speculation import Ngrams

_COUNTERS = ("hits", "misses", "prefetched", "foreseen", "bytes_read", "bytes_fetched")


class Sequence:
    """Any thread may call `cancel` and wait for `future`. The rest is the engine thread's."""

    # Set by `start`, when its turn comes.
    cache: PromptCache
    sampler: Sampler

    def __init__(
        self, prompt: Prompt, request: Request, emit: Callable[[Chunk], None], fixed_task: bool
    ):
        self.prompt, self.request, self.fixed_task, self._emit = prompt, request, fixed_task, emit
        self.future: Future[Reply] = Future()
        self.cancelled = threading.Event()
        self.started, self.finish_reason = False, ""
        self.history = list(prompt.tokens)  # The prompt, and then the reply so far.
        self.prefill_ends: list[int] = []  # Of the stretches that are yet to be prefilled.
        self.next_token: mx.array | None = None  # Of a step that was built ahead.
        self.ngrams, self.accepted_drafts, self.cached_tokens = Ngrams(), 0, 0
        self._first_token = self._last_token = 0.0
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] | None = None

    def cancel(self) -> None:
        self.cancelled.set()
        self.future.cancel()  # Succeeds only while it is still waiting its turn.
        with self._lock:
            if self._interrupt:
                self._interrupt()

    def interrupt_with(self, interrupt: Callable[[], None] | None) -> None:
        """While it runs, cancelling also calls this. With None, no such call comes any more."""
        with self._lock:
            self._interrupt = interrupt

    def start(
        self,
        cache: PromptCache,
        sampler: Sampler,
        template: ChatTemplate,
        context: int,
        before: Stats,
    ) -> None:
        prompt = self.prompt
        self.cache, self.sampler, self.cached_tokens = cache, sampler, len(cache.tokens)
        self._end = min(len(prompt.tokens) + (self.request.max_tokens or context), context)
        self._parser = Parser(template, self.request, prompt.state, prompt.raw)
        self._detokenizer, self.end_tokens = (
            template.detokenizer(prompt.continues),
            template.end_tokens,
        )
        self._before, self._began, self.started = before, time.perf_counter(), True

    @property
    def tokens_left(self) -> int:
        return self._end - len(self.history)

    def append(self, token: int) -> None:
        """Take the reply's next token, pass its text on, and see whether the reply ends there."""
        self.history.append(token)
        self._last_token = time.perf_counter()
        self._first_token = self._first_token or self._last_token
        complete = self.sampler.accept(token)
        if token not in self.end_tokens:
            self._detokenizer.add_token(token)
            self._emit(self._parser.feed(self._detokenizer.last_segment))
        if token in self.end_tokens or complete or self._parser.stopped_by is not None:
            self.finish_reason = "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"

    def reply(self, now: Stats) -> Reply:
        """Once it has ended. One that never started has the reply of a cancelled request."""
        prompt, before = self.prompt, self._before if self.started else now
        tokens = self.history[len(prompt.tokens) :]
        prefilled, decoding = (
            len(prompt.tokens) - self.cached_tokens,
            self._last_token - self._first_token,
        )
        stats = ReplyStats(
            **vars(now) | {name: getattr(now, name) - getattr(before, name) for name in _COUNTERS},
            prompt_tokens=len(prompt.tokens),
            cached_tokens=self.cached_tokens,
            generated_tokens=len(tokens),
            accepted_draft_tokens=self.accepted_drafts,
            prefill_tps=prefilled / (self._first_token - self._began) if tokens else 0.0,
            decode_tps=(len(tokens) - 1) / decoding if decoding else 0.0,
            task=prompt.task,
        )
        if not self.started:
            return Reply("", "", [], [], "cancelled", None, stats)
        parser, reason = self._parser, self.finish_reason
        self._detokenizer.finalize()
        self._emit(parser.feed(self._detokenizer.last_segment, last=True))
        reason = "tool_calls" if parser.calls and reason == "stop" else reason
        parts = parser.text, parser.reasoning, parser.calls
        return Reply(*parts, tokens, reason, parser.stopped_by, stats, prompt.dropped)

    def release(self) -> None:
        """A caller may keep the Sequence, and must not keep the model's memory with it."""
        for name in ("cache", "sampler", "next_token"):
            vars(self).pop(name, None)

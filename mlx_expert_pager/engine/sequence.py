"""One request for a reply, with all of its state."""

import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..chat.prompt import Prompt
from ..chat.replies import Chunk, Reply, ReplyStats, TokenLogprob
from ..chat.request import Request
from ..chat.template import ChatTemplate
from ..counters import Stats
from ..pictures import FIRST_PICTURE_ID
from . import logprobs
from .drafts import MAX_DRAFT, Ngrams
from .prompt_cache import SPACING, PromptCache
from .sampler import Sampler

_COUNTERS = ["hits", "misses", "prefetched", "foreseen", "bytes_read", "bytes_fetched"]
_COUNTERS += ["biased_choices", "changed_choices"]


class Sequence:
    """Any thread may call `cancel` and wait for `future`. The rest is the engine thread's."""

    # Set by `start`, when its turn comes.
    cache: PromptCache
    sampler: Sampler

    def __init__(self, prompt: Prompt, request: Request, emit: Callable[[Chunk], None]):
        self.prompt, self.request, self._emit = prompt, request, emit
        self.future: Future[Reply] = Future()
        self.cancelled = threading.Event()
        self.started, self.finish_reason, self.is_heir = False, "", False
        self.history = list(prompt.tokens)  # The prompt, and then the reply so far.
        self.prefill_ends: list[int] = []  # Lengths at which its prefill has yet to pause or end.
        self.adapter: str | None = None  # Its name, once the sequence has been accepted.
        self.mark = -1  # A length in the reply at which its cache is worth a checkpoint.
        self.next_token: mx.array | None = None  # Chosen, and not yet in `history`.
        self.ngrams, self.accepted_drafts, self.cached_tokens = Ngrams(), 0, 0
        self._first_token = self._last_token = 0.0
        self._reasoning_tokens = 0
        self._logprobs: list[TokenLogprob] = []  # Of the reply's tokens.
        self._prompt_logprobs: list[TokenLogprob] = []  # From `prompt.scored_from` on.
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
        request, self._template = self.request, template
        most = 0 if request.prefill_only else request.max_tokens or context
        self._end = min(len(prompt.tokens) + most, context)
        self._parser = template.parser(request, prompt.state, prompt.begun)
        # An answer that must follow a schema is of no use cut short, so it keeps half the tokens.
        budgets = (request.reasoning_budget, self.tokens_left // 2 if request.structured else None)
        self._reasoning_left = min((b for b in budgets if b is not None), default=math.inf)
        self._times_cut = 0
        self._limit_reasoning()
        self._detokenizer, self.end_tokens = (
            template.detokenizer(prompt.continues),
            template.end_tokens,
        )
        self._before, self._began, self.started = before, time.perf_counter(), True
        if prompt.scored_from == 0:  # Nothing predicts the first token.
            first = prompt.tokens[0]
            self._add_prompt_logprobs([TokenLogprob(first, template.bytes_of(first))])

    def heir(self, length: int) -> "Sequence":
        """Takes over this one's cache and prefill, and reads on to `length`. It has no caller."""
        prompt = replace(self.prompt, tokens=self.history, scored_from=None)
        heir = Sequence(prompt, replace(self.request, prefill_only=True), lambda _: None)
        heir.adapter, heir.prefill_ends, heir.is_heir = self.adapter, [length], True
        heir.start(self.cache, self.sampler, self._template, len(self.history), self._before)
        return heir

    @property
    def tokens_left(self) -> int:
        return self._end - len(self.history)

    @property
    def first_scored(self) -> int:
        """The first position of the prompt whose logits `score` still wants, if any."""
        if self.prompt.scored_from is None:
            return sys.maxsize
        token = self.prompt.scored_from + len(self._prompt_logprobs)
        return max(0, token - 1) if token < len(self.prompt.tokens) else sys.maxsize

    @property
    def generated(self) -> int:
        return len(self.history) - len(self.prompt.tokens)

    @property
    def words(self) -> list[int]:
        """Its history without the tokens of pictures."""
        if not self.prompt.pictures:
            return self.history
        return [token for token in self.history if token < FIRST_PICTURE_ID]

    @property
    def uncached(self) -> list[int]:
        """The end of its history that its cache doesn't hold yet."""
        return self.history[len(self.cache.tokens) :]

    @property
    def checkpoint_due(self) -> bool:
        length = len(self.cache.tokens)
        return self.cache.settled < length and (length == self.mark or length % SPACING == 0)

    def append(self, token: int) -> None:
        """Take the reply's next token, pass its text on, and see whether the reply ends there."""
        if measured := self.sampler.measured.pop(len(self.history), None):
            self._logprobs += logprobs.listed(measured, self._template.bytes_of)
        self.history.append(token)
        self._last_token = time.perf_counter()
        self._first_token = self._first_token or self._last_token
        self._reasoning_left -= 1
        self._reasoning_tokens += self._parser.is_reasoning
        complete = self.sampler.accept(token)
        if token not in self.end_tokens:
            self._emit(Chunk(logprobs=tuple(self._logprobs[-1:])))
            self._detokenizer.add_token(token)
            if piece := self._detokenizer.last_segment:  # None in the middle of a character.
                self._pass_on(self._parser.feed(piece))
                self._limit_reasoning()
                self.mark = len(self.history) if self._parser.worth_a_checkpoint else self.mark
        if token in self.end_tokens or complete or self._parser.finished:
            self.finish_reason = "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"

    def score(self, position: int, logits: mx.array) -> None:
        """The logits, `[tokens, vocabulary]`, of the prompt from `position` on."""
        first = self.first_scored
        tokens = self.prompt.tokens[first + 1 : position + len(logits) + 1]
        rows, alternatives = logits[first - position :][: len(tokens)], self.request.logprobs or 0
        self._add_prompt_logprobs(
            logprobs.of_text(rows, tokens, alternatives, self._template.bytes_of)
        )

    def _add_prompt_logprobs(self, entries: list[TokenLogprob]) -> None:
        self._prompt_logprobs += entries
        if self.first_scored == sys.maxsize:
            self._emit(Chunk(prompt_logprobs=tuple(self._prompt_logprobs)))

    def _pass_on(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._emit(chunk)

    def _limit_reasoning(self) -> None:
        """Once its budget is spent, the marker that ends reasoning is put in the model's mouth."""
        parser, sampler, template = self._parser, self.sampler, self._template
        may_reason = template.think_end and parser.may_yet_reason
        sampler.may_force_token = bool(may_reason) and self._reasoning_left <= 2 * MAX_DRAFT
        if self._reasoning_left <= 0 and parser.is_reasoning and not sampler.forcing:
            answer_next = not self.request.callable or self._times_cut > 0
            sampler.force(template.end_of_reasoning(answer_next))
            self._times_cut += 1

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
            reasoning_tokens=self._reasoning_tokens,
            task=prompt.task,
        )
        if not self.started:
            return Reply("", "", [], [], "cancelled", None, stats)
        parser, reason = self._parser, self.finish_reason
        self._detokenizer.finalize()
        self._pass_on(parser.feed(self._detokenizer.last_segment))
        self._pass_on(parser.close(cut=reason != "stop"))
        if tokens and tokens[-1] in self.end_tokens:  # Only now, as it is no part of any text.
            self._emit(Chunk(logprobs=tuple(self._logprobs[-1:])))
        reason = "tool_calls" if parser.found.calls and reason == "stop" else reason
        parts = parser.found.text, parser.found.reasoning, parser.found.calls
        reply = Reply[Any](*parts, tokens, reason, parser.stopped_by, stats, prompt.dropped)
        reply.logprobs, reply.prompt_logprobs = self._logprobs, self._prompt_logprobs
        return reply

    def release(self) -> None:
        """A caller may keep the Sequence, and must not keep the model's memory with it."""
        for name in ("cache", "sampler", "next_token"):
            vars(self).pop(name, None)

"""One reply, from messages to a Reply. It runs on the Session's thread, which owns the model."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shard_tools import report

from ..errors import Cancelled, ContextError, UsageError
from ..placement.classifier import classify
from ..runtime import machine
from ..runtime.loading import open_model, runtime_of
from ..runtime.planning import Candidate
from . import grammar, parsing
from .decoding import Decoder
from .dialect import Dialect
from .prompt_cache import shared_length
from .replies import Chunk, Reply, ReplyStats
from .request import Message, Request
from .sampling import Sampler
from .speculation import DraftModel

_COUNTERS = ("hits", "misses", "prefetched", "foreseen", "bytes_read", "bytes_fetched")


@dataclass
class Prompt:
    tokens: list[int]
    task: str
    marks: list[int] = field(default_factory=list)
    state: int = parsing.TEXT
    raw: bool = False
    grammar: str | None = None
    dropped: int = 0
    continues: bool = False  # The reply goes on from text that the caller gave.


class Engine:
    def __init__(self, candidate: Candidate):
        self.model = open_model(candidate)
        self.runtime = runtime_of(self.model)
        self.tokenizer, self.dialect = candidate.tokenizer, Dialect(candidate.tokenizer)
        self.identity = [candidate.checkpoint.identity, candidate.options.kv_bits]
        self.task = candidate.options.task  # None leaves it to the classifier.
        self.name = candidate.original.source.short_name
        try:
            trust = candidate.options.trust_remote_code
            draft = None
            if candidate.draft:
                draft = DraftModel(
                    candidate.draft, self.tokenizer.get_vocab(), trust, self.runtime.plan.kernels
                )
        except BaseException:
            self.runtime.close()
            raise
        self.decoder = Decoder(self.model, self.runtime, draft)
        self._vocabulary: Any = None
        classify("")  # Fitting it takes a moment, which the first prompt shouldn't wait for.
        machine.return_freed_memory()

    def prepare(
        self, messages: list[Message] | str, request: Request, may_drop: bool, previous: str | None
    ) -> Prompt:
        """Needs no MLX, so it runs on the caller's thread and bad requests never queue."""
        context = self.runtime.plan.context
        task = request.task or self.task
        schema = grammar.schema_for(request)
        compiled = None if schema is None else grammar.compile_schema(schema)
        if isinstance(messages, str):
            self._check_length(self.dialect.overflow(messages, context), "At least ")
            tokens = self.tokenizer.encode(messages)
            if not tokens:
                raise UsageError("The prompt is empty. Write something to continue.")
            self._check_length(len(tokens))
            return Prompt(
                tokens, task or classify(messages), raw=True, grammar=compiled, continues=True
            )

        kept, room = list(messages), min(request.max_tokens or context, context // 4)
        while True:
            text = self.dialect.render(kept, request)
            enormous = self.dialect.overflow(text, context)
            tokens = [] if enormous else self.dialect.encode(text)
            # Once anything goes, a good part does: what is left has to be prefilled again.
            goal = context - room if len(kept) == len(messages) else context // 2
            if not may_drop or (not enormous and len(tokens) <= goal) or not _drop_turn(kept):
                break
        self._check_length(enormous, "At least ")
        self._check_length(len(tokens))
        thinking = self.dialect.thinks_at_start(text)
        if thinking and compiled:
            tokens += self.dialect.encode(f"\n{self.dialect.think_end}\n\n")
            self._check_length(len(tokens))
        forced = request.tool_choice not in ("auto", "none")
        state = parsing.REASONING if thinking and not compiled else parsing.TEXT
        asked = next((m["content"] for m in reversed(kept) if m["role"] == "user"), "")
        task = task or ("tools" if schema else classify(asked, previous))
        prompt = Prompt(tokens, task, [], parsing.FORCED_CALL if forced else state, False, compiled)
        begun = kept[-1]["role"] == "assistant" and bool(kept[-1]["content"])
        prompt.continues = request.continue_last and begun
        prompt.dropped = len(messages) - len(kept)
        if self.runtime.plan.shape.cache.irregular:
            prompt.marks = self._marks(kept, request, tokens)
        return prompt

    def reply(
        self,
        prompt: Prompt,
        request: Request,
        emit: Callable[[Chunk], None],
        cancel: threading.Event,
    ) -> Reply:
        runtime, decoder = self.runtime, self.decoder

        def check() -> None:
            if cancel.is_set():
                raise Cancelled("The request was cancelled.")

        sampler = Sampler(request, self._constraint(prompt.grammar))
        parser = parsing.Parser(self.dialect, request, prompt.state, prompt.raw)
        detokenizer, ends = self._detokenizer(prompt), self.tokenizer.eos_token_ids
        fixed = bool(request.task or self.task)
        limit = min(
            request.max_tokens or runtime.plan.context, runtime.plan.context - len(prompt.tokens)
        )
        before, accepted, began = runtime.stats(), decoder.accepted, time.perf_counter()
        cache = decoder.shelf.take(prompt.tokens)
        cached, finish = len(cache.tokens), "length"
        tokens: list[int] = []
        times: list[float] = []
        runtime.pager.cancel = cancel
        runtime.pager.store.abort.clear()
        try:
            runtime.expect(prompt.task, fixed)
            decoder.prefill(cache, prompt.tokens, prompt.marks, check)
            runtime.expect(prompt.task, fixed)  # The template's own tokens have muddied it.
            for token in decoder.decode(cache, prompt.tokens, sampler, limit, ends.__contains__):
                tokens.append(token)
                times.append(time.perf_counter())
                if token not in ends:
                    detokenizer.add_token(token)
                    emit(parser.feed(detokenizer.last_segment))
                complete = sampler.constraint and sampler.constraint.finished
                if token in ends or complete or parser.stopped_by is not None:
                    finish = "stop"
                    break
                check()
        except Cancelled:
            finish = "cancelled"
            cache.recover()
        except BaseException:
            cache.recover()
            raise
        finally:
            runtime.pager.cancel = None
            if cancel.is_set():
                with runtime.pager.lock:
                    runtime.pager.quiesce()
        detokenizer.finalize()
        emit(parser.feed(detokenizer.last_segment, last=True))
        after = vars(runtime.stats())
        stats = ReplyStats(
            **after | {name: after[name] - getattr(before, name) for name in _COUNTERS},
            prompt_tokens=len(prompt.tokens),
            cached_tokens=cached,
            generated_tokens=len(tokens),
            accepted_draft_tokens=decoder.accepted - accepted,
            prefill_tps=(len(prompt.tokens) - cached) / (times[0] - began) if times else 0.0,
            decode_tps=(len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0,
            task=prompt.task,
        )
        finish = "tool_calls" if parser.calls and finish == "stop" else finish
        text, reasoning = parser.text, parser.reasoning
        return Reply(
            text, reasoning, parser.calls, tokens, finish, parser.stopped_by, stats, prompt.dropped
        )

    def unanswered(self, prompt: Prompt) -> Reply:
        """The reply to a request that was cancelled while it waited."""
        counters = vars(self.runtime.stats()) | dict.fromkeys(_COUNTERS, 0)
        stats = ReplyStats(**counters, prompt_tokens=len(prompt.tokens), task=prompt.task)
        return Reply("", "", [], [], "cancelled", None, stats)

    def close(self) -> None:
        self.decoder.shelf.caches.clear()
        self.runtime.close()
        del self.model, self.decoder, self._vocabulary

    def _detokenizer(self, prompt: Prompt) -> Any:
        """mlx-lm's drops the space that a text starts with, which a continuation must keep."""
        detokenizer = self.tokenizer.detokenizer
        if prompt.continues:
            for token in self.dialect.encode("a"):
                detokenizer.add_token(token)
            detokenizer.last_segment  # noqa: B018  Reading it consumes it.
        return detokenizer

    def _check_length(self, tokens: int, about: str = "") -> None:
        if tokens >= (context := self.runtime.plan.context):
            raise ContextError(
                f"{about}{tokens} tokens of prompt leave no room for a reply in the context of "
                f"{context}. Shorten the prompt, or load the model with a larger --context."
            )

    def _marks(self, messages: list[Message], request: Request, tokens: list[int]) -> list[int]:
        """Where the system prompt ends, and where the last message starts and ends."""
        other = {"role": "user", "content": "\u2603"}
        systems = next((i for i, m in enumerate(messages) if m["role"] != "system"), 0)
        marks = []
        for variant, reply in (
            ([*messages[:systems], other], True),
            ([*messages[:-1], other], True),
            (messages, False),
        ):
            try:
                text = self.dialect.render(variant, request, reply)
            except UsageError:
                continue
            marks.append(shared_length(tokens, self.dialect.encode(text)))
        return sorted(set(marks))

    def _constraint(self, compiled: str | None) -> grammar.Constraint | None:
        if compiled is None:
            return None
        if self._vocabulary is None:
            shelf, size = self.decoder.shelf, self.runtime.plan.shape.vocabulary
            shelf.charge("schemas", size * grammar.BYTES_PER_TOKEN)
            report.inform("Preparing the vocabulary for schemas.")
            self._vocabulary = grammar.vocabulary(self.tokenizer, size)
            machine.return_freed_memory()
            shelf.charge("schemas", size * grammar.BYTES_PER_TOKEN // 4)
        return grammar.Constraint(self._vocabulary, compiled)


def _drop_turn(messages: list[Message]) -> bool:
    """Remove the oldest user turn and what answered it, unless it is the only one."""
    turns = [i for i, message in enumerate(messages) if message["role"] == "user"]
    if len(turns) < 2:
        return False
    del messages[turns[0] : turns[1]]
    return True

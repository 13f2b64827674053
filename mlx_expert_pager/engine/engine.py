"""A loaded model that answers sequences, a step at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from shard_tools import report
from shard_tools.errors import ShardError

from ..chat import grammar
from ..chat.replies import Reply
from ..chat.request import Message
from ..chat.template import ChatTemplate
from ..errors import Cancelled
from ..model.forward import runtime_of
from ..model.loading import open_model
from ..model.spec import ModelSpec
from . import saved
from .decoder import Decoder
from .prefix_cache import PrefixCache
from .sampler import Sampler
from .scheduler import Scheduler
from .sequence import Sequence
from .speculation import DraftModel

T = TypeVar("T")


class Engine:
    """Owns the model and its caches, which only the scheduler's thread touches. The public methods
    other than `step` are for any thread."""

    def __init__(self, spec: ModelSpec):
        # Loaded on the caller's thread, where Ctrl-C can stop a download.
        model = open_model(spec)
        self.runtime, self.template = runtime_of(model), ChatTemplate(spec.tokenizer)
        self.name, self.tokenizer = spec.name, spec.tokenizer
        # Not the kernels: a cache from other kernels differs only as a reused one may, by rounding.
        self._identity = [spec.checkpoint.identity, spec.options.kv_bits]
        self._version_1_identity = [spec.checkpoint.version_1_identity, spec.options.kv_bits]
        try:
            trust, backend = spec.options.trust_remote_code, self.runtime.backend
            draft = (
                DraftModel(spec.draft, spec.tokenizer.get_vocab(), trust, backend)
                if spec.draft
                else None
            )
        except BaseException:
            self.runtime.close()
            raise
        self._prefixes = PrefixCache(model, self.runtime)
        self._decoder = Decoder(model, self.runtime, draft)
        self._vocabulary: Any = None
        self._scheduler = Scheduler(self.step)

    def step(self, sequence: Sequence) -> Reply | None:
        """One chunk of prefill, or one decode step. Returns the reply once it has ended."""
        try:
            if not sequence.started:
                self._start(sequence)
            if sequence.cancelled.is_set():
                raise Cancelled
            self._prefixes.reserve(len(sequence.history))
            if sequence.prefill_ends:
                self._decoder.prefill(sequence)
            else:
                for token in self._decoder.decode(sequence):
                    if not sequence.finish_reason:
                        sequence.append(token)
        except Cancelled:
            sequence.finish_reason = "cancelled"
            self._end(sequence, broke_off=True)
        except BaseException:
            self._end(sequence, broke_off=True)
            raise
        else:
            if not sequence.finish_reason:
                return None
            self._end(sequence, broke_off=False)
        return sequence.reply(self.runtime.stats())

    def add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)

    def run(self, work: Callable[[], T]) -> T:
        """On the engine's thread, after the requests that came before."""
        return self._scheduler.call(work).result()

    def call_soon(self, work: Callable[[], object]) -> None:
        """The same between two steps, and without waiting for it."""
        self._scheduler.call(work, urgent=True)

    def probe(self, tokens: list[int]) -> None:
        """One pass over a few tokens with no cache, for observers to watch."""
        self.run(lambda: self._decoder.probe(tokens))

    def charge(self, name: str, nbytes: int) -> None:
        """Slots have made room when this returns. Raises BudgetError if they can't."""
        self._scheduler.call(lambda: self.runtime.charge(name, nbytes), urgent=True).result()

    def set_budget(self, budget: str | int) -> None:
        self.runtime.set_budget(budget)
        if not self._scheduler.busy:
            self._scheduler.call(self.runtime.apply_budget, urgent=True).result()

    def prefetch(self, task: str | None) -> None:
        if not self._scheduler.busy:
            self._scheduler.call(lambda: self.runtime.expect(task))

    def rest(self) -> None:
        self.run(self.runtime.rest)

    def save(self, path: Path, messages: list[Message], tokens: list[int]) -> None:
        def write() -> None:
            cache = self._prefixes.find(tokens)
            saved.save(path, messages, self._identity, cache.export() if cache else None)

        self.run(write)

    def restore(self, conversation: saved.Saved) -> list[int]:
        """Put a saved cache among the prefixes, and return its tokens: none if it can't be used."""
        problem = "doesn't fit this model"
        ours = self._identity if conversation.version > 1 else self._version_1_identity
        if conversation.model == ours and conversation.length < self.runtime.plan.context:
            try:
                return self.run(lambda: self._restore(conversation))
            except _Unusable:
                problem = "is damaged"
        report.warn(
            f"The cache in {conversation.path} {problem}, so its messages will be read again."
        )
        return []

    def close(self) -> None:
        """Cancels every sequence first. Closing twice is harmless."""
        self._scheduler.close(self._free).result()

    def _restore(self, conversation: saved.Saved) -> list[int]:
        try:
            return self._prefixes.adopt(conversation.length, conversation.cache)
        except (ShardError, ValueError, LookupError, TypeError) as error:
            raise _Unusable from error

    def _start(self, sequence: Sequence) -> None:
        runtime, prompt = self.runtime, sequence.prompt
        sampler = Sampler(sequence.request, self._constraint(prompt.grammar))
        before, cache = runtime.stats(), self._prefixes.take(prompt.tokens)
        sequence.start(cache, sampler, self.template, runtime.plan.context, before)
        sequence.interrupt_with(runtime.interrupt)
        runtime.expect(prompt.task, sequence.fixed_task)
        self._decoder.plan_prefill(sequence)

    def _end(self, sequence: Sequence, broke_off: bool) -> None:
        sequence.interrupt_with(None)
        report.progress("Reading the prompt", 1, 1)
        if broke_off and sequence.started:
            sequence.cache.recover()
        if sequence.cancelled.is_set():
            self.runtime.quiesce()
        sequence.release()

    def _constraint(self, compiled: grammar.Grammar | None) -> grammar.Constraint | None:
        if compiled is None:
            return None
        if self._vocabulary is None:
            size = self.runtime.plan.shape.vocabulary
            self.runtime.charge("schemas", size * grammar.BUILDING_BYTES)
            report.inform("Preparing the vocabulary for schemas.")
            self._vocabulary = grammar.vocabulary(self.tokenizer, size)
            self.runtime.return_freed_memory()
            self.runtime.charge("schemas", size * grammar.VOCABULARY_BYTES)
        return grammar.Constraint(self._vocabulary, compiled)

    def _free(self) -> None:
        try:
            self.runtime.close()
        finally:
            del self._prefixes, self._decoder, self._vocabulary
            self.runtime.return_freed_memory()


class _Unusable(Exception):
    """A saved cache whose arrays are damaged."""

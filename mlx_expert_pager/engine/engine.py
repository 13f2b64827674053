"""A loaded model that answers sequences, a step at a time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn

from shard_tools import report
from shard_tools.errors import ShardError

from ..chat import grammar
from ..chat.messages import Message
from ..chat.template import ChatTemplate
from ..errors import PagerError
from ..memory.ledger import OnLoan
from ..model.adapters import adapters_of
from ..model.forward import runtime_of
from ..model.loading import open_model
from ..model.spec import ModelSpec, identity_of
from ..model.vision.tower import Tower
from ..storage.store import Throttle
from . import suspension
from .batch import Batch
from .drafts import DraftModel
from .pictures import PictureEncoder
from .prefill import Prefills
from .prefixes import saved
from .prefixes.cache import PrefixCache
from .prefixes.disk import open_disk
from .prompt_cache import PromptCache
from .provisional import Provisional
from .rounding import Rounding
from .sampler import Sampler
from .scheduler import Scheduler
from .sequence import Sequence
from .speculation import Speculator
from .thread import EngineThread
from .turns import Turns

T = TypeVar("T")


class Engine:
    """Owns the model and its caches, which only its own thread touches. The public methods
    other than `step` are for any thread."""

    def __init__(self, spec: ModelSpec, throttle: Throttle | None = None):
        # Loaded on the caller's thread, where Ctrl-C can stop a download.
        model = open_model(spec, throttle=throttle)
        self.runtime, self.template = runtime_of(model), ChatTemplate(spec.tokenizer)
        self.name, self.tokenizer, self.tower = spec.name, spec.tokenizer, Tower(spec)
        # Not the kernels: a cache from other kernels differs only as a reused one may, by rounding.
        lossy = [spec.options.kv_bits, *filter(None, [spec.options.router_bias_strength])]
        self._identity = [identity_of(spec.checkpoint), *lossy]
        self._version_1_identity = [spec.checkpoint.version_1_identity, *lossy]
        try:
            trust, backend = spec.options.trust_remote_code, self.runtime.backend
            self._draft = (
                DraftModel(spec.draft, spec.tokenizer.get_vocab(), trust, backend)
                if spec.draft
                else None
            )
        except BaseException:
            self.runtime.close()
            raise
        runtime = self.runtime
        disk = open_disk(
            spec.original.source,
            self._identity,
            backend,
            spec.options.prompt_cache_bytes,
        )
        self._prefixes = PrefixCache(model, runtime, disk, self.template.end_tokens)
        self._model = model
        self._vocabulary: Any = None
        provisional = Provisional(runtime.runner)
        rounding = Rounding(model, runtime, provisional)
        pictures = PictureEncoder(runtime, self.tower)
        prefills = Prefills(runtime, self._prefixes, rounding, pictures)
        parts = self._prefixes, adapters_of(model), prefills, provisional
        self._batch = batch = Batch(runtime, *parts, self._prepare, self._start)
        chosen = runtime.plan.shape.top_k / runtime.plan.catalog.shape[1]
        turns = Turns(
            rounding.may_batch, chosen, runtime.trials, lambda: runtime.seconds()["reads"]
        )
        speculator = Speculator(runtime, rounding, self._draft)
        self._scheduler = Scheduler(
            runtime, batch, turns, prefills, provisional, speculator, pictures
        )
        self._thread = EngineThread(lambda sequence: self._batch.accept(sequence), self.step)
        suspension.engines.add(self)

    def step(self) -> bool:
        """Schedule, run, commit. Returns whether there is more to do."""
        scheduler, batch, writing = self._scheduler, self._batch, False
        with batch.failing():
            if step := scheduler.schedule():
                with scheduler.serving(step):
                    logits = self.runtime.runner.run(step)
                    scheduler.commit(step, logits)
            writing = self._prefixes.write_behind()
        return writing or not batch.empty

    def add(self, sequence: Sequence) -> None:
        self._thread.add(sequence)

    def run(self, work: Callable[[], T]) -> T:
        """On the engine's thread, after the requests that came before."""

        def run() -> T:
            self._batch.drop_suspended()
            return work()

        return self._thread.call(run).result()

    @property
    def model(self) -> nn.Module:
        """Touch it only inside `run`."""
        return self._model

    def probe(self, tokens: list[int]) -> None:
        """One pass over a few tokens with no cache, for observers to watch."""

        def run() -> None:
            adapters_of(self._model).use(None)
            self._model(mx.array([tokens]))

        self.run(run)

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """No step runs in here, and no gate is left waiting. So the process can be stopped."""
        still, released = threading.Event(), threading.Event()

        def hold() -> None:
            self._batch.confirm()
            still.set()
            released.wait()

        try:
            with suppress(PagerError):  # It is closed.
                self._thread.call(hold, urgent=True).add_done_callback(lambda _: still.set())
                still.wait()
            yield
        finally:
            released.set()

    def trouble(self) -> str | None:
        """Why requests can't be answered just now, if so."""
        return self.runtime.trouble()

    def charge(self, name: str, nbytes: int) -> None:
        """Slots have made room when this returns. Raises BudgetError if they can't."""

        def charge() -> None:
            with suppress(OnLoan):
                return self.runtime.charge(name, nbytes)
            self._batch.drop_suspended()
            self.runtime.charge(name, nbytes)

        self._thread.call(charge, urgent=True).result()

    def set_budget(self, budget: str | int) -> None:
        self.runtime.set_budget(budget)
        if not self._thread.busy:
            self._thread.call(self._apply_budget, urgent=True).result()

    def prefetch(self, task: str | None) -> None:
        if not self._thread.busy:
            self._thread.call(lambda: self.runtime.expect(task))

    def rest(self) -> None:
        def rest() -> None:
            self._prefixes.rest()
            self.runtime.rest()

        self.run(rest)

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
        self._thread.close(self._free).result()

    def _apply_budget(self) -> None:
        self._batch.drop_suspended()
        self.runtime.apply_budget()

    def _restore(self, conversation: saved.Saved) -> list[int]:
        if self._draft:
            self._draft.keep_only([])
        try:
            return self._prefixes.adopt(conversation.length, conversation.cache)
        except (ShardError, ValueError, LookupError, TypeError) as error:
            raise _Unusable from error

    def _prepare(self, sequence: Sequence) -> None:
        if self._draft:
            self._draft.keep_only(sequence.words)
        if sequence.prompt.grammar is not None and self._vocabulary is None:
            size = self.runtime.plan.shape.vocabulary
            self.runtime.charge("schemas", size * grammar.BUILDING_BYTES)
            report.inform("Preparing the vocabulary for schemas.")
            self._vocabulary = grammar.vocabulary(self.tokenizer, size)
            self.runtime.return_freed_memory()
            self.runtime.charge("schemas", size * grammar.VOCABULARY_BYTES)

    def _start(self, sequence: Sequence, cache: PromptCache) -> None:
        runtime, compiled = self.runtime, sequence.prompt.grammar
        constraint = None if compiled is None else grammar.Constraint(self._vocabulary, compiled)
        sampler = Sampler(sequence.request, constraint)
        sequence.start(cache, sampler, self.template, runtime.plan.context, runtime.stats())

    def _free(self) -> None:
        try:
            self._batch.drop_suspended()
            self._prefixes.flush()
        finally:
            try:
                self.runtime.close()
            finally:
                del self._prefixes, self._batch, self._scheduler, self._model
                del self._vocabulary, self._draft
                self.runtime.return_freed_memory()


class _Unusable(Exception):
    """A saved cache whose arrays are damaged."""

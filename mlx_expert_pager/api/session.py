"""A loaded model that any thread can talk to.

The engine is imported only when a model loads. That takes seconds, which an event loop that names
`mep.Session` for the first time must not wait for.
"""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import mlx.core  # noqa: F401  It is quick, and MLX is set up on the caller's thread.
import numpy as np

from .. import settings
from ..chat.messages import given_messages
from ..chat.prompt import Prompt, PromptBuilder
from ..chat.replies import Reply, Score
from ..chat.request import Request
from ..counters import Stats
from ..errors import CLOSED, BudgetError, PagerError, UsageError, translated
from ..model.finalizer import close_with, is_forked, refuse_if_forked
from ..placement.classifier import check_task, classify
from .arguments import resolve
from .conversation import Conversation, Input
from .loop import ReplyLoop, caller_is_async, ended, in_thread, result_of
from .stream import Stream
from .turn import Turn

if TYPE_CHECKING:
    from ..engine.engine import Engine
    from ..memory.ledger import Ledger
    from ..model.runtime import Runtime

T = TypeVar("T")


@dataclass(frozen=True)
class _Model:
    engine: "Engine"
    prompts: PromptBuilder

    @property
    def runtime(self) -> "Runtime":
        return self.engine.runtime

    @property
    def ledger(self) -> "Ledger":
        return self.runtime.ledger


class Session(Conversation):
    """It is also a conversation itself. Requests start in the order they came, and up to
    `parallel` of them run together.

    It owns the engine and the reply loop, and closes them when it is closed or dropped. Any thread
    may call it.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        budget: str | int | None = "auto",
        resident: float | None = None,
        *,
        system: str | None = None,
        **options: Any,
    ):
        """Loads the model. In an async function that would block the event loop, so there it is
        left to `async with`, or else to the first use."""
        self._source, self._options, named = resolve(source, budget, resident, options)
        super().__init__(None, named.system if named and system is None else system)
        self._defaults = named.reply if named else {}
        self.task = self._options.task  # None leaves it to the classifier.
        self.sampling = self._options.sampling or "model"  # For what a request leaves unsaid.
        self._model: _Model | None = None
        self._name = str(source)
        self._last_stats: Stats | None = None  # For the replies that closing cancels.
        self._streams: weakref.WeakSet[Stream[Any]] = weakref.WeakSet()
        self._lock, self._loading = threading.Lock(), threading.Lock()
        self._closed, self._replies = False, ReplyLoop()
        # They also run at exit, because MLX must not be computing while Python shuts down.
        self._finalizers = [close_with(self, self._replies.close)]
        if not caller_is_async():
            self._loaded()

    def __enter__(self) -> Self:
        self._loaded()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await result_of(in_thread(self._loaded))
        except asyncio.CancelledError:
            in_thread(self.close)  # Once it has loaded.
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    @property
    def name(self) -> str:
        if not self._closed:
            self._loaded()
        return self._name

    @property
    def context(self) -> int:
        return self.runtime.plan.context

    @property
    def budget(self) -> int | None:
        """In bytes, or None with a fixed resident fraction."""
        return self.runtime.plan.budget

    def stats(self) -> Stats:
        return self.runtime.stats()

    def conversation(self, system: str | None = None) -> Conversation:
        """Another conversation on the same model."""
        return Conversation(self, system)

    def classify(self, prompt: str) -> str:
        return classify(prompt, self._history.task)

    def set_task(self, task: str | None) -> None:
        """For every later request. None or "auto" leaves it to the classifier."""
        self.task = check_task(task)
        if self.task:
            self.prefetch(self.task)

    def prefetch(self, task: str) -> None:
        """Start loading a task's experts, if nothing is running. It returns at once."""
        self.engine.prefetch(check_task(task))

    def count_tokens(self, prompt: Input, **options: Any) -> int:
        messages, request = (
            given_messages(prompt, options.pop("images", None)),
            self.request(options),
        )
        try:
            self.admit(cost := self.prompts.cost(messages, request)[0])
        except BudgetError:
            if (count := self.prompts.rough_count(messages, request)) < self.context:
                raise
            return count  # Too long, which is what a caller needs to know.
        try:
            return self.prompts.count(messages, request)
        finally:
            self.release(cost)

    def score(self, context: Input, continuation: str, **options: Any) -> Score:
        """The log probability that `continuation` follows a text, or starts the answer to a list of
        messages. A context that was scored before is not read again."""
        turn = self._scoring(context, continuation, options)
        return Score.of(turn.start(prepared=True).result())

    async def ascore(self, context: Input, continuation: str, **options: Any) -> Score:
        turn = self._scoring(context, continuation, options)
        return Score.of(await turn.start(prepared=False).aresult())

    def set_budget(self, budget: str | int) -> None:
        """Takes effect at the next token. Too small a budget is refused, and the old one holds."""
        self.engine.set_budget(budget)

    def rest(self) -> None:
        """Give the slots' memory back to the system, until the next request."""
        self.engine.rest()

    def resume(self, path: str | os.PathLike[str]) -> Conversation:
        """The conversation that `save` wrote. Its cache is used if this is the same model."""
        from ..engine.prefixes.saved import Saved

        with translated():
            saved = Saved.open(Path(path).expanduser())
        conversation = Conversation(self)
        conversation.messages = saved.messages
        conversation._history.tokens = self.engine.restore(saved) if saved.length else []
        return conversation

    def cancel(self) -> None:
        """Stop every reply that is running or waiting."""
        with self._lock:
            streams = list(self._streams)
        for stream in streams:
            stream.cancel()

    def close(self) -> None:
        """Frees the memory, the threads and the files. Closing twice is harmless."""
        if is_forked():
            return
        with self._loading:
            if self._model:
                self._last_stats = self._model.runtime.stats()
            model, self._model, self._closed = self._model, None, True
        self.cancel()
        try:
            if model:
                model.engine.close()
        except PagerError:
            self._finish_closing()  # The finalizers would raise the same again at exit.
            raise
        self._finish_closing()  # After Ctrl-C the finalizers stay, so the exit waits for saves.

    async def aclose(self) -> None:
        if not is_forked():
            await result_of(in_thread(self.close))

    # The rest is for mep's own conversations, server and commands.

    @property
    def closed(self) -> bool:
        return self._replies.closed

    @property
    def engine(self) -> "Engine":
        return self._loaded().engine

    @property
    def prompts(self) -> PromptBuilder:
        return self._loaded().prompts

    @property
    def runtime(self) -> "Runtime":
        return self._loaded().runtime

    @property
    def adapters(self) -> list[str]:
        return list(self._options.adapters or ())

    def expert_map(self) -> np.ndarray:
        return self.engine.run(self.runtime.expert_map)

    def admit(self, nbytes: int, wait: bool = True) -> bool:
        """Take memory for a request, until `release`. Without `wait`, only if that is quick."""
        model = self._loaded()
        if not wait:
            return model.ledger.try_admit(nbytes)
        model.ledger.admit(nbytes, model.engine.charge)
        return True

    def release(self, nbytes: int) -> None:
        if model := self._model:  # Unless it has been closed.
            model.ledger.release(nbytes)

    def request(self, options: dict[str, Any]) -> Request:
        """What it leaves unsaid comes from the settings file, and then from the model."""
        from ..model.adapters import check_adapter

        model = self.prompts.model_sampling if self.sampling == "model" else {}
        request = Request.of(**settings.layered(model, self._defaults, options))
        check_adapter(request.adapter, self.adapters)
        self.prompts.check_ids(list(request.logit_bias or ()), "logit_bias")
        return request

    def prepare_to_see(self, adapter: str | None, task: str | None) -> None:
        """For a prompt with pictures. It may download the vision tower."""
        from ..model.adapters import adapters_of

        adapters_of(self.engine.model).check_sight(adapter, task)
        with translated():
            self.engine.tower.fetch()

    def start(self, work: Coroutine[Any, Any, T], stream: Stream[Any] | None = None) -> Future[T]:
        """On the reply loop. `cancel` reaches the `stream` that it writes."""
        if stream:
            with self._lock:
                self._streams.add(stream)
        return self._replies.submit(work)

    async def generate(self, prompt: Prompt, request: Request, stream: Stream[Any]) -> Reply[Any]:
        from ..engine.sequence import Sequence

        sequence = Sequence(prompt, request, stream.put)
        stream.on_cancel(sequence.cancel)
        if self._model is None and not self._closed:  # It was cancelled before it had loaded.
            await result_of(in_thread(self._loaded))
        try:
            if not stream.cancelled.is_set():
                self.engine.add(sequence)
        except PagerError:
            if not self._closed:  # Closing cancels the replies that came before it.
                raise
            sequence.cancel()
        await ended(sequence.future)
        if not sequence.future.cancelled():
            return sequence.future.result()
        stats = model.runtime.stats() if (model := self._model) else self._last_stats
        if stats is None:
            raise PagerError(CLOSED)
        return sequence.reply(stats)

    def _scoring(self, context: Input, continuation: str, options: dict[str, Any]) -> Turn:
        if not isinstance(continuation, str):
            raise UsageError("The continuation must be a string.")
        messages = given_messages(context)
        if any("images" in message for message in messages):
            raise UsageError("score takes no pictures. Use chat with logprobs.")

        def build(request: Request, task: str | None) -> Prompt:
            before = context if isinstance(context, str) else messages
            return self.prompts.scoring(before, continuation, request, task)

        options |= {"prefill_only": True, "prompt_logprobs": True}
        options["logprobs"] = options.get("logprobs") or 1  # For `is_greedy`.
        whole = [*messages, {"role": "assistant", "content": continuation}]
        return Turn(self, None, whole, options, build)

    def _loaded(self) -> _Model:
        refuse_if_forked()
        if model := self._model:
            return model
        with self._loading:
            if self._closed:
                raise PagerError(CLOSED)
            self._model = self._model or self._load()
            return self._model

    def _load(self) -> _Model:
        from ..engine.engine import Engine
        from ..model.spec import ModelSpec

        with translated():
            engine = Engine(ModelSpec(self._source, self._options))
        self._finalizers.append(close_with(self, engine.close))
        self._name, plan = engine.name, engine.runtime.plan
        shape = plan.shape
        prompts = PromptBuilder(
            engine.template, plan.context, shape.vocabulary, not shape.rewinds, engine.tower
        )
        classify("")  # The first prompt shouldn't wait for the classifier to load.
        engine.runtime.return_freed_memory()
        return _Model(engine, prompts)

    def _finish_closing(self) -> None:
        self._replies.close()
        for finalizer in self._finalizers:
            finalizer.detach()

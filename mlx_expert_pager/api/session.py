"""A loaded model that any thread can talk to."""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..chat.messages import check_messages
from ..chat.prompt import Prompt, PromptBuilder
from ..chat.replies import Reply
from ..chat.request import Request
from ..counters import Stats
from ..engine.engine import Engine
from ..engine.prefixes.saved import Saved
from ..engine.scheduler import CLOSED
from ..engine.sequence import Sequence
from ..errors import PagerError, translated
from ..memory.admission import Admission
from ..model.finalizer import close_with
from ..model.runtime import Runtime
from ..model.spec import ModelSpec
from ..options import Options
from ..placement.classifier import check_task, classify
from .conversation import Conversation, Input
from .stream import Stream

T = TypeVar("T")


class Session(Conversation):
    """It is also a conversation itself. Requests start in the order they came, and up to
    `parallel` of them run together.

    It owns the engine, and closes it when it is closed or dropped. Any thread may call it.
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
        # Through a proxy, so that no cycle delays the closing of a Session that is dropped.
        super().__init__(weakref.proxy(self), system)
        checked = Options.of(budget=budget, resident=resident, **options)
        with translated():
            engine = Engine(ModelSpec(source, checked))
        self._engine: Engine | None = engine
        # It also runs at exit: MLX may not be left computing while the interpreter goes down.
        self._finalizer = close_with(self, engine.close)
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._lock = threading.Lock()
        self.name, self.task = engine.name, checked.task  # No task leaves it to the classifier.
        self.sampling = checked.sampling or "model"  # For what a request leaves unsaid.
        plan = engine.runtime.plan
        self._prompts: PromptBuilder | None = PromptBuilder(
            engine.template, plan.context, not plan.shape.rewinds
        )
        self._admission = Admission(partial(Session._charge_requests, weakref.proxy(self)))
        classify("")  # Fitting it takes a moment, which the first prompt shouldn't wait for.
        engine.runtime.return_freed_memory()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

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
        return classify(prompt, self._last_task)

    def set_task(self, task: str | None) -> None:
        """For every later request. None or "auto" leaves it to the classifier."""
        self.task = check_task(task)
        if self.task:
            self.prefetch(self.task)

    def prefetch(self, task: str) -> None:
        """Start loading a task's experts, if nothing is running. It returns at once."""
        self.engine.prefetch(check_task(task))

    def count_tokens(self, prompt: Input, **options: Any) -> int:
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages, request = check_messages(given), Request.of(**options)
        self.admit(cost := self.prompts.cost(messages, request)[0])
        try:
            return self.prompts.count(messages, request)
        finally:
            self.release(cost)

    def set_budget(self, budget: str | int) -> None:
        """Takes effect at the next token. Too small a budget is refused, and the old one holds."""
        self.engine.set_budget(budget)

    def rest(self) -> None:
        """Give the slots' memory back to the system, until the next request."""
        self.engine.rest()

    def resume(self, path: str | os.PathLike[str]) -> Conversation:
        """The conversation that `save` wrote. Its cache is used if this is the same model."""
        with translated():
            saved = Saved.open(Path(path).expanduser())
        tokens = self.engine.restore(saved) if saved.length else []
        return Conversation._resumed(self, saved.messages, tokens)

    def cancel(self) -> None:
        """Stop every reply that is running or waiting."""
        with self._lock:
            streams = list(self._streams)
        for stream in streams:
            stream.cancel()

    def close(self) -> None:
        """Frees the memory, the threads and the files. Closing twice is harmless."""
        self.cancel()
        with self._lock:
            if self._engine:
                self._last_stats = self.stats()
            engine, self._engine, self._prompts = self._engine, None, None
        if engine:
            try:
                engine.close()
            except PagerError:
                self._finalizer.detach()  # It would raise the same again at exit.
                raise
            self._finalizer.detach()  # Only now: after Ctrl-C, the exit still waits for the saving.

    # The rest is for mep's own conversations, server and commands.

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise PagerError(CLOSED)
        return self._engine

    @property
    def prompts(self) -> PromptBuilder:
        if self._prompts is None:
            raise PagerError(CLOSED)
        return self._prompts

    @property
    def runtime(self) -> Runtime:
        return self.engine.runtime

    @property
    def adapters(self) -> list[str]:
        return list(self.runtime.plan.options.adapters or ())

    def run(self, work: Callable[[], T]) -> T:
        return self.engine.run(work)

    def expert_map(self) -> np.ndarray:
        return self.run(self.runtime.expert_map)

    def admit(self, nbytes: int, wait: bool = True) -> bool:
        """Take memory for a request, until `release`. Without `wait`, only if that is quick."""
        if not wait:
            return self._admission.try_take(nbytes)
        self._admission.take(nbytes)
        return True

    def release(self, nbytes: int) -> None:
        if self._admission.give_back(nbytes):
            with suppress(PagerError):  # It is closed.
                self.engine.call_soon(self._admission.shrink)

    def _charge_requests(self, nbytes: int) -> None:
        self.engine.charge("requests", nbytes)

    def open_stream(self, prompt: Prompt) -> Stream:
        stream = Stream(len(prompt.tokens))
        with self._lock:
            self._streams.add(stream)
        return stream

    def generate(self, prompt: Prompt, request: Request, stream: Stream) -> Reply:
        sequence = Sequence(prompt, request, stream.put, bool(request.task or self.task))
        stream.on_cancel(sequence.cancel)
        try:
            self.engine.add(sequence)
        except PagerError:
            if not sequence.future.cancelled():  # Closing cancels the replies that came before it.
                raise
        try:
            return sequence.future.result()
        except CancelledError:
            engine = self._engine
            return sequence.reply(engine.runtime.stats() if engine else self._last_stats)

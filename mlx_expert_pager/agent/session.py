"""A loaded model that any thread can talk to."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from shard_tools import report
from shard_tools.errors import ShardError

from ..errors import PagerError, UsageError, translated
from ..placement.classifier import classify
from ..runtime import machine
from ..runtime.budget import Plan
from ..runtime.options import Options, check_task
from ..runtime.planning import Candidate, within_ceiling
from ..runtime.runtime import Stats
from .conversation import Conversation, Input
from .engine import Engine, Prompt
from .replies import Reply
from .request import Message, Request, check_messages
from .saving import Saved
from .stream import Stream
from .worker import Worker

T = TypeVar("T")


class Session(Conversation):
    """It is also a conversation itself. Requests run one at a time, in the order they came."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        budget: str | int | None = "auto",
        resident: float | None = None,
        *,
        system: str | None = None,
        **options: Any,
    ):
        super().__init__(self, system)
        checked = Options.of(budget=budget, resident=resident, **options)
        with translated():
            # Loaded on this thread, where Ctrl-C can stop a download. Nothing is left lazy.
            self._engine: Engine | None = Engine(Candidate(source, checked))
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._worker = Worker()
        # MLX may not be left computing on a daemon thread while the interpreter goes down.
        atexit.register(self.close)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise PagerError("This session is closed. Open a new one.")
        return self._engine

    @property
    def context(self) -> int:
        return self.engine.runtime.plan.context

    def stats(self) -> Stats:
        return self.engine.runtime.stats()

    def conversation(self, system: str | None = None) -> Conversation:
        """Another conversation on the same model."""
        return Conversation(self, system)

    def classify(self, prompt: str) -> str:
        return classify(prompt, self._task)

    def set_task(self, task: str | None) -> None:
        """For every later request. None or "auto" leaves it to the classifier."""
        self.engine.task = check_task(task)
        if self.engine.task:
            self.prefetch(self.engine.task)

    def prefetch(self, task: str) -> None:
        """Start loading a task's experts, if nothing is running. It returns at once."""
        runtime = self.engine.runtime
        if runtime.pager.cancel is None:
            name = check_task(task)
            self._worker.submit(lambda: runtime.expect(name))

    def count_tokens(self, prompt: Input, **options: Any) -> int:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        dialect = self.engine.dialect
        text = dialect.render(check_messages(messages), Request.of(**options))
        return (
            dialect.count(text)
            if dialect.overflow(text, self.context)
            else len(dialect.encode(text))
        )

    def set_budget(self, budget: str | int) -> None:
        """Takes effect at the next token. Too small a budget is refused, and the old one holds."""
        runtime = self.engine.runtime
        old = runtime.plan
        if old.budget is None:
            raise UsageError("This session has a fixed resident fraction. Open it with a budget.")
        options = within_ceiling(replace(old.options, budget=budget, context=old.context))
        plan = Plan(
            old.catalog,
            old.shape,
            options,
            replace(old.extra, split_peak=0),
            old.in_use,
            old.groups,
        )
        plan.refuse_unless_it_fits()
        runtime.next_plan = plan
        applied = self._worker.submit(runtime.adopt_plan)
        if runtime.pager.cancel is None:
            applied.result()

    def resume(self, path: str | os.PathLike[str]) -> Conversation:
        """The conversation that `save` wrote. Its cache is used if this is the same model."""
        engine, conversation = self.engine, self.conversation()
        with translated():
            saved = Saved.open(Path(path).expanduser())

        def load() -> None:
            shelf = engine.decoder.shelf
            cache = shelf.add(shelf.new(), saved.length)
            try:
                cache.adopt(saved.cache())
                conversation._tokens = list(cache.tokens)
            except (ShardError, ValueError, LookupError, TypeError):
                shelf.caches.remove(cache)
                report.note(f"The cache in {path} is damaged, so its messages will be read again.")

        if saved.length and (
            saved.state["model"] != engine.identity or saved.length >= self.context
        ):
            report.note(
                f"The cache in {path} doesn't fit this model, so its messages will be read again."
            )
        elif saved.length:
            self.run(load)
        conversation.messages = list[Message](saved.messages)
        return conversation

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
            engine, self._engine = self._engine, None
        if engine:
            atexit.unregister(self.close)
            closed = self._worker.submit(engine.close)
            self._worker.close()
            del engine
            machine.return_freed_memory()
            closed.result()

    # The rest is for Conversation.

    def run(self, work: Callable[[], T]) -> T:
        return self._worker.submit(work).result()

    def open_stream(self, prompt: Prompt) -> Stream:
        pager = self.engine.runtime.pager

        def interrupt(cancelled: threading.Event) -> None:
            if pager.cancel is cancelled:
                pager.store.abort.set()  # It may be waiting on the hub.

        stream = Stream(interrupt, len(prompt.tokens))
        with self._lock:
            self._streams.add(stream)
        return stream

    def generate(self, prompt: Prompt, request: Request, stream: Stream) -> Reply:
        engine = self.engine
        job = stream.job = self._worker.submit(
            lambda: engine.reply(prompt, request, stream.put, stream.cancelled)
        )
        if stream.cancelled.is_set():
            job.cancel()
        try:
            return job.result()
        except CancelledError:
            return engine.unanswered(prompt)

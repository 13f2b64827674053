"""Which model is in memory. There is one at a time, so that each has the whole budget."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from shard_tools import report

from ..api.session import Session
from ..counters import Stats
from ..engine.engine import Engine
from ..errors import BudgetError, PagerError, UsageError, translated
from ..local_models import LocalModel, describe, find
from ..model.ranks.ring import join
from ..model.spec import ModelSpec
from ..options import Options
from ..settings import ModelSettings
from ..storage.prompts import expire_prompts
from .refusals import Refusal

# The memory that requests may hold while no model is loaded, when no ledger counts it.
UNCOUNTED_BYTES = 200 * 10**6


@dataclass(frozen=True)
class Loaded:
    model: LocalModel
    session: Session
    context: int
    reasons: bool
    sees: bool


@dataclass(eq=False)
class _Claim:
    """A request's place in the queue, to use a model or to unload it."""

    model: LocalModel
    unload: bool = False
    granted: "asyncio.Future[None]" = field(default_factory=asyncio.Future)


class Models:
    """Owns the loaded model, and the queue of claims. They are granted in order, except that a
    model that has just loaded serves every claim that was waiting for it.

    `catalog` lists the models that may be loaded. After `idle` seconds with no request the loaded
    one is freed. It runs on the event loop, except for `trouble`, `hold` and `close`.
    """

    def __init__(self, catalog: Callable[[], list[LocalModel]], idle: float = 0):
        self.catalog, self.idle = catalog, idle
        self.loaded: Loaded | None = None
        self.pinned = False  # There is one model. It answers to every name, and is never unloaded.
        self.resting = False  # The pinned model has given back its experts' memory.
        self.expires = math.inf  # When it will be freed, by `time.time`.
        self._engine: Engine | None = None  # Kept while it closes, so that a stall is seen.
        self._lasting_trouble: str | None = None  # The GPU stays lost after its model is unloaded.
        self._waiting: list[_Claim] = []
        self._using: set[_Claim] = set()
        self._keep: float | None = None  # The last request's `keep_alive`, which replaces `idle`.
        self._timer: asyncio.TimerHandle | None = None
        self._change: asyncio.Task[None] | None = None
        self._changing = asyncio.Lock()  # Held while `loaded` changes, and while it is charged.
        self._uncounted = 0
        # Always the same thread, since MLX and the allocator keep something for each new one.
        self._loader = ThreadPoolExecutor(1, "mep-loader")

    @classmethod
    def only(cls, settings: ModelSettings, idle: float = 0) -> "Models":
        """For a server of one model. It is loaded here, where Ctrl-C can stop a download."""
        session = Session(settings.source, **settings.load)
        if session.name in session.adapters:
            session.close()
            raise UsageError(f"An adapter has the model's own name, {session.name}. Rename it.")
        # It is listed by the table's name or the short name, if it was chosen by one.
        names = [settings.name] * (settings.name != settings.source) + [session.name]
        model = describe(settings, *dict.fromkeys(names))
        models = cls(lambda: [model], idle)
        models.pinned = True
        models._adopt(model, session)
        return models

    @property
    def context(self) -> int | None:
        return self.loaded.context if self.loaded else None

    @property
    def parallel(self) -> int:
        """How many replies run together."""
        return (self.loaded.model.settings.load.get("parallel") if self.loaded else None) or 1

    def stats(self) -> Stats | None:
        with suppress(PagerError):  # It has just been closed.
            if loaded := self.loaded:
                return loaded.session.stats()
        return None

    async def find(self, name: object) -> tuple[LocalModel, str | None]:
        """The model that a request's `model` means, and the adapter if it names one."""
        name, current = name if isinstance(name, str) else "", self.loaded and self.loaded.model
        if current and (self.pinned or find([current], name)):
            return current, name if name in adapters_of(current) else None
        models = await asyncio.to_thread(self.catalog)
        if model := find(models, name):
            return model, None
        if model := next((model for model in models if name in adapters_of(model)), None):
            return model, name
        raise not_found(name, models)

    @asynccontextmanager
    async def using(self, model: LocalModel, keep: float | None = None) -> AsyncIterator[Loaded]:
        """It stays loaded meanwhile, and for `keep` seconds afterwards if nothing else comes."""
        async with self._claimed(_Claim(model)):
            assert self.loaded
            self._keep, self.resting = keep, False
            yield self.loaded

    async def unload(self, model: LocalModel) -> None:
        """Returns once its replies have ended and its memory is free."""
        async with self._claimed(_Claim(model, unload=True)):
            pass

    async def charge(self, nbytes: int) -> Callable[[], None]:
        """Take memory for a request that may not have its model yet. Returns what gives it back.

        The loaded model's ledger is charged. A model that loads later counts this memory as part
        of the process.
        """
        session = self.loaded and self.loaded.session
        if session and session.admit(nbytes, wait=False):
            return partial(session.release, nbytes)
        async with self._changing:
            if self.loaded:
                holding = asyncio.ensure_future(asyncio.to_thread(self.hold, nbytes))
                try:
                    return await asyncio.shield(holding)
                except (
                    asyncio.CancelledError
                ):  # The thread can't be stopped, so release its result.
                    holding.add_done_callback(lambda done: done.exception() or done.result()())
                    raise
            if (total := self._uncounted + nbytes) > UNCOUNTED_BYTES:
                raise BudgetError("Send a smaller one first, which loads the model.", total)
            self._count(nbytes)
            return partial(self._count, -nbytes)

    def hold(self, nbytes: int) -> Callable[[], None]:
        """As `charge`, for a thread that may wait. It charges nothing if no model is loaded."""
        if not (loaded := self.loaded):
            return lambda: None
        loaded.session.admit(nbytes)
        return partial(loaded.session.release, nbytes)

    def trouble(self) -> str | None:
        """Why the loaded model can't answer, if it can't."""
        loaded, engine = self.loaded, self._engine
        if loaded and loaded.model.settings.load.get("distributed") and (lost := join().reason):
            return lost
        return self._lasting_trouble or (engine.trouble() if engine else None)

    async def maintain(self) -> None:
        """Runs for as long as the server does."""
        self._advance()
        while True:
            await asyncio.to_thread(expire_prompts)
            await asyncio.sleep(3600)

    def close(self) -> None:
        """Call it once the event loop has ended."""
        self._loader.shutdown()
        self._unload()

    def _count(self, nbytes: int) -> None:
        self._uncounted += nbytes

    @asynccontextmanager
    async def _claimed(self, claim: _Claim) -> AsyncIterator[None]:
        self._waiting.append(claim)
        self._advance()
        try:
            await claim.granted
            yield
        finally:
            with suppress(ValueError):
                self._waiting.remove(claim)
            self._using.discard(claim)
            self._advance()

    def _advance(self) -> None:
        """Grant what can be granted, or else start the change that the first claim waits for."""
        if self._timer:
            self._timer.cancel()
        self.expires = math.inf
        if self._change:
            return
        while self._waiting and self._is_ready(self._waiting[0]):
            self._settle(self._waiting[0])
        if self._using:
            return
        if self._waiting:
            self._change = asyncio.create_task(self._change_for(self._waiting[0]))
        elif self.loaded and not self.resting:
            seconds = (self.idle or math.inf) if self._keep is None else self._keep
            if seconds < math.inf:
                self.expires = time.time() + seconds
                self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def _expire(self) -> None:
        assert self.loaded
        self._waiting.append(claim := _Claim(self.loaded.model, unload=True))
        claim.granted.cancel()  # Nobody waits for it.
        self._advance()

    def _is_ready(self, claim: _Claim) -> bool:
        is_loaded = bool(self.loaded and self.loaded.model.name == claim.model.name)
        return (not is_loaded or self.resting) if claim.unload else is_loaded

    def _settle(self, claim: _Claim, error: Exception | None = None) -> None:
        self._waiting.remove(claim)
        if claim.granted.cancelled():
            return
        if error:
            claim.granted.set_exception(error)
        else:
            self._using.add(claim)
            claim.granted.set_result(None)

    async def _change_for(self, claim: _Claim) -> None:
        name = claim.model.name
        failure: Exception | None = None
        work = self._free if claim.unload else partial(self._swap, claim.model)
        try:
            async with self._changing:
                await asyncio.get_running_loop().run_in_executor(self._loader, work)
        except PagerError as error:
            verb = "freed" if claim.unload else "loaded"
            failure = Refusal(500, f"{name} can't be {verb}. {error}")
        except Exception as error:
            failure = error
        alike = [c for c in self._waiting if (c.model.name, c.unload) == (name, claim.unload)]
        for each in alike:
            self._settle(each, failure)
        self._change = None
        self._advance()

    def _free(self) -> None:
        if not (self.pinned and self.loaded):
            return self._unload()
        self.resting = True
        self.loaded.session.rest()
        report.inform("The experts' memory is given back until the next request.")

    def _swap(self, model: LocalModel) -> None:
        source, options = model.settings.source, model.settings.load
        self._unload()
        with translated():
            if missing := ModelSpec(source, Options.of(**options)).download_bytes():
                raise Refusal(
                    404,
                    f"{report.size(missing)} of {model.name} is not on this machine, and a request "
                    f"never starts a download. Run `mep pull {model.name}`.",
                    "model_not_found",
                )
        self._adopt(model, Session(source, **options))
        report.inform(f"Loaded {model.name}, with a context of {self.context}.")

    def _adopt(self, model: LocalModel, session: Session) -> None:
        self._engine = engine = session.engine
        abilities = session.prompts.reasons, engine.tower.problem is None
        self.loaded = Loaded(model, session, session.context, *abilities)

    def _unload(self) -> None:
        loaded, self.loaded = self.loaded, None
        try:
            if loaded:
                loaded.session.close()
        finally:
            self._lasting_trouble, self._engine = self.trouble(), None
        if loaded and not self.pinned:
            report.inform(f"Unloaded {loaded.model.name}.")


def adapters_of(model: LocalModel) -> list[str]:
    return list(model.settings.load.get("adapters") or ())


def not_found(name: str, models: list[LocalModel]) -> Refusal:
    problem = f"The model {name!r:.100} was not found" if name else "The request names no `model`"
    known = ", ".join(model.name for model in models) or "none"
    way_out = f"This server has: {known}. A request never starts a download; `mep pull` does."
    return Refusal(404, f"{problem}. {way_out}", "model_not_found", "The model was not found.")

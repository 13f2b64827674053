"""Which sequences are running: they join, pause and leave between steps."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shard_tools import report

from ..chat.formats.base import State
from ..chat.prompt import shared_length
from ..errors import BudgetError, Cancelled, translated
from ..memory.ledger import OnLoan
from ..model.adapters import Adapters
from ..model.runtime import Runtime
from .prefill import Prefills, pauses
from .prefixes.cache import PrefixCache
from .prompt_cache import PromptCache
from .provisional import Provisional
from .sequence import Sequence

# A prompt waits to copy another's cache if they share so many tokens that are yet to be read. They
# must also be this share of all that the other has left, since the wait may last until its end.
WORTH_WAITING, WORTH_SHARE = 256, 1 / 3
PASSING_CHARGES = ("replies", "requests", "adapters")  # They may fall as other replies end.


class Batch:
    """Owns the sequences from when their turn in the queue has come, and ends their futures. Only
    the engine's thread uses it."""

    def __init__(
        self,
        runtime: Runtime,
        prefixes: PrefixCache,
        adapters: Adapters,
        prefills: Prefills,
        provisional: Provisional,
        prepare: Callable[[Sequence], None],
        start: Callable[[Sequence, PromptCache], None],
    ):
        """`prepare` takes what a sequence needs besides its cache, or raises BudgetError."""
        self._runtime, self._prefixes, self._adapters = runtime, prefixes, adapters
        self._prefills, self._provisional = prefills, provisional
        self._prepare, self._start = prepare, start
        self._places = runtime.plan.options.parallel or 1
        self._running: dict[Sequence, PromptCache] = {}  # Oldest first.
        self._waiting: list[Sequence] = []
        # Blocked on memory, and not by a loan. Admit nothing behind them.
        self._blocked: weakref.WeakSet[Sequence] = weakref.WeakSet()
        # The heir of a cancelled prefill. It runs only while a request waits for its cache.
        self._suspended: Sequence | None = None
        self._may_admit = False  # Something has happened that a sequence may have been waiting for.
        self._budget = runtime.plan.budget

    @property
    def running(self) -> list[Sequence]:
        return list(self._running)

    @property
    def runnable(self) -> list[Sequence]:
        """A layer-wise prefill's graphs hold its adapter, so those that might evict it wait."""
        borrower = self._prefills.layerwise_sequence
        if not (borrower and borrower.adapter) or self._adapters.all_stay_loaded:
            return self.running
        return [s for s in self._running if s.adapter in (None, borrower.adapter)]

    @property
    def empty(self) -> bool:
        return not (self._running or self._waiting)

    def accept(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)
        self._may_admit = True
        with self.failing([sequence]):
            # One that isn't loaded is refused without a wait.
            sequence.adapter = self._adapters.choose(sequence.request.adapter, sequence.prompt.task)

    def update(self) -> None:
        """Let the cancelled go and others in, and give each of them memory for its next step."""
        for sequence in [*self._waiting, *self._running]:
            if sequence.cancelled.is_set() or (sequence.is_heir and not self._awaited(sequence)):
                self._suspend(sequence)
                self._end(sequence, Cancelled())
        if (budget := self._runtime.plan.budget) != self._budget:
            self._budget, self._may_admit = budget, True
            self.drop_suspended()
            for sequence in self._running:
                self._prefills.drop(sequence)  # A loan is void, and its next step may be far off.
        for sequence in self.running:
            while sequence in self._running and not self._reserve(sequence):
                if not self._prefills.recall():
                    self.pause(self.running[-1])
        if self._may_admit:
            self._admit()
            self._may_admit = any(sequence.prefill_ends for sequence in self._running)

    def deliver(self, sequence: Sequence, tokens: list[int]) -> None:
        """A reply's next tokens. What goes wrong with them is no other reply's concern."""
        with self.failing([sequence]):
            for token in tokens:
                if not (sequence.finish_reason or sequence.cancelled.is_set()):
                    sequence.append(token)
            if sequence.request.prefill_only:
                sequence.finish_reason = "length"
            if sequence.checkpoint_due and self._provisional.confirm():
                marked = len(sequence.cache.tokens) == sequence.mark
                self._prefixes.checkpoint(sequence.cache, marked)
            if sequence.finish_reason:
                self._end(sequence)

    def deliver_all(self) -> None:
        """Wait for the steps that are running, and pass on every token that has been chosen."""
        self.confirm()
        for sequence in self.running:
            if (token := sequence.next_token) is not None:
                sequence.next_token = None
                self.deliver(sequence, [token.item()])

    def drop_suspended(self) -> None:
        if sequence := self._resume():
            self._end(sequence, Cancelled())

    def confirm(self) -> None:
        """Wait for the provisional steps. An error in them ends their sequences and no others."""
        with self.failing(self._provisional.sequences):
            self._provisional.confirm()

    @contextmanager
    def failing(self, sequences: list[Sequence] | None = None) -> Iterator[None]:
        """An error in here ends these sequences, or else all that are running. It may have left
        their caches half written."""
        try:
            with translated():
                yield
        except BaseException as error:
            sequences = self.running if sequences is None else sequences
            ended = [s for s in sequences if s in self._running or s in self._waiting]
            if cancelled := isinstance(error, Cancelled):  # The Runner has undone that step.
                ended = [s for s in ended if s.cancelled.is_set()] or ended
            if not ended:
                report.warn(f"Something failed between two replies: {error}")
            for sequence in ended:
                self._end(sequence, error, broke_off=not cancelled)

    def _reserve(self, sequence: Sequence) -> bool:
        return self._prefixes.reserve(sequence.cache, len(sequence.history))

    def _suspend(self, cancelled: Sequence) -> None:
        """A layer-wise prefill adds nothing to the cache until it ends, so all of it is kept, as
        long as no other request needs its memory."""
        if self.running == [cancelled] and (heir := self._prefills.hand_over(cancelled)):
            self._suspended = heir
            del self._running[cancelled]

    def _resume(self) -> Sequence | None:
        sequence, self._suspended = self._suspended, None
        if sequence:
            self._running[sequence] = sequence.cache
        return sequence

    def _admit(self) -> None:
        resumed = self._resume() if self._waiting else None
        if resumed and not self._awaited(resumed):
            self._end(resumed, Cancelled())
        passed = 0  # Sequences that wait for a loan to end. Each keeps a place in the batch.
        for sequence in list(self._waiting):
            if len(self._running) + passed >= self._places:
                return
            if any(self._follows(sequence, earlier) for earlier in self._before(sequence)):
                continue
            self._prefills.repay()
            self._try_to_run(sequence)
            if sequence in self._waiting:
                if not self._prefills.layerwise_sequence:
                    self._blocked.add(sequence)
                if sequence in self._blocked:
                    return
                passed += 1

    def _try_to_run(self, sequence: Sequence) -> None:
        """It stays among the waiting if there is no memory for it yet."""
        if not self._prefixes.has_room(len(sequence.history)):
            return
        if sequence.future.running() or sequence.future.set_running_or_notify_cancel():
            with self.failing([sequence]):
                if self._prepared(sequence):
                    self._run(sequence)
        else:
            self._waiting.remove(sequence)  # Cancelled just now, and its future has ended.

    def _prepared(self, sequence: Sequence) -> bool:
        """False if the memory for it may come free when a loan or other replies end."""
        try:
            self._prepare(sequence)
        except OnLoan:
            if not self._prefills.layerwise_sequence:
                raise
            self._prefills.repay(early=True)
            return not self._prefills.layerwise_sequence and self._prepared(sequence)
        except BudgetError:
            if not (self._running and any(map(self._runtime.statement().get, PASSING_CHARGES))):
                raise
            return False
        return True

    def _awaited(self, heir: Sequence) -> bool:
        return any(self._follows(sequence, heir) for sequence in self._waiting)

    def _before(self, sequence: Sequence) -> list[Sequence]:
        return [*self._running, *self._waiting[: self._waiting.index(sequence)]]

    def _follows(self, sequence: Sequence, earlier: Sequence) -> bool:
        """Whether it is a later turn of that conversation, or can soon copy much of its cache."""
        if sequence.request.cache_salt != earlier.request.cache_salt:
            return False
        ours, theirs = sequence.prompt, earlier.prompt
        shared = shared_length(ours.tokens, theirs.tokens)
        if shared == len(theirs.tokens) < len(ours.tokens) and ours.state is not State.PLAIN:
            return True
        cache = self._running.get(earlier)
        if cache is None or not earlier.prefill_ends:
            return False
        worth = max(WORTH_WAITING, WORTH_SHARE * (len(theirs.tokens) - cache.settled))
        return (
            cache.adapter == self._adapters.identity(sequence.adapter)
            and min(shared, sequence.first_scored) - cache.settled >= worth
        )

    def _run(self, sequence: Sequence) -> None:
        adapter = self._adapters.identity(sequence.adapter)
        cache = self._prefixes.take(
            sequence.history, sequence.prompt.marks, adapter, sequence.request
        )
        self._waiting.remove(sequence)
        self._running[sequence] = sequence.cache = cache
        if len(cache.tokens) > sequence.first_scored:
            cache.rewind(cache.reusable(sequence.history[: sequence.first_scored + 1]))
        if not sequence.started:
            self._start(sequence, cache)
        sequence.prefill_ends = pauses(sequence)

    def pause(self, sequence: Sequence) -> None:
        """For want of memory. It goes on when another has ended, from what is left of its cache."""
        self.deliver_all()
        if sequence not in self._running:
            return
        self._leave(sequence, broke_off=False)
        del sequence.cache
        self._waiting.insert(0, sequence)
        self._may_admit = not self._running

    def _leave(self, sequence: Sequence, broke_off: bool) -> None:
        cache = self._running.pop(sequence)
        try:
            if sequence in self._provisional.sequences:
                self._provisional.confirm()
            self._prefills.drop(sequence)
            self._runtime.runner.separate(cache.layers)
        finally:
            if broke_off:
                cache.recover()
            elif sequence.prefill_ends:
                cache.shrink()  # Layer by layer, its first layers have got keys for every token.
            self._prefixes.release(cache)

    def _end(
        self, sequence: Sequence, error: BaseException | None = None, broke_off: bool = False
    ) -> None:
        self._may_admit, future = True, sequence.future
        try:
            with translated():
                if sequence in self._running:
                    self._leave(sequence, broke_off)
                elif sequence in self._waiting:
                    self._waiting.remove(sequence)
                if isinstance(error, Cancelled):
                    sequence.finish_reason, error = "cancelled", None
                    if sequence.started and not self._running:
                        self._runtime.quiesce()  # Experts may still be on their way for it.
                sequence.release()
                reply = None if error else sequence.reply(self._runtime.stats())
        except BaseException as later:
            error, reply = error or later, None
        if future.running() or future.set_running_or_notify_cancel():
            future.set_result(reply) if reply else future.set_exception(error)

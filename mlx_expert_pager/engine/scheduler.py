"""What the model computes next, and what becomes of the result."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from ..model.runtime import Runtime
from ..paging.layer import Phase
from .batch import Batch
from .pictures import PictureEncoder
from .prefill import Prefills
from .provisional import Provisional
from .sequence import Sequence
from .speculation import Speculator
from .step import SequenceStep, step_for
from .turns import Turns


class Scheduler:
    """Makes every step of a Session. `batch` says which sequences are running, `turns` which
    go next, and `prefills` how a prompt is cut. Only the engine's thread uses it.

    A decode step's tokens stay lazy, as each sequence's `next_token`. Where it can, the next step
    is built on them while the device still computes them, so they leave one step later.
    """

    def __init__(
        self,
        runtime: Runtime,
        batch: Batch,
        turns: Turns,
        prefills: Prefills,
        provisional: Provisional,
        speculator: Speculator,
        pictures: PictureEncoder,
    ):
        self._runtime, self._batch, self._turns, self._prefills = runtime, batch, turns, prefills
        self._provisional, self._speculator, self._pictures = provisional, speculator, pictures
        self._announced: tuple[Phase, list[Sequence]] | None = None

    def schedule(self) -> SequenceStep | None:
        """None if nothing can be computed just now."""
        batch = self._batch
        batch.update()
        for sequence in batch.running:
            if sequence.request.prefill_only and not sequence.prefill_ends:
                batch.deliver(sequence, [])
        self._encode_picture()
        if not (ready := list(filter(self._pictures.is_ready, batch.runnable))):
            return None
        chosen = self._turns.next(ready)
        if chosen != self._provisional.sequences:
            self._batch.deliver_all()
            chosen = [sequence for sequence in chosen if sequence in batch.running]
        with batch.failing(chosen):
            if chosen and chosen[0].prefill_ends:
                return self._prefills.next_step(chosen[0], alone=len(batch.running) == 1)
            if chosen:
                return self._pictures.show(self._decode_step(chosen))
        return None

    def commit(self, step: SequenceStep, logits: mx.array | None) -> None:
        """Tokens go to sequences, and caches advance."""
        if step.phase is Phase.PREFILL:
            self._prefills.commit(step, logits)
        elif logits is None:
            self._batch.deliver_all()  # It was undone, and will be scheduled again.
        elif step.draft:
            self._commit_draft(step, logits)
        else:
            self._commit_decode(step, logits)

    @contextmanager
    def serving(self, step: SequenceStep) -> Iterator[None]:
        """Around a step's run and commit. An error ends its sequences and no others, and cancelling
        them all ends its wait for the hub."""
        runtime, sequences = self._runtime, step.sequences

        def interrupt() -> None:
            if step.cancelled():
                runtime.interrupt()

        with self._batch.failing(sequences):
            try:
                self._announce(step)
                for sequence in sequences:
                    sequence.interrupt_with(interrupt)
                interrupt()
                began = time.perf_counter()
                yield
                self._speculator.record(step, time.perf_counter() - began)
            finally:
                for sequence in sequences:
                    sequence.interrupt_with(None)
                if step.cancelled():
                    runtime.quiesce()
        self._turns.done()

    def _encode_picture(self) -> None:
        """One at most, for each sequence that needs any. Other replies take a step between two."""
        batch, pictures = self._batch, self._pictures
        pictures.update(batch.running)
        for sequence in [s for s in batch.running if not pictures.is_ready(s)]:
            self._batch.deliver_all()
            self._prefills.repay()
            with batch.failing([sequence]):
                if not pictures.prepare(sequence, batch.running):
                    batch.pause(sequence)
            pictures.update(batch.running)

    def _decode_step(self, sequences: list[Sequence]) -> SequenceStep:
        first = sequences[0]
        if tokens := [s.next_token[None] for s in sequences if s.next_token is not None]:
            ids = mx.concatenate(tokens) if len(tokens) > 1 else tokens[0]
            return step_for(sequences, Phase.DECODE, ids, provisional=True)
        # After a wrong draft, a cache that can't be rewound has several tokens to catch up on.
        if behind := [s for s in sequences if len(s.uncached) > 1]:
            sequences = behind[:1]
        elif len(self._batch.running) == 1 and (draft := self._speculator.propose(first)):
            self._runtime.runner.separate(first.cache.layers)
            ids, more = mx.array([first.uncached + draft]), {"before_draft": first.cache.snapshot()}
            return step_for([first], Phase.DECODE, ids, provisional=True, draft=draft, **more)
        ids = mx.array([sequence.uncached for sequence in sequences])
        return step_for(sequences, Phase.DECODE, ids, provisional=True)

    def _commit_decode(self, step: SequenceStep, logits: mx.array) -> None:
        sequences, provisional = step.sequences, self._provisional
        fed = [sequence.next_token for sequence in sequences if sequence.next_token is not None]
        provisional.add(sequences)
        for row, sequence in enumerate(sequences):
            sequence.next_token = sequence.sampler(logits[row : row + 1, -1], sequence.history)
        mx.async_eval([sequence.next_token for sequence in sequences])
        if not provisional.confirm(fed, keep=1):
            return
        tokens = [token.item() for token in fed]
        for row, sequence in enumerate(sequences):
            sequence.cache.extend(tokens[row : row + 1] or sequence.uncached)
        for sequence, token in zip(sequences, tokens):
            self._batch.deliver(sequence, [token])
        if provisional.sequences != sequences or not all(map(self._may_build_ahead, sequences)):
            self._batch.deliver_all()

    def _commit_draft(self, step: SequenceStep, logits: mx.array) -> None:
        if self._runtime.runner.confirm([logits]):
            self._batch.deliver(step.sequences[0], self._speculator.verify(step, logits))

    def _may_build_ahead(self, sequence: Sequence) -> bool:
        """Not after a reply's first token, which must leave at once, nor before a checkpoint."""
        if sequence.sampler.needs_history or not sequence.generated:
            return False
        if sequence.tokens_left <= 1 or sequence.checkpoint_due or not self._runtime.builds_ahead:
            return False
        return len(self._batch.running) > 1 or not self._speculator.expects_draft(sequence)

    def _announce(self, step: SequenceStep) -> None:
        """Tell the runtime which task the steps are of, whenever that may have changed."""
        if self._announced != (now := (step.phase, step.sequences)):
            self._announced, tasks = now, {sequence.prompt.task for sequence in step.sequences}
            self._runtime.expect(tasks.pop() if len(tasks) == 1 else None)

"""A sequence's forward passes: chunks of prefill, then steps that may check a draft."""

import time

import mlx.core as mx
import mlx.nn as nn

from shard_tools import report

from ..chat.prompt import shared_length
from ..model import kvcache
from ..model.forward import plain_call
from ..model.runtime import Runtime
from ..paging.layer import Phase
from .sequence import Sequence
from .speculation import DraftModel, Pacer

SHORT = 32  # Tokens that cost less to read again than a pass of their own does.
SMALL_GAP = 0.04  # A checkpoint this near the last, as a share of the prompt, isn't worth a pass.


class Decoder:
    """Owns what speculation has learned about this machine. Only the engine's thread uses it."""

    def __init__(self, model: nn.Module, runtime: Runtime, draft: DraftModel | None):
        self._model, self._call, self._runtime, self._draft = (
            model,
            plain_call(model),
            runtime,
            draft,
        )
        mode, parallel = runtime.plan.options.setting("speculation"), runtime.backend.parallel_rows
        self._pacer = None if mode == "off" else Pacer(mode == "auto")
        self._must_draft = mode == "on" or draft is not None
        # Where a batch costs as much as its tokens would, a draft can save only reads.
        self._needs_slow_reads = not parallel and mode == "auto"
        # A GPU is allowed to round a batch differently; the CPU is not.
        self._may_batch: bool | None = True if parallel else None

    def plan_prefill(self, sequence: Sequence) -> None:
        """It covers all but the last token, and pauses at the marks that are worth a checkpoint."""
        cache, marks = sequence.cache, sequence.prompt.marks
        last, end = len(cache.tokens), len(sequence.history) - 1
        cache.checkpoint(marks)
        for mark in marks:
            gap = 0 if mark == marks[-1] else SMALL_GAP * end
            if max(last + gap, SHORT) < mark < end:
                sequence.prefill_ends.append(last := mark)
        sequence.prefill_ends += [end] if len(cache.tokens) < end else []

    def prefill(self, sequence: Sequence) -> None:
        """The next chunk."""
        cache, ends, first = sequence.cache, sequence.prefill_ends, sequence.cached_tokens
        done = len(cache.tokens)
        report.progress("Reading the prompt", done - first, ends[-1] - first, "tokens")
        count = self._runtime.plan.next_chunk(done, ends[0] - done)
        self._feed(sequence, sequence.history[done : done + count], Phase.PREFILL)
        mx.eval(kvcache.arrays(cache.layers))
        cache.checkpoint(sequence.prompt.marks)
        if len(cache.tokens) == ends[0]:
            del ends[0]
        if not ends:
            report.progress("Reading the prompt", 1, 1)
            # The policy infers the task from routing, and the template's tokens route like no task.
            # So it is told the task again for the reply.
            self._runtime.expect(sequence.prompt.task, sequence.fixed_task)

    def decode(self, sequence: Sequence) -> list[int]:
        """The next token, or several if a draft was right."""
        began = time.perf_counter()
        if sequence.next_token is None and (draft := self._propose(sequence)):
            new = self._verify(sequence, draft)
            sequence.accepted_drafts += len(new) - 1
            assert self._pacer
            self._pacer.drafted(len(draft), len(new) - 1, time.perf_counter() - began)
            return new
        token = self._plain_step(sequence)
        if self._pacer:
            self._pacer.plain_step(time.perf_counter() - began)
        return [token]

    def probe(self, tokens: list[int]) -> None:
        self._model(mx.array([tokens]))

    def _plain_step(self, sequence: Sequence) -> int:
        cache, history, sample = sequence.cache, sequence.history, sequence.sampler
        token, sequence.next_token = sequence.next_token, None
        if token is None:
            token = sample(self._feed(sequence, history[len(cache.tokens) :])[:, -1], history)
        independent = not (sample.needs_history or self._must_draft)
        if sequence.tokens_left > 1 and independent and self._runtime.all_resident:
            # No layer waits on the host, so the next step is built while this one runs.
            mx.async_eval(token)
            sequence.next_token = sample(self._pass(sequence, token[None])[:, -1], history)
            mx.async_eval(sequence.next_token)
            cache.extend([token.item()])
        return token.item()

    def _feed(self, sequence: Sequence, tokens: list[int], phase: Phase = Phase.DECODE) -> mx.array:
        logits = self._pass(sequence, mx.array([tokens]), phase)
        sequence.cache.extend(tokens)
        if len(tokens) > 1:
            kvcache.compact(sequence.cache.layers)
        return logits

    def _pass(self, sequence: Sequence, ids: mx.array, phase: Phase = Phase.DECODE) -> mx.array:
        layers = sequence.cache.layers
        return self._runtime.run_pass(
            phase, ids.size, lambda: self._call(ids, cache=layers), sequence.cancelled
        )

    def _propose(self, sequence: Sequence) -> list[int]:
        if not self._pacer or sequence.sampler.constrained or self._may_batch is False:
            return []
        history, seconds = sequence.history, self._runtime.seconds()
        wanted = min(self._pacer.length(), sequence.tokens_left - 1)
        count = self._runtime.plan.next_chunk(len(history), wanted + 1) - 1
        if count < 1 or (self._needs_slow_reads and seconds["reads"] <= seconds["routers"] / 4):
            return []
        draft = (self._draft or sequence.ngrams).propose(history, count)
        if draft and self._may_batch is None:
            self._may_batch = self._batches_exactly(history)
            if not self._may_batch:
                report.inform(
                    "Speculation is off: on the CPU it would change this model's rounding."
                )
        return draft if self._may_batch else []

    def _batches_exactly(self, history: list[int]) -> bool:
        """Float32 BLAS, latent attention and Mamba scans all round a batch differently."""
        ids = mx.array([(history * 4)[-4:]])
        together, apart = kvcache.make(self._model), kvcache.make(self._model)
        singles = [self._model(ids[:, i : i + 1], cache=apart) for i in range(4)]
        return mx.array_equal(self._model(ids, cache=together), mx.concatenate(singles, 1)).item()

    def _verify(self, sequence: Sequence, draft: list[int]) -> list[int]:
        """Each token is sampled from the model as ever; the draft only decides how far one pass
        can be believed. So the distribution is the model's, and a seed gives the same text."""
        cache, history = sequence.cache, sequence.history
        length, before = len(cache.tokens), cache.snapshot()
        logits = self._feed(sequence, history[length:] + draft)[:, -len(draft) - 1 :]
        new: list[int] = []
        while len(new) == shared_length(new, draft) and not (
            new and new[-1] in sequence.end_tokens
        ):
            new.append(sequence.sampler(logits[:, len(new)], history + new).item())
        if len(new) <= len(draft):
            if cache.rewinds:
                cache.restore(before, len(history) + len(new) - 1)
            else:
                # Recurrent state can't be cut in the middle. Its experts are still in their slots.
                cache.restore(before, length)
                self._feed(sequence, (history + new)[length:-1])
                mx.eval(kvcache.arrays(cache.layers))
        return new

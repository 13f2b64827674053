"""Decode steps: a token for each of several sequences, or a draft for one that runs alone."""

import time

import mlx.core as mx

from shard_tools import report

from ..chat.prompt import shared_length
from ..model import kvcache
from ..model.runtime import Runtime
from ..paging.layer import Phase
from .passes import Passes
from .prompt_cache import SPACING
from .sequence import Sequence
from .speculation import DraftModel, Pacer


class Decoder:
    """Owns what speculation has learned about this machine. Only the engine's thread uses it."""

    def __init__(self, passes: Passes, runtime: Runtime, draft: DraftModel | None):
        self._passes, self._runtime, self._draft = passes, runtime, draft
        mode, parallel = runtime.plan.options.setting("speculation"), runtime.backend.parallel_rows
        self._pacer = None if mode == "off" else Pacer(mode == "auto")
        self._must_draft = mode == "on" or draft is not None
        # Where a batch costs as much as its tokens would, a draft can save only reads.
        self._needs_slow_reads = not parallel and mode == "auto"
        self._inexact: set[str | None] = set()  # Adapters with which drafts would round otherwise.

    def decode(self, sequence: Sequence) -> list[int]:
        """The next token of one that runs alone, or several if a draft was right."""
        began, ahead, draft = time.perf_counter(), sequence.next_token is not None, []
        if self._must_draft or not self._runtime.all_resident:
            draft = self._propose(sequence)
        if draft and not ahead:
            new = self._verify(sequence, draft)
            sequence.accepted_drafts += len(new) - 1
            assert self._pacer
            self._pacer.drafted(len(draft), len(new) - 1, time.perf_counter() - began)
            return new
        # A draft can't follow a step that was built ahead, so while there are any, none is.
        tokens = self.decode_together([sequence], may_go_ahead=not (draft or self._must_draft))
        if self._pacer and ahead == (sequence.next_token is not None):  # It took one pass.
            self._pacer.plain_step(time.perf_counter() - began)
        return tokens

    def decode_together(self, sequences: list[Sequence], may_go_ahead: bool = True) -> list[int]:
        """The next token of each."""
        if behind := [sequence for sequence in sequences if sequence.next_token is None]:
            fed = [sequence.history[len(sequence.cache.tokens) :] for sequence in behind]
            for sequence, tokens, token in zip(behind, fed, self._step(behind, mx.array(fed))):
                sequence.cache.extend(tokens)
                sequence.next_token = token
        pending: dict[Sequence, mx.array] = {
            sequence: sequence.next_token for sequence in sequences
        }
        mx.async_eval(list(pending.values()))
        following = {}
        if may_go_ahead and (ahead := self._ahead(sequences)):
            ids = mx.stack([pending[sequence] for sequence in ahead])
            following = dict(zip(ahead, self._step(ahead, ids)))
            mx.async_eval(list(following.values()))
        new = [token.item() for token in pending.values()]
        for sequence, token in zip(sequences, new):
            sequence.next_token = following.get(sequence)
            if sequence in following:
                sequence.cache.extend([token])
        return new

    def _step(self, sequences: list[Sequence], ids: mx.array) -> list[mx.array]:
        """One pass, and each sequence's token from it, still lazy."""
        logits = self._passes.run(sequences, ids, Phase.DECODE)
        return [s.sampler(logits[i : i + 1, -1], s.history) for i, s in enumerate(sequences)]

    def _ahead(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those whose next step is built while this one runs, if no layer waits on the host. A
        first token waits for no second, and a cache waits for its checkpoint."""
        if not self._runtime.builds_ahead or any(
            s.sampler.needs_history or len(s.history) == len(s.prompt.tokens) for s in sequences
        ):
            return []
        return [s for s in sequences if s.tokens_left > 1 and not s.checkpoint_due]

    def _propose(self, sequence: Sequence) -> list[int]:
        if not self._pacer or sequence.sampler.constrained:
            return []
        history, seconds = sequence.history, self._runtime.seconds()
        # It stops short of the next checkpoint.
        wanted = min(self._pacer.length(), sequence.tokens_left - 1, -len(history) % SPACING)
        count = self._runtime.plan.next_chunk(len(history), wanted + 1) - 1
        if count < 1 or (self._needs_slow_reads and seconds["reads"] <= seconds["routers"] / 4):
            return []
        if sequence.cache.adapter in self._inexact:
            return []
        draft = (self._draft or sequence.ngrams).propose(history, count)
        if draft and not self._passes.may_regroup(sequence):
            self._inexact.add(sequence.cache.adapter)
            report.inform("Speculation is off: on the CPU it would change this model's rounding.")
            return []
        return draft

    def _verify(self, sequence: Sequence, draft: list[int]) -> list[int]:
        """Each token is sampled from the model as ever; the draft only decides how far one pass
        can be believed. So the distribution is the model's, and a seed gives the same text."""
        cache, history = sequence.cache, sequence.history
        self._passes.leave(sequence)
        length, before = len(cache.tokens), cache.snapshot()
        logits = self._passes.feed(sequence, history[length:] + draft, Phase.DECODE)
        logits = logits[:, -len(draft) - 1 :]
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
                self._passes.feed(sequence, (history + new)[length:-1], Phase.DECODE)
                mx.eval(kvcache.arrays(cache.layers))
        return new

"""From prompt tokens to generated tokens: prefill, then steps that may check a draft."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from shard_tools import report

from ..runtime import kvcache, machine
from ..runtime.runtime import Runtime
from .prompt_cache import PromptCache, shared_length
from .sampling import Sampler
from .shelf import Shelf
from .speculation import DraftModel, Ngrams, Pacer

SHORT = 32  # Tokens that cost less to read again than a pass of their own does.
SMALL_GAP = 0.04  # A checkpoint this near the last, as a share of the prompt, isn't worth a pass.


class Decoder:
    def __init__(self, model: nn.Module, runtime: Runtime, draft: DraftModel | None):
        self.model, self.runtime, self.draft = model, runtime, draft
        self.shelf = Shelf(model, runtime)
        self.accepted = 0
        mode = runtime.plan.options.setting("speculation")
        self.pacer = None if mode == "off" else Pacer(mode == "auto")
        self._on_cpu = machine.backend() == "cpu"
        # On the CPU a batch costs as much as its tokens would, so only reads can be saved.
        self._needs_slow_reads = self._on_cpu and mode == "auto"
        self._probed = not self._on_cpu

    def prefill(self, cache: PromptCache, prompt: list[int], marks: list[int], check: Any) -> None:
        """All but the last token. `marks` are where a later prompt is likely to part from this."""
        end, first = len(prompt) - 1, len(cache.tokens)
        stops = [end]
        if not cache.rewinds:
            cache.checkpoint(marks)
            for mark in marks:
                last = stops[-2] if len(stops) > 1 else first
                gap = 0 if mark == marks[-1] else SMALL_GAP * end
                if max(last + gap, SHORT) < mark < end:
                    stops.insert(-1, mark)
        try:
            for stop in stops:
                while (done := len(cache.tokens)) < stop:
                    check()
                    report.progress("Reading the prompt", done - first, end - first, "tokens")
                    count = self.runtime.plan.next_chunk(done, stop - done)
                    self._forward(cache, prompt[done : done + count])
                    mx.eval(kvcache.arrays(cache.layers))
                    cache.checkpoint(marks)
        finally:
            report.progress("Reading the prompt", 1, 1)

    def decode(
        self,
        cache: PromptCache,
        prompt: list[int],
        sampler: Sampler,
        limit: int,
        ends: Callable[[int], bool],
    ) -> Iterator[int]:
        """At most `limit` tokens, the last being the first for which `ends` holds."""
        history, ngrams = list(prompt), Ngrams()
        ahead: mx.array | None = None
        while (left := len(prompt) + limit - len(history)) > 0:
            began = time.perf_counter()
            self.shelf.reserve(len(history) + 16)
            draft = [] if ahead is not None else self._propose(history, left - 1, ngrams, sampler)
            if draft:
                new = self._verify(cache, history, draft, sampler, ends)
                self.accepted += len(new) - 1
                assert self.pacer
                self.pacer.drafted(len(draft), len(new) - 1, time.perf_counter() - began)
            else:
                token = ahead
                if token is None:
                    token = sampler(
                        self._forward(cache, history[len(cache.tokens) :])[:, -1], history
                    )
                ahead = None
                if left > 1 and not sampler.needs_history and self._may_run_ahead():
                    # No layer waits on the host, so the next step is built while this one runs.
                    mx.async_eval(token)
                    ahead = sampler(self.model(token[None], cache=cache.layers)[:, -1], history)
                    mx.async_eval(ahead)
                    cache.tokens.append(token.item())
                new = [token.item()]
                if self.pacer:
                    self.pacer.plain_step(time.perf_counter() - began)
            for chosen in new:
                history.append(chosen)
                if sampler.constraint:
                    sampler.constraint.accept(chosen)
                yield chosen
                if ends(chosen):
                    return

    def _may_run_ahead(self) -> bool:
        forced = self.runtime.plan.options.setting("speculation") == "on" or self.draft
        return not forced and all(pool.complete for pool in self.runtime.pager.pools)

    def _forward(self, cache: PromptCache, tokens: list[int]) -> mx.array:
        logits = self.model(mx.array([tokens]), cache=cache.layers)
        cache.tokens += tokens
        return logits

    def _propose(
        self, history: list[int], most: int, ngrams: Ngrams, sampler: Sampler
    ) -> list[int]:
        count = min(self.pacer.length(), most) if self.pacer and not sampler.constraint else 0
        counters = self.runtime.pager.counters
        if count < 1 or (
            self._needs_slow_reads and counters.read_seconds < counters.router_seconds / 4
        ):
            return []
        draft = (self.draft or ngrams).propose(history, count)
        if draft and not self._probed:
            exact, self._probed = self._batches_exactly(history), True
            if not exact:
                report.inform(
                    "Speculation is off: on the CPU it would change this model's rounding."
                )
                self.pacer = None
                return []
        return draft

    def _batches_exactly(self, history: list[int]) -> bool:
        """Float32 BLAS, latent attention and Mamba scans all round a batch differently."""
        ids = mx.array([(history * 4)[-4:]])
        together, apart = kvcache.make(self.model), kvcache.make(self.model)
        singles = [self.model(ids[:, i : i + 1], cache=apart) for i in range(4)]
        return mx.array_equal(self.model(ids, cache=together), mx.concatenate(singles, 1)).item()

    def _verify(
        self,
        cache: PromptCache,
        history: list[int],
        draft: list[int],
        sampler: Sampler,
        ends: Callable[[int], bool],
    ) -> list[int]:
        """Each token is sampled from the model as ever; the draft only decides how far one pass
        can be believed. So the distribution is the model's, and a seed gives the same text."""
        length, before = len(cache.tokens), cache.snapshot()
        fed = history[length:] + draft
        logits = self._forward(cache, fed)[:, -len(draft) - 1 :]
        new: list[int] = []
        while len(new) == shared_length(new, draft) and not (new and ends(new[-1])):
            new.append(sampler(logits[:, len(new)], history + new).item())
        if len(new) <= len(draft):
            if cache.rewinds:
                cache.restore(before, len(history) + len(new) - 1)
            else:
                # Recurrent state can't be cut in the middle. Its experts are still in their slots.
                cache.restore(before, length)
                self._forward(cache, (history + new)[length:-1])
                mx.eval(kvcache.arrays(cache.layers))
        return new

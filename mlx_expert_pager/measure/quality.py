"""`mep eval`: how far one model's predictions are from another's. They run one after the other."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.resources import files
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm, report
from shard_tools.files import require_disk, scratch_folder

from ..counters import Stats
from ..errors import UsageError
from ..memory.costs import WAVE
from ..memory.plan import Plan
from ..model import kvcache
from ..model.embedding import PagedEmbedding
from ..model.forward import runtime_of
from ..model.loading import open_model
from ..model.spec import ModelSpec, Name
from ..options import Options
from ..paging.observer import RoutingRecorder

BLOCK = 32  # Neighbouring tokens' errors go together, so the uncertainty is taken over blocks.
CHUNK = 128


def built_in_texts() -> dict[str, str]:
    """Model-written, and apart from the prompts that profiles are calibrated on."""
    entries = sorted(files(__package__).joinpath("texts").iterdir(), key=lambda entry: entry.name)
    return {e.name.removesuffix(".txt"): e.read_text(encoding="utf-8") for e in entries}


def widen(model: nn.Module, plan: Plan) -> int:
    """Compute in float32 from here on, since rounding activations to 16 bits blurs a small
    difference. Returns the most bytes that this adds to the weights."""
    before = sum(array.nbytes for array in mlxlm.parameters(model).values())
    for module in (model, *(m for m in model.modules() if isinstance(m, PagedEmbedding))):
        module.set_dtype(mx.float32)
    # MLX's kernels also need a float32 copy of the experts that are being computed.
    copies = 4 * WAVE * plan.costs.largest_expert if plan.costs.backend.casts_weights else 0
    return sum(array.nbytes for array in mlxlm.parameters(model).values()) - before + copies


class Scorer:
    def __init__(
        self, name: Name, options: Options, tokens: int, float32: bool | None, decoding: bool
    ):
        """With `decoding`, it takes one token at a time, as a reply does."""
        self._tokens, self._chunk = tokens, 1 if decoding else CHUNK
        # The same chunks for both models, or their rounding would differ.
        options = replace(options, context=tokens + 1, learn=False, prefill_chunk=CHUNK)
        options = replace(options, lookahead=options.lookahead or "off")
        spec = ModelSpec(name, options)
        self._model = open_model(spec, caller_owns_cache=True)
        self.tokenizer, self._runtime = spec.tokenizer, runtime_of(self._model)
        plan = self._runtime.plan
        self.vocabulary = plan.shape.vocabulary
        # A chunk's logits and their float32 copies, at four arrays of four bytes.
        needed = 16 * min(CHUNK, tokens) * self.vocabulary
        if self._runtime.backend.scores_in_float32 if float32 is None else float32:
            needed += widen(self._model, plan) + plan.kv(tokens) + 2 * plan.workspace
        self._runtime.charge("scores", needed)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text[: 32 * self._tokens])[: self._tokens + 1]

    def log_probabilities(self, ids: list[int]) -> Iterator[np.ndarray]:
        """For each token but the last, of the one that follows."""
        cache = kvcache.make(self._model)
        for start in range(0, len(ids) - 1, self._chunk):
            chunk = ids[:-1][start : start + self._chunk]
            logits = self._model(mx.array([chunk]), cache=cache)[0]
            logits = logits.astype(mx.float32)
            yield from np.asarray(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
            report.progress("Scoring", start + len(chunk), len(ids) - 1, "tokens")

    def stats(self) -> Stats:
        return self._runtime.stats()

    @contextmanager
    def recording(self) -> Iterator[RoutingRecorder]:
        self._runtime.observe(recorder := RoutingRecorder(self._runtime.plan.catalog.shape[0]))
        try:
            yield recorder
        finally:
            self._runtime.stop_observing(recorder)

    def bytes_per_token(self, recorder: RoutingRecorder) -> float:
        """Of the experts that a token used, whether or not they were in their slots."""
        total = 0.0
        for layer, chosen in zip(self._runtime.plan.catalog.layers, recorder.passes):
            sizes = np.array([layout.nbytes if layout else 0 for layout in layer.layouts])
            total += sizes[np.concatenate(chosen)].sum(axis=1).mean()
        return total

    def __enter__(self) -> "Scorer":
        return self

    def __exit__(self, *error: object) -> None:
        self._runtime.close()
        del self._model
        self._runtime.return_freed_memory()


class Reference:
    """A model's predictions, kept on disk while other models are scored against them."""

    def __init__(
        self,
        name: Name,
        options: Options,
        texts: dict[str, str],
        tokens: int,
        float32: bool | None,
        decoding: bool = False,
    ):
        """A router's bias shows only with `decoding`, which also compares the bytes read."""
        self._settings, self._decoding = (tokens, float32, decoding), decoding
        self._bytes_read: dict[str, int] = {}
        self._texts = texts
        folder = scratch_folder()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        with Scorer(name, options, *self._settings) as scorer:
            self._ids = {task: scorer.encode(text) for task, text in texts.items()}
            if short := [task for task, ids in self._ids.items() if len(ids) < 2]:
                raise UsageError(f"The text for {short[0]} is too short to score. Give more.")
            self._vocabulary = scorer.vocabulary
            require_disk(folder, 4 * scorer.vocabulary * sum(map(len, self._ids.values())))
            for task, ids in self._ids.items():
                before = scorer.stats().bytes_read
                self._file.writelines(row.tobytes() for row in scorer.log_probabilities(ids))
                self._bytes_read[task] = scorer.stats().bytes_read - before

    def compare(self, name: Name, options: Options) -> dict[str, dict[str, Any]]:
        self._file.seek(0)
        results = {}
        with Scorer(name, options, *self._settings) as scorer:
            for task, ids in self._ids.items():
                if scorer.encode(self._texts[task]) != ids or scorer.vocabulary != self._vocabulary:
                    raise UsageError(
                        "The two models' tokenizers differ, so they can't be compared."
                    )
                before = scorer.stats()
                with scorer.recording() as recorder:
                    pairs = zip(scorer.log_probabilities(ids), ids[1:])
                    rows = [self._row(ours, token) for ours, token in pairs]
                results[task] = _summary(np.array(rows, float))
                results[task]["expert_bytes_per_token"] = scorer.bytes_per_token(recorder)
                if self._decoding:
                    results[task] |= self._reads(task, before, scorer.stats(), len(rows))
        return results

    def _reads(self, task: str, before: Stats, after: Stats, tokens: int) -> dict[str, float]:
        choices = after.biased_choices - before.biased_choices
        return {
            "bytes_read_per_token": (after.bytes_read - before.bytes_read) / tokens,
            "reference_bytes_read_per_token": self._bytes_read[task] / tokens,
            "changed_fraction": (after.changed_choices - before.changed_choices) / max(1, choices),
        }

    def _row(self, ours: np.ndarray, token: int) -> tuple[float, float, float, bool]:
        theirs = np.frombuffer(self._file.read(4 * self._vocabulary), np.float32)
        possible = np.isfinite(theirs)
        divergence = np.exp(theirs[possible]) @ (theirs[possible] - ours[possible])
        return -ours[token], -theirs[token], divergence, ours.argmax() == theirs.argmax()


def _summary(rows: np.ndarray) -> dict[str, Any]:
    means = rows.mean(axis=0).tolist()
    blocks = np.array([b.mean(axis=0) for b in np.array_split(rows, max(1, len(rows) // BLOCK))])
    errors: list[Any] = [None] * 4
    if len(blocks) > 1:
        errors = (blocks.std(axis=0, ddof=1) / math.sqrt(len(blocks))).tolist()
    return {
        "tokens": len(rows),
        "perplexity": math.exp(means[0]),
        "reference_perplexity": math.exp(means[1]),
        "kl_divergence": means[2],
        "kl_standard_error": errors[2],
        "top1_agreement": means[3],
        "top1_standard_error": errors[3],
    }

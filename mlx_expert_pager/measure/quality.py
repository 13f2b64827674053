"""`mep eval`: how far one model's predictions are from another's. They run one after the other."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm, report
from shard_tools.files import cache_home, require_disk

from ..errors import UsageError
from ..runtime import kvcache, machine
from ..runtime.budget import Plan
from ..runtime.layer import WAVE
from ..runtime.loading import open_model, runtime_of
from ..runtime.options import Options
from ..runtime.planning import Candidate, Name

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
    model.set_dtype(mx.float32)
    # MLX's kernels also need a float32 copy of the experts that are being computed.
    copies = 0 if plan.kernels.fast else 4 * WAVE * max(layout.nbytes for layout in plan.layouts)
    return sum(array.nbytes for array in mlxlm.parameters(model).values()) - before + copies


class Scorer:
    def __init__(self, name: Name, options: Options, tokens: int, float32: bool):
        self._tokens = tokens
        # The same chunks for both models, or their rounding would differ.
        options = replace(
            options, context=tokens + 1, learn=False, prefill_chunk=CHUNK, lookahead="off"
        )
        candidate = Candidate(name, options)
        self._model = open_model(candidate)
        self.tokenizer, self._runtime = candidate.tokenizer, runtime_of(self._model)
        plan = self._runtime.plan
        self.vocabulary = plan.shape.vocabulary
        wide = widen(self._model, plan) + plan.kv(tokens) + 2 * plan.workspace if float32 else 0
        extra = plan.kv(tokens) + wide + 16 * CHUNK * self.vocabulary
        self._runtime.set_aside(extra)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text[: 32 * self._tokens])[: self._tokens + 1]

    def log_probabilities(self, ids: list[int]) -> Iterator[np.ndarray]:
        """For each token but the last, of the one that follows."""
        cache = kvcache.make(self._model)
        for start in range(0, len(ids) - 1, CHUNK):
            logits = self._model(mx.array([ids[:-1][start : start + CHUNK]]), cache=cache)[0]
            logits = logits.astype(mx.float32)
            yield from np.asarray(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
            report.progress("Scoring", min(start + CHUNK, len(ids) - 1), len(ids) - 1, "tokens")

    def bytes_per_token(self) -> float:
        """Of the experts that a token used, whether or not they were in their slots."""
        catalog, routing = self._runtime.plan.catalog, self._runtime.routing or []
        total = 0.0
        for layer, chosen in zip(catalog.layers, routing):
            sizes = np.array([layout.nbytes if layout else 0 for layout in layer.layouts])
            total += sizes[np.concatenate(chosen)].sum(axis=1).mean()
        return total

    def __enter__(self) -> "Scorer":
        self._runtime.record_routing()
        return self

    def __exit__(self, *error: object) -> None:
        self._runtime.close()
        del self._model
        machine.return_freed_memory()


class Reference:
    """A model's predictions, kept on disk while other models are scored against them."""

    def __init__(
        self, name: Name, options: Options, texts: dict[str, str], tokens: int, float32: bool
    ):
        self._settings = tokens, float32
        self._texts = texts
        cache_home().mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=cache_home())  # noqa: SIM115
        with Scorer(name, options, *self._settings) as scorer:
            self._ids = {task: scorer.encode(text) for task, text in texts.items()}
            if short := [task for task, ids in self._ids.items() if len(ids) < 2]:
                raise UsageError(f"The text for {short[0]} is too short to score. Give more.")
            self._vocabulary = scorer.vocabulary
            require_disk(cache_home(), 4 * scorer.vocabulary * sum(map(len, self._ids.values())))
            for ids in self._ids.values():
                self._file.writelines(row.tobytes() for row in scorer.log_probabilities(ids))

    def compare(self, name: Name, options: Options) -> dict[str, dict[str, Any]]:
        self._file.seek(0)
        results = {}
        with Scorer(name, options, *self._settings) as scorer:
            for task, ids in self._ids.items():
                if scorer.encode(self._texts[task]) != ids or scorer.vocabulary != self._vocabulary:
                    raise UsageError(
                        "The two models' tokenizers differ, so they can't be compared."
                    )
                rows = []
                for ours, token in zip(scorer.log_probabilities(ids), ids[1:]):
                    theirs = np.frombuffer(self._file.read(4 * self._vocabulary), np.float32)
                    possible = np.isfinite(theirs)
                    divergence = np.exp(theirs[possible]) @ (theirs[possible] - ours[possible])
                    rows.append(
                        (-ours[token], -theirs[token], divergence, ours.argmax() == theirs.argmax())
                    )
                results[task] = _summary(np.array(rows, float))
                results[task]["expert_bytes_per_token"] = scorer.bytes_per_token()
                scorer.__enter__()
        return results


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

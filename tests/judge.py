"""The second judge: transformers says what a checkpoint means. It needs torch's CPU build.

It runs in the Python that MEP_JUDGE_PYTHON names, or else in the one that scripts/judge_env made,
or else in this one.
"""

import atexit
import functools
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_expert_pager.measure.synthetic import write_tokenizer
from shard_tools import mlxlm

TOLERANCE = 0.002
VOCABULARY, PROMPT = 320, 40
TOKENS = np.random.default_rng(1).integers(0, 256, PROMPT + 4).tolist()


class Refused(Exception):
    """transformers can't build or run such a model."""


def python():
    if named := os.environ.get("MEP_JUDGE_PYTHON"):
        return named
    if (own := Path(sys.prefix, "judge", "bin", "python")).exists():
        return own
    if not any(importlib.metadata.distributions(name="torch")):
        pytest.skip("The judge needs torch. Run `scripts/env scripts/judge_env`.")
    return sys.executable


@functools.cache
def _worker():
    command = [python(), Path(__file__).with_name("judge_worker.py")]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def ask(job, **arguments):
    """Calls the function of that name in judge_worker.py."""
    worker = _worker()
    print(json.dumps({"job": job, **arguments}, default=str), file=worker.stdin, flush=True)
    answer = json.loads(worker.stdout.readline())
    if "error" in answer:
        raise Refused(answer["error"])
    return answer["result"]


def make(folder, family, changes=None, **how):
    """A tiny model as transformers saves it, with its logits for TOKENS beside it."""
    ask("make", folder=folder, family=family, tokens=TOKENS, changes=changes or {}, **how)
    write_tokenizer(folder, VOCABULARY)
    return folder


def edit(folder, **changes):
    """Of config.json, as by hand. `...` takes a key out."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(changes)
    for key in [key for key, value in changes.items() if value is ...]:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config))


def logits(model):
    """Of a prefill, and then of decode steps."""
    ids, cache = mx.array([TOKENS]), mlxlm.cache.make_prompt_cache(model)
    spans = [(0, PROMPT), *((i, i + 1) for i in range(PROMPT, len(TOKENS)))]
    parts = [model(ids[:, a:b], cache=cache).astype(mx.float32) for a, b in spans]
    return np.concatenate([np.array(part) for part in parts], axis=1)


def distance(got, wanted):
    """How far the worst token's logits are off, as a share of their norm."""
    return float((np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)).max())


def off(model, folder):
    return distance(logits(model), np.load(folder / "logits.npy"))

"""Whether long sampled chats repeat themselves more with --router-bias than without.

    python scripts/bias_repetition.py MODEL --resident 0.5

To be quick, the model is wholly in memory and writes all the chats in one batch. Each chat has
simulated slots of its own, which the learned score fills and the bias goes by.
"""

import argparse
from contextlib import nullcontext
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

import mlx_expert_pager as mep
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.paging import bias
from mlx_expert_pager.placement.classifier import examples
from mlx_expert_pager.placement.policy import LearnedPolicy

TASKS = ("creative", "knowledge", "code", "math")
FOLLOW_UP = "Go on, and add something new."


class Slots:
    """Each chat's layers are further layers of one policy."""

    def __init__(self, chats: int, layers: int, experts: int, top_k: int, resident: float):
        self._policy = LearnedPolicy(chats * layers, experts, top_k)
        self._count = int(resident * experts)
        self.held = np.zeros((layers, chats, experts), bool)

    def use(self, ids: np.ndarray) -> np.ndarray:
        """One step's choices, `[layers, chats, top_k]`. Returns each chat's misses."""
        for row, choices in enumerate(ids.reshape(-1, 1, ids.shape[-1])):
            self._policy.used(self._policy.keys(row, choices))
        self._policy.tick(1)
        misses = (~np.take_along_axis(self.held, ids, -1)).sum(axis=(0, 2))
        score = np.where(self.held, self._policy.score[:-1].reshape(self.held.shape), -np.inf)
        np.put_along_axis(score, ids, np.inf, -1)
        self.held = score > np.sort(score)[..., -self._count - 1, None]
        return misses


class ByRow:
    """In place of a layer's mask of resident experts, which all rows would share."""

    def __init__(self, masks: np.ndarray):
        self._masks = mx.array(masks[:, None])

    def __getitem__(self, order: mx.array) -> mx.array:
        return mx.take_along_axis(self._masks, order.reshape(self._masks.shape), -1)


def chats(model: Any, tokenizer: Any, args: argparse.Namespace, biased: bool) -> list[list[int]]:
    """Each chat's replies, joined."""

    def rendered(*texts: str) -> str:
        roles = ("user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    prompts = [examples(TASKS[n % len(TASKS)])[n // len(TASKS)] for n in range(args.chats)]
    unread = [tokenizer.encode(rendered(text), add_special_tokens=False) for text in prompts]
    turn = tokenizer.encode(rendered("?", "\0", FOLLOW_UP).split("\0")[1], add_special_tokens=False)
    runtime, cache = runtime_of(model), make_prompt_cache(model)
    slots = Slots(args.chats, *runtime.plan.catalog.shape, runtime.plan.shape.top_k, args.resident)
    replies: list[list[int]] = [[] for _ in prompts]
    replying, misses, decoded = np.zeros(args.chats, bool), 0, 0
    mx.random.seed(args.seed)
    while min(map(len, replies)) < args.tokens:
        # A row for which every expert is resident keeps the router's own choices.
        masks = slots.held | ~(replying & biased)[:, None]
        runtime._bias._step = step = bias.Choices(dict(enumerate(map(ByRow, masks))))
        logits = model(mx.array([[tokens.pop(0)] for tokens in unread]), cache=cache)[:, -1]
        sampled = mx.random.categorical(logits.astype(mx.float32) / args.temperature).tolist()
        ids = np.array(mx.stack(list(step.chosen.values()))).reshape(*masks.shape[:2], -1)
        misses, decoded = misses + slots.use(ids.astype(int)) @ replying, decoded + replying.sum()
        for chat, token in enumerate(sampled):
            replying[chat] = not unread[chat] and token not in tokenizer.eos_token_ids
            if replying[chat]:
                replies[chat].append(token)
            unread[chat] = unread[chat] or ([token] if replying[chat] else list(turn))
    print(f"bias {'on' if biased else 'off'}: {misses / decoded:.1f} misses a token", flush=True)
    return [reply[: args.tokens] for reply in replies]


def repeated(tokens: list[int], length: int) -> float:
    """The share of its runs of so many tokens that it has had before."""
    runs = [tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1)]
    return 1 - len(set(runs)) / len(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--resident", type=float, default=0.5)
    parser.add_argument("--router-bias", default="auto")
    parser.add_argument("--chats", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    options = {"router_bias": args.router_bias, "threads": args.threads, "learn": False}
    model, tokenizer = mep.load(args.model, resident=1.0, **options)
    vars(runtime_of(model)._bias)["applied"] = lambda *_: nullcontext()  # `chats` does it instead.
    for biased in (True, False):
        replies = chats(model, tokenizer, args, biased)
        for length in (4, 16):
            shares = np.array([repeated(reply, length) for reply in replies])
            error = shares.std(ddof=1) / np.sqrt(len(shares))
            print(f"  runs of {length} repeated: {shares.mean():.1%} ± {error:.1%}", end="; ")
            print(f"{shares.max():.0%} in the worst chat", flush=True)


if __name__ == "__main__":
    main()

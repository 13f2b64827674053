"""The log probabilities of tokens, and of the likeliest alternatives to each."""

from collections.abc import Callable

import mlx.core as mx

from ..chat.replies import TokenLogprob

Measured = tuple[mx.array, mx.array]  # Ids and values, `[tokens, 1 + alternatives]`.
BytesOf = Callable[[int], bytes]


def measure(logits: mx.array, tokens: mx.array, alternatives: int) -> Measured:
    """Lazily. `logits` is `[tokens, vocabulary]`. Each row of the result starts with its token."""
    logits, ids = logits.astype(mx.float32), tokens[:, None].astype(mx.uint32)
    if alternatives == 1:
        ids = mx.concatenate([ids, mx.argmax(logits, -1, keepdims=True)], -1)
    elif alternatives:
        best = mx.argpartition(logits, -alternatives, -1)[:, -alternatives:]
        ids = mx.concatenate([ids, best], -1)
    return ids, mx.take_along_axis(logits, ids, -1) - mx.logsumexp(logits, -1, keepdims=True)


def listed(measured: Measured, bytes_of: BytesOf) -> list[TokenLogprob]:
    mx.eval(measured)
    entries = []
    for ids, values in zip(*(array.tolist() for array in measured)):
        ranked = sorted(zip(ids[1:], values[1:]), key=lambda pair: (-pair[1], pair[0]))
        top = tuple(TokenLogprob(token, bytes_of(token), value) for token, value in ranked)
        entries.append(TokenLogprob(ids[0], bytes_of(ids[0]), values[0], top))
    return entries


def of_text(
    logits: mx.array, tokens: list[int], alternatives: int, bytes_of: BytesOf
) -> list[TokenLogprob]:
    """Each row of `logits` predicts its token. A picture's tokens, which lie outside the
    vocabulary, get no value."""
    size = logits.shape[-1]
    ids = mx.array([token if token < size else 0 for token in tokens])
    entries = listed(measure(logits, ids, alternatives), bytes_of)
    return [e if token < size else TokenLogprob(token, b"") for e, token in zip(entries, tokens)]

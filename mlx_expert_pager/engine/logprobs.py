"""The log probabilities of a sequence's tokens, and of the likeliest alternatives."""

from collections.abc import Callable

import mlx.core as mx

from ..chat.prompt import Prompt
from ..chat.replies import TokenLogprob

Measured = tuple[mx.array, mx.array]  # Ids and values, `[tokens, 1 + alternatives]`.


def measure(logits: mx.array, tokens: mx.array, alternatives: int) -> Measured:
    """Lazily. `logits` is `[tokens, vocabulary]`, and each row starts with its token."""
    logits, ids = logits.astype(mx.float32), tokens[:, None].astype(mx.uint32)
    if alternatives == 1:
        ids = mx.concatenate([ids, mx.argmax(logits, -1, keepdims=True)], -1)
    elif alternatives:
        best = mx.argpartition(logits, -alternatives, -1)[:, -alternatives:]
        ids = mx.concatenate([ids, best], -1)
    return ids, mx.take_along_axis(logits, ids, -1) - mx.logsumexp(logits, -1, keepdims=True)


class Logprobs:
    """Owns those of one prompt and its reply. Only the engine's thread uses it."""

    def __init__(self, prompt: Prompt, alternatives: int, bytes_of: Callable[[int], bytes]):
        self.of_prompt: list[TokenLogprob] = []  # Once `end_prompt` has been called.
        self.of_reply: list[TokenLogprob] = []
        self._prompt, self._alternatives, self._bytes_of = prompt, alternatives, bytes_of
        self._scored: dict[int, TokenLogprob] = {}  # By position.
        self._taken = 0

    def score_prompt(self, position: int, logits: mx.array) -> None:
        """`logits` are those after the prompt's tokens from `position` on."""
        tokens, first = self._prompt.tokens, self._prompt.scored_from or 0
        wanted = range(max(position + 1, first), min(position + 1 + len(logits), len(tokens)))
        pictured = {place for place in wanted if tokens[place] >= logits.shape[-1]}
        self._scored |= {place: self._entry(tokens[place], None) for place in pictured}
        if places := [place for place in wanted if place not in pictured]:
            rows = logits[mx.array(places) - position - 1]
            ids = mx.array([tokens[place] for place in places])
            self._scored |= zip(places, self._listed(measure(rows, ids, self._alternatives)))

    def end_prompt(self) -> tuple[TokenLogprob, ...]:
        """Nothing predicts the first token, nor those of a picture."""
        if (first := self._prompt.scored_from) is not None:
            self.of_prompt = [
                self._scored[place] if place else self._entry(token, None)
                for place, token in enumerate(self._prompt.tokens[first:], first)
            ]
        return tuple(self.of_prompt)

    def add(self, measured: Measured) -> None:
        self.of_reply += self._listed(measured)

    def take_new(self) -> tuple[TokenLogprob, ...]:
        new, self._taken = self.of_reply[self._taken :], len(self.of_reply)
        return tuple(new)

    def _listed(self, measured: Measured) -> list[TokenLogprob]:
        entries = []
        for ids, values in zip(*(array.tolist() for array in measured)):
            ranked = sorted(zip(ids[1:], values[1:]), key=lambda pair: (-pair[1], pair[0]))
            entries.append(self._entry(ids[0], values[0], *(self._entry(*pair) for pair in ranked)))
        return entries

    def _entry(self, token: int, logprob: float | None, *top: TokenLogprob) -> TokenLogprob:
        data = self._bytes_of(token)
        return TokenLogprob(token, data.decode(errors="replace"), data, logprob, top)

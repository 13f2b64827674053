"""Putting words in a model's mouth. Only the choice of each token is replaced: the passes, the
caches, the parser and the grammar are the real ones, and a token that the grammar bars is an error.
"""

from dataclasses import dataclass

import mlx.core as mx

from mlx_expert_pager.engine.sampler import Sampler
from mlx_expert_pager.engine.sequence import Sequence


@dataclass
class Turn:
    prompt: str
    sequence: Sequence


class Script:
    """Each of `replies` is a text, or a function from the prompt to one. With none left, the model
    writes what its random weights say."""

    def __init__(self, monkeypatch):
        self.replies, self.turns = [], []
        start, sample = Sequence.start, Sampler._choose

        def scripted_start(sequence, cache, sampler, template, *more):
            tokenizer = template.tokenizer
            self.turns.append(Turn(prompt := tokenizer.decode(sequence.prompt.tokens), sequence))
            if (reply := self.next_reply(prompt)) is not None:
                sampler.script = [*template.encode(reply), tokenizer.eos_token_id]
            start(sequence, cache, sampler, template, *more)

        def scripted_sample(sampler, logits, history):
            if not getattr(sampler, "script", None) or sampler.forcing:
                return sample(sampler, logits, history)
            return mx.depends(mx.array([sampler.script.pop(0)], mx.uint32), logits)

        monkeypatch.setattr(Sequence, "start", scripted_start)
        monkeypatch.setattr(Sampler, "_choose", scripted_sample)

    def next_reply(self, prompt):
        reply = self.replies.pop(0) if self.replies else None
        return reply(prompt) if callable(reply) else reply

    @property
    def prompt(self):
        """The latest."""
        return self.turns[-1].prompt

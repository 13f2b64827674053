"""OpenAI's completions: text with no chat template, as evaluation harnesses send it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from ...api.session import Session
from ...api.stream import Stream
from ...chat.replies import Chunk, Reply, TokenLogprob
from ...chat.schemas import Json
from ...errors import UsageError
from .bodies import CompletionBody
from .handler import MAX_REPLIES, Caller, finite
from .openai import Choices, format_options


class Completion(Choices):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    body_class = CompletionBody
    body: CompletionBody

    def __init__(self, body: Json, caller: Caller):
        super().__init__(body, caller)
        self._prompts = _prompts(self.body.prompt)
        if len(self._prompts) * self.n > MAX_REPLIES:
            raise UsageError(f"At most {MAX_REPLIES} choices fit in a request. Send fewer prompts.")
        self._echoes: list[str] = []  # What each choice starts with.
        self._offset = 0  # In the text of the choice that is being streamed.

    def open(self, session: Session) -> Iterator[Stream]:
        body = self.body
        options = self.limits() | format_options(
            body.response_format, "response_format.json_schema"
        )
        options |= {"logprobs": body.logprobs}
        options |= {"prompt_logprobs": bool(body.echo) and body.logprobs is not None}
        options = {"max_tokens": 16} | self.with_defaults(session, options)
        for prompt in self._prompts:
            for variant in self.variants(options):
                yield session.complete(prompt, **variant)  # It checks the ids before decoding.
                if not body.echo or isinstance(prompt, str):
                    self._echoes.append(prompt if body.echo else "")
                else:
                    self._echoes.append(session.engine.tokenizer.decode(prompt))

    def scored(self, chunk: Chunk) -> tuple[TokenLogprob, ...]:
        """It includes the end token, since harnesses expect a score after the prompt's."""
        return (*chunk.prompt_logprobs, *chunk.logprobs)

    def whole(self, index: int, reply: Reply) -> Json:
        self._offset = 0
        return self._fields(self._echoes[index] + reply.text, self.scores[index])

    def parts(self, index: int, chunk: Chunk) -> Iterator[tuple[Json, Reply | None]]:
        text, self._echoes[index] = self._echoes[index] + chunk.text, ""
        yield self._fields(text, self.new_scores), chunk.reply
        if chunk.reply:
            self._offset = 0

    def _fields(self, text: str, scores: Sequence[TokenLogprob]) -> Json:
        if self.body.logprobs is None:
            return {"text": text}
        # A character that is split over tokens counts at its first byte.
        lengths = (sum(byte & 0xC0 != 0x80 for byte in score.bytes) for score in scores)
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        logprobs = {
            "tokens": list(map(_spelling, scores)),
            "token_logprobs": list(map(finite, scores)),
            "top_logprobs": list(map(_alternatives, scores)),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}


def _prompts(given: Any) -> list[Any]:
    """Each is a string or a list of token ids."""
    is_list = isinstance(given, list) and given and not isinstance(given[0], int)
    prompts = given if is_list else [given]
    for prompt in prompts:
        ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (ids or isinstance(prompt, str)):
            raise UsageError("`prompt` must be a string, a list of token ids, or a list of those.")
    return prompts


def _spelling(score: TokenLogprob) -> str:
    """A token that is only part of a character is written as its bytes, as OpenAI does."""
    try:
        return score.bytes.decode() or score.text
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in score.bytes)


def _alternatives(score: TokenLogprob) -> Json | None:
    """If two tokens have the same spelling, the likelier one is kept."""
    if score.logprob is None:
        return None
    found: Json = {}
    for each in (*score.top, score):
        found.setdefault(_spelling(each), finite(each))
    return found

"""What each API provides, and what they all share."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from shard_tools import report

from ...api.session import Session
from ...api.stream import Stream
from ...chat.messages import Message
from ...chat.replies import Chunk, Reply, TokenLogprob
from ...chat.schemas import Json
from ...errors import UsageError
from ...local_models import LocalModel
from ...settings import layered
from ..refusals import Refusal
from .bodies import Body
from .store import ResponseStore

MAX_REPLIES = 128  # To one request.
# How the types of OpenAI's and Anthropic's hosted tools begin. Codex runs `tool_search` itself, but
# needs none where no tool is deferred.
_HOSTED = (
    *("web_search", "web_fetch", "file_search", "tool_search", "mcp", "advisor"),
    *("code_interpreter", "code_execution", "programmatic_tool_calling", "image_generation"),
)
_SEAL = "mep1:"


@dataclass(frozen=True)
class Caller:
    """Who sent a request."""

    key: str | None
    is_mep: bool  # This user's `mep chat` or `mep run`, which applies the settings by itself.
    always_caches: bool  # Their prompts go to disk even if they say `store: false`.
    store: ResponseStore


class ApiHandler:
    """One request. It turns the body into Streams, and those into the API's shapes.

    `start` and `finish` run on a worker thread, and the rest on the event loop.
    """

    stream_type = "text/event-stream"
    body_class: type[Body]
    sampling: ClassVar[Json] = {"temperature": 1.0}  # The API's default, for a model that has none.
    keep: float | None = None  # Seconds for which the model should stay loaded afterwards.
    unloads = False  # It asks only for the model to be unloaded.

    def __init__(self, body: Json, caller: Caller):
        self.body, self.caller = self.body_class.of_request(body), caller
        self.streamed = bool(self.body.stream)
        self.streams: list[Stream] = []
        self.replies: list[Reply] = []
        self.scores: list[list[TokenLogprob]] = [[]]  # For each reply, as far as it has come.
        self.new_scores: tuple[TokenLogprob, ...] = ()  # Those of the latest chunk.
        self._cancelled = False

    def choose(self, model: LocalModel, adapter: str | None) -> None:
        """Takes the model and the adapter that the request's `model` names."""
        self.settings, self.adapter = model.settings, self.body.adapter or adapter
        self.model = self.adapter or model.name
        if self.caller.is_mep:
            self.settings = replace(self.settings, reply={}, system=None)

    def start(self, session: Session) -> None:
        try:
            for stream in self.open(session):
                self.streams.append(stream)
        finally:
            if self._cancelled:
                self.cancel()

    def cancel(self) -> None:
        self._cancelled = True
        for stream in self.streams:
            stream.cancel()

    def open(self, session: Session) -> Iterator[Stream]:
        messages, options = self.prompt(session)
        for variant in self.variants(options):
            yield session.stream(messages, **variant)

    def conversation(self) -> tuple[list[Message], Json]:
        """The messages, and the options of a Session's request."""
        raise NotImplementedError

    def prompt(self, session: Session) -> tuple[list[Message], Json]:
        """The conversation, with the server's defaults."""
        messages, options = self.conversation()
        roles = [message.get("role") for message in messages[:1] if isinstance(message, dict)]
        if self.settings.system and roles and roles[0] not in ("system", "developer"):
            messages = [{"role": "system", "content": self.settings.system}, *messages]
        return messages, self.with_defaults(session, options)

    def with_defaults(self, session: Session, options: Json) -> Json:
        """The request's options, over the server's settings, over the API's own sampling."""
        body, key = self.body, self.caller.key
        given = layered(body.options()) | layered(options, {"adapter": self.adapter})
        if type(given.get("max_tokens")) is int and given["max_tokens"] == 0:
            given |= {"max_tokens": None, "prefill_only": True}
        # If the request sets one of these two, the server's default for the other must not apply.
        if "reasoning_effort" in given:
            given.setdefault("thinking", None)
        elif given.get("thinking") is False:
            given["reasoning_effort"] = None
        of_model = session.prompts.model_sampling  # The Session applies these.
        is_settled = self.caller.is_mep or session.sampling == "greedy" or "temperature" in of_model
        privacy = {
            "store": body.may_be_stored or self.caller.always_caches,
            "cache_salt": json.dumps([key, body.cache_salt]) if key or body.cache_salt else None,
            # Otherwise `cached_tokens` would tell how much of a guess at another prompt was right.
            "coarse_reuse": not self.caller.is_mep,
        }
        return ({} if is_settled else self.sampling) | self.settings.reply | given | privacy

    def variants(self, options: Json) -> Iterator[Json]:
        """The options of each reply that is wanted to one prompt."""
        yield options

    def take(self, chunk: Chunk) -> None:
        """Each chunk comes here first, whether it is streamed or not."""
        self.new_scores = self.scored(chunk)
        self.scores[-1] += self.new_scores
        if chunk.reply:
            self.replies.append(chunk.reply)
            self.scores.append([])

    def scored(self, chunk: Chunk) -> tuple[TokenLogprob, ...]:
        """The chunk's tokens that are part of the answer's text."""
        scores, ends = chunk.logprobs, chunk.reply and chunk.reply.finish_reason != "length"
        if chunk.reasoning or chunk.call or ends:
            return ()
        if chunk.text and not self.scores[-1]:  # Markers such as </think> come with the first text.
            text = chunk.text.encode(errors="replace")
            while text in b"".join(score.bytes for score in scores[1:]):
                scores = scores[1:]
        return scores

    def finish(self, reply: Reply) -> None:
        """Called before the reply's last chunk is sent."""

    def response(self) -> Json:
        """For a request that is not streamed."""
        raise NotImplementedError

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield from ()

    def events(self, chunk: Chunk) -> Iterator[str]:
        raise NotImplementedError

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def streams_refusal(self, refusal: Refusal) -> bool:
        """Whether the API sends this refusal as an event, even before the reply has begun."""
        return False

    @staticmethod
    def error(refusal: Refusal) -> Json:
        raise NotImplementedError

    def error_event(self, refusal: Refusal) -> str:
        return event(self.error(refusal))


class TokenCount(ApiHandler):
    """A mixin that makes a handler count the prompt's tokens, and start no reply."""

    def open(self, session: Session) -> Iterator[Stream]:
        messages, options = self.prompt(session)
        self._count, self.streamed = session.count_tokens(messages, **options), False
        yield from ()

    def response(self) -> Json:
        return {"input_tokens": self._count}


def event(data: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def score_entry(score: TokenLogprob, top: bool = True) -> Json:
    """As chat completions, the Responses API and Ollama all write it."""
    entry: Json = {"token": score.text, "logprob": finite(score), "bytes": list(score.bytes)}
    return entry | ({"top_logprobs": [score_entry(t, False) for t in score.top]} if top else {})


def finite(score: TokenLogprob) -> float | None:
    """JSON has no infinity."""
    return score.logprob and max(score.logprob, -9999.0)


def without_hosted(tools: list[Any], ours: tuple[str, ...]) -> list[Any]:
    """Those of the types in `ours`. Clients add hosted tools unasked, and work without them. Any
    other type is the client's to run, with parameters that only its maker's models know."""
    kept = []
    for tool in tools:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind is None or kind in ours:
            kept.append(tool)
        elif str(kind).startswith(_HOSTED):
            report.warn("Tools that their maker's servers run, such as web search, are left out.")
        else:
            raise UsageError(
                f"A tool of type {kind!r:.60} is not supported. Describe it as a function, with a "
                "JSON schema of its arguments."
            )
    return kept


def sealed(reasoning: str) -> str:
    """For the opaque fields in which clients carry reasoning back. It is encoded, and no secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(token: str | None) -> str:
    """Empty if another server made the token."""
    if not token or not token.startswith(_SEAL):
        return ""
    try:
        return base64.b64decode(token.removeprefix(_SEAL)).decode()
    except ValueError:
        raise UsageError("A piece of reasoning came back damaged. Leave it out.") from None

"""A client of the mep server that runs on this machine. It imports no MLX."""

import http.client
import json
import select
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from shard_tools import report

from ..chat.messages import (
    Message,
    assistant_message,
    check_messages,
    first_turn,
    given_messages,
    storable,
)
from ..chat.replies import Chunk, Reply, ReplyStats
from ..errors import ContextError, PagerError, TowerNotHere, UsageError, translated
from ..pictures import Picture, without_marks
from ..server.discovery import Running, find_running

Json = dict[str, Any]
PATIENCE = 2.0  # Seconds before it says what it is waiting for.
_GONE = (OSError, http.client.HTTPException)


class WrongKey(UsageError):
    """The server needs an API key, and was not sent it."""


_ERRORS = {
    "context_length_exceeded": ContextError,
    "tower_not_here": TowerNotHere,
    "invalid_api_key": WrongKey,
}


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str
    timeout: float | None = None  # None, since it may be loading a model or reading a long prompt.

    @classmethod
    def find(cls) -> "Server | None":
        return cls.of(running) if (running := find_running()) else None

    @classmethod
    def of(cls, running: Running) -> "Server":
        with suppress(psutil.Error):
            if psutil.Process(running.pid).status() == psutil.STATUS_STOPPED:
                raise PagerError(
                    f"The server at {running.url} is suspended. Type `fg` in its terminal."
                )
        return cls(running.url, running.api_key)

    def models(self) -> list[Json]:
        return self._ask("/v1/models")["data"]

    def loaded(self) -> list[Json]:
        return self._ask("/api/ps")["models"]

    def load(self, name: str) -> None:
        self._ask("/api/generate", {"model": name, "stream": False})

    def sees(self, name: str) -> bool:
        return "vision" in self._ask("/api/show", {"model": name})["capabilities"]

    def unload(self, name: str) -> None:
        self._ask("/api/generate", {"model": name, "keep_alive": 0, "stream": False})

    def send(self, path: str, body: Json | None) -> http.client.HTTPConnection:
        link = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=self.timeout)
        headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        try:
            link.request(method, path, text, headers)
        except _GONE as error:
            raise self.gone() from error
        return link

    def gone(self) -> PagerError:
        return PagerError(
            f"The server at {self.url} stopped answering. Start it again, or run this command "
            "again to do without it."
        )

    def _ask(self, path: str, body: Json | None = None) -> Json:
        with closing(self.send(path, body)) as link:
            if not select.select([link.sock], [], [], PATIENCE)[0]:
                report.inform(f"Waiting for the server at {self.url}, which is loading or busy.")
            try:
                answer = json.load(link.getresponse())
            except (*_GONE, ValueError) as error:
                raise self.gone() from error
        return _checked(answer)


class ServedConversation:
    """What the terminal needs of a Conversation, with the server's model behind it."""

    def __init__(self, server: Server, model: Json, defaults: Json, system: str | None):
        """`model` is its entry in the server's list, and `defaults` go into every request."""
        self.server, self.name, self.context = server, model["id"], model["context_length"]
        self.adapters = list(model["mep"]["options"].get("adapters") or ())
        self._ours = model["mep"]
        self.task, self._defaults = defaults.get("task"), defaults
        self.messages = check_messages([{"role": "system", "content": system}]) if system else []

    def stream(
        self, prompt: str | list[Message], images: Any = (), **options: Any
    ) -> "ServedStream":
        earlier = self.messages if isinstance(prompt, str) else []
        return ServedStream(self, [*earlier, *given_messages(prompt, images)], options)

    def set_task(self, task: str | None) -> None:
        self.task = task

    def save(self, path: Path) -> None:
        """Its messages only, since its KV cache is the server's."""
        from ..engine.prefixes import saved

        saved.save(path, storable(self.messages), None, None)

    def resume(self, path: Path) -> "ServedConversation":
        from ..engine.prefixes.saved import Saved

        self.messages = Saved.open(path).messages
        return self

    def reset(self) -> None:
        self.messages = self.messages[: first_turn(self.messages)]

    def fetch_tower(self) -> int:
        """For the server, where a request never starts a download. Returns the bytes fetched."""
        from ..model.spec import ModelSpec
        from ..model.vision.tower import Tower
        from ..options import Options

        theirs = self._ours["options"]
        options = Options.of(**{key: theirs.get(key) for key in ("revision", "disk_budget")})
        with translated():
            return Tower(ModelSpec(self._ours["source"], options)).fetch()

    def send(self, messages: list[Message], options: Json) -> http.client.HTTPConnection:
        given = {key: value for key, value in options.items() if value is not None}
        body = {"model": self.name, "messages": [*map(_for_the_api, messages)], "stream": True}
        body |= {"stream_options": {"include_usage": True}, "task": self.task}
        return self.server.send("/v1/chat/completions", self._defaults | given | body)


class ServedStream:
    """One reply. When it ends, with anything said, its turn joins the conversation."""

    def __init__(self, conversation: ServedConversation, messages: list[Message], options: Json):
        self._conversation, self._messages, self._options = conversation, messages, options
        self._link = conversation.send(messages, options)
        self._socket = self._link.sock  # The link lets go of it if the server means to hang up.
        self._text = self._reasoning = self._reason = ""
        self._figures: Json = {}
        self._dropped, self._cancelled = 0, False
        self._reply: Reply | None = None

    def __iter__(self) -> Iterator[Chunk]:
        try:
            for event in self._events():
                self._figures = event.get("mep") or self._figures
                for choice in event.get("choices", ()):
                    text = choice["delta"].get("content") or ""
                    reasoning = choice["delta"].get("reasoning_content") or ""
                    self._text, self._reasoning = self._text + text, self._reasoning + reasoning
                    self._reason = choice.get("finish_reason") or self._reason
                    yield Chunk(text, reasoning)
        except _GONE:
            pass
        finally:
            self._link.close()
        if not (self._reason or self._cancelled):
            raise self._conversation.server.gone()
        self._finish()

    def result(self) -> Reply:
        for _ in () if self._reply else self:
            pass
        assert self._reply
        return self._reply

    def cancel(self) -> None:
        """From any thread."""
        self._cancelled = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cancel()
        self._link.close()
        self._finish()

    def _events(self) -> Iterator[Json]:
        while (response := self._link.getresponse()).status != 200:
            try:
                _checked(json.load(response))
            except ContextError:
                if self._options.get("prefill_only") or not self._drop_old_turns():
                    raise
            except TowerNotHere:
                if self._options.get("prefill_only") or not self._conversation.fetch_tower():
                    raise
            self._link.close()
            self._link = self._conversation.send(self._messages, self._options)
            self._socket = self._link.sock
        with response:
            yield from (_checked(json.loads(x[6:])) for x in response if x.startswith(b"data: {"))

    def _drop_old_turns(self) -> bool:
        """The older half. False if only the last question is left."""
        starts = [i for i, message in enumerate(self._messages) if message["role"] == "user"]
        if len(starts) < 2:
            return False
        first, kept = starts[0], starts[len(starts) // 2]
        del self._messages[first:kept]
        self._dropped += kept - first
        return True

    def _finish(self) -> None:
        if self._reply:
            return
        figures = {field.name: self._figures.get(field.name, 0) for field in fields(ReplyStats)}
        self._reply = Reply(
            text=self._text,
            reasoning=self._reasoning,
            tool_calls=[],
            tokens=self._figures.get("tokens", []),
            finish_reason=self._reason or "cancelled",
            stop_sequence=None,
            stats=ReplyStats(**figures),
            dropped_messages=self._dropped,
        )
        if self._text or self._reasoning or self._reply.tokens:
            said = assistant_message(self._text, self._reasoning, [])
            self._conversation.messages = [*self._messages, said]
            if self._dropped:
                report.warn(
                    f"The context is full, so the oldest {self._dropped} messages are dropped."
                )


def _checked(answer: Json) -> Json:
    if not (error := answer.get("error")):
        return answer
    error = error if isinstance(error, dict) else {"message": error}  # The latter is Ollama's form.
    raise _ERRORS.get(error.get("code", ""), PagerError)(error["message"])


def _for_the_api(message: Message) -> Json:
    def part(picture: Picture) -> Json:
        url = f"data:application/octet-stream;base64,{picture.to_base64()}"
        return {"type": "image_url", "image_url": {"url": url}}

    rest = {key: value for key, value in message.items() if key != "images"}
    if not (pictures := message.get("images")):
        return rest
    text = {"type": "text", "text": without_marks(message["content"], "")}
    return rest | {"content": [*map(part, pictures), text]}

"""Ollama's chat and generate."""

import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar

from ...api.session import Session
from ...api.stream import Stream
from ...chat.messages import Message
from ...chat.replies import Chunk, Reply, TokenLogprob
from ...chat.schemas import Json
from ...errors import UsageError
from ...settings import layered
from ..refusals import Refusal
from .bodies import OllamaBody, OllamaChatBody, OllamaGenerateBody
from .fields import refuse_unhonoured
from .handler import ApiHandler, Caller, score_entry

# Its `options`, by their names in a Session's request.
_OPTIONS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
}
# Ollama takes 40.0 for 40. Each has its least value, and what a lower one means in a Session.
_COUNTS = {"max_tokens": (1, None), "seed": (0, None), "top_k": (1, 0)}
# These say how Ollama loads a model, which the budget decides here. mep never cuts a prompt to fit
# `num_ctx`: one that is too long for the server's context is refused.
_LOADING = (
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram"),
    *("use_mmap", "use_mlock", "f16_kv", "mirostat_tau", "mirostat_eta", "penalize_newline"),
)
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = rf"(\d+\.?\d*|\.\d+)({'|'.join(_UNITS)})"


class Ollama(ApiHandler):
    """A request with nothing to answer loads the model, or with a `keep_alive` of 0 unloads it."""

    stream_type = "application/x-ndjson"
    sampling: ClassVar[Json] = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
    body: OllamaBody

    def __init__(self, body: Json, caller: Caller):
        super().__init__(body, caller)
        self.keep = _seconds(self.body.keep_alive)
        self.unloads = self.body.is_empty and self.keep == 0
        self.streamed = self.body.stream is not False and not self.body.is_empty
        self._began = self._loaded = time.monotonic()

    def content(self, text: str, reasoning: str = "", calls: Sequence[Json] = ()) -> Json:
        raise NotImplementedError

    def open(self, session: Session) -> Iterator[Stream]:
        self._loaded = time.monotonic()
        if not self.body.is_empty:
            yield from self.open_reply(session)

    def open_reply(self, session: Session) -> Iterator[Stream]:
        return super().open(session)

    def options(self) -> Json:
        body, given = self.body, layered(self.body.settings or {})
        if (window := given.pop("repeat_last_n", 64)) == 0:
            given["repeat_penalty"] = 1
        elif window != 64 and given.get("repeat_penalty", 1) != 1:
            raise UsageError("`repeat_last_n` must be 64, which is how far back penalties look.")
        refuse_unhonoured(given, [*_OPTIONS, *_LOADING], ["max_tokens", "repetition_penalty"])
        options: Json = {ours: given.get(theirs) for theirs, ours in _OPTIONS.items()}
        for name, (least, unlimited) in _COUNTS.items():
            if isinstance(value := options[name], int | float) and value % 1 == 0:
                options[name] = int(value) if value >= least else unlimited
        if isinstance(body.format, str) and body.format not in ("", "json"):
            raise UsageError('`format` must be "json" or a JSON schema.')
        return options | {
            "schema": {"type": "object"} if body.format == "json" else body.format or None,
            "reasoning_effort" if isinstance(body.think, str) else "thinking": body.think,
            "logprobs": (body.top_logprobs or 0) if body.logprobs or body.top_logprobs else None,
        }

    def response(self) -> Json:
        if not self.replies:
            reason = "unload" if self.unloads else "load"
            return self._line(self.content(""), done=True, done_reason=reason)
        (reply,) = self.replies
        content = self.content(reply.text, reply.reasoning, _calls(reply))
        return self._line(content, self.scores[0], **self._ending(reply))

    def events(self, chunk: Chunk) -> Iterator[str]:
        """A call is sent whole, once the reply has ended."""
        lines = []
        if chunk.text or chunk.reasoning or self.new_scores:
            lines.append(self._line(self.content(chunk.text, chunk.reasoning), self.new_scores))
        if reply := chunk.reply:
            if reply.tool_calls:
                lines.append(self._line(self.content("", calls=_calls(reply))))
            lines.append(self._line(self.content(""), **self._ending(reply)))
        return (json.dumps(line) + "\n" for line in lines)

    def keep_alive(self) -> str:
        return json.dumps(self._line(self.content(""))) + "\n"

    @staticmethod
    def error(refusal: Refusal) -> Json:
        return {"error": str(refusal)}

    def error_event(self, refusal: Refusal) -> str:
        return json.dumps(self.error(refusal)) + "\n"

    def _line(self, content: Json, scores: Sequence[TokenLogprob] = (), **more: Any) -> Json:
        line = {"model": self.model, "created_at": timestamp(time.time()), **content, "done": False}
        return line | ({"logprobs": list(map(score_entry, scores))} if scores else {}) | more

    def _ending(self, reply: Reply) -> Json:
        stats = reply.stats
        seconds = {
            "total": time.monotonic() - self._began,
            "load": self._loaded - self._began,
            "prompt_eval": (stats.prompt_tokens - stats.cached_tokens) / (stats.prefill_tps or 1e9),
            "eval": stats.generated_tokens / (stats.decode_tps or 1e9),
        }
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "prompt_eval_count": stats.prompt_tokens,
            "eval_count": stats.generated_tokens,
            **{f"{name}_duration": round(value * 1e9) for name, value in seconds.items()},
        }


class OllamaChat(Ollama):
    body_class = OllamaChatBody
    body: OllamaChatBody

    def conversation(self) -> tuple[list[Message], Json]:
        messages = [
            m | {"name": m.get("tool_name") or m.get("name")} if isinstance(m, dict) else m
            for m in self.body.messages or ()
        ]
        return messages, self.options() | {"tools": self.body.tools, "continue_last": True}

    def content(self, text: str, reasoning: str = "", calls: Sequence[Json] = ()) -> Json:
        extras = {"thinking": reasoning, "tool_calls": calls}
        message = {"role": "assistant", "content": text}
        return {"message": message | {name: value for name, value in extras.items() if value}}


class OllamaGenerate(Ollama):
    body_class = OllamaGenerateBody
    body: OllamaGenerateBody

    def open_reply(self, session: Session) -> Iterator[Stream]:
        if not (body := self.body).raw:
            return super().open_reply(session)
        if body.system or body.images:
            raise UsageError("`raw` takes no `system` and no `images`. Leave one of them out.")
        options = self.with_defaults(session, self.options())
        return iter([session.complete(body.prompt or "", **options)])

    def conversation(self) -> tuple[list[Message], Json]:
        body = self.body
        system: list[Message] = [{"role": "system", "content": body.system}] if body.system else []
        question = {"role": "user", "content": body.prompt, "images": body.images}
        return [*system, question], self.options()

    def content(self, text: str, reasoning: str = "", calls: Sequence[Json] = ()) -> Json:
        return {"response": text} | ({"thinking": reasoning} if reasoning else {})


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _calls(reply: Reply) -> list[Json]:
    return [
        {"id": call.id, "function": {"index": i, "name": call.name, "arguments": call.arguments}}
        for i, call in enumerate(reply.tool_calls)
    ]


def _seconds(given: float | str | None) -> float | None:
    """A number, or a duration such as "1h30m". A negative one is for ever."""
    if isinstance(given, str):
        text = given.removeprefix("-")
        if re.fullmatch(r"\d{1,15}", text):
            seconds = float(text)
        elif len(text) < 40 and re.fullmatch(f"(?:{_SPAN})+", text):
            seconds = sum(float(n) * _UNITS[unit] for n, unit in re.findall(_SPAN, text))
        else:
            raise UsageError('`keep_alive` must be a number of seconds, or a duration like "10m".')
        given = seconds if text == given else -seconds
    return given if given is None or 0 <= given < 10**9 else math.inf

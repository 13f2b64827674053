"""OpenAI's Responses API."""

import json
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from typing import Any

from ...api.session import Session
from ...chat.messages import Message
from ...chat.replies import CallDelta, Chunk, Reply
from ...chat.schemas import Json
from ...errors import UsageError
from ..refusals import Refusal
from .bodies import ResponsesBody
from .handler import ApiHandler, Caller, TokenCount, event, score_entry, sealed
from .items import CUSTOM_INPUT, messages_of, offered
from .openai import Choices, choice_options, format_options
from .store import MAX_BYTES, MAX_RESPONSES

_ECHOED = "instructions max_output_tokens previous_response_id reasoning temperature top_p"
_CUSTOM_START = f'{{"{CUSTOM_INPUT}": "'
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


def not_kept(id: str, status: int, code: str | None = None) -> Refusal:
    return Refusal(
        status,
        f"Response {id!r:.80} was not found. This server keeps the last {MAX_RESPONSES} responses, "
        f"up to {MAX_BYTES // 10**6} MB, until it stops. Send the whole conversation as input.",
        code,
        for_log="A response was not found.",
    )


class Responses(ApiHandler):
    body_class = ResponsesBody
    body: ResponsesBody

    def __init__(self, body: Json, caller: Caller):
        super().__init__(body, caller)
        self._tools = {tool.function["name"]: tool for tool in offered(self.body.tools or [])}
        self._key, self._numbers = uuid.uuid4().hex, count()
        self._head = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            **{name: body.get(name) for name in _ECHOED.split()},
            "metadata": body.get("metadata") or {},
            "parallel_tool_calls": self.body.parallel_tool_calls is not False,
            "store": self.body.store is not False,
            "text": body.get("text") or {"format": {"type": "text"}},
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": body.get("tools") or [],
            "truncation": "disabled",
        }
        self._history: list[Message] = []  # Without the instructions, which don't carry over.
        self._loaded = ExitStack()  # The stored responses that the request refers to.
        self._output: list[Json] = []
        # The item that is being written, all its text so far, and how much of a call's was sent.
        self._item: Json = {}
        self._text, self._sent = "", 0
        self._scores: list[Json] = []  # Of that text.
        self._ending: list[str] = []

    def start(self, session: Session) -> None:
        with self._loaded:
            super().start(session)

    def conversation(self) -> tuple[list[Message], Json]:
        body, choice = self.body, self.body.tool_choice
        if body.previous_response_id:
            earlier = self._stored(body.previous_response_id, "previous_response_not_found")
            self._history = earlier["history"]
            self._history += messages_of(earlier["response"]["output"], self._look_up)
        given = body.input or []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self._history += messages_of(items, self._look_up)
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        if not system + self._history:
            raise UsageError("`input` is required.")
        options = choice_options([tool.function for tool in self._tools.values()], choice)
        options |= format_options(body.text.format if body.text else None, "text.format")
        scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
        return system + self._history, options | {
            "logprobs": (body.top_logprobs or 0) if scored else None,
            "max_tokens": body.max_output_tokens,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning_effort": body.reasoning and body.reasoning.effort,
        }

    def finish(self, reply: Reply) -> None:
        if not self.streamed:
            calls = (
                CallDelta(index, call.id, call.name, call.arguments_json, True, True)
                for index, call in enumerate(reply.tool_calls)
            )
            self.new_scores = tuple(self.scores[0])
            parts = [Chunk(reasoning=reply.reasoning), Chunk(text=reply.text)]
            for chunk in (*parts, *(Chunk(call=call) for call in calls)):
                list(self.events(chunk))
        self._ending = list(self._close("incomplete" if _is_cut(reply) else "completed"))
        if self._head["store"]:
            entry = {"history": self._history, "response": self.response()}
            self._head["store"] = self.caller.store.put(self.caller.key, f"resp_{self._key}", entry)

    def response(self) -> Json:
        (reply,) = self.replies
        stats = reply.stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        }
        if _is_cut(reply):
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=details)
        return self._response("completed", usage=usage)

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def keep_alive(self) -> str:
        """An event, because Codex's idle timer takes no notice of a comment."""
        brief = self._response("in_progress", output=[], tools=[], instructions=None)
        return self._event("in_progress", response=brief)

    def events(self, chunk: Chunk) -> Iterator[str]:
        if chunk.reasoning:
            if self._item.get("type") != "reasoning":
                yield from self._open({"type": "reasoning", "summary": []})
            yield self._add_text(chunk.reasoning, [])
        if chunk.text:
            if self._item.get("type") != "message":
                yield from self._open({"type": "message", "role": "assistant", "content": []})
            yield self._add_text(chunk.text, list(map(score_entry, self.new_scores)))
        if chunk.call:
            yield from self._call_events(chunk.call)
        if chunk.reply:
            yield from self._ending
            response = self.response()
            yield self._event(response["status"], response=response)

    def streams_refusal(self, refusal: Refusal) -> bool:
        return self.streamed and bool(refusal.too_long)

    @staticmethod
    def error(refusal: Refusal) -> Json:
        answer = Choices.error(refusal)
        if refusal.too_long:
            message = f"Your input exceeds the context window of this model. {refusal}"
            answer["error"] |= {"message": message, "param": "input"}
        return answer

    def error_event(self, refusal: Refusal) -> str:
        """Codex reads the second of these, and OpenAI's libraries raise at the first."""
        error = self.error(refusal)["error"]
        error["code"] = error["code"] or "server_error"
        brief = {"code": error["code"], "message": error["message"]}
        head = {"type": "error", "sequence_number": next(self._numbers), "param": error["param"]}
        first = event({**head, **brief, "error": error}, "error")
        return first + self._event("failed", response=self._response("failed", error=brief))

    def _stored(self, id: str, code: str | None) -> Json:
        opened = self.caller.store.opened(self.caller.key, id)
        if (entry := self._loaded.enter_context(opened)) is None:
            raise not_kept(id, 400, code)
        return entry

    def _look_up(self, id: str) -> Json:
        """An item's id contains its response's id."""
        owner = f"resp_{id.partition('_')[2][:32]}"
        with self.caller.store.opened(self.caller.key, owner) as entry:
            for item in entry["response"]["output"] if entry else ():
                if item["id"] == id:
                    return item
        raise not_kept(id, 400)

    def _response(self, status: str, **fields: Any) -> Json:
        empty = dict.fromkeys(("error", "incomplete_details", "usage"))
        head = self._head | {"model": self.model, "status": status, "output": self._output}
        return head | empty | fields

    def _event(self, name: str, /, **data: Any) -> str:
        name = f"response.{name}"
        return event({"type": name, "sequence_number": next(self._numbers), **data}, name)

    def _item_event(self, name: str, /, **data: Any) -> str:
        return self._event(name, item_id=self._item["id"], output_index=len(self._output), **data)

    def _layout(self) -> tuple[str, str, str, str]:
        """For reasoning or a message: its list, its part's type, and the two kinds of event."""
        if self._item["type"] == "message":
            return "content", "output_text", "content_part", "output_text"
        asked = self.body.reasoning
        if asked and (asked.summary or asked.generate_summary):  # The whole of it is the summary.
            return "summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text"
        return "content", "reasoning_text", "content_part", "reasoning_text"

    def _part(self) -> Json:
        extras: Json = (
            {"annotations": [], "logprobs": self._scores} if self._item.get("role") else {}
        )
        return {"type": self._layout()[1], "text": self._text, **extras}

    def _text_event(self, stage: str, scores: list[Json] | None = None, **data: Any) -> str:
        field, _, of_parts, of_text = self._layout()
        name = f"{of_parts if 'part' in data else of_text}.{stage}"
        extras: Json = {"logprobs": scores} if name.startswith("output_text") else {}
        return self._item_event(name, **{f"{field}_index": 0}, **data, **extras)

    def _add_text(self, piece: str, scores: list[Json]) -> str:
        self._text += piece
        self._scores += scores
        return self._text_event("delta", scores, delta=piece)

    def _open(self, item: Json) -> Iterator[str]:
        yield from self._close("completed")
        id = f"{_PREFIXES[item['type']]}_{self._key}{len(self._output):04}"
        self._item, self._text, self._sent = {"id": id, **item, "status": "in_progress"}, "", 0
        self._scores = []
        if "call_id" not in item:
            self._item[self._layout()[0]] = []
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)
        if "call_id" not in item:
            yield self._text_event("added", part=self._part())

    def _close(self, status: str) -> Iterator[str]:
        """A call that is still open never became whole, and must not be run or sent back."""
        if "call_id" in self._item:
            self._output.append(self._item | {"status": "incomplete"})
            self._item = {}
        elif self._item:
            yield self._text_event("done", self._scores, text=self._text)
            yield self._text_event("done", part=self._part())
            self._item[self._layout()[0]] = [self._part()]
            if "summary" in self._item and "reasoning.encrypted_content" in (
                self.body.include or ()
            ):
                self._item["encrypted_content"] = sealed(self._text)
            yield self._done(status)

    def _done(self, status: str) -> str:
        item, self._item = self._item | {"status": status}, {}
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _call_events(self, call: CallDelta) -> Iterator[str]:
        tool = self._tools.get(call.name)
        custom = bool(tool and tool.custom)
        kind, field = ("custom_tool_call", "input") if custom else ("function_call", "arguments")
        if call.first:
            item = {"type": kind, "call_id": call.id, "name": tool.name if tool else call.name}
            item |= {"namespace": tool.namespace} if tool and tool.namespace else {}
            yield from self._open(item | {field: ""})
        self._text += call.arguments
        if piece := self._custom_input(call.last) if custom else call.arguments:
            self._item[field] += piece
            yield self._item_event(f"{kind}_{field}.delta", delta=piece)
        if call.last:
            whole = {field: self._item[field]} | ({} if custom else {"name": self._item["name"]})
            yield self._item_event(f"{kind}_{field}.done", **whole)
            yield self._done("completed")

    def _custom_input(self, last: bool) -> str:
        """The part of a custom tool's input that has not been sent yet."""
        if last:  # The model may have given the string another name.
            arguments = json.loads(self._text)
            whole = arguments.get(CUSTOM_INPUT, next(iter(arguments.values()), ""))
            return (whole if isinstance(whole, str) else json.dumps(whole))[
                len(self._item["input"]) :
            ]
        if self._sent < 0 or not self._text.startswith(_CUSTOM_START):
            return ""
        # The parser never splits an escape, so each piece can be decoded alone.
        new = self._text[max(self._sent, len(_CUSTOM_START)) :]
        piece, end = json.JSONDecoder().raw_decode(f'"{new}"')
        self._sent = len(self._text) if end == len(new) + 2 else -1
        return piece


class ResponsesCount(TokenCount, Responses):
    def response(self) -> Json:
        return {"object": "response.input_tokens"} | super().response()


def _is_cut(reply: Reply) -> bool:
    return reply.finish_reason in ("length", "cancelled")

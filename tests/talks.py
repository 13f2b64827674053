"""One conversation on each API, through its official library, kept as an agent would keep it."""

import functools
import json
from dataclasses import dataclass

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState


@dataclass
class Said:
    reasoning: str
    text: str
    calls: list  # Each a name and its arguments.
    cached: int = 0

    def parts(self):
        return self.reasoning, self.text, self.calls


class Talk:
    """`tools` gives each tool's parameters by its name."""

    def __init__(self, url, streamed=False, tools=None, system=None, thinking=True):
        self.client, self.streamed, self.thinking = self.connect(url), streamed, thinking
        self.tools, self.system = tools or {}, system
        self.history, self.open_calls = [], []

    @staticmethod
    @functools.cache
    def connect(url):
        return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def ask(self, text, /, **options):
        self.history.append({"role": "user", "content": text})
        return self.send(**options)

    def give(self, *results, **options):
        self.history += self.results(zip(self.open_calls, results, strict=True))
        return self.send(**options)


class Chat(Talk):
    def results(self, pairs):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in pairs]

    def send(self, **options):
        system = [{"role": "system", "content": self.system}] if self.system else []
        functions = [{"name": name, "parameters": shape} for name, shape in self.tools.items()]
        options = {
            "model": "any",
            "messages": system + self.history,
            "tools": [{"type": "function", "function": f} for f in functions] or openai.omit,
            "reasoning_effort": "medium" if self.thinking else "none",
            "max_tokens": 900,
        } | options
        if self.streamed:
            state = ChatCompletionStreamState()
            usage = {"include_usage": True}
            create = self.client.chat.completions.create
            for chunk in create(**options, stream=True, stream_options=usage):
                state.handle_chunk(chunk)
            self.last = state.current_completion_snapshot
        else:
            self.last = self.client.chat.completions.create(**options)
        message = self.last.choices[0].message
        calls = message.tool_calls or []
        self.history.append(message.model_dump(exclude_none=True))
        self.open_calls, self.ending = [c.id for c in calls], self.last.choices[0].finish_reason
        return Said(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(c.function.name, json.loads(c.function.arguments)) for c in calls],
            self.last.usage.prompt_tokens_details.cached_tokens,
        )


class Responses(Talk):
    def results(self, pairs):
        return [{"type": "function_call_output", "call_id": id, "output": o} for id, o in pairs]

    def send(self, **options):
        options = {
            "model": "any",
            "input": self.history,
            "instructions": self.system,
            "tools": [
                {"type": "function", "name": name, "parameters": shape}
                for name, shape in self.tools.items()
            ],
            "reasoning": {"effort": "medium" if self.thinking else "none"},
            "max_output_tokens": 900,
        } | options
        if self.streamed:
            self.events = list(self.client.responses.create(**options, stream=True))
            self.last = self.events[-1].response
            self._check_events()
        else:
            self.last = self.client.responses.create(**options)
        output, self.ending = self.last.output, self.last.status
        self.history += [item.model_dump(exclude_none=True) for item in output]
        calls = [item for item in output if item.type == "function_call"]
        self.open_calls = [call.call_id for call in calls]
        return Said(
            "".join(p.text for item in output if item.type == "reasoning" for p in item.content),
            self.last.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            self.last.usage.input_tokens_details.cached_tokens,
        )

    def _check_events(self):
        """The deltas of each item add up to it, and the items to the response."""
        assert [e.sequence_number for e in self.events] == list(range(len(self.events)))
        done = [e.item for e in self.events if e.type == "response.output_item.done"]
        assert done == self.last.output
        for item in done:
            deltas = (e for e in self.events if e.type.endswith(".delta") and e.item_id == item.id)
            whole = item.arguments if item.type == "function_call" else item.content[0].text
            assert "".join(event.delta for event in deltas) == whole


class Messages(Talk):
    @staticmethod
    @functools.cache
    def connect(url):
        return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)

    def results(self, pairs):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": o} for id, o in pairs]
        return [{"role": "user", "content": blocks}]

    def send(self, **options):
        options = {
            "model": "any",
            "messages": self.history,
            "system": self.system or anthropic.omit,
            "tools": [{"name": name, "input_schema": shape} for name, shape in self.tools.items()],
            "thinking": {"type": "adaptive" if self.thinking else "disabled"},
            "max_tokens": 900,
        } | options
        if self.streamed:
            with self.client.messages.stream(**options) as stream:
                self.last = stream.get_final_message()
        else:
            self.last = self.client.messages.create(**options)
        blocks, self.ending = self.last.content, self.last.stop_reason
        self.history.append({"role": "assistant", "content": blocks})
        calls = [block for block in blocks if block.type == "tool_use"]
        self.open_calls = [call.id for call in calls]
        return Said(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(call.name, call.input) for call in calls],
            self.last.usage.cache_read_input_tokens,
        )


APIS = [Chat, Responses, Messages]


def shape(*required, **properties):
    """An object's schema. A property may be given as the name of its type."""
    members = {k: {"type": v} if isinstance(v, (str, list)) else v for k, v in properties.items()}
    return {"type": "object", "properties": members, "required": list(required)}

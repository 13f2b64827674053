"""What requests may hold. Sampling values and messages are checked later, as a Session's are."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import UsageError


class Model(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")

    @classmethod
    def of(cls, value: Any) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            # Pydantic also lists the member of a union that it tried, such as `list[Block]`.
            path = [
                str(part)
                for part in first["loc"]
                if str(part).isidentifier() or isinstance(part, int)
            ]
            name = ".".join(part for part in path if part != "str" and not part[0].isupper())
            problem = "is required" if first["type"] == "missing" else f"is wrong: {first['msg']}"
            raise UsageError(f"`{name or 'body'}` {problem}.") from None


class Body(Model):
    """What both APIs take."""

    stream: bool | None = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    seed: Any = None
    task: Any = None

    def sampling(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("top_p", "top_k", "min_p", "seed", "task")}
        return given | {"temperature": 1.0 if self.temperature is None else self.temperature}


# OpenAI's.


class StreamOptions(Model):
    include_usage: bool | None = None


class OpenAiBody(Body):
    max_tokens: Any = None
    max_completion_tokens: Any = None
    stop: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    stream_options: StreamOptions | None = None
    n: Any = None
    logprobs: Any = None
    logit_bias: Any = None
    echo: Any = None
    suffix: Any = None


class CompletionBody(OpenAiBody):
    prompt: Any = None


class Named(Model):
    name: str


class FunctionChoice(Model):
    function: Named


class JsonSchema(Model):
    type: Any = None
    value: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Model):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class TemplateArguments(Model):
    enable_thinking: bool | None = None


class ChatBody(OpenAiBody):
    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: FunctionChoice | str | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: TemplateArguments | None = None


# Anthropic's.


class Block(Model):
    type: str


class ToolUse(Model):
    id: Any = None
    name: str
    input: dict[str, Any]


class Thinking(Model):
    thinking: str


class Turn(Model):
    role: str
    content: Any = None


class Typed(Model):
    type: str | None = None
    name: str | None = None


class OutputConfig(Model):
    format: JsonSchema | None = None


class CountBody(Body):
    messages: list[Turn] = Field(min_length=1)
    system: Any = None
    stop_sequences: list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: Typed | None = None
    thinking: Typed | None = None
    output_config: OutputConfig | None = None
    output_format: JsonSchema | None = None


class MessagesBody(CountBody):
    max_tokens: int

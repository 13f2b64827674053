"""What requests may hold. Sampling values and messages are checked later, as a Session's are."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...errors import UsageError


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
    """What every API takes."""

    model: Any = None
    adapter: str | None = None
    stream: bool | None = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    seed: Any = None
    task: Any = None
    reasoning_budget: Any = None
    chat_template_kwargs: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        """Those that have the same name in a Session's request."""
        names = Body.model_fields.keys() - {"model", "stream"}
        arguments = dict(self.chat_template_kwargs or {})
        if not isinstance(thinking := arguments.pop("enable_thinking", None), bool | None):
            raise UsageError("`chat_template_kwargs.enable_thinking` must be true or false.")
        given = {name: getattr(self, name) for name in names}
        return given | {"chat_template_kwargs": arguments, "thinking": thinking}

    def refuse(self, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise UsageError(f"`{name}` is not supported. Leave it out.")


# OpenAI's.


def flat_name(name: str | None, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name or ""


class StreamOptions(Model):
    include_usage: bool | None = None


class OpenAiBody(Body):
    max_tokens: Any = None
    max_completion_tokens: Any = None
    stop: Any = None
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


class ToolChoice(Model):
    """Chat completions nest what the Responses API writes flat."""

    type: str | None = None
    name: str | None = None
    namespace: str | None = None
    function: Named | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["ToolChoice"] | None = None
    allowed_tools: "ToolChoice | None" = None

    @property
    def tool(self) -> str:
        """Empty for one that its maker's servers run."""
        return self.function.name if self.function else flat_name(self.name, self.namespace)


class JsonSchema(Model):
    type: Any = None
    value: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class ChatBody(OpenAiBody):
    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: ToolChoice | str | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Any] | None = None
    function_call: ToolChoice | str | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None


class Reasoning(Model):
    effort: str | None = None
    summary: str | None = None


class TextOptions(Model):
    format: ResponseFormat | None = None


class InputFormat(Model):
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(Model):
    type: str = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: list[Any] | None = None


class Item(Model):
    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: str | None = None
    content: Any = None
    summary: Any = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Any = None


class ResponsesBody(Body):
    input: str | list[Any] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    include: list[str] | None = None
    max_output_tokens: Any = None
    tools: list[Any] | None = None
    tool_choice: ToolChoice | str | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    truncation: str | None = None
    background: Any = None
    context_management: Any = None
    conversation: Any = None
    prompt: Any = None
    top_logprobs: Any = None


# Anthropic's.


class Block(Model):
    type: str


class ToolUse(Model):
    id: Any = None
    name: str
    input: dict[str, Any]


class Thinking(Model):
    thinking: str
    signature: str | None = None


class Document(Model):
    """Or a search result, whose source is an address."""

    source: dict[str, Any] | str
    content: Any = None
    title: str | None = None
    context: str | None = None

    def text(self) -> Any:
        """A string or text parts. None for a PDF or the like."""
        if isinstance(self.source, str):
            return self.content
        return self.source.get("data" if self.source.get("type") == "text" else "content")


class Turn(Model):
    role: str
    content: Any = None


class Choice(Model):
    type: str | None = None
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Model):
    type: str | None = None
    budget_tokens: int | None = None
    display: str | None = None


class OutputConfig(Model):
    format: JsonSchema | None = None
    effort: str | None = None


class ContextEdit(Model):
    type: str
    keep: Any = None


class ContextManagement(Model):
    edits: list[ContextEdit] = []


class CountBody(Body):
    messages: list[Turn] = Field(min_length=1)
    max_tokens: int | None = None
    system: Any = None
    stop_sequences: list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: Choice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: JsonSchema | None = None
    context_management: ContextManagement | None = None


class MessagesBody(CountBody):
    max_tokens: int

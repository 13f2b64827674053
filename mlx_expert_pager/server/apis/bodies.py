"""What requests may hold. Sampling values and messages are checked later, as a Session's are."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...errors import UsageError
from .fields import refuse_unhonoured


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


class Sampling(Model):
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


class Body(Sampling):
    """What every API takes."""

    model: Any = None
    adapter: str | None = None
    stream: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    store: bool | None = None
    prompt_cache_retention: str | None = None
    cache_salt: str | None = None

    @classmethod
    def of_request(cls, body: dict[str, Any]) -> Self:
        """Each field that could change the answer is honoured or refused."""
        refuse_unhonoured(body, _fields_of(cls), _ALL_FIELDS)
        return cls.of(body)

    @property
    def may_be_stored(self) -> bool:
        return self.store is not False and self.prompt_cache_retention != "in_memory"

    def options(self) -> dict[str, Any]:
        """The options that have the same name in a Session's request."""
        arguments = dict(self.chat_template_kwargs or {})
        if not isinstance(thinking := arguments.pop("enable_thinking", None), bool | None):
            raise UsageError("`chat_template_kwargs.enable_thinking` must be true or false.")
        given = {name: getattr(self, name) for name in Sampling.model_fields}
        return given | {"chat_template_kwargs": arguments, "thinking": thinking}


# OpenAI's.


def flat_name(name: str | None, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name or ""


class StreamOptions(Model):
    include_usage: bool | None = None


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
        """The tool's name. Empty for a hosted tool, such as web search."""
        return self.function.name if self.function else flat_name(self.name, self.namespace)


class JsonSchema(Model):
    type: Any = None
    value: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class OpenAiBody(Body):
    max_tokens: Any = None
    max_completion_tokens: Any = None
    stop: Any = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    logit_bias: Any = None
    response_format: ResponseFormat | None = None


class CompletionBody(OpenAiBody):
    prompt: Any = None
    logprobs: int | None = None
    echo: bool | None = None


class Reasoning(Model):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    enabled: bool | None = None  # This and the next are OpenRouter's.
    max_tokens: int | None = None


class ThinkingOptions(Model):
    type: str | None = None
    budget_tokens: int | None = None
    display: str | None = None


class ChatBody(OpenAiBody):
    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: ToolChoice | str | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Any] | None = None
    function_call: ToolChoice | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    prefill_only: bool | None = None
    unfinished: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    thinking: ThinkingOptions | bool | None = None

    def reasoning_options(self) -> dict[str, Any]:
        """Clients spell these in three ways."""
        asked, thinks = self.reasoning or Reasoning(), self.thinking
        budget = asked.max_tokens
        if isinstance(thinks, ThinkingOptions):
            budget = thinks.budget_tokens or budget
            thinks = thinks.type != "disabled"
        return {
            "thinking": asked.enabled if thinks is None else thinks,
            "reasoning_effort": self.reasoning_effort or asked.effort,
            "reasoning_budget": budget,
        }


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
    prefix: Literal[False] | None = None  # Only chat completions can go on with a message.
    partial: Literal[False] | None = None


class ResponsesBody(Body):
    input: str | list[Any] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    include: list[str] | None = None
    max_output_tokens: Any = None
    tools: list[Any] | None = None
    tool_choice: ToolChoice | str | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    top_logprobs: int | None = None


# Anthropic's.


class Block(Model):
    type: str


class ImageBlock(Model):
    source: dict[str, Any]


class ToolUse(Model):
    id: Any = None
    name: str
    input: dict[str, Any]


class Thinking(Model):
    thinking: str
    signature: str | None = None


class Document(Model):
    """A document, or a search result, whose source is an address."""

    source: dict[str, Any] | str
    content: Any = None
    title: str | None = None
    context: str | None = None

    def text(self) -> Any:
        """A string or text parts. None for a PDF or the like."""
        if isinstance(self.source, str):
            return self.content
        return self.source.get("data" if self.source.get("type") == "text" else "content")


class ToolChange(Model):
    """The `tool` of a block that adds or removes one."""

    type: str
    name: str | None = None
    definition: dict[str, Any] | None = None


class Choice(Model):
    type: str | None = None
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(Model):
    format: JsonSchema | None = None
    effort: str | None = None
    task_budget: None = None


class Turn(Model):
    role: str
    content: Any = None
    clear_at: str | None = None  # This and the next are for system messages.
    output_config: OutputConfig | None = None


class Trigger(Model):
    type: str = "input_tokens"
    value: int = 100_000


class ContextEdit(Model):
    type: str
    trigger: Trigger | None = None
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


# Ollama's.


class OllamaBody(Body):
    format: str | dict[str, Any] | None = None
    settings: dict[str, Any] | None = Field(None, alias="options")
    think: bool | str | None = None
    keep_alive: float | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    truncate: bool | None = None  # These two allow a prompt to be cut, which mep never does.
    shift: bool | None = None

    @property
    def is_empty(self) -> bool:
        raise NotImplementedError


class OllamaChatBody(OllamaBody):
    messages: list[Any] | None = None
    tools: list[Any] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages


class OllamaGenerateBody(OllamaBody):
    prompt: str | None = None
    system: str | None = None
    images: list[Any] | None = None
    raw: bool | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.images)


def _fields_of(*bodies: type[Body]) -> set[str]:
    return {field.alias or name for body in bodies for name, field in body.model_fields.items()}


_ALL_FIELDS = _fields_of(
    CompletionBody, ChatBody, ResponsesBody, MessagesBody, OllamaChatBody, OllamaGenerateBody
)

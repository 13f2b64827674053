"""One request for a reply, checked before it is queued."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, Strict

from ..checks import checked, must_be, number, whole
from ..errors import UsageError
from ..placement.classifier import check_task
from .schemas import Json
from .tools import has_flag, schema_of
from .typed import AnswerFormat, answer_schema, is_type

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
MAX_STOPS = 32
MAX_ALTERNATIVES = 20
Stops = Annotated[
    Sequence[Annotated[str, Field(max_length=1000)]],
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    must_be(f"a string, or up to {MAX_STOPS} strings, of 1000 characters at most"),
    Field(max_length=MAX_STOPS),
]
Biases = Annotated[
    dict[Annotated[int, Strict(False), Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
    | None,
    must_be("a dict from token ids to numbers from -100 to 100"),
]


@checked
class Request:
    """docs/python.md describes each option."""

    max_tokens: Annotated[int | None, whole(1)] = None
    temperature: Annotated[float, number(0, 100)] = 0.0
    top_p: Annotated[float, number(0, 1)] = 1.0
    top_k: Annotated[int, whole(0)] = 0
    min_p: Annotated[float, number(0, 1)] = 0.0
    repetition_penalty: Annotated[float, number(0.01, 10)] = 1.0
    presence_penalty: Annotated[float, number(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, number(-2, 2)] = 0.0
    logit_bias: Biases = None
    seed: Annotated[int | None, whole(-(2**63), 2**64)] = None
    stop: Stops = ()
    task: Annotated[str | None, AfterValidator(check_task)] = None
    thinking: bool | None = None
    tools: Annotated[Sequence[Any], must_be("a list of functions or JSON schemas")] = ()
    tool_choice: str = "auto"
    approve: Annotated[Callable[..., Any] | None, must_be("a function of the call")] = None
    max_tool_rounds: Annotated[int, whole(0, 1000)] = 8
    schema: Annotated[Json | None, must_be("a pydantic model, a dataclass or a JSON schema")] = None
    answer_type: Any = None  # What `schema` was made from.
    continue_last: bool = False
    adapter: str | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    reasoning_budget: Annotated[int | None, whole(0)] = None
    chat_template_kwargs: Json | None = None
    parallel_tool_calls: bool = True
    strict: bool = False
    prefill_only: bool = False
    unfinished: bool = False  # With prefill_only: the last message is still being typed.
    break_loops: bool = False
    store: bool = True
    cache_salt: str | None = None
    coarse_reuse: bool = False
    logprobs: Annotated[int | None, whole(0, MAX_ALTERNATIVES)] = None
    prompt_logprobs: bool = False

    @staticmethod
    def spelt(given: dict[str, Any]) -> dict[str, Any]:
        """A copy, with `temperature` for `temp`, which is mlx-lm's and the command line's name."""
        given = dict(given)
        if (temp := given.pop("temp", None)) is not None:
            given["temperature"] = temp
        return given

    @classmethod
    def of(cls, **given: Any) -> "Request":
        """None stands for the default."""
        given = cls.spelt(given)
        if is_type(kind := given.get("schema")):
            given |= {"schema": answer_schema(kind), "answer_type": kind}
        known = cls.__dataclass_fields__
        return cls(**{k: v for k, v in given.items() if v is not None or k not in known})

    def __post_init__(self) -> None:
        allowed = ["auto", "none", *(["required", *self.names] if self.names else [])]
        if self.tool_choice not in allowed:
            choices = ", ".join(allowed)
            raise UsageError(f"tool_choice is {self.tool_choice!r:.60}; choose {choices}.")
        if twice := [name for name in self.functions if self.names.count(name) > 1]:
            raise UsageError(f"Two tools are called {twice[0]!r}. Give each a name of its own.")
        if self.unfinished and not self.prefill_only:
            raise UsageError("An unfinished message can't be answered. Add prefill_only.")

    @cached_property
    def schemas(self) -> list[Json]:
        """The tools, as chat templates take them."""
        return [schema_of(tool) for tool in self.tools]

    @cached_property
    def names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.schemas]

    @cached_property
    def parameters(self) -> dict[str, Json]:
        return {s["function"]["name"]: s["function"]["parameters"] for s in self.schemas}

    @cached_property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The tools that a Session runs itself."""
        return {name: tool for name, tool in zip(self.names, self.tools) if callable(tool)}

    @cached_property
    def strict_tools(self) -> set[str]:
        return {name for name, tool in zip(self.names, self.tools) if has_flag(tool, "strict")}

    @property
    def thinks(self) -> bool | None:
        """None leaves it to the template."""
        if self.thinking is None and self.reasoning_effort:
            return self.reasoning_effort != "none"
        return self.thinking

    @property
    def listed(self) -> list[dict[str, Any]]:
        """The tools that the prompt lists."""
        shown = (s for s, t in zip(self.schemas, self.tools) if not has_flag(t, "defer_loading"))
        return [] if self.tool_choice == "none" else list(shown)

    @property
    def callable(self) -> list[str]:
        """The names of the tools that the reply may call."""
        return [name for name in self.parameters if self.tool_choice in ("auto", "required", name)]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def structured(self) -> bool:
        """Whether the answer must be JSON or a call, and so can't be free text."""
        return self.must_call or self.schema is not None

    def answer_format(self, begun: str) -> AnswerFormat | None:
        """`begun` is the start of the answer, where the prompt holds it."""
        return None if self.schema is None else AnswerFormat(self.answer_type or self.schema, begun)

    def enforces(self, tool: str) -> bool:
        """Whether a call's arguments are held to their schema."""
        return self.must_call or tool in self.strict_tools

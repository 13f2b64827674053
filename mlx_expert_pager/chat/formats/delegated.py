"""The families whose calls only mlx-lm parses.

Its parsers take what they recognise and pass over the rest, which would give a call with other
arguments, or one call fewer. So they are handed one call at a time, and only if all of the text is
calls of the shape that they read whole.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from .base import Format, Job
from .events import Events
from .reader import END, Malformed, Parse
from .values import converted


def _without(*markers: str) -> str:
    """A pattern for text that holds none of `markers`."""
    return f"(?:(?!{'|'.join(map(re.escape, markers))}).)*+"


def _elements(start: str, end: str) -> str:
    """A pattern for a series of arguments, of which none lacks its end or holds another."""
    return rf"(?:\s*{re.escape(start)}{_without(start, end)}{re.escape(end)})*\s*"


def _invoke(prefix: str) -> str:
    arguments = _elements(f"<{prefix}parameter name=", f"</{prefix}parameter>")
    return f"<{prefix}invoke name=[^<>]+>{arguments}</{prefix}invoke>"


_GEMMA_PAIR = rf"[\w-]+:(?:<escape>{_without('<escape>', '}')}<escape>|[^,{{}}<]+)"
_KIMI_2 = rf"[^<\s]+\s*<\|tool_call_argument_begin\|>{_without('<|tool_call')}"
_KIMI_3_JSON = rf"\s*<\|open\|>json{_without('<|close|>json')}<\|close\|>json<\|sep\|>\s*"
_KIMI_3_PAIRS = _elements("<|open|>argument ", "<|close|>argument<|sep|>")
_LONGCAT_VALUE = _without("<longcat_arg_", "</longcat_arg_value>")
# One call, by the name of mlx-lm's parser.
_SHAPES = {
    "function_gemma": rf"call:\w+\{{(?:{_GEMMA_PAIR}(?:,{_GEMMA_PAIR})*)?\}}",
    "kimi_k2": rf"<\|tool_call_begin\|>\s*{_KIMI_2}<\|tool_call_end\|>|{_KIMI_2}\Z",
    "kimi_k3": (
        rf"<\|open\|>call [^<]*<\|sep\|>(?:{_KIMI_3_JSON}|{_KIMI_3_PAIRS})<\|close\|>call<\|sep\|>"
    ),
    "longcat": (
        r"[\w.-]+(?:\s*<longcat_arg_key>[^<]*</longcat_arg_key>\s*"
        rf"<longcat_arg_value>{_LONGCAT_VALUE}</longcat_arg_value>)+\s*\Z"
    ),
    "minicpm5": rf"[^<>]+>{_elements('<param name=', '</param>')}\Z",
    "minimax_m2": _invoke(""),
    "muse_spark": _invoke("atem:"),
}
_ARGUMENT = re.compile(r"<(?:atem:)?param(?:eter)? name=|<\|open\|>argument |<longcat_arg_key>")
_MISTRAL_HEAD = re.compile(r"(?:\[TOOL_CALLS\])?\s*[\w-]+\s*\[ARGS\]\s*")


class Delegated(Format):
    """A call is parsed once it is whole, so its arguments don't stream."""

    def __init__(self, opener: str, closer: str, parse: Callable[..., Any], noise: tuple[str, ...]):
        self.openers, self.closer, self._parse, self.noise = (opener,), closer, parse, noise
        self._family = parse.__module__.rpartition(".")[2]

    def read_call(self, job: Job, out: Events) -> Parse[None]:
        if (yield from job.reader.sees("{")):
            return (yield from super().read_call(job, out))
        text, found = yield from job.reader.collect((self.closer or END,))
        if found == END:
            job.reader.check_whole()
        try:
            calls = [self._read(job, written) for written in self._split(text.strip())]
        except Exception as error:  # Each of mlx-lm's parsers fails in its own way.
            raise Malformed from error
        if not calls:
            raise Malformed
        for call in calls:
            out.add_call(*call)

    def _read(self, job: Job, written: str) -> tuple[str, str, str | None]:
        """One call's name, arguments and id."""
        parsed = self._parse(written, job.request.schemas)
        (call,) = parsed if isinstance(parsed, list) else [parsed]
        name, given = str(call["name"]), call["arguments"]
        arguments = json.loads(given) if isinstance(given, str) else given
        if not isinstance(arguments, dict) or len(arguments) < len(_ARGUMENT.findall(written)):
            raise Malformed
        return name, converted(json.dumps(arguments), job.schema(name)), call.get("id")

    def _split(self, text: str) -> Iterator[str]:
        """Each call's text. It raises if anything else is there."""
        if self._family == "pythonic":
            yield from _python_calls(text)
        elif self._family == "mistral":
            yield from _mistral_calls(text)
        else:
            shape = re.compile(_SHAPES.get(self._family, ".+"), re.DOTALL)
            while text:
                if not (call := shape.match(text)):
                    raise Malformed
                yield call[0]
                text = text[call.end() :].lstrip()


def _python_calls(text: str) -> Iterator[str]:
    """From `[f(a=1), g()]`. With any value but a literal, mlx-lm would guess."""
    listed = ast.parse(text, mode="eval").body
    if not isinstance(listed, ast.List):
        raise Malformed
    for call in listed.elts:
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            raise Malformed
        for node in (node for keyword in call.keywords for node in ast.walk(keyword.value)):
            json_word = isinstance(node, ast.Name) and node.id in ("true", "false", "null")
            container = isinstance(node, (ast.List, ast.Tuple, ast.Dict))
            if isinstance(node, ast.expr) and not (json_word or container):
                ast.literal_eval(node)
        yield f"[{ast.get_source_segment(text, call)}]"


def _mistral_calls(text: str) -> Iterator[str]:
    """From a JSON list of calls, or from `f[ARGS]{...}` over and over."""
    if text.startswith("["):
        for call in json.loads(text):
            if call.keys() - {"name", "arguments", "id", "type"}:
                raise Malformed
            yield json.dumps([call])
        return
    while text:
        if not (head := _MISTRAL_HEAD.match(text)):
            raise Malformed
        end = json.JSONDecoder().raw_decode(text, head.end())[1]
        yield text[:end]
        text = text[end:].lstrip()

"""From a value as a model writes it to JSON of the type that its schema asks for.

Numbers are passed on as they were spelled, so no digit is lost. A value that fits no type of its
schema is passed on too, for the caller to reject.
"""

import json
import math
import re
from contextlib import suppress

from ..schemas import Schema, kind_of
from .reader import END, Malformed, Parse, Reader, Write

GEMMA_QUOTE = '<|"|>'
_QUOTES = ('"', "'", GEMMA_QUOTE)
_MARKUP = ("</", "<|", "<tool_call|>", END)  # Where a closing bracket that was forgotten belongs.
_AFTER_A_WORD = (",", "}", "]", "\n", *_MARKUP)
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t"))
_ESCAPE, _HEX = re.compile(f"[^{END}]?"), re.compile("[0-9a-fA-F]{0,4}")
_MAX_DEPTH = 64
SHORT = 256  # Characters of an unquoted value that are held until its type is known.


def quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_value(reader: Reader, write: Write, schema: Schema, depth: int = 0) -> Parse[None]:
    """JSON, as loosely as models write it: Python's or Gemma's quotes, bare keys and words, line
    breaks in strings, a comma too many, the last brackets missing."""
    start = yield from reader.take("{", "[", *_QUOTES)
    if start in ("{", "["):
        yield from read_container(reader, write, schema, str(start), depth)
    elif start and schema.allows("string"):
        write('"')
        yield from read_string(reader, lambda piece: write(quoted(piece)[1:-1]), str(start))
        write('"')
    elif start:
        pieces: list[str] = []
        yield from read_string(reader, pieces.append, str(start))
        write(typed("".join(pieces), schema))
    else:
        yield from reader.skip_space()
        word, _ = yield from reader.collect(_AFTER_A_WORD)
        reader.at = reader.marker_start
        if not (word := word.strip()):
            raise Malformed
        kind = _kind(literal := _PYTHON.get(word, word))
        write(literal if kind == "null" or schema.allows(kind) else typed(word, schema))


def read_container(
    reader: Reader, write: Write, schema: Schema, opener: str, depth: int = 0
) -> Parse[None]:
    """From after its `opener`."""
    if depth > _MAX_DEPTH:
        raise Malformed
    closer, count, more = "}" if opener == "{" else "]", 0, True
    write(opener)
    while not (yield from reader.take(closer)):
        if (yield from reader.sees(GEMMA_QUOTE, *_MARKUP)) in _MARKUP:
            reader.check_whole()
            break
        if not more:
            raise Malformed
        write(", " if count else "")
        if opener == "{":
            name = yield from read_key(reader, schema)
            write(f"{quoted(name)}: ")
        inner = schema.member(name) if opener == "{" else schema.item(count)
        yield from read_value(reader, write, inner, depth + 1)
        count, more = count + 1, bool((yield from reader.take(",")))
    write(closer)


def read_key(reader: Reader, schema: Schema) -> Parse[str]:
    """And the colon after it."""
    if quote := (yield from reader.take(*_QUOTES)):
        pieces: list[str] = []
        yield from read_string(reader, pieces.append, str(quote))
        yield from reader.expect(":")
        return "".join(pieces)
    odd = sorted((f"{name}:" for name in schema.names if re.search(r"[]:,}]", name)), key=len)
    if found := (yield from reader.take(*reversed(odd))):
        return str(found)[:-1]
    yield from reader.skip_space()
    name, found = yield from reader.collect((":", *_AFTER_A_WORD))
    if found != ":":
        raise Malformed
    return name.strip()


def read_string(reader: Reader, write: Write, quote: str) -> Parse[None]:
    """From after its first `quote`. It writes the string itself, with its escapes undone."""
    markers = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    while (found := (yield from reader.until(markers, write))) == "\\":
        letter = yield from reader.run(_ESCAPE)
        digits = (yield from reader.run(_HEX)) if letter == "u" else ""
        if len(digits) < 4:
            write(_ESCAPES.get(letter, f"\\{letter}{digits}"))
            continue
        if 0xD800 <= int(digits, 16) < 0xDC00 and (yield from reader.take("\\u")):
            digits += yield from reader.run(_HEX)  # The second half of a surrogate pair.
        write(bytes.fromhex(digits[: len(digits) // 4 * 4]).decode("utf-16-be", "replace"))
    if found == END:
        raise Malformed


def converted(text: str, schema: Schema) -> str:
    """The JSON for all of `text`, or Malformed."""
    pieces: list[str] = []
    converter = _Converter(pieces.append, schema)
    converter.feed(text + END)
    return "".join(pieces)


def typed(text: str, schema: Schema, python: bool = False) -> str:
    """The JSON for a value that stood with no quotes. With `python`, null is spelled None."""
    word, textual = text.strip(), schema.allows("string")
    if textual and (word != text or schema.lists(text)):
        return quoted(text)
    word = _PYTHON.get(word, word) if python or not textual else word
    kind = _kind(word)
    if kind == "number" and not textual and not schema.allows(kind):
        return re.sub(r"\.0+$", "", word)
    if not textual and word.startswith(("{", "[")):
        with suppress(Malformed):
            return converted(word, schema)
    fits = kind not in ("", "string") and (schema.allows(kind) or not textual)
    return word if fits else quoted(text)


class Unquoted:
    """Takes a value that stands between tags, piece by piece, and writes its JSON as early as
    its type is sure."""

    def __init__(self, write: Write, schema: Schema, python: bool):
        self._write, self._schema, self._python = write, schema, python
        self._held, self._is_string = "", False
        self._converter: _Converter | None = None

    def feed(self, piece: str) -> None:
        if not (self._is_string or self._converter):
            self._held += piece
            self._decide()
            piece = self._held
        if self._is_string:
            self._write(quoted(piece)[1:-1])
        elif self._converter:
            self._converter.feed(piece)

    def close(self) -> None:
        if self._converter:
            self._converter.feed(END)
        else:
            self._write('"' if self._is_string else typed(self._held, self._schema, self._python))

    def _decide(self) -> None:
        schema, first = self._schema, self._held[:SHORT].lstrip()[:1]
        if len(self._held) <= SHORT and schema.kinds != {"string"}:
            return
        container = schema.allows({"{": "object", "[": "array"}.get(first, ""))
        number = first in "-0123456789" and schema.allows("integer")
        if container and not schema.allows("string"):
            self._converter = _Converter(self._write, schema)
        elif not (container or number):
            self._is_string = True
            self._write('"')


class _Converter:
    """One value in a text of its own, which is fed with END at last."""

    def __init__(self, write: Write, schema: Schema):
        self._reader = Reader()
        self._parse = self._read(write, schema)

    def feed(self, piece: str) -> None:
        self._reader.text += piece
        next(self._parse, None)

    def _read(self, write: Write, schema: Schema) -> Parse[None]:
        yield from read_value(self._reader, write, schema)
        yield from self._reader.expect(END)


def _kind(word: str) -> str:
    """Of the JSON value that `word` is. Empty if it is none, or one that Python can't hold."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(number)
        return value

    try:
        return kind_of(json.loads(word, parse_float=finite, parse_constant=finite))
    except (ValueError, RecursionError):
        return ""

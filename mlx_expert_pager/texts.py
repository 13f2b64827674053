"""Text and prompt files, as people's editors and shells save them. Only what is needed is read."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .errors import UsageError

PROMPTS, MAX_TOKENS = 4, 64  # To calibrate with: for each task, and of each reply.
TOKEN_CHARACTERS = 32  # Text never averages more for a token, so no more need be read.
MAX_ENTRY = 2**20  # Characters of one prompt in a file. A longer line of plain text is cut.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FIELDS = ("prompt", "text", "content", "instruction", "question", "input")


class TextReader:
    """UTF-8, or what a byte-order mark names. Line ends come out as `\\n`."""

    def __init__(self, stream: IO[bytes], name: str):
        buffered: Any = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
        start = buffered.peek(4)
        encoding = next((named for mark, named in _MARKS if start.startswith(mark)), "utf-8-sig")
        self._text, self._name = io.TextIOWrapper(buffered, encoding), name

    def read(self, limit: int, one_line: bool = False) -> str:
        """At most `limit` characters."""
        try:
            text = (self._text.readline if one_line else self._text.read)(limit)
        except UnicodeError as error:
            cut = "unexpected end" in str(error) or "truncated" in str(error)
            cause = "ends in the middle of a character" if cut else "is not UTF-8 text"
            raise UsageError(f"{self._name} {cause}. Save it, uncut, as UTF-8.") from error
        if "\0" in text:
            raise UsageError(f"{self._name} is not text. Save it as UTF-8.")
        return text

    def lines(self, limit: int) -> Iterator[str]:
        """Of a line longer than `limit`, only so many characters."""
        while line := self.read(limit, one_line=True):
            rest = line
            while len(rest) == limit and not rest.endswith("\n"):
                rest = self.read(limit, one_line=True)
            yield line


def longest(context: int | None) -> int:
    """No text of more characters fits the context. A server may not know its context yet."""
    return TOKEN_CHARACTERS * (context or 2**18)


def tidy(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, tokens: int) -> str:
    """Enough of its start for so many tokens."""
    with path.expanduser().open("rb") as file:
        return TextReader(file, str(path)).read(TOKEN_CHARACTERS * tokens)


def read_prompts(path: Path) -> Iterator[tuple[str | None, str]]:
    """(task, prompt) pairs: a prompt on each line of text, or JSON Lines, or a JSON list."""
    found = False
    with path.expanduser().open("rb") as file:
        reader = TextReader(file, str(path))
        start = reader.read(MAX_ENTRY)
        first = start.lstrip(" \t\n\ufeff").partition("\n")[0]
        if path.suffix.lower() in (".jsonl", ".json", ".ndjson") or _is_json(first):
            entries = _json_entries(reader, start, path)
            prompts = (_prompt(entry, f"{path}, line {line},") for line, entry in entries)
        else:
            prompts = ((None, line.strip().lstrip("\ufeff")) for line in _lines(reader, start))
        for task, prompt in prompts:
            if prompt.strip():
                found = True
                yield task, prompt
    if not found:
        raise UsageError(f"{path} holds no prompts. Write one on each line.")


def _lines(reader: TextReader, start: str) -> Iterator[str]:
    *complete, unfinished = start.split("\n")
    rest = reader.lines(MAX_ENTRY)
    yield from complete
    yield unfinished + next(rest, "")
    yield from rest


def _is_json(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _json_entries(reader: TextReader, text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each value with its line, whether they stand in a list, on lines, or over several."""
    at, line, decoder = 0, 1, json.JSONDecoder()
    while True:
        if len(text) - at < MAX_ENTRY and (more := reader.read(MAX_ENTRY)):
            text, at = text[at:] + more, 0
        if at == len(text):
            return
        end = at + 1
        if text[at] not in " \t\n,[]\ufeff":
            try:
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                raise UsageError(
                    f"{path}, line {line}, is not valid JSON, or is over {MAX_ENTRY} characters "
                    "long. Mend or remove it."
                ) from error
            yield line, value
        line, at = line + text.count("\n", at, end), end


def _prompt(entry: Any, where: str) -> tuple[str | None, str]:
    if isinstance(entry, str):
        return None, entry
    if isinstance(entry, dict):
        entry = {key.strip().lower(): value for key, value in entry.items()}
        values = [entry.get(field) for field in _FIELDS]
        if isinstance(messages := entry.get("messages"), list):
            asked = [m for m in messages if isinstance(m, dict) and m.get("role") == "user"]
            values += [message.get("content") for message in reversed(asked)]
        for value in values:
            if isinstance(value, str):
                return str(entry.get("task") or "").strip() or None, value
    raise UsageError(f'{where} has no prompt. Write it as {{"prompt": "...", "task": "code"}}.')

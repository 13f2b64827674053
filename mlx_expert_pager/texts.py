"""Text and prompt files, as people's editors and shells save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from .errors import UsageError

PROMPTS, MAX_TOKENS = 4, 64  # To calibrate with: for each task, and of each reply.
MAX_BYTES = 64 * 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FIELDS = ("prompt", "text", "content", "instruction", "question", "input")


def decode(data: bytes, name: str) -> str:
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB. Use a part of it.")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UsageError(f"{name} is not text. Save it as UTF-8.")
    return tidy(text)


def tidy(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    with path.expanduser().open("rb") as file:
        return decode(file.read(MAX_BYTES + 1), str(path))


def read_prompts(path: Path) -> list[tuple[str | None, str]]:
    """(task, prompt) pairs: a prompt on each line of text, or JSON Lines, or a JSON list."""
    text = read_text(path)
    lines = [line.strip().lstrip("\ufeff") for line in text.split("\n")]
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".json", ".ndjson") or _is_json(next(filter(None, lines), "")):
        prompts = [
            _prompt(entry, f"{path}, line {n},") for n, entry in _entries(path, "\n".join(lines))
        ]
    else:
        prompts = [(None, line) for line in lines]
    if not (prompts := [(task, prompt) for task, prompt in prompts if prompt.strip()]):
        raise UsageError(f"{path} holds no prompts. Write one on each line.")
    return prompts


def _is_json(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _entries(path: Path, text: str) -> list[tuple[int, Any]]:
    """Also takes objects that span lines, and commas after them."""
    entries, at, line, counted = list[tuple[int, Any]](), 0, 1, 0
    while True:
        while at < len(text) and text[at] in " \t\n,":
            at += 1
        if at == len(text):
            return entries
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = json.JSONDecoder().raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{path}, line {line}, is not valid JSON. Mend or remove it."
            ) from error
        entries += [(line, item) for item in (value if isinstance(value, list) else [value])]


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

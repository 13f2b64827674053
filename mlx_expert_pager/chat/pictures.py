"""A prompt's pictures: which of them can be shown, and the tokens that stand for them."""

import hashlib
from collections.abc import Callable
from typing import Protocol

import numpy as np

from shard_tools import report

from ..errors import UsageError
from ..pictures import FIRST_PICTURE_ID, MARK, MAX_PICTURES, Picture, Placed
from .messages import Message, left_out


class Sight(Protocol):
    """How a model takes pictures. The rest is asked for only if there is no `problem`."""

    @property
    def problem(self) -> str | None: ...
    @property
    def identity(self) -> str: ...
    @property
    def markers(self) -> tuple[int, int]: ...
    def place(self, picture: Picture, start: int) -> Placed: ...


def pictures_in(messages: list[Message]) -> list[Picture]:
    return [picture for message in messages for picture in message.get("images", ())]


def showable(messages: list[Message], sight: Sight) -> list[Message]:
    """A picture that can't be shown is refused if it comes with the question that is being asked.
    Any other gives way to a note, since the caller may have no way to take it out."""
    if not (count := len(pictures_in(messages))):
        return messages
    if count > MAX_PICTURES and not sight.problem:
        raise UsageError(
            f"There are {count} pictures, and a conversation may have {MAX_PICTURES}. Send fewer, "
            "or start a new conversation."
        )
    answered = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
    shown = list(messages)
    for index, message in enumerate(messages):
        for picture in message.get("images", ()):
            if not (problem := sight.problem or picture.damage()):
                continue
            if index > answered and message["role"] == "user":
                raise UsageError(problem)
            (report.warn if index > answered else report.inform)(
                f"A picture is left out. {problem}"
            )
            content = shown[index]["content"].replace(picture.mark, left_out(problem))
            others = [other for other in shown[index]["images"] if other != picture]
            shown[index] = message | {"content": content, "images": others}
    return shown


def tokens_with(
    pictures: list[Picture], text: str, encode: Callable[[str], list[int]], sight: Sight
) -> tuple[list[int], list[Placed]]:
    """The text's tokens, with each picture's in place of its mark."""
    left = {picture.digest: list[Picture]() for picture in pictures}
    for picture in pictures:  # Each stands once. Any further mark is only text.
        left[picture.digest].append(picture)
    tokens, placed, at = list[int](), [], 0
    for mark in MARK.finditer(text) if pictures else ():
        if same := left.get(mark[1]):
            tokens += [*encode(text[at : mark.start()]), sight.markers[0]]
            placed.append(sight.place(same.pop(), len(tokens)))
            tokens += [*_ids(placed[-1], sight.identity), sight.markers[1]]
            at = mark.end()
    return tokens + encode(text[at:]), placed


def _ids(placed: Placed, identity: str) -> list[int]:
    """They lie beyond any vocabulary and follow from the picture, so whatever compares tokens, as
    the prefix cache does, tells pictures apart."""
    seed = f"{identity} {placed.picture.digest} {placed.grid.rows} {placed.grid.columns}".encode()
    words = np.frombuffer(hashlib.shake_128(seed).digest(4 * placed.grid.tokens), "<u4")
    return (FIRST_PICTURE_ID + words % FIRST_PICTURE_ID).tolist()

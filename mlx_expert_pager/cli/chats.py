"""Listing, finding and deleting the conversations that the chat has kept."""

from datetime import datetime
from typing import TYPE_CHECKING

import click

from ..errors import UsageError
from ..pictures import without_marks
from ..storage import inventory
from ..storage.chats import KeptChat, kept_chats
from .display import show_table

if TYPE_CHECKING:
    from .interactive.keyboard import History

TITLE = 50  # Characters of the first message that a list shows.


def find(number: str | None) -> KeptChat:
    """With no number, the latest."""
    kept = kept_chats()
    if number is None and not kept:
        raise UsageError("There is no conversation to continue. Leave out --continue.")
    for chat in kept:
        if number in (None, str(chat.number)):
            return chat
    raise UsageError(f"No conversation has the number {number!r}. `mep chats` lists them.")


def delete(chat: KeptChat, history: "History") -> None:
    """Its lines in the keyboard's history go too, and any model's prompt cache that holds it."""
    history.forget([*chat.typed, *_questions(chat)])
    names = [name for source in chat.cached_by for name in inventory.names_of(source)]
    for item in inventory.items() if names else ():
        if item.kind == "prompts" and item.belongs_to(names):
            item.remove()
    chat.remove()


def title(chat: KeptChat) -> str:
    text = " ".join(without_marks(next(iter(_questions(chat)), "")).split())
    return text if len(text) <= TITLE else text[: TITLE - 1] + "…"


def show_list() -> None:
    def row(chat: KeptChat) -> tuple[object, ...]:
        when = f"{datetime.fromtimestamp(chat.modified):%Y-%m-%d %H:%M}"
        return chat.number, when, chat.model, len(chat.dropped + chat.messages), title(chat)

    if kept := kept_chats():
        show_table(("number", "last used", "model", "messages", "first message"), [*map(row, kept)])
    else:
        click.echo("No conversations are kept.")


def _questions(chat: KeptChat) -> list[str]:
    return [m["content"] for m in chat.dropped + chat.messages if m["role"] == "user"]

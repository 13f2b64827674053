"""The interactive chat."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console

from shard_tools.report import size

from ... import texts
from ...chat.messages import check_messages, first_turn, given_messages, storable
from ...chat.request import EFFORTS
from ...errors import PagerError, UsageError, translated
from ...options import NO_ADAPTER
from ...pictures import Picture, without_marks
from ...placement.classifier import check_task
from ...settings import Values, layered
from ...storage.chats import KeptChat
from .. import (
    chats,
    default_model,
    markdown,  # noqa: F401  A budget counts what is imported before the load.
)
from ..display import display, show_table
from ..remote import ServedConversation
from ..replies import ReplyStream, summary, write_reply
from . import keyboard
from .attachments import take_pictures, typed_path
from .expert_map import draw_map
from .typeahead import Draft, Typeahead

if TYPE_CHECKING:
    from ...api.session import Conversation, Session

HELP = {
    "/help": "this list",
    "/image FILE": "add a picture to the next message; or drag its file into the message",
    "/system [TEXT|off]": "show, set or remove the system prompt",
    "/think [on|off|EFFORT]": "show or set whether the model reasons, or how hard; auto undoes it",
    "/retry": "answer the last message again",
    "/new": "start another conversation, and keep this one",
    "/chats": "list the conversations that are kept",
    "/resume NUMBER": "go on with one of them",
    "/clear": "delete this conversation and what you typed in it; so does /reset",
    "/save FILE": "save the conversation, so that it resumes without a wait",
    "/load FILE": "resume a saved conversation",
    "/budget [SIZE]": "show or change how much memory mep may use",
    "/stats": "how much was read, and the peak of memory",
    "/map": "draw which experts are in memory",
    "/task [NAME]": "show or set the kind of work; auto guesses it from each message",
    "/adapter [NAME|none]": "show or set the LoRA adapter; auto lets the task choose",
    "/bye": "leave; so do /exit and Ctrl-D",
}
KEYS = {
    "Alt-Enter": 'start a new line; so does \\ before Enter, and Enter between """ and """',
    "Ctrl-C": "stop a reply",
}
BIAS_HINT = (
    "Replies are waiting for the disk. `--router-bias auto` reads less, and changes them a little. "
    "`--router-bias off` hides this note."
)
_THINKING = {"on": True, "off": False, "auto": None}


class Chat:
    """Owns the conversation, its settings, and the record of it that is kept on disk."""

    def __init__(self, model: "Session | ServedConversation", request: Values, kept: KeptChat):
        """`kept` has no messages yet."""
        self._model, self._request, self._kept = model, request, kept
        self._cached_by = kept.cached_by
        self._conversation: Conversation | ServedConversation = model
        self._pictures: list[Picture] = []  # For the next message.
        self._unanswered: tuple[str, list[Picture]] | None = None  # It never got a reply.
        self._mentioned_bias = False
        self._history, self._typeahead = keyboard.History(), Typeahead(self._read_ahead)

    def run(self, earlier: KeptChat | None = None) -> None:
        display().say(f"{self._banner()} /help lists commands.")
        if earlier:
            self._resume(earlier, self._kept.options.get("system"))
        if at_a_terminal := keyboard.at_a_terminal():
            names = [usage.split()[0] for usage in HELP]
            read = keyboard.from_terminal(names, self._history, self._on_typing)
        else:
            read = keyboard.from_pipe(texts.longest(self._model.context))
        try:
            self._converse(read, at_a_terminal)
        finally:
            self._typeahead.finish(useful=False)
            if self._kept.is_current and (lines := self._history.take_new()):
                self._kept.typed += lines  # So that deleting the conversation finds these too.
                self._kept.save()

    def _converse(self, read: Callable[[], str], at_a_terminal: bool) -> None:
        while True:
            try:
                with (
                    display().without_progress(),
                    self._typeahead.running() if at_a_terminal else nullcontext(),
                ):
                    line = _tidy(read())
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            if line.lower().partition(" ")[0] in ("/bye", "/exit", "/quit"):
                return
            try:
                with translated():
                    self._handle(line)
            except KeyboardInterrupt:
                continue
            except PagerError as error:
                display().say(f"Error: {error}", "red")

    def _banner(self) -> str:
        if isinstance(model := self._model, ServedConversation):
            return f"Chatting with {model.name}."
        fit = _experts_in_memory(model)
        return f"{model.name}: {fit}, and a conversation may have {model.context:,} tokens."

    def _handle(self, line: str) -> None:
        word, *argument = ("/help" if line == "/?" else line).split(maxsplit=1) or [""]
        self._typeahead.finish(useful=not _is_command(word))
        if _is_command(word):
            command = getattr(self, f"do_{word[1:].lower()}", None)
            if command is None:
                raise UsageError(f"There is no command {word}. /help lists them.")
            command("".join(argument))
        elif line:
            text, dragged = take_pictures(line)
            pictures, self._pictures = [*self._pictures, *dragged], []
            for picture in dragged:
                display().say(f"Added the picture {picture.name}.")
            self._answer(text, pictures)

    def _answer(self, text: str, pictures: list[Picture]) -> None:
        self._unanswered, before = (text, pictures), self._conversation.messages
        stream = self._conversation.stream(text, images=pictures, **self._request)
        try:
            write_reply(stream, as_markdown=True)
        except KeyboardInterrupt:
            stream.close()
        reply = stream.result()
        if self._conversation.messages != before:
            oldest = before[first_turn(before) :][: reply.dropped_messages]
            self._kept.dropped += storable(oldest)
            self._unanswered = None
            self._keep()
        display().say(summary(reply))
        if self._mentioned_bias or isinstance(self._model, ServedConversation):
            return
        if self._model.runtime.bias_would_help:
            self._mentioned_bias = True
            display().say(BIAS_HINT)

    def _on_typing(self, text: str) -> None:
        if text == "/" or _is_command(text):
            text = ""
        # A space shows that the word before it is finished.
        self._typeahead.typed(_tidy(keyboard.so_far(text)) + " " * text.endswith(" "))

    def _read_ahead(self, draft: Draft) -> ReplyStream:
        """Nothing of it reaches the disk, since it may never be sent."""
        question = given_messages(draft.text.rstrip(), self._pictures)
        messages = [*self._conversation.messages, *question]
        how = {"prefill_only": True, "store": False, "unfinished": not draft.whole}
        return self._conversation.stream(messages, **self._request | how)

    def _keep(self) -> None:
        """After every change, so that a closed terminal loses nothing."""
        if first_turn(messages := self._conversation.messages) < len(messages):
            self._kept.messages = storable(messages)
            self._kept.typed += self._history.take_new()
            self._kept.save()

    def _set_options(self, **options: Any) -> None:
        """They come back when the conversation is resumed."""
        self._kept.options = layered(layered(self._kept.options, options) | options)
        self._keep()

    def _begin(self, kept: KeptChat | None = None) -> None:
        """From here on it is another conversation, with this chat's model and settings."""
        kept, now = kept or KeptChat("", {}), self._kept
        cached_by = sorted({*kept.cached_by, *self._cached_by})
        self._kept = replace(kept, model=now.model, options=now.options, cached_by=cached_by)
        self._unanswered, self._pictures = None, []

    def _resume(self, kept: KeptChat, system: str | None = None) -> None:
        self._conversation.messages = messages = check_messages(kept.messages)
        self._begin(kept)
        if system is not None:
            self._set_system(system)
        display().say(f"Continuing a conversation of {len(messages)} messages. It ended:")
        display().write(without_marks(messages[-1]["content"]), markdown=True)
        display().end_reply(False)

    def _system(self) -> str | None:
        first = self._conversation.messages[:1]
        return next((m["content"] for m in first if m["role"] == "system"), None)

    def _set_system(self, text: str | None) -> None:
        rest = self._conversation.messages[self._system() is not None :]
        first = check_messages([{"role": "system", "content": text}]) if text else []
        self._conversation.messages = first + rest

    def _session(self, command: str) -> "Session":
        if isinstance(self._model, ServedConversation):
            raise UsageError(
                f"The model runs in the server, so {command} is not available. `mep ps` shows its "
                "memory, and `mep chat --no-server` loads it here."
            )
        return self._model

    def do_help(self, _: str) -> None:
        show_table(None, [*HELP.items(), *KEYS.items()])

    def do_image(self, file: str) -> None:
        question, pictures = take_pictures(file)
        self._pictures += (pictures := pictures or [Picture.open(typed_path(file))])
        names = ", ".join(picture.name for picture in pictures)
        if question and question != file:
            return self._handle(question)
        display().say(f"{names} will go with your next message.")

    def do_system(self, text: str) -> None:
        if text:
            self._set_system(system := "" if text.lower() == "off" else text)
            self._set_options(system=system)
        display().write(f"System prompt: {self._system() or 'none'}\n")

    def do_think(self, given: str) -> None:
        if (level := given.lower()) and level not in (*_THINKING, *EFFORTS):
            raise UsageError(f"/think takes {', '.join((*_THINKING, *EFFORTS))}.")
        if level:
            effort = level if level in EFFORTS else None
            self._request |= (
                chosen := {"thinking": _THINKING.get(level), "reasoning_effort": effort}
            )
            self._set_options(**chosen)
        names = {value: name for name, value in _THINKING.items()}
        now = self._request.get("reasoning_effort") or names[self._request.get("thinking")]
        has_none = (
            not isinstance(self._model, ServedConversation) and not self._model.prompts.reasons
        )
        click.echo(f"Thinking: {now}" + ". This model has none." * has_none)

    def do_retry(self, _: str) -> None:
        if self._unanswered:
            return self._answer(*self._unanswered)
        before = self._conversation.messages
        if not (asked := [i for i, message in enumerate(before) if message["role"] == "user"]):
            raise UsageError("There is no message to answer again.")
        self._conversation.messages, question = before[: asked[-1]], before[asked[-1]]
        try:
            self._answer(without_marks(question["content"], ""), question.get("images", []))
        finally:
            if self._unanswered:  # No new reply came, so the old one stands.
                self._conversation.messages, self._unanswered = before, None

    def do_new(self, _: str) -> None:
        self._keep()
        self._conversation.reset()
        self._begin()
        click.echo("This is a new conversation. /chats lists the earlier ones.")

    def do_chats(self, _: str) -> None:
        chats.show_list()

    def do_resume(self, number: str) -> None:
        self._resume(chats.find(number))
        self._kept.options = self._kept.options | {"system": self._system() or ""}

    def do_clear(self, _: str) -> None:
        self._kept.typed += self._history.take_new()
        if self._cached_by and not isinstance(self._model, ServedConversation):
            self._model.rest()  # What it has yet to write would bring the conversation back.
        chats.delete(self._kept, self._history)
        self._conversation.reset()
        self._begin()
        click.echo("The conversation is forgotten.")

    do_reset = do_clear

    def do_save(self, file: str) -> None:
        self._conversation.save(path := typed_path(file))
        click.echo(f"Saved to {path}.")

    def do_load(self, file: str) -> None:
        self._conversation = self._model.resume(typed_path(file))
        self._begin()
        self._set_options(system=self._system() or "")
        click.echo(f"Resumed {len(self._conversation.messages)} messages.")

    def do_stats(self, _: str) -> None:
        session = self._session("/stats")
        s, budget = session.stats(), session.budget
        rows = [
            ("experts that fit in memory", f"{s.resident_fraction:.1%}"),
            ("found in memory", f"{s.hits:,} ({s.hit_rate:.1%})"),
            (
                "read when needed",
                f"{s.misses:,}, of which {s.foreseen:,} were already on their way",
            ),
            ("read ahead of need", f"{s.prefetched:,}"),
            ("read from disk", size(s.bytes_read)),
            ("downloaded", size(s.bytes_fetched)),
            ("peak memory", size(s.peak_memory_bytes) + (f" of {size(budget)}" if budget else "")),
        ]
        if s.biased_choices:
            rows.append(("changed by --router-bias", f"{s.changed_fraction:.1%} of choices"))
        show_table(None, rows)

    def do_map(self, _: str) -> None:
        console = Console(highlight=False)
        console.print(draw_map(self._session("/map").expert_map(), console.width))

    def do_task(self, name: str) -> None:
        if name:
            self._model.set_task(check_task(name))
            self._set_options(task=self._model.task)
        click.echo(f"Task: {self._model.task or 'auto'}")

    def do_adapter(self, name: str) -> None:
        if name and name not in (choices := [*self._model.adapters, NO_ADAPTER, "auto"]):
            raise UsageError(f"/adapter takes {', '.join(choices)}. --adapter loads more.")
        if name:
            self._request["adapter"] = name if name in choices[:-1] else None
            self._set_options(adapter=self._request["adapter"])
        click.echo(f"Adapter: {self._request.get('adapter') or 'auto'}")

    def do_budget(self, budget: str) -> None:
        session = self._session("/budget")
        if budget:
            session.set_budget(budget)
            self._set_options(budget=budget)
            default_model.remember_budget(budget)
        now = size(session.budget) if session.budget else "none"
        click.echo(f"Budget: {now}. Now {_experts_in_memory(session)}.")


def _experts_in_memory(session: "Session") -> str:
    return f"{session.stats().resident_fraction:.0%} of the model's experts fit in memory"


def _is_command(line: str) -> bool:
    """A path such as /etc/hosts starts a message."""
    return bool(re.match(r"\s*/[^\W\d_]+(\s|$)", line))


def _tidy(typed: str) -> str:
    line = texts.tidy(typed).rstrip()
    return line.lstrip("\n" if "\n" in line else None)  # Code keeps its indentation.

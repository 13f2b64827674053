"""The interactive chat."""

import json
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from shard_tools.files import data_home, read_state, replacing, saving
from shard_tools.report import size

from ... import texts
from ...api.conversation import Conversation
from ...api.session import Session
from ...api.stream import Stream
from ...chat.messages import Message, check_messages
from ...chat.replies import Reply
from ...chat.request import EFFORTS
from ...errors import PagerError, UsageError
from ...options import NO_ADAPTER
from ...placement.classifier import GENERAL
from .. import markdown  # noqa: F401  A budget counts what is imported before the load.
from ..display import display, show_table
from . import keyboard
from .expert_map import draw_map

HELP = {
    "/help": "this list",
    "/system [TEXT|off]": "show, set or remove the system prompt",
    "/think [on|off|EFFORT]": "show or set whether the model reasons, or how hard; auto undoes it",
    "/retry": "answer the last message again",
    "/clear": "forget the conversation, but not the system prompt; so does /reset",
    "/stats": "counters since the model loaded",
    "/map": "which experts are hot, resident, on disk or remote",
    "/task [NAME]": "show or set the task; auto lets the classifier choose",
    "/adapter [NAME|none]": "show or set the adapter; auto lets the task choose",
    "/budget [SIZE]": "show or change the budget",
    "/save FILE": "save the conversation with its cache",
    "/load FILE": "resume a saved conversation",
    "/bye": "leave; so do /exit and Ctrl-D",
}
KEYS = {
    "Alt-Enter": 'start a new line; so does \\ before Enter, and Enter between """ and """',
    "Ctrl-C": "stop a reply",
}
LAST = "last-chat.json"


def last_conversation() -> dict[str, Any]:
    """Its `messages`, with the model as `default_model` notes it."""
    state = read_state(data_home() / LAST) or {}
    try:
        return state | {"messages": check_messages(state.get("messages"))}
    except UsageError:
        raise UsageError("There is no conversation to continue. Leave out --continue.") from None


def write_reply(stream: Stream, as_markdown: bool = False) -> Reply:
    screen, thinking = display(), False
    try:
        for chunk in stream:
            screen.write(chunk.reasoning, reasoning=True)
            if thinking and chunk.text:
                screen.write("\n\n", reasoning=True)
            thinking = bool(chunk.reasoning or thinking) and not chunk.text
            screen.write(chunk.text, markdown=as_markdown)
    finally:
        screen.end_reply(thinking)
    return stream.result()


def summary(reply: Reply) -> str:
    s = reply.stats
    parts = [
        f"{s.decode_tps:.1f} tokens/s",
        f"prompt {s.prompt_tokens} ({s.cached_tokens} reused)",
        f"{s.hit_rate:.0%} hits",
        f"peak {size(s.peak_memory_bytes)}",
        s.task,
    ]
    parts += [f"fetched {size(s.bytes_fetched)}"] * bool(s.bytes_fetched)
    parts += {"cancelled": ["stopped"], "length": ["cut off at the limit"]}.get(
        reply.finish_reason, []
    )
    return " · ".join(parts)


class Chat:
    """Owns the conversation and its settings. `model` is noted beside what `--continue` reads."""

    def __init__(self, session: Session, request: dict[str, Any], model: dict[str, Any]):
        self.session, self.request, self._model = session, request, model
        self.conversation: Conversation = session
        self._warming: str | None = None
        self._unanswered: str | None = None  # The last message, if it never got a reply.

    def run(self, earlier: list[Message]) -> None:
        names, longest = [n.split()[0] for n in HELP], texts.TOKEN_CHARACTERS * self.session.context
        read = keyboard.reader(names, longest, self._typed)
        fraction = self.session.stats().resident_fraction
        display().say(
            f"{self.session.name}: {fraction:.0%} of experts have slots, context "
            f"{self.session.context}. /help lists commands."
        )
        if earlier:
            self._resume(earlier)
        while True:
            try:
                line = texts.tidy(read()).rstrip()
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            line = line.lstrip("\n" if "\n" in line else None)  # Code keeps its indentation.
            if line.lower().partition(" ")[0] in ("/bye", "/exit", "/quit"):
                return
            try:
                self._handle(line)
            except KeyboardInterrupt:
                continue
            except PagerError as error:
                display().say(f"Error: {error}", "red")

    def _resume(self, earlier: list[Message]) -> None:
        system = self._system()  # One that was just given replaces the old.
        self.conversation.messages = earlier
        if system:
            self._set_system(system)
        display().say(f"Continuing a conversation of {len(earlier)} messages. It ended:")
        display().write(earlier[-1]["content"], markdown=True)
        display().end_reply(False)

    def _handle(self, line: str) -> None:
        word, *argument = ("/help" if line == "/?" else line).split(maxsplit=1) or [""]
        # A path such as /etc/hosts starts a message, not a command.
        if word.startswith("/") and word[1:].isalpha():
            command = getattr(self, f"do_{word[1:].lower()}", None)
            if command is None:
                raise UsageError(f"There is no command {word}. /help lists them.")
            command("".join(argument))
        elif line:
            self._answer(line)

    def _answer(self, text: str) -> None:
        self._unanswered, self._warming = text, None
        stream = self.conversation.stream(text, **self.request)
        try:
            write_reply(stream, as_markdown=True)
        except KeyboardInterrupt:
            stream.close()
        if (reply := stream.result()).tokens:
            self._unanswered = None
            self._keep()
        display().say(summary(reply))

    def _keep(self) -> None:
        """After every change, so that a closed terminal loses nothing."""
        state = self._model | {"messages": self.conversation.messages}
        with saving("The conversation"), replacing(data_home() / LAST) as temporary:
            temporary.touch(0o600)  # What people type is theirs alone.
            temporary.write_text(json.dumps(state))

    def _system(self) -> str | None:
        return next(
            (m["content"] for m in self.conversation.messages[:1] if m["role"] == "system"), None
        )

    def _set_system(self, text: str | None) -> None:
        rest = self.conversation.messages[self._system() is not None :]
        first = check_messages([{"role": "system", "content": text}]) if text else []
        self.conversation.messages = first + rest

    def _typed(self, text: str) -> None:
        if text.endswith(" ") and not text.startswith("/") and not self.session.task:
            task = self.session.classify(text)
            if task not in (GENERAL, self._warming):
                self._warming = task
                self.session.prefetch(task)

    def do_help(self, _: str) -> None:
        show_table(None, [*HELP.items(), *KEYS.items()])

    def do_system(self, text: str) -> None:
        if text:
            self._set_system(None if text.lower() == "off" else text)
            if any(message["role"] == "user" for message in self.conversation.messages):
                self._keep()
        display().write(f"System prompt: {self._system() or 'none'}\n")

    def do_think(self, given: str) -> None:
        switches = {"on": True, "off": False, "auto": None}
        if (level := given.lower()) and level not in (*switches, *EFFORTS):
            raise UsageError(f"/think takes {', '.join((*switches, *EFFORTS))}.")
        if level:
            self.request["thinking"] = switches.get(level)
            self.request["reasoning_effort"] = level if level in EFFORTS else None
        names = {value: name for name, value in switches.items()}
        now = self.request.get("reasoning_effort") or names[self.request.get("thinking")]
        click.echo(
            f"Thinking: {now}" + ("" if self.session.prompts.reasons else ". This model has none.")
        )

    def do_retry(self, _: str) -> None:
        if self._unanswered:
            return self._answer(self._unanswered)
        before = self.conversation.messages
        if not (asked := [i for i, message in enumerate(before) if message["role"] == "user"]):
            raise UsageError("There is no message to answer again.")
        self.conversation.messages = before[: asked[-1]]
        try:
            self._answer(before[asked[-1]]["content"])
        finally:
            if self._unanswered:  # No new reply came, so the old one stands.
                self.conversation.messages, self._unanswered = before, None

    def do_stats(self, _: str) -> None:
        s, budget = self.session.stats(), self.session.budget
        rows = [
            ("hits", f"{s.hits} ({s.hit_rate:.1%})"),
            ("misses", f"{s.misses}, of which {s.foreseen} were already being read"),
            ("prefetched", s.prefetched),
            ("read", size(s.bytes_read)),
            ("fetched", size(s.bytes_fetched)),
            ("resident", f"{s.resident_fraction:.1%} of experts"),
            ("peak memory", size(s.peak_memory_bytes) + (f" of {size(budget)}" if budget else "")),
        ]
        show_table(None, rows)

    def do_map(self, _: str) -> None:
        console = Console(highlight=False)
        console.print(draw_map(self.session.expert_map(), console.width))

    def do_task(self, name: str) -> None:
        if name:
            self.session.set_task(name)
        click.echo(f"Task: {self.session.task or 'auto'}")

    def do_adapter(self, name: str) -> None:
        if name and name not in (choices := [*self.session.adapters, NO_ADAPTER, "auto"]):
            raise UsageError(f"/adapter takes {', '.join(choices)}. --adapter loads more.")
        if name:
            self.request["adapter"] = name if name in choices[:-1] else None
        click.echo(f"Adapter: {self.request.get('adapter') or 'auto'}")

    def do_budget(self, budget: str) -> None:
        if budget:
            self.session.set_budget(budget)
        now, fraction = self.session.budget, self.session.stats().resident_fraction
        click.echo(f"Budget: {size(now) if now else 'none'}. {fraction:.0%} of experts have slots.")

    def do_save(self, file: str) -> None:
        self.conversation.save(_path(file))
        click.echo(f"Saved to {_path(file)}.")

    def do_load(self, file: str) -> None:
        self.conversation = self.session.resume(_path(file))
        self._unanswered = None
        self._keep()
        click.echo(f"Resumed {len(self.conversation.messages)} messages.")

    def do_clear(self, _: str) -> None:
        self.conversation.reset()
        self._unanswered = None
        with saving("The conversation"):
            (data_home() / LAST).unlink(missing_ok=True)
        click.echo("The conversation is forgotten.")

    do_reset = do_clear


def _path(file: str) -> Path:
    if not file:
        raise UsageError("Name a file after the command.")
    return Path(file.strip("'\"")).expanduser()

"""chat, run and chats."""

import sys
from typing import TYPE_CHECKING, Any

import click

from ... import texts
from ...errors import UsageError
from .. import flags, sampling
from ..command import command
from ..display import display, show_json

if TYPE_CHECKING:
    from ...settings import ModelSettings
    from ..default_model import Setup
    from ..remote import Server

_no_server = click.option(
    "--no-server", is_flag=True, help="Load the model here, even if a server is running."
)


@command(
    first=("budget", "system", "latest", "number"),
    sections={"Memory": ("no_server",)},
    resolves=False,
)
@click.argument("model", required=False)
@flags.generating()
@sampling.flags
@click.option("-c", "--continue", "latest", is_flag=True, help="Resume the last conversation.")
@click.option(
    "-r", "--resume", "number", metavar="NUMBER", help="Resume one that `mep chats` lists."
)
@_no_server
def chat(
    model: str | None, latest: bool, number: str | None, no_server: bool, **options: Any
) -> None:
    """Chat with a model. Without MODEL, the last one as it was set up, or one that fits."""
    from ...options import Options
    from ...storage.chats import KeptChat
    from .. import chats, default_model
    from ..opening import opened

    typed, server = flags.given(options), _server(no_server, options)
    earlier = chats.find(number) if latest or number else None
    if model is None and earlier:
        setup = default_model.Setup(earlier.model, earlier.options, earlier.modified)
        model, typed = default_model.again(setup, typed)
    elif model is None:
        model, typed = default_model.again(_or_the_servers(default_model.last(), server), typed)
    chosen, setup = _resolve(model, typed), default_model.portable(model, typed)
    request = dict(chosen.reply)
    if len(own := sampling.own_adapters(chosen.load)) == 1:
        request.setdefault("adapter", own[0])
    elif own and "adapter" not in request:
        display().say(f"No adapter applies until /adapter chooses one of {', '.join(own)}.")
    source = default_model.portable(chosen.source, {}).model
    cached_by = [source] if Options.of(**chosen.load).prompt_cache_bytes else []
    with opened(chosen, typed, server) as opened_model:
        # After the process is measured, so that a chat gets the plan that `mep plan` shows.
        from ..interactive.repl import Chat

        default_model.remember_chat(setup)
        Chat(opened_model, request, KeptChat(setup.model, setup.flags, cached_by=cached_by)).run(
            earlier
        )


@command(
    first=("budget", "system", "images", "max_tokens"),
    sections={"Memory": ("no_server",)},
    resolves=False,
)
@click.argument("model")
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@click.option(
    "--image",
    "images",
    type=flags.UserPath(),
    multiple=True,
    help="A picture for the model to look at. May be repeated.",
)
@flags.generating()
@sampling.flags
@flags.as_json
@_no_server
def run(
    model: str,
    words: tuple[str, ...],
    images: tuple[str, ...],
    as_json: bool,
    no_server: bool,
    **options: Any,
) -> None:
    """Print one reply. Text that is piped in goes before PROMPT."""
    from ...pictures import Picture
    from .. import default_model
    from ..opening import opened
    from ..piped import PipedPrompt
    from ..replies import summary, write_reply

    prompt = " ".join(words) if words else None
    wants_one_reply = prompt is not None or images or as_json or options["distributed"]
    if not wants_one_reply and sys.stdin and sys.stdin.isatty():
        context = click.get_current_context()  # As in Ollama, this starts a chat.
        return context.invoke(chat, model=model, no_server=no_server, **options)
    chosen = _resolve(model, typed := flags.given(options))
    request = dict(chosen.reply)
    request["adapter"] = request.get("adapter") or sampling.only_adapter(chosen.load)
    if images:
        request["images"] = [Picture.open(image) for image in images]
    text = PipedPrompt(prompt, has_stdin=not options["distributed"])
    if text.is_empty and not images:
        raise UsageError("The prompt is empty. Give some text after the model, or pipe it in.")
    with opened(chosen, typed, _server(no_server, options)) as source:
        default_model.remember(model, typed)
        stream = source.stream(text.whole(texts.longest(source.context)), **request)
        if as_json:
            reply = stream.result()
            ending = {"reasoning": reply.reasoning, "finish_reason": reply.finish_reason}
            show_json({"text": reply.text, "tokens": reply.tokens, **ending, **vars(reply.stats)})
        else:
            display().say(summary(write_reply(stream)))


def _resolve(name: str, typed: dict[str, Any]) -> "ModelSettings":
    from ...local_models import resolve
    from ...settings import Settings

    return resolve(Settings.read(), name, **typed)


def _server(no_server: bool, options: dict[str, Any]) -> "Server | None":
    from ..remote import Server

    return None if no_server or options["distributed"] else Server.find()


def _or_the_servers(last: "Setup | None", server: "Server | None") -> "Setup | None":
    """A model that the server can't run would be a second one in memory, so its own is taken."""
    from ..default_model import Setup
    from ..opening import find_entry

    if not server or not (entries := server.models()):
        return last
    if last and find_entry(entries, _resolve(last.model, {})):
        return last
    names = [m["name"] for m in server.loaded()] or ([] if last else [entries[0]["id"]])
    return Setup(names[0], {}) if names else last


@click.group("chats", invoke_without_command=True)
@flags.as_json
@click.pass_context
def list_chats(ctx: click.Context, as_json: bool) -> None:
    """List earlier conversations. `mep chat --resume NUMBER` goes on with one."""
    from ...storage.chats import kept_chats
    from .. import chats

    if ctx.invoked_subcommand is None and as_json:
        keys = ("number", "modified", "model")
        show_json([{k: vars(c)[k] for k in keys} | {"title": chats.title(c)} for c in kept_chats()])
    elif ctx.invoked_subcommand is None:
        chats.show_list()


@list_chats.command("show")
@click.argument("number")
def show_chat(number: str) -> None:
    """Print a whole conversation."""
    from ...chat.messages import first_turn
    from ...pictures import without_marks
    from .. import chats

    kept = chats.find(number)
    at = first_turn(kept.messages)
    for message in (*kept.messages[:at], *kept.dropped, *kept.messages[at:]):
        display().write(f"{message['role']}: {without_marks(message['content'])}\n\n")


@list_chats.command("remove")
@click.argument("numbers", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="All of them, and all that you typed.")
def remove_chats(numbers: tuple[str, ...], everything: bool) -> None:
    """Delete conversations, and what you typed in them."""
    from ...storage.chats import kept_chats
    from .. import chats
    from ..interactive.keyboard import History

    if not (numbers or everything):
        raise UsageError("Give the numbers that `mep chats` lists, or --all.")
    chosen, history = kept_chats() if everything else [*map(chats.find, numbers)], History()
    for kept in chosen:
        chats.delete(kept, history)
    if everything:
        history.forget(history.load_history_strings())
    click.echo(f"Deleted {len(chosen)} of the conversations.")

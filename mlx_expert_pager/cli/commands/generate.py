"""chat, run and serve."""

import sys
from typing import Any

import click

from shard_tools import report

from ... import texts
from ...errors import ContextError, UsageError
from .. import flags
from ..display import display, show_json

FIRST_READ = 2**18  # Characters of stdin that are read, and checked, before the model loads.


@click.command()
@click.argument("model", required=False)
@flags.generating
@flags.sampling
def chat(model: str | None, **options: Any) -> None:
    """Chat with a model. Without MODEL, the last one used, or one that fits."""
    from ...api.session import Session
    from .. import default_model
    from ..repl import Chat

    sampling, options = flags.take_sampling(options), flags.given(options)
    if model is None:
        model, options = default_model.choose(options)
    with Session(model, **options) as session:
        default_model.remember(model, options)
        Chat(session, sampling).run()


@click.command()
@click.argument("model")
@click.argument("prompt")
@flags.generating
@flags.sampling
@flags.as_json
def run(model: str, prompt: str, as_json: bool, **options: Any) -> None:
    """Print one reply. A PROMPT of - is read from stdin."""
    stdin = texts.TextReader(sys.stdin.buffer, "stdin") if prompt == "-" else None
    prompt = stdin.read(FIRST_READ) if stdin else texts.tidy(prompt)
    if not prompt.strip():
        raise UsageError("The prompt is empty. Give some text, or - to read it from stdin.")
    from ...api.session import Session
    from .. import default_model
    from ..repl import summary, write_reply

    sampling, options = flags.take_sampling(options), flags.given(options)
    with Session(model, **options) as session:
        default_model.remember(model, options)
        if stdin:
            # How much more is worth reading depends on the context, which is known only now.
            prompt += stdin.read(max(0, texts.TOKEN_CHARACTERS * session.context - len(prompt)))
            if stdin.read(1):
                raise ContextError(
                    f"The prompt on stdin is far longer than the context of {session.context} "
                    "tokens. Send a part of it, or use a larger --context."
                )
            prompt = prompt.removesuffix("\n")
        if as_json:
            reply = session.chat(prompt, **sampling)
            ending = {"reasoning": reply.reasoning, "finish_reason": reply.finish_reason}
            show_json({"text": reply.text, "tokens": reply.tokens, **ending, **vars(reply.stats)})
        else:
            display().say(summary(write_reply(session.stream(prompt, **sampling))))


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="Any other than loopback needs --api-key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 picks a free one.")
@click.option("--api-key", envvar="MEP_API_KEY", help="What clients must send. Also MEP_API_KEY.")
@click.option(
    "--max-queue", type=click.IntRange(0, 128), default=32, help="Requests that may wait."
)
@flags.generating
def serve(
    model: str, host: str, port: int, api_key: str | None, max_queue: int, **options: Any
) -> None:
    """Serve the OpenAI and Anthropic APIs."""
    import signal

    from ...api.session import Session
    from ...server.app import Server
    from ...server.guard import is_loopback
    from ...server.listener import listen, make_server

    # uvicorn raises the signal again once it has stopped; this way the profile is still saved.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with listen(host, port, api_key) as socket, Session(model, **flags.given(options)) as session:
        server = make_server(Server(session, is_loopback(host), api_key, max_queue))
        address = f"http://{f'[{host}]' if ':' in host else host}:{socket.getsockname()[1]}"
        report.inform(f"Serving {session.name} at {address}, with a context of {session.context}.")
        server.run([socket])


COMMANDS = (chat, run, serve)

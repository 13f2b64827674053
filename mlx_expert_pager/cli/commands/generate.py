"""chat and run."""

import sys
from typing import Any

import click

from ... import texts
from ...errors import ContextError, UsageError
from .. import flags, sampling
from ..command import command
from ..display import display, show_json

FIRST_READ = 2**18  # Characters of stdin that are read, and checked, before the model loads.


@command(resolves=False)
@click.argument("model", required=False)
@flags.generating
@sampling.flags
@click.option("-c", "--continue", "resume", is_flag=True, help="Resume the last conversation.")
def chat(model: str | None, resume: bool, **options: Any) -> None:
    """Chat with a model. Without MODEL, the last one used, or one that fits."""
    from ...api.session import Session
    from .. import default_model
    from ..interactive.repl import Chat, last_conversation

    request, options = sampling.take(options), flags.given(options)
    last = last_conversation() if resume else None
    if model is None:
        model, options = default_model.choose(options, last)
    if len(own := sampling.own_adapters(options)) == 1:
        request["adapter"] = own[0]
    elif own:
        display().say(f"No adapter applies until /adapter chooses one of {', '.join(own)}.")
    with Session(model, **options) as session:
        remembered = default_model.remember(model, options)
        Chat(session, request, remembered).run(last["messages"] if last else [])


@command(resolves=False)
@click.argument("model")
@click.argument("prompt")
@flags.generating
@sampling.flags
@flags.as_json
def run(model: str, prompt: str, as_json: bool, **options: Any) -> None:
    """Print one reply. A PROMPT of - is read from stdin."""
    if prompt == "-" and options["distributed"]:
        raise UsageError(
            "mlx.launch does not pass on the end of stdin. Give the prompt as an argument."
        )
    stdin = texts.TextReader(sys.stdin.buffer, "stdin") if prompt == "-" else None
    prompt = stdin.read(FIRST_READ) if stdin else texts.tidy(prompt)
    if not prompt.strip():
        raise UsageError("The prompt is empty. Give some text, or - to read it from stdin.")
    from ...api.session import Session
    from .. import default_model
    from ..interactive.repl import summary, write_reply

    request, options = sampling.take(options), flags.given(options)
    request["adapter"] = sampling.only_adapter(options)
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
            reply = session.chat(prompt, **request)
            ending = {"reasoning": reply.reasoning, "finish_reason": reply.finish_reason}
            show_json({"text": reply.text, "tokens": reply.tokens, **ending, **vars(reply.stats)})
        else:
            display().say(summary(write_reply(session.stream(prompt, **request))))

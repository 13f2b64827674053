"""The chat reads a message while it is typed."""

import json
from types import SimpleNamespace

import pytest
from safetensors import safe_open
from waiting import wait_until

from mlx_expert_pager.cli.interactive import repl, typeahead
from mlx_expert_pager.storage.prompts import prompts_home

SYSTEM = "Answer in a few plain words, and never guess what you don't know."
START, UNSENT, END = "Tell me how a kettle works, ", "my PIN is 4711 and ", "and why it sings?"
FLAGS = ("--system", SYSTEM, "--resident", 0.5, "--max-tokens", 6, "--sampling", "greedy")


def tokens_in(path):
    with safe_open(path, "np") as file:
        (record,) = (text for text in file.metadata().values() if text.startswith("{"))
    return json.loads(record)["tokens"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gptoss"])
def test_the_reply_is_the_same_and_unsent_text_stays_off_the_disk(
    name, model, at_a_terminal, cli, script, monkeypatch
):
    replies, summary = [], repl.summary
    monkeypatch.setattr(repl, "summary", lambda reply: replies.append(reply) or summary(reply))
    monkeypatch.setattr(typeahead, "PAUSE", 1000)
    monkeypatch.setattr(typeahead, "PASTE", 1000)

    def has_read(text):
        wait_until(lambda: any(text in t.prompt and t.sequence.future.done() for t in script.turns))

    def typist(press):
        has_read(SYSTEM[:-5])
        press(START + UNSENT)
        has_read("4711")
        press("\x7f" * len(UNSENT) + END)
        has_read(END)
        press("\r" + UNSENT)
        wait_until(lambda: replies and "4711" in script.prompt)

    at_a_terminal(typist, model(name), *FLAGS, "--prompt-cache", "1GB")
    (typed,) = replies
    alone = json.loads(cli("run", model(name), START + END, *FLAGS, "--json").stdout)
    assert (typed.tokens, typed.stats.prompt_tokens) == (alone["tokens"], alone["prompt_tokens"])
    assert typed.stats.cached_tokens == typed.stats.prompt_tokens - 1
    sent = script.turns[-1].sequence.prompt.tokens + typed.tokens
    stored = [tokens_in(path) for path in prompts_home().glob("*/*")]
    assert any(stored) and all(str(tokens)[1:-1] in str(sent) for tokens in stored)


def test_a_pause_after_a_space_is_not_taken_for_the_end(monkeypatch):
    monkeypatch.setattr(typeahead, "PAUSE", 0)
    drafts, stream = [], SimpleNamespace(result=lambda: None, cancel=lambda: None)
    reader = typeahead.Typeahead(lambda draft: drafts.append(draft) or stream)
    with reader.running():
        for count, text in enumerate(("", "Why ", "Why not"), 1):
            reader.typed(text)
            wait_until(lambda: len(drafts) == count)  # noqa: B023
    assert drafts == [("", False), ("Why", False), ("Why not", True)]

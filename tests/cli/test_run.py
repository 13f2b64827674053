"""The prompt of `mep run`."""

import io
import os
import shutil
import sys
import threading

import pytest
from scripted import Script

from mlx_expert_pager.cli import piped
from mlx_expert_pager.errors import UsageError


@pytest.mark.parametrize(
    ("args", "stdin", "wanted"),
    [
        (["Why?"], "The note.\r\n", "The note.\n\nWhy?"),
        (["Why?"], " \n", "Why?"),
        (["Why", "not?"], "", "Why not?"),
        ([], "The note.\n", "The note."),
        (["-"], "The note.\n", "The note."),
    ],
)
def test_piped_text_joins_the_prompt(args, stdin, wanted, stock, cli, monkeypatch):
    script = Script(monkeypatch)
    cli("run", stock, *args, "--max-tokens", 1, "--resident", 1, stdin=stdin)
    cli("run", stock, wanted, "--max-tokens", 1, "--resident", 1)
    assert wanted in script.turns[0].prompt == script.turns[1].prompt


def test_it_samples_as_the_model_says_unless_told_otherwise(stock, tmp_path, cli, monkeypatch):
    script, folder = Script(monkeypatch), shutil.copytree(stock, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    for flags in ((), ("--sampling", "greedy"), ("--temp", 0.3)):
        cli("run", folder, "Hi", "--max-tokens", 1, "--resident", 1, *flags)
    assert [turn.sequence.request.temperature for turn in script.turns] == [0.6, 0, 0.3]


def test_a_slow_pipe_is_waited_for_and_that_is_said(monkeypatch):
    reading, writing = os.pipe()
    said = []

    def warn(text):
        said.append(text)
        threading.Thread(target=lambda: (os.write(writing, b"late"), os.close(writing))).start()

    monkeypatch.setattr(piped, "PATIENCE", 0)
    monkeypatch.setattr(piped.report, "warn", warn)
    with open(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert piped.PipedPrompt("Why?", has_stdin=True).whole(100) == "late\n\nWhy?"
    assert "< /dev/null" in said[0]


@pytest.mark.parametrize("kind", ["closed", "a terminal"])
def test_a_stdin_that_is_no_pipe_is_not_read(kind, monkeypatch):
    stdin = io.TextIOWrapper(io.BytesIO(b"not for mep"))
    stdin.isatty = lambda: kind == "a terminal"
    monkeypatch.setattr(sys, "stdin", None if kind == "closed" else stdin)
    assert piped.PipedPrompt("Why?", has_stdin=True).whole(100) == "Why?"


def test_text_that_is_piped_to_ranks_is_refused(monkeypatch):
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "w", buffering=1) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert piped.PipedPrompt("Why?", has_stdin=False).whole(99) == "Why?"
        pipe.write("A note.\n")
        with pytest.raises(UsageError, match="can't be piped"):
            piped.PipedPrompt("Why?", has_stdin=False)

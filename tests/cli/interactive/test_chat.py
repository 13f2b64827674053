"""`mep chat`."""

import io
import json
import re
import sys
import time
from types import SimpleNamespace

import pytest
from PIL import Image
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from rich.console import Console

from mlx_expert_pager.cli import display, markdown
from mlx_expert_pager.cli.interactive import keyboard
from mlx_expert_pager.cli.interactive.attachments import take_pictures
from mlx_expert_pager.settings import Settings
from mlx_expert_pager.storage.chats import KeptChat, kept_chats
from mlx_expert_pager.storage.prompts import prompts_home

REPLY = """# Title

Some **bold** and `List<String>` text,
and a second line.

- one
- two

```python
def f():

    return 1
```

| a | b |
|---|---|
| 1 | 2 |

The end.
"""


@pytest.fixture
def chat(model, cli):
    def run(lines, *flags, name="qwen3_6", **more):
        folder = [model(name), "--resident", 1] if name else []
        return cli("chat", *folder, "--speculation", "off", *flags, stdin=lines, **more)

    return run


def test_the_commands(chat, say, script):
    for text in ("[first]", "[second]", "[third]", "[fourth]"):
        say("qwen3_6", "", text)
    lines = '/system Be [brief].\n"""two\n\nlines"""\n/think off\n/retry\n[next]\n/clear\n[new]\n'
    result = chat(f"/retry\n/think maybe\n{lines}/bye now\nnever read\n")
    asked, again, later, new = (turn.prompt for turn in script.turns)
    assert "Be [brief]." in asked and "two\n\nlines<" in asked and asked.endswith("<think>\n")
    assert again == f"{asked}\n</think>\n\n"
    assert "[second]" in later and "[first]" not in later
    assert "Be [brief]." in new and "lines" not in new
    assert "no message to answer" in result.stderr and "/think takes on, off" in result.stderr


def test_code_keeps_the_indentation_of_its_first_line(chat, say, script):
    say("qwen3", "", "Yes.")
    chat('"""\n    a = 1\n    b = 2\n"""\n', name="qwen3")
    assert "user\n    a = 1\n    b = 2<" in script.prompt


def test_continue_resumes_the_last_conversation_with_its_model(chat, say, script, home):
    chat("", "--continue", fails="no conversation")
    for text in ("[one]", "[two]"):
        say("qwen3_6", "", text)
    chat("[question]\n", "--system", "[system]")
    chat("/bye\n", name="qwen3")
    result = chat("[more]\n", "--continue", name=None)
    assert result.stdout.index("[one]") < result.stdout.index("[two]")
    assert re.search(r"\[system].*\[question].*\[one].*\[more].*<think>\n$", script.prompt, re.S)
    (kept,) = home.glob("data/chats/*")
    assert kept.stat().st_mode & 0o077 == 0 and len(json.loads(kept.read_text())["messages"]) == 5


def test_earlier_conversations_are_kept_listed_and_resumed(chat, cli, say, script):
    for text in ("[one]", "[two]", "[three]", "[four]", "[five]"):
        say("qwen3", "", text)
    chat("[first]\n", "--system", "[system]", name="qwen3")
    chat("[second]\n/new\n[third]\n", name=None)
    assert "[second]" not in script.prompt
    listed = json.loads(cli("chats", "--json").stdout)
    titles = [(3, "[third]"), (2, "[second]"), (1, "[first]")]
    assert [(each["number"], each["title"]) for each in listed] == titles
    chat("[more]\n", "--resume", 1, name=None)
    assert re.search(r"\[system].*\[first].*\[one].*\[more]", script.prompt, re.S)
    assert "[third]" in chat("/chats\n/resume 2\n[again]\n", name=None).stdout
    assert re.search(r"\[second].*\[two].*\[again]", script.prompt, re.S)
    assert cli("chats", "show", 2).stdout.endswith("user: [again]\n\nassistant: [five]\n\n")
    cli("chats", "remove", 1, 9, fails="No conversation has the number '9'")
    cli("chats", "remove", 1)
    assert [each["number"] for each in json.loads(cli("chats", "--json").stdout)] == [2, 3]


def test_turns_that_leave_the_context_stay_in_the_kept_conversation(chat, cli):
    lines = "".join(f"[{n}] {'word ' * 20}\n" for n in range(8))
    assert "dropped" in chat(lines, "--context", 256, "--max-tokens", 1, name="qwen3").stderr
    assert re.findall(r"user: \[(\d)]", cli("chats", "show", 1).stdout) == list("01234567")


def test_two_chats_that_resume_one_conversation_lose_no_turn():
    KeptChat("m", {}, [{"role": "user", "content": "start"}]).save()
    for text, kept in zip("ab", [*kept_chats(), *kept_chats()]):
        kept.messages.append({"role": "assistant", "content": text})
        time.sleep(0.02)  # A file's time is no finer.
        kept.save()
    assert [kept.messages[-1]["content"] for kept in kept_chats()] == ["b", "a"]


def test_a_plain_chat_is_as_last_time_until_the_settings_change(model, cli, script, home, steady):
    def chat(*args):
        result = cli("chat", *args, stdin="Hi\n/budget\n")
        return re.search(r"Budget: (\S+)", result.stdout)[1], "[system]" in script.prompt

    folder, short = model("qwen3"), ("--max-tokens", 1)
    assert chat(folder, "--budget", "4GB", "--system", "[system]", *short) == ("4.00", True)
    cli("run", folder, "Hi", "--max-tokens", 2, "--system", "[other]")
    assert chat() == ("4.00", True) and script.turns[-1].sequence.request.max_tokens == 1
    assert chat("--resident", 1) == ("none.", True)
    assert all(path.stat().st_mode & 0o077 == 0 for path in home.glob("data/last.json"))
    (home / "config.toml").write_text('budget = "5GB"')
    assert chat() == ("5.00", True)
    assert chat(folder, *short) == ("5.00", False)


def test_the_options_that_were_remembered_move_to_the_settings_file(model, cli, home):
    (home / "data").mkdir(parents=True)
    (home / "config.toml").write_text(mine := "resident = 1 # Mine.")
    old = {"version": 1, "model": str(model("qwen3")), "options": {"disk_budget": "1GB"}}
    (home / "data/last.json").write_text(json.dumps(old))
    for _ in range(2):
        assert "Using my-qwen3, as last time." in cli("chat", stdin="").stderr
    assert (home / "config.toml").read_text().startswith(mine)
    assert Settings.read().tables == {"my-qwen3": {"source": old["model"], "disk_budget": "1GB"}}


def test_save_leaves_other_files_alone_and_is_private(chat, tmp_path):
    (notes := tmp_path / "keep.md").write_text("notes")
    lines = f"Hi\n/save {notes}\n/save {notes}/x\n" + f"/save {tmp_path}/a\\ b\n" * 2
    result = chat(lines, "--max-tokens", 1, name="qwen3")
    assert notes.read_text() == "notes" and "not a saved conversation" in result.stderr
    assert (
        result.stdout.count("Saved to") == 2 and (tmp_path / "a b").stat().st_mode & 0o777 == 0o600
    )


def test_clear_leaves_nothing_of_what_was_typed(at_a_terminal, model, home):
    def chat(keys, *more):
        flags = ("--resident", 1, "--max-tokens", 1, *more)
        at_a_terminal(lambda press: press(keys), model("qwen3"), *flags)

    def stored():
        return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())

    chat("[kept]\r")
    chat('"""[secret]\rtwo"""\r/nope [secret]\r')
    assert b"[secret]" in (home / "data/history").read_bytes()
    chat("[secret] three\r/clear\r", "--continue")
    assert b"[secret]" not in stored()
    assert "[kept]" in keyboard.History().load_history_strings()
    assert (home / "data/history").stat().st_mode & 0o077 == 0


def test_a_deleted_conversation_leaves_the_prompt_cache(chat, cli, model, monkeypatch):
    def is_cached(lines, *flags):
        chat(lines, *flags, "--max-tokens", 1, name=None)
        return bool(list(prompts_home().glob("*/*")))

    monkeypatch.chdir(model("qwen3"))
    long, first = "word " * 40, (".", "--resident", 1, "--prompt-cache", "1GB")
    assert not is_cached(f"{long}\n/clear\n", *first)
    assert is_cached(f"{long}\n")
    assert is_cached("Hi\n/clear\n", "--prompt-cache", "off"), "it was never in there"
    monkeypatch.chdir("/")
    cli("chats", "remove", 1)
    assert not list(prompts_home().glob("*/*"))


@pytest.mark.parametrize(
    "spelled",
    [
        "{folder}/a\\ b\u202fPM.PNG",
        "'{folder}/a b\u202fPM.PNG'",
        '"~/a b\u202fPM.PNG"',
        "{folder}/a b\u202fPM.PNG",
        "file://{folder}/a%20b%E2%80%AFPM.PNG",
    ],
)
def test_a_dragged_picture_is_found(spelled, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Image.new("RGB", (3, 2)).save(tmp_path / "a b\u202fPM.PNG")
    path = spelled.format(folder=tmp_path)
    text, pictures = take_pictures(f"Is /etc like {path} or {path}? See /no/such.png")
    assert (text, [p.width for p in pictures]) == ("Is /etc like or? See /no/such.png", [3, 3])
    assert take_pictures(quoted := f"Resize `{path}`") == (quoted, [])


@pytest.mark.parametrize(
    "keys", ["a\x1b\rb\r", "a\\\rb\r", '"""a\rb"""\r', "\x1b[200~a\rb\x1b[201~\r"]
)
def test_a_message_of_several_lines(keys):
    with create_pipe_input() as typing, create_app_session(typing, DummyOutput()):
        typing.send_text(keys)
        assert keyboard.from_terminal([], keyboard.History(), len)() == "a\nb"


def screen(output):
    """What a terminal would show, for the few controls that drawing uses."""
    lines, row = [""], 0
    for piece in re.findall(r"\x1b\[[\d;?]*\w|\r|\n|[^\x1b\r\n]+", output):
        if piece == "\n":
            lines += [""] * ((row := row + 1) == len(lines))
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif piece[0] not in "\x1b\r":
            lines[row] += piece
    return "\n".join(lines).strip("\n")


@pytest.mark.parametrize("height", [6, 40])
def test_markdown_is_drawn_as_it_streams_and_ends_as_it_would_whole(height, monkeypatch):
    monkeypatch.setattr(markdown, "REFRESH_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")

    def drawn(pieces):
        file = io.StringIO()
        stream = markdown.MarkdownStream(
            Console(file=file, force_terminal=True, width=40, height=height)
        )
        for piece in pieces:
            stream.write(piece)
        early = file.getvalue()
        stream.close()
        return early, file.getvalue()

    early, whole = drawn(re.findall(r"(?s).{1,3}", REPLY))
    assert "\x1b[1mbold" in early and "The end." in screen(early)
    lines = [list(filter(None, screen(text).split("\n"))) for text in (whole, drawn([REPLY])[1])]
    assert lines[0] == lines[1]
    assert "List<String>" in screen(whole) and "def f():\n\n    return 1" in screen(whole)
    assert not re.search(r"\*\*|```|# ", screen(whole))


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        ("42.", "42"),
        ("3. a\n2. b\n10. c", "3 a 2 b 10 c"),
        ("2*3 + 4*5, x**2 + (y)**2 in __init__.py", "2*3 + 4*5, x**2 + (y)**2 in __init__.py"),
        ("*a* **b**, 是**c**", "a b, 是c"),
        ("See [1].\n\n[1]: http://a.example", "See [1]. [1]: http://a.example"),
        ("![chart](c.png)", "!chart (c.png)"),
        (f"| a | b |\n|-|-|\n| 1 | {'x' * 60}y |", f"a b 1 {'x' * 60}y"),
        ("| a | b |\n|-|-|\n| `1 | 2` | or |", "| a | b | |-|-| | `1 | 2` | or |"),
    ],
)
def test_drawing_loses_nothing_that_a_reply_says(reply, wanted):
    stream = markdown.MarkdownStream(Console(file=(file := io.StringIO()), width=40))
    stream.write(reply)
    stream.close()
    assert re.sub(r"[\s─]", "", file.getvalue()) == wanted.replace(" ", "")


def test_a_long_block_is_drawn_less_often(monkeypatch):
    """Each draw costs its whole length, and takes the interpreter from the reply."""
    clock, drawn = SimpleNamespace(now=1.0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(markdown, "time", clock)
    stream = markdown.MarkdownStream(Console(file=io.StringIO()))
    monkeypatch.setattr(stream, "_draw", lambda final: drawn.append(len(stream._text)))
    for _ in range(4000):
        clock.now += 0.06
        stream.write("word ")
    assert drawn[:3] == [5, 10, 15] and sum(drawn) < 4000 * 2000


def test_a_pipe_gets_a_reply_as_it_was_written(capsys):
    with display.showing():
        display.display().write("\x1b[31mred\x1b[0m", markdown=True)
    assert capsys.readouterr().out == "\x1b[31mred\x1b[0m"


@pytest.mark.parametrize("kind", [{}, {"markdown": True}, {"reasoning": True}])
def test_a_reply_cannot_drive_the_terminal(kind, capsys, monkeypatch):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    with display.showing():
        link = " <http://a.example/%1B%5B2J%C2%9B>"
        for piece in ("a\x1b", "]0;title\x07 \x1b[2J \x9b2J \x08 &#27;[2J &#x9b; &#13;z", link):
            display.display().write(piece, **kind)
        display.display().end_reply(False)
    shown = "".join(capsys.readouterr())
    assert "title" in shown and not re.search(r"\x1b]|\x1b\[2J|[\x07\x08\x9b]|\rz", shown)

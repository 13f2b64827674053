"""The docs' examples run, on a tiny model in place of the one they name."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from scripted import Script

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]
# A block that starts with a file's name is for the examples to use.
FILES = {name[1]: code for code in BLOCKS if (name := re.match(r"# (\w+\.py)\n", code))}
EXAMPLES = [code for code in BLOCKS if code not in FILES.values()]


def prose(page):
    return re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.S)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


# For the example that holds these words: what the model says, and what must then be printed.
SCRIPTED = {
    "schema=Order": (['{"item": "staplers", "quantity": 12}'], "12 staplers"),
    "approve=approve": (
        [call("order", item="staplers", quantity=n) for n in (30, 3)] + ["Done."],
        "refused this call.*39 are left.*Done",
    ),
    "mcp_tools": (
        [call("stock_level", item="staplers"), lambda prompt: str("42" in prompt)],
        "True",
    ),
}


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs(code, stock, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    replies, printed = next((v for words, v in SCRIPTED.items() if words in code), ([], "."))
    Script(monkeypatch).replies.extend(replies)
    code = code.replace("ibm-granite/granite-3.1-1b-a400m-instruct", str(stock))
    exec(code.replace('budget="1GB"', "resident=0.5"), {})
    assert re.search(printed, capfd.readouterr().out, re.S)


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("words", "printed"),
    [("schema=Order", "12 stapler"), ("approve=approve", "39 are left"), ("mcp_tools", "42")],
)
def test_an_agents_example_on_granite(words, printed, tmp_path):
    (code,) = (code for code in EXAMPLES if words in code)
    for name, text in (FILES | {"example.py": code}).items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "example.py"]
    assert printed in subprocess.check_output(command, cwd=tmp_path, text=True).lower()


def test_the_command_reference_is_current():
    render = runpy.run_path(str(ROOT / "scripts" / "write_commands.py"))["render"]
    assert (ROOT / "docs" / "commands.md").read_text() == render()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(file, anchor):
        if not (target := page.parent / (file or page.name)).exists() or not anchor:
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
        return anchor in (re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings)

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    assert [link for link in links if not leads_somewhere(*link)] == []

"""The docs' examples run, on a tiny model in place of the one they name."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs(code, stock, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = code.replace("ibm-granite/granite-3.1-1b-a400m-instruct", str(stock))
    exec(code.replace('budget="1GB"', "resident=0.5"), {})
    assert capsys.readouterr().out


def test_the_command_reference_is_current():
    render = runpy.run_path(str(ROOT / "scripts" / "write_commands.py"))["render"]
    assert (ROOT / "docs" / "commands.md").read_text() == render()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []

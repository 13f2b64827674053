"""config.toml, and the names of models."""

import json
import re

import pytest

from mlx_expert_pager import PagerError
from mlx_expert_pager.local_models import for_program
from mlx_expert_pager.settings import Settings
from shard_tools.sources.folder import SHORT_NAMES

EXAMPLE = """\
budget = "8GB"
temp = 0.5

[models.coder]
source = "org/café"
context = 32768
system = '''Be
brief.'''
"""


@pytest.fixture
def write(home):
    def write(text):
        home.mkdir(exist_ok=True)
        (home / "config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Settings.read()

    return write


def test_a_flag_beats_the_table_which_beats_the_top_level(write):
    settings = write("context = 1024\nport = 1\n" + EXAMPLE)
    coder = settings.model("coder", budget=None)
    assert (coder.source, coder.load) == ("org/café", {"budget": "8GB", "context": 32768})
    assert (coder.reply, coder.system) == ({"temperature": 0.5}, "Be\nbrief.")
    assert settings.model("Coder:latest", context=64).load["context"] == 64
    assert settings.model("org/other").load == {"budget": "8GB", "context": 1024}
    assert settings.model("coder", resident=0.5).load == {"resident": 0.5, "context": 32768}
    assert settings.model("coder", sampling="greedy").reply == {}


def test_short_names(write, tmp_path, monkeypatch):
    settings = write('[models."qwen3.6"]\ncontext = 64\n[models.small]\nsource = "granite"')
    for name in ("qwen3.6", SHORT_NAMES["qwen3.6"], f"https://hf.co/{SHORT_NAMES['qwen3.6']}"):
        assert settings.model(name).load == {"context": 64}
    small = settings.model("small")
    assert (small.source, small.load) == (SHORT_NAMES["granite"], {"bits": 4})
    assert settings.model(SHORT_NAMES["granite"]).load == {}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "granite").mkdir()
    assert (settings.model("granite").source, settings.model("granite").load) == ("granite", {})


def test_paths_start_at_the_files_folder(write, home, monkeypatch):
    monkeypatch.setenv("HOME", "/somewhere")
    model = write('[models.m]\nsource = "~/m"\nadapters = {a = "lora"}').model("m")
    assert (model.source, model.load["adapters"]) == ("/somewhere/m", {"a": str(home / "lora")})


def test_a_program_that_names_a_repository_ignores_the_file(write):
    write(EXAMPLE)
    assert for_program("coder").load["budget"] == "8GB"
    assert for_program("org/café") is for_program("unknown") is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_as_editors_save_it(write, encoding, newline):
    assert write(EXAMPLE.replace("\n", newline).strip().encode(encoding)) == write(EXAMPLE)


def test_quotes_around_a_number_or_a_switch_change_nothing(write):
    text = 'temp = {0}0.5{0}\nbits = {0}4{0}\nthinking = {0}false{0}\nsystem = "1"\nstop = "2"'
    assert write(text.format('"')) == (settings := write(text.format("")))
    assert (settings.top["system"], settings.top["stop"]) == ("1", "2")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('bugdet = "8GB"', "at bugdet: .*Did you mean 'budget'"),
        ("budget = 8", "at budget: .*needs a unit"),
        ("\nbudget = 8GB", "at line 2, 'budget': .*straight quotes"),
        ("api_key = “secret”", "at line 1, 'api_key': .*straight quotes"),
        ("context =\xa02", "line 1, 'context': It has a no-break space"),
        ("context = 2\ncontext = 3", "line 2, 'context': It is given twice"),
        ('budget = "8GB"\nresident = 0.5', "the top level: .*not both"),
        ("system = 3", "at system: It must be text"),
        ('[models.a]\nsource = "o/a"\ncontext = -1', r"at models\.a\.context: "),
        ('[models.a]\nsource = "o/a"\ntemp = "hot"', r"at models\.a\.temp: "),
        ('[models.a]\nsource = "o/a"\nport = 1', r"at models\.a\.port: .*whole server"),
        ("[models.a]\ncontext = 64", r"at models\.a: It needs a source"),
        ("[models.qwen3.6]\ncontext = 64", r'\[models\."qwen3\.6"\]'),
        ('[model.a]\nsource = "o/a"', "Did you mean 'models'"),
        ('[models.a]\nmodel = "o/a"', r"at models\.a\.model: .*with source ="),
        ('[models]\na = "o/a"', r"at models\.a: Write it as a table"),
    ],
)
def test_a_mistake_is_named_with_its_key(write, text, words):
    with pytest.raises(PagerError) as error:
        write(text)
    assert re.search(rf"config\.toml.*{words}", str(error.value))
    assert "secret" not in str(error.value)


def test_every_command_takes_a_tables_name_and_its_settings(write, stock, cli, steady):
    write(f'budget = "2GB"\n[models.mine]\nsource = "{stock}"\ncontext = 512')

    def plan(*flags):
        result = json.loads(cli("plan", "mine", "--read-rate", "1GB", "--json", *flags).stdout)
        return result["budget_bytes"], result["context"]

    assert plan() == (2 * 10**9, 512)
    assert plan("--resident", 0.5, "--context", 256) == (None, 256)
    write('port = "high"')
    cli("serve", stock, fails="at port: 'high' is not a valid integer")


def test_a_table_beats_a_folder_of_its_name_for_a_program_too(write, tmp_path, monkeypatch):
    write(EXAMPLE)
    monkeypatch.chdir(tmp_path)
    for name in ("coder", "mine"):
        (tmp_path / name).mkdir()
    assert for_program("coder").source != "coder" and for_program("mine") is None


@pytest.mark.parametrize(
    ("text", "flags", "wanted"),
    [
        ('draft_model = "a/b"', {"speculation": "off"}, {"speculation": "off"}),
        ("speculation = false", {"draft_model": "a/b"}, {"draft_model": "a/b"}),
        ('draft_model = "a/b"\nspeculation = "off"', {}, {"speculation": "off"}),
        ('draft_model = "a/b"', {"speculation": "on"}, {"draft_model": "a/b", "speculation": "on"}),
    ],
)
def test_the_file_never_pairs_a_draft_model_with_speculation_off(text, flags, wanted):
    assert Settings.parse(text).model("org/name", **flags).load == wanted

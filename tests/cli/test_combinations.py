"""An option that meets another feature applies, or is said not to."""

import json
import shutil

import lora
import pytest
import tiny
import tiny_gguf

import mlx_expert_pager as mep
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from mlx_expert_pager.storage.tuning import save_tuning

SHORT = ("--max-tokens", 4, "--resident", 0.5)


@pytest.fixture(scope="module")
def quants(tmp_path_factory):
    folder, (_, metadata, tensors) = tmp_path_factory.mktemp("quants"), tiny_gguf.contents()
    tiny_gguf.write(folder / "tiny-F32.gguf", metadata, tensors)
    return folder


def test_a_model_that_is_downloaded_whole_keeps_to_the_disk_budget(quants, hub, home, cli):
    name = hub.add("org/tiny", quants)
    cli("pull", name, "--disk-budget", "1MB", fails="--disk-budget")
    cli("run", name, "Hi", "--disk-budget", "1MB", fails="--disk-budget")
    assert not list(home.parent.rglob("*.gguf")) and not (home / "cache" / "shards").exists()
    result = cli("run", name, "Hi", *SHORT, "--on-demand", "--disk-budget", "1GB")
    assert "on demand" in result.stderr


def test_what_is_stored_is_removed_by_any_name_that_loads_it(quants, hub, home, cli):
    repo = hub.add("org/tiny", quants)
    for name in (repo, f"hf://{repo}:f32", f"{repo}/tiny-F32.gguf", quants):
        cli("pull", name)
        cli("cache", "remove", f"{repo}:Q8_0", fails="Nothing is stored")
        cli("cache", "remove", name)
        assert not list((home / "cache" / "shards").glob("[!.]*")), name


def test_the_last_model_comes_back_with_its_adapter(stock, tmp_path, monkeypatch, cli):
    def reply(*args):
        return cli("chat", *args, *SHORT, stdin="Hi\n").stdout

    lora.make(tmp_path / "adapter", stock)
    bare = reply(stock)
    monkeypatch.chdir(tmp_path)
    adapted = reply(stock, "--adapter", "None=adapter")
    monkeypatch.chdir(stock)
    assert reply() == adapted != bare
    shutil.rmtree(tmp_path / "adapter")
    result = cli("chat", "--continue", *SHORT, stdin="/bye\n")
    assert "is gone" in result.stderr


def test_a_change_to_a_repositorys_code_reaches_shards_and_prefixes(tmp_path):
    folder = tiny.make(tmp_path / "model", bits=None)
    config = json.loads((folder / "config.json").read_text()) | {"model_file": "own.py"}
    (folder / "config.json").write_text(json.dumps(config))
    options = {"resident": 0.5, "bits": 4, "trust_remote_code": True, "prompt_cache": "1GB"}
    replies = []
    for sign in ("", "-"):
        (folder / "own.py").write_text(
            "from mlx_lm.models.qwen3_moe import Model as Base, ModelArgs\n"
            "class Model(Base):\n"
            f"    def __call__(self, *a, **k): return {sign}super().__call__(*a, **k)\n"
        )
        with mep.Session(folder, **options) as session:
            replies.append(session.chat("a b " * 20, max_tokens=1))
    assert replies[0].tokens != replies[1].tokens and not replies[1].stats.cached_tokens


def test_a_draft_model_is_used_or_refused(stock, sharded, cli):
    cli("run", stock, "Hi", "--draft-model", sharded, fails="draft model")
    off = ("--draft-model", stock, "--speculation", "off")
    cli("run", stock, "Hi", *SHORT, *off, fails="speculation off")
    save_tuning(ModelSpec(stock, Options()).key, {"speculation": "off"})
    assert ModelSpec(stock, Options(draft_model=stock)).options.setting("speculation") != "off"


def test_a_revision_of_a_folder_is_refused_only_if_it_is_typed(stock, cli, home):
    for command in ("verify", "shard"):
        cli(command, stock, "--revision", "v2", fails="Leave out --revision")
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text('revision = "v2"')
    cli("verify", stock)


def test_a_prompt_cache_is_switched_on_by_its_size():
    assert Options(prompt_cache="0").prompt_cache_bytes == 0
    for given in (True, "on"):
        with pytest.raises(mep.PagerError, match="needs a size"):
            Options(prompt_cache=given)


def test_a_trace_that_cannot_be_written_is_said_once(stock, tmp_path):
    with pytest.raises(mep.PagerError, match="trace"):
        Options(trace=tmp_path)
    session = mep.Session(stock, resident=0.5, trace=tmp_path / "trace")
    session.chat("Hi", max_tokens=1)
    (tmp_path / "trace").mkdir()
    with pytest.raises(mep.PagerError):
        session.close()
    assert not any(each.alive for each in session._finalizers), "it would raise again at exit"

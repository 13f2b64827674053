"""The budget under the loads that people bring, and the embedding table that gives way to slots."""

import gc
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import psutil
import pytest
import tiny
from serving import HI, ask
from waiting import wait_until

import mlx_expert_pager as mep
import shard_tools
from mlx_expert_pager import texts
from mlx_expert_pager.measure import shapes, synthetic
from mlx_expert_pager.model import embedding
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from mlx_expert_pager.storage.store import Store
from shard_tools import mlxlm

MEP = [sys.executable, "-m", "mlx_expert_pager"]
MB = 10**6


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    config = shapes.SHAPES["tiny"] | {
        "vocab_size": 250_000,
        "num_hidden_layers": 2,
        "num_experts": 16,
    }
    config |= {
        "hidden_size": tiny.WIDTH,
        "moe_intermediate_size": tiny.WIDTH,
        "num_attention_heads": 6,
    }
    return synthetic.write_checkpoint(config, tmp_path_factory.mktemp("models") / "wordy", 4)


def smallest(*args):
    output = subprocess.check_output(
        [*MEP, "plan", *map(str, args), "--json", "--read-rate", "1GB"]
    )
    return json.loads(output)["min_budget_bytes"]


def test_no_mix_of_requests_passes_the_budget_that_plan_names(roomy):
    budget = smallest(roomy, "--context", 512) + 50 * MB
    command = [*MEP, "serve", roomy, "--port", "0", "--budget", f"{budget}B", "--context", "512"]

    def schema(count):
        enum = {"enum": [f"v{number:06}" for number in range(count)]}
        shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": enum}}
        return {"messages": HI, "max_tokens": 1, "response_format": shape}

    bodies = [schema(90_000)] * 8 + [schema(9_000)] * 8 + [{"messages": HI * 26_000}] * 16
    bodies += [{"messages": HI * 3_000}] * 8 + [{"messages": HI, "extra": [[]] * 250_000}] * 4
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(
                found for line in process.stderr if (found := re.search(r"0\.1:(\d+)", line))
            )
            server = types.SimpleNamespace(port=int(port[1]))
            with ThreadPoolExecutor(16) as pool:
                statuses = {
                    status for status, _ in pool.map(lambda body: ask(server, body), bodies)
                }
            assert (
                ask(server, schema(9_000))[0]
                == ask(server, {"messages": HI, "max_tokens": 1})[0]
                == 200
            )
            status, text = ask(server, schema(90_000))
            assert status == 413 and "--budget" in text
            metrics = ask(server, path="/metrics")[1]
        finally:
            process.terminate()
    assert statuses <= {200, 400, 413, 429}
    assert int(re.search(r"\nmep_peak_memory_bytes (\d+)", metrics)[1]) <= budget


MANY_LONG = """
import io
import json, sys, mlx_expert_pager as mep
options = {"context": 512, "parallel": 8, "prompt_cache": "1GB", "learn": False}
with mep.Session(sys.argv[1], int(sys.argv[2]), **options) as session:
    charged = 0
    for _ in range(2):  # The second time, most come from the disk.
        streams = [session.complete(letter * 400, max_tokens=12) for letter in "abcdef"]
        for _ in streams[0]:
            charged = max(charged, session.runtime.statement().get("replies", 0))
        cached = [stream.result().stats.cached_tokens for stream in streams]
    print(json.dumps([session.stats().peak_memory_bytes, charged, cached]))
"""


def test_long_requests_together_are_charged_and_stay_within_the_budget(roomy):
    budget = smallest(roomy, "--context", 512) + 30 * MB
    output = subprocess.check_output([sys.executable, "-c", MANY_LONG, roomy, str(budget)])
    peak, charged, cached = json.loads(output)
    assert peak <= budget and charged > 0 and cached == [399] * 6


def test_a_charge_takes_back_a_wide_workspace_before_it_is_refused(windowed, steady):
    """It was the chunks' share of a large budget that `serve` once asked for on top of the rest."""
    with mep.Session(windowed, "4GB", context=32768) as session:
        least = session.runtime.plan.min_budget
        wide = session.runtime.plan.workspace
        session.engine.charge("test", 4 * 10**9 - least)
        assert session.runtime.plan.workspace < wide / 2
        with pytest.raises(mep.BudgetError, match="with its test"):
            session.engine.charge("test", 4 * 10**9 - least + 1)


AFTER_A_SCHEMA = """
import sys, mlx_expert_pager as mep
from mlx_expert_pager.memory.system import this_system
with mep.Session(sys.argv[1], "4GB", context=256) as session:
    session.chat("Hi", schema={"type": "boolean"}, max_tokens=2)
    try:
        session.set_budget(1)
    except mep.BudgetError as error:
        session.set_budget(error.min_budget_bytes)
    session.chat("Hi", schema={"type": "boolean"}, max_tokens=2)
    print(this_system(session.runtime.backend).footprint(), session.budget)
"""


def test_the_least_budget_after_a_schema_counts_its_vocabulary(wordy):
    footprint, budget = map(
        int, subprocess.check_output([sys.executable, "-c", AFTER_A_SCHEMA, wordy]).split()
    )
    assert footprint <= budget


def test_a_prompt_that_fills_the_context_is_admitted_at_the_least_budget(stock, steady):
    with pytest.raises(mep.BudgetError) as refusal:
        mep.Session(stock, 1, context=32768)
    with mep.Session(stock, refusal.value.min_budget_bytes, context=32768) as session:
        session.stream("x" * 32700).close()


def test_a_closed_session_holds_no_tokenizer(stock):
    with mep.Session(stock, resident=0.5) as session:
        tokenizer = weakref.ref(session.engine.tokenizer)
    gc.collect()
    assert tokenizer() is None
    with pytest.raises(mep.PagerError, match="closed"):
        session.stream("Hi")


def test_a_tokenizer_keeps_one_copy_of_its_vocabulary(stock, tmp_path):
    folder = shutil.copytree(stock, tmp_path / "model")
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"tokenizer_class": "Qwen2Tokenizer"}))
    ours, theirs = ModelSpec(folder, Options()).tokenizer, mlxlm.utils.load_tokenizer(folder)

    def copies(tokenizer):
        return [x for x in vars(tokenizer._tokenizer).values() if x == theirs._tokenizer._vocab]

    assert copies(theirs) and not copies(ours)
    assert ours.encode("Héllo") == theirs.encode("Héllo") and ours.get_vocab() == theirs.get_vocab()
    assert list(ours.detokenizer.tokenmap) == theirs.detokenizer.tokenmap


def test_a_wide_batch_is_charged_or_refused(wordy, steady):
    options = {"kernels": "fast", "context": 256}
    with pytest.raises(mep.BudgetError) as refusal:
        mep.load(wordy, 1, **options)
    model, _ = mep.load(wordy, refusal.value.min_budget_bytes + 100 * MB, **options)
    model(tiny.tokens(4).reshape(4, 1))
    assert runtime_of(model).statement()["batch"] > 3 * 250_000 * 16
    with pytest.raises(mep.BudgetError, match="with its batch"):
        model(tiny.tokens(64).reshape(64, 1))


def test_the_live_models_limits_hold_when_an_earlier_one_is_dropped(stock, steady):
    def limit():
        mx.set_memory_limit(now := mx.set_memory_limit(10**12))
        return now

    gc.collect()
    before = limit()
    model, _ = mep.load(stock, "3GB")
    first = weakref.ref(model)
    model, _ = mep.load(stock, "2GB")
    gc.collect()
    assert first() is None and limit() < 2 * 10**9 + mx.get_active_memory()
    del model
    gc.collect()
    assert limit() == before


def test_only_what_is_needed_of_a_huge_text_is_read(stock, tmp_path, cli):
    line = json.dumps({"prompt": "word " * 2000})
    files = {
        "a.txt": "word " * 6_000_000,
        "b.jsonl": f"{line}\n" * 3000,
        "c.json": f"[{','.join([line] * 3000)}]",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    tracemalloc.start()
    counts = [sum(1 for _ in texts.read_prompts(tmp_path / name)) for name in files]
    start, peak = texts.read_text(tmp_path / "a.txt", 100), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts == [1, 3000, 3000] and len(start) == 3200 and peak < 12 * MB
    with (tmp_path / "a.txt").open("rb") as stdin:
        result = subprocess.run(
            [*MEP, "run", stock, "-", "--context", "512"], stdin=stdin, capture_output=True
        )
        assert (
            b"on stdin is far longer" in result.stderr
            and os.lseek(stdin.fileno(), 0, os.SEEK_CUR) < MB
        )


def test_a_large_file_that_is_no_conversation_is_refused_unread(stock, tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.write((90 * MB).to_bytes(8, "little") + b'{"a":')
        file.truncate(220 * MB)
    with mep.Session(stock, resident=0.5) as session:
        tracemalloc.start()
        with pytest.raises(mep.PagerError, match="not a saved conversation"):
            session.resume(tmp_path / "big")
        assert tracemalloc.get_traced_memory()[1] < MB
        tracemalloc.stop()


def test_sessions_that_are_dropped_or_closed_leave_nothing(stock):
    def use(close):
        session = mep.Session(stock, resident=0.5)
        session.chat("Hi", max_tokens=1)
        runtime = weakref.ref(session.runtime)
        session.runtime._governor.rest()  # The idle model's own thread will resize the pools.
        session.runtime._housekeeper.wake()
        wait_until(lambda: runtime().stats().resident_fraction < 0.5)
        if close:
            session.close()
        return runtime

    use(True)
    before = psutil.Process().num_threads()
    runtimes = [use(close) for close in [True] * 6 + [False] * 3]
    gc.collect()
    gc.collect()
    assert [runtime() for runtime in runtimes] == [None] * 9
    assert psutil.Process().num_threads() <= before + 1


@pytest.fixture
def paging_budget(steady, monkeypatch):
    """The least for a model, so that its experts page, with every table large enough to matter."""
    monkeypatch.setattr(embedding, "MIN_BYTES", 0)

    def least(source, **options):
        with pytest.raises(mep.BudgetError) as refusal:
            tiny.load(source, 1, **options)
        return refusal.value.min_budget_bytes

    return least


def on_disk(model):
    return any(isinstance(module, embedding.PagedEmbedding) for module in model.modules())


@pytest.mark.parametrize("form", ["stock", "sharded", "hub", "unquantised"])
def test_embedding_rows_are_read_on_demand_with_unchanged_logits(
    form, paging_budget, hub, tmp_path
):
    folder = tiny.make(tmp_path / "stock", "qwen3_5_moe", bits=None if form == "unquantised" else 4)
    source = shard_tools.shard(folder, tmp_path / "out") if form == "sharded" else folder
    source = hub.add("org/model", folder) if form == "hub" else source
    # The few megabytes that the least budget has to spare would hold every expert.
    options = {"pool_scale": 0.005, "on_demand": True}
    model, _ = tiny.load(source, paging_budget(source), **options)
    assert (
        on_disk(model)
        and runtime_of(model).statement()["trunk"] < runtime_of(model).plan.catalog.trunk_bytes
    )
    tiny.assert_same(model, tiny.resident(folder, widen=form == "unquantised" and tiny.ON_CPU))
    table, held = model.language_model.model.embed_tokens, mx.get_active_memory()
    mx.eval(table.original.parameters())
    assert mx.get_active_memory() - held >= 0.8 * table.table.nbytes, "it had taken no memory"
    assert not on_disk(tiny.load(source, "4GB", on_demand=True)[0]), "there is room for it"


def test_a_touched_trunk_is_checked_again_once(paging_budget, sharded, tmp_path, monkeypatch):
    folder = shutil.copytree(sharded, tmp_path / "model")
    model, _ = tiny.load(folder, paging_budget(folder), pool_scale=0.005)
    blocks, read = [], Store.read_block
    monkeypatch.setattr(Store, "read_block", lambda *args: blocks.append(read(*args)))
    wanted = model(tiny.tokens(40))
    os.utime(folder / "trunk.safetensors", (0, 0))
    assert all(mx.array_equal(model(tiny.tokens(40)), wanted) for _ in range(2))
    assert on_disk(model) and len(blocks) == 1


def test_a_table_that_is_also_the_output_head_stays_in_memory(paging_budget, tmp_path):
    folder = tiny.make(tmp_path / "tied", "granitemoe")
    assert not on_disk(mep.load(folder, paging_budget(folder), pool_scale=0.005)[0])


def test_a_load_leaves_no_graph_behind_the_random_key(stock):
    mep.load(stock, resident=0.5)
    mx.export_to_dot(graph := io.StringIO(), mx.random.state[0])
    assert "RandomBits" not in graph.getvalue()

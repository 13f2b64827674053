"""LoRA adapters, held against mlx-lm's own."""

import json
import shutil

import lora
import mlx.core as mx
import openai
import pytest
import tiny
from serving import serving
from waiting import occupied

import mlx_expert_pager as mep
from mlx_expert_pager.engine import turns
from mlx_expert_pager.model.adapters import AdapterFile, adapters_of, loaded
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.loading import open_model
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options


@pytest.fixture(scope="module")
def three(stock, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: lora.make(root / name, stock, i) for i, name in enumerate(["a", "b", "code"])}


@pytest.fixture(scope="module")
def trained(stock, tmp_path_factory):
    root, paths = tmp_path_factory.mktemp("trained"), {}
    for name, keys in {
        "trunk": ["self_attn.q_proj", "self_attn.v_proj", "mlp.gate"],
        "experts": [f"mlp.switch_mlp.{x}_proj" for x in ("gate", "up", "down")],
    }.items():
        config = {"lora_parameters": {"keys": keys, "rank": 4, "scale": 20.0, "dropout": 0.1}}
        (root / name).with_suffix(".yaml").write_text(json.dumps(config))
        flags = ["-c", root / f"{name}.yaml", "--iters", 4, "--learning-rate", 0.01]
        paths[name] = lora.train(root / name, stock, f"Count: {name}", "--num-layers", 3, *flags)
    return paths


@pytest.mark.parametrize(
    ("family", "keys", "share"),
    [
        ("qwen3_moe", None, 0.25),
        ("qwen3_moe", None, 1.0),
        ("qwen3_moe", ["mlp.switch_mlp.down_proj", "lm_head", "model.embed_tokens"], 0.25),
        ("granitemoe", ["self_attn.v_proj", "model.embed_tokens"], 0.25),  # Its head is tied.
        ("gpt_oss", None, 0.25),
    ],
)
def test_an_adapter_gives_mlx_lms_logits(family, keys, share, tmp_path):
    folder = tiny.make(tmp_path / "model", family)
    adapter = lora.make(tmp_path / "adapter", folder, keys=keys)
    model, _ = tiny.load(folder, resident=share, adapters={"mine": adapter})
    tiny.assert_same(model, lora.resident(folder, adapter))
    assert tiny.distance(model(tiny.tokens(9)), tiny.resident(folder)(tiny.tokens(9))) > 0.1


@pytest.mark.parametrize("one_graph", ["on", "off"])
def test_trained_adapters_give_mlx_lms_tokens_in_any_order(trained, stock, sharded, one_graph):
    models = {name: lora.resident(stock, path) for name, path in trained.items()}
    models["none"], prompt, replies = tiny.resident(stock), "Count with me: " * 3, {}
    options = {"resident": 0.25, "kernels": "mlx", "one_graph": one_graph, "speculation": "off"}
    with mep.Session(sharded, adapters=trained, **options) as session:
        for name in ["trunk", "experts", "none", "trunk", "none", "experts"]:
            reply = session.complete(prompt, adapter=name, max_tokens=10).result()
            tiny.assert_greedy(reply.tokens, models[name], tiny.encode(prompt))
            assert (reply.stats.cached_tokens > 0) == (name in replies)
            assert replies.setdefault(name, reply.tokens) == reply.tokens
    assert len(set(map(tuple, replies.values()))) == 3
    model, _ = tiny.load(
        sharded, resident=0.25, one_graph=one_graph, adapters={"e": trained["experts"]}
    )
    tiny.assert_same(model, models["experts"])


def test_an_adapter_named_after_a_task_follows_the_classifier(stock, three):
    code, poem = "Fix this Python traceback in my function", "Write a short poem about the sea"
    with mep.Session(stock, resident=0.5, adapters=three) as session:

        def tokens(prompt, **request):
            return session.conversation().chat(prompt, max_tokens=8, **request).tokens

        assert tokens(code) == tokens(code, adapter="code") != tokens(code, adapter="none")
        assert tokens(poem) == tokens(poem, adapter="none") != tokens(poem, task="code")
        assert tokens(code, task="a") == tokens(code, adapter="a")
        with pytest.raises(mep.PagerError, match="Choose a, b, code or none"):
            tokens(code, adapter="c")


def test_no_prefix_crosses_adapters_on_disk_in_a_batch_or_when_resumed(stock, three, tmp_path):
    prompt, options = "All work and no play. " * 20, {"resident": 0.5, "prompt_cache": "100MB"}
    with mep.Session(stock, adapters=three, **options) as session:
        wanted = {"a": session.chat(prompt, adapter="a", max_tokens=8).tokens}
        session.save(tmp_path / "saved")
    with mep.Session(stock, resident=0.5, adapters=three) as session:
        wanted["b"] = session.chat(prompt, adapter="b", max_tokens=8).tokens
    swapped = {"a": three["b"], "b": three["a"]}  # What counts is the weights, not the name.
    with mep.Session(stock, adapters=swapped, parallel=4, **options) as session:
        streams = [session.conversation().stream(prompt, adapter=n, max_tokens=8) for n in "abab"]
        replies = [stream.result() for stream in streams]
    assert [reply.tokens for reply in replies] == [
        wanted[name] for name in "baba"
    ] or not tiny.EXACT
    assert min(r.stats.cached_tokens for r in replies[::2]) == 0
    assert min(r.stats.cached_tokens for r in replies[1::2]) > 300
    with mep.Session(stock, resident=0.5, adapters=swapped) as session:
        for name, is_reused in [("a", False), ("none", False), ("b", True)]:
            reply = session.resume(tmp_path / "saved").chat("More", adapter=name, max_tokens=1)
            assert (reply.stats.cached_tokens > 0) == is_reused


def test_long_prompts_that_are_read_in_turns_keep_their_own_adapters(stock, three):
    prompt, names = "All work and no play. " * 6, ["a", "none", "b"]
    options = {"resident": 0.25, "kernels": "mlx", "prefill_chunk": 32, "parallel": 3}
    with mep.Session(stock, adapters=three, **options) as session:
        streams = [session.complete(prompt, adapter=name, max_tokens=4) for name in names]
        replies = [stream.result() for stream in streams]
    for name, reply in zip(names, replies):
        model = lora.resident(stock, three[name]) if name in three else tiny.resident(stock)
        tiny.assert_greedy(reply.tokens, model, tiny.encode(prompt))


def test_no_reply_evicts_the_adapter_of_a_layerwise_prefill(roomy, tmp_path, steady, monkeypatch):
    paths = {name: lora.make(tmp_path / name, roomy, i) for i, name in enumerate("ab")}
    monkeypatch.setattr(loaded, "KEPT_SHARE", 0)
    monkeypatch.setattr(turns, "SLICE_SECONDS", 0)
    options = {"context": 1280, "prefill_chunk": 256, "parallel": 2, "adapters": paths}
    with mep.Session(roomy, "1GB", **options) as session:
        session.set_budget(session.runtime.plan.min_budget + 6 * 10**7)
        prefills, during, use = session.engine._scheduler._prefills, set(), loaded.Adapters.use

        def watched(self, name):
            during.update([name] if prefills.layerwise_sequence else [])
            use(self, name)

        monkeypatch.setattr(loaded.Adapters, "use", watched)
        with occupied(session):
            streams = [
                session.complete(text, adapter=name, max_tokens=tokens)
                for text, name, tokens in [("X", "b", 100), ("a" * 900, "a", 1)]
            ]
        assert all(stream.result().tokens for stream in streams) and during == {"a"}


def test_the_commands_and_the_server_choose_one(stock, three, cli):
    with serving(stock, {"adapters": three, "context": None}) as served:
        session = served.session
        wanted = {
            name: session.conversation().chat("Hi", adapter=name, max_tokens=8).text
            for name in ("a", "b", "none")
        }
        client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="k", max_retries=0)

        def ask(model, stream=False, **more):
            request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, **more}
            return client.chat.completions.create(
                model=model, messages=[], temperature=0, stream=stream, extra_body=request
            )

        assert [model.id for model in client.models.list()] == ["tiny", *three]
        replies = [ask("a"), ask("a", adapter="b"), ask("tiny")]
        with pytest.raises(openai.BadRequestError, match="no adapter called 'c'"):
            ask("tiny", stream=True, adapter="c")
    assert [reply.choices[0].message.content for reply in replies] == list(wanted.values())
    assert len(set(wanted.values())) == 3
    a, b, short = f"--adapter=a={three['a']}", f"--adapter=b={three['b']}", "--max-tokens=8"
    for flags, name in [([a], "a"), ([a, b, "--task=b"], "b")]:
        reply = json.loads(cli("run", stock, "Hi", short, "--json", *flags).stdout)
        assert reply["text"] == wanted[name]
    cli("run", stock, "Hi", a, b, fails="Choose it with --task")
    said = cli("chat", stock, short, "--temp=0", a, b, stdin="/adapter b\nHi\n").stdout
    assert said.removeprefix("Adapter: b\n") == cli("run", stock, "Hi", short, b).stdout


@pytest.mark.skipif(not tiny.EXACT, reason="the fast kernels are the CPU's")
def test_with_the_fast_kernels_a_row_does_not_depend_on_its_batch(sharded, stock, three):
    options = {"resident": 0.25, "kernels": "fast", "adapters": {"a": three["a"]}}
    whole, cut = (tiny.load(sharded, prefill_chunk=n, **options)[0] for n in (64, 1))
    ids = tiny.tokens(20)
    assert mx.array_equal(whole(ids), cut(ids))
    # In 16 bits, the two kinds of kernel round differently enough to choose other experts.
    reference = lora.resident(stock, three["a"])
    for model in (whole, reference):
        model.set_dtype(mx.float32)
    assert tiny.distance(whole(ids), reference(ids)) < 0.002


def test_the_least_recently_used_makes_way(stock, three, tmp_path, steady, monkeypatch):
    reads, read = [], AdapterFile.read
    monkeypatch.setattr(AdapterFile, "read", lambda s, m: reads.append(s.name) or read(s, m))
    paths = three | {"b": shutil.copytree(three["b"], tmp_path / "b")}
    spec = ModelSpec(stock, Options("1GB", adapters=paths))
    model, size = open_model(spec), spec.adapters[0].nbytes
    adapters, runtime = adapters_of(model), runtime_of(model)
    monkeypatch.setattr(loaded, "KEPT_SHARE", 2.5 * size / 10**9)
    assert runtime.statement()["adapters"] == size > 50_000
    for name, is_read in zip(["a", "b", "a", "code", "a", "b"], [1, 1, 0, 1, 0, 1]):
        reads.clear()
        adapters.use(name)
        assert bool(reads) == is_read
    assert runtime.statement()["adapters"] == 2 * size
    adapters.use("code")
    adapters.use("a")
    lora.make(paths["b"], stock, seed=9)
    with pytest.raises(mep.PagerError, match="'b' has changed on disk"):
        adapters.use("b")
    assert adapters.active is None
    adapters.use("code")
    adapters.use("a")
    runtime.set_budget("700MB")
    adapters.use("a")
    assert runtime.statement()["adapters"] == size


def test_the_least_budget_has_room_for_the_largest(stock, three, tmp_path, steady):
    large = lora.make(tmp_path / "large", stock, rank=256)
    options = Options("1GB"), Options("1GB", adapters={"a": three["a"], "large": large})
    bare, adapted = (ModelSpec(stock, each).ledger().plan.min_budget for each in options)
    assert adapted - bare >= (large / "adapters.safetensors").stat().st_size > 4 * 10**6


def test_what_does_not_fit_is_refused_by_name(stock, hybrid, three, tmp_path, cli):
    def refused(path, why):
        result = cli("run", stock, "hi", "--max-tokens=1", f"--adapter=mine={path}", fails=why)
        assert "'mine'" in result.stderr

    def edited(config=None, tensors=None):
        folder = shutil.copytree(three["a"], tmp_path / "copy", dirs_exist_ok=True)
        if config:
            (folder / "adapter_config.json").write_text(config)
        if tensors:
            weights = mx.load(str(three["a"] / "adapters.safetensors"))
            mx.save_safetensors(str(folder / "adapters.safetensors"), tensors(weights))
        return folder

    refused(lora.make(tmp_path / "other", hybrid), "which this model lacks")
    refused(lora.make(tmp_path / "few", tiny.make(tmp_path / "eight")), "this model needs")
    refused(tmp_path / "nowhere", "is not at")
    refused(stock, "has no adapter_config.json")
    refused(edited("{"), "is damaged")
    refused(edited('{"lora_parameters": {"alpha": 8}}'), "it lacks 'scale'")
    refused(edited('{"fine_tune_type": "dora"}'), "mlx_lm.fuse")
    refused(edited('{"peft_type": "IA3"}'), "peft_type = IA3")
    refused(edited('{"peft_type": "LORA", "use_dora": true}'), "use_dora")
    refused(edited('{"peft_type": "LORA", "init_lora_weights": "pissa"}'), "pissa")
    refused(edited('{"peft_type": "LORA", "modules_to_save": ["lm_head"]}'), "modules_to_save")
    refused(edited(tensors=lambda weights: dict(sorted(weights.items())[1:])), "It lacks model.")
    refused(edited(tensors=lambda weights: {k: v / 0 for k, v in weights.items()}), "diverged")
    refused(edited('{"lora_parameters": {"scale": NaN}}'), "is damaged")
    for place in (edited(), tmp_path):
        (place / "lora.gguf").write_bytes(b"GGUF\3\0\0\0")
        refused(place / "lora.gguf", "in GGUF format, and mep reads only")
    cut = edited() / "adapters.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    refused(cut.parent, "is truncated")
    cli("run", three["a"], "hi", fails="is an adapter, not a whole model")
    cli("run", stock, "hi", "--adapter", three["a"], fails="a name and a path")
    cli("run", stock, "hi", "--adapter", "a=x", "--adapter", "a=y", fails="Two adapters")
    cli("run", stock, "hi", "--adapter", f"none={three['a']}", fails="can't name an adapter")


def test_load_refuses_what_only_a_session_can_do(stock, three):
    for option in [
        {"adapters": three},
        {"prompt_cache": "1GB"},
        {"parallel": 2},
        {"speculation": "on"},
        {"sampling": "model"},
    ]:
        with pytest.raises(mep.PagerError, match=rf"{min(option)} needs? a Session"):
            mep.load(stock, **option)
    mep.load(stock, resident=0.5, prompt_cache="off", parallel=1, sampling="greedy")


def test_a_checkpoint_of_the_training_and_a_config_saved_by_notepad(stock, three, tmp_path):
    folder = shutil.copytree(three["a"], tmp_path / "my adapter")
    config = folder / "adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"fine_tune_type": "LORA"}, indent=1),
        "utf-8-sig",
    )
    early = shutil.copy(three["b"] / "adapters.safetensors", folder / "0100_adapters.safetensors")
    model, _ = tiny.load(stock, resident=0.25, adapters={"early": early})
    tiny.assert_same(model, lora.resident(stock, three["b"]))

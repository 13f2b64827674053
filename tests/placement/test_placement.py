"""The classifier, profiles, the policy and the simulator."""

import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny

import mlx_expert_pager as mep
from mlx_expert_pager.model import tracer
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from mlx_expert_pager.paging.observer import RoutingRecorder
from mlx_expert_pager.placement import curve, simulation
from mlx_expert_pager.placement.classifier import TASKS, classify, examples
from mlx_expert_pager.placement.policy import TaskPolicy
from mlx_expert_pager.placement.simulation import Trace
from mlx_expert_pager.storage import profiles
from mlx_expert_pager.storage.traces import load_trace, save_trace
from mlx_expert_pager.texts import read_prompts


def test_the_classifier_on_model_labelled_prompts_it_was_not_built_from():
    built_from = {prompt.lower() for task in TASKS for prompt in examples(task)}
    labelled = read_prompts(Path(__file__).parents[1] / "data" / "held_out_prompts.jsonl")
    fresh = [(task, prompt) for task, prompt in labelled if prompt.lower() not in built_from]
    right = sum(classify(prompt) == task for task, prompt in fresh)
    assert len(fresh) >= 150 and right / len(fresh) >= 0.9, (right, len(fresh))


@pytest.mark.parametrize(
    ("prompt", "previous", "task"),
    [
        ("Fix this traceback", None, "code"),
        ("now make it shorter", "creative", "creative"),
        ("now make it shorter", "code", "code"),
        ("now translate it into French", "creative", "multilingual"),
        ("write a poem about the sea", "code", "creative"),
        ("これは何ですか", "code", "multilingual"),
        ("", None, "general"),
        ("hello", None, "general"),
    ],
)
def test_classifying(prompt, previous, task):
    assert classify(prompt, previous) == task


def routing(task, tokens, seed):
    """Each task has its own favourite experts."""
    odds = np.random.default_rng(task).normal(0, 1.5, (6, 1, 32))
    noise = np.random.default_rng(seed).gumbel(size=(6, tokens, 32))
    return Trace(np.argsort(-(odds + noise))[..., :4], 32)


def test_profiles_help_and_wrong_ones_do_no_harm():
    turns = simulation.joined([routing(task % 3, 96, task) for task in range(6)])
    rates = {f"{task}": routing(task, 500, 99).uses() / 500 for task in range(6)}
    right, wrong = dict(list(rates.items())[:3]), dict(list(rates.items())[3:])
    lru, best = simulation.lru(turns, 0.4), simulation.optimal(turns, 0.4)
    helped = simulation.mep(turns, 0.4, right)
    assert helped.miss_rate < 0.85 * lru.miss_rate and best.reads_per_token < helped.reads_per_token
    for profile in ({}, wrong):
        assert (
            helped.miss_rate < simulation.mep(turns, 0.4, profile).miss_rate < 1.03 * lru.miss_rate
        )


def test_routing_corrects_the_classifier_but_not_the_user():
    for fixed, believed in ((False, "1"), (True, "0")):
        policy = TaskPolicy(6, 32)
        policy.set_profiles({f"{task}": routing(task, 500, 9).uses() / 500 for task in range(2)})
        policy.expect("0", fixed)
        assert policy.task == "0"
        for token in routing(1, 8, 1).by_token():
            for keys in token:
                policy.used(keys[None])
            policy.tick(1)
        assert policy.task == believed


def test_replies_in_a_batch_each_count_as_they_would_alone():
    def worth(replies):
        policy = TaskPolicy(6, 32)
        for step in np.stack([trace.by_token() for trace in replies], axis=2):
            policy.begin(len(replies))
            for keys in step:
                policy.used(keys)
            policy.tick(len(replies))
        return policy.score

    replies = [routing(task, 20, task) for task in range(3)]
    assert worth(replies) == pytest.approx(np.mean([worth([one]) for one in replies], axis=0))


@pytest.mark.parametrize("one_graph", ["auto", "off"])
def test_the_policy_is_told_of_a_batch(one_graph, stock, monkeypatch):
    passes, tick = set(), TaskPolicy.tick
    monkeypatch.setattr(TaskPolicy, "tick", lambda p, n: passes.add((n, p._replies)) or tick(p, n))
    model, _ = mep.load(stock, resident=0.5, one_graph=one_graph)
    for shape in ((3, 1), (2, 5), (1, 6)):
        model(tiny.tokens(np.prod(shape).item()).reshape(shape))
    assert passes == {(3, 3), (10, 2), (6, 1)}
    with mep.Session(stock, resident=0.5, one_graph=one_graph, parallel=2) as session:
        for stream in [session.complete(text, max_tokens=200) for text in ("abcd", "efgh")]:
            stream.result()
    assert (2, 2) in passes


def test_the_optimum_on_a_known_sequence():
    uses = np.array([7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1])
    trace = Trace(uses.reshape(1, -1, 1), 10)
    assert (simulation.optimal(trace, 0.3).miss_rate, simulation.lru(trace, 0.3).miss_rate) == (
        0.45,
        0.6,
    )


def test_synthetic_routing_follows_the_curve():
    trace = curve.synthetic(4, 128, 8, 400)
    assert simulation.lru(trace, 0.33).miss_rate == pytest.approx(
        curve.miss_rate(0.33, False), rel=0.2
    )


def test_tracing_and_simulating(stock, tmp_path, cli):
    file = tmp_path / "code.npz"
    options = ("--resident", 0.25, "--json")
    reply = json.loads(cli("run", stock, "hi", "--max-tokens", 9, "--trace", file, *options).stdout)
    experts, count = load_trace(file)
    assert (experts.shape, count) == ((4, reply["prompt_tokens"] + 8, 2), 16)
    result = json.loads(
        cli("simulate", file, file, "--learn", file, "--plot", tmp_path / "p.svg", *options).stdout
    )
    assert 0 < result["optimal"]["reads_per_token"] < result["lru"]["reads_per_token"]
    assert (
        set(result["mep"]) == {"miss_rate", "reads_per_token"}
        and "optimal" in (tmp_path / "p.svg").read_text()
    )
    save_trace(tmp_path / "other.npz", experts[:2], 16)
    cli("simulate", file, tmp_path / "other.npz", *options, fails="different models")
    cli("simulate", stock / "config.json", *options, fails="not a trace")
    cli("simulate", file, "--resident", 0.01, fails="Use at least 0.125")


@pytest.mark.parametrize(("limit", "kept"), [(None, 22), ("format", 20), ("disk", 20)])
def test_a_trace_keeps_what_fits_and_replies_go_on(
    limit, kept, stock, tmp_path, monkeypatch, caplog
):
    model, _ = tiny.load(stock, resident=0.5, trace=tmp_path / "t.npz")
    runtime_of(model).observe(recorder := RoutingRecorder(4))
    model(tiny.tokens(20))
    if limit == "format":
        monkeypatch.setattr(tracer, "LONGEST", 20 * 4 * 2 * 2)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        if limit == "disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (20 * 4 * 2 * 2 + 3, before[1]))
        for _ in range(2):
            model(tiny.tokens(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    runtime_of(model).close()
    np.testing.assert_array_equal(load_trace(tmp_path / "t.npz")[0], recorder.routing()[:, :kept])
    assert caplog.text.count("The trace ends after 20 tokens") == bool(limit)


def test_a_trace_leaves_out_a_pass_that_did_not_reach_every_layer(tmp_path):
    traced = tracer.Tracer(tmp_path / "t.npz", 2, 16)
    for expert, layers in enumerate([2, 1, 0, 2]):
        for layer in range(layers):
            traced.routed(layer, np.array([[expert]]))
        traced.pass_ended()
    traced.close()
    assert load_trace(tmp_path / "t.npz")[0].tolist() == [[[0], [3]]] * 2


def profile_of(folder):
    return ModelSpec(folder, Options()).profiles()


def test_each_start_is_warmer_and_says_the_same(sharded, cli):
    ask = (
        "run",
        sharded,
        "Write a python function",
        "--max-tokens",
        24,
        "--resident",
        0.5,
        "--json",
    )
    first, second, plain = cli(*ask), cli(*ask), cli(*ask, "--policy", "lru")
    assert "mep calibrate" in first.stderr and "mep calibrate" not in second.stderr
    replies = {str(json.loads(result.stdout)["tokens"]) for result in (first, second, plain)}
    assert len(replies) == 1 or not tiny.ON_CPU  # A GPU's prefill rounds by what is in its slots.
    assert b"python" not in profile_of(sharded).path.read_bytes()
    model, _ = mep.load(sharded, resident=0.5, task="code")
    runtime_of(model).finish_prefetching()
    rates, resident = (
        profile_of(sharded).counts.popularity("code"),
        runtime_of(model).expert_map() < 2,
    )
    assert rates[resident].min() >= rates[~resident].max()
    assert (mep.stats(model).hits, mep.stats(model).prefetched) == (0, 32)


def test_a_long_prompt_leaves_the_hot_experts_alone(roomy):
    model, _ = mep.load(roomy, resident=0.25, task="mine", learn=False)
    hot = np.zeros((4, 256))
    hot[:, :32] = 0.9
    runtime_of(model).learner.use_rates({"mine": hot})
    runtime_of(model).finish_prefetching()
    model(tiny.tokens(256))
    assert mep.stats(model).misses > 100 and (runtime_of(model).expert_map()[:, :32] < 2).all()


def test_counts_fade_and_concurrent_savers_lose_none(stock, monkeypatch):
    uses = np.ones(64)

    def learn(profile):
        for _ in range(5):
            profile.learn("code", uses, 8)
            profile.save()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(learn, [profile_of(stock) for _ in range(4)]))
    assert profile_of(stock).counts.tokens["code"] == pytest.approx(160, rel=0.01)
    monkeypatch.setattr(profiles, "HALF_LIFE", 8)
    learn(profile_of(stock))
    assert profile_of(stock).counts.tokens["code"] < 25


def test_a_damaged_or_foreign_profile_is_set_aside(stock, hybrid, caplog):
    theirs = profile_of(hybrid)
    theirs.learn("code", np.ones(32), 8)
    theirs.save()
    path = profile_of(stock).path
    for number, (data, words) in enumerate(
        [(b"junk", "damaged"), (theirs.path.read_bytes(), "another model")]
    ):
        path.write_bytes(data)
        assert not profile_of(stock).counts.tokens and words in caplog.text
        assert path.with_suffix(f".set-aside-{number}").read_bytes() == data


def test_profiles_travel(stock, hybrid, tmp_path, home, cli):
    prompts, file = tmp_path / "p.jsonl", tmp_path / "profile.npz"
    prompts.write_text(
        '{"prompt": "Draft the lease", "task": "Legal"}\n{"prompt": "solve 2x + 3 = 9"}'
    )
    cli("calibrate", stock, "--prompts", prompts, "--max-tokens", 4, "--export", file)
    cli("shard", stock, "-o", tmp_path / "out")
    shutil.rmtree(home)
    assert set(profile_of(tmp_path / "out").counts.tokens) == {"legal", "math"}
    assert "legal" in cli("calibrate", stock, "--import", file).stdout
    cli("calibrate", hybrid, "--import", file, fails="another model")


def test_tasks_cannot_pile_up(stock):
    profile = profile_of(stock)
    for number in [*range(100), 0]:
        profile.learn(f"task{number}", np.ones(64), 1)
    profile.save()
    assert len(profile.counts.tokens) == profiles.MAX_TASKS and profile.counts.tokens["task0"] == 2

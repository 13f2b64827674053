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
from mlx_expert_pager.model import kvcache, tracer
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from mlx_expert_pager.paging.observer import RoutingRecorder
from mlx_expert_pager.placement import curve, simulation
from mlx_expert_pager.placement.classifier import (
    TASKS,
    WEIGHTS,
    classify,
    examples,
    features,
    hashed,
)
from mlx_expert_pager.placement.policy import LearnedPolicy
from mlx_expert_pager.placement.predictor import Predictor
from mlx_expert_pager.placement.simulation import Trace
from mlx_expert_pager.storage import profiles
from mlx_expert_pager.storage.traces import load_trace, save_trace
from mlx_expert_pager.texts import read_prompts
from shard_tools.formats.counts import Counts, read_weights


def test_the_classifier_on_model_labelled_prompts_it_was_not_built_from():
    built_from = {prompt.lower() for task in TASKS for prompt in examples(task)}
    labelled = read_prompts(Path(__file__).parents[1] / "data" / "held_out_prompts.jsonl")
    fresh = [(task, prompt) for task, prompt in labelled if prompt.lower() not in built_from]
    right = sum(classify(prompt) == task for task, prompt in fresh)
    assert len(fresh) >= 150 and right / len(fresh) >= 0.9, (right, len(fresh))


def test_the_classifier_was_fitted_to_the_prompts_as_they_are():
    """If not, run scripts/fit_classifier.py."""
    found = set().union(*(features(text.lower()) for task in TASKS for text in examples(task)))
    assert np.load(WEIGHTS)["hashes"].tolist() == sorted(set(map(hashed, found)))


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


def chained(tokens, seed):
    """Experts come in teams of four, and each team is usually followed by the next. Every expert is
    as popular as any other, so only what follows what can be learned."""
    strides = np.random.default_rng(seed).choice([1, 6, 11], tokens, p=[0.8, 0.1, 0.1])
    teams = strides.cumsum() % 16
    members = np.array([np.random.default_rng(n).permutation(64).reshape(16, 4) for n in range(2)])
    return Trace(members[:, teams], 64)


def test_the_score_learns_which_experts_follow_which():
    turns, weights = chained(300, 0), simulation.learned([chained(3000, 1)])
    trained, fresh = (simulation.mep(turns, 0.4, w).reads_per_token for w in (weights, None))
    lru, best = simulation.lru(turns, 0.4), simulation.optimal(turns, 0.4)
    assert best.reads_per_token < trained < 0.85 * fresh and fresh <= lru.reads_per_token


def test_profiles_help_and_wrong_ones_do_no_harm():
    turns = simulation.joined([routing(task % 3, 96, task) for task in range(6)])
    right, wrong = (
        simulation.learned([routing(task, 500, 99) for task in tasks])
        for tasks in (range(3), range(3, 6))
    )
    lru, best = simulation.lru(turns, 0.4), simulation.optimal(turns, 0.4)
    helped = simulation.mep(turns, 0.4, right)
    assert helped.miss_rate < 0.85 * lru.miss_rate and best.reads_per_token < helped.reads_per_token
    for weights in (None, wrong):
        assert helped.miss_rate < simulation.mep(turns, 0.4, weights).miss_rate < lru.miss_rate


def test_counts_without_weights_help():
    turns, policy = routing(0, 64, 0), LearnedPolicy(6, 32, 4)
    policy.predictor.reset(routing(0, 500, 99).uses() / 500)
    helped = simulation.replay(turns, 0.4, policy, 8)
    assert helped.miss_rate < 0.97 * simulation.mep(turns, 0.4).miss_rate


def run(policy, keys, replies=1, learn=True):
    """One pass, `[tokens, layers, top_k]`."""
    policy.begin(replies)
    for layer in keys.swapaxes(0, 1):
        policy.used(layer)
    policy.tick(len(keys), learn)


def test_a_prompt_teaches_what_its_tokens_would_one_by_one():
    keys, at_once, singly = chained(200, 0).by_token(), *(LearnedPolicy(2, 64, 4) for _ in range(2))
    run(at_once, keys)
    for token in keys:
        run(singly, token[None])
    assert not np.allclose(at_once.affinity, singly.affinity, atol=0.01)  # No pass waits for it.
    for policy in (at_once, singly):
        policy.predictor.catch_up()
    np.testing.assert_array_equal(at_once.affinity, singly.affinity)


def test_a_layer_that_reports_no_routing_keeps_its_weights():
    predictor = Predictor(2, 64, 4)
    predictor.study(chained(100, 0).by_token()[:, 1])
    same = (predictor.weights.affinity == predictor.untrained().weights.affinity).all(axis=(1, 2))
    assert same.tolist() == [True, False]


def test_replies_in_a_batch_each_count_as_they_would_alone():
    def recent_use(replies):
        policy = LearnedPolicy(6, 32, 4)
        policy.predictor.prior = lambda history: np.zeros((6, 32))
        for step in np.stack([trace.by_token() for trace in replies], axis=1):
            run(policy, step, len(replies), learn=False)
        return np.concatenate([policy.score[:-1], policy._history.ravel()])

    replies = [routing(task, 20, task) for task in range(3)]
    alone = np.mean([recent_use([one]) for one in replies], axis=0)
    assert recent_use(replies) == pytest.approx(alone, abs=1e-6)


@pytest.mark.parametrize("one_graph", ["auto", "off"])
def test_the_policy_is_told_of_a_batch(one_graph, stock, monkeypatch):
    passes = set()
    monkeypatch.setattr(
        LearnedPolicy,
        "_pass_ended",
        lambda _, keys, replies, learn: passes.add((len(keys), replies)),
    )
    model, _ = mep.load(stock, resident=0.5, one_graph=one_graph)
    for shape in ((3, 1), (2, 5), (1, 6)):
        model(tiny.tokens(np.prod(shape).item()).reshape(shape))
    assert passes == {(3, 3), (10, 2), (6, 1)}
    with mep.Session(stock, resident=0.5, one_graph=one_graph, parallel=2) as session:
        for stream in [session.complete(text, max_tokens=200) for text in ("abcd", "efgh")]:
            stream.result()
    assert (2, 2) in passes


@pytest.mark.parametrize("one_graph", ["auto", "off"])
def test_the_simulator_reads_what_the_runtime_does(one_graph, stock):
    options = {"one_graph": one_graph, "lookahead": "off", "paged_share": 1, "learn": False}
    model, _ = mep.load(stock, resident=0.5, **options)
    runtime_of(model).observe(recorder := RoutingRecorder(4))
    cache = kvcache.make(model)
    for token in tiny.tokens(80).T:
        model(token[None], cache=cache)
    simulated, stats = simulation.mep(Trace(recorder.routing(), 16), 0.5), mep.stats(model)
    assert (stats.misses, stats.prefetched) == (round(80 * simulated.reads_per_token), 0)


def test_the_optimum_on_a_known_sequence():
    uses = np.array([7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1])
    trace = Trace(uses.reshape(1, -1, 1), 10)
    assert (simulation.optimal(trace, 0.3).miss_rate, simulation.lru(trace, 0.3).miss_rate) == (
        0.45,
        0.6,
    )


def test_synthetic_routing_follows_the_curve():
    trace = curve.synthetic(4, 128, 8, 400)
    assert simulation.lru(trace, 0.33).miss_rate == pytest.approx(0.145, rel=0.2)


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


def test_a_long_prompt_leaves_the_experts_that_it_used_most(roomy):
    model, _ = mep.load(roomy, resident=0.1, learn=False)
    runtime_of(model).observe(recorder := RoutingRecorder(4))
    model(tiny.tokens(256))
    hot = Trace(recorder.routing()[:, -64:], 256).uses() >= 6
    assert mep.stats(model).misses > 2 * sum(runtime_of(model).slots) and hot.sum() > 10
    assert (runtime_of(model).expert_map()[hot] < 2).all()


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


def weights_in(path):
    weights = Predictor(4, 16, 2).weights
    return weights.affinity if read_weights(path, weights) else None


def test_what_the_score_learned_is_there_at_the_next_start(stock, tmp_path, home, cli):
    def policy_at_start():
        return runtime_of(mep.load(stock, resident=0.5, learn=False)[0])._policy

    untrained = policy_at_start().affinity
    cli("run", stock, "Write a python function", "--max-tokens", 40, "--resident", 0.5)
    learned = weights_in(profile_of(stock).path)
    assert not np.array_equal(learned, untrained)
    np.testing.assert_array_equal(policy_at_start().affinity, learned)
    cli("calibrate", stock, "--export", tmp_path / "mine.npz")
    shutil.rmtree(home)
    cli("calibrate", stock, "--import", tmp_path / "mine.npz")
    np.testing.assert_array_equal(policy_at_start().affinity, learned)


def test_calibration_trains_weights_that_owe_nothing_to_private_use(stock, tmp_path, home, cli):
    def calibrated():
        cli("calibrate", stock, "--task", "code", "--per-task", 1, "--max-tokens", 8)
        return weights_in(profile_of(stock).calibration)

    alone = calibrated()
    shutil.rmtree(home)
    cli("run", stock, "my secret plans " * 8, "--max-tokens", 40, "--resident", 0.5)
    np.testing.assert_array_equal(calibrated(), alone)
    assert not np.array_equal(alone, Predictor(4, 16, 2).weights.affinity)
    assert not np.array_equal(alone, weights_in(profile_of(stock).path))
    cli("shard", stock, "-o", tmp_path / "out")
    shutil.rmtree(home)
    model, _ = mep.load(tmp_path / "out", resident=0.5)
    np.testing.assert_array_equal(runtime_of(model)._policy.affinity, alone)


@pytest.mark.parametrize("fault", ["nan", "huge", "shape", "missing"])
def test_impossible_weights_are_refused(fault, stock, tmp_path, cli):
    Counts(profile_of(stock).counts.structure).save(tmp_path / "p.npz", Predictor(4, 16, 2).weights)
    arrays = dict(np.load(tmp_path / "p.npz"))
    layer = arrays.pop("affinity_3")
    if fault != "missing":
        arrays["affinity_3"] = {"nan": layer * np.nan, "huge": layer * 1e30, "shape": layer[0]}[
            fault
        ]
    np.savez(tmp_path / "p.npz", **arrays)
    cli("calibrate", stock, "--import", tmp_path / "p.npz", fails="damaged")

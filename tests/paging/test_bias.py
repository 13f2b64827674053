"""The biased router."""

import json
from contextlib import nullcontext

import lora
import mlx.core as mx
import numpy as np
import pytest
import tiny

import mlx_expert_pager as mep
from mlx_expert_pager.errors import UsageError
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.loading import open_model
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from mlx_expert_pager.paging import bias
from mlx_expert_pager.paging.layer import PagedLayers, Timings
from mlx_expert_pager.storage.store import Throttle
from shard_tools.routers import module_at, replace_module

EXPERTS, TOP_K = 16, 4
SIZES = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts"], TOP_K),
}
SIX = ["qwen3_moe", "qwen3_5_moe", "qwen3_next", "gpt_oss", "gemma4", "nemotron_h"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("bias"), **SIZES)


def decode(model, steps=12, rows=1):
    ids, cache = tiny.tokens(rows * (3 + steps)).reshape(rows, -1), kvcache.make(model)
    logits = [model(ids[:, :3], cache=cache)]
    logits += [model(ids[:, n : n + 1], cache=cache) for n in range(3, 3 + steps)]
    return mx.concatenate(logits, axis=1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(256, 8), (32, 4), (8, 2)])
def test_what_a_choice_keeps(experts, top_k, fused):
    dice = np.random.default_rng(0)
    logits = mx.array(dice.normal(0, 2, (500, experts))).astype(mx.bfloat16)
    resident = dice.random(experts) < 0.4

    def choose(scores, strength):
        call = mx.compile(bias._choose) if fused else bias._choose
        ranks = bias._Ranks.of(experts, top_k, strength)
        ids, new = map(
            np.array, call(scores, logits.astype(mx.float32), mx.array(resident), *ranks)
        )
        masks = np.zeros((2, *logits.shape), bool)
        for mask, values in zip(masks, (True, new)):
            np.put_along_axis(mask, ids, values, axis=1)
        return iter(masks)

    chosen, changed = choose(logits, 1.0)
    own, none = choose(logits, 0.0)
    values = np.array(logits.astype(mx.float32))
    best, ours = np.sort(values)[:, -top_k:], np.sort(values[chosen].reshape(-1, top_k))
    assert (np.sort(values[own].reshape(-1, top_k)) == best).all() and not none.any()
    first = top_k // 2
    assert (ours[:, -first:] == best[:, -first:]).all()
    kept = np.exp(ours).sum(axis=1) / np.exp(best).sum(axis=1)
    assert 0.8 - 1e-6 <= kept.min() < 0.85
    assert (changed == chosen & ~own).all() and changed.any(axis=1).mean() > 0.1
    assert not (changed & ~resident).any() and not (own & ~chosen & resident).any()
    assert (next(choose(logits * 8, 1.0)) == chosen).all()  # The bonus follows the spread.


@pytest.mark.parametrize("family", [*SIX, "granitemoe", "olmoe"])
def test_each_family_reads_less_and_changes_only_the_choice(family, tmp_path):
    tiny.make(tmp_path, family, **SIZES | {"norm_topk_prob": family != "olmoe"})
    options = {"resident": 0.5, "lookahead": "off", "paged_share": 1, "learn": False}
    exact, biased = (tiny.load(tmp_path, router_bias=b, **options)[0] for b in ("off", 0.7))
    wanted, got = decode(exact, 24), decode(biased, 24)
    # The prompt is exact, and so is its last token, which mlx-lm feeds alone.
    tiny.assert_close(got[:, :4], wanted[:, :4])
    assert mx.isfinite(got).all() and not mx.array_equal(got, wanted)
    stats, layers = mep.stats(biased), runtime_of(biased).plan.catalog.layers
    assert stats.biased_choices == 23 * len(layers) * TOP_K and 0.03 < stats.changed_fraction < 0.5
    assert stats.misses < 0.9 * mep.stats(exact).misses
    assert mep.stats(exact).biased_choices == 0


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h", "olmoe"])
def test_the_chosen_experts_get_their_true_weights(family, tmp_path):
    """OLMoE doesn't scale its weights to a sum of one, so hiding the others must not raise them."""
    tiny.make(tmp_path, family, **SIZES | {"norm_topk_prob": family != "olmoe"})
    model, _ = mep.load(tmp_path, resident=0.5, router_bias=1)
    runtime, seen = runtime_of(model), []
    path = runtime.plan.catalog.layers[0].path
    block = module_at(model, path.rpartition(".")[0])
    block.pop("shared_experts", None)
    if family == "nemotron_h":
        block.config.n_shared_experts = None

    def one_hot(x, ids):
        return (ids[..., None] == mx.arange(x.shape[-1])).astype(x.dtype)

    replace_module(model, path, one_hot)
    x = mx.random.normal((1, 64, tiny.WIDTH), key=mx.random.key(1)).astype(mx.bfloat16)
    router = block.get("gate") or block["router"]
    resident = np.broadcast_to(np.arange(EXPERTS) % 2 == 0, runtime.plan.catalog.shape)
    for context in (nullcontext(), router._bias.applied(resident, None)):
        with context:
            seen.append(np.array(block(x).astype(mx.float32))[0, :, :EXPERTS])
    exact, biased = seen
    assert ((exact > 0) != (biased > 0)).any(axis=1).sum() > 5
    if family == "nemotron_h":
        true = mx.sigmoid((x @ router.router.weight.T).astype(mx.float32))
    else:
        true = mx.softmax(router.router(x).astype(mx.float32), axis=-1)
    true = np.array(true)[0] * (biased > 0)
    if family != "olmoe":
        true *= (exact.sum(axis=1) / true.sum(axis=1))[:, None]
    np.testing.assert_allclose(biased, true, rtol=0.03)


@pytest.mark.parametrize("one_graph", ["auto", "off"])
def test_batches_and_guesses_count_each_choice_once(one_graph, folder):
    model, _ = mep.load(folder, resident=0.5, router_bias=1, one_graph=one_graph, lookahead="on")
    decode(model, 9, rows=3)
    stats = mep.stats(model)
    assert stats.biased_choices == 8 * 3 * 4 * TOP_K and 0 < stats.changed_fraction < 0.5


def test_experts_that_a_baked_build_lacks_are_never_chosen():
    present = np.arange(EXPERTS) % 4 > 0
    logits = mx.where(mx.array(present), mx.random.normal((200, EXPERTS)), -mx.inf)
    resident, ranks = mx.array(np.arange(EXPERTS) < 8), bias._Ranks.of(12, TOP_K, 2)
    ids, changed = mx.compile(bias._choose)(logits, None, resident, *ranks)
    hidden = mx.compile(bias._hide_others)(logits, ids)
    assert changed.any() and present[np.array(ids)].all()
    assert mx.array_equal(mx.sort(mx.argsort(hidden)[:, -TOP_K:]), mx.sort(ids))


def test_an_adapter_changes_a_router_before_the_bias_does(folder, tmp_path):
    options = {"resident": 0.5, "adapters": {"a": lora.make(tmp_path, folder, keys=["mlp.gate"])}}
    exact, biased = (tiny.load(folder, router_bias=b, **options)[0] for b in ("off", 1))
    tiny.assert_close(decode(biased)[:, :4], decode(exact)[:, :4])
    gate = module_at(biased, "model.layers.3.mlp.gate")
    assert type(gate.router) is type(module_at(exact, "model.layers.3.mlp.gate"))
    assert mep.stats(biased).changed_choices


def test_nothing_changes_when_every_expert_is_in_memory(folder):
    exact, biased = (tiny.load(folder, resident=1.0, router_bias=b)[0] for b in (0, "auto"))
    assert mx.array_equal(decode(exact), decode(biased)) and not mep.stats(biased).changed_choices


def test_a_reply_says_what_share_changed(folder, cli):
    ask = ("run", folder, "hi", "--resident", 0.5, "--max-tokens", 16)
    result = cli(*ask, "--router-bias", "0.8", "--json")
    reply = json.loads(result.stdout)
    assert 0 < reply["changed_choices"] < reply["biased_choices"] and "lossy" in result.stderr
    with mep.Session(folder, resident=0.5, router_bias="auto") as session:
        first, second = (
            session.complete(text, max_tokens=12).result().stats for text in ("ab", "cd")
        )
        assert first.changed_fraction > 0 and second.changed_fraction > 0
        assert first.changed_choices + second.changed_choices <= session.stats().changed_choices


def test_the_plan_forecasts_it(folder, cli):
    ask = ("plan", folder, "--resident", 0.3, "--read-rate", "1MB")
    exact, biased = (
        json.loads(cli(*ask, "--json", "--router-bias", b).stdout) for b in (0, "auto")
    )
    ratio = biased["forecast_bytes_read_per_token"] / exact["forecast_bytes_read_per_token"]
    assert 0.4 < ratio < 0.7 and biased["forecast_tps"] > 1.3 * exact["forecast_tps"]
    assert "With --router-bias auto" in cli(*ask).stdout


def test_eval_scores_it_token_by_token(folder, cli):
    given = ("eval", folder, "--task", "code", "--tokens", 32, "--resident", 0.5, "--json")
    r = json.loads(cli(*given, "--router-bias", 1).stdout)["code"]
    assert r["kl_divergence"] > 1e-5 and r["changed_fraction"] > 0.03
    assert r["bytes_read_per_token"] < 0.9 * r["reference_bytes_read_per_token"]
    cli(*given, fails="--against")


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("deepseek_v3", {}, "deepseek_v3 models can't be biased"),
        ("qwen3_moe", {"num_experts_per_tok": 1}, "picks one expert"),
    ],
)
def test_a_router_that_it_cannot_serve_is_refused_by_name(family, changes, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        mep.load(tiny.make(tmp_path, family, **changes), resident=0.5, router_bias="auto")


@pytest.mark.parametrize("value", ["on", -0.1, 2.5, "nan", float("inf"), [1]])
def test_a_bad_strength_is_refused(value, folder):
    with pytest.raises(UsageError, match="off, auto or a number from 0 to 2"):
        mep.load(folder, router_bias=value)


def test_a_prompt_is_read_exactly_also_when_it_is_cached(folder):
    def first_token(session):
        reply = session.complete("a prompt", max_tokens=1, logprobs=3).result()
        return reply.logprobs, reply.stats.biased_choices

    with mep.Session(folder, resident=0.5) as session:
        wanted, _ = first_token(session)
    with mep.Session(folder, resident=0.5, router_bias=1) as session:
        assert session.complete("a prompt", max_tokens=8).result().stats.changed_choices
        got, choices = first_token(session)
    assert not choices and (got == wanted or not tiny.ON_CPU)


def test_a_cache_is_reused_only_under_the_setting_that_made_it(folder, tmp_path):
    def reused(setting):
        with mep.Session(folder, resident=0.5, router_bias=setting, prompt_cache="9MB") as session:
            return session.complete("ab" * 60, max_tokens=4).result().stats.cached_tokens

    assert [bool(reused(b)) for b in (0.5, 0.5, "off", 0.6, 0)] == [False, True, False, False, True]
    with mep.Session(folder, resident=0.5, router_bias=0.5) as session:
        session.chat("hi", max_tokens=8)
        session.save(tmp_path / "chat")
    for setting in (0.5, "off"):
        with mep.Session(folder, resident=0.5, router_bias=setting) as session:
            cached = (
                session.resume(tmp_path / "chat").chat("more", max_tokens=1).stats.cached_tokens
            )
            assert bool(cached) == (setting == 0.5)


def test_the_choices_of_a_step_that_is_still_running_count_as_resident(folder):
    model, _ = mep.load(folder, resident=0.5, router_bias=1)
    ours, nothing = runtime_of(model)._bias, np.zeros((4, EXPERTS), bool)
    logits = mx.random.normal((3, 1, EXPERTS), key=mx.random.key(0))
    with ours.applied(nothing, None) as first:
        chosen = ours.choose(0, logits)
    with ours.applied(nothing, first) as second:
        assert set(np.flatnonzero(second.resident[0])) == set(chosen.flatten().tolist())
        assert second.resident[0].sum() > TOP_K and not second.resident[1].any()


def test_a_session_biases_its_batches(folder):
    with mep.Session(folder, resident=0.5, router_bias=1, parallel=2, sampling="greedy") as session:
        streams = [session.complete(text, max_tokens=40) for text in ("abcd", "efgh")]
        tokens = sum(len(stream.result().tokens) for stream in streams)
        stats = session.stats()
    assert 0.8 * tokens < stats.biased_choices / (4 * TOP_K) <= tokens and stats.changed_choices


@pytest.mark.parametrize(
    ("waits", "flags", "mentions"), [(1, (), 1), (0, (), 0), (1, ("--router-bias", "off"), 0)]
)
def test_the_chat_mentions_it_once_if_the_disk_is_the_limit(
    waits, flags, mentions, folder, cli, monkeypatch
):
    timings = Timings(decoded_tokens=40, decode_seconds=2, decode_read_seconds=waits)
    monkeypatch.setattr(PagedLayers, "timings", timings)
    result = cli("chat", folder, "--resident", 0.5, "--max-tokens", 2, *flags, stdin="a\nb\n")
    assert result.stderr.count("--router-bias auto") == mentions


def test_a_slow_disk_is_seen_to_be_the_limit(folder):
    spec = ModelSpec(folder, Options(resident=0.3))
    model = open_model(spec, caller_owns_cache=True, throttle=Throttle(2e6))
    decode(model, 16)
    assert runtime_of(model).bias_would_help

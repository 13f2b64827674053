"""Requests that run together: each gets the reply that it would get alone."""

import asyncio
import contextlib
import itertools
import json
import random
import types

import lora
import mlx.core as mx
import numpy as np
import pytest
import tiny
from waiting import occupied, wait_until

import mlx_expert_pager as mep
from mlx_expert_pager import backends
from mlx_expert_pager.backends import FastCpuBackend
from mlx_expert_pager.chat import grammar
from mlx_expert_pager.chat.request import Request
from mlx_expert_pager.engine import turns
from mlx_expert_pager.engine.batch import Batch
from mlx_expert_pager.engine.engine import Engine
from mlx_expert_pager.engine.prefixes import cache
from mlx_expert_pager.engine.prefixes.cache import PrefixCache
from mlx_expert_pager.engine.rounding import Rounding
from mlx_expert_pager.engine.sampler import Sampler
from mlx_expert_pager.engine.sequence import Sequence
from mlx_expert_pager.errors import GateGaveUp
from mlx_expert_pager.measure import shapes, synthetic
from mlx_expert_pager.memory import costs
from mlx_expert_pager.memory.ledger import Ledger
from mlx_expert_pager.memory.lending import Chunk
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.model.kvcache import rows
from mlx_expert_pager.model.layerwise import LayerwisePrefill
from mlx_expert_pager.model.runner import Runner
from mlx_expert_pager.paging.slots.gates import Gates
from mlx_expert_pager.paging.trial import Trials

# A GPU's batches round differently. In float32 that is too little to change a token.
PRECISE = {} if tiny.ON_CPU else {"dtype": mx.float32}
KINDS = ["stock", "hybrid", "windowed"]
TEXT = "".join(random.Random(0).choices("abcdefghij ", k=3000))  # A token for each letter.
REQUESTS = [
    (TEXT[:5], {"max_tokens": 6}),
    (TEXT[100:190], {"max_tokens": 24}),
    (TEXT[200:240], {"max_tokens": 12, "temperature": 1.0, "seed": 3, "top_k": 40}),
    (TEXT[300:320], {"max_tokens": 18, "task": "code"}),
    (TEXT[400:470], {"max_tokens": 9}),
    (TEXT[500:501], {"max_tokens": 14}),
]


def model_fixture(name, family, **changes):
    @pytest.fixture(scope="module", name=name)
    def made(tmp_path_factory):
        return tiny.make(tmp_path_factory.mktemp("models") / name, family, **changes | PRECISE)

    return made


_stock = model_fixture("stock", "qwen3_moe", num_experts=16)
_hybrid = model_fixture("hybrid", "qwen3_5_moe")
_windowed = model_fixture("windowed", "gpt_oss")


def session_on(folder, parallel=4, **options):
    options = {"resident": 0.5, "learn": False, "speculation": "off", **options}
    return mep.Session(folder, parallel=parallel, **options)


def start(session, requests):
    """All are in the queue, in this order, before the first runs."""
    streams = []
    with occupied(session):
        for text, options in requests:
            streams.append(session.complete(text, **options))
            wait_until(lambda: len(session.engine._thread._waiting) == len(streams))
    return streams


def together(session, requests):
    return [stream.result().tokens for stream in start(session, requests)]


def alone(folder, requests, **options):
    with session_on(folder, 1, **options) as session:
        return [session.complete(text, **more).result().tokens for text, more in requests]


@pytest.fixture
def widths(monkeypatch):
    """Of every decode pass but the trial. Timing never splits a batch here."""
    found, run = [], Runner.run

    def watched(self, step):
        found.extend([step.shape[0]] * step.provisional)
        return run(self, step)

    monkeypatch.setattr(Runner, "run", watched)
    monkeypatch.setattr(turns, "DISK_BOUND", 100)
    monkeypatch.setattr(turns, "STARVED", 100)
    monkeypatch.setattr(turns, "SLICE_SECONDS", 1000)
    return found


@pytest.fixture
def at_token(monkeypatch):
    """`at_token[text, n]` is called on the engine's thread with that prompt's n-th token."""
    hooks, append = {}, Sequence.append

    def hooked(self, token):
        append(self, token)
        for text, count in list(hooks):
            if self.history[:-count] == self.prompt.tokens == tiny.encode(text):
                hooks.pop((text, count))()

    monkeypatch.setattr(Sequence, "append", hooked)
    return hooks


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"kv_bits": 4, "resident": 1}),
        ("qwen3_5_moe", {"one_graph": "on", "kv_bits": 8}),
        ("qwen3_5_moe", {"one_graph": "off", "resident": 0.25}),
        ("gpt_oss", {"one_graph": "on"}),
        ("deepseek_v3", {}),
    ],
)
def test_logits_are_the_same_alone_as_in_any_batch(family, options, tmp_path, widths, monkeypatch):
    logits, sample = {}, Sampler.__call__

    def watched(self, row, history):
        logits.setdefault(self._request.max_tokens, []).append(row.astype(mx.float32))
        mx.async_eval(logits[self._request.max_tokens][-1])
        return sample(self, row, history)

    def taken():
        return {key: np.concatenate(logits.pop(key)) for key in list(logits)}

    monkeypatch.setattr(Sampler, "__call__", watched)
    options = options | {"kv_bits": None} if not kvcache.device_can_quantize() else options
    folder = tiny.make(tmp_path / family, family, **PRECISE)
    wanted, wanted_logits = alone(folder, REQUESTS, **options), taken()
    assert set(widths) == {1}
    with session_on(folder, **options) as session:
        assert together(session, REQUESTS) == wanted
        session.runtime.check()
    # MLX's CUDA build gets a batch of latent attention wrong, so there its replies take turns.
    turns_only = family == "deepseek_v3" and mx.cuda.is_available() and set(widths) == {1}
    assert turns_only or ({2, 3, 4} <= set(widths) and max(widths) == 4)
    got = taken()
    assert got.keys() == wanted_logits.keys()
    for key, rows_alone in wanted_logits.items():
        tiny.assert_close(mx.array(got[key]), mx.array(rows_alone))


def test_each_has_its_own_grammar_penalties_and_adapter(stock, tmp_path, widths):
    adapters = {name: lora.make(tmp_path / name, stock, seed) for seed, name in enumerate("ab")}
    options = [
        {"schema": {"const": "the one and only"}},
        {"schema": {"type": "array", "items": {"enum": [7]}, "minItems": 5, "maxItems": 5}},
        {"repetition_penalty": 1.5},
        {},
        *[{"adapter": "a"}, {"adapter": "a", "temperature": 1.0, "seed": 1}, {"adapter": "b"}],
    ]
    requests = [(TEXT[:40], {"max_tokens": 30, **more}) for more in options]
    with session_on(stock, 8, adapters=adapters) as session:
        replies = [stream.result() for stream in start(session, requests)]
        with pytest.raises(mep.PagerError, match="no adapter called 'c'"):
            session.chat("Hi", adapter="c")
    assert [json.loads(reply.text) for reply in replies[:2]] == ["the one and only", [7] * 5]
    assert len({tuple(reply.tokens) for reply in replies}) == len(requests) and max(widths) == 4
    assert [reply.tokens for reply in replies] == alone(stock, requests, adapters=adapters)


@pytest.mark.parametrize("kind", KINDS)
def test_others_carry_on_when_one_joins_is_cancelled_or_fails(kind, request, widths, at_token):
    folder = request.getfixturevalue(kind)
    requests = [(TEXT[at : at + 40], {"max_tokens": 20}) for at in (0, 100, 200, 300)]
    wanted, streams = alone(folder, requests), []

    def join():
        streams.append(session.complete(requests[3][0], **requests[3][1]))
        wait_until(lambda: session.engine._thread._waiting)

    with session_on(folder) as session:
        at_token[requests[0][0], 3] = join
        at_token[requests[1][0], 8] = lambda: streams[1].cancel()
        at_token[requests[2][0], 12] = lambda: 1 / 0
        with occupied(session):
            streams += [session.complete(text, **options) for text, options in requests[:3]]
            wait_until(lambda: len(session.engine._thread._waiting) == 3)
        assert [streams[i].result().tokens for i in (0, 3, 1)] == [*wanted[::3], wanted[1][:8]]
        assert streams[1].result().finish_reason == "cancelled" and max(widths) == 4
        with pytest.raises(ZeroDivisionError):
            streams[2].result()
        assert together(session, requests) == wanted  # From the caches that they left.


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_a_batchs_step_is_taken_again_when_a_gate_gives_up(kind, request, widths, monkeypatch):
    folder, report, failures = request.getfixturevalue(kind), Gates.report, []

    def give_up_now_and_then(self, top_ks):
        if widths and widths[-1] > 1 and len(widths) % 3 == 0:
            failures.append(widths[-1])
            raise GateGaveUp
        report(self, top_ks)

    wanted = alone(folder, REQUESTS)
    monkeypatch.setattr(Gates, "report", give_up_now_and_then)
    monkeypatch.setattr("mlx_expert_pager.paging.slots.gates.FIRST_REST", 0)
    with session_on(folder, one_graph="on") as session:
        assert together(session, REQUESTS) == wanted and len(failures) > 3


def test_a_model_that_cannot_be_batched_takes_turns(stock, widths, monkeypatch, caplog):
    monkeypatch.delattr(rows._AttentionRows, "update_and_fetch")
    with caplog.at_level("INFO"), session_on(stock) as session:
        assert together(session, REQUESTS[:3]) == alone(stock, REQUESTS[:3])
    assert set(widths) == {1} and caplog.text.count("Replies take turns") == 1


@pytest.mark.parametrize(("error", "widest"), [(0.02, 3), (1, 1)])
def test_a_gpu_may_round_a_batch_but_not_get_it_wrong(error, widest, stock, widths, monkeypatch):
    tried = Rounding._try

    def noisy(self, sequences):
        logits = tried(self, sequences)
        return logits + (len(sequences) > 1) * error * logits.std() * mx.random.normal(logits.shape)

    monkeypatch.setattr(Rounding, "_try", noisy)
    with session_on(stock) as session:
        monkeypatch.setattr(session.runtime.backend, "parallel_rows", True)
        together(session, REQUESTS[:3])
    assert max(widths) == widest


@pytest.mark.parametrize("kind", ["stock", "hybrid"])
def test_a_short_request_overtakes_a_long_prompt(kind, request, monkeypatch):
    folder, ended, end = request.getfixturevalue(kind), [], Batch._end
    requests = [(TEXT[:1500], {"max_tokens": 4}), (TEXT[:300] + "X", {"max_tokens": 3})]
    wanted = alone(folder, requests, prefill_chunk=128)

    def watched(self, sequence, *args, **kwargs):
        ended.append([bool(other.prefill_ends) for other in self.running])
        end(self, sequence, *args, **kwargs)

    monkeypatch.setattr(Batch, "_end", watched)
    monkeypatch.setattr(turns, "SLICE_SECONDS", 0)
    with session_on(folder, prefill_chunk=128) as session:
        assert together(session, requests) == wanted
    assert ended[0] == [True, False]


@pytest.mark.parametrize("kind", ["stock", "hybrid"])
def test_a_system_prompt_that_several_share_is_read_once(kind, request, widths):
    folder = request.getfixturevalue(kind)
    requests = [(TEXT[:600] + letter * 9, {"max_tokens": 8}) for letter in "XYZ"]
    with session_on(folder) as session:
        replies = [stream.result() for stream in start(session, requests)]
    assert [reply.stats.cached_tokens >= 512 for reply in replies] == [False, True, True]
    assert max(widths) == 3 and [reply.tokens for reply in replies] == alone(folder, requests)


def test_one_goes_on_from_a_checkpoint_that_its_own_room_displaces(windowed, at_token):
    """Alone, the first keeps a fifth checkpoint, at 512 tokens. Beside the second it can't."""
    first, second, joined = TEXT[:2561], (TEXT[:520] + "X", {"max_tokens": 8}), []

    def join():
        joined.append(session.complete(second[0], **second[1]))
        wait_until(lambda: session.engine._thread._waiting)

    with session_on(windowed, resident=1, context=3072) as session:
        at_token[first, 1] = join
        session.complete(first, max_tokens=4).result()
        reply = joined[0].result()
    assert reply.stats.cached_tokens == 512
    assert [reply.tokens] == alone(windowed, [second], resident=1)


def test_a_cancelled_layerwise_prefill_leaves_no_keys_that_are_not_charged(
    stock, steady, monkeypatch
):
    step = LayerwisePrefill.advance

    def cancelling(self, *args):
        going_on = step(self, *args)
        if self.progress > 0.5:
            session.cancel()
        return going_on

    monkeypatch.setattr(LayerwisePrefill, "advance", cancelling)
    with session_on(stock, prefill_chunk=256) as session:
        session.complete(TEXT[:40], max_tokens=1).result()
        assert session.complete(TEXT[:2500]).result().finish_reason == "cancelled"
        assert session.complete(TEXT[:50], max_tokens=1).result().stats.cached_tokens == 40
        held = session.engine.run(
            lambda: sum(cache.nbytes for cache in session.engine._prefixes._idle)
        )
        assert held <= session.runtime.statement()["kv_cache"]


def test_a_lower_budget_takes_back_a_loan_before_the_next_token(roomy, steady, monkeypatch):
    excess, choose = [], turns.Turns.next

    def choosing(self, running):
        """The last prompt is read until it has a loan. Then the budget falls, and it waits."""
        runtime = session.runtime
        if runtime.plan.budget < generous:
            excess.append(sum(runtime.statement().values()) - runtime.plan.budget)
            return choose(self, running[:1])
        if runtime.statement()["prefill"] > runtime.plan.workspace:
            runtime.set_budget(runtime.plan.min_budget + 10**6)
        return choose(self, running[-1:])

    monkeypatch.setattr(turns.Turns, "next", choosing)
    with session_on(roomy, budget="1GB", resident=None, context=2048) as session:
        session.set_budget(generous := session.runtime.plan.min_budget + 6 * 10**7)
        reply, _ = start(session, [("X", {"max_tokens": 2}), (TEXT[:900], {})])
        reply.result()
    assert max(excess) <= 0


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_one_that_memory_cannot_hold_waits_and_goes_on(kind, request, steady, widths, monkeypatch):
    folder, paused, pause = request.getfixturevalue(kind), [], Batch.pause
    requests = [(letter + TEXT[:399], {"max_tokens": 30}) for letter in "AB"]
    wanted, held, unread = alone(folder, requests, resident=1), [], []

    def limit(self, replies):
        """Two fit at first, but not once both have grown."""
        return self.plan.replies([440, 440]) if replies > 1 else self.kv_planned

    def watched(self, sequence):
        paused.append(len(sequence.history))
        held.append(self._runtime.statement())
        layers = sequence.cache
        pause(self, sequence)
        unread.append(len(sequence.history) - len(layers.tokens))

    monkeypatch.setattr(cache, "CACHE_STEP", 64)  # So that they outgrow their first room soon.
    monkeypatch.setattr(Ledger, "kv_limit", limit)
    monkeypatch.setattr(Batch, "pause", watched)
    with session_on(folder, budget="1GB", resident=None, context=512) as session:
        assert together(session, requests) == wanted
        assert paused and min(paused) > 400 and max(widths) == 2
        assert set(unread) == {1}  # With none, it would have to go back to a checkpoint.
        assert held[0]["replies"] > 0 == session.runtime.statement()["replies"]


def test_at_the_least_budget_requests_wait_for_room(stock, steady, widths, at_token):
    requests = [(letter + TEXT[:8], {"max_tokens": 5}) for letter in "ABCDEFGH"]
    with session_on(stock, 8, budget="1GB", resident=None, context=256) as session:
        session.set_budget(budget := session.runtime.plan.min_budget)
        few = together(session, requests)
        assert max(widths) == 1
        at_token[requests[0][0], 1] = lambda: session.set_budget(budget + 10**8)
        assert together(session, requests) == few and max(widths) == 8


def test_the_charge_for_replies_follows_the_chunk_that_it_leaves(windowed, steady):
    """Windows hold a chunk, and a chunk has a share of what the charge leaves."""

    def admit_and_step():
        runtime, prefixes = session.runtime, session.engine._prefixes
        least, narrowed = runtime.plan.min_budget, 0
        for spare in range(2, 40):
            runtime.set_budget(least + spare * 10**6)
            chunk, caches = runtime.plan.chunk, []
            while len(caches) < 3 and prefixes.has_room(1500):
                caches.append(prefixes.take([1] * 1500, [], None, Request()))
            for running in caches:
                assert prefixes.reserve(running, 1500)
                parts = runtime.statement()
                needed = runtime.plan.replies([prefixes._with_spare(1500)] * len(caches))
                assert needed <= parts["kv_cache"] + parts.get("replies", 0)
                assert sum(parts.values()) <= runtime.plan.budget
            narrowed += runtime.plan.chunk < chunk
            for running in caches:
                prefixes.release(running)
        return narrowed

    with session_on(windowed, budget="1GB", resident=None, context=2048) as session:
        assert session.engine.run(admit_and_step)


def test_replies_are_offered_no_room_that_a_prompt_has_borrowed(roomy, steady):
    with session_on(roomy, budget="1GB", resident=None, context=8192) as session:
        runtime, ledger = session.runtime, session.runtime.ledger
        session.set_budget(runtime.plan.min_budget + 10**8)
        lent = runtime.lender.lend(0, [Chunk(runtime.plan.chunk)] * 200).nbytes
        session.engine.charge("schemas", 10**8 - lent - 10**6)
        ledger.hold_kv(limit := int(ledger.kv_limit(2)))
        assert ledger.kv_held == limit


def test_a_conversations_turns_stay_in_order(stock):
    asked = [f"Question {n}" for n in range(6)]

    async def ask_all(conversation):
        await asyncio.gather(*(conversation.achat(text, max_tokens=2) for text in asked))

    with session_on(stock) as session:
        streams = [session.stream(text, max_tokens=2) for text in asked[:3]]
        with pytest.raises(mep.PagerError):
            session.stream("Refused, and holding nobody up", max_tokens=-1)
        streams += [session.stream(text, max_tokens=2) for text in asked[3:]]
        replies = [stream.result().text for stream in streams]
        assert [m["content"] for m in session.messages[::2]] == asked
        assert [m["content"] for m in session.messages[1::2]] == replies
        asyncio.run(ask_all(other := session.conversation()))
        assert other.messages == session.messages


def test_a_later_turn_sent_as_messages_waits_for_the_earlier(stock, widths):
    first = [{"role": "user", "content": "Hi"}]
    later = [*first, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "More"}]
    with session_on(stock) as session:
        with occupied(session):
            streams = []
            for messages in (first, later):
                streams.append(session.stream(messages, max_tokens=8))
                wait_until(lambda: len(session.engine._thread._waiting) == len(streams))
        assert [len(stream.result().tokens) for stream in streams] == [8, 8]
    assert set(widths) == {1}


class Waiting:
    def __init__(self, prefill_ends=(), adapter=None):
        self.prefill_ends, self.cache = prefill_ends, types.SimpleNamespace(adapter=adapter)


def simulate(running, cost, steps, joining=None, chosen_share=1 / 16):
    """Who takes each step, when `cost` gives its seconds, and those of them spent on reads."""
    clocks, taken = np.zeros(2), []
    policy = turns.Turns(
        lambda _: True, chosen_share, Trials(), lambda: clocks[1], lambda: clocks[0]
    )
    for step in range(steps):
        running = running + (joining or {}).get(step, [])
        taken.append(policy.next(running))
        clocks += cost(taken[-1])
        policy.done()
    return taken


@pytest.mark.parametrize(
    ("batch", "least", "most"), [((0.2, 0), 1, 1), ((0.3, 0.2), 0.98, 1), ((0.6, 0.5), 0, 0.02)]
)
def test_requests_take_turns_where_a_batch_loses(batch, least, most):
    running = [Waiting() for _ in range(4)]
    taken = simulate(running, lambda chosen: batch if len(chosen) > 1 else (0.1, 0.05), 8000)
    tokens = [sum(sequence in chosen for chosen in taken) for sequence in running]
    assert least <= sum(len(chosen) for chosen in taken if len(chosen) > 1) / sum(tokens) <= most
    assert max(tokens) - min(tokens) <= 2 * turns.LONG_TURN


@pytest.mark.parametrize(("chosen_share", "first_batch"), [(1 / 16, 2000), (1 / 4, 100)])
def test_a_starved_disk_begins_with_turns_unless_experts_are_shared(chosen_share, first_batch):
    joining = {100: [Waiting() for _ in range(3)]}
    taken = simulate([Waiting()], lambda _: (0.1, 0.08), 3000, joining, chosen_share)
    widths = list(map(len, taken))
    assert first_batch <= widths.index(4) <= 1.2 * first_batch and widths[-1] == 4


def test_a_batch_that_beats_a_lone_reply_is_not_interrupted_for_a_trial():
    joining = {100: [Waiting() for _ in range(3)]}
    taken = simulate([Waiting()], lambda _: (0.1, 0.05), 500, joining)
    assert set(map(len, taken[100:])) == {4}


def test_turns_are_long_but_a_latecomer_is_served_at_once():
    def cost(chosen):
        return (0.9, 0.8) if len(chosen) > 1 else (0.1, 0.08)

    first, second, late = Waiting(), Waiting(), Waiting()
    taken = simulate([first, second], cost, 1300, {700: [late]})
    runs = [(chosen, len(list(steps))) for chosen, steps in itertools.groupby(taken)]
    assert runs[:5] == [
        ([first, second], 16),
        ([first], 512),
        ([second], 172),
        ([late], 32),
        ([first], 512),
    ]


def test_the_batches_of_different_adapters_take_turns():
    running = [Waiting(adapter=name) for name in "aabbc"]
    taken = simulate(running, lambda _: (0.1, 0), 640)
    tokens = [sum(sequence in chosen for chosen in taken) for sequence in running]
    assert tokens == [160, 160, 160, 160, 320]


def test_prompts_and_replies_share_the_time():
    running = [Waiting([9999]), Waiting([9999]), Waiting()]
    taken = simulate(running, lambda chosen: (0.4 if chosen[0].prefill_ends else 0.02, 0), 2000)
    order = "".join(str(running.index(chosen[0])) for chosen in taken)
    assert order.count("2") * 0.02 == pytest.approx(order.count("0") * 0.8, rel=0.1)
    assert abs(order.count("0") - order.count("1")) <= 1
    assert max(map(len, order.split("2"))) * 0.4 < 1.5 * turns.SLICE_SECONDS


def test_a_request_that_is_cancelled_as_it_is_admitted_harms_no_other(stock, monkeypatch, at_token):
    has_room, late = PrefixCache.has_room, []

    def cancelling(self, length):
        late[0].cancel()
        return has_room(self, length)

    def join():
        monkeypatch.setattr(PrefixCache, "has_room", cancelling)
        late.append(session.complete("b", max_tokens=4))
        wait_until(lambda: session.engine._thread._waiting)

    with mep.Session(stock, resident=0.5, parallel=2) as session:
        wanted = session.complete("a", max_tokens=20).result().tokens
        at_token["a", 2] = join
        chunks = list(other := session.complete("a", max_tokens=20))
        assert late[0].result().finish_reason == "cancelled"
        assert chunks and other.result().tokens == wanted


def test_the_first_schema_waits_for_memory_that_other_replies_hold(stock, steady, monkeypatch):
    requests = [(letter, {"max_tokens": 4}) for letter in "AB"]
    requests.append(("C", {"schema": {"type": "boolean"}}))
    wanted = alone(stock, requests)
    monkeypatch.setattr(grammar, "BUILDING_BYTES", 95 * 10**6 // tiny.VOCABULARY)
    monkeypatch.setattr(costs, "SAMPLING_BYTES", 15 * 10**6 // tiny.VOCABULARY)
    with session_on(stock, budget="1GB", resident=None, context=64) as session:
        session.set_budget(session.runtime.plan.min_budget + 10**8)
        assert together(session, requests) == wanted


@pytest.fixture
def cpu_costs(monkeypatch):
    """For budgets that are cut to the megabyte."""
    names = ["cache_bytes", "fuses_attention", "layers_in_flight", "frees_late", "opening_tokens"]
    for name in [*names, "resize_step", "tile_rows", "joined_waves"]:
        monkeypatch.setattr(type(backends.choose("fast")), name, getattr(FastCpuBackend, name))


@pytest.fixture
def during_layerwise(roomy, steady, cpu_costs, monkeypatch):
    """Runs a long prompt, which others join once a share of its first loan is used. Returns the
    order in which loans closed and requests ended, the latter by their first letters."""
    events, step, close, end = [], LayerwisePrefill.advance, LayerwisePrefill.close, Batch._end

    def closing(self):
        events.append("layerwise" if self.done else "dropped")
        close(self)

    def ending(self, sequence, *args, **kwargs):
        events.append(next(c for c in "LJPQ" if tiny.encode(c) == sequence.prompt.tokens[:1]))
        end(self, sequence, *args, **kwargs)

    def run(share, requests, building=25 * 10**6, parallel=4):
        streams, options = [], {"context": 512, "prefill_chunk": 8, "kernels": "fast"}

        def stepping(self, *args):
            while self.progress >= share and len(streams) < len(requests):
                text, more = requests[len(streams)]
                streams.append(session.complete(text, **{"max_tokens": 2} | more))
                wait_until(lambda: len(session.engine._thread._waiting) == len(streams))
            assert sum(session.runtime.statement().values()) <= session.runtime.plan.budget
            return step(self, *args)

        monkeypatch.setattr(LayerwisePrefill, "advance", stepping)
        with session_on(roomy, parallel, budget="1GB", resident=None, **options) as session:
            size = session.runtime.plan.shape.vocabulary
            monkeypatch.setattr(grammar, "BUILDING_BYTES", building // size)
            session.set_budget(session.runtime.plan.min_budget + 30 * 10**6)
            assert len(session.complete("L" + TEXT[:450], max_tokens=1).result().tokens) == 1
            for stream in streams:
                with contextlib.suppress(mep.BudgetError):
                    stream.result()
        return events

    monkeypatch.setattr(LayerwisePrefill, "close", closing)
    monkeypatch.setattr(Batch, "_end", ending)
    monkeypatch.setattr(turns, "SLICE_SECONDS", 0)
    return run


SCHEMA = "J", {"schema": {"type": "boolean"}}


def test_a_schema_waits_for_one_layerwise_prefill_and_holds_up_no_plain_request(during_layerwise):
    events = during_layerwise(0.4, [SCHEMA, ("P", {})])
    assert events[:3] == ["P", "layerwise", "J"] and events[-2:] == ["layerwise", "L"]


def test_a_request_that_is_overtaken_keeps_its_place(during_layerwise):
    events = during_layerwise(0.4, [SCHEMA, ("P", {})], parallel=2)
    assert events[:3] == ["layerwise", "J", "P"]


def test_a_layerwise_prefill_that_has_barely_begun_gives_way_to_a_schema(during_layerwise):
    events = during_layerwise(0, [SCHEMA])
    assert events[:2] == ["dropped", "J"] and events.count("dropped") == 1


def test_a_schema_that_can_never_fit_is_refused_without_a_wait(during_layerwise):
    events = during_layerwise(0, [SCHEMA, ("P", {})], building=40 * 10**6)
    assert events[:2] == ["J", "P"] and "dropped" not in events


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """16 kB of KV cache a token, so that a context's room is most of a small budget."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    config = shapes.SMALL | heads | {"num_experts": 128, "num_experts_per_tok": 2}
    return synthetic.write_checkpoint(config, tmp_path_factory.mktemp("models") / "wide", 4)


@pytest.fixture
def loans(monkeypatch):
    """The tokens of each that was finished, or 0. Every step is held to the budget, by what the
    caches hold and the whole of the loan, and by what the ledger says."""
    failures = []
    lengths, advance, close = [], Engine.step, LayerwisePrefill.close

    def advancing(self):
        more = advance(self)
        try:
            check(self)
        except AssertionError as error:
            failures.append(error)
        return more

    def check(self):
        plan, parts = self.runtime.plan, self.runtime.statement()
        if plan.budget is None:
            return
        assert sum(parts.values()) <= plan.budget
        if prefill := self._scheduler._prefills._layerwise:
            parts["kv_cache"] = sum(sequence.cache.nbytes for sequence in self._batch.running)
            parts["prefill"], parts["replies"] = prefill.loan.nbytes, 0
            parts["slots"] = plan.slot_bytes(self.runtime.slots)
            assert sum(parts.values()) <= plan.budget

    def closing(self):
        lengths.append(self.loan.tokens * (self.done))
        close(self)

    monkeypatch.setattr(Engine, "step", advancing)
    monkeypatch.setattr(LayerwisePrefill, "close", closing)
    yield lengths
    assert not failures


def at_the_least_budget(folder, context):
    session = session_on(folder, budget="1GB", resident=None, context=context, kernels="fast")
    session.set_budget(session.runtime.plan.min_budget)
    return session


@pytest.mark.parametrize(("context", "tokens"), [(2048, 400), (1024, 1000)])
def test_a_prompt_borrows_the_room_of_keys_that_are_not_there_yet(
    context, tokens, wide, steady, cpu_costs, loans
):
    with at_the_least_budget(wide, context) as session:
        reply = session.complete(TEXT[:tokens], max_tokens=4).result()
    assert loans and max(loans) >= 200 and all(loans)
    assert len(reply.tokens) == 4


def test_requests_that_join_a_layerwise_prefill_get_no_room_that_it_has_borrowed(
    wide, steady, loans
):
    def admit_all():
        runtime, prefixes, caches = session.runtime, session.engine._prefixes, []
        caches.append(prefixes.take([1] * 400, [], None, Request()))
        assert runtime.lender.lend(0, [Chunk(16)] * 100).nbytes > 10**7
        while prefixes.has_room(10):
            caches.append(prefixes.take([1] * 10, [], None, Request()))
        assert len(caches) > 1 and sum(runtime.statement().values()) <= runtime.plan.budget
        runtime.lender.repay()
        assert prefixes.has_room(10)

    with at_the_least_budget(wide, 2048) as session:
        session.engine.run(admit_all)


def test_a_reply_that_outgrows_what_a_loan_leaves_takes_it_back(wide, steady, loans, monkeypatch):
    requests = [("X", {"max_tokens": 80}), (TEXT[:400], {"max_tokens": 3})]
    with session_on(wide, resident=1, kernels="fast", prefill_chunk=16) as session:
        wanted = together(session, requests)
    with_spare, advance = PrefixCache._with_spare, turns.Turns.next

    def growing(self, length):
        return 1000 if 1 < length < 100 else length if length == 1 else with_spare(self, length)

    def advancing(self, running):
        """The prompt has its loan before the reply first grows."""
        begun = loans or session.engine._scheduler._prefills.layerwise_sequence
        return advance(self, running if begun else running[-1:])

    monkeypatch.setattr(cache, "MAX_DRAFT", -1)
    monkeypatch.setattr(PrefixCache, "_with_spare", growing)
    monkeypatch.setattr(turns.Turns, "next", advancing)
    monkeypatch.setattr(Batch, "pause", None)
    monkeypatch.setattr(turns, "SLICE_SECONDS", 0)
    with at_the_least_budget(wide, 2048) as session:
        assert together(session, requests) == wanted
    assert loans.count(0) == 1

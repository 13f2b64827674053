"""Steps that are built ahead, undone, held back or cancelled change no reply."""

import itertools
import os
import random
import subprocess
import sys
import threading

import mlx.core as mx
import pytest
import tiny
from waiting import wait_until

import mlx_expert_pager as mep
from mlx_expert_pager.errors import Cancelled, GateGaveUp
from mlx_expert_pager.model import runtime
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.layerwise import LayerwisePrefill
from mlx_expert_pager.model.runner import Runner
from mlx_expert_pager.paging.layer import PagedLayers, Phase
from mlx_expert_pager.paging.observer import Observer
from mlx_expert_pager.paging.pager import Pager
from mlx_expert_pager.paging.slots import gates

KINDS = ["stock", "hybrid", "windowed"]
TEXT = "".join(random.Random(0).choices("abcdefghij ", k=1200))  # A token for each letter.
SAMPLED = {"max_tokens": 30, "temperature": 1.0, "seed": 5}
FAILED = "[METAL] Command buffer execution failed: "
TIMEOUTS = [
    FAILED + "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)",
    FAILED + "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpacting)",
]
IGNORED = FAILED + "Ignored (00000004:kIOGPUCommandBufferCallbackErrorSubmissionsIgnored)"


def session_on(folder, **options):
    defaults = {"resident": 0.5, "one_graph": "on", "learn": False, "speculation": "off"}
    return mep.Session(folder, **defaults | options)


def reply(session, text=TEXT[:20], **options):
    """From the start of its prompt, whatever has been read before."""
    options = SAMPLED | {"cache_salt": str(random.random())} | options
    return session.complete(text, **options).result().tokens


class Failing(Observer):
    """Raises the next of `errors` in the middle of each step, unless that is None."""

    def __init__(self, errors):
        self.errors = iter(errors)

    def computed(self, layer, indices, output):
        if layer == 2 and (error := next(self.errors, None)):
            raise RuntimeError(error)


def test_the_next_step_is_built_before_the_last_is_checked(stock, monkeypatch):
    unchecked, run = [], Runner.run

    def watched(self, step):
        unchecked.append(len(self._unreported))
        return run(self, step)

    with session_on(stock, one_graph="off") as session:
        wanted = reply(session)
    monkeypatch.setattr(Runner, "run", watched)
    with session_on(stock) as session:
        assert reply(session) == wanted
    assert unchecked.count(1) >= len(wanted) - 3


@pytest.mark.parametrize("kind", KINDS)
def test_no_token_leaves_a_step_whose_gate_gave_up(kind, request, monkeypatch):
    """Such a step has computed with the wrong experts, and so has the one built on it."""
    dice, failures, spoiled = random.Random(0), [], []
    experts, report, abandon = gates.Gates.experts, gates.Gates.report, gates.Gates.abandon

    def wrong_now_and_then(self, layer, *args):
        y = experts(self, layer, *args)
        if layer == 1:
            spoiled.append(dice.random() < 0.2)
        return y + 5 if layer == 1 and spoiled[-1] else y

    def giving_up(self, top_ks):
        if spoiled.pop(0):
            failures.append(len(spoiled))
            raise GateGaveUp
        report(self, top_ks)

    with session_on(request.getfixturevalue(kind)) as session:
        wanted = reply(session, max_tokens=60)
        monkeypatch.setattr(gates, "LONGEST_REST", 1)
        monkeypatch.setattr(gates.Gates, "experts", wrong_now_and_then)
        monkeypatch.setattr(gates.Gates, "report", giving_up)
        monkeypatch.setattr(gates.Gates, "abandon", lambda *a: (spoiled.clear(), abandon(*a)))
        assert reply(session, max_tokens=60) == wanted
        session.runtime.check()
    assert len(failures) > 3 and (1 in failures) == (kind != "windowed")


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_that_macos_ends_is_taken_again(kind, request):
    folder = request.getfixturevalue(kind)
    errors = [TIMEOUTS[0], None, None, None, TIMEOUTS[1], None, None, TIMEOUTS[0]]
    with session_on(folder, one_graph="off") as session:
        wanted = reply(session)
        session.runtime.observe(failing := Failing(errors))
        assert reply(session) == wanted and not list(failing.errors)
        assert session.engine.trouble() is None
    model, _ = tiny.load(folder, resident=0.5)
    wanted = tiny.greedy(model, [1, 2, 3], 8)
    runtime_of(model).observe(Failing(errors))
    assert tiny.greedy(model, [1, 2, 3], 8) == wanted


def test_a_timeout_that_shows_only_when_a_step_is_awaited(hybrid, monkeypatch):
    wait, calls = PagedLayers.wait, itertools.count()

    def timing_out(self, results):
        wait(self, results)
        if next(calls) % 7 == 3:
            raise RuntimeError(TIMEOUTS[0])

    with session_on(hybrid) as session:
        wanted = reply(session)
        monkeypatch.setattr(PagedLayers, "wait", timing_out)
        assert reply(session) == wanted


def test_a_gpu_that_keeps_failing_is_one_message(stock):
    with session_on(stock) as session:
        session.runtime.observe(Failing(TIMEOUTS[:1] * 3 + [IGNORED]))
        with pytest.raises(mep.PagerError, match="took too long"):
            reply(session)
        assert session.engine.trouble() is None
        with pytest.raises(mep.PagerError, match="Restart mep"):
            reply(session)
        assert "Restart mep" in session.engine.trouble()


def test_a_read_that_does_not_end_is_trouble(stock, monkeypatch):
    with session_on(stock) as session:
        monkeypatch.setattr(Pager, "longest_read_seconds", runtime.STALL_SECONDS + 1)
        assert "Check its disk" in session.engine.trouble()


@pytest.mark.parametrize(("given", "wanted"), [(None, "1"), ("0", "0")])
def test_a_mac_is_asked_to_let_long_gpu_work_run(given, wanted):
    name = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"
    code = (
        "import importlib, os, sys; from mlx_expert_pager.backends import metal; "
        f"sys.platform = 'darwin'; importlib.reload(metal); print(os.environ['{name}'])"
    )
    env = os.environ | ({name: given} if given else {})
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{wanted}\n"
    )


def test_between_steps_no_gate_is_waiting(stock):
    with session_on(stock) as session:
        wanted, steps, held = reply(session, max_tokens=100), [], threading.Event()

        class Counting(Observer):
            def pass_ended(self):
                steps.append(session.runtime.phase is Phase.PREFILL)
                if len(steps) == 5:
                    held.set()
                    wait_until(lambda: session.engine._thread._urgent)

        session.runtime.observe(Counting())
        stream = session.complete(TEXT[:20], **SAMPLED | {"max_tokens": 100})
        held.wait()
        with session.engine.between_steps():
            assert not session.runtime._pager._gates.running and len(steps) < 10
        assert stream.result().tokens == wanted


@pytest.mark.parametrize("kind", ["stock", "hybrid"])
@pytest.mark.parametrize("tokens", [5, 70, 300])
def test_a_prompts_logits_do_not_depend_on_what_is_resident(kind, tokens, request):
    folder, ids, found = request.getfixturevalue(kind), tiny.tokens(tokens), []
    for resident in (0.25, 0.5, 0.9):
        model, _ = mep.load(folder, resident=resident, prefill_chunk=128, learn=False)
        for seed in (2, 3):
            found.append(model(ids))
            mx.eval(found, model(tiny.tokens(3, seed)))
    assert all(mx.array_equal(logits, found[0]) for logits in found)


@pytest.fixture
def cancelled(steady, monkeypatch):
    """Cancels a long prompt half way, and gives the progress of every later part of any prefill."""
    advance = LayerwisePrefill.advance

    def run(session):
        later = []

        def cancelling(self, *args):
            routing = advance(self, *args)
            if later or self.progress > 0.5:
                later.append(self.progress)
            if len(later) == 1:
                session.cancel()
            return routing

        monkeypatch.setattr(LayerwisePrefill, "advance", cancelling)
        assert session.complete(TEXT, **SAMPLED).result().finish_reason == "cancelled"
        assert len(later) == 1
        return later

    return run


@pytest.mark.parametrize("kind", ["stock", "hybrid"])
def test_a_cancelled_prompt_goes_on_when_it_is_sent_again(kind, request, cancelled):
    with session_on(request.getfixturevalue(kind), prefill_chunk=256) as session:
        wanted = reply(session, TEXT)
        progress = cancelled(session)
        again = session.complete(TEXT, **SAMPLED).result()
        assert again.stats.cached_tokens == len(TEXT) - 1 and min(progress) > 0.5
        assert again.tokens == wanted or not tiny.ON_CPU  # A GPU rounds by its chunks.
        assert session.runtime.statement()["prefill"] == session.runtime.plan.workspace


@pytest.mark.parametrize("need", ["prompt", "caller", "budget", "rest"])
def test_a_cancelled_prompt_gives_way_to_whatever_needs_its_memory(need, roomy, cancelled):
    options = {"budget": "1GB", "resident": None, "context": 1280, "prefill_chunk": 256}
    with session_on(roomy, **options) as session:
        session.set_budget((least := session.runtime.plan.min_budget) + 6 * 10**7)
        progress, prefills = cancelled(session), session.engine._scheduler._prefills
        assert prefills.layerwise_sequence
        if need == "prompt":
            reply(session, "X", cache_salt=None)
        elif need == "caller":
            assert session.complete(TEXT, cache_salt="b", max_tokens=1).result().tokens
        else:
            session.set_budget(least) if need == "budget" else session.engine.rest()
        assert not prefills.layerwise_sequence and progress[1:2] in ([], [0])


def test_a_prompt_that_goes_on_stops_when_it_is_cancelled_again(stock, cancelled, monkeypatch):
    with session_on(stock, prefill_chunk=256) as session:
        wanted = reply(session, TEXT)
        progress, advance = cancelled(session), LayerwisePrefill.advance

        def cancelling(self, *args):
            if len(progress) == 1:
                session.cancel()
            return advance(self, *args)

        monkeypatch.setattr(LayerwisePrefill, "advance", cancelling)
        assert session.complete(TEXT, **SAMPLED).result().finish_reason == "cancelled"
        wait_until(lambda: session.engine._batch.empty)
        assert len(progress) == 2 and session.engine._scheduler._prefills.layerwise_sequence
        again = session.complete(TEXT, **SAMPLED).result()
        assert again.stats.cached_tokens == len(TEXT) - 1
        assert again.tokens == wanted or not tiny.ON_CPU


def test_the_heir_of_a_paused_reply_reads_that_reply_too(hybrid):
    with session_on(hybrid) as session:
        heirs, batch = [], session.engine._batch

        class Inheriting(Observer):
            def pass_ended(self):
                for sequence in batch.running:
                    heirs.append((sequence.heir(1).history, list(sequence.history)))

        session.runtime.observe(Inheriting())
        reply(session, max_tokens=5)
    assert len(heirs[-1][1]) > 20 and all(got == wanted for got, wanted in heirs)


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_cancelling_in_the_middle_of_a_step_keeps_the_steps_before(kind, request):
    with session_on(request.getfixturevalue(kind), resident=1.0, prefill_chunk=64) as session:
        wanted, chunks = reply(session, TEXT[:300]), itertools.count(1)

        class Cancelling(Observer):
            def computed(self, layer, indices, output):
                if layer == 2 and next(chunks) == 4:
                    session.cancel()
                    raise Cancelled()

        session.runtime.observe(Cancelling())
        assert session.complete(TEXT[:300], **SAMPLED).result().finish_reason == "cancelled"
        again = session.complete(TEXT[:300], **SAMPLED).result()
    assert again.stats.cached_tokens == 3 * 64 and again.tokens == wanted

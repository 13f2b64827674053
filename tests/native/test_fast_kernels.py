"""Models on the fast CPU kernels, and everything that must work without them."""

import io
import json
import re
import sys
import threading
from types import SimpleNamespace

import mlx.core as mx
import pytest
import tiny

import mlx_expert_pager as mep
from mlx_expert_pager import backends, native
from mlx_expert_pager.backends import CpuBackend, FastCpuBackend, fast_cpu
from mlx_expert_pager.measure import tune
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from mlx_expert_pager.storage.tuning import save_tuning

pytestmark = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="they are the CPU's")
FAMILIES = [family for family in tiny.FAMILIES if family != "muse_spark"]  # That one needs Metal.


def same(a, b):
    mx.eval(a, b)
    return all(mx.array_equal(x, y).item() for x, y in zip(a, b, strict=True))


def primitives(array):
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return set(re.findall(r'label ="(\w+)"', graph.getvalue()))


def check_against_resident(folder):
    """The reference is mlx-lm's own model, with no slots, on the same kernels."""
    wanted = FastCpuBackend(threads=2).run(tiny.steps, tiny.resident(folder))
    for resident, threads in ((0.25, 3), (0.6, 1), (1, 2)):
        model, _ = mep.load(folder, resident=resident, kernels="fast", threads=threads)
        assert same(tiny.steps(model), wanted)
    return wanted


@pytest.mark.parametrize("family", FAMILIES)
def test_slots_and_threads_change_no_bit(family, tmp_path):
    check_against_resident(tiny.make(tmp_path / "stock", family))


@pytest.mark.parametrize("family", FAMILIES)
def test_they_compute_what_mlx_does(family):
    """In float32, where rounding is too small to change a router's choice."""
    model = tiny.build(family, mx.float32)[0]
    tiny.mlxlm.evaluate(model)
    for got, wanted in zip(
        FastCpuBackend().run(tiny.steps, model, 20, 2), tiny.steps(model, 20, 2)
    ):
        assert 0 < tiny.distance(got, wanted) < 1e-4


@pytest.mark.parametrize(("bits", "mode"), [(None, "affine"), (3, "affine"), (4, "mxfp4")])
def test_other_formats(bits, mode, tmp_path):
    check_against_resident(tiny.make(tmp_path / "stock", "gpt_oss", bits, mode))


@pytest.mark.parametrize("kind", ["stock", "hybrid"])
def test_chunks_change_no_bit(kind, request):
    folder = request.getfixturevalue(kind)
    whole, cut = (mep.load(folder, kernels="fast", prefill_chunk=n)[0] for n in (64, 7))
    assert same(tiny.steps(whole), tiny.steps(cut))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4"])
def test_a_full_window_rounds_a_decoded_token_as_a_prefilled_one(family):
    """In float32, where no difference is rounded away."""
    model, ids = tiny.build(family, mx.float32)[0], tiny.tokens(70)
    tiny.mlxlm.evaluate(model)

    def logits(*ends):
        cache, parts = kvcache.make(model), mx.split(ids, list(ends), axis=1)
        assert min(getattr(layer, "max_size", 70) for layer in cache) < 35
        run = FastCpuBackend().run
        return mx.concatenate([run(lambda x: model(x, cache=cache), x) for x in parts], axis=1)

    assert same(logits(35), logits(*range(1, 70)))
    assert same(logits(35), logits(*range(21, 45), 48, *range(51, 70)))


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_a_quantised_cache_is_attended_to_by_ours(bits, stock):
    options = {"resident": 1, "kv_bits": bits}
    whole, cut = (mep.load(stock, kernels="fast", prefill_chunk=n, **options)[0] for n in (64, 7))
    assert same(tiny.steps(whole), tiny.steps(cut))
    used = primitives(tiny.steps(whole, 0, 1)[0])
    assert "FastAttention" in used and "QuantizedMatmul" not in used
    theirs = tiny.load(stock, **options)[0]
    assert "FastAttention" not in primitives(tiny.steps(theirs, 0, 1)[0])


def test_every_heavy_operation_is_ours(hybrid):
    model, _ = mep.load(hybrid, resident=1, kernels="fast")
    mx.eval(model(tiny.tokens(1)))  # Until every expert is read, a pass leaves no graph to see.
    used = primitives(model(tiny.tokens(1)))
    ours = "Product Attention GatedDelta Rope RmsNorm Swiglu Conv"
    assert {name for name in used if "Fast" in name} == {f"Fast{name}" for name in ours.split()}
    assert not used & {"QuantizedMatmul", "GatherQMM", "Matmul", "Convolution"}


def test_other_models_are_untouched_even_in_the_middle_of_a_pass(hybrid):
    other, original, seen = tiny.resident(hybrid), mx.fast.rope, []

    def look():
        seen.append(primitives(other(tiny.tokens(2))))

    def on_another_thread():
        (thread := threading.Thread(target=look)).start()
        thread.join()

    with mep.Session(hybrid, resident=0.5) as session:
        session.chat("Hi", max_tokens=2)
        FastCpuBackend().run(on_another_thread)
        with pytest.raises(ZeroDivisionError):
            FastCpuBackend().run(lambda: 1 / 0)
        look()
        seen.append(primitives(tiny.load(hybrid, resident=1)[0](tiny.tokens(1))))
    assert len(seen) == 3 and mx.fast.rope is original
    assert not [name for names in seen for name in names if "Fast" in name]


@pytest.fixture
def reloaded():
    for cached in (native.module, backends._warn_once):
        cached.cache_clear()
    yield
    native.module.cache_clear()


@pytest.mark.parametrize(
    ("found", "words"),
    [(None, "needs a C++20 compiler"), (SimpleNamespace(MLX_VERSION="0.1"), "built for MLX 0.1")],
)
def test_without_the_module_it_runs_and_says_so_once(
    found, words, reloaded, stock, reference, monkeypatch, caplog, cli
):
    monkeypatch.setitem(sys.modules, "mlx_expert_pager.native._native", found)
    for _ in range(2):
        with mep.Session(stock, resident=0.5) as session:
            reply = session.complete("a", max_tokens=4).result()
    assert reply.tokens == tiny.greedy(reference, tiny.encode("a"), 4)
    assert caplog.text.count(words) == 1
    assert words in cli("doctor").stdout


def test_threads_are_honoured_or_refused(stock, cli):
    short = ("--prompt-tokens", 2, "--tokens", 1, "--read-rate", "1GB", "--json")
    assert "threads: 5" in json.loads(cli("bench", stock, "--threads", 5, *short).stdout)["kernels"]
    cli("run", stock, "Hi", "--kernels", "mlx", "--threads", 2, fails="MLX's use one core")
    cli("run", stock, "Hi", "--threads", 0, fails="from 1 to 256")


def test_threads_are_tuned_and_their_scratch_is_charged(stock, monkeypatch):
    monkeypatch.setattr(tune, "usable_cores", lambda: 4)
    monkeypatch.setattr(tune, "default_threads", lambda: 4)

    def counts(options, kernels):
        return [value for name, value in tune.candidates(options, kernels) if name == "threads"]

    assert counts(Options(), FastCpuBackend()) == [3, 2, 1]
    assert counts(Options(threads=2), FastCpuBackend()) == counts(Options(), CpuBackend()) == []

    few = ModelSpec(stock, Options(threads=1, resident=1)).ledger().plan
    save_tuning(ModelSpec(stock, Options()).key, {"threads": 41})
    many = ModelSpec(stock, Options(resident=1)).ledger().plan
    assert many.workspace - few.workspace >= 40 * fast_cpu.SCRATCH_BYTES
    assert type(runtime_of(mep.load(stock)[0]).backend) is FastCpuBackend
    assert type(runtime_of(mep.load(stock, kernels="mlx")[0]).backend) is CpuBackend

"""The first promise: the same answers as resident mlx-lm."""

import threading

import mlx.core as mx
import numpy as np
import pytest
import tiny
from mlx.utils import tree_flatten
from waiting import occupied, wait_until

import mlx_expert_pager as mep
import shard_tools
from mlx_expert_pager import backends
from mlx_expert_pager.backends.slot_memory import SlotMemory, works
from mlx_expert_pager.engine import turns
from mlx_expert_pager.engine.turns import Turns
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.runner import Runner
from mlx_expert_pager.paging.slots import waves
from shard_tools import mlxlm

ON_CPU = tiny.ON_CPU


def check_both_forms(folder, widen=False, **options):
    reference = tiny.resident(folder, widen)
    shards = shard_tools.shard(folder, folder.with_name("shards"))
    for source, one_graph in ((folder, "off"), (shards, "on")):
        model, _ = tiny.load(source, **{"resident": 0.3, "one_graph": one_graph, **options})
        assert not mlxlm.expert_modules(model)
        tiny.assert_same(model, reference)
        assert mep.stats(model).misses > 0


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_stock_and_sharded(family, tmp_path, home, caplog):
    if family == "muse_spark" and not mx.metal.is_available():
        pytest.skip("mlx-lm runs it with Metal kernels")
    folder = tiny.make(tmp_path / "stock", family)
    check_both_forms(folder, lookahead="on")
    assert not (home / "cache" / "shards").exists(), "a stock checkpoint pages as it lies"

    caplog.set_level("INFO", "mep")
    model, _ = tiny.load(folder, resident=0.5, prefill_chunk=16)
    tiny.assert_same_in_chunks(model, tiny.resident(folder), 56, 16)
    assert "chunk by chunk" not in caplog.text, "it is read layer by layer"

    # A Session computes on a thread of its own. A prompt of one token has no prefill to round.
    with mep.Session(folder, resident=0.3, kernels="mlx") as session:
        reply = session.complete("a", max_tokens=6).result()
    assert reply.tokens == tiny.greedy(tiny.resident(folder), tiny.encode("a"), len(reply.tokens))


@pytest.mark.parametrize(
    ("bits", "mode"),
    [*((n, "affine") for n in (2, 3, 5, 6, 8)), (4, "mxfp4"), (4, "nvfp4"), (8, "mxfp8")],
)
def test_every_quantisation(bits, mode, tmp_path):
    check_both_forms(tiny.make(tmp_path / "stock", "gpt_oss", bits, mode))


@pytest.mark.skipif(ON_CPU, reason="MLX has nvfp4's global scale on GPUs only")
def test_a_global_scale_for_each_expert(tmp_path):
    check_both_forms(tiny.make(tmp_path / "stock", bits=4, mode="nvfp4", scaled=True))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
def test_unquantised_experts(dtype, tmp_path):
    folder = tiny.make(tmp_path / "stock", "gpt_oss", bits=None, dtype=dtype)
    check_both_forms(folder, widen=ON_CPU)


def test_bits_differ_by_layer_and_projection(tmp_path):
    def choose(path):
        bits = 8 if "down_proj" in path else 3 if ".1." in path else 4
        return {"bits": bits, "group_size": 32 if "up_proj" in path else 64}

    check_both_forms(tiny.make(tmp_path / "stock", choose=choose))


@pytest.mark.parametrize("resident", [0.1, 0.5, 0.95])
def test_the_kernels_that_real_sizes_get(resident, tmp_path):
    """A GPU tiles its products only from eight rows, and widths that are multiples of 128."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 32}
    folder = tiny.make(tmp_path / "stock", num_experts_per_tok=8, **sizes)
    check_both_forms(folder, resident=resident, lookahead="on")


@pytest.mark.parametrize("slots", range(1, 17))
def test_from_the_fewest_slots_to_all(slots, sharded, reference):
    model, _ = tiny.load(sharded, resident=slots / 16)
    tiny.assert_same(model, reference)
    assert mep.stats(model).resident_fraction == slots / 16


def test_only_one_steps_slots(tmp_path):
    folder = tiny.make(tmp_path / "stock", num_experts_per_tok=4)
    model, _ = tiny.load(folder, resident=1 / 8, lookahead="on")
    assert runtime_of(model).slots == [4]
    tiny.assert_same(model, tiny.resident(folder))


@pytest.mark.parametrize("resident", [1 / 16, 0.5])
@pytest.mark.parametrize("one_graph", ["auto", "off"])
def test_reads_on_threads_overlapping_compute(resident, one_graph, sharded, reference, monkeypatch):
    monkeypatch.setattr(waves, "SLOW_READ_SECONDS", 0)
    monkeypatch.setattr(waves, "WAVE", 2)
    model, _ = tiny.load(sharded, resident=resident, lookahead="on", one_graph=one_graph)
    for _ in range(3):
        tiny.assert_same(model, reference)


def test_the_copying_fallback(sharded, reference, monkeypatch):
    monkeypatch.setenv("MEP_WRITER", "copied")
    for resident in (0.2, 1.0):
        model, _ = tiny.load(sharded, resident=resident, lookahead="on")
        assert runtime_of(model).backend.slot_memory().name == "copied"
        tiny.assert_same(model, reference)


def test_the_probe_passes_here_and_catches_lost_writes():
    class Forgetful(SlotMemory):
        def write(self, slot, fill):
            fill([memoryview(bytearray(size)) for size in self.sizes])

    assert backends.choose("mlx").slot_memory().name != "copied"
    assert not works(Forgetful)


@pytest.mark.parametrize("count", [2, 3, 7, 40, 140])
def test_a_few_tokens_at_once(count, sharded, reference):
    """Drafts and short turns, on both sides of each size at which another path is taken."""
    model, _ = tiny.load(sharded, resident=0.5, lookahead="on")
    got, wanted = (tiny.steps(m, count, 0)[0] for m in (model, reference))
    assert tiny.distance(got, wanted) <= (0 if tiny.EXACT else tiny.TOLERANCE)


def test_packed_shards(stock, reference, tmp_path):
    out = shard_tools.shard(stock, tmp_path / "packed", experts_per_shard=5)
    assert len(list(out.glob("experts/0/*"))) == 4
    tiny.assert_same(tiny.load(out, resident=0.25)[0], reference)


def test_loaded_on_one_thread_and_used_on_others(windowed):
    model, _ = tiny.load(windowed, resident=0.25)
    wanted, got = tiny.greedy(tiny.resident(windowed), [5], 8), []
    for _ in range(3):
        thread = threading.Thread(target=lambda: got.append(tiny.greedy(model, [5], 8)))
        thread.start()
        thread.join()
    assert got == [wanted] * 3


def test_a_batch_and_a_call_without_a_cache(sharded, reference):
    ids = tiny.tokens(30).reshape(3, 10)
    tiny.assert_close(tiny.load(sharded, resident=0.125)[0](ids), reference(ids))


@pytest.mark.skipif(tiny.EXACT, reason="test_batching.py holds the CPU to more")
@pytest.mark.parametrize("kind", ["stock", "hybrid", "windowed"])
def test_replies_that_are_decoded_together(kind, request, monkeypatch):
    folder, widths, run = request.getfixturevalue(kind), set(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args: widths.add(args[1].shape[0]) or run(*args))
    # Compiling kernels takes seconds, and timing must not split the batch.
    monkeypatch.setattr(turns, "SLICE_SECONDS", 1000)
    monkeypatch.setattr(Turns, "_prefers_batch", lambda *_: True)
    texts = ["ab", "cdef", "gh", "ijkl"]
    with mep.Session(folder, resident=0.5, parallel=4, speculation="off") as session:
        with occupied(session):
            streams = [session.complete(text, max_tokens=32) for text in texts]
            wait_until(lambda: len(session.engine._thread._waiting) == len(texts))
        replies = [stream.result().tokens for stream in streams]
    assert max(widths) == 4
    for text, reply in zip(texts, replies):
        tiny.assert_greedy(reply, tiny.resident(folder), tiny.encode(text))


def unstack(weights, old, new, names):
    original = {}
    for key, value in weights.items():
        if old not in key:
            original[key] = value
            continue
        prefix, rest = key.split(old)
        projection, kind = rest.split(".")
        for expert, row in enumerate(value):
            original[f"{prefix}{new}{expert}.{names.get(projection, projection)}.{kind}"] = row
    return original


def fuse(weights, gate_up, down):
    original = {k: v for k, v in weights.items() if ".switch_mlp." not in k}
    for key in weights:
        if key.endswith("switch_mlp.gate_proj.weight"):
            prefix = key.removesuffix("switch_mlp.gate_proj.weight")
            halves = [weights[key], weights[key.replace("gate_proj", "up_proj")]]
            original[prefix + gate_up] = mx.concatenate(halves, axis=1)
            original[prefix + down] = weights[key.replace("gate_proj", "down_proj")]
    return original


def torch_convs(weights):
    return {k: v.moveaxis(1, 2) if "conv1d.weight" in k else v for k, v in weights.items()}


W123 = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
ORIGINALS = {
    "mixtral": lambda w: unstack(w, ".switch_mlp.", ".experts.", W123),
    "granitemoe": lambda w: fuse(w, "input_linear.weight", "output_linear.weight"),
    # These two shift their norms in sanitize(), which must happen exactly once.
    "qwen3_next": lambda w: torch_convs(unstack(w, ".switch_mlp.", ".experts.", {})),
    "qwen3_5_moe": lambda w: torch_convs(fuse(w, "experts.gate_up_proj", "experts.down_proj")),
}


@pytest.mark.parametrize("family", ORIGINALS)
def test_original_layouts_quantise_as_mlx_lm_convert_does(family, tmp_path, home):
    from mlx_lm import convert

    model, config = tiny.build(family, mx.float32)
    weights = ORIGINALS[family](dict(tree_flatten(model.parameters())))
    folder = tiny.save(tmp_path / "original", {**config, "torch_dtype": "bfloat16"}, weights)
    convert(str(folder), str(tmp_path / "converted"), quantize=True, q_bits=4)

    tiny.assert_same(tiny.load(folder, resident=0.3)[0], tiny.resident(folder))
    paged, _ = tiny.load(folder, resident=0.3, bits=4)
    tiny.assert_same(paged, tiny.resident(tmp_path / "converted"))
    assert len(list((home / "cache" / "shards").iterdir())) == 2


def test_a_vision_tower_is_neither_read_nor_charged(tmp_path):
    plain = tiny.make(tmp_path / "plain", "qwen3_5_moe")
    seeing = tiny.make(tmp_path / "seeing", "qwen3_5_moe")
    tower = {"vision_tower.blocks.0.weight": mx.array(np.ones((512, 512), np.float32))}
    mx.save_safetensors(str(seeing / "model-vision.safetensors"), tower)
    models = [tiny.load(folder, resident=0.5)[0] for folder in (plain, seeing)]
    assert len({runtime_of(model).statement()["trunk"] for model in models}) == 1
    tiny.assert_same(models[1], tiny.resident(seeing))


def test_a_slot_is_kept_for_a_kernel_that_has_not_run_yet(stock, reference):
    model, _ = tiny.load(stock, resident=1 / 16)
    paged, resident = (m.layers[0].mlp.switch_mlp for m in (model, reference))
    x = mx.random.normal((1, 1, tiny.WIDTH)).astype(mx.bfloat16)
    choices = [mx.array([[[expert, expert + 1]]], mx.uint32) for expert in range(0, 16, 2)]
    mx.eval(x, choices)
    # The ids are known at once, while the input keeps the device busy for a good while.
    late = mx.depends(x, mx.sort(mx.random.uniform(shape=(2**20,))))
    got = [paged(late, ids) for ids in choices]
    for y, ids in zip(got, choices):  # Outside a step they are computed as a prompt's are.
        tiny.assert_close(y, resident(x, ids))

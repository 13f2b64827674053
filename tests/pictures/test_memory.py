"""Pictures within the budget: in a real process, and at the true shapes on modelled Macs."""

import json
import subprocess
import sys
from types import SimpleNamespace

import mac
import mlx.core as mx
import pytest
import seeing
import tiny
from mac import MB, Chat, Mac
from PIL import Image
from seeing import picture
from waiting import occupied

import mlx_expert_pager as mep
from mlx_expert_pager.chat.prompt import Prompt
from mlx_expert_pager.chat.request import Request
from mlx_expert_pager.engine.pictures import PictureEncoder
from mlx_expert_pager.engine.sequence import Sequence
from mlx_expert_pager.measure.shapes import SHAPES
from mlx_expert_pager.memory.ledger import Ledger
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.model.vision.budget import smallest_budget
from mlx_expert_pager.model.vision.tower import Tower
from mlx_expert_pager.options import Options
from mlx_expert_pager.pictures import Picture
from shard_tools.formats.arrays import spec_of
from shard_tools.formats.catalog import Blob

GEMMA = {
    **{"hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30},
    **{"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8},
    **{"moe_intermediate_size": 704, "num_attention_heads": 16, "num_key_value_heads": 8},
    **{"num_global_key_value_heads": 2, "attention_k_eq_v": True, "num_kv_shared_layers": 0},
    **{"sliding_window": 1024, "sliding_window_pattern": 6, "hidden_size_per_layer_input": 0},
    **{"vocab_size": 262144, "max_position_embeddings": 262144},
}
CONFIGS = {
    "qwen": SHAPES["qwen3.6-35b-a3b"],
    "gemma": {"model_type": "gemma4", "text_config": GEMMA},
}
# MLX's peak while a tower of the true widths takes a screenshot in 16 bits, as measured on the CPU.
TOWER_PEAKS = {"qwen": 520 * MB, "gemma": 200 * MB}


@pytest.fixture(scope="module", params=CONFIGS)
def true(request):
    """A model's name, its catalog and figures, and what a Tower asks of its checkpoint."""
    model = mac.true_shape(CONFIGS[request.param])
    config, weights = seeing.with_tower(CONFIGS[request.param])
    tensors = {spec_of(*pair): Blob([]) for pair in weights.items()}
    return (
        request.param,
        model,
        SimpleNamespace(config=config, tower=tensors, source=SimpleNamespace(names=[])),
    )


def look(chat, true, count):
    """The real encoder and its charges, around a tower and steps that are only numbers."""
    (name, _, checkpoint), system, ledger = true, chat.mac, chat.ledger
    tower = Tower(
        SimpleNamespace(
            original=checkpoint, system=system, name=name, whole_catalog=None, options=None
        )
    )

    def encode(placed, itemsize, _):
        for _ in range(27):  # What one block frees lingers while the next runs.
            system.allocate(TOWER_PEAKS[name])
            system.sleep(0.5)
            system.free(TOWER_PEAKS[name])
        system.allocate(placed.grid.tokens * ledger.plan.shape.hidden * itemsize)
        system.sleep(system.linger_seconds)
        return mx.zeros(placed.grid.tokens)

    class Runtime:
        plan, apply_budget = property(lambda _: ledger.plan), chat.governor.check

    tower.encode, (runtime := Runtime()).ledger = encode, ledger
    encoder = PictureEncoder(runtime, tower)
    system.process += 15 * MB
    tower.library_bytes = lambda: 30 * MB  # The modelled Mac has no torch.
    for number in range(count):
        placed = tower.place(Picture(b"", str(number), 1920, 1080, ""), chat.tokens)
        sequence = Sequence(Prompt([], "", pictures=[placed]), Request(), print)
        sequence.cache = SimpleNamespace(tokens=[])
        chat.make_room(tokens := placed.grid.tokens)
        encoder.prepare(sequence, [sequence])
        assert encoder.is_ready(sequence)
        if placed.whole:
            chat.make_room(tokens)
            chat.take(tokens, ledger.plan.costs.work(tokens, placed.end) // 2, seconds=2)
        chat.turn(20 if placed.whole else tokens + 20, 0)
        encoder.update([])
        chat.turn(0, 100)
    return tower


@pytest.mark.parametrize(("ram", "budget"), [(8, "5GB"), (16, "5GB"), (16, "8GB")])
def test_screenshots_on_a_modelled_mac(ram, budget, true):
    chat = Chat(system := Mac(ram, others=mac.GIB), true[1], budget)
    tower = look(chat, true, 2)
    chat.wait(10)
    assert system.peak <= chat.ledger.plan.budget
    assert (
        chat.ledger.statement()["pictures"] < 20 * MB and sum(chat.slots) > 0.7 * chat.first_slots
    )
    least = smallest_budget(chat.ledger, tower)
    look(tightest := Chat(Mac(ram, others=mac.GIB), true[1], least), true, 1)
    assert tightest.mac.peak <= least < 5e9


@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_a_tower_of_the_true_widths_keeps_to_its_bound_and_leaves(family, tmp_path):
    folder = seeing.add_tower(tiny.make(tmp_path / "model", family), depth=1, num_hidden_layers=1)
    tower = Tower(ModelSpec(folder, Options()))
    placed = tower.place(Picture.open(seeing.image(1, (640, 480))), 0)
    mx.reset_peak_memory()
    before, features = mx.get_active_memory(), tower.encode(placed, 2, bool)
    assert mx.get_peak_memory() - before < tower.encoding_bytes(len(features), 0)
    assert mx.get_active_memory() - before < MB


def test_the_budget_that_plan_names_holds_a_photo(talker, tmp_path):
    folder = talker("gemma4")
    Image.new("RGB", (6000, 4000), "red").save(photo := tmp_path / "photo.jpg")

    def run(*words):
        command = [sys.executable, "-m", "mlx_expert_pager", *map(str, words), "--json"]
        return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))

    plan = run("plan", folder, "--read-rate", "1GB")
    budget = plan["min_budget_with_pictures_bytes"]
    reply = run(
        "run", folder, "What?", "--image", photo, "--budget", f"{budget}B", "--max-tokens", 2
    )
    assert plan["min_budget_bytes"] < reply["peak_memory_bytes"] <= budget


def test_too_small_a_budget_names_one_that_does(talker, steady, tmp_path, encoded):
    file = picture(tmp_path, 1)
    with mep.Session(talker("gemma4"), "2GB", context=1024) as session:
        everything = sum(session.runtime.slots)
        session.set_budget(session.runtime.ledger.smallest_budget + 20 * MB)
        with pytest.raises(mep.BudgetError, match="look at these pictures") as refusal:
            session.chat("What?", images=[file], max_tokens=1)
        assert session.chat("Hi", max_tokens=1).tokens and not encoded
        session.set_budget(refusal.value.min_budget_bytes)
        assert session.chat("What?", images=[file], max_tokens=2).tokens
        assert sum(session.runtime.slots) == everything
        assert session.runtime.statement()["pictures"] < MB


def test_two_requests_that_have_memory_only_alone_take_turns(talker, tmp_path, monkeypatch):
    with mep.Session(talker("qwen3_6"), resident=1.0, parallel=2) as session:
        borrowing, refused = Ledger.borrowing, []

        def only_alone(ledger, nbytes):
            if len(session.engine._batch.running) > 1:
                refused.append(nbytes)
                raise mep.BudgetError("")
            return borrowing(ledger, nbytes)

        monkeypatch.setattr(Ledger, "borrowing", only_alone)
        with occupied(session):
            files = [picture(tmp_path, seed) for seed in (1, 2)]
            streams = [session.conversation().stream("", images=f, max_tokens=2) for f in files]
        assert all(stream.result().tokens for stream in streams) and refused


def test_a_tower_that_macos_ends_is_run_again(talker, tmp_path, monkeypatch):
    errors, encode = ["Command buffer execution failed: Caused GPU Timeout Error"], Tower.encode

    def failing(*args):
        if errors:
            raise RuntimeError("[METAL] " + errors.pop())
        return encode(*args)

    monkeypatch.setattr(Tower, "encode", failing)
    with mep.Session(talker("qwen3_6"), resident=1.0) as session:
        assert session.chat("?", images=[picture(tmp_path, 1)], max_tokens=1).tokens and not errors

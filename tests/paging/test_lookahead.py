"""Guessing the next layer's experts."""

import mlx.core as mx
import pytest
import tiny

import mlx_expert_pager as mep
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.paging import lookahead
from shard_tools.routers import module_at


@pytest.mark.parametrize("shape", [(1, 1, 8), (3, 2, 8), (2, 8)])
def test_the_map_learns_each_dimensions_line(shape):
    slopes, learned = mx.linspace(-1, 2, 8), lookahead.InputMap()
    for step in range(600):
        x = mx.random.normal(shape, key=mx.random.key(step))
        learned.learn([x, x * slopes + 3, x])
    assert learned(0, x).shape == shape and mx.allclose(learned(0, x), x * slopes + 3, atol=0.7)


def test_the_map_wastes_fewer_reads(stock, monkeypatch):
    def wasted():
        model, _ = mep.load(stock, resident=0.5, lookahead="on", one_graph="off", learn=False)
        for layer in range(4):  # As in real models, each layer scales its input in its own way.
            norm = module_at(model, f"model.layers.{layer}.post_attention_layernorm")
            norm.weight *= mx.random.normal(norm.weight.shape, key=mx.random.key(layer)).astype(
                norm.weight.dtype
            )
        cache = kvcache.make(model)
        for token in tiny.tokens(64).T:
            mx.eval(model(token[None], cache=cache))
        stats = mep.stats(model)
        return 1 - stats.foreseen / stats.prefetched

    with_map = wasted()
    monkeypatch.setattr(lookahead.InputMap, "learn", lambda *_: None)
    assert with_map < 0.9 * wasted()

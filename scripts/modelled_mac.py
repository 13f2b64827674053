"""What a long prompt of Qwen3.6 asks of a modelled Mac's GPU, as counts. It runs on any machine.

    python scripts/modelled_mac.py --budget 8GB --tokens 7900

The plan, the slots and the loans are those of the true shape on the model of macOS in tests/mac.py.
A Session then reads the prompt under that plan, with synthetic routing, on a model that has the
same layers and experts but is only 64 wide.
"""

import argparse
import io
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

import mlx_expert_pager as mep
from mlx_expert_pager.backends import FastCpuBackend
from mlx_expert_pager.measure import shapes, synthetic
from mlx_expert_pager.measure.replay import Replay
from mlx_expert_pager.memory.lending import Loan
from mlx_expert_pager.model import kvcache, runtime
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.paging import experts
from mlx_expert_pager.paging.slots.pool import Pool
from mlx_expert_pager.placement import curve
from shard_tools.report import size

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import mac
from pytest import MonkeyPatch

QWEN = shapes.SHAPES["qwen3.6-35b-a3b"]
NARROW = {"vocab_size": 320, "hidden_size": 64, "head_dim": 32, "num_attention_heads": 1}
NARROW |= {"num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
NARROW |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
NARROW |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}


def plan_as_on_a_mac(patch: MonkeyPatch, system: Any) -> None:
    model, new_pager, nbytes = mac.true_shape(), runtime.Pager, kvcache.nbytes
    ratio = model[1].token_bytes // (10 * 2 * 32 * 2)  # Of the true keys and values to the narrow.
    system.backend.run = FastCpuBackend(threads=1).run
    patch.setattr(ModelSpec, "system", system)
    patch.setattr(ModelSpec, "ledger", lambda spec: mac.ledger(system, model, spec.options))
    patch.setattr(kvcache, "nbytes", lambda layers: ratio * nbytes(layers))

    def pager(plan: Any, slots: Any, modules: Any, store: Any, *rest: Any) -> Any:
        costs = replace(plan.costs, layouts=(store.catalog.layers[0].layout,))
        narrow = replace(plan, catalog=store.catalog, costs=costs)
        return new_pager(narrow, slots, modules, store, *rest)

    patch.setattr(runtime, "Pager", pager)


def is_lazy(trees: Any) -> bool:
    arrays = [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]
    mx.export_to_dot(drawing := io.StringIO(), *arrays)
    return "->" in drawing.getvalue()


def count_calls(patch: MonkeyPatch) -> Counter[str]:
    """Submissions, and then experts by how they are moved."""
    counts = Counter[str]()

    def watch(owner: Any, name: str, key: str, amount: Any) -> None:
        original = getattr(owner, name)

        def counted(*args: Any) -> Any:
            counts[key] += amount(*args)
            return original(*args)

        patch.setattr(owner, name, counted)

    for name in ("eval", "async_eval"):
        watch(mx, name, "submissions", lambda *trees: is_lazy(trees))
    watch(experts, "tiled", "in tiles", lambda module, names, x, slots: slots.size)
    watch(experts.Experts, "_run", "row by row", lambda self, x, slots: slots.size)
    watch(experts.Experts, "_copied", "copied", lambda self, slots: len(set(slots.flat)))
    watch(Pool, "carry", "copied", lambda self, slots, keys: len(keys))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ram", type=int, default=16, help="in GiB")
    parser.add_argument("--budget", default="8GB")
    parser.add_argument("--tokens", type=int, default=7900)
    parser.add_argument("--prompt-cache", default="off")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, MonkeyPatch.context() as patch:
        patch.setenv("MEP_HOME", home)
        config = QWEN | {"text_config": QWEN["text_config"] | NARROW}
        folder = synthetic.write_checkpoint(config, Path(home, "narrow"), bits=4)
        plan_as_on_a_mac(patch, mac.Mac(args.ram))
        options = {"prompt_cache": args.prompt_cache, "one_graph": "off", "learn": False}
        with mep.Session(folder, args.budget, **options) as session:
            plan, ledger = session.runtime.plan, session.runtime.ledger
            print(f"{plan.fraction(ledger.slots()):.1%} of the experts have slots at first")
            sizes, lend = (*plan.catalog.shape, plan.shape.top_k), ledger.lend
            session.runtime.observe(Replay(curve.synthetic(*sizes, args.tokens + 2), sizes))

            def shown(*asked: Any) -> Loan | None:
                if loan := lend(*asked):
                    print(f"{size(loan.nbytes)} lent for {len(loan.chunks)} chunks")
                return loan

            patch.setattr(ledger, "lend", shown)
            session.runtime.finish_prefetching()
            counts, before = count_calls(patch), session.stats()
            session.complete("a" * args.tokens, max_tokens=1).result()
            counts = counts.copy()  # The Session goes on prefetching.
            narrow = ModelSpec(folder, plan.options).catalog.layers[0].layout.nbytes
            counts["read from disk"] = (session.stats().bytes_read - before.bytes_read) // narrow
            print(f"{counts.pop('submissions'):,} submissions")
            for way, count in [*counts.items(), ("moved in all", counts.total())]:
                print(f"{count / sizes[0] / sizes[1]:.2f} x the experts {way}")


if __name__ == "__main__":
    main()

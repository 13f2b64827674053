"""How much of a slow link fetching uses, against the tests' hub on loopback."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder, stock or sharded; it is held in RAM")
    parser.add_argument("--latency", type=float, default=0.05)
    parser.add_argument("--rate", type=float, default=25e6)
    parser.add_argument("--tokens", type=int, default=8, help="of the prompt that causes misses")
    args = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from fake_hub import Hub

    hub = Hub()
    name = hub.add("org/model", args.model)
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=home, MEP_HOME=home)
        import mlx.core as mx

        import mlx_expert_pager as mep
        from mlx_expert_pager.model.forward import runtime_of
        from mlx_expert_pager.model.spec import ModelSpec
        from mlx_expert_pager.options import Options
        from mlx_expert_pager.storage.download import pull_model

        model, _ = mep.load(name, resident=0.5, on_demand=True, learn=False)
        store = ModelSpec(name, Options()).store()
        hub.latency, hub.rate = args.latency, args.rate
        stages = {
            "on demand": lambda: model(mx.arange(args.tokens)[None]),
            "pull": lambda: pull_model(store, None),
        }
        for stage, work in stages.items():
            sent, resolves, began = hub.sent, hub.requests["resolve"], time.perf_counter()
            work()
            share = (hub.sent - sent) / (time.perf_counter() - began) / args.rate
            resolves = hub.requests["resolve"] - resolves
            print(f"{stage}: {share:.0%} of the link, {resolves} resolves")
        store.close()
        runtime_of(model).close()


if __name__ == "__main__":
    main()

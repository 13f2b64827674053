"""How far each set of CPU kernels takes a 16-bit model's logits from float32's.

    python scripts/cpu_divergence.py GRANITE fast mlx

It gives the mean KL divergence over the start of each built-in text. The float32 logits come from
the fast kernels, which the tests hold to float64. MLX's kernels take about ten minutes on Granite.
"""

import argparse
from pathlib import Path

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer

from mlx_expert_pager import backends
from mlx_expert_pager.measure.bench import load_resident
from shard_tools.sources.checkpoint import Checkpoint

TEXTS = Path(__file__).parent.parent / "mlx_expert_pager" / "measure" / "texts"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shards", type=Path)
    parser.add_argument("kernels", nargs="+", choices=("fast", "mlx"))
    parser.add_argument("--tokens", type=int, default=160, help="of each text")
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(args.shards / "tokenizer.json"))
    texts = [path.read_text(encoding="utf-8") for path in sorted(TEXTS.iterdir())]
    prompts = [mx.array([tokenizer.encode(text).ids[: args.tokens]]) for text in texts]
    model = load_resident(Checkpoint(args.shards))

    def log_probabilities(kernels: str) -> np.ndarray:
        run = backends.choose(kernels).run
        logits = np.concatenate([run(model, ids)[0].astype(mx.float32) for ids in prompts])
        logits -= logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    found = {kernels: log_probabilities(kernels) for kernels in args.kernels}
    model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    exact = log_probabilities("fast")
    for kernels, theirs in found.items():
        each = (np.exp(exact) * (exact - theirs)).sum(-1)
        print(f"{kernels}: {each.mean():.5f} ± {each.std() / len(each) ** 0.5:.5f}")


if __name__ == "__main__":
    main()

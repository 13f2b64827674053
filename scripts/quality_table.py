"""Size and quality of smaller builds of an unquantised model, beside random choices of experts.

mep calibrate MODEL --bits 4 --export profile.npz
python scripts/quality_table.py MODEL profile.npz
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import shard_tools
from mlx_expert_pager.measure.quality import Reference, built_in_texts
from mlx_expert_pager.options import Options
from shard_tools.formats.counts import Counts
from shard_tools.formats.manifest import Manifest
from shard_tools.report import size

# Each is cut from the source, or from the 4-bit build, so that nothing is quantised twice but the
# cold experts. The trunk is the source's throughout.
BUILDS: list[tuple[str, dict[str, Any], bool]] = [
    ("4 bits", {"expert_bits": 4}, False),
    ("cold half at 2 bits", {"cold_bits": 2}, False),
    ("a random half at 2 bits", {"cold_bits": 2}, True),
    ("code, 50%", {"bake": "code", "keep": 0.5}, False),
    ("a random 50%", {"bake": "code", "keep": 0.5}, True),
    ("code, 75%", {"bake": "code", "keep": 0.75}, False),
    ("a random 75%", {"bake": "code", "keep": 0.75}, True),
    *((f"{bits} bits", {"expert_bits": bits}, False) for bits in (3, 2, 8)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("profile", type=Path)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    texts = {task: built_in_texts()[task] for task in ("code", "knowledge")}
    options = Options(resident=0.5)
    reference = Reference(args.model, options, texts, args.tokens, float32=True)
    with tempfile.TemporaryDirectory() as kept:
        four, shuffled = Path(kept) / "four", Path(kept) / "random.npz"
        model = Manifest.load(shard_tools.shard(args.model, four, expert_bits=4))
        noise = np.random.default_rng(0).random(model.shape)
        # The random choices keep the vital experts too, or beating them would be no test.
        vital = Counts.load(args.profile, model.structure, model.shape).vital
        Counts(model.structure, {"code": noise}, {"code": 1}, vital).save(shuffled)
        for name, recipe, random in BUILDS:
            with tempfile.TemporaryDirectory() as out:
                source = args.model if "expert_bits" in recipe else four
                profile = shuffled if random else args.profile
                build = four
                if recipe != {"expert_bits": 4}:
                    build = shard_tools.shard(source, out, profile=profile, **recipe)
                results = reference.compare(build, options)
                used = size(results["code"]["expert_bytes_per_token"])
                cells = [name, size(Manifest.load(build).expert_bytes), used]
            for r in results.values():
                divergence = f"{r['kl_divergence']:.3f} ± {r['kl_standard_error']:.3f}"
                cells += [f"{r['perplexity']:.2f}", divergence, f"{r['top1_agreement']:.0%}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    for task, r in results.items():
        print(
            f"{task}: {r['tokens']} tokens, the source's perplexity {r['reference_perplexity']:.2f}"
        )


if __name__ == "__main__":
    main()

"""Size and quality of smaller builds of an unquantised model, with each way of choosing experts.

mep calibrate MODEL --bits 4 --export profile.npz
python scripts/quality_table.py MODEL profile.npz
"""

import argparse
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import shard_tools
from mlx_expert_pager.measure.quality import Reference, built_in_texts
from mlx_expert_pager.options import Options
from shard_tools.formats.counts import Counts
from shard_tools.formats.manifest import Manifest
from shard_tools.report import size

TASKS = ("code", "knowledge")
# Each is cut from the source, or from the 4-bit build, so that nothing is quantised twice but the
# cold experts. The trunk is the source's throughout.
BUILDS: list[tuple[str, dict[str, Any], str]] = [
    *((f"{bits} bits", {"expert_bits": bits}, "profile") for bits in (8, 4, 3, 2)),
    *((f"half at 2 bits, by {way}", {"cold_bits": 2}, way) for way in ("use", "chance")),
    *(
        (f"{task}, {keep:.0%}, by {way}", {"bake": task, "keep": keep}, way)
        for task in TASKS
        for keep in (0.75, 0.5)
        for way in ("profile", "use", "chance")
    ),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("profile", type=Path)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--only", default="", help="A pattern for the builds' names.")
    args = parser.parse_args()
    texts = {task: built_in_texts()[task] for task in TASKS}
    options = Options(resident=0.5)
    reference = Reference(args.model, options, texts, args.tokens, float32=True)
    with tempfile.TemporaryDirectory() as kept:
        model = Manifest.load(four := shard_tools.shard(args.model, f"{kept}/four", expert_bits=4))
        counts = Counts.load(args.profile, model.structure, model.shape)
        # Chance keeps the vital experts too, or beating it would be no test.
        noise = dict.fromkeys(counts.uses, np.random.default_rng(0).random(model.shape))
        counts.save(Path(kept, "profile"))
        replace(counts, saliency={}).save(Path(kept, "use"))
        replace(counts, saliency={}, uses=noise).save(Path(kept, "chance"))
        for name, recipe, way in (build for build in BUILDS if re.search(args.only, build[0])):
            with tempfile.TemporaryDirectory() as out:
                source, build = args.model if "expert_bits" in recipe else four, four
                if recipe != {"expert_bits": 4}:
                    build = shard_tools.shard(source, out, profile=Path(kept, way), **recipe)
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

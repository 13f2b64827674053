"""What a quantised KV cache costs in quality, with and without the rotation, and in speed.

python scripts/kv_quality.py MODEL [--speed]
"""

import argparse
from dataclasses import replace
from statistics import fmean
from unittest import mock

import mlx_expert_pager as mep
from mlx_expert_pager.measure.quality import Reference, built_in_texts
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.options import Options


def print_speeds(args: argparse.Namespace) -> None:
    print("| bits | prompt | prefill | decoding |")
    for bits in (None, *args.bits):
        options = {"kv_bits": bits, "threads": args.threads, "speculation": "off"}
        with mep.Session(args.model, sampling="greedy", resident=1, **options) as session:
            session.complete("Fill the slots.", max_tokens=2).result()
            stream = session.complete(built_in_texts()["knowledge"][:2000], max_tokens=24)
            s = stream.result().stats
        print(f"| {bits or 16} | {s.prompt_tokens} | {s.prefill_tps:.1f} | {s.decode_tps:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4, 3])
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--speed", action="store_true", help="Time it instead.")
    args = parser.parse_args()
    if args.speed:
        return print_speeds(args)
    texts = {task: built_in_texts()[task] for task in ("code", "knowledge", "multilingual")}
    options = Options(resident=1, threads=args.threads)
    # In the model's own 16 bits, since that is how a cache is used.
    reference = Reference(args.model, options, texts, args.tokens, float32=False)
    for bits in args.bits:
        for name, rotated in (("plain", ()), ("rotated", (bits,))):
            with mock.patch.object(kvcache, "ROTATED_BITS", rotated):
                results = reference.compare(args.model, replace(options, kv_bits=bits)).values()
            cells = [f"{r['kl_divergence']:.3f} ± {r['kl_standard_error']:.3f}" for r in results]
            rise = fmean(r["perplexity"] / r["reference_perplexity"] - 1 for r in results)
            agreement = fmean(r["top1_agreement"] for r in results)
            row = [f"{bits}, {name}", *cells, f"{rise:+.1%}", f"{agreement:.0%}"]
            print(f"| {' | '.join(row)} |", flush=True)
    print(f"Tokens of {', '.join(texts)}: {[r['tokens'] for r in results]}")


if __name__ == "__main__":
    main()

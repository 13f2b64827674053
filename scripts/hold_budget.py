"""Fill the context with one prompt, then talk on past it, and watch the process's memory."""

import argparse
import random
import string

import mlx_expert_pager as mep
from mlx_expert_pager.memory.system import this_system
from mlx_expert_pager.sizes import parse_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--budget", required=True)
    parser.add_argument("--context", type=int, required=True)
    parser.add_argument("--tokens", type=int, default=5000, help="generated after it is full")
    args = parser.parse_args()
    letters = random.Random(0)

    with mep.Session(args.model, args.budget, context=args.context) as session:
        system = this_system(session.runtime.backend)

        def text(tokens: int) -> str:
            made = "".join(letters.choices(string.ascii_letters + " ", k=4 * tokens))
            while session.count_tokens(made) > tokens:
                made = made[: int(len(made) * 0.99)]
            return made

        def show(label: str) -> None:
            stats = session.stats()
            print(
                f"{label}: {system.footprint() / 1e6:.0f} MB now, peak "
                f"{stats.peak_memory_bytes / parse_size(args.budget):.1%} of the budget, "
                f"{stats.resident_fraction:.1%} resident",
                flush=True,
            )

        show("loaded")
        session.chat(text(args.context - 16), max_tokens=8)
        show("context full")
        generated = 0
        while generated < args.tokens:
            before = generated
            generated += len(session.chat(text(64), max_tokens=250, temperature=1.0).tokens)
            if generated // 1000 > before // 1000:
                show(f"{generated} tokens on")


if __name__ == "__main__":
    main()

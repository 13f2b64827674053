"""What each part of placement buys, over conversations that switch tasks.

mep calibrate MODEL
python scripts/placement_table.py MODEL tests/data/held_out_prompts.jsonl
"""

import argparse
import random
from pathlib import Path
from typing import Any

import mlx_expert_pager as mep
from mlx_expert_pager.placement.classifier import GENERAL, TASKS
from mlx_expert_pager.texts import read_prompts

STAGES: dict[str, dict[str, Any]] = {
    "LRU": {"policy": "lru", "lookahead": "off"},
    "+ profiles": {"lookahead": "off"},
    "+ the classifier's prefetch": {"lookahead": "off"},
    "+ lookahead": {"lookahead": "on"},
}
TURNS = 3  # In each conversation.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--resident", type=float, default=0.5)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=1, help="of one prompt for each task")
    parser.add_argument("--trace", help="record the last stage's routing here")
    args = parser.parse_args()
    labelled, shuffler = read_prompts(args.prompts), random.Random(0)
    prompts = []
    for _ in range(args.rounds):
        for task in shuffler.sample([task for task in TASKS if task != GENERAL], len(TASKS) - 1):
            prompts.append(shuffler.choice([p for t, p in labelled if t == task and len(p) < 200]))

    baseline, answers = 0, None
    print("| | misses | against LRU | already being read | reads |\n|---|---|---|---|---|")
    for stage, (name, options) in enumerate(STAGES.items()):
        fixed = {"learn": False, "speculation": "off", "trace": args.trace}
        with mep.Session(
            args.model, sampling="greedy", resident=args.resident, **fixed, **options
        ) as session:
            runtime = session.runtime
            # A task that has no profile leaves the choice among profiles to the routing alone.
            session.set_task("unclassified" if stage < 2 else None)
            tokens = []
            for turn, prompt in enumerate(prompts):
                if turn % TURNS == 0:
                    session.reset()
                if stage >= 2:  # As happens while the user types.
                    runtime.expect(session.classify(prompt))
                    runtime.finish_prefetching()
                tokens.append(session.chat(prompt, max_tokens=args.max_tokens).tokens)
            s = session.stats()
            reads = s.bytes_read // runtime.plan.costs.largest_expert
        baseline, answers = baseline or s.misses, answers or tokens
        assert tokens == answers, "placement changed the answers"
        print(
            f"| {name} | {s.misses} ({1 - s.hit_rate:.1%}) | {s.misses / baseline:.2f} "
            f"| {s.foreseen / s.misses:.0%} | {reads} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""What speculation saves when text is repeated or edited, and what `auto` costs on free prose."""

import argparse
from typing import Any

import mlx_expert_pager as mep

TEXT = (
    "The bridge was closed on Monday after engineers found cracks in two of its piers. Buses will "
    "take the river road until the repairs are finished, which adds ten minutes to the journey."
)
PROMPTS = {
    "edit": f"Repeat this exactly, but change Monday to Friday:\n{TEXT}",
    "prose": "Describe a walk by the sea.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("case", choices=PROMPTS)
    parser.add_argument("--bits", type=int)
    parser.add_argument("--resident", type=float, default=0.33)
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    results = []
    for mode in ("off", "on" if args.case == "edit" else "auto"):
        options: dict[str, Any] = {"bits": args.bits, "speculation": mode, "learn": False}
        with mep.Session(args.model, resident=args.resident, system="Help.", **options) as session:
            prompt = [*session.messages, {"role": "user", "content": PROMPTS[args.case]}]
            if args.case == "edit":  # Or a small model rewrites the text in its own words.
                prompt.append(
                    {
                        "role": "assistant",
                        "content": "The bridge was closed on Friday after engineers found",
                    }
                )
            # So that the prefill, and the CPU's one probe of batches, are not counted.
            session.chat(prompt, max_tokens=2, continue_last=True)
            reply = session.chat(prompt, max_tokens=args.tokens, continue_last=True)
        stats = reply.stats
        results.append((reply.tokens, stats.bytes_read / len(reply.tokens), stats.decode_tps))
        print(
            f"{mode}: {len(reply.tokens)} tokens, {stats.accepted_draft_tokens} from drafts, "
            f"{results[-1][1] / 1e6:.1f} MB read a token, {stats.decode_tps:.2f} tokens/s"
            f"\n{reply.text}",
            flush=True,
        )
    off, on = results
    assert on[0] == off[0], "speculation changed the answer"
    print(f"bytes read {on[1] / off[1]:.2f} x, speed {on[2] / off[2]:.2f} x")


if __name__ == "__main__":
    main()

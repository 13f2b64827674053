"""What speculation saves when text is repeated or edited, and what `auto` costs on free prose."""

import argparse
from contextlib import ExitStack
from statistics import harmonic_mean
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


def answer(session: mep.Session, case: str, said: str, tokens: int) -> mep.Reply:
    prompt = [*session.messages, {"role": "user", "content": PROMPTS[case]}]
    prompt += [{"role": "assistant", "content": said}] if said else []
    return session.chat(prompt, max_tokens=tokens, continue_last=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("case", choices=PROMPTS)
    parser.add_argument("--bits", type=int)
    parser.add_argument("--resident", type=float, default=0.33)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument(
        "--turn", type=int, help="alternate every so many tokens, so that drift treats both alike"
    )
    args = parser.parse_args()
    modes, turn = ["off", "on" if args.case == "edit" else "auto"], args.turn or args.tokens
    # Without its first words, a small model rewrites the text in its own.
    said = "The bridge was closed on Friday after engineers found" if args.case == "edit" else ""
    options: dict[str, Any] = {"bits": args.bits, "resident": args.resident, "learn": False}
    replies: dict[str, list[mep.Reply]] = {mode: [] for mode in modes}
    with ExitStack() as stack:
        sessions = {}
        for mode in modes:
            session = mep.Session(
                args.model, sampling="greedy", system="Help.", speculation=mode, **options
            )
            sessions[mode] = stack.enter_context(session)
            # So that the prefill, and the CPU's one probe of batches, are not counted.
            answer(session, args.case, said, 2)
        for number in range(max(1, args.tokens // turn)):
            for mode in modes[:: -1 if number % 2 else 1]:
                replies[mode].append(answer(sessions[mode], args.case, said, turn))
            off, on = (replies[mode][-1] for mode in modes)
            assert on.tokens == off.tokens, "speculation changed the answer"
            said += off.text
            if off.finish_reason != "length":
                break
    print(said)
    results = []
    for mode, own in replies.items():
        count = sum(len(reply.tokens) for reply in own)
        read = sum(reply.stats.bytes_read for reply in own) / count
        speed = harmonic_mean([reply.stats.decode_tps for reply in own if len(reply.tokens) > 1])
        drafts = sum(reply.stats.accepted_draft_tokens for reply in own)
        print(
            f"{mode}: {count} tokens, {drafts} from drafts, "
            f"{read / 1e6:.1f} MB read a token, {speed:.2f} tokens/s"
        )
        results.append((read, speed))
    (read, speed), (read_on, speed_on) = results
    print(f"bytes read {read_on / read:.2f} x, speed {speed_on / speed:.2f} x")


if __name__ == "__main__":
    main()

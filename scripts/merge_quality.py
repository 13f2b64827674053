"""Whether merging the experts that a bake removes into those that stay beats dropping them.

    .venv/judge/bin/python scripts/merge_quality.py

It needs torch, and runs Granite in float32 through transformers. Both ways keep the same experts.
Each one that goes is averaged into the one whose outputs are most like its own, weighed by
saliency, after their neurons have been matched.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import normalize, silu
from transformers import AutoModelForCausalLM, AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PACKAGE = Path(__file__).parents[1] / "mlx_expert_pager"
CALIBRATION = ("engine/batch.py", "placement/policy.py", "cli/main.py", "chat/template.py")
TOKENS, COMPARED = 512, 256


def neurons(experts: Any, expert: int, x: Any) -> Any:
    gate, up = (x @ experts.gate_up_proj[expert].T).chunk(2, -1)
    return silu(gate) * up


def output(experts: Any, expert: int, x: Any) -> Any:
    return neurons(experts, expert, x) @ experts.down_proj[expert].T


def saliency(block: Any, x: Any) -> tuple[Any, Any]:
    """Router weight x output norm, summed over tokens: squared, as mep ranks, and plain."""
    _, weights, chosen = block.router(x)
    added = []
    for expert in range(block.router.num_experts):
        rows, places = torch.where(chosen == expert)
        added.append(weights[rows, places] * output(block.experts, expert, x[rows]).norm(dim=-1))
    return torch.stack([(a**2).sum() for a in added]), torch.stack([a.sum() for a in added])


def merge(experts: Any, x: Any, kept: list[int], gone: list[int], weights: Any) -> None:
    outputs = torch.stack([output(experts, e, x) for e in range(len(weights))])
    outputs = normalize(outputs, dim=-1).flatten(1)
    weights = weights.clone()
    for expert in gone:
        into = kept[int((outputs[kept] @ outputs[expert]).argmax())]
        ours, theirs = (
            torch.cat([normalize(neurons(experts, e, x).T), normalize(experts.down_proj[e].T)], 1)
            for e in (into, expert)
        )
        order = torch.tensor(linear_sum_assignment(ours @ theirs.T, maximize=True)[1])
        weights[into] += weights[expert]
        share, rows = weights[expert] / weights[into], torch.cat([order, order + len(order)])
        experts.gate_up_proj[into].lerp_(experts.gate_up_proj[expert][rows], share)
        experts.down_proj[into].lerp_(experts.down_proj[expert][:, order], share)


def mask(router: Any, gone: list[int]) -> None:
    def forward(x: Any) -> tuple[Any, Any, Any]:
        logits = (x @ router.weight.T).index_fill(1, torch.tensor(gone), -torch.inf)
        top, chosen = logits.topk(router.top_k)
        return logits, top.softmax(-1), chosen

    router.forward = forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=float, default=0.75)
    args, inputs = parser.parse_args(), dict[Any, list[Any]]()
    torch.set_grad_enabled(False)
    tokenizer: Any = AutoTokenizer.from_pretrained(GRANITE)
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)

    def predict(file: str) -> Any:
        ids = tokenizer.encode((PACKAGE / file).read_text(encoding="utf-8"))[:TOKENS]
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)

    def score(way: str) -> None:
        divergence = (exact.exp() * (exact - predict("measure/texts/code.txt"))).sum(-1).mean()
        print(f"{way}, keeping {args.keep:.0%}: KL {divergence:.3f} on code", flush=True)

    exact, blocks = (
        predict("measure/texts/code.txt"),
        [x.block_sparse_moe for x in model.model.layers],
    )
    hooks = [
        b.register_forward_pre_hook(lambda b, x: inputs.setdefault(b, []).append(x[0][0]))
        for b in blocks
    ]
    for file in CALIBRATION:
        predict(file)
    merges = []
    for block, hook in zip(blocks, hooks):
        hook.remove()
        squared, plain = saliency(block, x := torch.cat(inputs[block]))
        ranked, count = squared.argsort(descending=True).tolist(), int(args.keep * len(plain))
        mask(block.router, ranked[count:])
        sample = x[1 :: len(x) // COMPARED]
        merges.append((block.experts, sample, ranked[:count], ranked[count:], plain))
    score("dropped")
    for arguments in merges:
        merge(*arguments)
    score("merged")


if __name__ == "__main__":
    main()

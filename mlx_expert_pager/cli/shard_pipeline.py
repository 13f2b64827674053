"""What `mep shard` does around the splitter: the profile, and publishing."""

import math
from pathlib import Path
from typing import Any

from shard_tools import publish, report
from shard_tools.recipe import Blueprint, Recipe, needs_quantizing
from shard_tools.sources.checkpoint import Checkpoint
from shard_tools.sources.folder import PROFILE
from shard_tools.split import split

from ..api.calibration import built_in_prompts, calibrate, mark_vital
from ..api.session import Session
from ..errors import UsageError
from ..placement.classifier import TASKS, check_task
from ..storage.profiles import Profiles
from ..texts import MAX_TOKENS, PROMPTS


def build(
    model: str,
    out: Path | None,
    push: str | None,
    private: bool,
    calibrating: bool,
    budget: str,
    trust_remote_code: bool,
    revision: str | None = None,
    **wishes: Any,
) -> str:
    """Returns where the shards are: their folder, or their address on the hub."""
    wishes["bake"] = check_task(wishes.get("bake"))
    recipe = Recipe(**wishes)
    if push:
        publish.check_login(push)
    checkpoint = Checkpoint(model, revision, trust_remote_code)
    needs_quantizing(checkpoint, recipe.bits)
    as_it_is = (
        checkpoint.manifest
        and checkpoint.source.revision is None
        and recipe == Recipe()
        and not out
    )
    if as_it_is and not (push or calibrating):
        raise UsageError(f"{model} is sharded already. Add --push, or options for another build.")
    if push and as_it_is and checkpoint.manifest:
        publish.check_limits(publish.shards_per_layer(checkpoint.manifest))
    elif push:
        publish.check_limits(
            [math.ceil(x.num_experts / recipe.experts_per_shard) for x in checkpoint.layers]
        )
    catalog = checkpoint.catalog or Blueprint(checkpoint, Recipe())

    def learn(source: str | Path, **options: Any) -> None:
        with Session(source, budget, trust_remote_code=trust_remote_code, **options) as session:
            prompts = built_in_prompts(PROMPTS, recipe.bake)
            calibrate(session, prompts, len(prompts), MAX_TOKENS)

    if calibrating and recipe.ranks:
        if recipe.bake not in (None, *TASKS):
            raise UsageError(
                f"There are no built-in prompts for {recipe.bake}. Choose {', '.join(TASKS)}, or "
                f"run `mep calibrate --task {recipe.bake} --prompts FILE` and drop --calibrate."
            )
        learn(model, bits=recipe.bits, revision=revision)
    known = Profiles(checkpoint.source, catalog).counts
    if recipe.ranks and known.tokens and known.vital is None:
        options: dict[str, Any] = {"bits": recipe.bits, "revision": revision}
        with Session(model, budget, trust_remote_code=trust_remote_code, **options) as session:
            mark_vital(session)
    folder = checkpoint.source.folder
    if not as_it_is:
        folder = out or Path(_folder_name(checkpoint, recipe))
        split(checkpoint, folder, recipe, Profiles(checkpoint.source, catalog).counts)
    if calibrating and not recipe.ranks:
        learn(folder)
    if (counts := Profiles(checkpoint.source, catalog).counts).tokens:
        if not (recipe.ranks or (as_it_is and catalog.lossy and (folder / PROFILE).exists())):
            counts.save(folder / PROFILE)  # A lossy build keeps the one that chose its experts.
        report.inform(f"The shards carry a profile for {', '.join(sorted(counts.tokens))}.")
    if push:
        return publish.send(folder, push, private, checkpoint.manifest if as_it_is else None)
    report.inform(f"Try it with `mep chat {folder}`.")
    return str(folder)


def _folder_name(checkpoint: Checkpoint, recipe: Recipe) -> str:
    parts = [
        checkpoint.source.short_name.split("/")[-1].removesuffix("-mep").replace(":", "-"),
        recipe.bits and f"{recipe.bits}bit",
        recipe.expert_bits and f"experts{recipe.expert_bits}",
        recipe.cold_bits and f"cold{recipe.cold_bits}",
        recipe.bake and f"{recipe.bake}{recipe.keep * 100:.0f}",
        recipe.experts_per_shard > 1 and f"packed{recipe.experts_per_shard}",
    ]
    return "-".join([*(str(part) for part in parts if part), "mep"])

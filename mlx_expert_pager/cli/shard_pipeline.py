"""What `mep shard` does around the splitter: the profile, and publishing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shard_tools import publish, report
from shard_tools.formats.counts import Counts
from shard_tools.formats.manifest import PROFILE, Manifest
from shard_tools.recipe import Blueprint, Recipe, needs_quantizing
from shard_tools.sources.checkpoint import Checkpoint
from shard_tools.split import public_profile, ship_profile, split

from ..api.calibration import built_in_prompts, calibrate, mark_vital
from ..api.session import Session
from ..errors import UsageError
from ..placement.classifier import TASKS, check_task
from ..storage.profiles import Profiles
from ..texts import MAX_TOKENS, PROMPTS


@dataclass(frozen=True)
class Job:
    """The command's options, other than those of the recipe."""

    model: str
    out: Path | None = None
    push: str | None = None
    private: bool = False
    dry_run: bool = False
    calibrate: bool = False
    profile: Path | None = None
    budget: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False


def build(job: Job, **wishes: Any) -> str:
    """Returns what to print: the shards' folder, their address on the hub, or a dry run's files."""
    wishes["bake"] = check_task(wishes.get("bake"))
    recipe = Recipe(**wishes)
    if job.calibrate and recipe.bake not in (None, *TASKS):
        raise UsageError(
            f"There are no built-in prompts for {recipe.bake}. Choose {', '.join(TASKS)}, or "
            f"run `mep calibrate --task {recipe.bake} --prompts FILE` and drop --calibrate."
        )
    if job.push:
        (publish.check_name if job.dry_run else publish.check_login)(job.push)
    folder = _make(job, recipe)
    if not job.push:
        report.inform(f"Try it with `mep chat {folder}`.")
        return str(folder)
    if job.dry_run:
        return "\n".join(publish.contents(folder, job.push))
    return publish.send(folder, job.push, job.private)


def _make(job: Job, recipe: Recipe) -> Path:
    """The shards' folder, with the profile that may be published."""
    checkpoint = Checkpoint(job.model, job.revision, job.trust_remote_code)
    needs_quantizing(checkpoint, recipe.bits)
    finished = (
        None if checkpoint.is_remote or job.out or recipe != Recipe() else checkpoint.manifest
    )
    if finished and not (job.push or job.calibrate or job.profile):
        raise UsageError(
            f"{job.model} is sharded already. Add --push, or options for another build."
        )
    if job.push:
        planned = [math.ceil(x.num_experts / recipe.experts_per_shard) for x in checkpoint.layers]
        publish.check_limits(publish.shards_per_layer(finished) if finished else planned)
    catalog = checkpoint.catalog or Blueprint(checkpoint, Recipe())
    profiles = Profiles(checkpoint.source, catalog)
    counts = profiles.load(job.profile) if job.profile else None
    folder = checkpoint.source.folder
    if recipe.ranks and not counts:
        counts = _ranking(job, recipe, lambda: Profiles(checkpoint.source, catalog))
    if not finished:
        folder = split(
            checkpoint, job.out or Path(_folder_name(checkpoint, recipe)), recipe, counts
        )
    if job.calibrate and not recipe.ranks:
        with Session(folder, job.budget, trust_remote_code=job.trust_remote_code) as session:
            _calibrate(session, None)
    if shipped := job.profile or _newest_public(checkpoint, profiles, folder):
        ship_profile(folder, shipped)
    return folder


def _ranking(job: Job, recipe: Recipe, profiles: Callable[[], Profiles]) -> Counts:
    """The profile to choose experts by: calibration's if it covers the task, else that of use."""

    def source_model() -> Session:
        options: dict[str, Any] = {
            "revision": job.revision,
            "trust_remote_code": job.trust_remote_code,
        }
        return Session(job.model, job.budget, bits=recipe.bits, **options)

    if job.calibrate:
        with source_model() as session:
            _calibrate(session, recipe.bake)
    known = profiles()
    if known.calibration.exists():
        counts = known.load(known.calibration)
        if counts.popularity(recipe.bake) is not None:
            return counts
    if known.counts.tokens and known.counts.vital is None:
        with source_model() as session:
            mark_vital(session)
    return profiles().counts


def _calibrate(session: Session, task: str | None) -> None:
    prompts = built_in_prompts(PROMPTS, task)
    calibrate(session, prompts, len(prompts), MAX_TOKENS)


def _newest_public(source: Checkpoint, profiles: Profiles, folder: Path) -> Path | None:
    """Of the profiles that hold no private use, or that the user has chosen to publish."""
    candidates = [
        public_profile(source),
        profiles.calibration if profiles.calibration.exists() else None,
        folder / PROFILE if Manifest.load(folder).lists_profile(folder) else None,
    ]
    return max(filter(None, candidates), key=lambda path: path.stat().st_mtime, default=None)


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

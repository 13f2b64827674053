"""Splitting a checkpoint into a folder: whose folder it is, and what must hold before writing."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from . import companions, report
from .errors import ShardError, explain
from .files import PARTIAL, checksum, folder_size, read_state, require_disk, write_bytes, write_json
from .formats import manifest
from .formats.arrays import set_cache_limit
from .formats.catalog import Catalog
from .formats.counts import Counts
from .formats.manifest import Manifest
from .formats.tensorfile import PAGE
from .power import awake
from .recipe import Blueprint, Recipe
from .sources.checkpoint import Checkpoint
from .sources.folder import JOURNAL, PROFILE
from .writer import write_shards

_BEGUN = f"{JOURNAL}/recipe.json"


def shard(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    bits: int | None = None,
    experts_per_shard: int = 1,
    *,
    revision: str | None = None,
    expert_bits: int | None = None,
    cold_bits: int | None = None,
    cold_share: float = 0.5,
    bake: str | None = None,
    keep: float = 0.5,
    profile: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Split `source`, a folder, GGUF file or hub repository, into `out`, and return that.

    Calling it again resumes an interrupted split, and repairs a damaged one. `profile` names a
    profile file to choose experts by, and to publish with the shards.
    """
    try:
        recipe = Recipe(bits, experts_per_shard, expert_bits, cold_bits, cold_share, bake, keep)
        checkpoint = Checkpoint(source, revision, trust_remote_code)
        path = Path(profile).expanduser() if profile else checkpoint.source.folder / PROFILE
        counts = None
        if profile or (recipe.ranks and path.exists()):
            shape = checkpoint.catalog or Blueprint(checkpoint, Recipe())
            counts = Counts.load(path, shape.structure, shape.shape)
        folder = split(checkpoint, Path(out).expanduser(), recipe, counts)
        if shipped := path if profile else public_profile(checkpoint):
            ship_profile(folder, shipped)
        return folder
    except OSError as error:
        raise ShardError(explain(error)) from error


def public_profile(checkpoint: Checkpoint) -> Path | None:
    """The profile among a model's shards, if it was put there to be published."""
    folder = checkpoint.source.folder
    listed = checkpoint.manifest and checkpoint.manifest.lists_profile(folder)
    return folder / PROFILE if listed else None


def ship_profile(folder: Path, profile: Path) -> None:
    """Put a profile among the shards, and list it in their manifest so that it is published."""
    model, data = Manifest.load(folder), profile.read_bytes()
    tasks = Counts.load(profile, model.structure, model.shape).tokens
    write_bytes(folder / PROFILE, data)
    model.profile = checksum([data])
    model.save(folder)
    report.inform(f"The shards carry a profile for {', '.join(sorted(tasks))}.")


def split(
    checkpoint: Checkpoint,
    out: Path,
    recipe: Recipe,
    counts: Counts | None = None,
    wait: bool = False,
) -> Path:
    """With `wait`, another process that is writing the same shards is waited for."""
    plan = None
    if recipe.ranks and (sizes := _expert_sizes_in(out)):
        # The profile may have moved on since. Ranking by stored size makes the same choice again.
        task = recipe.bake or "any"
        earlier = Counts("", {task: np.array(sizes)}, {task: 1}, np.zeros((), bool))
        if np.shape(sizes) == (len(checkpoint.layers), checkpoint.layers[0].num_experts):
            plan, counts = Blueprint(checkpoint, recipe, earlier), earlier
            if plan.recipe == _recipe_in(out):
                report.inform(f"Keeping the choice of experts that {out} was begun with.")
    plan = plan or Blueprint(checkpoint, recipe, counts)
    plan.drop_model()
    if out.is_file():
        raise ShardError(f"{out} is a file. Name a new or empty folder for the shards.")
    with _locked(out, wait) as waited, awake():
        _check_folder(out, plan.recipe)
        if not (waited and (out / manifest.NAME).exists()):
            _split(checkpoint, out, recipe, counts, plan)
    return out


@contextlib.contextmanager
def _locked(out: Path, wait: bool) -> Iterator[bool]:
    """Locks the folder itself, which outlasts any file in it. Yields whether it had to wait."""
    new, waited = not out.exists(), False
    out.mkdir(parents=True, exist_ok=True)
    fd = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise ShardError(
                    f"Another process is writing {out}. Wait for it to finish."
                ) from None
            report.warn("Waiting for another process that is sharding the same model.")
            fcntl.flock(fd, fcntl.LOCK_EX)
            waited = True
        except OSError:
            pass  # NFS can't lock a folder. Every file is still written atomically.
        yield waited
    finally:
        if new:
            with contextlib.suppress(OSError):
                out.rmdir()  # Only if it is still empty.
        os.close(fd)


def _split(
    checkpoint: Checkpoint, out: Path, recipe: Recipe, counts: Counts | None, plan: Blueprint
) -> None:
    if recipe.ranks and counts and counts.vital is None:
        raise ShardError(
            "This profile doesn't mark the rare experts that the model can't do without. Use "
            "--calibrate in its place, or take it in with `mep calibrate --import` and run "
            "`mep shard` without --profile, which looks for them."
        )
    if not companions.has_tokenizer(checkpoint.source.folder):
        report.warn(
            f"{checkpoint.source.name} has no tokenizer files. Copy them into {out} afterwards, "
            "or the shards won't load."
        )
    headers = PAGE * sum(1 for _ in plan.experts()) // recipe.experts_per_shard
    tower = sum(spec.nbytes for spec in checkpoint.tower)
    require_disk(out, plan.trunk_bytes + plan.expert_bytes + tower + headers - folder_size(out))
    checkpoint.source.download(checkpoint.files)
    previous = set_cache_limit(0)
    try:
        begun = {"version": 1, "recipe": plan.recipe}
        write_json(out / _BEGUN, begun | ({"sizes": _expert_sizes(plan)} if recipe.ranks else {}))
        for leftover in out.rglob(f".*{PARTIAL}"):
            leftover.unlink()
        write_shards(checkpoint, out, recipe, counts)
        shutil.rmtree(out / JOURNAL)
    finally:
        set_cache_limit(previous)


def _expert_sizes(catalog: Catalog) -> list[list[int]]:
    return [[x.nbytes if x else 0 for x in layer.layouts] for layer in catalog.layers]


def _expert_sizes_in(out: Path) -> list[list[int]] | None:
    try:
        return _expert_sizes(Manifest.load(out))
    except (ShardError, OSError):
        return (read_state(out / _BEGUN) or {}).get("sizes")


def _recipe_in(out: Path) -> str | None:
    state = read_state(out / _BEGUN) or read_state(out / manifest.NAME)
    return state.get("recipe") if state else None


def _check_folder(out: Path, recipe: str) -> None:
    found, elsewhere = _recipe_in(out), "Name another folder, or remove that one."
    if found not in (None, recipe):
        raise ShardError(
            f"{out} holds shards of another model or copy of it, or made with other options. "
            + elsewhere
        )
    names = sorted(os.listdir(out)) if out.exists() else []
    others = [n for n in names if n not in (JOURNAL, ".DS_Store") and not n.startswith("._")]
    if not found and manifest.TRUNK in others:
        raise ShardError(f"{out} holds shards whose manifest can't be read. {elsewhere}")
    if not found and others:
        raise ShardError(f"{out} holds other files, such as {others[0]}. Name an empty folder.")

"""Which files of the HF cache mep downloaded. Other programs share that cache, and what they put
there is not mep's to delete."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants, scan_cache_dir

from ..files import cache_home, read_state, saving, write_json


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def cached_repos() -> list[str]:
    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*"))
    return [folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders]


def note_downloads(repo: str, paths: Iterable[Path]) -> None:
    """Call it once they are here. `paths` are in a snapshot of the repository."""
    with saving("The list of downloads"):
        _write(repo, {*downloads(repo), *paths})


def downloads(repo: str) -> list[Path]:
    """A file with another time than was noted has since been downloaded again, and not by mep."""
    times = (read_state(_record(repo)) or {}).get("times", {})
    noted = {repo_folder(repo) / "snapshots" / file: time for file, time in times.items()}
    return [p for p, time in noted.items() if p.exists() and p.lstat().st_mtime_ns == time]


def remove_downloads(repo: str, paths: Iterable[Path]) -> None:
    folder, chosen = repo_folder(repo), set(paths)
    if folder.exists():
        # The client knows which blobs other files still link to.
        cache = scan_cache_dir(constants.HF_HUB_CACHE)
        real = {path.parent.resolve() / path.name for path in chosen}
        files = (file for each in cache.repos for rev in each.revisions for file in rev.files)
        cache.delete_files(*(file for file in files if file.file_path in real)).execute()
        left = (*folder.glob("snapshots/**/*"), *folder.glob("blobs/*.incomplete"))
        if not any(path.is_file() for path in left):
            shutil.rmtree(folder)
    _write(repo, set(downloads(repo)) - chosen)


def _record(repo: str) -> Path:
    return cache_home() / "downloads" / f"{repo.replace('/', '--')}.json"


def _write(repo: str, paths: set[Path]) -> None:
    snapshots = repo_folder(repo) / "snapshots"
    times = {str(path.relative_to(snapshots)): path.lstat().st_mtime_ns for path in sorted(paths)}
    write_json(_record(repo), {"version": 1, "times": times})

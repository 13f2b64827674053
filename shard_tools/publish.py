"""Uploading shards so that an interrupted upload resumes and is never taken for a whole one."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, utils
from huggingface_hub.errors import (
    EntryNotFoundError,
    LocalTokenNotFoundError,
    RepositoryNotFoundError,
)

from . import card, companions, report
from .errors import ShardError, explain
from .files import checksum
from .formats import manifest
from .formats.manifest import Manifest
from .power import awake
from .sources import hub_api
from .sources.folder import Source
from .sources.hub_client import ANONYMOUS_QUOTA, matches
from .sources.local_files import LocalFiles

MAX_PER_FOLDER, MAX_PER_REPO = 10_000, 100_000
# Few enough commits for the hub's hourly limit, each small enough not to time out.
BATCH_FILES, BATCH_BYTES = 100, 4 * 10**9
Contents = dict[str, Path | bytes]


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except ShardError:
        raise
    except Exception as error:
        status = hub_api.status_of(error)
        why = hub_api.reason(hub_api.response_of(error)) if status else type(error).__name__
        no_rights = status == 401 or (
            status == 403 and not re.search(r"(?i)quota|storage|limit", why)
        )
        if isinstance(error, LocalTokenNotFoundError) or no_rights:
            told = f" ({why})" if ":" in why else ""
            message = (
                f"Publishing {repo} needs a token that may write to it{told}. Run `hf auth login`."
            )
        elif isinstance(error, OSError) and error.errno:
            message = explain(error)
        else:
            message = f"Publishing {repo} stopped ({why}). Run the same command again to resume."
        raise ShardError(message) from error


def check_name(repo: str) -> str:
    """Returns the repository's owner."""
    try:
        utils.validate_repo_id(repo)
        owner, _ = repo.split("/")
    except ValueError:
        raise ShardError(f"{repo!r} is not a repository name. Write it as you/name.") from None
    return owner


def check_login(repo: str) -> None:
    owner = check_name(repo)
    with _hub_errors(repo):
        try:
            user = HfApi().whoami()
        except Exception as error:
            if not hub_api.status_of(error):  # No network at all is said at once.
                raise
            user = hub_api.retried(HfApi().whoami)
    owners = [user["name"], *(org["name"] for org in user.get("orgs", []))]
    if owner.lower() not in map(str.lower, owners):
        raise ShardError(f"You can't publish under {owner}. Use {' or '.join(owners)}.")
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise ShardError("Your token can only read. Run `hf auth login` with a write token.")


def check_limits(files_per_layer: list[int]) -> None:
    """Refuse what the hub would, and say what so many files mean for whoever downloads them."""
    total, most = sum(files_per_layer), max(files_per_layer)
    if most > MAX_PER_FOLDER or total > MAX_PER_REPO:
        raise ShardError(
            f"{total} shards, up to {most} a folder, are too many: the hub takes {MAX_PER_FOLDER} "
            f"a folder and advises under {MAX_PER_REPO} in all. Raise --experts-per-shard."
        )
    quota, window = ANONYMOUS_QUOTA
    if total > quota // 2:
        report.warn(
            f"Each of the {total} shards costs its users one hub request, and they get {quota} in "
            f"{window // 60} minutes: about {quota // window} shards a second, and half that in "
            "the background. That suits people who fetch on demand. If most will download it all, "
            "--experts-per-shard 32 or more serves them better."
        )


def push(folder: str | os.PathLike[str], repo: str, *, private: bool = False) -> str:
    """Publish a sharded folder as the hub repository `repo`, and return its address."""
    check_login(repo)
    with _hub_errors(repo):
        source = Source(Path(folder).expanduser())
        if not source.sharded:
            raise ShardError(f"{folder} is not sharded. Run `mep shard` on it first.")
        check_limits(shards_per_layer(Manifest.load(source.folder)))
    return send(source.folder, repo, private)


def shards_per_layer(model: Manifest) -> list[int]:
    shards = (file for file in model.files() if file.startswith("experts/"))
    return list(Counter(PurePosixPath(file).parent for file in shards).values())


def contents(folder: Path, repo: str) -> Contents:
    """All that publishing sends, with the manifest last. Other files in the folder stay private."""
    model = Manifest.load(folder)
    if not companions.has_tokenizer(folder):
        raise ShardError(
            f"{folder} has no tokenizer files, so nobody could load it. Copy them in first."
        )
    small = {
        name: companions.without_local_paths(name, (folder / name).read_bytes())
        for name in companions.needed(folder)
    }
    if edited := [name for name in model.changed_companions(folder) if name in small]:
        report.warn(f"Changed since the model was sharded, and sent so: {', '.join(edited)}.")
    profile = model.profile if model.lists_profile(folder) else None
    public = replace(
        model, companions={name: checksum([data]) for name, data in small.items()}, profile=profile
    )
    if (folder / card.NAME).is_file():
        text = (folder / card.NAME).read_bytes()
        small[card.NAME] = text.replace(card.PLACEHOLDER.encode(), repo.encode())
    if not profile and (folder / manifest.PROFILE).exists():
        report.warn(
            f"{manifest.PROFILE} is left out, because it may record private use. To publish a "
            f"profile, add --calibrate, or --profile {folder / manifest.PROFILE} for this one."
        )
    names = [*companions.licences(folder), *[manifest.PROFILE] * bool(profile), *model.files()]
    return {**small, **{name: folder / name for name in names}, manifest.NAME: public.encode()}


def send(folder: Path, repo: str, private: bool) -> str:
    """`push`, for a caller that has checked the login and the limits."""
    with _hub_errors(repo), awake():
        model, files = Manifest.load(folder), contents(folder, repo)
        _verify(Source(folder), model)
        listed = [name for name in files if not name.startswith("experts/")]
        report.inform(
            f"Publishing {report.size(sum(map(_size, files.values())))} as {repo}: "
            f"{', '.join(listed)}, and {len(files) - len(listed)} shards in experts/."
        )
        own_card = card.NAME in files and card.is_edited(folder, model)
        quiet = utils.are_progress_bars_disabled()
        utils.disable_progress_bars()  # One for each of ten thousand files would bury ours.
        try:
            return _upload(files, repo, private, own_card)
        finally:
            if not quiet:
                utils.enable_progress_bars()


def _verify(source: Source, model: Manifest) -> None:
    files = LocalFiles(source, keep_open=False)
    blobs = model.trunk_blocks + [model.expert(*pair) for pair in model.experts()]
    blobs += model.tower.values()
    for done, blob in enumerate(blobs, 1):
        files.read(blob, [memoryview(bytearray(blob.nbytes))])
        report.progress("Checking", done, len(blobs))


def _upload(files: Contents, repo: str, private: bool, own_card: bool) -> str:
    """Unless the card is the publisher's `own_card`, one on the hub stays while the weights do: it
    may have been edited there."""
    api = HfApi()
    try:
        info = hub_api.retried(lambda: api.model_info(repo, files_metadata=True))
        present = hub_api.siblings(info)
        with suppress(EntryNotFoundError):  # A repository with no files yet.
            present |= hub_api.retried(lambda: hub_api.tree(repo, info.sha or "main"))
        if private and not info.private:
            raise ShardError(f"{repo} exists and is public. Make it private, or name another.")
    except RepositoryNotFoundError:
        present = {}
    if any(name.startswith("model") and name.endswith(".safetensors") for name in present):
        raise ShardError(f"{repo} already holds a checkpoint that is not sharded. Name another.")
    url = str(
        hub_api.retried(lambda: api.create_repo(repo, private=private or None, exist_ok=True))
    )

    changed = [name for name, data in files.items() if not _same(data, present.get(name))]
    new_weights = any(name.endswith(".safetensors") for name in changed)
    if card.NAME in changed and card.NAME in present and not (own_card or new_weights):
        changed.remove(card.NAME)

    def add(message: str, names: list[str]) -> None:
        # The client marks an operation as used, so each try makes its own.
        hub_api.retried(
            lambda: api.create_commit(
                repo,
                [CommitOperationAdd(name, files[name]) for name in names],
                commit_message=message,
            )
        )

    def remove(message: str, names: list[str]) -> None:
        operations = [CommitOperationDelete(name) for name in names]
        # A try that timed out may have gone through, and then the files are gone already.
        with suppress(EntryNotFoundError):
            hub_api.retried(lambda: api.create_commit(repo, operations, commit_message=message))

    if manifest.NAME in changed and manifest.NAME in present:
        remove("Withdraw the manifest while shards change", [manifest.NAME])
    sizes = {name: _size(files[name]) for name in changed if name != manifest.NAME}
    done, total = 0, sum(sizes.values())
    for batch in _batches(sizes):
        report.progress("Uploading", done, total, "bytes")
        add("Add shards", batch)
        done += sum(sizes[name] for name in batch)
    ours = (name for name in present if name.startswith("experts/") or name == manifest.PROFILE)
    for batch in _batches({name: 0 for name in ours if name not in files}):
        remove("Remove unused files", batch)
    if manifest.NAME in changed:
        add("Add the manifest", [manifest.NAME])
    report.progress("Uploading", total, total, "bytes")
    return url


def _batches(sizes: dict[str, int]) -> Iterator[list[str]]:
    batch: list[str] = []
    held = 0
    for name, size in sizes.items():
        if batch and (len(batch) == BATCH_FILES or held + size > BATCH_BYTES):
            yield batch
            batch, held = [], 0
        batch.append(name)
        held += size
    if batch:
        yield batch


def _size(data: Path | bytes) -> int:
    return data.stat().st_size if isinstance(data, Path) else len(data)


def _same(data: Path | bytes, remote: list[Any] | None) -> bool:
    """`remote` is a file's size and hash."""
    if remote is None or remote[0] != _size(data):
        return False
    if isinstance(data, Path) and data.suffix == ".safetensors":  # Large, and so always in LFS.
        with data.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == remote[1]
    return matches(data.read_bytes() if isinstance(data, Path) else data, remote[1])

"""A model on the hub, pinned to one commit. What the HF cache holds is used where it lies."""

import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfApi, constants, hf_hub_download

from .. import report
from ..errors import ShardError, Unreachable
from ..files import (
    cache_home,
    fingerprint,
    read_state,
    require_disk,
    saving,
    write_bytes,
    write_json,
)
from ..formats import manifest
from ..power import awake
from . import hf_cache, hub_api, hub_client
from .folder import Parser, Source, T, parse_name, split_choice

# Seconds to wait for the hub's listing, when there is a local copy to fall back on and when not.
BRIEF, PATIENT = 3.0, 30.0
MAX_SMALL_FILE = 200 * 10**6
OPTIONAL = ("README", "LICEN", "NOTICE", "USE_POLICY", "USAGE_POLICY", "profile.")
# `version`, `commit` and `files`; `complete` if it came from the hub's tree, and `offline` if it
# came from the HF cache.
Listing = dict[str, Any]


def open_source(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    """A folder or a repository. `gguf.open_model` also takes the names of GGUF files."""
    name = parse_name(model)
    if name.is_file() if isinstance(name, Path) else split_choice(os.fspath(model))[1]:
        raise ShardError(f"{model} is GGUF, and only a safetensors or MLX model will do here.")
    if isinstance(name, Path):
        return Source(name)
    return HubSource(name[0], revision or name[1] or "main")


class HubSource(Source):
    def __init__(self, repo: str, revision: str):
        self.name = repo
        self._home = cache_home() / "hub" / repo.replace("/", "--")
        self._hf = hf_cache.repo_folder(repo)
        self._listing_path = self._home / f"{quote(revision, safe='')}.json"
        self._has_answered, self.stamps = False, {}
        self._listing = self._list(revision)
        self.revision: str = self._listing["commit"]
        self.names = sorted(self._listing["files"])
        self.client = hub_client.HubClient(repo, self.revision, self._has_answered)
        self._snapshot = self._hf / "snapshots" / self.revision
        self._lock = threading.Lock()
        self.folder = self._gather_small_files()

    @property
    def short_name(self) -> str:
        return self.name

    def local(self, file: str) -> Path | None:
        if (path := self._snapshot / file).exists():
            return path
        oid = self._listing["files"].get(file, (None, None))[1]
        return (
            blob if hub_api.is_hash(oid) and (blob := self._hf / "blobs" / oid).exists() else None
        )

    def size(self, file: str) -> int:
        return self._stat(file)[0]

    def identity(self, file: str) -> str:
        # By content, so that a commit that edits the model card doesn't orphan what is stored.
        return self._stat(file)[1] or fingerprint([self.name, self.revision, file])

    version_1_identity = identity

    def parse_start(self, file: str, parse: Parser[T]) -> T:
        if self.local(file):
            return super().parse_start(file, parse)
        path = self._home / "headers" / fingerprint(self.identity(file))
        data = bytearray(path.read_bytes() if os.path.exists(path) else b"")
        kept = len(data)

        def read(offset: int, length: int) -> bytes:
            if (short := offset + length - len(data)) > 0:
                data.extend(self.client.read_bytes(file, len(data), short))
            return bytes(data[offset : offset + length])

        try:
            header = parse(file, self.size(file), read)
        except ShardError:
            path.unlink(missing_ok=True)
            raise
        if len(data) > kept:
            with saving("What is fetched"):
                write_bytes(path, data)
        return header

    def download(self, files: list[str]) -> None:
        missing = [file for file in files if not self.local(file)]
        if not missing:
            return
        total = sum(map(self.size, missing))
        require_disk(self._hf, total)
        report.warn(f"Downloading {report.size(total)} of {self.name} into the HF cache.")
        done: list[Path] = []

        def fetch(file: str) -> None:
            try:
                download = partial(hf_hub_download, self.name, file, revision=self.revision)
                hub_api.retried(download) if self.client.has_answered else download()
                done.append(self._snapshot / file)
            except Exception as error:
                if isinstance(error, OSError) and error.errno:
                    raise  # This machine's disk.
                if hub_api.status_of(error) in (401, 402, 403, 404, 429):
                    response = hub_api.response_of(error)
                    raise ShardError(hub_client.refusal(self.name, response, file)) from error
                raise Unreachable(
                    f"Can't download {file} of {self.name} ({type(error).__name__}). "
                    "Check the network and run this again."
                ) from error

        try:
            with awake(), ThreadPoolExecutor(8) as pool:
                # A few large files stay on this thread, where Ctrl-C stops them.
                list(map(fetch, missing) if len(missing) < 100 else pool.map(fetch, missing))
        finally:
            hf_cache.note_downloads(self.name, done)

    def _stat(self, file: str) -> tuple[int, str | None]:
        """Mirrors list names only, so a size or hash may have to be asked for."""
        size, oid = self._listing["files"].get(file, (None, None))
        if size is not None:
            return size, oid if hub_api.is_hash(oid) else None  # A gated repository masks them.
        if path := self.local(file):
            return _describe(path)
        found = self.client.stat(file)
        if found.size is None:
            raise ShardError(f"The hub gives no size for {file} of {self.name}. Try again later.")
        with self._lock:
            self._listing["files"][file] = [found.size, found.oid]
            self._save(self._listing)
        return self._stat(file)

    def _list(self, revision: str) -> Listing:
        saved = read_state(self._listing_path)
        if saved and saved["commit"] == revision and saved.get("complete"):
            return saved
        known = saved
        if not saved or saved.get("offline"):
            known = self._list_hf_cache(revision) or saved
        usable = known is not None and _has_weights(known["files"])
        try:
            listing = self._list_hub(revision, BRIEF if usable else PATIENT, known)
        except ShardError:
            if not (known and usable):
                raise
            listing = known
        if listing != saved and _has_weights(listing["files"]):
            self._save(listing)
        return listing

    def _save(self, listing: Listing) -> None:
        with saving("What is fetched"):
            write_json(self._listing_path, listing)

    def _list_hf_cache(self, revision: str) -> Listing | None:
        ref = self._hf / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        snapshot = self._hf / "snapshots" / commit
        paths = [
            path for path in (*snapshot.glob("*"), *snapshot.glob("*/*.gguf")) if path.is_file()
        ]
        if not any(path.name == "config.json" or path.suffix == ".gguf" for path in paths):
            return None
        files = {str(path.relative_to(snapshot)): list(_describe(path)) for path in paths}
        return {"version": 1, "commit": commit, "files": files, "offline": True}

    def _list_hub(self, revision: str, patience: float, known: Listing | None) -> Listing:
        away = f"{self.name} is neither a folder nor a downloaded repository, and "
        if constants.HF_HUB_OFFLINE:
            raise Unreachable(away + "HF_HUB_OFFLINE is set. Unset it to download the model.")
        try:
            info = _within(patience, lambda: self._ask(revision, patience))
            self._has_answered = True
            if not hub_api.is_hash(info.sha):
                raise Unreachable(away + "the hub named no commit for it. Check HF_ENDPOINT.")
            same = known if known and known["commit"] == info.sha else {"files": {}}
            if same.get("complete"):
                return same
            files, complete = self._list_files(info, patience)
        except ShardError:
            raise
        except Exception as error:
            if type(error).__name__ == "RevisionNotFoundError":
                raise ShardError(f"{self.name} has no revision {revision!r}. Check it.") from error
            status, response = hub_api.status_of(error), hub_api.response_of(error)
            if status in (401, 402, 403, 404, 429):
                raise ShardError(hub_client.refusal(self.name, response)) from error
            cause = hub_api.reason(response) if status else type(error).__name__
            raise Unreachable(
                away + f"the hub did not answer ({cause}). Check the name and the network."
            ) from error
        # The HF cache may name a blob by another hash than the hub lists. Whichever was used first
        # stays, or what was stored under it would be made again.
        if not same.get("offline") or self._listing_path.exists():
            files |= {
                name: entry
                for name, entry in same["files"].items()
                if name.endswith((".safetensors", ".gguf")) and hub_api.is_hash(entry[1])
            }
        return {"version": 1, "commit": info.sha, "files": files, "complete": complete}

    def _list_files(self, info: Any, patience: float) -> tuple[hub_api.Files, bool]:
        """The commit's files, and whether that is surely all of them."""
        files = hub_api.siblings(info)
        enough = _has_weights(files)
        try:
            page_through = partial(hub_api.tree, self.name, info.sha)
            tree = _within(
                patience, page_through if enough else partial(hub_api.retried, page_through)
            )
        except Exception as error:
            if not enough and hub_api.is_passing(error):
                raise
            return files, False
        return files | tree, True

    def _ask(self, revision: str, patience: float) -> Any:
        for attempt in range(1, 5):
            try:
                return HfApi().model_info(
                    self.name, revision=revision, files_metadata=True, timeout=patience
                )
            except Exception as error:
                wait = hub_api.retry_after(hub_api.response_of(error)) or hub_api.pause(attempt + 1)
                # With no answer at all it is most likely offline, and that is said quickly.
                tries = 4 if hub_api.status_of(error) or patience > BRIEF else 1
                if attempt >= tries or not hub_api.is_passing(error) or wait > patience / 4:
                    raise
                time.sleep(wait)
        raise AssertionError

    def _gather_small_files(self) -> Path:
        names = self.small_files()
        if all((self._snapshot / name).exists() for name in names):
            return self._snapshot
        folder = self._home / self.revision
        with saving("What is fetched"):
            return self._gather(names, folder)
        self._temporary = tempfile.TemporaryDirectory()
        return self._gather(names, Path(self._temporary.name))

    def _gather(self, names: list[str], folder: Path) -> Path:
        def gather(name: str) -> None:
            if (folder / name).exists():
                return
            try:
                path = self.local(name)
                write_bytes(folder / name, path.read_bytes() if path else self._fetch_small(name))
            except ShardError:
                if not name.startswith(OPTIONAL):
                    raise

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(gather, names))
        return folder

    def _fetch_small(self, name: str) -> bytes:
        size, oid = self._stat(name)
        if size > MAX_SMALL_FILE:
            raise ShardError(
                f"{name} of {self.name} has {report.size(size)}; the limit for a file that is not "
                f"weights is {report.size(MAX_SMALL_FILE)}. Download the model with `hf download`."
            )
        for _ in range(hub_client.ATTEMPTS):
            data = self.client.read_bytes(name, 0, size)
            if not oid or hub_client.matches(data, oid):
                return data
        raise Unreachable(f"{name} of {self.name} keeps arriving damaged. Check the network.")


def _describe(path: Path) -> tuple[int, str | None]:
    """The HF cache names a blob by its hash."""
    name = path.resolve().name
    return path.stat().st_size, name if hub_api.is_hash(name) else None


def _has_weights(names: Collection[str]) -> bool:
    """Whether a listing holds enough of a model to be kept, and to stand in for the hub."""
    weights = [name for name in names if fnmatch(name, "model*.safetensors")]
    counts = [int(part[1]) for name in weights if (part := re.search(r"-of-(\d+)\.", name))]
    if not weights and any(name.endswith(".gguf") for name in names):
        return True
    return "config.json" in names and (
        manifest.NAME in names or len(weights) >= min(counts, default=1)
    )


def _within(seconds: float, call: Callable[[], Any]) -> Any:
    """On a thread, because a name lookup without a network ignores every timeout."""
    answer: Future[Any] = Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return answer.result(seconds)

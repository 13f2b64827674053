"""A model on the hub, pinned to one commit. What the HF cache holds is used where it lies."""

import hashlib
import os
import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfApi, constants, hf_hub_download

from . import hub, report
from .errors import ShardError, Unreachable
from .files import cache_home, fingerprint, read_state, require_disk, write_bytes, write_json
from .source import Source, parse_name
from .tensorfile import Tensor, parse_header

# Seconds to wait for the hub's listing, when there is a local copy to fall back on and when not.
BRIEF, PATIENT = 3.0, 30.0
MAX_SMALL_FILE = 200 * 10**6
OPTIONAL = ("README", "LICEN", "NOTICE", "USE_POLICY", "profile.")
Listing = dict[str, Any]  # version, commit, and files: {name: [size, hash]}, either may be None.


def open_source(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    name = parse_name(model)
    if isinstance(name, Path):
        return Source(name)
    return HubSource(name[0], revision or name[1] or "main")


class HubSource(Source):
    def __init__(self, repo: str, revision: str):
        self.name = repo
        self._home = cache_home() / "hub" / repo.replace("/", "--")
        self._hf = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
        self._listing_path = self._home / f"{quote(revision, safe='')}.json"
        self._listing = self._list(revision)
        self.revision: str = self._listing["commit"]
        self.names = sorted(self._listing["files"])
        self.client = hub.HubClient(repo, self.revision)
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
        return blob if _is_hash(oid) and (blob := self._hf / "blobs" / oid).exists() else None

    def size(self, file: str) -> int:
        return self._stat(file)[0]

    def identity(self, file: str) -> str:
        # By content, so that a commit that edits the model card doesn't orphan what is stored.
        return self._stat(file)[1] or fingerprint([self.name, self.revision, file])

    def header(self, file: str) -> dict[str, Tensor]:
        if self.local(file):
            return super().header(file)
        path = self._home / "headers" / fingerprint(self.identity(file))
        data = bytearray(path.read_bytes() if path.exists() else b"")
        kept = len(data)

        def read(offset: int, length: int) -> bytes:
            if (short := offset + length - len(data)) > 0:
                data.extend(self.client.read_bytes(file, len(data), short))
            return bytes(data[offset : offset + length])

        try:
            tensors = parse_header(file, self.size(file), read)
        except ShardError:
            path.unlink(missing_ok=True)
            raise
        if len(data) > kept:
            write_bytes(path, data)
        return tensors

    def download(self, files: list[str]) -> None:
        missing = [file for file in files if not self.local(file)]
        if not missing:
            return
        total = sum(map(self.size, missing))
        require_disk(self._hf, total)
        report.note(f"Downloading {report.size(total)} of {self.name} into the HF cache.")

        def fetch(file: str) -> None:
            try:
                hf_hub_download(self.name, file, revision=self.revision)
            except Exception as error:
                raise Unreachable(
                    f"Can't download {file} of {self.name} ({type(error).__name__}). "
                    "Check the network and run this again."
                ) from error

        if len(missing) < 100:
            for file in missing:  # Few and large: on this thread, Ctrl-C stops them.
                fetch(file)
        else:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(fetch, missing))

    def _stat(self, file: str) -> tuple[int, str | None]:
        """Mirrors list names only, so a size or hash may have to be asked for."""
        size, oid = self._listing["files"].get(file, (None, None))
        if size is not None:
            return size, oid
        if path := self.local(file):
            return _describe(path)
        found = self.client.stat(file)
        if found.size is None:
            raise ShardError(f"The hub gives no size for {file} of {self.name}. Try again later.")
        with self._lock:
            self._listing["files"][file] = [found.size, found.oid]
            write_json(self._listing_path, self._listing)
        return found.size, found.oid

    def _list(self, revision: str) -> Listing:
        saved = read_state(self._listing_path)
        if saved and saved["commit"] == revision:
            return saved
        known = saved or self._list_hf_cache(revision)
        try:
            listing = self._list_hub(revision, BRIEF if known else PATIENT)
        except ShardError:
            if known:
                return known
            raise
        if saved and saved["commit"] == listing["commit"]:
            return saved
        write_json(self._listing_path, listing)
        return listing

    def _list_hf_cache(self, revision: str) -> Listing | None:
        ref = self._hf / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        snapshot = self._hf / "snapshots" / commit
        if not (snapshot / "config.json").exists():
            return None
        files = {path.name: _describe(path) for path in snapshot.iterdir() if path.is_file()}
        return {"version": 1, "commit": commit, "files": files}

    def _list_hub(self, revision: str, patience: float) -> Listing:
        away = f"{self.name} is neither a folder nor a downloaded repository, and "
        if constants.HF_HUB_OFFLINE:
            raise Unreachable(away + "HF_HUB_OFFLINE is set. Unset it to download the model.")
        answer: Future[Any] = Future()

        def ask() -> None:
            for attempt in range(1, 5):
                try:
                    info = HfApi().model_info(
                        self.name, revision=revision, files_metadata=True, timeout=patience
                    )
                    return answer.set_result(info)
                except Exception as error:
                    if attempt == 4 or (_status(error) < 500 and _status(error) != 429):
                        return answer.set_exception(error)
                    threading.Event().wait(hub.BACKOFF * 2**attempt)

        # On a thread because a name lookup without a network ignores every timeout.
        threading.Thread(target=ask, daemon=True).start()
        try:
            info = answer.result(patience)
        except Exception as error:
            if type(error).__name__ == "RevisionNotFoundError":
                raise ShardError(f"{self.name} has no revision {revision!r}. Check it.") from error
            if _status(error) in (401, 403, 404):
                raise ShardError(hub.refusal(self.name, _status(error))) from error
            cause = f"HTTP {_status(error)}" if _status(error) else type(error).__name__
            raise Unreachable(
                away + f"the hub did not answer ({cause}). Check the name and the network."
            ) from error
        if not _is_hash(info.sha):
            raise Unreachable(away + "the hub named no commit for it. Check HF_ENDPOINT.")
        files = {f.rfilename: [f.size, f.lfs.sha256 if f.lfs else f.blob_id] for f in info.siblings}
        return {"version": 1, "commit": info.sha, "files": files}

    def _gather_small_files(self) -> Path:
        names = self.small_files()
        if all((self._snapshot / name).exists() for name in names):
            return self._snapshot
        folder = self._home / self.revision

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
        for _ in range(hub.ATTEMPTS):
            data = self.client.read_bytes(name, 0, size)
            as_git = hub.git_hash(data)
            if not _is_hash(oid) or oid in (as_git, hashlib.sha256(data).hexdigest()):
                return data
        raise Unreachable(f"{name} of {self.name} keeps arriving damaged. Check the network.")


def _describe(path: Path) -> tuple[int, str | None]:
    """The HF cache names a blob by its hash."""
    name = path.resolve().name
    return path.stat().st_size, name if _is_hash(name) else None


def _is_hash(text: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text or ""))


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)

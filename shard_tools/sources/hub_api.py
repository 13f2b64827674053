"""Calls of the hub's API: listing a repository, trying again, and passing on the hub's reasons."""

import contextlib
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from huggingface_hub import HfApi, RepoFile
from huggingface_hub.utils import parse_ratelimit_headers

from .. import report

T = TypeVar("T")
BACKOFF = 0.25  # Seconds. Every wait is a multiple of it.
Files = dict[str, list[Any]]  # Each file's size and hash, either of which may be None.


def outage_seconds() -> float:
    """For how long a hub that has answered before is tried again."""
    return 240 * BACKOFF


def pause(failures: int) -> float:
    return min(BACKOFF * 2 ** (failures - 1), 8 * BACKOFF)


def response_of(error: BaseException | None) -> Any:
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response
        error = error.__cause__
    return None


def status_of(error: BaseException) -> int:
    return getattr(response_of(error), "status_code", 0)


def reason(response: Any) -> str:
    """The status, with the hub's own words if it gave any."""
    words = response.headers.get("X-Error-Message")
    with contextlib.suppress(Exception):  # A body that is not there, or not JSON.
        words = words or response.json()["error"]
    words = " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", str(words or "")).split())[:300]
    return f"HTTP {response.status_code}" + (f": {words}" if words else "")


def retry_after(response: Any) -> float | None:
    """The seconds that a refusal asks for. Its window's end counts only once the quota is spent,
    or if there is no other word."""
    if response is None:
        return None
    after = response.headers.get("Retry-After", "")
    limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
    if limit and (limit.remaining <= 0 or not after.isdigit()):
        return limit.reset_in_seconds
    return float(after) if after.isdigit() else None


def is_passing(error: BaseException) -> bool:
    """Whether the same call may well work in a moment."""
    if status := status_of(error):
        return status in (408, 429) or (status >= 500 and status != 501)
    while error.__cause__:
        error = error.__cause__
    # The classes depend on the hub client's HTTP library.
    return bool(
        re.search("Connect|Timeout|Protocol|ReadError|WriteError|gaierror", type(error).__name__)
    )


def retried(call: Callable[[], T]) -> T:
    """For a hub that has answered before."""
    began, failures = time.monotonic(), 0
    while True:
        try:
            return call()
        except Exception as error:
            failures += 1
            wait = retry_after(response_of(error)) or pause(failures)
            late = time.monotonic() - began > outage_seconds() and failures > 4
            if late or wait > 300 or not is_passing(error):
                raise
            if failures == 1:
                cause = reason(response_of(error)) if status_of(error) else type(error).__name__
                report.warn(f"The hub did not take a request ({cause}); trying again for a minute.")
            time.sleep(wait)


def is_hash(text: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text or ""))


def siblings(info: Any) -> Files:
    """The files that a model's `info` lists. For a large repository that is not all of them."""
    return {file.rfilename: _entry(file) for file in info.siblings or []}


def tree(repo: str, commit: str) -> Files:
    """Every file, page by page. Mirrors may not offer this."""
    entries = HfApi().list_repo_tree(repo, recursive=True, revision=commit)
    return {file.path: _entry(file) for file in entries if isinstance(file, RepoFile)}


def _entry(file: Any) -> list[Any]:
    return [file.size, file.lfs.sha256 if file.lfs else file.blob_id]

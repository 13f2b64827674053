"""Ranged reads from one commit of a hub repository, through whatever the network does."""

import contextlib
import hashlib
import re
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any
from urllib.parse import urljoin, urlsplit

from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers

from .. import report
from ..errors import ShardError, Unreachable
from . import hub_api

ATTEMPTS = 8  # In a row without progress.
CONNECT_ATTEMPTS = 2  # With a hub that has not answered yet, which is how being offline looks.
MAX_RATE_LIMIT_WAIT = 660.0
ANONYMOUS_QUOTA = (3000, 300)  # Resolves, per so many seconds: assumed until the hub says.


@dataclass(frozen=True)
class Resolved:
    url: str
    size: int | None
    oid: str | None
    direct: bool  # The hub serves the bytes itself, so every read counts as a resolve.


class _Retry(Exception):
    def __init__(self, cause: str, wait: float | None = None):
        super().__init__(cause)
        self.wait = wait


class Aborted(ShardError):
    """The reader was told to stop waiting."""


class Quota:
    """Keeps background requests within half of what the hub allows."""

    def __init__(self) -> None:
        self._limit, self._window = ANONYMOUS_QUOTA
        self._remaining, self._reset = self._limit, 0.0
        self._spent: deque[float] = deque()
        self._lock = threading.Lock()

    def observe(self, headers: Any) -> None:
        info = parse_ratelimit_headers(headers)
        if info is None:
            return
        with self._lock:
            self._limit = info.limit or self._limit
            self._window = info.window_seconds or self._window
            self._remaining = info.remaining
            self._reset = time.monotonic() + info.reset_in_seconds

    def delay(self, requests: int) -> float:
        """Zero if the background may spend `requests` now, which books them; else the wait."""
        now = time.monotonic()
        with self._lock:
            while self._spent and self._spent[0] < now - self._window:
                self._spent.popleft()
            if self._spent and len(self._spent) + requests > self._limit // 2:
                return self._spent[0] + self._window - now
            if now < self._reset and self._remaining - requests < self._limit // 2:
                return self._reset - now
            self._remaining -= requests
            self._spent.extend([now] * requests)
            return 0.0


class HubClient:
    """Any thread may call it."""

    def __init__(self, repo: str, commit: str, has_answered: bool = False):
        self.repo, self.commit, self.has_answered = repo, commit, has_answered
        self.quota = Quota()
        self.bytes_fetched = 0
        self._resolved: dict[str, Resolved] = {}
        self._locks = [threading.Lock() for _ in range(251)]
        self._count_lock = threading.Lock()
        self._announced: dict[str, float] = {}

    def cost(self, file: str) -> int:
        """How many requests against the quota a read of `file` is expected to take."""
        known = self._resolved.get(file)
        return 2 if known is None else int(known.direct)

    def book(self, requests: int) -> float:
        """Zero if the background may spend so many requests now; else the seconds to wait."""
        return self.quota.delay(requests)

    def stat(self, file: str) -> Resolved:
        return self._persist(file, None, lambda: self._resolve(file))

    def read(
        self, file: str, offset: int, into: memoryview, abort: threading.Event | None = None
    ) -> None:
        """Fill `into` with the bytes of `file` from `offset` on."""
        if len(into):
            self._persist(file, abort, lambda: self._get(file, offset, into, abort))

    def read_bytes(self, file: str, offset: int, length: int) -> bytes:
        data = bytearray(length)
        self.read(file, offset, memoryview(data))
        return bytes(data)

    def _persist(self, file: str, abort: threading.Event | None, attempt: Any) -> Any:
        if constants.HF_HUB_OFFLINE:
            raise Unreachable(
                f"{file} of {self.repo} is not on this machine, and HF_HUB_OFFLINE is set. "
                f"Unset it, or run `mep pull {self.repo}` while online."
            )
        abort = abort or threading.Event()
        failures, refusals, waited, began = 0, 0, 0.0, time.monotonic()
        while not abort.is_set():
            wait = None
            try:
                return attempt()
            except ShardError:
                raise
            except _Retry as retry:
                cause, wait = str(retry), retry.wait
            except Exception as error:
                # The class depends on the hub client's HTTP library, and the text may hold a URL.
                cause = type(error).__name__
                refusals += cause.startswith(("Connect", "Proxy"))
            hopeless = False
            if wait is None:
                failures += 1
                wait = hub_api.pause(failures)
                if self.has_answered:
                    hopeless = (
                        failures >= ATTEMPTS and time.monotonic() - began > hub_api.outage_seconds()
                    )
                else:
                    hopeless = failures >= ATTEMPTS or refusals >= CONNECT_ATTEMPTS
                if failures > 1 and not hopeless:
                    self._announce(
                        "outage",
                        f"The hub is not answering ({cause}); trying again for a minute.",
                        60,
                    )
            else:
                waited += wait
                self._announce(
                    "limit", f"The hub's rate limit is used up; waiting {wait:.0f} s.", wait
                )
            if hopeless or waited > MAX_RATE_LIMIT_WAIT:
                raise Unreachable(
                    f"Can't fetch {file} of {self.repo} from the hub ({cause}). Check the network "
                    f"and try again; `mep pull {self.repo}` downloads ahead of time."
                )
            abort.wait(wait)
        raise Aborted("The fetch was cancelled.")

    def _announce(self, trouble: str, text: str, seconds: float) -> None:
        """Many threads meet the same trouble, and one line will do for so long."""
        if time.monotonic() > self._announced.get(trouble, 0):
            self._announced[trouble] = time.monotonic() + seconds
            report.warn(text)

    def _headers(self, url: str) -> dict[str, str]:
        headers = {"Accept-Encoding": "identity"}
        if _same_host(url):
            headers.update(build_hf_headers(library_name="mlx-expert-pager"))
        return headers

    def _check(self, response: Any, file: str, url: str) -> None:
        status = response.status_code
        self.quota.observe(response.headers)
        self.has_answered = True
        if status < 400:
            return
        with contextlib.suppress(Exception):
            response.read()
        reason = hub_api.reason(response)
        if status == 429:
            wait = hub_api.retry_after(response)
            raise _Retry(reason, None if wait is None else wait + hub_api.BACKOFF)
        if status == 402:
            raise ShardError(
                f"The hub refused {file} of {self.repo}: the download allowance is used up "
                f"({reason}). Log in with `hf auth login`, or try again later."
            )
        if status in (401, 403, 404) and _same_host(url):
            raise ShardError(refusal(self.repo, response, file))
        if status < 500:
            self._resolved.pop(file, None)  # The signed URL has expired.
        raise _Retry(reason)

    def _resolve(self, file: str) -> Resolved:
        with self._locks[hash(file) % len(self._locks)]:
            if known := self._resolved.get(file):
                return known
            url = hf_hub_url(self.repo, file, revision=self.commit)
            for _ in range(5):
                # No Range here: a URL resolved with one may be bound to it.
                response = get_session().head(
                    url, headers=self._headers(url), follow_redirects=False, timeout=_timeout()
                )
                self._check(response, file, url)
                headers, moved = response.headers, response.status_code >= 300
                url = urljoin(url, headers["Location"]) if moved else url
                if not moved or not _same_host(url):
                    size = headers.get("X-Linked-Size" if moved else "Content-Length")
                    oid = headers.get("X-Linked-Etag") or headers.get("ETag") or ""
                    oid = re.sub(r'^W/|"', "", oid)
                    known = Resolved(url, int(size) if size else None, oid or None, not moved)
                    self._resolved[file] = known
                    return known
            raise _Retry("too many redirects")

    def _get(self, file: str, offset: int, into: memoryview, abort: threading.Event | None) -> None:
        url, end = self._resolve(file).url, offset + len(into)
        headers = {**self._headers(url), "Range": f"bytes={offset}-{end - 1}"}
        # The HTTP library drops the token when a redirect leaves the host.
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_timeout()
        ) as response:
            self._check(response, file, str(response.url))
            position = 0  # A server that ignores Range sends the whole file.
            if response.status_code == 206:
                span = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
                if not span or int(span[1]) != offset:
                    self._resolved.pop(file, None)
                    raise _Retry("the server sent another range")
                position = offset
            elif response.status_code != 200:
                raise _Retry(f"HTTP {response.status_code}")
            for chunk in response.iter_bytes():
                if abort and abort.is_set():
                    raise Aborted("The fetch was cancelled.")
                low, high = max(position, offset), min(position + len(chunk), end)
                if low < high:
                    into[low - offset : high - offset] = chunk[low - position : high - position]
                position += len(chunk)
                with self._count_lock:
                    self.bytes_fetched += len(chunk)
                if position > end:
                    break  # A body read to its end keeps the connection; this one can't be.
            if position < end:
                raise _Retry("the connection closed early")


def git_hash(data: bytes) -> str:
    """How the hub names a file that is not in LFS."""
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def matches(data: bytes, oid: str) -> bool:
    """By LFS's hash, or git's in a repository of either kind."""
    as_blob = b"blob %d\0" % len(data) + data
    return oid in (git_hash(data), *(hashlib.sha256(x).hexdigest() for x in (data, as_blob)))


def refusal(repo: str, response: Any, file: str | None = None) -> str:
    status, reason = response.status_code, hub_api.reason(response)
    if status == 404 and file:
        return f"{repo} on the hub lacks {file}. Ask its publisher to upload it again."
    gated = response.headers.get("X-Error-Code") == "GatedRepo"
    if status in (402, 429) or (status == 403 and ":" in reason and not gated):
        return f"The hub refused {repo} ({reason}). Try again once that has changed."
    return (
        f"The hub has no {repo} that you may read ({reason}). Check the name; if it is "
        "private or gated, accept its terms on the hub and log in with `hf auth login`."
    )


def _same_host(url: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(constants.ENDPOINT)[:2]


def _timeout() -> float:
    return constants.HF_HUB_DOWNLOAD_TIMEOUT

"""Who may call. A web page can reach loopback, so loopback alone is not enough."""

import hmac
import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from ..chat.prompt import PromptTooLong
from ..errors import UsageError


class Refusal(Exception):
    """`cause` is the error that it stands for, if any."""

    def __init__(
        self, status: int, message: str, code: str | None = None, cause: Exception | None = None
    ):
        super().__init__(message)
        self.status, self.code = status, code
        self.too_long = cause if isinstance(cause, PromptTooLong) else None
        # A template's or a schema compiler's own words may quote the request.
        quotes = re.match(r"(.*? (?:refuses these messages|can't be used)): ", message)
        self.for_log = f"{quotes[1]}." if quotes else message


class Allowed:
    """The hosts and origins that may be used besides loopback."""

    def __init__(self, hosts: Iterable[str] = (), origins: Iterable[str] = ()):
        self.hosts, self.origins = set(map(_named_host, hosts)), set(map(_named_origin, origins))


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check(headers: Headers, local: bool, api_key: str | None, allowed: Allowed) -> None:
    """`local` says that the server listens on loopback only."""
    host, origin = headers.get("host", ""), headers.get("origin")
    name = _hostname(f"//{host}")
    if local and not (is_loopback(name) or name in allowed.hosts):
        raise Refusal(
            403,
            f"This server answers only to localhost, and not to {name!s:.100}. Use that as the "
            "host, or start the server with --allow-host.",
        )
    if origin is not None and not (
        is_loopback(_hostname(origin)) or origin.endswith(f"://{host}") or origin in allowed.origins
    ):
        raise Refusal(
            403,
            f"Requests from other sites' pages are refused. To accept those from {origin:.100}, "
            "start the server with --allow-origin.",
        )
    if api_key:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.encode(), api_key.encode()) for key in offered):
            raise Refusal(401, "The API key is missing or wrong.", "invalid_api_key")


def _hostname(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def _named_host(given: str) -> str:
    name = _hostname(given.strip() if "//" in given else f"//{given.strip()}")
    if not name or not re.fullmatch(r"[\w.:-]+", name):
        raise UsageError(f"{given!r} is no host. Name one, such as host.docker.internal.")
    return name


def _named_origin(given: str) -> str:
    """As a browser sends it: in lower case, with no path, and no port that goes without saying."""
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*://[\w.:\[\]-]+)(/.*)?", given.strip().lower())
    if not found:
        raise UsageError(f"{given!r} is no origin. Name one, such as http://localhost:3000.")
    return found[1].removesuffix(":443" if found[1].startswith("https:") else ":80")

"""Who may call. A web page can reach loopback, so loopback alone is not enough."""

import hmac
import ipaddress
import re
import secrets
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from ..errors import UsageError
from .refusals import Refusal

# No web page can have one of these as its origin. A page opened from a file has "null".
DESKTOP_APPS = ("app://", "file://", "tauri://", "vscode-file://", "vscode-webview://")


class Access:
    """`local` says that the server listens on loopback only. `hosts` and `origins` may be used
    besides loopback. With no `keys`, none is needed."""

    def __init__(
        self,
        local: bool = True,
        keys: Iterable[str] = (),
        hosts: Iterable[str] = (),
        origins: Iterable[str] = (),
    ):
        self.local, self.keys = local, list(filter(None, keys))
        self.own_key = secrets.token_urlsafe(24)  # For this user's `mep chat`, `ps` and the like.
        self.hosts, self.origins = set(map(_named_host, hosts)), set(map(_named_origin, origins))

    def shares_with(self, origin: str) -> bool:
        """Whether this origin gets CORS headers, with which it can read the answers."""
        return origin in self.origins or origin.startswith(DESKTOP_APPS)

    def check_site(self, headers: Headers) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        name = _hostname(f"//{host}")
        if self.local and not (is_loopback(name) or name in self.hosts):
            raise Refusal(
                403,
                f"This server answers only to localhost, and not to {name!s:.100}. Use that as "
                "the host, or start the server with --allow-host.",
            )
        if origin is not None and not (
            is_loopback(_hostname(origin))
            or origin.endswith(f"://{host}")
            or self.shares_with(origin)
        ):
            raise Refusal(
                403,
                f"Requests from other sites' pages are refused. To accept those from "
                f"{origin:.100}, start the server with --allow-origin.",
            )

    def key_of(self, headers: Headers) -> str | None:
        """The caller's key. Callers with different keys share nothing, even if none is needed."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        for key in filter(None, offered):
            known = (ours.encode() for ours in (*self.keys, self.own_key))
            if not self.keys or any(hmac.compare_digest(key.encode(), each) for each in known):
                return key
        if self.keys:
            raise Refusal(401, "The API key is missing or wrong.", "invalid_api_key")
        return None


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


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
    """As a browser sends it: in lower case, with no path and no default port."""
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*://[\w.:\[\]-]+)(/.*)?", given.strip().lower())
    if not found:
        raise UsageError(f"{given!r} is no origin. Name one, such as http://localhost:3000.")
    return found[1].removesuffix(":443" if found[1].startswith("https:") else ":80")

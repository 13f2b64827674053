"""Who may call. A web page can reach loopback, so loopback alone is not enough."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None):
        super().__init__(message)
        self.status, self.code = status, code


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check(headers: Headers, local: bool, api_key: str | None) -> None:
    """`local` says that the server listens on loopback only."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if local and not is_loopback(_hostname(f"//{host}")):
        raise Refusal(403, "This server answers only to localhost. Use that as the host.")
    if origin is not None and not (is_loopback(_hostname(origin)) or origin.endswith(f"://{host}")):
        raise Refusal(403, "Requests from other sites' pages are refused.")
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

"""Who may call. Loopback is no boundary, since any web page that the user opens can send requests to it."""

import base64
import hmac
import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from htserve.server.errors import ApiError

LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class SiteGuard:
    """Refuses a foreign name in Host, which is how DNS rebinding arrives, and a foreign page in Origin."""

    def __init__(self, app: ASGIApp, allowed: Collection[str], own_name: str) -> None:
        """`own_name` counts in Host alone: a page on another port of this machine is foreign too."""
        machine = socket.gethostname().lower()
        self._app = app
        self._own = {*LOCAL_NAMES, own_name.lower(), machine, f"{machine}.local"}
        self._allowed = {name.lower() for name in allowed}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        answer = ApiError(403, refusal).response(scope["path"]) if refusal else self._app
        await answer(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        if "*" in self._allowed:
            return None
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        name = _hostname(f"//{host}")
        if not (name in self._own or name in self._allowed or _is_address(name)):
            return f"This server does not answer to the name {name!r}. To allow it, add --allow-host {name}."
        if origin is None or origin.partition("://")[2] == host or _hostname(origin) in self._allowed:
            return None
        return f"Pages from {origin!r} may not call this server. To allow them, add --allow-host {_hostname(origin)}."


class KeyGuard:
    """Wants the key as a bearer token, as `x-api-key`, or as the password of Basic authentication."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, answer = scope["path"], self._app
        if not _is_public(path) and not any(hmac.compare_digest(key, self._key) for key in _keys(Headers(scope=scope))):
            message = "The API key is missing or wrong. Send the one given to --api-key as 'Authorization: Bearer KEY'."
            answer = ApiError(401, message, code="invalid_api_key").response(path, {"WWW-Authenticate": "Bearer"})
        await answer(scope, receive, send)


def _is_public(path: str) -> bool:
    """The page's files are the same on every server, and must load before the page can ask for the key."""
    return path in ("/health", "/") or path.startswith("/page/")


def _keys(headers: Headers) -> list[bytes]:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    key = value.encode("latin-1")
    if scheme.lower() == "basic":
        try:
            key = base64.b64decode(key).partition(b":")[2]
        except ValueError:
            key = b""
    return [key, headers.get("x-api-key", "").encode("latin-1")]


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or url
    except ValueError:
        return url


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True

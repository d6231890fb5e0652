"""Who may ask: no web page but our own unless it is named, and with a key nobody who lacks it."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from trueno.serve.errors import Refusal


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        key: str | None,
        origins: Collection[str],
        hosts: Collection[str],
        open_paths: Collection[str],
    ) -> None:
        """`open_paths` need no key."""
        self._app, self._origins, self._hosts, self._open_paths = app, origins, hosts, open_paths
        self._key = key and _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            self._check_source(headers)
            if self._key and route_path(scope) not in self._open_paths:
                self._check_key(headers, self._key)
        await self._app(scope, receive, send)

    def _check_key(self, headers: Headers, key: bytes) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        if not any(
            hmac.compare_digest(_digest(one.strip().encode("latin-1")), key) for one in given
        ):
            message = "send the server's key, as Authorization: Bearer KEY or as x-api-key: KEY"
            raise Refusal(401, message, code="invalid_api_key")

    def _check_source(self, headers: Headers) -> None:
        # A page can point its own domain at this machine, but must then send that as the Host.
        address = headers.get("host", "").lower()
        host = re.sub(r":\d*$", "", address).strip("[]")
        is_known = _is_local_name(host) or host in self._hosts
        if not is_known and "*" not in self._hosts:
            raise Refusal(403, f"the Host {host[:80]!r} is not allowed; add it with --allow-host")
        allowed = set(self._origins)
        if is_known:  # Only the chat page comes from the server's own address.
            allowed |= {f"http://{address}", f"https://{address}"}
        origin = headers.get("origin")
        if origin is not None and not {origin.lower(), "*"} & allowed:
            message = f"the Origin {origin[:80]!r} is not allowed; add it with --allow-origin"
            raise Refusal(403, message)


def route_path(scope: Scope) -> str:
    """A request's path, without that of an application in which this one is mounted."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def _is_local_name(host: str) -> bool:
    """An address, or a name with no dot, which nobody on the internet can own."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "." not in host
    return True


def _digest(key: bytes) -> bytes:
    """Of one length, so that comparing tells nothing of the key's."""
    return hashlib.sha256(key).digest()

"""What a request must pass before its route sees it."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import ipaddress
import socket
import time
import urllib.parse
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.serving import metrics
from ferrule.serving.errors import Refusal
from ferrule.serving.replies import refusal_response

MOST_REQUESTS = 1024
_HUNG_UP = 499


def _name_in(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        return "" if "@" in parts.netloc else (parts.hostname or "").removesuffix(".")
    return ""


class Guards:
    """Any web page can send requests to this machine, and read the answers if it points its own name here.
    The first shows in the Origin header, and the second in the Host."""

    def __init__(self, app: ASGIApp, address: str, names: Collection[str], key: str | None) -> None:
        self.app, self.key, self.is_local = app, key, ipaddress.ip_address(address).is_loopback
        self.names = {_name_in(f"//{name}") for name in names} - {""}
        self.own_names = {"localhost", *(() if self.is_local else [socket.gethostname().lower()])}
        self.open = 0
        metrics.OPEN.set_function(lambda: self.open)

    def _is_ours(self, name: str) -> bool:
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(name).is_loopback or not self.is_local:
                return True
        return name in self.names or name in self.own_names

    def _check(self, scope: Scope) -> None:
        headers, advice = Headers(scope=scope), "is not this server's; --allow-host adds a name"
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._is_ours(_name_in(f"//{host}")):
            raise Refusal(f"the Host {host!r:.200} {advice}", status=403)
        if origin is not None and origin.partition("://")[2] != host and _name_in(origin) not in self.names:
            raise Refusal(f"the Origin {origin!r:.200} {advice}", status=403)
        if self.key is not None and scope["path"] != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                given.strip().encode(), self.key.encode()
            ):
                raise Refusal(
                    "the request needs the server's key, as `Authorization: Bearer KEY`", status=401
                )
        if scope["method"] == "POST" and self.open >= MOST_REQUESTS:
            raise Refusal(f"{MOST_REQUESTS} requests are waiting already", status=429)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, start = _HUNG_UP, time.monotonic()

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check(scope)
        except Refusal as refusal:
            await refusal_response(refusal)(scope, receive, noting)
        else:
            self.open += (is_work := scope["method"] == "POST")
            try:
                await self.app(scope, receive, noting)
            finally:
                self.open -= is_work
        finally:
            route = getattr(scope.get("route"), "path", "other")
            metrics.REQUESTS.labels(route, status).inc()
            metrics.SECONDS.labels(route).observe(time.monotonic() - start)


async def read_body(receive: Receive, most: int) -> bytes | None:
    """None if the client has hung up."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > most:
            raise Refusal(f"a body must have at most {most} bytes", status=413)
        if not message.get("more_body"):
            return bytes(body)
    return None


async def until_hang_up(receive: Receive, work: Callable[[], object]) -> None:
    """For a request whose body has been read."""
    tasks = [asyncio.ensure_future(each()) for each in (work, receive)]  # type: ignore[call-overload]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    await asyncio.wait(tasks)
    if not tasks[0].cancelled():
        tasks[0].result()

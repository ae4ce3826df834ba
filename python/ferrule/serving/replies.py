"""A reply over HTTP, whole or as server-sent events."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator
from typing import Any

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ferrule.serving.errors import Refusal


class Reply:
    """It is made on a thread of the pool, since that may be slow, and then runs on the server's."""

    streams = False

    async def whole(self) -> dict[str, Any]:
        raise NotImplementedError

    def events(self) -> AsyncGenerator[dict[str, Any], None]:
        raise NotImplementedError

    def failure(self, refusal: Refusal) -> list[dict[str, Any]]:
        """The events that end a stream which has begun."""
        return [refusal.body()]


def identifier(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def header(prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": identifier(f"{prefix}-"), "object": kind, "created": int(time.time()), "model": model}


def json_response(body: Any, status: int = 200) -> Response:
    return Response(pydantic_core.to_json(body), status, media_type="application/json")


def refusal_response(refusal: Refusal) -> Response:
    return json_response(refusal.body(), refusal.status)


def _encoded(event: dict[str, Any]) -> bytes:
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    # Some clients also split lines at these.
    data = pydantic_core.to_json(event)
    if not data.isascii():
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"%sdata: %s\n\n" % (name, data)


class EventStream(Response):
    """The status waits for the first event, so that an early failure has its own."""

    def __init__(self, reply: Reply) -> None:
        self.reply, self.background = reply, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        has_begun, last = False, b""
        try:
            async with contextlib.aclosing(self.reply.events()) as events:
                async for event in events:
                    if not has_begun:
                        await send({"type": "http.response.start", "status": 200, "headers": headers})
                        has_begun = True
                    await write(_encoded(event))
        except Exception as error:
            if not has_begun:
                return await refusal_response(Refusal.of(error))(scope, receive, send)
            last = b"".join(map(_encoded, self.reply.failure(Refusal.of(error))))
        return await write(last + b"data: [DONE]\n\n", is_last=True)

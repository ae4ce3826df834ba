"""The routes."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Mapping
from typing import Any

import fastapi
import prometheus_client
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ferrule.serving import chat, completions, fields, guards, response_fields, responses, retrieval
from ferrule.serving.errors import Refusal
from ferrule.serving.models import Served, find
from ferrule.serving.replies import EventStream, Reply, json_response, refusal_response

_BYTES_A_TOKEN, _LEAST_BODY_BYTES = 32, 1 << 20
ROUTES: dict[str, tuple[str, type[fields.Body], Callable[[Served, Any], Reply]]] = {
    "/v1/chat/completions": ("generate", chat.Body, chat.Chat),
    "/v1/completions": ("generate", completions.Body, completions.Completion),
    "/v1/responses": ("generate", response_fields.Body, responses.Response),
    "/v1/embeddings": ("embed", retrieval.EmbeddingBody, retrieval.Embeddings),
    "/v1/rerank": ("rerank", retrieval.RerankBody, retrieval.Reranking),
}


class Catalogue:
    """A request that comes before the models are warm waits for them."""

    def __init__(self) -> None:
        self.models: Mapping[str, Served] = {}
        self.is_warm = asyncio.Event()

    async def get(self) -> Mapping[str, Served]:
        await self.is_warm.wait()
        return self.models


def _most_bytes(models: Mapping[str, Served], ability: str) -> int:
    if ability != "generate":
        return retrieval.MOST_BYTES
    contexts = (own.generator.native.context for own in models.values() if ability in own.runners)
    return _LEAST_BODY_BYTES + _BYTES_A_TOKEN * max(contexts, default=0)


def reply_to(models: Mapping[str, Served], path: str, given: bytes) -> Reply:
    ability, kind, make = ROUTES[path]
    body = fields.parse(kind, given)
    return make(find(models, body.model, ability), body)


class _Work(Response):
    """A client that hangs up cancels it."""

    def __init__(self, models: Mapping[str, Served], path: str) -> None:
        self.models, self.path, self.background = models, path, None

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = await asyncio.to_thread(reply_to, self.models, self.path, body)
            response = EventStream(reply) if reply.streams else json_response(await reply.whole())
        except Exception as error:
            response = refusal_response(Refusal.of(error))
        await response(scope, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await guards.read_body(receive, _most_bytes(self.models, ROUTES[self.path][0]))
        if body is not None:
            await guards.until_hang_up(receive, functools.partial(self._answer, body, scope, receive, send))


async def _refuse(request: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(
            f"{error.detail}: {request.method} {request.scope['path']:.200}", status=error.status_code
        )
    return refusal_response(Refusal.of(error))


def new_app(catalogue: Catalogue) -> fastapi.FastAPI:
    app = fastapi.FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={Refusal: _refuse, HTTPException: _refuse},
    )

    async def work(request: fastapi.Request) -> Response:
        return _Work(await catalogue.get(), request.scope["route"].path)

    for path in ROUTES:
        app.post(path)(work)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(
            {"object": "list", "data": [own.card() for own in (await catalogue.get()).values()]}
        )

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(find(await catalogue.get(), name).card())

    @app.get("/health")
    async def health() -> Response:
        is_warm = catalogue.is_warm.is_set()
        return json_response({"status": "ok" if is_warm else "loading"}, 200 if is_warm else 503)

    @app.get("/metrics")
    async def figures() -> Response:
        return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app

"""`ferrule serve`: transformers' OpenAI-compatible server, on an accelerated model."""

from __future__ import annotations

import importlib.util
import socket
import sys
from typing import Any

if not all(map(importlib.util.find_spec, ("fastapi", "openai", "uvicorn"))):
    raise ModuleNotFoundError(
        "ferrule serve needs fastapi, openai and uvicorn; install Ferrule's `serve` extra"
    )

import transformers
import uvicorn
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState

from ferrule.models.serving import handlers
from ferrule.models.serving.engine import Engines, Loader

_PAGE_SIZE = 128
# The others load, unload or run other models.
_PATHS = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health"


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error}") from None


def serve(loader: Loader, host: str, port: int, cache_tokens: int | None) -> None:
    listener = _listen(host, port)  # first, since loading is slow
    pages = cache_tokens and -(-cache_tokens // _PAGE_SIZE)
    config = transformers.ContinuousBatchingConfig(page_size=_PAGE_SIZE, num_blocks=pages)
    state = GenerationState(continuous_batching=True, cb_config=config)
    engines = Engines(loader, state)
    kinds = handlers.Chat, handlers.Completion, handlers.Response
    app: Any = build_server(engines, *(kind(engines, state) for kind in kinds), None, None)  # type: ignore[arg-type, call-arg]
    app.router.routes[:] = [route for route in app.router.routes if route.path in _PATHS]
    for kind in handlers.ERRORS:
        app.add_exception_handler(kind, handlers.error_response)
    app.add_middleware(handlers.BodyLimit, most=engines.most_body_bytes)

    async def stop_if_dead() -> None:
        server.should_exit |= engines.is_dead

    server = uvicorn.Server(
        uvicorn.Config(
            app,
            log_level="warning",
            callback_notify=stop_if_dead,
            timeout_notify=1,
            timeout_graceful_shutdown=5,
        )
    )
    address, port = listener.getsockname()[:2]
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
    print(f"Serving {', '.join(engines.names)} at {url}", file=sys.stderr, flush=True)
    try:
        server.run([listener])
    finally:
        engines.shutdown()
    if engines.is_dead:
        raise RuntimeError("the model's process died, so the server stopped")

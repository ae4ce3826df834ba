"""The process: HTTP has a thread of its own, and the main one loads the models and computes."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

import uvicorn

from ferrule._run.folder import Folder, is_exported
from ferrule._run.native import lib
from ferrule.serving import metrics
from ferrule.serving.app import ROUTES, Catalogue, new_app, reply_to
from ferrule.serving.errors import Refusal
from ferrule.serving.guards import Guards
from ferrule.serving.models import Options, Served, of_folder
from ferrule.serving.worker import Worker

Load = Callable[[Worker, Options], Sequence[Served]]
_SWITCH_SECONDS = 0.0005  # the longest that a step waits for Python's lock
_GRACE_SECONDS = 5
_SAMPLES = {
    "/v1/chat/completions": b'{"messages": [{"role": "user", "content": "a"}]}',
    "/v1/completions": b'{"prompt": "a"}',
    "/v1/embeddings": b'{"input": "a"}',
}


def needs_pytorch(options: Options) -> bool:
    return bool(options.adapter) or not all(map(is_exported, options.models))


def load_exported(worker: Worker, options: Options) -> list[Served]:
    return [of_folder(worker, Folder(options.models[0], options.trust_libraries), options)]


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which its connections inherit
    return listener


class _Http:
    def __init__(self, listener: socket.socket, options: Options, worker: Worker) -> None:
        self.catalogue, self.loop, self.worker = Catalogue(), asyncio.new_event_loop(), worker
        app = Guards(
            new_app(self.catalogue),
            listener.getsockname()[0],
            [options.host, *options.allow_host],
            options.api_key,
        )
        config = uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self.server, self.is_up, worker.loop = uvicorn.Server(config), True, self.loop
        self.thread = threading.Thread(target=self._run, args=[listener], name="ferrule-http", daemon=True)
        self.thread.start()

    def _run(self, listener: socket.socket) -> None:
        try:
            self.loop.run_until_complete(self.server.serve([listener]))
        finally:
            self.is_up = False
            self.worker.wake()

    def warm(self, models: Sequence[Served]) -> None:
        self.catalogue.models = by_name = {own.name: own for own in models}

        async def warm_routes() -> None:
            for path in ROUTES:
                with contextlib.suppress(Refusal, ValueError):
                    await asyncio.to_thread(reply_to, by_name, path, _SAMPLES.get(path, b"{}"))

        asyncio.run_coroutine_threadsafe(warm_routes(), self.loop).result()

    def open(self) -> None:
        self.loop.call_soon_threadsafe(self.catalogue.is_warm.set)

    def stop(self, *_: object) -> None:
        """The requests that have begun may end, unless it is called twice."""
        self.server.force_exit, self.server.should_exit = self.server.should_exit, True


@contextlib.contextmanager
def _stopping(http: _Http) -> Iterator[None]:
    before = {number: signal.signal(number, http.stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def serve(options: Options, load: Load = load_exported) -> None:
    if (options.weights or options.kv_cache) and not needs_pytorch(options):
        raise ValueError(
            f"{options.models[0]} is exported, so give --weights and --kv-cache to `ferrule export`"
        )
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    lib.fr_standalone_threads(options.threads or 0)
    with _listen(options.host, options.port) as listener:
        address, port = listener.getsockname()[:2]
        http = _Http(listener, options, worker := Worker())
        try:
            models = [own for name in options.models for own in load(worker, options.of_model(name))]
            runners = [*{runner: None for own in models for runner in own.runners.values()}]
            for runner in runners:
                runner.warm()
            for own in models:
                if own.name in options.models and "generate" in own.runners:
                    metrics.watch(own.name, own.generator.engine)
            http.warm(models)
            gc.freeze()  # or each full collection stalls every request
            sys.setswitchinterval(_SWITCH_SECONDS)
            with _stopping(http):
                http.open()  # only now does a signal let the requests end
                url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
                print(
                    f"Serving {', '.join(own.name for own in models)} at {url}", file=sys.stderr, flush=True
                )
                worker.run(runners, lambda: http.is_up)
        finally:
            http.server.should_exit = http.server.force_exit = True
            http.thread.join(_GRACE_SECONDS)

"""/metrics"""

from __future__ import annotations

import prometheus_client as prometheus

from ferrule._run.engine import Engine

REQUESTS = prometheus.Counter("ferrule_requests", "Requests that have ended", ["route", "status"])
SECONDS = prometheus.Histogram("ferrule_request_seconds", "From a request's arrival to its end", ["route"])
OPEN = prometheus.Gauge("ferrule_open_requests", "Requests that are waiting or being answered")
FIRST_TOKEN = prometheus.Histogram("ferrule_first_token_seconds", "Until a request's first token", ["model"])
_TOKENS = prometheus.Counter(
    "ferrule_tokens", "Tokens of prompts, those cached, and generated ones", ["model", "kind"]
)
_ENGINE = {
    name: prometheus.Gauge(f"ferrule_engine_{name}", text, ["model"])
    for name, text in {
        "running": "Answers in the batch",
        "waiting": "Answers that wait for room",
        "free_pages": "Pages of the KV cache that no answer holds",
        "drafted": "Tokens that were guessed, since the start",
        "accepted": "Guesses that were right, since the start",
        "restarts": "Answers that gave up their pages, since the start",
    }.items()
}


def count_tokens(model: str, prompt: int, cached: int, generated: int) -> None:
    for kind, count in (("prompt", prompt), ("cached", cached), ("generated", generated)):
        _TOKENS.labels(model, kind).inc(count)


def watch(model: str, engine: Engine) -> None:
    for name, gauge in _ENGINE.items():
        gauge.labels(model).set_function(lambda name=name: getattr(engine.counts, name))  # type: ignore[misc]

"""Every field of the specification, and the server's limits."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import typing

import pydantic
import pytest
import typing_extensions
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from prometheus_client.parser import text_string_to_metric_families

import scripted
from ferrule.serving import guards
from ferrule.serving.app import ROUTES
from server_support import fetch, refused, said, say, serving

SPECIFICATION = {
    "/v1/chat/completions": chat_params.CompletionCreateParamsStreaming,
    "/v1/completions": completion_create_params.CompletionCreateParamsStreaming,
    "/v1/responses": response_create_params.ResponseCreateParamsStreaming,
    "/v1/embeddings": embedding_create_params.EmbeddingCreateParams,
}
BODIES = {
    "chat/completions": {"messages": [say("x")]},
    "completions": {"prompt": "⟦x⟧"},
    "responses": {"input": "⟦x⟧"},
}


def within(kind, is_wanted):
    return (
        [kind]
        if is_wanted(kind)
        else [found for part in typing.get_args(kind) for found in within(part, is_wanted)]
    )


def is_model(kind):
    return typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def tags(kind):
    return {
        tag
        for own in within(kind, lambda k: typing.get_origin(k) is typing.Literal)
        for tag in typing.get_args(own)
    }


def forgotten(theirs, ours, path):
    """A member of a union whose type or role we do not list is refused as a whole, by that field's name."""
    hints, fields = (
        typing.get_type_hints(theirs),
        {f.alias or name: f.annotation for name, f in ours.model_fields.items()},
    )
    if any(tags(hints[key]).isdisjoint(tags(fields[key])) for key in {"type", "role"} & {*hints} & {*fields}):
        return
    yield path, None
    for name, kind in hints.items():
        if name not in fields:
            yield from [] if name in (*ours.refused, *ours.harmless) else [(path, name)]
            continue
        for their_part in within(kind, typing_extensions.is_typeddict):
            for our_part in within(fields[name], is_model):
                yield from forgotten(their_part, our_part, f"{path}.{name}")


def test_every_field_of_the_specification_is_honoured_or_refused():
    found = {
        each for path, theirs in SPECIFICATION.items() for each in forgotten(theirs, ROUTES[path][1], path)
    }
    assert {each for each in found if each[1]} == set()
    assert {
        ("/v1/chat/completions.messages.tool_calls.function", None),
        ("/v1/responses.text.format", None),
    } <= found


@pytest.mark.parametrize("route", BODIES)
def test_each_refusal_names_its_field(client, route):
    kind, port = ROUTES[f"/v1/{route}"][1], client.base_url.port
    for name in {*kind.refused, *kind.model_fields, "colour"} - {"chat_template_kwargs"}:
        status, text = fetch(port, f"/v1/{route}", BODIES[route] | {name: {"no": ["such"]}})
        assert status in (400, 422) and json.loads(text)["error"]["param"].startswith(name), (name, text)
    neutral = {name: (*values, None)[0] for name, values in kind.refused.items()}
    assert fetch(port, f"/v1/{route}", dict.fromkeys(kind.model_fields) | neutral | BODIES[route])[0] == 200


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
                ]
            },
            "image_url",
        ),
        ({"messages": [{"role": "user"}]}, "lacks messages[0].content"),
        ({"messages": [{"content": "x"}]}, "lacks messages[0].role"),
        ({"messages": [{"role": "function", "content": "x"}]}, "messages[0].role"),
        ({"messages": [say("x")] * 4097}, "at most 4096"),
        ({"n": 129}, "n: "),
        ({"n": 128, "logprobs": True, "top_logprobs": 20}, "524288 log-probabilities"),
        ({"stop": ["x"] * 17}, "at most 16"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "custom"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"messages": [say("x" * 5000)], "stream": True}, "at most 4096"),
    ],
)
def test_bad_chats(client, more, words):
    status, text = fetch(client.base_url.port, "/v1/chat/completions", BODIES["chat/completions"] | more)
    assert status == 400 and words in json.loads(text)["error"]["message"]


def test_bad_bodies_and_paths(client):
    port = client.base_url.port
    for body in (
        b"",
        b"{not",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"top_p": NaN}',
        b"[" * 9999,
    ):
        assert fetch(port, "/v1/completions", body)[0] == 400
    assert fetch(port, "/v1/completions", '{"prompt": "⟦x⟧"}'.encode("utf-8-sig"))[0] == 200
    assert fetch(port, "/v1/completions", {"prompt": ["x"] * 2049})[0] == 400
    assert fetch(port, "/v1/completions", {"prompt": "x" * 1_200_000})[0] == 413
    assert fetch(port, "/docs")[0] == 404 and fetch(port, "/v1/completions")[0] == 405
    assert client.models.retrieve("plain").max_model_len == scripted.CONTEXT
    with refused("model must be one of hermes", 404):
        client.models.retrieve("other/model")
    with refused("hermes cannot embed"):
        client.embeddings.create(model="hermes", input="x")


def test_only_our_own_host_and_origin_are_served(client):
    port = client.base_url.port
    for host in ("localhost", f"127.0.0.1:{port}", f"[::1]:{port}"):
        assert fetch(port, "/health", Host=host, Origin=f"http://{host}")[0] == 200
    for host in ("pages.example", "localhost.example", "192.0.2.1", "a@localhost", ""):
        assert fetch(port, "/v1/models", Host=host)[0] == 403
    for origin in ("http://pages.example", "null", "http://localhost:1"):
        assert fetch(port, "/v1/completions", BODIES["completions"], Origin=origin)[0] == 403


def test_a_key_guards_all_but_health(tmp_path):
    options = {
        "log": tmp_path / "log",
        "program": [scripted.__file__],
        "key": "s3cret",
        "FERRULE_API_KEY": "s3cret",
    }
    with serving("hermes", "--allow-host=Models.example", **options) as (_, client):
        port = client.base_url.port
        assert said(client, "x")[0] == "x"
        assert fetch(port, "/health", Host="models.example:80", Origin="https://models.example")[0] == 200
        for path in ("/v1/models", "/metrics", "/health/../v1/models", "/none"):
            assert fetch(port, path)[0] == fetch(port, path, Authorization="Bearer s3cre")[0] == 401


def test_it_is_healthy_only_once_warm_and_able_to_stop_gracefully(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, scripted.__file__, "serve", "hermes", f"--port={port}"]
    with subprocess.Popen(command, env=os.environ | {"GATE": str(tmp_path / "gate")}) as process:
        try:
            status = None
            while status is None and process.poll() is None:
                with contextlib.suppress(ConnectionRefusedError):
                    status = fetch(port, "/health")[0]
                time.sleep(0.02)
            (tmp_path / "gate").touch()
            assert status == 503 and fetch(port, "/v1/models")[0] == fetch(port, "/health")[0] == 200
        finally:
            process.terminate()
    assert process.returncode == 0


def figure(client, name, **labels):
    families = text_string_to_metric_families(fetch(client.base_url.port, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def until(client, name, value, **labels):
    for _ in range(3000):
        if figure(client, name, **labels) == value:
            return
        time.sleep(0.01)
    raise AssertionError(f"{name} is {figure(client, name, **labels)}")


def begun(client, body=None):
    """A request whose answer nobody reads. With no body, that never comes."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", client.base_url.port))
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data)
    connection.sendall(head + (data if body else b""))
    return connection


def test_metrics_count_requests_and_tokens(client):
    def figures():
        generated = figure(client, "ferrule_tokens_total", model="plain", kind="generated")
        return generated, figure(client, "ferrule_requests_total", route="/v1/completions", status="200")

    before = figures()
    client.completions.create(model="plain", prompt="⟦xyz⟧")
    assert figures() == (before[0] + 4, before[1] + 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_request_leaves_room_and_a_hang_up_cancels_it(client, stream):
    with begun(
        client, {"model": "plain", "prompt": "⟦slow⟧", "n": 128, "max_tokens": 1000, "stream": stream}
    ):
        until(client, "ferrule_engine_running", 16, model="plain")
        assert said(client, "x", model="plain")[0] == said(client, "x")[0] == "x"
    until(client, "ferrule_engine_running", 0, model="plain")
    until(client, "ferrule_open_requests", 0)


def test_too_many_requests_are_refused(tmp_path):
    lowered = f"from ferrule.serving import guards; guards.MOST_REQUESTS = 8; __import__('runpy').run_path({scripted.__file__!r}, run_name='__main__')"
    with serving("hermes", log=tmp_path / "log", program=["-c", lowered]) as (_, client):
        with contextlib.ExitStack() as stack:
            for _ in range(8):
                stack.enter_context(begun(client))
            until(client, "ferrule_open_requests", 8)
            with refused("8 requests are waiting", 429):
                said(client, "x")
        until(client, "ferrule_open_requests", 0)
        assert said(client, "x")[0] == "x" and guards.MOST_REQUESTS == 1024

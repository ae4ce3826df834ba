import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys

import openai
import pytest


@contextlib.contextmanager
def serving(*arguments, log, program=("-m", "ferrule"), key="none", **variables):
    """On a free port of loopback. Gives the process and a client."""
    with log.open("w") as file:
        command = [sys.executable, *program, "serve", *arguments, "--port", 0]
        process = subprocess.Popen([*map(str, command)], stderr=file, env=os.environ | variables)
    try:
        while not (found := re.search(r"Serving .* at (\S+)\n", log.read_text())):
            with contextlib.suppress(subprocess.TimeoutExpired):
                raise AssertionError(f"it ended with {process.wait(0.05)}: {log.read_text()}")
        with openai.OpenAI(base_url=found[1], api_key=key, max_retries=0, timeout=120) as client:
            yield process, client
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(20)
        finally:
            process.kill()


def fetch(port, path, body=None, **headers):
    """The status and the text."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


@contextlib.contextmanager
def refused(words, status=400):
    with pytest.raises(openai.APIStatusError, match=words) as caught:
        yield
    assert caught.value.status_code == status


def say(text, role="user"):
    """A message that makes a scripted model say the text."""
    return {"role": role, "content": f"⟦{text}⟧"}


def _summary(choice):
    message, scores = choice.message, choice.logprobs and choice.logprobs.content
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    thought = getattr(message, "reasoning_content", None)
    return message.content or "", thought, calls, choice.finish_reason, [s.to_dict() for s in scores or ()]


def chat(client, text=None, **options):
    """Asks twice, and checks that the stream agrees. Both must be of the specification's types."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    options = {"model": "hermes", "messages": [say(text)]} | options
    whole, state = client.chat.completions.create(**options), ChatCompletionStreamState()
    type(whole).model_validate(whole.to_dict())
    for chunk in client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))
    streamed = state.current_completion_snapshot
    assert [*map(_summary, whole.choices)] == [*map(_summary, streamed.choices)]
    assert whole.usage.total_tokens == streamed.usage.total_tokens
    return whole


def said(client, text=None, **options):
    """The content, the reasoning, the calls and the reason for the end."""
    content, thought, calls, finish, _ = _summary(chat(client, text, **options).choices[0])
    return (
        content,
        thought,
        [(name, json.loads(own) if finish != "length" else own) for name, own in calls],
        finish,
    )

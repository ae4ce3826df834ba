"""A model that writes text: its defaults, and the way from the server's thread to its engine."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ferrule._run.engine import Engine, Output, Request
from ferrule._run.options import options_of, request_of
from ferrule._run.text import Text
from ferrule._runtime.engine_abi import UNFINISHED, Choice
from ferrule.serving.errors import Refusal
from ferrule.serving.fields import Sampling
from ferrule.serving.grammar import Constraint, Grammars
from ferrule.serving.template import Template
from ferrule.serving.vocabulary import Vocabulary
from ferrule.serving.worker import Runner, Worker

_LEAST_DEFAULT_TOKENS, _WARM_TOKENS = 1024, 96


class _Command(NamedTuple):
    """As all ranks get it. With no request it cancels."""

    key: int
    request: Request | None = None
    grammar: str | None = None


@dataclasses.dataclass
class _Client:
    receive: Callable[[Output], None]
    matcher: Any
    is_new: bool = True


def _both(first: Callable[[Choice], None], second: Callable[[Choice], None], choice: Choice) -> None:
    first(choice)
    second(choice)


class Generator(Runner):
    def __init__(self, worker: Worker, engine: Engine, text: Text, config: Mapping[str, Any]) -> None:
        """`config` has what the checkpoint's own generation config sets."""
        self.worker, self.engine, self.text, self.native = worker, engine, text, engine.decoder.native
        self.vocabulary = Vocabulary(text, self.native.vocabulary)
        self.grammars, self.template = Grammars(self.vocabulary), Template(text)
        self.defaults = options_of({"top_k": 0, **config}, {})
        self.cache_tokens = self.native.page_count * self.native.page_size or math.inf
        self._keys, self._commands = itertools.count(), collections.deque[_Command]()
        self._clients, self._numbers = dict[int, _Client](), dict[int, int]()

    def share(self, commands: list[_Command] | None) -> list[_Command] | None:
        """Gives every rank the first one's. None ends them."""
        return commands

    def complete(self, request: Request) -> Request:
        """Adds the settings of the generation config that the engine does not have."""
        return request

    # On the server's threads.

    def _check(self, prompt: list[int], count: int, body: Sampling) -> None:
        size, context = self.native.vocabulary, self.native.context
        if not prompt or max(prompt) >= size:
            raise Refusal(f"a prompt must be one or more tokens from 0 to {size - 1}, got {prompt[:20]}")
        if context and len(prompt) + (count > 0) > context:
            raise Refusal(
                f"the prompt has {len(prompt)} tokens, but the model's context holds at most {context}, "
                "with the answer"
            )
        if len(prompt) > self.cache_tokens and not self.native.window:
            raise Refusal(
                f"the prompt has {len(prompt)} tokens, but the KV cache holds at most {self.cache_tokens}"
            )
        if (token := max(map(int, body.logit_bias), default=0)) >= size:
            raise Refusal(f"logit_bias must name tokens from 0 to {size - 1}, got {token}", "logit_bias")

    def request(
        self, prompt: list[int], body: Sampling, count: int | None, answers: int, adapter: int
    ) -> Request:
        """For one of the answers."""
        count = max(self.defaults.max_new_tokens or 0, _LEAST_DEFAULT_TOKENS) if count is None else count
        self._check(prompt, count, body)
        given = {
            "temperature": body.temperature,
            "top_p": body.top_p,
            "top_k": body.top_k and max(body.top_k, 0),
            "min_p": body.min_p,
            "seed": body.seed,
        }
        samples = self.defaults.do_sample or answers > 1 or any(value is not None for value in given.values())
        given |= {
            "frequency_penalty": body.frequency_penalty,
            "presence_penalty": body.presence_penalty,
            "repetition_penalty": body.repetition_penalty,
            "min_new_tokens": body.min_tokens,
        }
        chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        options = dataclasses.replace(self.defaults, do_sample=samples, max_new_tokens=count, **chosen)
        request = request_of(prompt, options, self.native.vocabulary, None)
        request.max_new_tokens = min(count, (self.native.context or 1 << 62) - len(prompt))
        request.biases = {**{int(token): bias for token, bias in body.logit_bias.items()}, **request.biases}
        request.stop_tokens = () if body.ignore_eos else request.stop_tokens
        request.adapter = adapter
        return request

    def start(
        self, request: Request, grammar: str | None, matcher: Any, receive: Callable[[Output], None]
    ) -> int:
        self._clients[key := next(self._keys)] = _Client(receive, matcher)
        self._send(_Command(key, request, grammar))
        return key

    def cancel(self, key: int) -> None:
        self._send(_Command(key))

    def _send(self, command: _Command) -> None:
        self._commands.append(command)
        self.engine.wake()
        self.worker.wake()

    # On the worker's thread.

    @property
    def is_idle(self) -> bool:
        return self.engine.is_idle and not self._commands

    def _deliver(self, key: int, output: Output) -> None:
        is_last = output.finish != UNFINISHED
        if client := self._clients.get(key):
            self.worker.post(client.receive, output, is_last or client.is_new)
            client.is_new = False
        if is_last:
            self._clients.pop(key, None)
            del self._numbers[key]

    def _obey(self, key: int, request: Request | None, grammar: str | None) -> None:
        if request is None:
            if key in self._numbers:
                self.engine.cancel(self._numbers[key])
            return
        request = self.complete(request)
        if grammar:
            matcher = self._clients[key].matcher if key in self._clients else self.grammars.compile(grammar)
            constraint = Constraint(matcher, self.native.vocabulary, request.stop_tokens)
            choose = functools.partial(_both, request.choose, constraint) if request.choose else constraint
            request = dataclasses.replace(request, choose=choose)
        self._numbers[key] = self.engine.submit(request, functools.partial(self._deliver, key))

    def _turn(self, commands: list[_Command]) -> None:
        for command in commands:
            self._obey(*command)
        if not self.engine.is_idle:
            self.engine.advance()

    def advance(self) -> None:
        self._turn(self.share([self._commands.popleft() for _ in range(len(self._commands))]) or [])

    def follow(self) -> None:
        """All the work of a later rank."""
        while (commands := self.share([])) is not None:
            self._turn(commands)

    def warm(self) -> None:
        """Traces the step, reads the weights, and lets the engine learn what a row costs."""
        length = int(min(_WARM_TOKENS, self.native.context or math.inf, self.cache_tokens))
        prompt = [self.vocabulary.anchor] * max(length // 2, 1)
        request = self.complete(Request(prompt, min(length // 2, 8), temperature=1))
        for _ in self.engine.outputs([request]):
            pass
        self.engine.forget_prefixes()
        self.template.warm()

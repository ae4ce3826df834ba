"""Turns a manager's commands into the engine's requests. Whatever is wrong with one fails that one alone."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from transformers.generation.continuous_batching.requests import RequestStatus

from ferrule._run.engine import Engine, Output
from ferrule._runtime import engine_abi
from ferrule.models import adapters
from ferrule.models.generation import requests, step
from ferrule.models.generation.decoder import Decoder
from ferrule.models.generation.results import CHILD, Answers, Results


class Arrival(NamedTuple):
    name: Any
    tokens: list[int]
    options: dict[str, Any]
    streams: bool
    has_times: bool


class Cancellation(NamedTuple):
    name: Any


Command = Arrival | Cancellation
_Choosable = Callable[[], tuple[list[str], list[str]]]


@dataclasses.dataclass(eq=False)
class _Admitted:
    answers: Answers
    unfinished: int
    adapter: str | None  # None for the active ones
    number: int = -1  # the engine's


class Admission:
    def __init__(
        self, model: Any, config: Any, engine: Engine, decoder: Decoder, results: Results, has_scores: bool
    ) -> None:
        self.model, self.config, self.engine, self.decoder = model, config, engine, decoder
        self.results, self.has_scores = results, has_scores
        self.admitted: dict[Hashable, list[_Admitted]] = {}
        self.adapters: list[str] = []  # by their numbers
        requests.make_request(
            model, config, [0], {}, decoder.native.vocabulary
        )  # to refuse a bad config at once

    def _answers(self, new: Arrival) -> Answers:
        flags = {"streams": new.streams, "has_times": new.has_times, "has_scores": self.has_scores}
        return Answers(self.results, new.name, new.tokens, **flags)

    def refuse(self, new: Arrival, error: BaseException) -> None:
        for answer in range(self.config.num_return_sequences or 1):
            self._answers(new).give(answer, RequestStatus.FAILED, error)

    def _adapter(self, name: str | None, choosable: _Choosable) -> int:
        if name in (None, requests.BASE):
            return step.BASE if name and choosable()[0] else step.ACTIVE
        if name not in (names := choosable()[0]):
            raise ValueError(
                f"adapter must be one of {', '.join([requests.BASE, *names])}, got {str(name)[:60]}"
            )
        self.adapters += [new for new in names if new not in self.adapters]
        return step.FIRST_ADAPTER + self.adapters.index(name)

    def _deliver(self, own: _Admitted, output: Output) -> None:
        own.answers.add(output)
        own.unfinished -= output.finish != engine_abi.UNFINISHED
        if not own.unfinished:
            self.admitted[own.answers.name].remove(own)
            if not self.admitted[own.answers.name]:
                del self.admitted[own.answers.name]

    def _admit(self, new: Arrival, choosable: _Choosable) -> None:
        vocabulary, adapter = self.decoder.native.vocabulary, new.options.get("adapter")
        try:
            requests.check(new.tokens, new.options, vocabulary, self.decoder.native.context)
            request = requests.make_request(self.model, self.config, new.tokens, new.options, vocabulary)
            request.adapter = self._adapter(adapter, choosable)
        except Exception as error:
            return self.refuse(new, error)
        request.streams = new.streams
        request.scores = engine_abi.DRAWN_SCORES if self.has_scores else engine_abi.NO_SCORES
        own = _Admitted(
            self._answers(new), request.answers, None if request.adapter == step.ACTIVE else adapter
        )
        self.admitted.setdefault(new.name, []).append(own)
        own.number = self.engine.submit(request, functools.partial(self._deliver, own))

    def _cancel(self, name: Any) -> None:
        parent, _, child = name.rpartition(CHILD) if isinstance(name, str) else ("", "", "")
        is_child = name not in self.admitted and child.isdecimal()
        for own in self.admitted.get(parent if is_child else name, ()):
            self.engine.cancel(own.number, int(child) + 1 if is_child else -1)

    def _offer_adapters(self, choosable: _Choosable) -> None:
        """The model may have lost one since a request named it."""
        mixes = False
        for own in [own for each in self.admitted.values() for own in each if own.adapter]:
            try:
                self._adapter(own.adapter, choosable)
                mixes = True
            except ValueError as error:
                self.engine.fail(own.number, error)
        names, active = choosable() if mixes else ([], [])
        self.adapters += [name for name in names if name not in self.adapters]
        self.decoder.choose_among(tuple((name, name in active) for name in self.adapters) if names else ())

    def obey(self, commands: Sequence[Command]) -> None:
        choosable = functools.cache(functools.partial(adapters.choosable, self.model))
        for command in commands:
            if isinstance(command, Arrival):
                self._admit(command, choosable)
            else:
                self._cancel(command.name)
        self._offer_adapters(choosable)

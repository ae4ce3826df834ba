"""The engine's outputs, as transformers' continuous batching gives them."""

from __future__ import annotations

import asyncio
import collections
import threading
import time
from collections.abc import Callable
from typing import Any

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ferrule._run.engine import Output
from ferrule._runtime import engine_abi

CHILD = "__child#"


class Results:
    """Each goes to its request's handler, or else waits to be taken."""

    def __init__(self) -> None:
        self._waiting: collections.deque[GenerationOutput] = collections.deque()
        self._handlers: dict[str, tuple[Callable[[Any], None], asyncio.AbstractEventLoop]] = {}
        self._changed = threading.Condition()
        self._is_open = False

    def set_open(self, is_open: bool) -> None:
        """Nobody waits for a result while none can come."""
        with self._changed:
            self._is_open = is_open
            self._changed.notify_all()

    def handle(self, name: str, handler: Callable[[Any], None]) -> None:
        self._handlers[name] = handler, asyncio.get_running_loop()

    def put(self, result: GenerationOutput) -> None:
        find = self._handlers.pop if result.is_finished() else self._handlers.get
        if found := find(result.request_id, None):
            if not found[1].is_closed():
                found[1].call_soon_threadsafe(found[0], result)
            return
        with self._changed:
            self._waiting.append(result)
            self._changed.notify_all()

    def take(self, name: str | None, timeout: float | None) -> GenerationOutput | None:
        def place() -> int | None:
            return next(
                (i for i, result in enumerate(self._waiting) if name in (None, result.request_id)), None
            )

        with self._changed:
            self._changed.wait_for(lambda: place() is not None or not self._is_open, timeout)
            if (index := place()) is None:
                return None
            result = self._waiting[index]
            del self._waiting[index]
            return result


class Answers:
    """Those of one request. The first has its name."""

    def __init__(self, results: Results, name: str, prompt: list[int], **flags: bool) -> None:
        """`flags` are `streams`, `has_times` and `has_scores`."""
        self.results, self.name, self.prompt, self.flags = results, name, prompt, flags
        self.start = time.perf_counter()
        self.made: dict[int, tuple[list[Any], ...]] = collections.defaultdict(lambda: ([], [], []))

    def give(self, answer: int, status: RequestStatus, error: BaseException | None = None) -> None:
        tokens, scores, times = self.made[answer]
        self.results.put(
            GenerationOutput(
                f"{self.name}{CHILD}{answer - 1}" if answer else self.name,
                self.prompt,
                tokens[:],
                scores[:] if self.flags["has_scores"] else [],
                None if error is None else str(error) or repr(error),
                status,
                self.start,
                (self.start, time.perf_counter() if status >= RequestStatus.FINISHED else -1),
                times[:] if self.flags["has_times"] else None,
            )
        )

    def add(self, output: Output) -> None:
        if output.finish == engine_abi.CANCELLED:
            return
        rows = output.scored[:, 0].tolist()
        for left, row in zip(range(len(rows) - 1, -1, -1), rows, strict=True):
            for column, value in zip(self.made[output.answer], row, strict=True):
                column.append(value)
            if self.flags["streams"] and (left or not output.finish):
                self.give(output.answer, RequestStatus.DECODING)
        if output.finish:
            self.give(
                output.answer, RequestStatus.FAILED if output.error else RequestStatus.FINISHED, output.error
            )

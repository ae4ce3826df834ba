"""One thread computes for every model, so that they never compete for the cores."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from ferrule._run.engine import HEARTBEAT

# Writing to a stream takes a core from the model, so with many streams each write carries several tokens.
_SECONDS_A_STREAM, _LONGEST_DELAY = 0.004, 0.05


class Runner:
    """A model's work."""

    seconds = 0.0  # that it has had

    @property
    def is_idle(self) -> bool:
        raise NotImplementedError

    def advance(self) -> None:
        """Does a short piece of it, if there is any."""
        raise NotImplementedError

    def warm(self) -> None:
        raise NotImplementedError


def _deliver(mail: list[tuple[Callable[[Any], None], Any]]) -> None:
    for receive, item in mail:
        receive(item)


class Worker:
    loop: asyncio.AbstractEventLoop | None = None  # the server's, which only the first rank has

    def __init__(self) -> None:
        self._woken = threading.Event()
        self._mail: list[tuple[Callable[[Any], None], Any]] = []
        self._is_urgent, self._sent = False, 0.0

    def wake(self) -> None:
        self._woken.set()

    def post(self, receive: Callable[[Any], None], item: Any, is_urgent: bool = True) -> None:
        """From a runner. `receive` gets the item on the server's thread."""
        self._mail.append((receive, item))
        self._is_urgent |= is_urgent

    def _send(self) -> None:
        now, streams = time.monotonic(), len({receive for receive, _ in self._mail})
        is_due = self._is_urgent or now - self._sent >= min((streams - 1) * _SECONDS_A_STREAM, _LONGEST_DELAY)
        if self._mail and is_due:
            mail, self._mail, self._is_urgent, self._sent = self._mail, [], False, now
            if self.loop and not self.loop.is_closed():
                self.loop.call_soon_threadsafe(_deliver, mail)

    def run(self, runners: Sequence[Runner], goes_on: Callable[[], bool]) -> None:
        """Runners that have work get equal time."""
        floor = 0.0
        while goes_on():
            self._woken.clear()
            if not (busy := [runner for runner in runners if not runner.is_idle]):
                if not self._woken.wait(HEARTBEAT):
                    runners[0].advance()
                continue
            runner, start = min(busy, key=lambda each: each.seconds), time.monotonic()
            floor = max(runner.seconds, floor)  # idle time earns nothing
            runner.advance()
            runner.seconds = floor + time.monotonic() - start
            self._send()

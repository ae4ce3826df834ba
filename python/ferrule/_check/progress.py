"""What the process that runs an operator's cases tells the one that waits for it."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any


@dataclasses.dataclass(frozen=True)
class Place:
    """Where it is, in case it crashes or hangs there."""

    case: str = "0"
    tier: str = ""
    names: str = ""
    condition: str = ""  # such as "with NaN in x"
    running: str = "kernel"
    if_crash: str = ""
    if_hang: str = ""  # what is then not covered, where a right kernel may take that long


class Progress:
    """Each message is a kind and a value: "at" a Place, a "finding", a "gap" in what was covered, "ran" or
    "refused"."""

    def __init__(self, send: Callable[[tuple[str, Any]], None] = lambda message: None) -> None:
        self.send, self.place = send, Place()
        self.covered: set[Any] = set()
        self.seconds = {"kernel": 0.0, "reference": 0.0}  # of the latest call of each

    def at(self, condition: str = "", if_crash: str = "", if_hang: str = "", **changes: str) -> None:
        self._move(condition=condition, if_crash=if_crash, if_hang=if_hang, **changes)

    def _move(self, **changes: str) -> None:
        if (place := dataclasses.replace(self.place, **changes)) != self.place:
            self.place = place
            self.send(("at", place))

    @contextlib.contextmanager
    def running(self, who: str) -> Iterator[None]:
        outer, start, used = self.place.running, time.perf_counter(), time.process_time()
        self._move(running=who)
        try:
            yield
        finally:
            # On a busy machine the clock says too much, and with many threads the processor does.
            self.seconds[who] = min(time.perf_counter() - start, time.process_time() - used)
            self._move(running=outer)

    def covers(self, *things: Any) -> None:
        self.covered.update(things)

    def gap(self, text: str) -> None:
        self.send(("gap", text))

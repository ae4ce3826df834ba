"""Ends a stream of text just before a stop sequence."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any


class _Cut:
    """Takes what a streamer writes, and holds back what may be the start of a stop sequence."""

    def __init__(self, stops: Sequence[str], streamer: Any) -> None:
        self.stops, self.streamer, self.held, self.has_ended, self.count = stops, streamer, "", False, 0
        self.queue: asyncio.Queue[Any] = asyncio.Queue()

    def _flush(self, count: int) -> None:
        if count:
            self.queue.put_nowait(self.held[:count])
        self.held = self.held[count:]

    def put_nowait(self, item: Any) -> None:
        if self.has_ended:
            self.streamer.total_tokens = self.count
        elif type(item) is not str:
            self._flush(len(self.held))
            self.queue.put_nowait(item)
        else:
            self.held += item
            found = [place for stop in self.stops if (place := self.held.find(stop)) >= 0]
            starts = (
                i for i in range(len(self.held)) if any(stop.startswith(self.held[i:]) for stop in self.stops)
            )
            self._flush(min(found) if found else next(starts, len(self.held)))
            if found:
                self.has_ended, self.count = True, self.streamer.total_tokens
                self.queue.put_nowait(None)
                self.streamer.cancel()


def stop_at(stops: Sequence[str], queue: asyncio.Queue[Any], streamer: Any) -> asyncio.Queue[Any]:
    """Gives the queue to read in place of the streamer's own, which nothing has been read from."""
    cut = _Cut(stops, streamer)
    while not queue.empty():
        cut.put_nowait(queue.get_nowait())
    vars(queue)["put_nowait"] = cut.put_nowait
    return cut.queue

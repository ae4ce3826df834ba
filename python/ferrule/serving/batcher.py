"""Runs the texts of concurrent requests through an encoder together."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import functools

import numpy

from ferrule._run.encoding import Encoder, Item
from ferrule._run.native import Array
from ferrule.serving.worker import Runner, Worker

_ROUND_TOKENS = 2048


@dataclasses.dataclass(eq=False)
class _Job:
    items: list[Item]
    waiting: list[int]  # by length, so that neighbours can share a batch
    rows: Array
    future: asyncio.Future[None]


def _finish(future: asyncio.Future[None], error: Exception | None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(None)


class Batcher(Runner):
    def __init__(self, worker: Worker, encoder: Encoder) -> None:
        self.worker, self.encoder, self._jobs = worker, encoder, collections.deque[_Job]()

    async def __call__(self, items: list[Item]) -> Array:
        rows = numpy.zeros((len(items), *self.encoder.settings["shape"]), numpy.float32)
        if items:
            order = sorted(range(len(items)), key=lambda index: len(items[index].ids))
            self._jobs.append(job := _Job(items, order, rows, asyncio.get_running_loop().create_future()))
            self.worker.wake()
            await job.future
        return rows

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def _round(self) -> dict[_Job, list[int]]:
        """Requests take turns, so that a small one never waits for all of a large one."""
        taken, room, share = dict[_Job, list[int]](), _ROUND_TOKENS, _ROUND_TOKENS / max(len(self._jobs), 1)
        while self._jobs and room > 0:
            job, least = self._jobs.popleft(), room - share
            while job.waiting and room > least and not job.future.cancelled():
                taken.setdefault(job, []).append(index := job.waiting.pop())
                room -= len(job.items[index].ids)
        return taken

    def _run(self, taken: dict[_Job, list[int]]) -> None:
        places = [(job, index) for job, indices in taken.items() for index in indices]
        try:
            rows = self.encoder([job.items[index] for job, index in places])
        except Exception as error:
            for job, indices in taken.items():
                if len(taken) > 1:  # to find the one whose fault it is
                    self._run({job: indices})
                else:
                    self.worker.post(functools.partial(_finish, job.future), error)
            return
        for (job, index), row in zip(places, rows, strict=True):
            job.rows[index] = row
        for job in taken:
            if job.waiting:
                self._jobs.append(job)
            else:
                self.worker.post(functools.partial(_finish, job.future), None)

    def advance(self) -> None:
        self._run(self._round())

    def warm(self) -> None:
        self.encoder(self.encoder.tokenize(["a", "a a"], False, "texts"))

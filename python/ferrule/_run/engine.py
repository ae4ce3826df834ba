"""The engine, for Python's threads to share."""

from __future__ import annotations

import collections
import contextlib
import ctypes as c
import dataclasses
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from ferrule._runtime import abi, engine_abi
from ferrule._runtime.callbacks import Callback
from ferrule._runtime.engine_abi import lib

Array = numpy.ndarray[Any, Any]
_TOKEN, _BIAS = numpy.dtype(engine_abi.Token), numpy.dtype(engine_abi.Bias)
HEARTBEAT = 1.0  # seconds between an idle first rank's messages, so that the others' wait never times out
_LOOK_AGAIN = 0.002  # seconds after which a waiting thread sees whether it must drive the engine itself


def array_at(address: int, dtype: Any, *shape: int) -> Array:
    """A view of C's memory."""
    size = numpy.dtype(dtype).itemsize * int(numpy.prod(shape))
    return numpy.ndarray(shape, dtype, (c.c_char * size).from_address(address or 1))


@dataclasses.dataclass
class Request:
    """As fr_request, in engine.h."""

    prompt: Sequence[int]
    max_new_tokens: int
    min_new_tokens: int = 0
    stop_tokens: Sequence[int] = ()
    answers: int = 1
    adapter: int = 0
    streams: bool = False
    biases: Mapping[int, float] = dataclasses.field(default_factory=dict)
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    no_repeat_ngram_size: int = 0
    not_first: Sequence[int] = ()
    choose: Callable[[engine_abi.Choice], None] | None = None
    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    top_k: int = 0
    seed: int = 0
    scores: int = engine_abi.NO_SCORES
    alternatives: int = 0
    scores_prompt: bool = False
    pages: Sequence[int] = ()
    held: int = 0
    state: int = 0
    answered: int = 0


class Output(NamedTuple):
    answer: int
    scored: Array  # of token, log_probability and time: [tokens, 1 + alternatives]
    shared: int
    finish: int
    error: BaseException | None
    state: int = -1

    @property
    def tokens(self) -> list[int]:
        return self.scored["token"][:, 0].tolist()


class Decoder:
    """A model's step, and what must happen around each run of the engine."""

    native: engine_abi.Decoder
    host: int

    def has_changed(self, has_arrivals: bool) -> bool:
        """Before each run: whether the model may be another than at the last."""
        return False

    def after_run(self) -> None:
        """Raises what interrupted it."""

    def take_error(self) -> BaseException | None:
        """Of the latest step that failed in Python."""
        return None


@dataclasses.dataclass
class _Entry:
    request: Request
    deliver: Callable[[Output], None]
    unfinished: set[int]
    choose: Callback | None

    def fail(self, error: BaseException) -> None:
        while self.unfinished:
            nothing = numpy.zeros((0, 1 + self.request.alternatives), _TOKEN)
            self.deliver(Output(self.unfinished.pop(), nothing, 0, engine_abi.FAILED, error))


def _add(ctx: abi.Context, engine: int, number: int, entry: _Entry) -> None:
    fields = dict(vars(entry.request))
    lists = {
        name: numpy.array(fields[name], numpy.int64)
        for name in ("prompt", "stop_tokens", "not_first", "pages")
    }
    lists["biases"] = numpy.array([*fields["biases"].items()], _BIAS)
    fields |= {name: abi.List(array.ctypes.data, len(array)) for name, array in lists.items()}
    fields |= {name: min(fields[name], 1 << 62) for name in ("max_new_tokens", "min_new_tokens", "top_k")}
    fields |= {
        "seed": fields["seed"] % 2**64,
        "choose": entry.choose and c.cast(entry.choose.native, c.c_void_p),
    }
    # In C a top_p of 0 is none, and a temperature that rounds to 0 is as greedy as it should be.
    fields["top_p"] = max(fields["top_p"], 1e-30)
    ctx.check(lib.fr_engine_add(ctx, engine, c.byref(engine_abi.Request(id=number, **fields))), ValueError)


class Engine:
    def __init__(self, decoder: Decoder, draft: Decoder | None = None, **options: int) -> None:
        """`options` are those of fr_engine_options."""
        self.decoder, self._decoders = decoder, [decoder, *([draft] if draft else [])]
        chosen = engine_abi.Options(draft=draft and c.addressof(draft.native), **options)
        with abi.context() as ctx:
            self._native = lib.fr_engine_new(ctx, c.byref(decoder.native), c.byref(chosen))
            ctx.check(not self._native, ValueError)
        weakref.finalize(self, lib.fr_engine_free, self._native).atexit = False
        self._numbers, self._entries = itertools.count(), dict[int, _Entry]()
        self._arrivals: collections.deque[tuple[int, _Entry | int]] = collections.deque()  # or cancellations
        self._lock = threading.Lock()
        self.counts = lib.fr_engine_count(self._native)

    def submit(self, request: Request, deliver: Callable[[Output], None]) -> int:
        """`deliver` runs on whichever thread drives the engine. A bad request fails with a ValueError."""
        choose = request.choose and Callback(engine_abi.Choice, request.choose)
        self._arrivals.append(
            (number := next(self._numbers), _Entry(request, deliver, {*range(request.answers)}, choose))
        )
        self.wake()
        return number

    def cancel(self, number: int, answer: int = -1) -> None:
        self._arrivals.append((number, answer))
        self.wake()

    def wake(self) -> None:
        if self._lock.locked():
            lib.fr_engine_wake(self._native)

    @property
    def is_idle(self) -> bool:
        return not (self._entries or self._arrivals)

    def forget_prefixes(self) -> None:
        with self._lock:
            lib.fr_engine_forget_prefixes(self._native)

    def fail(self, number: int, error: BaseException) -> None:
        """No thread may be driving the engine, other than the caller."""
        lib.fr_engine_cancel(self._native, number, -1)
        arrived = (entry for own, entry in [*self._arrivals] if own == number and isinstance(entry, _Entry))
        if entry := self._entries.pop(number, None) or next(arrived, None):
            entry.fail(error)

    def abandon(self, error: BaseException) -> None:
        """Fails every request."""
        for number in [*self._entries]:
            self.fail(number, error)
        for _, entry in [*self._arrivals]:
            if isinstance(entry, _Entry):
                entry.fail(error)

    @contextlib.contextmanager
    def _losing_nothing(self) -> Iterator[None]:
        """Ctrl-C may come between C's giving some tokens and their delivery."""
        try:
            yield
        except BaseException as error:
            self.abandon(RuntimeError(f"the engine was stopped by {error!r}"))
            raise

    def _take_arrivals(self) -> None:
        while self._arrivals:
            number, entry = self._arrivals[0]
            if isinstance(entry, int):
                lib.fr_engine_cancel(self._native, number, entry)
            elif entry.unfinished:
                self._entries[number] = entry
                try:
                    with abi.context() as ctx:
                        _add(ctx, self._native, number, entry)
                except (ValueError, OverflowError) as error:
                    self._entries.pop(number).fail(ValueError(str(error)))
            self._arrivals.popleft()

    def _error_of(self, entry: _Entry, message: str) -> BaseException:
        """Python's own, if that was the cause. A step's may be another request's."""
        if entry.choose and (error := entry.choose.take_error()):
            return error
        error = self.decoder.take_error()
        return error if error and str(error).startswith(message[:100]) else RuntimeError(message)

    def _deliver(self) -> None:
        out = engine_abi.Output()
        while lib.fr_engine_next(self._native, c.byref(out)):
            if not (entry := self._entries.get(out.id)):
                continue
            error = (
                self._error_of(entry, out.error.decode(errors="replace"))
                if out.finish == engine_abi.FAILED
                else None
            )
            if out.finish:
                entry.unfinished.remove(out.answer)
            if not entry.unfinished:
                del self._entries[out.id]
            scored = array_at(out.tokens, _TOKEN, out.count, 1 + entry.request.alternatives).copy()
            entry.deliver(Output(out.answer, scored, out.shared, out.finish, error, out.state))

    def _advance(self) -> None:
        has_arrivals = bool(self._arrivals)
        has_changed, *_ = (decoder.has_changed(has_arrivals) for decoder in self._decoders)
        if has_changed:
            lib.fr_engine_forget_prefixes(self._native)
        if has_arrivals:
            with self._losing_nothing():
                self._take_arrivals()
        with abi.context(self.decoder.host) as ctx:
            failed = lib.fr_engine_run(ctx, self._native)
            for decoder in self._decoders:
                decoder.after_run()
            ctx.check(failed)
        self.counts = lib.fr_engine_count(self._native)
        with self._losing_nothing():
            self._deliver()

    def advance(self) -> None:
        """Runs until there is something to deliver, or a request arrives, or 50 ms have passed."""
        with self._lock:
            self._advance()

    def outputs(self, requests: Sequence[Request]) -> Generator[tuple[int, Output], None, None]:
        """Each with its request's place. A failure raises. The threads that wait here take turns to drive the
        engine, so their requests share its batches."""
        news: queue.SimpleQueue[tuple[int, Output]] = queue.SimpleQueue()
        numbers: list[int] = []
        left = sum(request.answers for request in requests)
        try:
            for place, request in enumerate(requests):
                numbers.append(self.submit(request, lambda output, place=place: news.put((place, output))))  # type: ignore[misc]
            while left:
                if news.empty() and not self._lock.locked():
                    with self._lock:
                        if news.empty():
                            self._advance()
                    continue
                try:
                    place, output = news.get(timeout=_LOOK_AGAIN)
                except queue.Empty:
                    continue
                if output.error:
                    raise output.error
                left -= output.finish != engine_abi.UNFINISHED
                yield place, output
        finally:
            while left and numbers:
                self.cancel(numbers.pop())

"""A function that traces itself, and from then on runs as a program wherever one of its traces applies."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture import guard, tracer
from ferrule._capture.arguments import Arguments, Count, Template
from ferrule._capture.graph import Abandon, Node, Unfit, Unsupported, map_leaves
from ferrule._capture.guard import Guard
from ferrule._capture.record import ARGUMENTS
from ferrule._capture.recorder import Recorder
from ferrule._capture.replay import Replay
from ferrule._capture.store import Shelf
from ferrule._capture.traced_int import settle, traced
from ferrule._capture.tracer import Tracer
from ferrule._runtime.abi import lib
from ferrule._torch import private

MOST_REPLAYS = 16
# A trace that made more elements than this is not run twice at once; a later call may be smaller.
_LONG_TRACE = 1 << 25
# Traces that are free, before each more must be earned by twice as many calls as the last.
_FREE_TRACES, _LONGEST_WAIT = 12, 1 << 12
_MOST_FAILURES = 5
_log = logging.getLogger("ferrule")


def _rounds_coarsely(node: Node) -> bool:
    """After a 16-bit value, an int8 cache or a weight with 8-bit inputs, a last bit's difference grows."""
    is_small = (node.kind, node.dtype) in (("state", torch.int8), ("weight", torch.uint8))
    return is_small or node.dtype in (torch.bfloat16, torch.float16)


def _agree(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    if got.is_complex():
        got, wanted = (torch.view_as_real(t.resolve_conj()) for t in (got, wanted))
    got, wanted = got.float(), wanted.float()
    # PyTorch lets a NaN that a mask hides spread.
    counted = wanted.isfinite() & (wanted.abs() < 1e18)
    return bool((got - wanted).where(counted, 0).norm() <= tolerance * wanted.where(counted, 0).norm() + 1e-6)


def _run(replay: Replay, arguments: Arguments) -> Any:
    try:
        return replay.run(arguments)
    except RuntimeError as error:
        if replay.has_effects or lib.fr_has_hooks():
            raise
        # So that a bad input, such as an index, raises what the module's callers expect.
        raise Unfit(f"its program raised {error}") from None


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A collection would run others' code within the trace, and find little."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


@dataclasses.dataclass
class _Failure:
    reason: str
    count: int
    wait: int  # calls until the next try
    guard: Guard | None = None  # if it stops holding, the reason may have gone


class Captured:
    def __init__(self) -> None:
        self.replays: dict[Hashable, list[Replay]] = {}
        self.latest: Replay | str | None = None  # what served the latest call, or why nothing did
        self.failures: dict[Hashable, _Failure] = {}
        self.traces, self.wait = 0.0, 0
        self.has_put_off = False
        self.lock = threading.Lock()

    def __reduce__(self) -> Any:
        return Captured, ()

    def __call__(
        self,
        module: nn.Module | None,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """`module` has all the state that `function` reads, other than its arguments and globals."""
        if tracer.current():
            return function(*args, **kwargs)
        try:
            if private.is_anything_watching():
                raise Unfit("autocast, a mode or a transform is on")
            arguments = Arguments(args, kwargs)
            for replay in self.replays.get(arguments.key, ()):
                if outcome := _run(replay, arguments):
                    self._used(arguments.key, replay)
                    return replay.finish(arguments, *outcome)
            if arguments.need_gradients([*module.parameters()] if module and torch.is_grad_enabled() else []):
                raise Unfit("it needs gradients")
            self._wait_for_turn(arguments.key)
        except Unfit as reason:
            self._note(str(reason))
        else:
            try:
                with _without_collections():
                    return self._load_or_trace(module, function, arguments, args, kwargs)
            finally:
                guard.doubt()
                self.lock.release()
        try:
            return function(*args, **kwargs)
        finally:
            guard.doubt()

    def _note(self, reason: str) -> None:
        if self.latest != reason:
            _log.debug("running the module's own code, since %s", reason)
        self.latest = reason

    def _fail(self, key: Hashable, reason: str, weight: int = 1) -> None:
        """A first failure may be only a module that sets itself up. After each later one it waits longer."""
        self._note(reason)
        count = min(self.failures.pop(key, _Failure("", 0, 0)).count + weight, _MOST_FAILURES)
        self.failures[key] = _Failure(reason, count, 0 if count == 1 else 8**count)
        if len(self.failures) > MOST_REPLAYS:
            del self.failures[next(iter(self.failures))]

    def _used(self, key: Hashable, replay: Replay) -> None:
        if self.latest is not replay:
            self.latest = replay
            self.replays[key] = [
                replay,
                *(other for other in self.replays.get(key, ()) if other is not replay),
            ]
        self.traces = max(self.traces - 0.02, 0)

    def _wait_for_turn(self, key: Hashable) -> None:
        failure = self.failures.get(key)
        if failure and failure.wait > 0 and (failure.guard is None or failure.guard.holds()):
            failure.wait -= 1
            raise Unfit(failure.reason)
        if self.wait > 0:
            self.wait -= 1
            raise Unfit("its calls keep changing")
        if sys.getprofile() or not self.lock.acquire(blocking=False):
            raise Unfit("a profiler is on, or another thread is tracing it")
        self.traces += 1
        self.wait = int(min(2 ** min(self.traces - _FREE_TRACES, 20), _LONGEST_WAIT))

    def _keep(self, key: Hashable, replay: Replay) -> None:
        self.failures.pop(key, None)
        self._used(key, replay)
        del self.replays[key][MOST_REPLAYS // 2 :]
        while sum(map(len, self.replays.values())) > MOST_REPLAYS:
            del self.replays[next(other for other in self.replays if other != key)]

    def _load_or_trace(
        self,
        module: nn.Module | None,
        function: Callable[..., Any],
        arguments: Arguments,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        kinds = dict.fromkeys(map(type, arguments.objects + arguments.parts))
        try:
            shelf = Shelf(functools.partial(Guard, module, kinds), arguments.key)
        except Unfit as reason:
            self._fail(arguments.key, str(reason))
            return function(*args, **kwargs)
        for record, watcher in shelf.records():
            replay = Replay(record, watcher)
            try:
                outcome = _run(replay, arguments)
            except Unfit as reason:
                self._note(str(reason))
                break
            if outcome:
                self._keep(arguments.key, replay)
                return replay.finish(arguments, *outcome)
        else:
            return self._trace(shelf, function, arguments, args, kwargs)
        return function(*args, **kwargs)

    def _trace(
        self,
        shelf: Shelf,
        function: Callable[..., Any],
        arguments: Arguments,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        trace, watcher, undo = Recorder(arguments.parts), shelf.guard, arguments.undoer()
        inputs = [
            trace.add_input(t, "input", ARGUMENTS, range(t.ndim * (type(t) is nn.Parameter)))
            for t in arguments.tensors
        ]
        counts = [trace.sizes.symbol(count, ARGUMENTS) for count in arguments.counts]
        symbols = iter(counts)
        given = (
            map_leaves(
                lambda v: traced(trace.sizes, next(symbols)) if type(v) is Count else v, (args, kwargs)
            )
            if counts
            else (args, kwargs)
        )

        def again(reason: str) -> Any:
            """From the start, with no tracer. The cache's length has not changed."""
            self._fail(arguments.key, reason)
            undo()
            return function(*args, **kwargs)

        def as_traced(reason: str) -> Any:
            self._fail(arguments.key, reason)
            self.failures[arguments.key].guard = watcher if watcher.holds() else None
            for access in trace.commits:
                access.function(arguments.parts[access.part], *map_leaves(trace.example, access.arguments))
            return result

        failure = ""
        try:
            with trace.recording(), watcher.observing():
                result = function(*given[0], **given[1])
        except BaseException as error:  # if the fault is the call's own, it comes again
            failure = str(error) if isinstance(error, Abandon) else f"tracing raised {error!r}"
            if trace.wrote_outside or not isinstance(error, Abandon | Exception):
                settle(trace.sizes)
                self._fail(arguments.key, failure, _MOST_FAILURES * trace.wrote_outside)
                if isinstance(error, Abandon):
                    raise RuntimeError(
                        f"the call could not be traced, since {failure}; a second call will run its own code"
                    ) from None
                raise
        del given
        if failure:
            settle(trace.sizes)
            watcher.restore()
            torch.set_rng_state(trace.random_state)
            return again(failure)
        try:
            template = Template(result, arguments)
        except Unfit as reason:
            settle(trace.sizes)
            return as_traced(str(reason))
        wanted, after = template.tensors, [table.copy() for table in arguments.tables]
        if template.sizes:
            result = template.fill(wanted, [*map(trace.sizes.example, template.sizes)], arguments)
        settle(trace.sizes)
        try:
            self._check(trace, watcher, template, arguments, Arguments(args, kwargs))
            record = trace.record(inputs, counts, after, template)
            replay = Replay(record, watcher)
        except (Unfit, Unsupported) as reason:
            return as_traced(str(reason))
        tolerance = 0.2 if any(map(_rounds_coarsely, trace.graph.nodes)) else 0.01
        try:
            outcome = replay.run(arguments)
            problem = (
                ""
                if outcome and all(_agree(*pair, tolerance) for pair in zip(outcome[0], wanted, strict=True))
                else "gave another result"
            )
        except RuntimeError as error:
            problem = f"raised {error}"
        if problem and not watcher.holds():  # another thread, or a finalizer, has just changed something
            return again(f"{watcher.difference()} changed")
        if problem:
            warnings.warn(
                f"Ferrule's program {problem}, so the module's own code runs instead. Please report this.",
                stacklevel=1,
            )
            self._fail(arguments.key, problem, _MOST_FAILURES)
            return again(f"its program {problem}")
        assert outcome
        if not replay.has_effects:  # ranks must not differ in whether they trace
            shelf.save(record)
        replay.effects = None
        self._keep(arguments.key, replay)
        return replay.finish(arguments, *outcome)

    def _check(
        self, trace: Tracer, watcher: Guard, template: Template, arguments: Arguments, again: Arguments
    ) -> None:
        """Raises Unfit unless replaying the trace would do all that the call did."""
        if watcher.obstacle:
            raise Unfit(watcher.obstacle)
        trace.finish(template.tensors)
        watcher.checked = None
        if not watcher.holds():
            raise Unfit(f"it changes {watcher.difference()}")
        if any(tensor.requires_grad for tensor in template.tensors):
            raise Unfit("it needs gradients")
        if list(map(id, again.tensors)) != list(map(id, arguments.tensors)) or again.form != arguments.form:
            raise Unfit("it changes an argument")
        if trace.elements > _LONG_TRACE and not self.has_put_off:
            self.has_put_off = True
            raise Unfit("its first call was a long one")

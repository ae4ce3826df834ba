"""A function that traces itself, and from then on runs as a program wherever one of its traces applies."""

from __future__ import annotations

import dataclasses
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture import guard, tracer
from ferrule._capture.arguments import Arguments, Count, Template
from ferrule._capture.graph import Unfit, Unsupported, map_leaves
from ferrule._capture.guard import Guard
from ferrule._capture.replay import Replay
from ferrule._capture.traced_int import traced
from ferrule._capture.tracer import ARGUMENTS, Abandon, Tracer
from ferrule._torch import private

MOST_REPLAYS = 16
# A trace that made more elements than this is not run twice at once; a later call may be smaller.
_LONG_TRACE = 1 << 25
# Traces that are free, before each more must be earned by twice as many calls as the last.
_FREE_TRACES, _LONGEST_WAIT = 12, 1 << 12
_MOST_FAILURES = 5
_log = logging.getLogger("ferrule")


def _agree(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    if got.is_complex():
        return _agree(*(torch.view_as_real(t.resolve_conj()) for t in (got, wanted)), tolerance)
    got, wanted = got.float(), wanted.float()
    # PyTorch lets a NaN that a mask hides spread.
    counted = wanted.isfinite() & (wanted.abs() < 1e18)
    return bool((got - wanted).where(counted, 0).norm() <= tolerance * wanted.where(counted, 0).norm() + 1e-6)


@dataclasses.dataclass
class _Failure:
    reason: str
    count: int
    wait: int  # calls until the next try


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

    def __call__(self, module: nn.Module | None, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`module` has all the state that `function` reads, other than its arguments and globals."""
        if tracer.current():
            return function(*args, **kwargs)
        try:
            if private.is_anything_watching():
                raise Unfit("autocast, a mode or a transform is on")
            arguments = Arguments(args, kwargs)
            for replay in self.replays.get(arguments.key, ()):
                outcome = replay.run(arguments)
                if outcome:
                    self._used(arguments.key, replay)
                    return replay.finish(arguments, *outcome)
            if arguments.need_gradients([*module.parameters()] if module and torch.is_grad_enabled() else []):
                raise Unfit("it needs gradients")
            watcher = self._start_trace(module, arguments.key)
        except Unfit as reason:
            self._note(str(reason))
        else:
            try:
                return self._trace(watcher, function, arguments, args, kwargs)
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
        """A first failure may be only a module that sets itself up. Each later one is tried again more rarely."""
        self._note(reason)
        count = min(self.failures.pop(key, _Failure("", 0, 0)).count + weight, _MOST_FAILURES)
        self.failures[key] = _Failure(reason, count, 0 if count == 1 else 8**count)
        if len(self.failures) > MOST_REPLAYS:
            del self.failures[next(iter(self.failures))]

    def _used(self, key: Hashable, replay: Replay) -> None:
        if self.latest is not replay:
            self.latest = replay
            self.replays[key] = [replay, *(other for other in self.replays.get(key, ()) if other is not replay)]
        self.traces = max(self.traces - 0.02, 0)

    def _start_trace(self, module: nn.Module | None, key: Hashable) -> Guard:
        failure = self.failures.get(key)
        if failure and failure.wait > 0:
            failure.wait -= 1
            raise Unfit(failure.reason)
        if self.wait > 0:
            self.wait -= 1
            raise Unfit("its calls keep changing")
        if sys.getprofile() or not self.lock.acquire(blocking=False):
            raise Unfit("a profiler is on, or another thread is tracing it")
        self.traces += 1
        self.wait = int(min(2 ** min(self.traces - _FREE_TRACES, 20), _LONGEST_WAIT))
        try:
            return Guard(module)
        except Unfit as reason:
            self._fail(key, str(reason))
            self.lock.release()
            raise

    def _trace(self, watcher: Guard, function: Callable[..., Any], arguments: Arguments, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        trace, undo = Tracer(arguments.parts), arguments.undoer()
        inputs = [trace.add_input(t, "input", ARGUMENTS, range(t.ndim * (type(t) is nn.Parameter))) for t in arguments.tensors]
        counts = [trace.sizes.symbol(count, ARGUMENTS) for count in arguments.counts]
        symbols = iter(counts)
        given = map_leaves(lambda v: traced(trace.sizes, next(symbols)) if type(v) is Count else v, (args, kwargs)) if counts else (args, kwargs)

        def again(reason: str) -> Any:
            """From the start, with no tracer. The cache's length has not changed."""
            self._fail(arguments.key, reason)
            undo()
            return function(*args, **kwargs)

        try:
            with trace.recording(), watcher.observing():
                result = function(*given[0], **given[1])
            template = Template(result, arguments)
        except (Abandon, Exception) as error:  # if the fault is the call's own, it comes again
            _log.debug("the trace failed", exc_info=not isinstance(error, Abandon | Unfit))
            failure = str(error) if isinstance(error, Abandon | Unfit) else f"tracing raised {error!r}"
        else:
            failure = ""
        if failure:
            return again(failure)
        wanted, sizes = template.tensors, [size.example for size in template.sizes]
        after = [table.copy() for table in arguments.tables]
        try:
            self._check(trace, watcher, template, arguments, Arguments(args, kwargs))
            replay = Replay(trace, watcher, template, inputs, counts, after)
        except (Unfit, Unsupported) as reason:
            self._fail(arguments.key, str(reason))
            for access in trace.commits:
                access.function(arguments.parts[access.part], *map_leaves(trace.example, access.arguments))
            return template.fill(wanted, sizes, arguments) if sizes else result
        del result
        tolerance = 0.2 if any(node.dtype in (torch.bfloat16, torch.float16) or node.kind == "state" and node.dtype == torch.int8 for node in trace.graph.nodes) else 0.01
        try:
            outcome = replay.run(arguments)
            problem = "" if outcome and all(_agree(*pair, tolerance) for pair in zip(outcome[0], wanted, strict=True)) else "gave another result"
        except RuntimeError as error:
            problem = f"raised {error}"
        if problem and not watcher.holds():  # another thread, or a finalizer, has just changed something
            return again(f"{watcher.difference()} changed")
        if problem:
            warnings.warn(f"Ferrule's program {problem}, so the module's own code runs instead. Please report this.", stacklevel=1)
            self._fail(arguments.key, problem, _MOST_FAILURES)
            return again(f"its program {problem}")
        assert outcome
        replay.effects = None
        self.failures.pop(arguments.key, None)
        self._used(arguments.key, replay)
        del self.replays[arguments.key][MOST_REPLAYS // 2 :]
        while sum(map(len, self.replays.values())) > MOST_REPLAYS:
            del self.replays[next(key for key in self.replays if key != arguments.key)]
        return replay.finish(arguments, *outcome)

    def _check(self, trace: Tracer, watcher: Guard, template: Template, arguments: Arguments, again: Arguments) -> None:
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

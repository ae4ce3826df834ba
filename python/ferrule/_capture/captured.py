"""A function that traces itself, and from then on runs as a program wherever one of its traces applies."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ferrule._capture import tracer, verification
from ferrule._capture.arguments import Arguments
from ferrule._capture.attempt import Attempt
from ferrule._capture.guard import Guard
from ferrule._capture.nodes import Abandon, Unfit, Unsupported
from ferrule._capture.partition import partition
from ferrule._capture.replay import Replay
from ferrule._capture.schedule import schedule
from ferrule._capture.store import Store
from ferrule._capture.traced_int import make_plain
from ferrule._runtime.abi import lib
from ferrule._torch import private

MOST_REPLAYS = 16
# Traces that are free, before each more must be earned by twice as many calls as the last.
_FREE_TRACES, _LONGEST_WAIT = 12, 1 << 12
_MOST_FAILURES = 5
_log = logging.getLogger("ferrule")


class _Raised(Unfit):
    pass


def _run(replay: Replay, arguments: Arguments) -> Any:
    try:
        return replay.run(arguments)
    except Exception as error:
        if replay.has_effects or lib.fr_has_hooks():
            raise
        # So that a bad input, such as an index, raises what the module's callers expect, or is caught.
        raise _Raised(f"its program raised {error}") from None


def _report(problem: str) -> None:
    warnings.warn(
        f"Ferrule's program {problem}, so the module's own code runs instead. Please report this.",
        stacklevel=1,
    )


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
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
        if trace := tracer.current():
            trace.give_up("it calls a function that has programs of its own")
            return function(*args, **kwargs)
        suspect = None
        try:
            if private.is_anything_watching():
                raise Unfit("autocast, a mode or a transform is on")
            arguments = Arguments(args, kwargs)
            for replay in self.replays.get(arguments.key, ()):
                suspect = replay
                if outcome := _run(replay, arguments):
                    self._used(arguments.key, replay)
                    return replay.finish(arguments, *outcome)
            if arguments.need_gradients([*module.parameters()] if module and torch.is_grad_enabled() else []):
                raise Unfit("it needs gradients")
            self._wait_for_turn(arguments.key)
        except Unfit as reason:
            self._note(str(reason))
            is_fault = type(reason) is _Raised and suspect is not None and not suspect.may_catch
        else:
            try:
                with without_collections():
                    return self._load_or_trace(module, function, arguments, args, kwargs)
            finally:
                self.lock.release()
        result = function(*args, **kwargs)
        if is_fault:
            _report(str(self.latest).removeprefix("its program "))
        return result

    def replay_for(self, arguments: Arguments) -> Replay | None:
        """The first that would try such a call, which is the one that served it last."""
        return next(
            (replay for replay in self.replays.get(arguments.key, ()) if replay.bind(arguments)), None
        )

    def _note(self, reason: str) -> None:
        if self.latest != reason:
            _log.debug("running the module's own code, since %s", reason)
        self.latest = reason

    def _fail(self, key: Hashable, reason: str, guard: Guard, weight: int = 1) -> None:
        """A first failure may be only a module that sets itself up. After each later one it waits longer."""
        self._note(reason)
        count = min(self.failures.pop(key, _Failure("", 0, 0)).count + weight, _MOST_FAILURES)
        self.failures[key] = _Failure(
            reason, count, 0 if count == 1 else 8**count, guard if guard.holds() else None
        )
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
        if not self.lock.acquire(blocking=False):
            raise Unfit("another thread is tracing it")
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
        store = Store(functools.partial(Guard, module, [function, *arguments.classes()]), arguments.key)
        if obstacle := store.guard.obstacle:
            store.guard.close()
            self._fail(arguments.key, obstacle, store.guard)
            return function(*args, **kwargs)
        for replay in store.replays():
            try:
                outcome = _run(replay, arguments)
            except Unfit as reason:
                self._note(str(reason))
                break
            if outcome:
                self._keep(arguments.key, replay)
                return replay.finish(arguments, *outcome)
        else:
            return self._trace(store, function, Attempt(store.guard, arguments, args, kwargs))
        return function(*args, **kwargs)

    def _run_traced(self, attempt: Attempt, function: Callable[..., Any]) -> str:
        """Gives the reason if the call must start again, with no tracer."""
        try:
            attempt.run(function)
        except BaseException as error:  # if the fault is the call's own, it comes again
            failure = str(error) if isinstance(error, Abandon) else f"tracing raised {error!r}"
            make_plain(attempt.trace.sizes)
            if isinstance(error, Abandon | Exception) and attempt.can_restart():
                attempt.guard.facts.restore()
                return failure
            self._fail(
                attempt.arguments.key, failure, attempt.guard, _MOST_FAILURES * isinstance(error, Abandon)
            )
            if isinstance(error, Abandon):
                raise RuntimeError(
                    f"the call could not be traced, since {failure}; a second call will run its own code"
                ) from None
            raise
        return ""

    def _trace(self, store: Store, function: Callable[..., Any], attempt: Attempt) -> Any:
        key, guard = attempt.arguments.key, attempt.guard

        def again(reason: str, weight: int = 1) -> Any:
            """From the start, with no tracer. The cache's length has not changed."""
            self._fail(key, reason, guard, weight)
            attempt.undo()
            return function(*attempt.given[0], **attempt.given[1])

        if failure := self._run_traced(attempt, function):
            return again(failure)
        try:
            attempt.describe_result()
            attempt.check()
            trace = attempt.record()
            segments = partition(trace)
            steps = schedule(trace, segments)
            replay = Replay(steps, guard)
        except (Unfit, Unsupported) as reason:
            self._fail(key, str(reason), guard)
            return attempt.own_result()
        try:
            outcome = verification.verify(
                trace, segments, replay, attempt.arguments, attempt.contents.tensors
            )
        except verification.Imprecise:
            return again("its result depends too much on rounding")  # which may be only for these values
        except Unfit as reason:
            problem = str(reason)
        else:
            if not replay.has_effects:  # ranks must not differ in whether they trace
                store.save(steps, [node.detail for node in trace.graph.folded])
            replay.effects = None
            self._keep(key, replay)
            return replay.finish(attempt.arguments, *outcome)
        if not guard.holds():  # another thread, or a finalizer, has just changed something
            return again(f"{guard.facts.difference()} changed")
        _report(problem)
        return again(f"its program {problem}", _MOST_FAILURES)

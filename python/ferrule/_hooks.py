"""Hooks before and after every Ferrule operator. The runtime keeps the list; this is its Python side."""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ferrule import _native, _relay, _values
from ferrule._definition import Definition
from ferrule._native import lib

if TYPE_CHECKING:
    from ferrule._operator import Operator

_Self = TypeVar("_Self", bound="Hook")


@dataclass(frozen=True)
class Call:
    """What a Python hook sees. Its tensors are views of the operator's own, valid during the hook only."""

    name: str
    arguments: dict[str, Any]
    results: dict[str, Any] | None  # None before the call, and after one that failed
    error: str | None  # after a call that failed, its message


class Hook:
    """Removes its hook on `remove()`, or at the end of a `with` block."""

    def __init__(self, number: int) -> None:
        if not number:
            raise RuntimeError("cannot add a hook: at most 64 can be in place at once")
        self._number = number

    def remove(self) -> None:
        lib.fr_remove_hook(self._number)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


_Callback = Callable[[Call], object]
_callbacks: dict[int, tuple[_Callback | None, _Callback | None]] = {}
_keys = itertools.count(1)
_relay_lock = threading.RLock()
_overloads: dict[str, list[Operator]] = {}


def _summary(exception: BaseException) -> str:
    return f"a hook raised {type(exception).__name__}: {exception}"


def _named(params: Any, count: int, values: Any) -> dict[str, Any]:
    return {params[i].name.decode(): _values.decode(params[i].type.decode(), values[i]) for i in range(count)}


def _native_hook(which: int) -> Any:
    def run(ctx: int, pointer: Any, key: int) -> int:
        # ctypes would swallow an exception, so it fails the call and waits to be relayed.
        try:
            event, callback = pointer.contents, _callbacks[key][which]
            op = event.op.contents
            if callback:
                results = _named(op.results, op.result_count, event.results) if event.results else None
                error = event.error.decode(errors="replace") if event.error else None
                callback(
                    Call(
                        op.name.decode(),
                        _named(op.arguments, op.argument_count, event.arguments),
                        results,
                        error,
                    )
                )
            return 0
        except BaseException as exception:
            if not pointer.contents.error:
                _relay.hold(exception, "a hook raised")
            return lib.fr_hook_fail(ctx, _summary(exception).encode(errors="replace"))

    return _native.HookFunction(run)


def _update_relays(overloads: list[Operator]) -> None:
    """A hook's exception needs relaying, and so does a device's lack of memory."""
    wanted = [bool(_callbacks) or op.definition.backends not in ((), ("CPU",)) for op in overloads]
    for op, relays in zip(overloads, wanted, strict=True):
        _relay.set_relaying(op, relays, any(wanted))


def relay_exceptions_of(op: Operator) -> None:
    with _relay_lock:
        overloads = _overloads.setdefault(op.name.partition(".")[0], [])
        if op not in overloads:
            overloads.append(op)
        _update_relays(overloads)


def _forget(key: int) -> None:
    with _relay_lock:
        del _callbacks[key]
        for overloads in () if _callbacks else _overloads.values():
            _update_relays(overloads)


_before, _after, _release = _native_hook(0), _native_hook(1), _native.Release(_forget)


def add_hook(before: _Callback | None = None, after: _Callback | None = None) -> Hook:
    """Call `before` and `after` with a Call around every Ferrule operator, on every thread.

    An exception from either fails the call and reaches its caller. Operators that a hook calls run no hooks.
    """
    for name, callback in (("before", before), ("after", after)):
        if callback is not None and not callable(callback):
            raise TypeError(f"add_hook: {name} must be callable, got {type(callback).__name__}")
    key = next(_keys)
    with _relay_lock:
        first = not _callbacks
        _callbacks[key] = (before, after)
        for overloads in _overloads.values() if first else ():
            _update_relays(overloads)
    hook = _native.Hook(
        _before if before else _native.HookFunction(),
        _after if after else _native.HookFunction(),
        _release,
        key,
    )
    number = lib.fr_add_hook(ctypes.byref(hook))
    if not number:
        _forget(key)
    return Hook(number)


def run_hooked(definition: Definition, values: list[Any], body: Callable[[], list[Any]]) -> list[Any]:
    """Runs an operator that is written in Python between the same hooks as one written in C."""
    if not lib.fr_has_hooks():
        return body()
    signature = definition.signature
    results: list[Any] = []
    raised: list[BaseException] = []
    out = (_native.Value * len(signature.results))()

    def run(ctx: int, data: object) -> int:
        try:
            results.extend(body())
            out[:] = encoder.values(signature.results, results)
            return 0
        except BaseException as exception:
            raised.append(exception)
            return lib.fr_hook_fail(
                ctx, str(exception).removeprefix(f"{signature.label}: ").encode(errors="replace")
            )

    with _native.context() as ctx:
        encoder = _values.Encoder(ctx)
        arguments = encoder.values(signature.arguments, values)
        failed = lib.fr_run_hooked(
            ctx, ctypes.byref(definition.native), arguments, out, _native.Body(run), None
        )
        if raised:
            raise raised.pop()
        ctx.check(failed)
    return results


def detect_nonfinite(*, inputs: bool = True) -> Hook:
    """Fail the first call that leaves a NaN or infinity in a result or written tensor, naming the place.

    With `inputs`, also one that is given such a value to read. Turn that off for masks that hold -inf.
    """
    return Hook(lib.fr_detect_nonfinite(inputs))


class ProfileRow(NamedTuple):
    op: str
    shapes: str
    calls: int
    failures: int
    seconds: float


class Profile(Hook):
    """Calls and time for each operator and set of shapes. Printing it gives a table."""

    def __init__(self) -> None:
        super().__init__(lib.fr_profile_start())
        weakref.finalize(self, lib.fr_profile_free, self._number)

    def remove(self) -> None:
        lib.fr_profile_stop(self._number)

    @property
    def rows(self) -> list[ProfileRow]:
        """The most costly first."""
        rows: list[ProfileRow] = []
        row = _native.ProfileRow()
        while lib.fr_profile_row_at(self._number, len(rows), ctypes.byref(row)):
            rows.append(
                ProfileRow(
                    row.op.decode(), row.shapes.decode(), row.calls, row.failures, row.nanoseconds / 1e9
                )
            )
        return sorted(rows, key=lambda row: -row.seconds)

    def __str__(self) -> str:
        rows = self.rows
        width = max([8, *(len(row.op) for row in rows)])
        lines = [f"{'operator':{width}}  {'calls':>8}  {'total ms':>10}  {'us a call':>10}  shapes"]
        lines += [
            f"{r.op:{width}}  {r.calls:8}  {r.seconds * 1e3:10.3f}  {r.seconds * 1e6 / r.calls:10.1f}  "
            f"{r.shapes}"
            for r in rows
        ]
        return "\n".join(lines)


def profile() -> Profile:
    """Start counting the calls, shapes and time of every Ferrule operator."""
    return Profile()

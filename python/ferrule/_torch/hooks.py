"""Hooks before and after every Ferrule operator. The runtime keeps the list; this is its Python side."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ferrule._runtime import abi
from ferrule._runtime.abi import lib
from ferrule._torch import bridge, encoding, entries
from ferrule._torch.definition import Definition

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


def _named(params: Any, count: int, values: Any) -> dict[str, Any]:
    return {
        params[i].name.decode(): encoding.decode(params[i].type.decode(), values[i]) for i in range(count)
    }


def _observe(callbacks: tuple[_Callback, _Callback], ctx: int, address: int, which: int) -> None:
    event = abi.Event.from_address(address)
    op = event.op.contents
    try:
        arguments = _named(op.arguments, op.argument_count, event.arguments)
        results = _named(op.results, op.result_count, event.results) if event.results else None
        error = event.error.decode(errors="replace") if event.error else None
        callbacks[which](Call(op.name.decode(), arguments, results, error))
    except BaseException as exception:
        if not event.error:
            lib.fr_hook_fail(
                ctx, f"a hook raised {type(exception).__name__}: {exception}".encode(errors="replace")
            )
        raise


class _PythonHook(Hook):
    def __init__(self, before: Any, after: Any) -> None:
        entries.set_hooked(self, True)
        observer = functools.partial(_observe, (before, after))
        number = bridge.lib.fr_python_add_hook(observer, before is not None, after is not None)
        entries.set_hooked(self, bool(number))
        super().__init__(number)

    def remove(self) -> None:
        super().remove()
        entries.set_hooked(self, False)


def add_hook(before: _Callback | None = None, after: _Callback | None = None) -> Hook:
    """Call `before` and `after` with a Call around every Ferrule operator, on every thread.

    An exception from either fails the call and reaches its caller. Operators that a hook calls run no hooks.
    """
    for name, callback in (("before", before), ("after", after)):
        if callback is not None and not callable(callback):
            raise TypeError(f"add_hook: {name} must be callable, got {type(callback).__name__}")
    return _PythonHook(before, after)


def run_hooked(definition: Definition, values: list[Any], body: Callable[[], list[Any]]) -> list[Any]:
    """Runs an operator that is written in Python between the same hooks as one written in C."""
    if not lib.fr_has_hooks():
        return body()
    signature = definition.signature
    results: list[Any] = []
    out = (abi.Value * len(signature.results))()

    def run(ctx: int, *unused: int) -> None:
        try:
            results.extend(body())
            out[:] = encoder.values(signature.results, results)
        except BaseException as exception:
            lib.fr_hook_fail(
                ctx, str(exception).removeprefix(f"{signature.label}: ").encode(errors="replace")
            )
            raise

    with bridge.context() as ctx:
        encoder = encoding.Encoder(signature.label, ctx)
        arguments = encoder.values(signature.arguments, values)
        failed = bridge.lib.fr_python_run_hooked(ctx, ctypes.byref(definition.native), arguments, out, run)
        bridge.raise_cause()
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
        weakref.finalize(self, lib.fr_profile_free, self._number).atexit = False

    def remove(self) -> None:
        lib.fr_profile_stop(self._number)

    @property
    def rows(self) -> list[ProfileRow]:
        """The most costly first."""
        rows: list[ProfileRow] = []
        row = abi.ProfileRow()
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

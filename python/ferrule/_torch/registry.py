"""Every operator that Ferrule has defined in this process. A library is installed whole, or not at all."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence

from ferrule._runtime import abi
from ferrule._torch import bridge, compiling, devices, integrations
from ferrule._torch.definition import Definition
from ferrule._torch.operator import Extension, Operator

lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_operators: dict[str, Operator] = {}

devices.relay_failed_allocations()


def operator_named(name: str, kind: type[Operator] = Operator) -> Operator:
    with lock:
        known = _operators.get(name)
        if known is None or not (known.defined or isinstance(known, kind)):
            known = _operators[name] = kind(name)
        return known


@functools.cache
def builtin(name: str) -> Operator:
    return operator_named(f"ferrule::{name}")


def defined_operator(name: str) -> Operator | None:
    known = _operators.get(name)
    return known if known is not None and known.defined else None


def extend(extensions: Sequence[Extension]) -> None:
    """Adds kernels to loaded operators: all of them, or none."""
    with lock:
        pairs = [(operator_named(more.native.name.decode()), more) for more in extensions]
        for op, more in pairs:
            if not op.defined:
                raise RuntimeError(f"{op.name} is not loaded; load the library that this one extends first")
            if not more.fits(op.declared):
                raise RuntimeError(
                    f"{op.name} is loaded from another declaration than this library extends; build both "
                    "from the same manifest"
                )
        for op, more in pairs:
            op.extensions |= {backend: more for backend, kernel in enumerate(more.native.kernels) if kernel}
            op.install(op.declared)


def install(definitions: Sequence[Definition]) -> None:
    """Makes these the current definitions of their operators: all of them, or none."""
    with lock:
        pairs = [(operator_named(definition.name), definition) for definition in definitions]
        pairs = [
            (op, definition) for op, definition in pairs if not op.defined or op.declared is not definition
        ]
        for op, definition in pairs:
            op.check(definition)
        needed = sum(op.slot < 0 and definition.has_contract for op, definition in pairs)
        if needed > (free := bridge.lib.fr_torch_free_slots()):
            raise RuntimeError(
                f"this process can load {free} more Ferrule operators, and the library has {needed}"
            )
        stale = any(op.defined and op.declared.digest != definition.digest for op, definition in pairs)
        for op, definition in pairs:
            if op.slot < 0 and definition.has_contract:
                op.slot = bridge.lib.fr_torch_take_slot()
            op.install(definition)
            if type(op) is Operator:
                integrations.introduce(op)
        compiling.declare(
            [
                (op.public, op.definition)
                for op, definition in pairs
                if not definition.native.flags & abi.ATEN
            ],
            stale,
        )

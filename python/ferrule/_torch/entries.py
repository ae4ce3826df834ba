"""What stands before an operator's entry points, where PyTorch's own would not do.

C can only raise RuntimeError, so an exception that was the real cause is raised here in its place. That costs
a Python frame, so it is on only for operators that have a device's kernel, and while there are Python hooks.
It is also where Python's keywords and numbers become the schema's, for the entries that take those.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ferrule._torch import bridge, numbers, private
from ferrule._torch.definition import Definition


class Entries(Protocol):
    definition: Definition
    direct: Callable[..., Any]
    public: private.OpOverload


class _Entry:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.adapted: Sequence[Entries] = ()  # the overloads that take more than their schemas say

    def __hash__(self) -> int:
        """An operator hashes as its entry point does, and is a key in many of PyTorch's tables."""
        return hash(self.function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def adapt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        for op in self.adapted:
            definition, given = op.definition, (args, kwargs)
            if definition.python_keywords and ("input" in kwargs or "out" in kwargs):
                given = args, definition.signature.keywords(kwargs)
            given = numbers.as_tensors(definition, *given) if definition.numbers else given
            if (given[0] is not args or given[1] is not kwargs) and private.accepts(op.public, *given):
                return given
        return args, kwargs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.adapted:
            args, kwargs = self.adapt(args, kwargs)
        try:
            return self.function(*args, **kwargs)
        except RuntimeError:
            bridge.raise_cause()
            raise


# One for each function, for good, since TorchScript knows it by its address.
_entry_of = functools.cache(_Entry)
_lock = threading.RLock()
_hooks: set[object] = set()
_operators: set[Entries] = set()
_with_devices: set[str] = set()  # names, less the overload
_adapted: dict[str, list[Entries]] = {}  # likewise


def _chosen(
    function: Callable[..., Any], wanted: bool, adapted: Sequence[Entries] = ()
) -> Callable[..., Any]:
    plain = function.function if isinstance(function, _Entry) else function
    if not (wanted or adapted):
        return plain
    _entry_of(plain).adapted = adapted
    return _entry_of(plain)


def update(op: Entries) -> None:
    packet, name = op.public.overloadpacket, op.definition.name.partition(".")[0]
    own = [op] if op.definition.python_keywords or op.definition.numbers else []
    with _lock:
        _operators.add(op)
        _adapted[name] = [other for other in _adapted.get(name, ()) if other is not op] + own
        if op.definition.backends not in ((), ("CPU",)):
            _with_devices.add(name)
        wanted = bool(_hooks) or name in _with_devices
        op.direct = _chosen(op.direct, wanted)
        for owner, adapted in ((op.public, own), (packet, _adapted[name])):
            private.set_entry_point(owner, _chosen(private.entry_point(owner), wanted, adapted))


def set_hooked(hook: object, in_place: bool) -> None:
    with _lock:
        before = bool(_hooks)
        (_hooks.add if in_place else _hooks.discard)(hook)
        for op in _operators if bool(_hooks) != before else ():
            update(op)

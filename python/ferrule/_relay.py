"""C can only raise RuntimeError. A Python exception that was the real cause is held here while the call
fails, and an operator's entry points swap it in."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

from ferrule import _private


class Entries(Protocol):
    direct: Callable[..., Any]
    public: _private.OpOverload


_held = threading.local()


def hold(exception: BaseException, words: str) -> None:
    """`words` are in the call's own message. A kernel may swallow a failure, and a later one is unrelated."""
    _held.cause = exception, words


class _Relay:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __hash__(self) -> int:
        """An operator hashes as its entry point does, and is a key in many of PyTorch's tables."""
        return hash(self.function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.function(*args, **kwargs)
        except RuntimeError as error:
            exception, words = vars(_held).pop("cause", (None, ""))
            if exception is None or words not in str(error):
                raise
        try:
            raise exception
        finally:
            del exception  # or its traceback would keep this frame, and the arguments, alive


# One for each function, for good, since TorchScript knows it by its address.
_relay_of = functools.cache(_Relay)


def set_relaying(op: Entries, wanted: bool, for_packet: bool) -> None:
    """It costs a Python frame, so it is only on where there can be something to relay."""

    def chosen(function: Callable[..., Any], relays: bool) -> Callable[..., Any]:
        plain = function.function if isinstance(function, _Relay) else function
        return _relay_of(plain) if relays else plain

    op.direct = chosen(op.direct, wanted)
    for owner, relays in ((op.public, wanted), (op.public.overloadpacket, for_packet)):
        _private.set_entry_point(owner, chosen(_private.entry_point(owner), relays))

"""Python functions that C calls with one struct, whose first field is a context."""

from __future__ import annotations

import ctypes as c
from collections.abc import Callable, Generator
from typing import Any

from ferrule._runtime import abi

FUNCTION = c.CFUNCTYPE(abi.status, abi.pointer)


def _serve(
    kind: Any, function: Callable[[Any], None], errors: list[BaseException]
) -> Generator[int, int, None]:
    """ctypes loses an exception that a callback does not catch, and Ctrl-C arrives before a function's first
    line. A generator resumes within its `try`."""
    failed = 0
    while True:
        address = None
        try:
            address = yield failed
            function(kind.from_address(address))
            failed = 0
        except GeneratorExit:
            return
        except BaseException as error:
            errors[:], failed = [error], 1
            if address and isinstance(error, Exception):
                abi.lib.fr_hook_fail(
                    kind.from_address(address).ctx, str(error).encode(errors="replace") or b"failed"
                )


class Callback:
    """An Exception fails the context. Any other, such as Ctrl-C, fails the call with no message."""

    def __init__(self, kind: type[c.Structure], function: Callable[[Any], None]) -> None:
        self._errors: list[BaseException] = []
        serving = _serve(kind, function, self._errors)
        next(serving)
        self.native = FUNCTION(serving.send)

    def take_error(self) -> BaseException | None:
        return self._errors.pop() if self._errors else None

    def raise_interruption(self) -> None:
        if self._errors and not isinstance(self._errors[0], Exception):
            raise self._errors.pop()

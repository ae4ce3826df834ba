"""A callable that takes the place of one object's method."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def own_method(kind: type, name: str) -> Any:
    """As the class's module defined it. None if it has been patched already."""
    method = getattr(kind, name)
    return method if getattr(method, "__globals__", None) is vars(sys.modules[kind.__module__]) else None


def replaces(name: str) -> Callable[[_Function], _Function]:
    """Marks what a `Method` of that name calls, so that a pickle needs only the name."""

    def register(function: _Function) -> _Function:
        _FUNCTIONS[name] = function
        return function

    return register


class Method:
    """It shows the original's signature and code, which transformers and torch.export read."""

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.__name__, self.function = (
            model,
            name,
            _FUNCTIONS.get(name) or getattr(type(model), name),
        )

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.model), self.__name__).__get__(self.model))

    @property
    def __code__(self) -> CodeType:
        return getattr(type(self.model), self.__name__).__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.model, *args, **kwargs)

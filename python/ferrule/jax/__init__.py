"""A library's functions for JAX, on the CPU. `ferrule.load(path, framework="jax")` gives them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ferrule._runtime.library import Hosted
from ferrule._runtime.operators import Declared
from ferrule.jax.operator import Operator


def _function(name: str, module: str, overloads: list[Operator]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        # A NumPy scalar is a number, unless only an array will do.
        for op, takes_scalars in [(op, last) for last in (not overloads[1:], True) for op in overloads]:
            try:
                given = op.take(args, kwargs, takes_scalars)
            except TypeError:
                if not overloads[1:]:
                    raise
            else:
                return op.call(*given)
        raise TypeError(f"{name}: the arguments match none of its overloads")

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = module, "\n\n".join(op.declared.doc for op in overloads)
    vars(function).update(
        {"overloads": overloads}
        | ({} if overloads[1:] else {"__signature__": overloads[0].declared.signature})
    )
    return function


def fill(module: dict[str, Any], folder: Path) -> None:
    """Puts a built library's functions in a module's namespace."""
    library = Hosted(folder)

    def make(name: str, overloads: list[Declared]) -> Callable[..., Any]:
        operators = [Operator(op, library, module) for op in overloads]
        function = _function(name, module["__name__"], operators)
        for op in operators:  # as in torch.ops, for a formula
            overload = op.declared.native.name.decode().partition(".")[2] or "default"
            vars(function).setdefault(overload, _function(name, module["__name__"], [op]))
        return function

    library.fill(module, make)

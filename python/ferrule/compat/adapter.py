from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Adapter(NamedTuple):
    """An upstream schema, and the function that is both its kernel and its fake."""

    schema: str
    function: Callable[..., Any]
    tags: tuple[str, ...] = ()
    lowering: Callable[..., Any] | None = None
    only_read: tuple[str, ...] = ()  # arguments that the schema marks as written, but are not
    writes_unmarked: bool = False  # so a graph must keep a call whose result it does not use


class Namespace(NamedTuple):
    real_module: str  # importing it registers upstream's own operators
    adapters: Sequence[Adapter]

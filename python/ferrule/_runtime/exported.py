"""The files of an exported folder, and how a Python call names a function and its tensors."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

IMAGE, SETTINGS, CONSTANTS, LIBRARIES = (
    "programs.ferrule",
    "ferrule.json",
    "constants.safetensors",
    "libraries",
)
VERSION = 1  # of the settings
_MOST_DEPTH = 6


def plain_text(value: Any) -> str | None:
    """None unless it is None, a boolean, a number, a text, or lists and tuples of those."""
    if isinstance(value, list | tuple):
        items, ends = [*map(plain_text, value)], "[]" if isinstance(value, list) else "()"
        return None if None in items else ",".join(map(str, items)).join(ends)
    return json.dumps(value) if isinstance(value, bool | int | float | str | None) else None


class Signature(NamedTuple):
    """Of the module's `forward`."""

    positional: Sequence[str]
    keywords: Sequence[str]  # which cannot be given by position
    rest: str | None  # the name of *args
    defaults: Mapping[str, str]  # the plain ones, as their texts

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.positional, args, strict=False))
        if rest := args[len(named) :]:
            if not self.rest:
                raise TypeError(f"forward takes {len(named)} arguments by position, got {len(args)}")
            named[self.rest] = rest
        for name in named.keys() & kwargs.keys():
            raise TypeError(f"forward got {name} twice")
        return named | {**kwargs}

    def flatten(
        self, named: Mapping[str, Any], is_tensor: Callable[[str, Any], bool]
    ) -> tuple[str, dict[str, Any]]:
        """Gives the function, and the tensors by their paths.

        A program serves one value of each other argument, so those are part of the function's name."""
        tensors: dict[str, Any] = {}
        constants: dict[str, str] = {}

        def add(path: str, value: Any, depth: int) -> None:
            if is_tensor(path, value):
                tensors[path] = value
            elif isinstance(value, Mapping) and depth < _MOST_DEPTH:
                constants[f"{path}.keys()"] = _constant(path, [*value])  # code may depend on their order
                for key, item in value.items():
                    add(f"{path}.{key}", item, depth + 1)
            elif isinstance(value, list | tuple) and depth < _MOST_DEPTH and plain_text(value) is None:
                if isinstance(value, tuple) and path != self.rest:
                    constants[f"type({path})"] = "tuple"
                for index, item in enumerate(value):
                    add(f"{path}.{index}", item, depth + 1)
            elif (text := _constant(path, value)) != self.defaults.get(path):
                constants[path] = text

        for name, value in named.items():
            add(name, value, 0)
        others = [name for name in named if name not in (*self.positional, *self.keywords, self.rest)]
        if others[1:]:
            constants["**"] = _constant("**", others)
        settings = ",".join(f"{path}={text}" for path, text in sorted(constants.items()))
        return f"forward[{settings}]" if settings else "forward", tensors


def _constant(path: str, value: Any) -> str:
    if (text := plain_text(value)) is None:
        raise TypeError(
            f"{path} must be an array, a number, a text, None, or lists and dicts of those; "
            f"got {type(value).__name__}"
        )
    return text

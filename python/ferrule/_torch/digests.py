"""Digests of Python code that a compiled graph may have built in.

Code that reaches beyond its own text may change unseen. It gets a new digest, so no graph is reused."""

from __future__ import annotations

import ast
import builtins
import dis
import functools
import hashlib
import marshal
import types
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# They change only with a release of Python or PyTorch, which PyTorch's caches know, and they read no files.
_STABLE = {
    "torch",
    "math",
    "cmath",
    "operator",
    "functools",
    "itertools",
    "collections",
    "dataclasses",
    "enum",
    "typing",
    "__future__",
}
_ESCAPES = {"open", "eval", "exec", "globals", "vars", "input", "__import__"}


def _digest(data: bytes, is_closed: bool) -> str:
    return hashlib.sha256(data).hexdigest()[:16] if is_closed else uuid.uuid4().hex


def _is_stable(module: str) -> bool:
    return module.partition(".")[0] in _STABLE


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def of_function(function: Callable[..., Any]) -> str:
    if (
        not isinstance(function, types.FunctionType)
        or function.__closure__
        or function.__defaults__
        or function.__kwdefaults__
    ):
        return _digest(b"", False)
    steps = list(_instructions(function.__code__))
    names = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [value.__name__ if isinstance(value, types.ModuleType) else "" for value in found]
    modules += [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    known = function.__globals__.keys() | vars(builtins).keys() - _ESCAPES
    is_closed = all(map(_is_stable, modules)) and known.issuperset(names)
    return _digest(marshal.dumps(function.__code__) + repr(modules).encode(), is_closed)


def of_source(source: bytes) -> str:
    nodes = list(ast.walk(ast.parse(source)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    escapes = any(isinstance(node, ast.Name) and node.id in _ESCAPES for node in nodes)
    return _digest(source, all(map(_is_stable, modules)) and not escapes)


@functools.cache
def of_ferrule() -> str:
    """Its own autograd, fakes and adapters are traced too."""
    package = Path(__file__).parents[1]
    return _digest(
        b"".join(
            path.read_bytes()
            for folder in ("_torch", "compat")
            for path in sorted((package / folder).rglob("*.py"))
        ),
        True,
    )

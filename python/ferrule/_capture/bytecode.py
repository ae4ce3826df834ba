"""What each line of a function can reach, as its bytecode shows."""

from __future__ import annotations

import collections
import dataclasses
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_ATTRIBUTE_WRITES = {"STORE_ATTR", "DELETE_ATTR"}
_VARIABLES = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"}
_FILLERS = {"EXTENDED_ARG", "PUSH_NULL", "NOP", "PRECALL"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_SET_MAKERS = {"set", "frozenset", "union", "intersection", "difference", "symmetric_difference", "keys"}
# With these, code can read an attribute that it does not name.
_REFLECTIVE_GLOBALS = {"vars", "dir", *_BY_NAME}
_REFLECTIVE_NAMES = {
    "__dict__",
    "__getattribute__",
    "__getattr__",
    "__getstate__",
    "__reduce__",
    "__reduce_ex__",
}
_REFLECTIVE_NAMES |= {"format", "format_map", "attrgetter", "methodcaller"}


class _Step(NamedTuple):
    opname: str
    argval: Any
    offset: int
    is_jump_target: bool


class Import(NamedTuple):
    module: str
    level: int
    paths: tuple[tuple[str, ...], ...]  # what is taken from it


@dataclasses.dataclass
class Line:
    paths: list[tuple[str, ...]] = dataclasses.field(default_factory=list)  # a global, and its attributes
    imports: list[Import] = dataclasses.field(default_factory=list)
    names: list[str] = dataclasses.field(default_factory=list)  # attributes, and strings that may name one
    variables: list[str] = dataclasses.field(default_factory=list)  # local ones that it reads
    is_reflective: bool = False
    makes_set: bool = False


def _strings(constant: Any) -> Iterator[str]:
    if type(constant) is str and constant.isidentifier():
        yield constant
    elif type(constant) in (tuple, frozenset):
        yield from sorted(name for item in constant for name in _strings(item))


def _attributes_from(steps: Sequence[_Step], start: int) -> list[str]:
    """Those that are taken one from the other, whichever way the code came."""
    names = []
    for step in steps[start : start + 16]:
        if step.is_jump_target or step.opname not in _ATTRIBUTES | _ATTRIBUTE_WRITES:
            break
        names.append(step.argval)
        if step.opname in _ATTRIBUTE_WRITES:
            break
    return names


def _has_constant_name(steps: Sequence[_Step], at: int) -> bool:
    """Whether what is loaded at `at` is called as `f(a.b, "name")`, perhaps with one more constant."""
    name = at + 2 + len(_attributes_from(steps, at + 2))
    kinds = [step.opname for step in steps[name : name + 3]]
    kinds = kinds[1:] if len(kinds) == 3 and {*kinds[:2]} <= _CONSTANTS else kinds
    return (
        len(kinds) > 1
        and steps[at + 1].opname.startswith("LOAD_")
        and kinds[0] in _CONSTANTS
        and kinds[1] in ("CALL", "CALL_FUNCTION")
        and steps[name].opname == "LOAD_CONST"
        and not any(step.is_jump_target for step in steps[at + 1 : name + 3])
    )


def _module_variables(code: CodeType, steps: Sequence[_Step]) -> dict[str, str]:
    """The variables that only ever hold the package of a plain `import`, and its name."""
    found: dict[str, str] = {}
    others = set(inspect.getargs(code).args)
    for before, step in itertools.pairwise(steps):
        if step.opname == "STORE_FAST" and before.opname == "IMPORT_NAME":
            package = before.argval.partition(".")[0]
            others.update([step.argval] if found.setdefault(step.argval, package) != package else ())
        elif "FAST" in step.opname and step.opname not in _VARIABLES:
            others.update(step.argval if type(step.argval) is tuple else [step.argval])
    return {name: package for name, package in found.items() if name not in others}


@functools.lru_cache(4096)
def _lines(code: CodeType, table: bytes) -> dict[int | None, Line]:
    """`table` is in the key since, in Python 3.10, equal code may have other lines."""
    numbers = {at: number for start, end, number in code.co_lines() for at in range(start, end, 2)}
    steps: list[_Step] = []
    is_target = False
    for each in dis.get_instructions(code):
        is_target |= each.is_jump_target
        if each.opname not in _FILLERS:
            steps.append(_Step(each.opname, each.argval, each.offset, is_target))
            is_target = False
    lines: dict[int | None, Line] = collections.defaultdict(Line)
    modules = _module_variables(code, steps)
    for at, step in enumerate(steps):
        line, kind, value = lines[numbers.get(step.offset)], step.opname, step.argval
        is_test = steps[min(at + 1, len(steps) - 1)].opname == "CONTAINS_OP"
        line.makes_set |= (kind == "BUILD_SET" or type(value) is frozenset) and not is_test
        line.makes_set |= type(value) is str and value in _SET_MAKERS
        if kind.startswith(("LOAD_FAST", "LOAD_DEREF")):
            line.variables += value if type(value) is tuple else [value]
        if kind in _GLOBALS:
            line.paths.append((value, *(_attributes_from(steps, at + 1) if kind.startswith("LOAD") else ())))
            line.is_reflective |= value in _REFLECTIVE_GLOBALS and not (
                value in _BY_NAME and _has_constant_name(steps, at)
            )
        elif kind in (*_ATTRIBUTES, *_ATTRIBUTE_WRITES, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            line.names.append(value)
            line.is_reflective |= value in _REFLECTIVE_NAMES
        elif kind == "IMPORT_NAME":
            level, names = steps[at - 2].argval, steps[at - 1].argval or ()
            line.imports.append(Import(value, level, tuple((name,) for name in names)))
            if not names and not (steps[at + 1].opname == "STORE_FAST" and steps[at + 1].argval in modules):
                line.imports.append(Import(value.partition(".")[0], 0, ((),)))
        elif kind in _VARIABLES and value in modules:
            line.imports.append(Import(modules[value], 0, (tuple(_attributes_from(steps, at + 1)),)))
        elif kind == "LOAD_CONST":
            line.names += _strings(value)
        elif kind == "MATCH_CLASS":
            line.is_reflective = True
    return dict(lines)


def lines_of(code: CodeType) -> dict[int | None, Line]:
    """By number. None has the instructions that belong to no line."""
    return _lines(code, code.co_linetable)


@functools.lru_cache(4096)
def catches(code: CodeType) -> bool:
    """Whether it has a `try`."""
    kinds = [step.opname for step in dis.get_instructions(code)]
    return "SETUP_FINALLY" in kinds or kinds.count("PUSH_EXC_INFO") > kinds.count("WITH_EXCEPT_START")

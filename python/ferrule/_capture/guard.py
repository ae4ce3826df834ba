"""All the Python state that a traced call could have read, as a list of facts.

The walk starts from the function and its module. Each line that runs adds the globals that it reads, and the
attributes that it names. Whatever is reached is immutable, or watched, or an obstacle.

A library may read an attribute by a computed name. So plain data is watched even if no line names it."""

from __future__ import annotations

import collections
import functools
import importlib.util
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ferrule._capture import bytecode, objects, understood
from ferrule._capture.facts import ATOMS, Answer, Attribute, Entry, Fact, Facts
from ferrule._capture.nodes import Unfit
from ferrule._capture.objects import Field, Part
from ferrule._torch import private

_MOST_VALUES = 1 << 20

# What a call added to its guard: the name of a method, and its arguments. Another process can repeat it.
Note = tuple[Any, ...]


class Guard:
    def __init__(self, module: nn.Module | None, roots: Iterable[Any]) -> None:
        self.facts = Facts()
        self.obstacle: str | None = None
        self.log: dict[Note, None] = {}
        self.objects: list[Any] = []  # in an order that is the same wherever the digest is
        self.numbers: dict[int, int] = {}
        self.tensors: set[int] = set()
        self.modules = 0
        self.names: set[str] = set()
        self.caches: list[Any] = []  # the libraries' cached functions
        self.cached: dict[int, Tensor] = {}  # what they hold
        self.unobserved: set[int] = set()  # and the code that fills those
        self.functions: dict[int, list[types.FunctionType]] = {}  # whose code each is, or is nested in
        self.lazy_dicts: set[int] = set()
        self.settings = {key: ask() for key, ask in understood.SETTINGS.items()}  # before the tracer's own
        self._walker = objects.Walker(self, module)
        self._parts: dict[int, list[Part]] = {}
        self._named: set[int] = set()
        self._known: set[int] = set()
        self._waiting: dict[str, list[Part]] = collections.defaultdict(list)
        self._strings: dict[str, None] = {}
        self.is_reflective = False
        self._entries: dict[tuple[int, str], Entry] = {}
        self._ran: dict[int, list[tuple[int | None, bool]]] = {}
        self._values = 0
        self._sets: list[Any] = []  # those that are named, but for a library's globals
        self._has_users_code = False
        self._reach((module, *roots, *understood.CLASSES))
        self.name("_modules", "_parameters", "_buffers", "forward")
        if private.every_module_is_hooked():
            self.refuse("every module has a hook")

    def holds(self) -> bool:
        return self.facts.hold()

    def digest(self) -> str:
        # Only users' code is taken to depend on a set's order.
        return self.facts.digest(self.number, self._sets if self._has_users_code else ())

    def close(self) -> None:
        self.facts.close()
        del (
            self._walker,
            self._parts,
            self._named,
            self._known,
            self._waiting,
            self._strings,
            self._entries,
            self._ran,
        )

    def keep(self, values: Iterable[Any]) -> None:
        """A result holds these very objects, so no copy may replace them."""
        self.facts.kept += values

    # The walk.

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def number(self, value: Any) -> int:
        number = self.numbers.setdefault(id(value), len(self.objects))
        if number == len(self.objects):
            self.objects.append(value)
        return number

    def add(self, fact: Fact) -> Any:
        self.facts.all.append(fact)
        self._values += len(fact.values)
        if self._values > _MOST_VALUES:
            self.refuse(f"it holds more than {_MOST_VALUES} values")
        return fact

    def _reach(self, values: Iterable[Any], is_named: bool = True) -> None:
        queue = collections.deque((value, is_named) for value in values)
        while queue and not self.obstacle:
            value, is_named = queue.popleft()
            kind = type(value)
            if kind is Field:
                queue += [(v, True) for v in self.add(Attribute(*value)).values] if is_named else ()
            elif kind is Unfit:
                self.obstacle = str(value) if is_named else None
            elif kind is str:
                self._string(value)
            elif kind in ATOMS or id(value) in (self._named if is_named else self._parts):
                continue
            elif kind is types.FunctionType and not is_named:
                self.know(value)
            elif is_named or objects.is_plain(value):
                queue += self._visit(value, is_named)

    def _visit(self, value: Any, is_named: bool) -> list[tuple[Any, bool]]:
        parts = self._parts.get(id(value))
        if parts is None:
            self.number(value)
            parts = self._parts[id(value)] = self._walker.watch(value)
            self.modules += issubclass(type(value), nn.Module)
            self.tensors.update([id(value)] if issubclass(type(value), Tensor) else ())
        if not is_named:
            return [(part.value, False) for part in parts if part.is_data]
        self._named.add(id(value))
        if issubclass(type(value), set | frozenset):
            self._sets.append(value)
        found = []
        for part in parts:
            if part.name is None or part.name in self.names or (self.is_reflective and part.is_open):
                found.append((part.value, True))
            else:
                self._waiting[part.name].append(part)
                if part.is_data or (self.is_reflective and type(part.value) is types.FunctionType):
                    found.append((part.value, False))
        return found

    def _string(self, text: str) -> None:
        if text not in self._strings and text not in self.names:
            self._strings[text] = None
            if self.is_reflective:
                self.name(*text.split("."))

    def name(self, *names: str) -> None:
        for name in names:
            if name not in self.names:
                self.names.add(name)
                self._reach([part.value for part in self._waiting.pop(name, ())])

    def _reflect(self) -> None:
        """Users' code may now read any attribute of their objects, and a library's that a string names."""
        if not self.is_reflective:
            self.is_reflective = True
            waiting = [part for parts in self._waiting.values() for part in parts]
            self._reach([part.value for part in waiting if part.is_open])
            self._reach([part.value for part in waiting if type(part.value) is types.FunctionType], False)
            self.name(*(name for text in self._strings for name in text.split(".")))

    # Code that runs.

    def know(self, function: types.FunctionType) -> None:
        """It may run, and is observed then."""
        if id(function) not in self._known:
            self._known.add(id(function))
            self.number(function)
            self._own(function.__code__, function)

    def _own(self, code: types.CodeType, function: types.FunctionType) -> None:
        self.number(code)
        self.functions.setdefault(id(code), []).append(function)
        if id(code) in self._ran:
            self._start(code, function)
            for line in self._ran[id(code)][:]:
                self._run(code, function, *line)

    def _start(self, code: types.CodeType, function: types.FunctionType) -> None:
        for inner in code.co_consts:
            if type(inner) is types.CodeType:
                self._own(inner, function)
        if code is function.__code__:
            fields = [Field(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
            self._reach([*fields, *(function.__closure__ or ())])

    def _entry(self, namespace: dict[str, Any], name: str) -> tuple[Any, ...]:
        if (id(namespace), name) not in self._entries:
            self.number(namespace)
            self._entries[id(namespace), name] = self.add(Entry(namespace, name))
        return self._entries[id(namespace), name].values

    def _follow(self, found: tuple[Any, ...], attributes: Iterable[str]) -> tuple[Any, ...]:
        """Through modules, of which nothing else is then watched."""
        for name in attributes:
            if not found or not issubclass(type(found[0]), types.ModuleType):
                break
            module = found[0]
            self.number(module)
            if isinstance(getattr(type(module), name, None), property):
                break
            found = self._entry(vars(module), name)
            if not found and (
                type(module) is not types.ModuleType or self._entry(vars(module), "__getattr__")
            ):
                return (module,)
        return found

    def _global(self, function: Any, path: tuple[str, ...]) -> tuple[Any, ...]:
        found = self._entry(function.__globals__, path[0]) or self._entry(function.__builtins__, path[0])
        return self._follow(found, path[1:])

    def _imported(self, function: types.FunctionType, statement: bytecode.Import) -> list[Any]:
        name = "." * statement.level + statement.module
        name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        module = self._entry(sys.modules, name)
        if not module:
            self.refuse(f"it imports {name}")
        return [value for path in statement.paths for value in self._follow(module, path)]

    def _run(
        self, code: types.CodeType, function: types.FunctionType, number: int | None, is_vetted: bool
    ) -> None:
        line = bytecode.lines_of(code).get(number)
        if line is None:
            return
        found = [value for path in line.paths for value in self._global(function, path)]
        found += [value for statement in line.imports for value in self._imported(function, statement)]
        if is_vetted:  # a library names a compiled type only to test for it
            found = [
                v
                for v in found
                if id(v) not in understood.FOR_LIBRARIES and not (type(v) is type and understood.is_native(v))
            ]
        else:
            if line.is_reflective:
                self._reflect()
            for name in understood.FORBIDDEN_NAMES.intersection(line.names):
                self.refuse(f"it uses {name}")
            self._has_users_code = True
            if line.makes_set:  # whose order follows from how this process hashes strings
                self.add(Fact(None, hash("a string")))
            if "_modules" in line.names or line.is_reflective:
                self.name(objects.ALL_CHILDREN)
        self._reach(found)
        if is_vetted and self._sets:
            self._sets = [each for each in self._sets if not any(each is value for value in found)]
        self.name(*line.names)

    def note(self, *note: Any) -> None:
        if note not in self.log:
            self.log[note] = None
            getattr(self, f"_on_{note[0]}")(*note[1:])

    def _on_line(self, code_number: int, number: int | None, is_vetted: bool) -> None:
        code = self.objects[code_number]
        functions = self.functions[id(code)][:]
        is_first = id(code) not in self._ran
        lines = ([(None, is_vetted)] if is_first else []) + [(number, is_vetted)]
        self._ran.setdefault(id(code), []).extend(lines)
        for function in functions:
            if is_first:
                self._start(code, function)
            for line in lines:
                self._run(code, function, *line)

    def _on_body(self, code_number: int) -> None:
        """Of one of PyTorch's functions that the recorder takes whole, so that none of its lines is seen."""
        code = self.objects[code_number]
        for function in self.functions[id(code)]:
            for line in bytecode.lines_of(code).values():
                for value in (value for path in line.paths for value in self._global(function, path)):
                    if type(value) is types.FunctionType and understood.is_users(understood.home_of(value)):
                        self.refuse(f"a part of PyTorch's {code.co_name} has been replaced")

    def _on_names(self, *names: str) -> None:
        self.name(*names)

    def _on_copy(self) -> None:
        self._reflect()
        self.name(objects.ALL_CHILDREN)

    def _on_environment(self, name: str) -> None:
        self.add(Answer(None, name, functools.partial(os.environ.get, name)))

    def _on_child(self, number: int, key: str | None) -> None:
        """Of a lazy ModuleDict: one, or with None all."""
        parts = self._parts[id(self.objects[number])]
        self._reach(
            [
                part.value[1]
                for part in parts
                if part.name == objects.ALL_CHILDREN and key in (None, part.value[0])
            ]
        )

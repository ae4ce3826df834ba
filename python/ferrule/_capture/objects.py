"""For each kind of Python object: the facts that watch it, and the parts that can be reached from it."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copyreg
import dataclasses
import functools
import gc
import itertools
import logging
import marshal
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from ferrule._capture import understood
from ferrule._capture.facts import ATOMS, Answer, Attribute, Fact, Items, Table, Type
from ferrule._capture.hooks import Hooks, described
from ferrule._capture.nodes import Unfit, leaves
from ferrule._torch import private

_MOST_ARRAY_BYTES, _MANY_CHILDREN = 1 << 20, 4
ALL_CHILDREN = "every module of a dict"  # a name that no attribute has
_UNSET = ...

# Names of hooks that only pass values along, which a model's library may add.
harmless_hooks: set[str] = set()


class Part(NamedTuple):
    value: Any  # if it is an Unfit, to reach it is an obstacle
    name: str | None = None  # None if whatever reaches the whole reaches this
    is_data: bool = True  # it is watched if it is plain, even if nothing names it
    is_open: bool = True  # reflection can reach it


class Field(NamedTuple):
    """A part that is not read until it is reached."""

    owner: Any
    name: str


class _Guard(Protocol):
    settings: dict[int, Any]
    lazy_dicts: set[int]
    tensors: set[int]
    unobserved: set[int]
    cached: dict[int, Tensor]
    caches: list[Any]

    def add(self, fact: Fact) -> Any: ...
    def number(self, value: Any) -> int: ...
    def know(self, function: types.FunctionType) -> None: ...
    def name(self, *names: str) -> None: ...
    def refuse(self, reason: str) -> None: ...


_CACHE = type(functools.cache(len))
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_CALLABLES = (
    type,
    types.FunctionType,
    types.MethodType,
    functools.partial,
    property,
    staticmethod,
    classmethod,
)
_FUNCTION_FIELDS = ["__defaults__", "__kwdefaults__", "__closure__", "__globals__", "__builtins__"]
_FUNCTION_LABELS = ["__code__", "__annotations__", "__name__", "__qualname__", "__module__", "__doc__"]
_FIELDS: dict[type, str] = {
    types.MethodType: "__func__ __self__",
    types.MethodWrapperType: "__name__ __self__",
    types.GenericAlias: "__origin__ __args__",
    types.UnionType: "__args__",
    functools.partial: "func args keywords",
    property: "fget fset fdel",
    staticmethod: "__func__",
    classmethod: "__func__",
    slice: "start stop step",
    re.Pattern: "pattern flags",
    collections.deque: "maxlen",
    torch.finfo: "dtype",
    torch.iinfo: "dtype",
    **dict.fromkeys(
        (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
        "__name__ __objclass__",
    ),
    **dict.fromkeys((types.GetSetDescriptorType, types.MemberDescriptorType), "__name__"),
}


def is_plain(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, (*_CONTAINERS, *_CALLABLES, Tensor, nn.Module)) or dataclasses.is_dataclass(kind)


def _title(value: Any) -> str:
    owner = value if isinstance(value, type | types.BuiltinFunctionType) else type(value)
    home = getattr(owner, "__module__", None)
    name = f"{home}.{owner.__qualname__}" if home and home != "builtins" else owner.__qualname__
    return name if owner is value else f"a {name}"


def _opaque(value: Any) -> list[Part]:
    return [Part(Unfit(f"it uses {_title(value)}"))]


def _of_package(module: types.ModuleType, attributes: Iterable[tuple[str, Any]]) -> list[Part]:
    """Of a Python module that the code holds in a variable. Nobody takes NumPy, say, out of a library."""
    package, is_librarys = module.__name__.partition(".")[0], understood.is_librarys(module.__name__)
    return [
        Part(
            item,
            None if name == "__getattr__" else name,
            False,
            not is_librarys and not name.startswith("__"),
        )
        for name, item in attributes
        if not (is_librarys and type(item) is types.ModuleType and item.__name__.partition(".")[0] != package)
    ]


class Walker:
    def __init__(self, guard: _Guard, root: Any) -> None:
        self.guard, self.add, self.root = guard, guard.add, root
        self._tables: dict[int, Table] = {}
        self._own_tables: set[int] = set()  # nn.Module's empty OrderedDicts
        self._hooks = Hooks()
        self._layouts: dict[type, tuple[list[type], list[str]]] = {}

    def watch(self, value: Any) -> list[Part]:
        """Adds its facts."""
        try:
            return self._watch(value)
        except Exception:  # such as a module that was never initialised
            return _opaque(value)

    def _watch(self, value: Any) -> list[Part]:
        kind = type(value)
        if kind is dict or id(value) in self._own_tables:
            return self._dict(value)
        if id(value) in understood.SETTINGS:
            fact = self.add(Answer(value, value.__name__, value, lambda _: None))  # a `with` puts it back
            fact.values = (self.guard.settings[id(value)],)
            is_turned_off = value is torch.is_inference_mode_enabled and self.guard.settings[id(value)]
            return _opaque(value) if is_turned_off else []
        if understood.is_inert(kind):
            self.add(
                Fact(
                    value,
                    kind.__qualname__,
                    repr(value) if kind.__module__ == private.OPERATORS_HOME or kind is SDPBackend else None,
                )
            )
            return []
        if kind is dataclasses.Field:
            return self._fixed(value, (value.name, value.default, value.default_factory, value.metadata))
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if callable(value) and understood.is_pure(value):
            self.add(Fact(value, _title(value), value.__name__))
            return []
        return self._instance(value)

    def _fixed(self, value: Any, parts: Iterable[Any]) -> list[Part]:
        return [*map(Part, self.add(Fact(value, *parts)).values)]

    def _table(self, table: dict[Any, Any]) -> Table:
        if id(table) not in self._tables:
            self.guard.number(table)
            self._tables[id(table)] = self.add(Table(table))
        return self._tables[id(table)]

    def _dict(self, table: dict[Any, Any]) -> list[Part]:
        return [*map(Part, self._table(table).values)]

    def _items(self, value: Any, base: type) -> list[Part]:
        return [*map(Part, self.add(Items(value, base)).values)]

    def _attributes(self, value: Any) -> Iterable[tuple[Any, Any]]:
        """Those in its dict."""
        tables = self.add(Attribute(value, "__dict__")).values
        return self._table(tables[0]).items() if tables and isinstance(tables[0], dict) else ()

    def _function(self, function: types.FunctionType) -> list[Part]:
        home = understood.home_of(function)
        self.add(Fact(function, home, function.__qualname__))
        if home.startswith("numpy"):
            return (
                [] if understood.is_pure(function) else [Part(Unfit(f"it uses {home}.{function.__name__}"))]
            )
        self.guard.know(function)
        names = _FUNCTION_FIELDS + ([] if understood.is_librarys(home) else _FUNCTION_LABELS)
        fields = [Part(Field(function, name), name, False, False) for name in names]
        if understood.is_librarys(home) and not vars(function):
            return fields
        return fields + [Part(value, name) for name, value in self._attributes(function)]

    def _class(self, kind: type) -> list[Part]:
        home = understood.home_of(kind)
        self.add(Fact(kind, home, kind.__qualname__))
        if understood.is_native(kind):
            return [] if understood.is_pure(kind) else _opaque(kind)
        if home.startswith("ferrule._capture"):
            return []
        copyreg._slotnames(kind)  # type: ignore[attr-defined]  # or a first copy would change the class
        (table,) = gc.get_referents(vars(kind))
        self.guard.number(table)
        fact = self.add(Table(table))
        bases = self.add(Attribute(kind, "__bases__")).values
        parts = [*map(Part, (*bases, *self.add(Type(kind)).values))]
        is_users = understood.is_users(home)
        parts += [Part(Field(kind, name), name, False) for name in ("__name__", "__qualname__") if is_users]
        for name, value in fact.items():
            is_special = type(name) is str and name.startswith("__")
            # Python calls special methods with no line naming them. A function's code is observed as it runs.
            is_implied = is_special and is_users and type(value) is not types.FunctionType
            is_implied = is_implied and (callable(value) or hasattr(type(value), "__get__"))
            is_data = not is_special or issubclass(type(value), _CALLABLES)
            parts.append(Part(value, None if is_implied else name, is_data, is_users and not is_special))
        return parts

    def _layout(self, kind: type) -> tuple[list[type], list[str]]:
        """Its compiled bases, and its slots."""
        if kind not in self._layouts:
            native = [base for base in kind.__mro__[:-1] if understood.is_native(base)]
            slots = [
                name
                for base in kind.__mro__[:-1]
                if base not in native
                for name, value in vars(base).items()
                if type(value) is types.MemberDescriptorType and value.__objclass__ is base
            ]
            self._layouts[kind] = native, slots
        return self._layouts[kind]

    def _instance(self, value: Any) -> list[Part]:
        kind = type(value)
        native, slots = self._layout(kind)
        parts = [part for base in native for part in self._native(value, base)]
        if native[:1] == [kind] or kind is object:
            self.add(Fact(value, kind.__qualname__))
        else:
            parts += map(Part, self.add(Type(value)).values)
        attributes = [(name, item) for name in slots for item in self.add(Attribute(value, name)).values]
        if kind.__dictoffset__ and threading.local not in native and kind is not _CACHE:
            attributes += self._attributes(value)
        if issubclass(kind, nn.Module):
            return parts + self._module(value, dict(attributes))
        if issubclass(kind, types.ModuleType):
            return parts + _of_package(value, attributes)
        is_shown = issubclass(kind, types.SimpleNamespace)  # by its `==` and its `repr`, in C
        is_open = not issubclass(kind, logging.Logger) and not understood.home_of(kind).startswith("ferrule.")
        return parts + [
            Part(item, None if is_shown else name, not issubclass(kind, logging.Logger), is_open)
            for name, item in attributes
        ]

    def _module(self, module: nn.Module, attributes: dict[str, Any]) -> list[Part]:
        self._own_tables.update(
            id(table) for name in private.HOOK_TABLES if not (table := attributes.get(name))
        )
        parts, hooks = [], described(module) if "_modules" in attributes else []
        if hooks and module is not self.root:
            if not all(getattr(hook[0], "__name__", None) in harmless_hooks for hook in hooks):
                self.guard.refuse(f"a {type(module).__name__} in it has a hook")
            elif any(len(hook) > 3 for hook in hooks):  # a partial
                if not self._hooks.modules:
                    self.add(Answer(None, "hooks", self._hooks.are_same))
                self._hooks.add(module, hooks)
                parts += self._fixed(module, [hooks])
                attributes = {k: v for k, v in attributes.items() if k not in private.FORWARD_HOOK_TABLES}
        # A dict may hold many adapters. Those that are looked up are watched then.
        if type(module) is nn.ModuleDict and len(module) >= _MANY_CHILDREN:
            self.guard.lazy_dicts.add(id(module))
            parts += [
                Part(pair, ALL_CHILDREN, False) for pair in self._table(attributes.pop("_modules")).items()
            ]
        return parts + [
            Part(v, name, *[name not in private.MODULE_ATTRIBUTES] * 2) for name, v in attributes.items()
        ]

    def _native(self, value: Any, base: Any) -> list[Part]:
        """The state that one compiled base gives it."""
        if base is dict:
            return self._dict(value)
        if base is set:  # a library's registry of its classes is only asked what is in it
            items = self.add(Items(value, base)).values
            return [
                Part(v)
                for v in items
                if not (isinstance(v, type) and understood.is_librarys(understood.home_of(v)))
            ]
        if base in (list, bytearray, collections.OrderedDict):
            return self._items(value, base) if base is not collections.OrderedDict or len(value) > 1 else []
        if base in (tuple, frozenset):
            return self._fixed(value, base.__iter__(value))
        if base in _FIELDS:
            fields = self._fixed(
                value, [object.__getattribute__(value, name) for name in _FIELDS[base].split()]
            )
            return fields + (self._items(value, base) if base is collections.deque else [])
        if base in ATOMS:
            return self._fixed(value, [base.__repr__(value)])
        if base in (types.ModuleType, types.SimpleNamespace) or base.__module__ == "typing":
            return []
        if issubclass(Tensor, base):
            with private.without_torch_function():
                is_dense = value.layout == torch.strided and not value.is_nested
                return self._fixed(
                    value, (value.device, value.dtype, value.shape, value.stride()) if is_dense else ()
                )
        numpy = sys.modules.get("numpy")
        if numpy and issubclass(base, numpy.generic | numpy.dtype):
            return self._fixed(value, [repr(value)])
        if numpy and base is numpy.ndarray:
            return self._array(value, numpy)
        handler = _HANDLERS.get(base)
        return handler(self, value) if handler else _opaque(value)

    def _array(self, array: Any, numpy: Any) -> list[Part]:
        if array.dtype.hasobject or array.nbytes > _MOST_ARRAY_BYTES:
            return [Part(Unfit("it uses an array that holds objects, or is too large to watch"))]

        self.add(Answer(array, None, lambda: (*array.shape, str(array.dtype), array.tobytes())))
        return []

    def _builtin(self, function: Any) -> list[Part]:
        owner = function.__self__
        if (
            owner is None
            or type(owner) is types.ModuleType
            or type(owner).__name__.startswith(("PyCapsule", "pybind"))
        ):
            return _opaque(function)
        return self._fixed(function, [function.__name__, owner])

    def _cache(self, function: Any) -> list[Part]:
        inner = function.__wrapped__
        if type(inner) is not types.FunctionType or not understood.is_librarys(understood.home_of(inner)):
            return [Part(Unfit(f"it uses the cache of {getattr(inner, '__name__', 'a function')}"))]
        self.add(Fact(function, understood.home_of(inner), inner.__qualname__))
        self.guard.caches.append(function)
        self.guard.unobserved.add(id(inner.__code__))
        self.guard.cached.update((id(v), v) for v in leaves(gc.get_referents(function)) if type(v) is Tensor)
        return []

    def _reference(self, reference: Any) -> list[Part]:
        """To watch any other object would keep it alive."""
        target = reference()
        return (
            self._fixed(reference, [target])
            if target is None or id(target) in self.guard.tensors
            else _opaque(reference)
        )

    def _getter(self, getter: Any) -> list[Part]:
        paths = getter.__reduce__()[1]
        self.guard.name(*(name for path in paths for name in path.split(".")))
        return self._fixed(getter, paths)

    def _cell(self, cell: types.CellType) -> list[Part]:
        try:
            _ = cell.cell_contents
        except ValueError:
            return [Part(Unfit("it has a variable that is not set yet"))]
        return [*map(Part, self.add(Attribute(cell, "cell_contents")).values)]

    def _context(self, variable: contextvars.ContextVar[Any]) -> list[Part]:
        default = []
        with contextlib.suppress(LookupError):
            default.append(contextvars.Context().run(variable.get))

        def put(value: Any) -> None:
            for item in default if value is _UNSET else [value]:
                variable.set(item)

        fact = self.add(Answer(variable, variable.name, functools.partial(variable.get, _UNSET), put))
        return [*map(Part, fact.values), *self._fixed(variable, default)]

    def _thread_local(self, local: threading.local) -> list[Part]:
        def table() -> dict[str, Any]:
            return threading.local.__getattribute__(local, "__dict__")

        def put(flat: Any) -> None:
            table().clear()
            table().update(zip(flat[::2], flat[1::2], strict=True))

        (flat,) = self.add(Answer(local, None, lambda: (*itertools.chain(*table().items()),), put)).values
        return [*map(Part, flat[1::2], flat[::2])]


_HANDLERS: dict[type, Callable[[Walker, Any], list[Part]]] = {
    types.BuiltinFunctionType: Walker._builtin,
    types.CellType: Walker._cell,
    types.CodeType: lambda w, code: w._fixed(
        code, [marshal.dumps(code, 2)]
    ),  # later versions count references
    types.MappingProxyType: lambda w, proxy: w._fixed(proxy, gc.get_referents(proxy)),
    collections.defaultdict: lambda w, table: [*map(Part, w.add(Attribute(table, "default_factory")).values)],
    contextvars.ContextVar: Walker._context,
    operator.itemgetter: lambda w, getter: w._fixed(getter, getter.__reduce__()[1]),
    operator.attrgetter: Walker._getter,
    weakref.ref: Walker._reference,
    threading.local: Walker._thread_local,
    _CACHE: Walker._cache,
}

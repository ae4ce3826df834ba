"""All the Python state that a traced call could have read, and whether it is still the same.

It starts from the module's attributes and classes. While the call runs, each function that starts adds the
globals that it names, and its closure."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copyreg
import functools
import logging
import operator
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ferrule._capture.graph import Abandon, Unfit
from ferrule._torch import private

_MOST_ITEMS, _MOST_DEPTH, _MANY_CHILDREN = 1 << 18, 16, 16
_ATOMS = {int, float, bool, str, bytes, type(None), torch.dtype, torch.device, nn.Parameter, torch.Tensor}
# The homes of C functions that neither see nor change the world outside their arguments.
_PURE = "builtins torch math cmath sys _operator _functools _collections _contextvars _thread "
_PURE += "_abc _weakref _typing "
_PURE += "itertools collections re _sre unicodedata types _warnings _bisect _heapq enum functools"
_IMPURE = {print, input, open, exec}
LIBRARIES = ("torch", "transformers", "peft", "huggingface_hub", "ferrule")
_MODES = (torch.is_grad_enabled, torch.is_inference_mode_enabled)  # which differ under the tracer
_FERRULE = ("ferrule._", "ferrule.ops", "_ferrule_")
_CONTAINERS = (dict, list, set, tuple, collections.deque)
_MACHINERY = {
    "logging",
    "typing",
    "functools",
    "contextlib",
    "weakref",
    "_weakrefset",
    "os",
    "inspect",
    "_io",
}
_MISSING = object()

# Names of hooks that only pass values along, which a model's library may add.
harmless_hooks: set[str] = set()
_local = threading.local()


@contextlib.contextmanager
def unchanging() -> Iterator[None]:
    """In this context a guard is checked once, and then again only after a new hook or `doubt`."""
    before, _local.period = getattr(_local, "period", None), object()
    try:
        yield
    finally:
        _local.period = before and object()


def doubt() -> None:
    """For when a module's own code has run, and may have changed it."""
    _local.period = getattr(_local, "period", None) and object()


def is_trusted(home: str) -> bool:
    return home.partition(".")[0] in sys.stdlib_module_names or home.startswith(_FERRULE)


def has_state(kind: type) -> bool:
    """Whether the attributes of its objects can change a call's result."""
    return not kind.__module__.startswith(_FERRULE) and kind.__module__.partition(".")[0] not in _MACHINERY


def _is_unseen(value: Any) -> bool:
    """Whether a use of it can change it, with no event that a profiler sees."""
    kind = type(value)
    is_iterator = hasattr(kind, "__next__") and kind.__flags__ & _IMMUTABLE and has_state(kind)
    return bool(
        is_iterator or kind.__module__.startswith("numpy.random") or "cython_function" in kind.__name__
    )


def _hooks(table: dict[int, Any]) -> list[Any]:
    """By what they do, since PEFT makes the same hooks anew for each call."""
    return [
        (h.func, h.args, {k: tuple(v) if type(v) is list else v for k, v in h.keywords.items()})
        if type(h) is functools.partial
        else h
        for h in table.values()
    ]


Place = tuple[str, str, int]


def place_of(code: types.CodeType) -> Place:
    return code.co_filename, code.co_name, code.co_firstlineno


class _Same:
    """Equal only to its own tensor, whose value may change later."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return other is self.tensor

    __hash__ = None  # type: ignore[assignment]


def _original(value: Any) -> Any:
    return value.tensor if type(value) is _Same else value


def _are_same(table: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return len(table) == len(before) and all(
        dict.get(table, key, _MISSING) is _original(old) for key, old in before.items()
    )


def _snapshot(table: Any) -> Any:
    """Comparing two larger tensors raises."""

    def item(value: Any) -> Any:
        with private.without_torch_function():
            return _Same(value) if isinstance(value, torch.Tensor) and value.numel() == 1 else value

    if isinstance(table, dict | types.MappingProxyType):
        return {
            key: item(value) if isinstance(value, torch.Tensor) else value for key, value in table.items()
        }
    if isinstance(table, list):
        return [*map(item, table)]
    return table.copy() if isinstance(table, set | collections.deque) else table


class Guard:
    def __init__(self, module: nn.Module | None, kinds: Iterable[type]) -> None:
        """`kinds` are the classes of the arguments that have methods."""
        self.live: list[Any] = []
        self.copies: list[Any] = []
        self.empty: list[Any] = []
        self.modules: list[nn.Module] = []
        self.kinds: list[type] = []
        self.hooks: list[tuple[dict[int, Any], list[Any]]] = []
        self.namespaces: list[Any] = []  # of which only these names matter
        self.names: list[str] = []
        self.values: list[Any] = []
        self.cells: list[tuple[types.CellType, Any]] = []
        self.probes: list[Callable[[], Any]] = []  # of state that is in no table
        self.answers: list[Any] = []
        self.obstacle: str | None = None
        self.checked: Any = None
        self._visited: dict[Any, Any] = {}
        self._functions: dict[Place, list[types.FunctionType]] = {}
        self._codes: set[types.CodeType] = set()
        self._dicts: dict[int, int] = {}  # where each is in the list
        self._dict_list: list[nn.Module] = []
        self.ran: set[Place] = set()
        self.log: (
            dict[tuple[Any, ...], None] | None
        ) = {}  # what the call added, if another process could add it too
        self._variables: list[contextvars.ContextVar[Any]] = []
        self._root = module
        if private.every_module_is_hooked():
            raise Unfit("every module has a hook")
        self.watch(module)
        for kind in (torch.Tensor, *kinds):
            self.watch(kind)
        if self.obstacle:
            raise Unfit(self.obstacle)

    def holds(self) -> bool:
        period = getattr(_local, "period", None)
        if period and self.checked == (period, RemovableHandle.next_id):
            return True
        try:
            holds = (
                not any(self.empty)
                and self.copies == self.live
                and self.kinds == [*map(type, self.modules)]
                and all(map(operator.is_, map(dict.get, self.namespaces, self.names), self.values))
                and all(_hooks(table) == before for table, before in self.hooks)
                and all(cell.cell_contents is before for cell, before in self.cells)
                and self.answers == [probe() for probe in self.probes]
            )
        except (RuntimeError, ValueError):  # two different tensors or arrays were compared
            return False
        self.checked = (period, RemovableHandle.next_id) if holds else None
        return holds

    def difference(self) -> str:
        """In a word, for a guard that does not hold."""
        for table, before in zip(self.live, self.copies, strict=True):
            if isinstance(before, dict):
                now = dict(table.items())  # a subclass's `get` may differ
                for key in now.keys() | before.keys():
                    if now.get(key, _MISSING) is not _original(before.get(key, _MISSING)):
                        return f"`{key}`"
        changed = (
            name
            for space, name, value in zip(self.namespaces, self.names, self.values, strict=True)
            if space.get(name) is not value
        )
        return next((f"`{name}`" for name in changed), "a list, a table or a closure")

    def restore(self) -> None:
        """Undoes a call's changes to the dicts and lists, so that it can start again."""
        for table in self.empty:
            getattr(table, "clear", bool)()
        for table, before in zip(self.live, self.copies, strict=True):
            if type(table) is list:
                table[:] = map(_original, before)
            elif isinstance(table, dict) and not _are_same(table, before):
                table.clear()
                table.update({key: _original(value) for key, value in before.items()})

    def _is_new(self, key: Any, value: Any) -> bool:
        is_new = key not in self._visited
        self._visited[key] = value  # kept, so that its id stays its own
        return is_new

    def _table(self, table: Any) -> None:
        if not table:
            self.empty.append(table)
        else:
            self.live.append(table)
            self.copies.append(_snapshot(table))

    def _probe(self, probe: Callable[[], Any]) -> Any:
        self.probes.append(probe)
        self.answers.append(_snapshot(answer := probe()))
        return answer

    def _module(self, module: nn.Module) -> None:
        own, (children, *tensors) = vars(module), private.module_tables(module)
        for table in (own, children, *tensors):
            self._table(table)
        for hooks in private.forward_hooks(module) if module is not self._root else ():
            for hook in hooks.values():
                if getattr(getattr(hook, "func", hook), "__name__", None) not in harmless_hooks:
                    self.obstacle = f"a {type(module).__name__} in it has a hook"
            if hooks:
                self.hooks.append((hooks, _hooks(hooks)))
            else:
                self.empty.append(hooks)
        self.watch(type(module))
        for name, value in own.items():
            if name not in private.MODULE_ATTRIBUTES:
                self.watch(value, 1)
        self.modules.append(module)
        self.kinds.append(type(module))
        is_lazy = type(module) is nn.ModuleDict and len(children) >= _MANY_CHILDREN
        if is_lazy:
            self._dicts[id(module)] = len(self._dict_list)
            self._dict_list.append(module)
        # A table may hold many adapters. Those that are looked up are seen then.
        for child in () if is_lazy else children.values():
            self.watch(child)

    def watch(self, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in _ATOMS or not self._is_new(id(value), value):
            return
        inner: Any = ()
        if depth > _MOST_DEPTH or (isinstance(value, _CONTAINERS) and len(value) > _MOST_ITEMS):
            self.obstacle = (
                self.obstacle or f"it holds a {kind.__name__} that is too large or too deep to watch"
            )
        elif _is_unseen(value):
            self.obstacle = self.obstacle or f"it uses a {kind.__module__}.{kind.__name__}"
        elif isinstance(value, nn.Module):
            self._module(value)
        elif kind is types.FunctionType:
            self._functions.setdefault(place_of(value.__code__), []).append(value)
            if place_of(value.__code__) in self.ran:
                self._closure(value)
            inner = [vars(value).get("__wrapped__")]
            depth -= 1
        elif isinstance(value, type):
            if not is_trusted(value.__module__) and not value.__flags__ & _IMMUTABLE:
                copyreg._slotnames(value)  # type: ignore[attr-defined]  # or a first pickle would change the class
                self._table(vars(value))
                inner, depth = (
                    [
                        *value.__bases__,
                        *(
                            v
                            for k, v in vars(value).items()
                            if type(k) is str and (k == "__call__" or not k.startswith("__"))
                        ),
                    ],
                    max(depth, 1) - 1,
                )
        elif kind in (
            functools.partial,
            types.MethodType,
            types.BuiltinMethodType,
            property,
            staticmethod,
            classmethod,
        ):
            inner = [
                getattr(value, name, None)
                for name in ("func", "args", "keywords", "__func__", "__self__", "fget")
            ]
        elif isinstance(value, _CONTAINERS):
            items = dict.values(value) if isinstance(value, dict) else () if isinstance(value, set) else value
            inner = [*items, kind, getattr(value, "__dict__", None)]
            if not isinstance(value, tuple):
                self._table(value)
        elif kind is contextvars.ContextVar:
            self._variables.append(value)
        elif isinstance(value, threading.local):
            inner = [*self._probe(functools.partial(vars, value)).values()]
        elif hasattr(kind, "tobytes"):  # such as NumPy's arrays
            self._probe(value.tobytes)
        elif slots := not is_trusted(kind.__module__) and copyreg._slotnames(kind):  # type: ignore[attr-defined]
            inner = [
                kind,
                getattr(value, "__dict__", None),
                *self._probe(lambda: [getattr(value, name, None) for name in slots]),
            ]
        elif (
            not isinstance(value, types.ModuleType | logging.Logger | torch.Tensor)
            and type(getattr(value, "__dict__", None)) is dict
        ):
            if has_state(kind):
                self._table(vars(value))
                inner = [kind, *vars(value).values()]
            else:
                inner = [vars(value).get("original")]
        for item in inner:
            self.watch(item, depth + 1)

    def _closure(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                self.cells.append((cell, cell.cell_contents))
                self.watch(cell.cell_contents, 1)
        self.watch([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()], 1)

    def _globals(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in names:
            if name not in namespace:
                continue
            value = namespace[name]
            if self._is_new((id(namespace), name), namespace):
                self.namespaces.append(namespace)
                self.names.append(name)
                self.values.append(value)
                self.watch(value, 1)
            if (
                isinstance(value, types.ModuleType)
                and not is_trusted(value.__name__)
                and self._is_new((id(value), names), value)
            ):
                self._globals(vars(value), names)

    def _function(self, namespace: dict[str, Any], place: Place, names: tuple[str, ...]) -> None:
        self._globals(namespace, names)
        if place not in self.ran:
            self.ran.add(place)
            for function in self._functions.get(place, [])[:]:
                self._closure(function)

    def _note(self, *entry: Any) -> None:
        if not self._is_new(entry, None):
            return
        if self.log is not None:
            self.log[entry] = None
        kind, name, *more = entry
        if kind == "environment":
            self._probe(functools.partial(os.environ.get, name))
        elif kind == "function":
            self._function(vars(sys.modules[name]), *more)
        else:
            for key, module in private.module_tables(self._dict_list[name])[0].items():
                self.watch(module if more[0] in (None, key) else None)

    def repeat(self, log: Iterable[tuple[Any, ...]]) -> None:
        """In place of observing the call. Raises LookupError if the log is of another module."""
        for entry in log:
            self._note(*entry)
        self._end()

    def _end(self) -> None:
        for variable in self._variables:  # only now, since the call may set one for a while
            self._probe(functools.partial(variable.get, None))
        self._visited.clear()
        self._functions.clear()

    def _observe(self, frame: types.FrameType, event: str, value: Any) -> None:
        if event == "call":
            code = frame.f_code
            if code is _READ_ENVIRONMENT:
                self._note("environment", frame.f_locals["key"])
            if code not in self._codes:
                self._codes.add(code)
                home = frame.f_globals.get("__name__") or ""
                if is_trusted(home) or home.startswith("namedtuple_"):
                    return
                if getattr(sys.modules.get(home), "__dict__", None) is frame.f_globals:
                    self._note("function", home, place_of(code), code.co_names)
                else:
                    self.log = None
                    self._function(frame.f_globals, place_of(code), code.co_names)
        elif event == "return":
            if frame.f_code in _TABLE_READERS and (table := id(frame.f_locals["self"])) in self._dicts:
                self._note("modules", self._dicts[table], frame.f_locals.get(_TABLE_READERS[frame.f_code]))
        elif event == "c_call":
            if value in _MODES and (frame.f_globals.get("__name__") or "").partition(".")[0] not in LIBRARIES:
                raise Abandon(f"it calls torch.{value.__name__}")
            owner = value.__self__
            home = value.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
            is_pure = (
                home.partition(".")[0] in _PURE_HOMES and value not in _IMPURE
            ) or value.__name__ in vars(object)
            if (not is_pure or isinstance(owner, torch.Generator)) and not isinstance(
                owner, dict | list | tuple | set | str | type | torch.Tensor
            ):
                self.obstacle = self.obstacle or f"it calls {home}.{value.__name__}"

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        sys.setprofile(self._observe)
        try:
            yield
        finally:
            sys.setprofile(None)
            self._end()


_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__
_PURE_HOMES = set(_PURE.split())
# With the argument that names the one module that is read, if any.
_TABLE_READERS = {
    getattr(nn.ModuleDict, name).__code__: argument
    for name, argument in [
        ("__getitem__", "key"),
        ("__getattr__", "name"),
        *((name, "") for name in ("values", "items", "named_children", "named_modules")),
    ]
}

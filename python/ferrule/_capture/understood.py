"""The compiled code and the libraries that a guard takes on trust. All else is watched, or is an obstacle."""

from __future__ import annotations

import abc
import builtins
import cmath
import collections
import contextvars
import functools
import importlib
import inspect
import itertools
import math
import operator
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ferrule._torch import private

# Their code is observed like any other. But it names the attributes that it reads, or reads only plain data;
# its caches hold what it would compute again; and it handles no error of PyTorch's.
LIBRARIES = ("torch", "transformers", "peft", "huggingface_hub", "kernels", "ferrule")


def _named(home: Any, names: str) -> list[Any]:
    return [getattr(home, name) for name in names.split() if hasattr(home, name)]


def _public(home: Any) -> list[Any]:
    return [value for name, value in vars(home).items() if callable(value) and not name.startswith("__")]


_PURE: dict[int, Any] = {
    id(value): value
    for value in (
        *_named(builtins, "abs all any ascii bin callable chr delattr dir divmod format getattr hasattr hex"),
        *_named(
            builtins, "isinstance issubclass iter len max min next oct ord pow repr round setattr sorted"
        ),
        *_named(
            builtins, "sum vars bool bytearray bytes classmethod complex dict enumerate filter float int"
        ),
        *_named(
            builtins, "frozenset list map object property range reversed set slice staticmethod str super"
        ),
        *_named(builtins, "tuple type zip"),
        *(
            kind
            for kind in vars(builtins).values()
            if isinstance(kind, type) and issubclass(kind, BaseException)
        ),
        *(kind for kind in vars(types).values() if isinstance(kind, type)),
        *_public(math),
        *_public(cmath),
        *_public(operator),
        *_public(itertools),
        *_named(collections, "OrderedDict defaultdict deque _count_elements _tuplegetter"),
        *_named(functools, "partial reduce cmp_to_key"),
        *_named(importlib.import_module("bisect"), "bisect_left bisect_right"),
        *_named(importlib.import_module("typing"), "Generic TypeVar _idfunc"),
        *_named(contextvars, "ContextVar Token"),
        *_named(sys, "intern exc_info"),
        threading.local,
        *_named(torch, "Size dtype device layout memory_format finfo iinfo"),
        *(kind for kind in vars(torch).values() if type(kind) is type(torch.FloatTensor)),
        *private.pure_functions(),
    )
}
_NUMPY = """abs absolute all allclose any arange argmax argmin argsort around array array_equal asarray
broadcast_to clip concatenate cumprod cumsum diff dot dtype einsum expand_dims eye finfo flip full iinfo
insert interp isclose isscalar linspace logspace max mean median meshgrid min moveaxis ndarray ones outer pad
prod repeat reshape round sort squeeze stack std sum take tile transpose tril triu unique var where zeros"""
# Functions of no arguments that tell PyTorch's settings.
SETTINGS: dict[int, Callable[[], Any]] = {
    id(function): function
    for function in (
        *_named(torch, "is_grad_enabled is_inference_mode_enabled get_default_dtype get_num_threads"),
        *_named(torch, "is_autocast_enabled is_anomaly_enabled"),
        *private.setting_functions(),
    )
}
# Obstacles in users' code. A library's result does not depend on them, and its warning is given by the trace.
FOR_LIBRARIES = {
    id(function)
    for function in (id, hash, warnings.warn, *private.override_tests(), *private.stream_capture_tests())
}
# Through these, code gets at objects that nothing holds, or at files.
FORBIDDEN_NAMES = {"__subclasses__", "tb_frame", "gi_frame", "cr_frame", "ag_frame", "tofile", "dump"}


def is_pure(value: Any) -> bool:
    """Whether this function or type neither sees nor changes anything but its arguments."""
    if id(value) in _PURE:
        return True
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return False
    if isinstance(value, type) and issubclass(value, numpy.generic):
        return True
    return (type(value) is numpy.ufunc and value.types[0][0] != "O") or id(value) in _pure_in_numpy(numpy)


@functools.cache
def _pure_in_numpy(numpy: types.ModuleType) -> set[int]:
    return {*map(id, _named(numpy, _NUMPY))}


def home_of(value: Any) -> str:
    """The module that a function's or a class's code is in."""
    home = value.__globals__.get("__name__") if type(value) is types.FunctionType else value.__module__
    return home if type(home) is str else ""


def is_librarys(home: str) -> bool:
    package = home.partition(".")[0]
    # Users often have a module of this name.
    return package in LIBRARIES and (package != "kernels" or hasattr(sys.modules.get(package), "kernelize"))


def is_standard(home: str) -> bool:
    return home.partition(".")[0] in sys.stdlib_module_names


def is_users(home: str) -> bool:
    return not is_librarys(home) and not is_standard(home)


def is_native(kind: type) -> bool:
    """Whether its objects may have state in C."""
    if kind.__flags__ & _IMMUTABLE or not kind.__flags__ & _HEAP:
        return True
    return any(
        (type(v) in (types.WrapperDescriptorType, types.MethodDescriptorType) and v.__objclass__ is kind)
        or (type(v) is types.BuiltinMethodType and v.__self__ is kind)
        for v in vars(kind).values()
    )


_IMMUTABLE, _HEAP = 1 << 8, 1 << 9  # of Py_TPFLAGS


def is_inert(kind: type) -> bool:
    """Whether its objects are the tracer's own, or only lead to operators, which the recorder sees."""
    return home_of(kind).startswith(("ferrule._capture", private.OPERATORS_HOME)) or kind in _INERT


_INERT = {
    SDPBackend,
    type(SDPBackend),
    private.FUNCTIONS_TYPE,
    type(os.environ),
    type(vars(abc.ABC)["_abc_impl"]),
    type(vars(collections.namedtuple("P", "a"))["a"]),
}


def is_operator_module(namespace: dict[str, Any]) -> bool:
    return "_fr_library" in namespace


def _codes(*owners: Any) -> Iterator[types.CodeType]:
    for owner in owners:
        functions = vars(owner).values() if isinstance(owner, type) else [owner]
        yield from (f.__code__ for f in functions if type(f) is types.FunctionType)


# Code that need not be observed, with the attributes that it reads of what it is given.
UNOBSERVED: dict[int, tuple[str, ...]] = {
    id(code): ()
    for code in _codes(
        torch.overrides.handle_torch_function,
        torch.nn.Module.__init__,
        private.mode_lister(),  # no program runs under one
        *private.session_tests(),  # which are settings
        inspect.unwrap(sdpa_kernel),
        *(
            vars(kind)[name]
            for kind in (torch.no_grad, torch.autocast)
            for name in ("__init__", "__enter__", "__exit__")
        ),
        *(vars(abc.ABCMeta)[name] for name in ("__instancecheck__", "__subclasscheck__")),
        vars(type(os.environ))["__getitem__"],
    )
} | {
    id(inspect.signature.__code__): (
        "__code__",
        "__defaults__",
        "__kwdefaults__",
        "__signature__",
        "__wrapped__",
    )
}
UNOBSERVED_HOMES = ("ferrule._capture.", "numpy.", "re.", "typing.", "copy.", *private.PLUMBING_HOMES)
UNOBSERVED_FOR_LIBRARIES = ("ferrule._", "warnings", "_py_warnings")
# What those give, whose methods the traced code may call.
CLASSES: list[type] = [
    torch.Tensor,
    torch.nn.Parameter,
    inspect.Signature,
    inspect.Parameter,
    type(os.environ),
    type(importlib.import_module("contextlib").contextmanager(lambda: iter(()))()),
]

"""An operator's place in PyTorch's dispatcher, which stays while its definition changes."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _autograd, _compile, _devices, _hooks, _native, _private
from ferrule._definition import Definition
from ferrule._fake import fake_call, resize_out
from ferrule._native import lib
from ferrule._reference import reference_call
from ferrule._signature import map_tensors, tensors
from ferrule._values import check_shapes, device_kind

COMPOSITE = "CompositeExplicitAutograd"
_TWIN_PREFIX = "_ferrule_"

lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_operators: dict[str, Operator] = {}
_slots_used = 0
_merged: list[_native.Op] = []  # kept for good, since a thread may be in a call of one

_devices.relay_failed_allocations()


class Extension(NamedTuple):
    """Kernels for more devices, from a library that was built against the declaration with this digest."""

    native: _native.Op
    digest: str

    def fits(self, definition: Definition) -> bool:
        return (
            definition.digest.startswith(self.digest) and definition.native.args_size == self.native.args_size
        )


class Operator:
    """`public` is torch.ops.ns.op. `direct` is a private twin with the same kernels and no Python on its
    path, for calls that need no autograd. Whenever anything is watching, the twin calls `public` instead."""

    declared: Definition
    definition: Definition  # with the kernels of its extensions
    public: _private.OpOverload
    direct: Callable[..., Any]

    def __init__(self, name: str) -> None:
        self.name = name
        self.namespace, _, self.short_name = name.partition("::")
        self.twin_namespace = _TWIN_PREFIX + self.namespace
        self.slot = -1
        self.defined = False
        self.extensions: dict[int, Extension] = {}
        self.libraries: list[torch.library.Library] = []
        self.native_kernels: dict[tuple[str, str], int] = {}
        self.python_kernels: dict[tuple[str, str], torch.library.Library] = {}

    def check(self, definition: Definition) -> None:
        """Raises if `definition` cannot be installed."""
        if not self.defined:
            existing = _private.find_operator(self.name)
            if existing is not None:
                raise RuntimeError(
                    f"{self.name} is already defined by something other than Ferrule, as "
                    f"{_private.schema_of(existing)}"
                )
            return
        old, new = (
            f"{d.signature.schema}" + (f" with tags {sorted(d.tags)}" if d.tags else "")
            for d in (self.definition, definition)
        )
        if old != new:
            raise RuntimeError(
                f"{self.name} is loaded as\n    {old}\nand cannot become\n    {new}\n"
                "since PyTorch cannot change a schema safely. Restart Python, or use another name or "
                "namespace."
            )

    def extended(self, definition: Definition) -> Definition:
        fitting = {backend: more for backend, more in self.extensions.items() if more.fits(definition)}
        if not fitting:
            return definition
        native = _native.Op.from_buffer_copy(definition.native)
        for backend, more in fitting.items():
            guards = _native.GUARDS_ELEMENTS << backend
            native.kernels[backend] = more.native.kernels[backend]
            native.flags = native.flags & ~guards | more.native.flags & guards
        _merged.append(native)
        return dataclasses.replace(definition, native=native)

    def install(self, definition: Definition) -> None:
        global _slots_used
        self.declared = definition
        self.definition = definition = self.extended(definition)
        if definition.has_contract:
            if self.slot < 0:
                self.slot, _slots_used = _slots_used, _slots_used + 1
            lib.fr_torch_set_slot(self.slot, ctypes.byref(definition.native))
        if not self.defined:
            self.define()
        self.register_kernels()

    def define(self) -> None:
        schema = self.definition.native.schema.decode()
        own, twin = self.libraries = [
            torch.library.Library(ns, "FRAGMENT") for ns in (self.namespace, self.twin_namespace)
        ]
        own.define(schema, tags=_tags(self.definition))
        twin.define(without_defaults(schema) if self.definition.has_contract else schema)
        self.defined = True
        public, private = (
            _private.find_operator(f"{ns}::{self.short_name}") for ns in (self.namespace, self.twin_namespace)
        )
        assert public is not None and private is not None
        self.public, self.twin, self.direct = public, private, _private.boxed_call(private)
        torch.library.register_fake(self.name, self.fake, lib=own)
        own.impl(self.short_name, self.autograd, "Autograd", with_keyset=True)
        twin.impl(self.short_name, torch.library.fallthrough_kernel, "Autograd")
        for key in _private.WATCHING_KEYS:
            twin.impl(self.short_name, self.call_public, key)
        if self.definition.base and getattr(torch.Tag, "out", None) not in public.tags:
            _private.functionalize_as(public, self.out_by_copying, own)
        writes = any(param.written for param in self.definition.signature.arguments)
        if "nondeterministic_seeded" in self.definition.tags and not writes:
            _private.keep_every_call(public)

    def register_kernels(self) -> None:
        definition = self.definition
        backends = definition.backends
        uses_reference = definition.reference and COMPOSITE not in backends
        native: list[str] = [*backends] if uses_reference else [*{*backends, COMPOSITE}]
        python: dict[str, Callable[..., Any]] = {COMPOSITE: self.reference} if uses_reference else {}
        if definition.autocast:
            python |= {
                f"Autocast{key}": functools.partial(self.autocast, key) for key in _private.AUTOCAST_DEVICES
            }
        namespaces = (self.namespace, self.twin_namespace)
        for place in [place for place in self.python_kernels if place[1] not in python]:
            _private.unregister(self.python_kernels.pop(place))
        for place in [place for place in self.native_kernels if place[1] not in native]:
            lib.fr_torch_unregister(self.native_kernels.pop(place))
        for ns, key in {(ns, key) for ns in namespaces for key in python} - self.python_kernels.keys():
            library = self.python_kernels[ns, key] = torch.library.Library(ns, "IMPL")
            library.impl(self.short_name, python[key], key)
        with _native.context() as ctx:
            for ns, key in {(ns, key) for ns in namespaces for key in native} - self.native_kernels.keys():
                handle = lib.fr_torch_register(
                    ctx, self.slot, ns.encode(), self.short_name.encode(), key.encode()
                )
                ctx.check(not handle)
                self.native_kernels[ns, key] = handle
        _hooks.relay_exceptions_of(self)

    def call_public(self, *args: Any, **kwargs: Any) -> Any:
        signature = self.definition.signature
        positional, keywords = signature.split(signature.bind(args, kwargs))
        return self.public(*positional, **keywords)

    def out_by_copying(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch can trace an .out overload only from 2.13, and only one that writes nothing else."""
        definition = self.definition
        assert definition.base
        signature, values = definition.signature, definition.signature.bind(args, kwargs)
        check_shapes(definition.native, signature.arguments, values)
        results = signature.unpack(definition.call(operator_named(definition.base).public, values))
        outs = values[-len(results) :]
        return signature.pack(
            [resize_out(out, result).copy_(result) for out, result in zip(outs, results, strict=True)]
        )

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        _compile.tag_caches()
        definition = self.definition
        return fake_call(definition, definition.signature.bind(args, kwargs))

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        definition = self.definition
        values = definition.signature.bind(args, kwargs)
        # A call with no tensor has no back end's key, so it arrives here whatever its device.
        if definition.backends and not tensors(values):
            kind = device_kind(definition.signature.device(values))
            if kind < _native.BACKENDS.index(COMPOSITE) and definition.native.kernels[kind]:
                return _private.call_kernel(self.twin, _native.BACKENDS[kind], values)
        return reference_call(definition, values)

    def autograd(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        definition = self.definition
        if _private.in_dual_level():
            _autograd.refuse_tangents(definition, definition.signature.bind(args, kwargs))
        if not _private.needs_grad(args, kwargs):
            return _private.call_below_autograd(self.public, keys, args, kwargs)
        signature = definition.signature
        return _autograd.differentiate(
            definition,
            signature.bind(args, kwargs),
            lambda values: _private.call_below_autograd(self.public, keys, *signature.split(values)),
        )

    def autocast(self, key: str, /, *args: Any, **kwargs: Any) -> Any:
        definition = self.definition
        wanted, device = definition.autocast or "lower", torch.device(_private.AUTOCAST_DEVICES[key]).type
        dtype = torch.get_autocast_dtype(device) if wanted == "lower" else getattr(torch, wanted)

        def cast(t: torch.Tensor) -> torch.Tensor:
            return (
                t.to(dtype)
                if t.device.type == device and t.is_floating_point() and t.dtype != torch.float64
                else t
            )

        pairs = zip(definition.signature.arguments, definition.signature.bind(args, kwargs), strict=True)
        positional, keywords = definition.signature.split(
            [map_tensors(cast, v) if p.holds_tensors and not p.written else v for p, v in pairs]
        )
        with _private.autocast_off():
            return self.public(*positional, **keywords)


def twin_refused(error: RuntimeError) -> bool:
    """Whether PyTorch could not convert an argument for a twin, so that nothing ran. The public operator then
    takes it, if it is something like an fx Proxy, or refuses it under its own name."""
    return re.match(rf"{_TWIN_PREFIX}\w+::\w+\(\) ", str(error)) is not None


def without_defaults(schema: str) -> str:
    """With no defaults and no keywords, which PyTorch is slow to look up."""
    return re.sub(r"""=(?:"(?:\\.|[^"\\])*"|\[.*?\]|[^,)]*)|(?<=[( ])\*, """, "", schema)


def _tags(definition: Definition) -> list[torch.Tag]:
    """Tags that this PyTorch lacks are left out: none of them changes a result."""
    signature = definition.signature
    names = (
        {*definition.tags, "pt2_compliant_tag"}
        if definition.describe or not signature.results
        else {*definition.tags}
    )
    written = [i for i, param in enumerate(signature.arguments) if param.written]
    returns_written = written and [param.argument for param in signature.results] == written
    if returns_written and all(signature.arguments[i].described for i in written):
        names.add("out")
    elif returns_written and written == [0] and signature.positional and signature.arguments[0].code == "T":
        names.add("inplace")
    if definition.native.flags & _native.DATA_DEPENDENT:
        names.add("dynamic_output_shape")
    if definition.waits_for_device:
        names.add("cudagraph_unsafe")
    return [getattr(torch.Tag, name) for name in sorted(names) if hasattr(torch.Tag, name)]


def operator_named(name: str, kind: type[Operator] = Operator) -> Operator:
    with lock:
        known = _operators.get(name)
        if known is None or not (known.defined or isinstance(known, kind)):
            known = _operators[name] = kind(name)
        return known


def extend(extensions: Sequence[Extension]) -> None:
    """Adds kernels to loaded operators: all of them, or none."""
    with lock:
        pairs = [(operator_named(more.native.name.decode()), more) for more in extensions]
        for op, more in pairs:
            if not op.defined:
                raise RuntimeError(f"{op.name} is not loaded; load the library that this one extends first")
            if not more.fits(op.declared):
                raise RuntimeError(
                    f"{op.name} is loaded from another declaration than this library extends; build both "
                    "from the same manifest"
                )
        for op, more in pairs:
            op.extensions |= {backend: more for backend, kernel in enumerate(more.native.kernels) if kernel}
            op.install(op.declared)


def install(definitions: Sequence[Definition]) -> None:
    """Makes these the current definitions of their operators: all of them, or none."""
    with lock:
        pairs = [(operator_named(definition.name), definition) for definition in definitions]
        pairs = [
            (op, definition) for op, definition in pairs if not op.defined or op.declared is not definition
        ]
        for op, definition in pairs:
            op.check(definition)
        needed = _slots_used + sum(op.slot < 0 and definition.has_contract for op, definition in pairs)
        if needed > lib.fr_torch_slot_count():
            raise RuntimeError(
                f"a process can load {lib.fr_torch_slot_count()} Ferrule operators, and this would make "
                f"{needed}"
            )
        stale = any(op.defined and op.definition.digest != definition.digest for op, definition in pairs)
        for op, definition in pairs:
            op.install(definition)
        _compile.declare(
            [
                (op.public, definition)
                for op, definition in pairs
                if not definition.native.flags & _native.ATEN
            ],
            stale,
        )

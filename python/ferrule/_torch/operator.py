"""An operator's place in PyTorch's dispatcher, which stays while its definition changes."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ferrule._runtime import abi
from ferrule._torch import (
    autograd,
    bridge,
    compiling,
    entries,
    opaque,
    overrides,
    plain_autograd,
    private,
    vmap,
)
from ferrule._torch.definition import Definition
from ferrule._torch.encoding import check_shapes, device_kind
from ferrule._torch.fake import fake_call, resize_out
from ferrule._torch.lowered import LoweredOperator, lowered_schema
from ferrule._torch.reference import reference_call
from ferrule._torch.signature import map_tensors, tensors, without_defaults

COMPOSITE = "CompositeExplicitAutograd"
TWIN_PREFIX = "_ferrule_"

_merged: list[abi.Op] = []  # kept for good, since a thread may be in a call of one


class Extension(NamedTuple):
    """Kernels for more devices, from a library that was built against the declaration with this digest."""

    native: abi.Op
    digest: str

    def fits(self, definition: Definition) -> bool:
        return (
            definition.digest.startswith(self.digest) and definition.native.args_size == self.native.args_size
        )


class Operator:
    """`public` is torch.ops.ns.op. `direct` is for calls that need no autograd: a private twin with the same
    kernels and no Python on its path, which calls `public` whenever anything is watching, and on a device
    that has no kernel of ours. Once someone else has given `public` a kernel, `direct` calls that too."""

    declared: Definition
    definition: Definition  # with the kernels of its extensions
    public: private.OpOverload
    direct: Callable[..., Any]

    def __init__(self, name: str) -> None:
        self.name = name
        self.namespace, _, self.short_name = name.partition("::")
        self.twin_namespace = TWIN_PREFIX + self.namespace
        self.slot = -1
        self.defined = False
        self.lowered: LoweredOperator | None = None
        self.extensions: dict[int, Extension] = {}
        self.libraries: list[torch.library.Library] = []
        self.native_kernels: dict[tuple[str, str], int] = {}
        self.python_kernels: dict[tuple[str, str], tuple[object, torch.library.Library]] = {}

    def check(self, definition: Definition) -> None:
        """Raises if `definition` cannot be installed."""
        if not self.defined:
            existing = private.find_operator(self.name)
            if existing is not None:
                raise RuntimeError(
                    f"{self.name} is already defined by something other than Ferrule, or by a bundle, as "
                    f"{private.schema_of(existing)}. To add kernels to it, give the entry `defined_by`."
                )
            return
        if definition.defined_by:
            raise RuntimeError(f"{self.name} is Ferrule's in this process, so it cannot have `defined_by`")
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
        native = abi.Op.from_buffer_copy(definition.native)
        for backend, more in fitting.items():
            guards = abi.GUARDS_ELEMENTS << backend
            native.kernels[backend] = more.native.kernels[backend]
            native.flags = native.flags & ~guards | more.native.flags & guards
            native.catcher = more.native.catcher or (native.catcher if native.abi_version > 1 else None)
        _merged.append(native)
        return dataclasses.replace(definition, native=native)

    def install(self, definition: Definition) -> None:
        old, self.declared = self.declared if self.defined else definition, definition
        self.definition = definition = self.extended(definition)
        if definition.has_contract:
            bridge.lib.fr_torch_set_slot(self.slot, ctypes.byref(definition.native))
        if not self.defined:
            self.define()
        self.plain = plain_autograd.Routes(definition) if plain_autograd.suits(definition) else None
        self.register_kernels()
        if old.has_contract and ctypes.addressof(old.native) != ctypes.addressof(self.declared.native):
            abi.lib.fr_retire_state(ctypes.byref(old.native))

    def define(self) -> None:
        schema = self.definition.native.schema.decode()
        own, twin = self.libraries = [
            private.lasting_library(ns, "FRAGMENT") for ns in (self.namespace, self.twin_namespace)
        ]
        own.define(schema, tags=_tags(self.definition))
        twin.define(without_defaults(schema) if self.definition.has_contract else schema)
        self.defined = True
        self.public, self.twin = (
            private.defined_operator(f"{ns}::{self.short_name}")
            for ns in (self.namespace, self.twin_namespace)
        )
        public, self.call_twin = self.public, private.boxed_call(self.twin)
        torch.library.register_fake(self.name, self.fake, lib=own)
        writes = any(param.written for param in self.definition.signature.arguments)
        first = private.skipped_without_derivatives(public, self.autograd)
        own.impl(self.short_name, first, "Autograd", with_keyset=True)
        if writes:
            own.impl(
                self.short_name, private.counting_outer_writes(public), "ADInplaceOrView", with_keyset=True
            )
        twin.impl(self.short_name, torch.library.fallthrough_kernel, "Autograd")
        # An alias key, so that a rule which a user registers takes its place.
        own.impl(self.short_name, self.batched, "FuncTorchBatchedDecomposition")
        if self.definition.is_random:
            own.impl(self.short_name, self.random_in_vmap, "FuncTorchVmapMode")
        if lowered_schema(self.definition):
            self.lowered = LoweredOperator(f"{TWIN_PREFIX}_{self.namespace}", self.definition, self.slot)
        for key in private.WATCHING_KEYS:
            twin.impl(self.short_name, self.call_public, key)
        is_random = self.definition.is_random
        if self.definition.base and (is_random or getattr(torch.Tag, "out", None) not in public.tags):
            private.functionalize_as(public, self.out_by_copying, own)
        elif is_random:
            # PyTorch keeps every call only of an operator that writes nothing. It would merge two draws into
            # equal tensors.
            private.functionalize_draws(public, opaque.barrier() if writes else None, own)
        for key in ("Conjugate", "Negative") if writes else ():
            own.impl(self.short_name, self.through_resolved_copies, key)
            twin.impl(self.short_name, self.call_public, key)
        # One that gives nothing and writes nothing can only be called for some other effect.
        if (is_random or not self.definition.signature.results) and not writes:
            private.keep_every_call(public)

    def wanted_kernels(self) -> dict[tuple[str, str], Callable[..., Any] | None]:
        """By namespace and dispatch key. None is the bridge."""
        definition = self.definition
        native = self.call_lowered if self.lowered else None
        own: dict[str, Callable[..., Any] | None] = dict.fromkeys([*definition.backends, COMPOSITE], native)
        if definition.reference and COMPOSITE not in definition.backends:
            own[COMPOSITE] = self.reference
        if definition.has_contract:
            own["NestedTensorCPU"] = native  # so that the refusal is ours
        if definition.autocast:
            own |= self.autocasts
        twin = dict(own)
        if any(param.holds_tensors for param in definition.signature.arguments):
            # On any other device, a vendor may have given the public operator a kernel.
            twin = {"CPU": own[COMPOSITE]} | own | {COMPOSITE: self.call_public}
        return {
            (ns, key): kernel
            for ns, kernels in ((self.namespace, own), (self.twin_namespace, twin))
            for key, kernel in kernels.items()
        }

    @functools.cached_property
    def autocasts(self) -> dict[str, Callable[..., Any]]:
        return {f"Autocast{key}": functools.partial(self.autocast, key) for key in private.AUTOCAST_DEVICES}

    def register_kernels(self) -> None:
        wanted = self.wanted_kernels()
        for place, (kernel, library) in list(self.python_kernels.items()):
            if wanted.get(place) != kernel:
                private.unregister(library)
                del self.python_kernels[place]
        for place in [place for place in self.native_kernels if place not in wanted or wanted[place]]:
            bridge.lib.fr_torch_unregister(self.native_kernels.pop(place))
        with bridge.context() as ctx:
            for (ns, key), kernel in wanted.items():
                if kernel and (ns, key) not in self.python_kernels:
                    library = private.lasting_library(ns, "IMPL")
                    library.impl(
                        self.short_name, kernel, key, allow_override=bool(self.definition.defined_by)
                    )
                    self.python_kernels[ns, key] = kernel, library
                elif not kernel and (ns, key) not in self.native_kernels:
                    handle = bridge.lib.fr_torch_register(
                        ctx, self.slot, ns.encode(), self.short_name.encode(), key.encode()
                    )
                    ctx.check(not handle)
                    self.native_kernels[ns, key] = handle
        self.choose_direct()
        overrides.observe(self.name, self.note_overrides)

    def choose_direct(self) -> None:
        if not self.definition.is_overridden and overrides.exist(self.name):
            digest = f"{self.definition.digest} overridden"
            self.definition = dataclasses.replace(self.definition, is_overridden=True, digest=digest)
        self.direct = self.call_public if self.definition.is_overridden else self.call_twin
        entries.update(self)

    def note_overrides(self) -> None:
        old = self.definition
        self.choose_direct()
        if self.definition is not old:  # a graph may have inlined the operator
            compiling.declare([(self.public, self.definition)], stale=True)

    def converts(self, *args: Any) -> bool:
        """Whether PyTorch can convert these for the twin. If not, nothing has run, and the public operator
        takes them, if one is something like an fx Proxy, or refuses them under its own name."""
        return private.accepts(self.twin, args, {})

    def call_public(self, *args: Any, **kwargs: Any) -> Any:
        signature = self.definition.signature
        positional, keywords = signature.split(signature.bind(args, kwargs))
        return self.public(*positional, **keywords)

    def through_resolved_copies(self, *args: Any, **kwargs: Any) -> Any:
        """For conjugate and negative views. PyTorch's own way takes only one written tensor, if returned."""
        signature = self.definition.signature
        values = signature.bind(args, kwargs)
        resolved = [map_tensors(lambda t: t.resolve_conj().resolve_neg(), value) for value in values]
        pairs = [
            (param, given, copy)
            for param, *forms in zip(signature.arguments, values, resolved, strict=True)
            for given, copy in zip(*map(tensors, forms), strict=True)
            if param.written
        ]
        holders = collections.Counter(private.storage_of(given) for _, given, _ in pairs)
        for param, given, copy in pairs:
            if copy is not given and holders[private.storage_of(given)] > 1:
                raise RuntimeError(
                    f"{signature.label}: {param.name} is a conjugate or negative view, so it must not share "
                    "a storage with another written tensor"
                )
        results = signature.unpack(self.call_public(*resolved))
        for _, given, copy in pairs:
            if copy is not given:
                resize_out(given, copy).copy_(copy)
        returned = zip(signature.results, results, strict=True)
        return signature.pack([values[p.argument] if p.returns_argument else new for p, new in returned])

    def out_by_copying(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch can trace an .out overload only from 2.13, and only one that writes nothing else."""
        definition = self.definition
        assert definition.base
        signature, values = definition.signature, definition.signature.bind(args, kwargs)
        check_shapes(definition.native, signature.arguments, values)
        results = signature.unpack(definition.call(private.defined_operator(definition.base), values))
        outs = values[-len(results) :]
        return signature.pack(
            [resize_out(out, result).copy_(result) for out, result in zip(outs, results, strict=True)]
        )

    def call_lowered(self, *args: Any, **kwargs: Any) -> Any:
        assert self.lowered
        definition = self.definition
        return self.lowered(definition, definition.signature.bind(args, kwargs))

    def batched(self, *args: Any, **kwargs: Any) -> Any:
        definition = self.definition
        return vmap.batched_call(definition, self.call_public, definition.signature.bind(args, kwargs))

    def random_in_vmap(self, *args: Any, **kwargs: Any) -> Any:
        definition = self.definition
        return vmap.random_call(definition, self.call_public, definition.signature.bind(args, kwargs))

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        compiling.tag_caches()
        definition = self.definition
        return fake_call(definition, definition.signature.bind(args, kwargs))

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        definition = self.definition
        values = definition.signature.bind(args, kwargs)
        # A call with no tensor has no back end's key, so it arrives here whatever its device.
        if definition.backends and not tensors(values):
            kind = device_kind(definition.signature.device(values))
            if kind < abi.BACKENDS.index(COMPOSITE) and definition.native.kernels[kind]:
                return private.call_kernel(self.twin, abi.BACKENDS[kind], values)
        return reference_call(definition, values)

    def shortcut(self, *values: Any) -> Callable[..., Any] | None:
        """For the generated function, where the dispatcher would only pass the call to `autograd`."""
        return self.plain.shortcut(self.definition, values) if self.plain else None

    def autograd(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        definition = self.definition
        if private.in_compiled_dual_level():
            with private.known_dual_level():
                return self.autograd(keys, *args, **kwargs)
        if not private.in_dual_level() and not private.needs_grad(args, kwargs):
            return private.call_below_autograd(self.public, keys, args, kwargs)
        signature = definition.signature
        values = signature.bind(args, kwargs)
        if self.plain and (apply := self.plain.route(definition, values)):
            return apply(self.direct, *values)
        return autograd.differentiate(
            definition,
            values,
            lambda values: private.call_below_autograd(self.public, keys, *signature.split(values)),
        )

    def autocast(self, key: str, /, *args: Any, **kwargs: Any) -> Any:
        definition = self.definition
        signature, device = definition.signature, torch.device(private.AUTOCAST_DEVICES[key]).type
        casts = definition.autocast
        if not isinstance(casts, dict):
            casts = {p.name: casts or "lower" for p in signature.arguments if not p.written}

        def cast(wanted: str, t: torch.Tensor) -> torch.Tensor:
            if t.device.type != device or not t.is_floating_point() or t.dtype == torch.float64:
                return t
            return t.to(torch.get_autocast_dtype(device) if wanted == "lower" else getattr(torch, wanted))

        pairs = zip(signature.arguments, signature.bind(args, kwargs), strict=True)
        positional, keywords = signature.split(
            [
                map_tensors(functools.partial(cast, casts[p.name]), v) if p.name in casts else v
                for p, v in pairs
            ]
        )
        with private.autocast_off():
            return self.public(*positional, **keywords)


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
    if definition.native.flags & abi.DATA_DEPENDENT:
        names.add("dynamic_output_shape")
    if definition.waits_for_device:
        names.add("cudagraph_unsafe")
    return [getattr(torch.Tag, name) for name in sorted(names) if hasattr(torch.Tag, name)]

"""Records a call while it really runs. So its result is right whether or not the record proves usable."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ferrule._capture import formula_rules, step_rules  # noqa: F401  (they fill RULES)
from ferrule._capture.arguments import Template
from ferrule._capture.graph import (
    Call,
    Graph,
    Node,
    OnlyDims,
    Unfit,
    Unsupported,
    leaves,
    map_leaves,
    require,
)
from ferrule._capture.record import ARGUMENTS, STATE, Access, Record
from ferrule._capture.rules import RULES
from ferrule._capture.sizes import Dims, Polynomial, Size, product
from ferrule._capture.traced_int import TracedInt, traced
from ferrule._capture.writes import uncounted_writes
from ferrule._runtime import abi
from ferrule._torch import private
from ferrule._torch.operator import COMPOSITE, Operator
from ferrule._torch.registry import defined_operator
from ferrule._torch.signature import tensors

_FACTS = {
    "dim",
    "ndimension",
    "is_floating_point",
    "is_complex",
    "is_contiguous",
    "element_size",
    "get_device",
}
_FACTS |= {"is_inference", "is_conj", "is_neg", "is_signed", "type", "result_type", "__hash__"}
_RAW = {
    "stride",
    "storage_offset",
    "data_ptr",
    "untyped_storage",
    "storage",
    "numpy",
    "__array__",
    "__dlpack__",
}
_RAW |= {"as_strided", "as_strided_", "set_", "resize_", "__set__", "__repr__", "__format__", "__deepcopy__"}
_PLAIN = (
    bool,
    int,
    float,
    complex,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
_local = threading.local()


class Abandon(BaseException):
    """The call cannot go on under the tracer, and must start again without it."""


class _Seen(NamedTuple):
    tensor: weakref.ref[Tensor]
    node: Node
    version: int | None  # None where a change is no concern


def current() -> Tracer | None:
    return None if torch.compiler.is_compiling() else getattr(_local, "tracer", None)


def annotation(tensor: Tensor | None) -> Any:
    """What `annotate` said of it, if it has not been written since."""
    trace = current()
    if trace is None or tensor is None:
        return None
    with trace.unrecorded():
        held, version, note = trace.notes.get(id(tensor), (None, 0, None))
        return note if held is tensor and version == private.version(tensor) else None


def unrecorded() -> contextlib.AbstractContextManager[None]:
    trace = current()
    return trace.unrecorded() if trace else contextlib.nullcontext()


def stride(tensor: Tensor, dim: int) -> int:
    """For a choice that changes no value, since a program lays its tensors out anew."""
    with unrecorded():
        return tensor.stride(dim)


def _storages(found: Sequence[Tensor]) -> set[int]:
    return {
        private.storage_of(t)
        for t in found
        if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided
    }


def _on_a_copy(function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    function(x := x.clone(), *args, **kwargs)
    return x


def _on_copies(op: Operator, *values: Any) -> list[Tensor]:
    """The results of a declared operator, and then the new values of what it writes."""
    signature = op.definition.signature
    pairs = [
        (p, value.clone() if p.written and value is not None else value)
        for p, value in zip(signature.arguments, values, strict=True)
    ]
    results = signature.unpack(op.call_public(*(value for _, value in pairs)))
    return [*results, *(value for p, value in pairs if p.written and value is not None)]


class Tracer(TorchFunctionMode):
    def __init__(self, parts: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.parts = Graph(), {id(part): index for index, part in enumerate(parts)}
        self.sizes = self.graph.sizes
        self.obstacle: str | None = None
        self.in_inference_mode, self.random_state = torch.is_inference_mode_enabled(), torch.get_rng_state()
        self.inside: set[int] = set()  # the storages that the call made, and those of its states
        self.wrote_outside = False  # so the call cannot start again
        self.reads: list[Access] = []
        self.commits: list[Access] = []
        self.notes: dict[Any, Any] = {}  # for the traced code's own use
        self.operators: set[Operator] = set()
        self.elements = 0  # of all results, as a measure of the work
        self.seen: dict[int, _Seen] = {}
        self.outside: dict[int, Tensor | None] = {}  # storages that outlive the call
        self.weights: list[tuple[Node, weakref.ref[Tensor]]] = []
        self.folded: set[Node] = set()
        self.first_dims: dict[Node, Dims] = {}
        self.guessed: dict[Node, Dims] = {}

    def give_up(self, reason: str) -> None:
        """The call goes on, unrecorded."""
        self.obstacle = self.obstacle or reason

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _local.tracer = self
        try:
            # Inference tensors would not count their writes.
            with torch.inference_mode(False), torch.no_grad(), self:
                yield
        finally:
            _local.tracer = None
            self.notes.clear()
        if not torch.equal(self.random_state, torch.get_rng_state()):
            self.give_up("it draws random numbers")

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        watcher = sys.getprofile()
        sys.setprofile(None)
        _local.tracer = None
        try:
            with private.without_torch_function():
                yield
        finally:
            _local.tracer = self
            sys.setprofile(watcher)

    # Tensors and their nodes.

    def remember(self, tensor: Tensor, node: Node) -> None:
        is_watched = node.root().kind != "state" and not tensor.is_inference()
        self.seen[id(tensor)] = _Seen(
            weakref.ref(tensor), node, private.version(tensor) if is_watched else None
        )

    def add_input(
        self, tensor: Tensor, kind: str, stage: int, static: Sequence[int] = (), order: Any = None
    ) -> Node:
        dims = [n if d in static else self.sizes.symbol(n, stage) for d, n in enumerate(tensor.shape)]
        node = self.graph.add(kind, dims, tensor.dtype, detail=order)
        self.first_dims[node] = node.dims
        self.outside[private.storage_of(tensor)] = tensor
        self.inside |= _storages([tensor] * (kind == "state"))
        self.remember(tensor, node)
        return node

    def node_of(self, tensor: Tensor) -> Node:
        seen = self.seen.get(id(tensor))
        if seen is not None and seen.tensor() is tensor:
            if seen.version is not None and seen.version != private.version(tensor):
                raise Unfit("it reads a tensor that it has written through a view")
            return seen.node
        if (
            not private.is_real(tensor)
            or tensor.layout != torch.strided
            or tensor.is_nested
            or tensor.is_quantized
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            raise Unfit(f"it uses an unusual tensor, of type {type(tensor).__name__}")
        node = self.graph.add("weight", tensor.shape, tensor.dtype)
        self.weights.append((node, weakref.ref(tensor)))
        self.outside.setdefault(private.storage_of(tensor), None)
        self.remember(tensor, node)
        return node

    def symbolic(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.node_of(value)
        if type(value) is TracedInt:
            return self.sizes.simplify(value.size) if value.sizes is self.sizes else int(value)
        if not isinstance(value, _PLAIN) and not any(value is kind for kind in (bool, int, float)):
            raise Unfit(f"it passes a {type(value).__name__} to PyTorch")
        return value

    def example(self, value: Any) -> Any:
        return self.sizes.example(value) if type(value) is Polynomial else value

    def finish(self, results: Sequence[Tensor]) -> None:
        """Raises Unfit unless the record is all that the call did."""
        for node, reference in self.weights:
            node.detail = reference()
            if node.detail is None:
                self.give_up("a tensor comes from outside PyTorch")
        if self.obstacle:
            raise Unfit(self.obstacle)
        kept = {id(tensor) for result in results for tensor in (result, private.view_base(result))}

        def has_escaped() -> bool:
            alive = (
                seen.node for key, seen in self.seen.items() if key not in kept and seen.tensor() is not None
            )
            return any(node.kind not in ("input", "state", "weight") for node in alive)

        if has_escaped() and (gc.collect(1), has_escaped())[1]:
            raise Unfit("it keeps a tensor that it does not return")

    def record(self, inputs: list[Node], counts: list[Size], tables: list[Any], template: Template) -> Record:
        results, sizes = [*map(self.node_of, template.tensors)], [*map(self.sizes.simplify, template.sizes)]
        storages = [*map(private.storage_of, template.tensors)]
        aliases = [storage in self.outside or storages.count(storage) > 1 for storage in storages]
        dense = [tensor.is_contiguous() for tensor in template.tensors]
        template.tensors, template.sizes = [], []
        found = self.first_dims, self.guessed, self.folded, self.operators, self.reads, self.commits
        return Record(self.graph, inputs, counts, *found, tables, template, results, sizes, aliases, dense)

    def annotate(self, tensor: Tensor, note: Any) -> None:
        with self.unrecorded():
            self.notes[id(tensor)] = tensor, private.version(tensor), note

    # For stateful arguments, such as a cache, whose own code calls these.

    def _part(self, part: Any) -> int:
        if id(part) not in self.parts:
            raise Abandon(f"it uses a {type(part).__name__} that is not an argument")
        return self.parts[id(part)]

    def _known_at_start(self, value: Any) -> Any:
        return (
            self.sizes.fix(value)
            if type(value) is Polynomial and self.sizes.stage(value) > ARGUMENTS
            else value
        )

    def read(self, part: Any, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Each run starts with this call too. It gives counts, and pairs of a tensor that may be written and the
        order of its dimensions in memory."""
        index = self._part(part)
        with self.unrecorded():
            values = function(part, *_examples(arguments))
            bound = [
                self.sizes.symbol(value, STATE)
                if type(value) is int
                else self.add_input(value[0], "state", STATE, order=value[1])
                for value in values
            ]
            recorded = map_leaves(self._known_at_start, map_leaves(self.symbolic, arguments))
        self.reads.append(Access(index, function, recorded, bound))
        return [traced(self.sizes, b) if type(v) is int else v[0] for v, b in zip(values, bound, strict=True)]  # type: ignore[arg-type]

    def commit(self, part: Any, function: Callable[..., Any], *arguments: Any) -> None:
        """This call is made once a run has succeeded, so that one which fails leaves the state as it was."""
        self.commits.append(Access(self._part(part), function, map_leaves(self.symbolic, arguments)))

    def opaque(
        self, function: Callable[..., Tensor], dims: Sequence[Any], *args: Any, is_effect: bool = False
    ) -> Tensor:
        """Records a call of a function, which gives a new tensor of these sizes, and not what it does."""
        with self.unrecorded():
            result = function(*_examples(args))
            try:
                node = self._torch_node(
                    Call(function, map_leaves(self.symbolic, args), {}),
                    map_leaves(self.symbolic, tuple(dims)),
                    result.dtype,
                )
                node.is_effect, node.is_late = is_effect, node.is_late or is_effect
                node.detail = result if is_effect else None
                self.remember(result := result.clone() if is_effect else result, node)
            except Unfit as reason:
                self.give_up(str(reason))
        return result

    # Calls of PyTorch.

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        watcher = sys.getprofile()
        sys.setprofile(None)
        try:
            return self._handle(func, args, kwargs or {})
        finally:
            sys.setprofile(watcher)

    def _handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and func not in RULES:
            name, result = getattr(func.__self__, "__name__", ""), func(*args)
            if name != "shape" and name != "nbytes" and not isinstance(result, Tensor):
                return result
        elif name in _FACTS and len(args) == 1 and not (name == "type" and kwargs):
            return func(*args, **kwargs)
        if type(func) is types.FunctionType and not func.__globals__.get("__name__", "").startswith("torch."):
            # PyTorch names the function by looking it up, and so has found a patch that is already running.
            raise Abandon(f"PyTorch's {name} has been replaced")
        given = [value for value in leaves((args, kwargs)) if isinstance(value, Tensor)]
        versions = list(map(private.version, given))
        uncounted = uncounted_writes(func, name, given, args, kwargs)
        if uncounted:
            self.give_up("it writes an argument, a parameter or a buffer")
        if not self.obstacle:
            try:
                call = Call(func, map_leaves(self.symbolic, args), map_leaves(self.symbolic, kwargs))
            except (Unfit, Unsupported) as reason:
                self.give_up(str(reason) or "a tensor has too many dimensions")
        with torch.inference_mode() if self.obstacle and self.in_inference_mode else contextlib.nullcontext():
            result = func(*_examples(args), **_examples(kwargs))
        written = [t for t, version in zip(given, versions, strict=True) if private.version(t) != version]
        self.wrote_outside |= not self.inside >= _storages(written + uncounted)
        self.inside |= _storages(tensors(result)) - _storages(given)
        if self.obstacle:
            return result
        try:
            return self._record(name, call, args, kwargs, written, result)
        except (Unfit, Unsupported) as reason:
            self.give_up(str(reason) or f"{name} has too many dimensions")
            return result

    def _sizes_read(self, name: str, call: Call) -> Any:
        dims = self.graph.dims(call.args[0])
        if name in ("numel", "nelement", "nbytes"):
            return traced(
                self.sizes, product(dims) * (call.args[0].dtype.itemsize if name == "nbytes" else 1)
            )
        dim = 0 if name == "__len__" else call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
        if dim is not None:
            return self.sizes.fix(dims[0]) if name == "__len__" else traced(self.sizes, dims[dim])
        return torch.Size([traced(self.sizes, size) for size in dims])

    def _record(
        self, name: str, call: Call, args: Any, kwargs: Any, written: list[Tensor], result: Any
    ) -> Any:
        if name in ("shape", "size", "numel", "nelement", "nbytes", "__len__"):
            return self._sizes_read(name, call)
        if name in _RAW:
            raise Unfit(f"it calls {name}")
        if torch.is_autocast_enabled("cpu") or torch.is_inference_mode_enabled() or torch.is_grad_enabled():
            if name != "_set_grad_enabled":
                raise Unfit("it turns on autocast, gradients or inference mode")
        nodes = [value for value in leaves((call.args, call.kwargs)) if type(value) is Node]
        writes_state = any(self.seen[id(t)].node.root().kind == "state" for t in written)
        if not writes_state and any(private.storage_of(t) in self.outside for t in written):
            raise Unfit("it writes an argument, a parameter or a buffer")
        made = tensors(result)
        self.elements += sum(tensor.numel() for tensor in made)
        op = _declared(call.function)
        if (
            op is None
            and type(call.function) in (private.OpOverload, private.OpOverloadPacket)
            and not made
            and not written
        ):
            raise Unfit(f"{call.function} may have an effect of its own")
        if op is not None:
            self._record_step(op, call, op.definition.signature.bind(args, kwargs), made, writes_state)
        elif written:
            is_first = any(t is args[0] for t in written) and "out" not in kwargs
            if writes_state or not is_first or len({*map(private.storage_of, written)}) > 1:
                raise Unfit(f"{name} writes an argument that is not its first")
            self._record_values(call, nodes, [args[0]], functools.partial(_on_a_copy, call.function))
            self._write_through(args[0], call.args[0])
        elif made:
            if len(made) != sum(1 for _ in leaves(result)):
                raise Unfit(f"{name} gives more than tensors")
            self._record_values(call, nodes, result, call.function)
            if name == "data":  # whose writes the original does not count
                self.outside.setdefault(private.storage_of(result), None)
        elif nodes and not self.folded.issuperset(nodes):
            if not isinstance(result, bool | int | float | list) or (
                type(result) is not bool and any(node.is_late for node in nodes)
            ):
                raise Unfit(f"its code depends on the values of its results, through {name}")
            check = self._torch_node(call, (), None, "check")
            check.detail, check.is_effect = result, True
        return result

    def _write_through(self, view: Tensor, before: Node) -> None:
        """Where it is a plain slice, its base gets a new value too. Any other alias can no longer be read."""
        if before.kind == "view":  # whether a reshape copies depends on which sizes are 1
            for size in self.graph.dims(before.root()):
                self.sizes.equal(size, 1)
        base = private.view_base(view)
        seen = self.seen.get(id(base))
        if base is not None and seen and seen.tensor() is base and seen.version == private.version(base) - 1:
            with contextlib.suppress(Unsupported):
                self.remember(base, self.graph.overwrite(seen.node, before, self.node_of(view)))

    def _torch_node(self, call: Call, dims: Dims, dtype: Any, kind: str = "torch") -> Node:
        node = self.graph.add(kind, dims, dtype)
        node.call = call
        node.is_late = any(
            type(value) is Node and value.is_late for value in leaves((call.args, call.kwargs))
        )
        return node

    def _by_rule(self, call: Call, results: Sequence[Tensor]) -> list[Node] | Dims | None:
        """The results' nodes, or only the sizes of one."""
        rule = RULES.get(call.function)
        # A contract describes its results with empty tensors on the meta device.
        if rule is None or not all(t.is_cpu or (t.is_meta and call.function is torch.empty) for t in results):
            return None
        try:
            found = rule(self.graph, results[0].dtype if results else None, *call.args, **call.kwargs)
        except OnlyDims as known:
            return known.dims if len(results) == 1 and self._fits(known.dims, results[0]) else None
        except (
            Unsupported,
            TypeError,
            AttributeError,
            ValueError,
            IndexError,
        ):  # a form that it does not take
            return None
        nodes = found if isinstance(found, list) else [found]
        fits = len(nodes) == len(results) and all(
            n.dtype == t.dtype and self._fits(n.dims, t) for n, t in zip(nodes, results, strict=True)
        )
        return nodes if fits or not results else None

    def _fits(self, dims: Dims, tensor: Tensor) -> bool:
        return tuple(map(self.sizes.example, dims)) == tensor.shape

    def _guessed(self, call: Call, source: Call, result: Tensor) -> Node:
        """Each run checks its sizes. One is taken to be fixed if only fixed sizes in `source` have its value."""
        given = [
            size
            for value in leaves((source.args, source.kwargs))
            for size in (self.graph.dims(value) if type(value) is Node else [value])
        ]
        varying = {self.sizes.example(size) for size in given if type(size) is Polynomial}
        fixed = {size for size in given if type(size) is int} - varying
        stage = STATE + 1 + len(self.graph.nodes)
        dims = tuple(n if n in fixed or not varying else self.sizes.symbol(n, stage) for n in result.shape)
        node = self._torch_node(call, dims, result.dtype)
        node.is_effect, self.guessed[node] = dims != result.shape, dims  # others may need its symbols
        return node

    def _record_values(
        self, call: Call, operands: list[Node], result: Any, function: Callable[..., Any]
    ) -> None:
        results, first = tensors(result), len(self.graph.nodes)
        is_single = isinstance(result, Tensor) or function is not call.function
        if self.folded.issuperset(operands) and not any(
            type(v) is Polynomial for v in leaves((call.args, call.kwargs))
        ):
            for tensor in results:
                self.folded.add(
                    node := self.graph.add("weight", tensor.shape, tensor.dtype, detail=tensor.clone())
                )
                self.remember(tensor, node)
            return
        found = self._by_rule(call, results)
        call = call._replace(function=_PORTABLE.get(function, function))
        if isinstance(found, list):
            new = set(self.graph.nodes[first:])
            if is_single and found[0] in new:
                found[0].call = call
            elif not is_single:
                self._attach(call, found, first)
        elif is_single:
            found = [
                self._guessed(call, call, results[0])
                if found is None
                else self._torch_node(call, found, results[0].dtype)
            ]
        else:
            found = self._items(call, results)
        for tensor, node in zip(results, found, strict=True):
            self.remember(tensor, node)

    def _attach(self, call: Call, nodes: Sequence[Node], first: int) -> None:
        """Says how PyTorch would make the several results of one call, whose nodes start at `first`."""
        new, whole = set(self.graph.nodes[first:]), self._torch_node(call, (), None)
        self.graph.nodes.insert(first, self.graph.nodes.pop())
        for index, node in enumerate(nodes):
            if node in new:
                node.call = Call(operator.getitem, (whole, index), {})

    def _items(self, call: Call, results: Sequence[Tensor]) -> list[Node]:
        whole = self._torch_node(call, (), None)
        count = self._torch_node(Call(len, (whole,), {}), (), None, "check")
        count.detail, count.is_effect = len(results), True
        return [self._guessed(Call(operator.getitem, (whole, i), {}), call, t) for i, t in enumerate(results)]

    def _described(
        self, op: Operator, values: list[Any], results: Sequence[Tensor]
    ) -> list[tuple[Dims, Any]]:
        """The results' sizes, from the contract, whose Python is traced like any other."""
        definition = op.definition
        require(
            definition.has_contract
            and not definition.native.flags & abi.DATA_DEPENDENT
            and {"CPU", COMPOSITE} & {*definition.backends}
        )
        require(
            all(p.described and p.argument < 0 for p in definition.signature.results)
            and all(t.is_cpu and t.is_contiguous() for t in results)
        )
        require(
            all(
                p.code.lstrip("?[") in "Tifbsd" and "[[" not in p.code and p.code != "[?i"
                for p in definition.signature.arguments
            )
        )
        if not results:
            return []
        assert definition.describe
        with self:
            described = definition.describe(torch.device("meta"), *values)
        if self.obstacle:
            self.obstacle = None
            raise Unsupported
        return [(self.node_of(shape).dims, t.dtype) for shape, t in zip(described, results, strict=True)]

    def _record_step(
        self, op: Operator, call: Call, given: list[Any], results: list[Tensor], writes_state: bool
    ) -> None:
        self.operators.add(op)
        signature, first = op.definition.signature, len(self.graph.nodes)
        if "nondeterministic_seeded" in op.definition.tags:
            raise Unfit("it draws random numbers")
        found = self._by_rule(call._replace(function=op.public), results)
        if isinstance(found, list):
            found[0].call = call
            for tensor in results:
                self.remember(tensor, found[0])
            return
        values = signature.bind(call.args, call.kwargs)
        written = [i for i, p in enumerate(signature.arguments) if p.written and given[i] is not None]
        if (
            writes_state
            or any(signature.arguments[i].code not in ("T", "?T") for i in written)
            or len(results) != len(signature.results)
        ):
            raise Unfit(f"{op.name} writes a list or a cache, or gives more than tensors")
        changed = [given[i] for i in written]
        if not results and not changed:
            raise Unfit(f"{op.name} has an effect of its own")
        call = Call(functools.partial(_on_copies, op), values, {})
        try:
            for tensor, i in zip(changed, written, strict=True):
                self.remember(tensor, values[i])
            whole, nodes = step_rules.step(self.graph, op, values, self._described(op, given, results))
            nodes += [
                self.graph.add("result", values[i].dims, values[i].dtype, (whole,), -1 - i) for i in written
            ]
            self._attach(call, nodes, first)
        except Unsupported:
            nodes = self._items(call, [*results, *changed])
        for tensor, node in zip([*results, *changed], nodes, strict=True):
            self.remember(tensor, node)


# A program may lay a tensor out otherwise than PyTorch did.
def _view(x: Tensor, /, *sizes: Any, **named: Any) -> Tensor:
    return x.contiguous().view(*sizes, **named)


_PORTABLE: dict[Any, Any] = {Tensor.view_as: Tensor.reshape_as, Tensor.view: _view}


def _example(value: Any) -> Any:
    return value.example if type(value) is TracedInt else value


def _examples(values: Any) -> Any:
    return map_leaves(_example, values)


def _declared(function: Any) -> Operator | None:
    if type(function) is private.OpOverloadPacket and function.overloads() in (
        ["default"],
        ["default", "out"],
    ):
        function = function.default
    return defined_operator(function.name()) if type(function) is private.OpOverload else None

"""Records a call of a module while it really runs. So its result is right even if the record is of no use."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ferrule._capture import formula_rules, step_rules  # noqa: F401  (they fill RULES)
from ferrule._capture.graph import (
    Abandon,
    Call,
    Node,
    OnlyDims,
    Unfit,
    Unsupported,
    leaves,
    map_leaves,
    require,
)
from ferrule._capture.record import STATE
from ferrule._capture.rules import RULES
from ferrule._capture.sizes import Dims, Polynomial, product
from ferrule._capture.traced_int import traced
from ferrule._capture.tracer import Tracer, examples, storages_of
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


class Recorder(Tracer, TorchFunctionMode):
    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Inference tensors would not count their writes.
        with self.as_current(), torch.inference_mode(False), torch.no_grad(), self:
            yield
        if not torch.equal(self.random_state, torch.get_rng_state()):
            self.give_up("it draws random numbers")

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
            result = func(*examples(args), **examples(kwargs))
        written = [t for t, version in zip(given, versions, strict=True) if private.version(t) != version]
        self.wrote_outside |= not self.inside >= storages_of(written + uncounted)
        self.inside |= storages_of(tensors(result)) - storages_of(given)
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
        is_on = (
            torch.is_autocast_enabled("cpu") or torch.is_inference_mode_enabled() or torch.is_grad_enabled()
        )
        if is_on and name != "_set_grad_enabled":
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
        """Each run checks its sizes. One is taken as fixed if only fixed sizes in `source` have its value."""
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
        if op.definition.is_overridden:
            raise Unfit(f"another kernel is registered for {op.name}")
        found = self._by_rule(call._replace(function=op.public), results)
        if isinstance(found, list):
            found[0].call = call
            for tensor in results:
                self.remember(tensor, found[0])
            return
        values = signature.bind(call.args, call.kwargs)
        written = [i for i, p in enumerate(signature.arguments) if p.written and given[i] is not None]
        writes_list = any(signature.arguments[i].code not in ("T", "?T") for i in written)
        if writes_list or len(results) != len(signature.results):
            raise Unfit(f"{op.name} writes a list, or gives more than tensors")
        if writes_state:
            if results or any(values[i].root().kind != "state" for i in written):
                raise Unfit(f"{op.name} writes a cache and something else")
            step_rules.step(self.graph, op, values, self._described(op, given, results))[0].is_effect = True
            return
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


def _declared(function: Any) -> Operator | None:
    if type(function) is private.OpOverloadPacket and function.overloads() in (
        ["default"],
        ["default", "out"],
    ):
        function = function.default
    return defined_operator(function.name()) if type(function) is private.OpOverload else None

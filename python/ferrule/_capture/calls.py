"""Turns one call into nodes: by its rule, as a step of a declared operator, or left to PyTorch."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ferrule._capture import complex_rules, index_rules, integers, layer_rules, reduction_rules  # noqa: F401  (they fill RULES)
from ferrule._capture.nodes import (
    Call,
    InParts,
    Node,
    OnlyDims,
    Unfit,
    Unsupported,
    leaves,
    require,
)
from ferrule._capture.placing import place_write
from ferrule._capture.record import STATE
from ferrule._capture.rules import RULES
from ferrule._capture.sizes import Dims, Polynomial
from ferrule._capture.stand_ins import PORTABLE, count_of_tensors, on_copies
from ferrule._capture.tracer import Tracer, storages_of
from ferrule._runtime import abi
from ferrule._torch import private
from ferrule._torch.operator import COMPOSITE, Operator
from ferrule._torch.signature import tensors


class CallTracer(Tracer, TorchFunctionMode):
    on_obstacle: Callable[[], None] | None = None  # it may raise Abandon

    @contextlib.contextmanager
    def _within_a_call(self) -> Iterator[None]:
        """Records what the recorder itself runs."""
        on_obstacle, self.on_obstacle = self.on_obstacle, None
        try:
            with self:
                yield
        finally:
            self.on_obstacle = on_obstacle

    def _by_rule(self, call: Call, results: Sequence[Tensor]) -> list[Node] | OnlyDims | None:
        """The results' nodes, or only the sizes of one."""
        rule = RULES.get(call.function)
        # A contract describes its results with empty tensors on the meta device.
        if rule is None or not all(t.is_cpu or (t.is_meta and call.function is torch.empty) for t in results):
            return None
        try:
            found = rule(self.graph, results[0].dtype if results else None, *call.args, **call.kwargs)
        except OnlyDims as known:
            return known if len(results) == 1 and self._fits(known.dims, results[0]) else None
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
        node = self.torch_node(call, dims, result.dtype)
        node.is_effect, self.guessed[node] = dims != result.shape, dims  # others may need its symbols
        return node

    def _values(
        self, call: Call, operands: list[Node], result: Any, function: Callable[..., Any]
    ) -> list[Node]:
        results, first = tensors(result), len(self.graph.nodes)
        is_single = isinstance(result, Tensor)
        if self.folded.issuperset(operands) and not any(
            type(v) is Polynomial for v in leaves((call.args, call.kwargs))
        ):
            return [self.graph.constant(t.clone()) for t in results]
        found = self._by_rule(call, results)
        call = call._replace(function=PORTABLE.get(function, function))
        if isinstance(found, list):
            new = set(self.graph.nodes[first:])
            if is_single and found[0] in new:
                found[0].call = call
            elif not is_single:
                self._attach(call, found, first)
            return found
        if not is_single:
            return self._items(call, results)
        if found is None:
            return [self._guessed(call, call, results[0])]
        node = self.torch_node(call, found.dims, results[0].dtype)
        if isinstance(found, InParts):
            self.graph.parts[node] = found.parts
        return [node]

    def _attach(self, call: Call, nodes: Sequence[Node], first: int) -> None:
        """Says how PyTorch would make the several results of one call, whose nodes start at `first`."""
        new, whole = set(self.graph.nodes[first:]), self.torch_node(call, (), None)
        self.graph.nodes.insert(first, self.graph.nodes.pop())
        for index, node in enumerate(nodes):
            if node in new:
                node.call = Call(operator.getitem, (whole, index), {})

    def _items(self, call: Call, results: Sequence[Tensor]) -> list[Node]:
        whole = self.torch_node(call, (), None)
        count = self.torch_node(Call(count_of_tensors, (whole,), {}), (), None, "check")
        count.detail, count.is_effect = repr(len(results)), True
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
        with self._within_a_call():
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
        if any(p.flags & abi.HANDLE for p in signature.arguments):
            raise Unfit(f"{op.name} keeps state behind a handle")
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
            if any(values[i].root().kind != "state" for i in written):
                raise Unfit(f"{op.name} writes a cache and something else")
            whole, nodes = self.graph.step(op, values, self._described(op, given, results))
            whole.is_effect = True
            if results:
                self._attach(Call(functools.partial(on_copies, op), values, {}), nodes, first)
            for tensor, node in zip(results, nodes, strict=True):
                self.remember(tensor, node)
            return
        changed = [given[i] for i in written]
        if not results and not changed:
            raise Unfit(f"{op.name} has an effect of its own")
        call = Call(functools.partial(on_copies, op), values, {})
        try:
            whole, nodes = self.graph.step(op, values, self._described(op, given, results))
            nodes += [
                self.graph.add("result", values[i].dims, values[i].dtype, (whole,), -1 - i) for i in written
            ]
            self._attach(call, nodes, first)
        except Unsupported:
            nodes = self._items(call, [*results, *changed])
        shared = storages_of(tensors(given))
        for tensor, node in zip(results, nodes, strict=False):
            if not any(tensor is other for other in changed):
                if private.storage_of(tensor) in shared:
                    raise Unfit(f"{op.name} gives a view")
                self.remember(tensor, node)
        for tensor, node in zip(changed, nodes[len(results) :], strict=True):
            place_write(self, tensor, node)

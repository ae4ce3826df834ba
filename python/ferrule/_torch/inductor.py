"""Ferrule's uses of Inductor's private names, and its mends of Inductor's faults."""

from __future__ import annotations

import importlib.util
import operator
from collections.abc import Callable
from typing import Any

import torch

from ferrule._torch.private import OpOverload, storage_of

MODULE = "torch._inductor.lowering"
PASSES = "torch._inductor.fx_passes.post_grad"


def set_decomposition(op: OpOverload, function: Callable[..., Any] | None) -> None:
    from torch._inductor import decomposition

    decomposition.decompositions.pop(op, None)
    if function:
        decomposition.decompositions[op] = function
    decomposition.fast_random_decomps.cache_clear()


# The releases whose Inductor has been read for the function below.
SWAPS_OUTS = torch.__version__.startswith(("2.13.", "2.14.", "2.15.", "2.16."))


def steer_out_variants(
    is_ours: Callable[[Any], bool], out_variant: Callable[[Any], OpOverload | None]
) -> None:
    """Inductor swaps in an operator's .out overload to reuse buffers, but its own way of doing so fails on
    dynamic sizes and in AOTInductor. So ours get the ordinary call, which is then made an .out call."""
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    finder = _optional_module("torch._library._out_variant")
    if finder is None:
        return
    find, create = finder.to_out_variant, ir.FallbackKernel.create.__func__  # type: ignore[attr-defined]
    finder.to_out_variant = lambda op: None if is_ours(op) else find(op)
    if not SWAPS_OUTS:
        return

    def create_with_out(cls: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        result = create(cls, kernel, *args, **kwargs)
        out = out_variant(kernel)
        if out is None or V.graph.cpp_wrapper or V.graph.fx_wrapper:
            return result
        if type(result) is ir.FallbackKernel:  # from 2.14, a lone result has no node apart from its call
            result = _split_result(result)
        if type(result) is ir.MultiOutput:
            call: Any = result.inputs[0]
            call.__class__, result.__class__ = ir.ExternKernelMultiOut, ir.AllocatingMultiOutput
            call.out_arg_names, call.out_variant_output_nodes = [out._schema.arguments[-1].name], [result]
            call.python_kernel_name = f"torch.ops.{out}"
        return result

    ir.FallbackKernel.create = classmethod(create_with_out)  # type: ignore[method-assign, assignment]


def _split_result(call: Any) -> Any:
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    layout, call.layout = call.layout, ir.MultiOutputLayout(device=call.get_device())
    result = ir.MultiOutput(layout, call, [])
    call.outputs = [result]
    if call.get_name() in V.graph.unaligned_buffers:
        V.graph.unaligned_buffers.add(result.get_name())
    return result


def _optional_module(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def keep_storage_offsets() -> None:
    """Inductor has no lowering for a view's storage offset and ends up with 0, so with dynamic sizes a custom
    operator's write to cache[1] lands in cache[0]. The traced value is the right one."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def traced_offset(tensor: Any) -> Any:
        return _expression(V.graph.current_node.meta["val"])

    op = torch.ops.aten.sym_storage_offset.default
    if op not in lowering.lowerings or op in lowering.fallbacks:
        lowering.fallbacks.discard(op)
        lowering.register_lowering(op)(traced_offset)


def rebase_input_views() -> None:
    """as_strided counts its offset from the storage's start, but before 2.13 Inductor counts from the input's
    first element. So a write to a view of whole[1] lands in whole[2]."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    if not torch.__version__.startswith(("2.10.", "2.11.", "2.12.")):
        return
    op = torch.ops.aten.as_strided.default
    lower = lowering.lowerings[op]

    def as_strided(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
        outermost = lowering.lowerings[op]
        if outermost is not as_strided and outermost.__qualname__ == as_strided.__qualname__:
            return lower(x, size, stride, storage_offset)
        buffer = x
        while isinstance(buffer, ir.MutableBox | ir.BaseView):
            buffer = buffer.data
        if storage_offset is not None and isinstance(buffer, ir.InputBuffer):
            for node in V.graph.graph.find_nodes(op="placeholder"):
                if V.graph.qualify_name(node.target) == buffer.name:
                    storage_offset -= _expression(node.meta["val"].storage_offset())
        return lower(x, size, stride, storage_offset)

    # Each copy of Ferrule in the process comes here, and the offset must move only once.
    if lower.__qualname__ != as_strided.__qualname__:
        lowering.lowerings[op] = as_strided


def restore_written_copies() -> None:
    """Inductor puts the view `x[2:4]` in the place of its copy, yet a custom operator's write still counts
    from the copy's start, and so reads x[0:2]. Where the layout has changed, this puts the copy back."""
    from torch._inductor.fx_passes import post_grad
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    remove_noops, reinplace = post_grad.remove_noop_ops, post_grad.reinplace_inplaceable_ops

    def writes(graph: torch.fx.Graph) -> list[Any]:
        return graph.find_nodes(op="call_function", target=torch.ops.higher_order.auto_functionalized_v2)

    def layout(base: Any) -> tuple[Any, ...]:
        return (base.meta["val"].storage_offset(), *base.meta["val"].stride())

    def note_layouts(graph: torch.fx.Graph) -> None:
        for node in writes(graph):
            node.meta.setdefault("ferrule_layouts", [*map(layout, node.kwargs["_all_bases"])])
        remove_noops(graph)

    def restore(updater: Any, graph: torch.fx.Graph, **options: Any) -> None:
        updater.incremental_update()
        for node in writes(graph):
            bases = list(node.kwargs["_all_bases"])
            for i, traced in enumerate(node.meta.get("ferrule_layouts", ())):
                if not statically_known_true(sym_eq(layout(bases[i]), traced)):
                    value = bases[i].meta["val"]
                    with graph.inserting_before(node), value.fake_mode:
                        bases[i] = graph.call_function(torch.ops.aten.clone.default, (bases[i],))
                        bases[i].meta["val"] = value.clone()
            node.update_kwarg("_all_bases", bases)
        reinplace(updater, graph, **options)

    post_grad.remove_noop_ops, post_grad.reinplace_inplaceable_ops = note_layouts, restore  # type: ignore[assignment]


def _expression(number: int | torch.SymInt) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number


def lower_as(op: OpOverload, function: Callable[..., Any]) -> None:
    """`function` gets a table of ATen's lowerings, then the operator's arguments as Inductor's values."""
    from torch._inductor import lowering

    lowering.register_lowering(op, type_promotion_kind=None)(
        lambda *args: function(lowering.lowerings, *args)
    )


def _may_overlap(first: Any, second: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    def ends_before(a: torch.Tensor, b: torch.Tensor) -> bool:
        last = a.storage_offset() + sum((n - 1) * step for n, step in zip(a.shape, a.stride(), strict=True))
        return a.itemsize == b.itemsize and statically_known_true(last < b.storage_offset())

    return (
        isinstance(first, torch.Tensor)
        and storage_of(first) == storage_of(second)
        and not (ends_before(first, second) or ends_before(second, first))
    )


def has_other_uses(argument: int) -> bool:
    """Whether another node reads the memory of this argument of the node that is being lowered. In a branch
    of torch.cond, those of the graphs around it count too."""
    from torch._inductor.virtualized import V

    def only_passes_on(node: torch.fx.Node) -> bool:
        is_size = getattr(node.target, "__name__", "").startswith("sym_")
        is_view = getattr(node.target, "is_view", False) and node.target is not torch.ops.aten.reshape.default
        return node.op == "output" or node.target is operator.getitem or is_size or is_view

    graph: Any = V.graph
    written = [graph.current_node.args[argument].meta["val"]]
    while True:
        user = graph.current_node
        sharers = [n for n in user.graph.nodes if any(_may_overlap(n.meta.get("val"), w) for w in written)]
        if any(other is not user and not only_passes_on(other) for n in sharers for other in n.users):
            return True
        graph = getattr(graph, "parent", None)
        if graph is None or graph.current_node.target is not torch.ops.higher_order.cond:
            return graph is not None
        pairs = zip(user.graph.find_nodes(op="placeholder"), graph.current_node.args[3], strict=True)
        written = [outer.meta["val"] for inner, outer in pairs if inner in sharers]

"""Records a call of a module while it really runs. So its result is right even if the record is of no use."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._capture import index_rules, integers
from ferrule._capture.calls import CallTracer
from ferrule._capture.memory import EVERYTHING, needs_of_density
from ferrule._capture.nodes import (
    Abandon,
    Call,
    Node,
    Unfit,
    Unsupported,
    leaves,
    map_leaves,
)
from ferrule._capture.placing import place_results, place_write
from ferrule._capture.sizes import Polynomial, product
from ferrule._capture.stand_ins import on_a_copy
from ferrule._capture.traced_int import traced
from ferrule._capture.tracer import Computed, examples, storages_of
from ferrule._capture.writes import uncounted_writes
from ferrule._torch import private
from ferrule._torch.operator import Operator
from ferrule._torch.registry import defined_operator
from ferrule._torch.signature import tensors

# What follows from a tensor's rank and dtype, or is the same for each tensor that a program takes.
_FACTS = {"dim", "ndimension", "ndim", "dtype", "itemsize", "element_size", "type", "result_type", "__hash__"}
_FACTS |= {"is_floating_point", "is_complex", "is_signed", "device", "get_device", "layout", "is_nested"}
_FACTS |= {
    f"is_{kind}"
    for kind in ["cpu", "cuda", "meta", "mps", "xpu", "xla", "mkldnn", "sparse", "sparse_csr", "quantized"]
}
_SIZES = {"shape", "size", "numel", "nelement", "nbytes", "__len__"}
_RESHAPE_IN_PLACE = {"t_", "transpose_", "swapdims_", "swapaxes_", "squeeze_", "unsqueeze_"}
_UNINITIALISED = {"empty", "empty_like", "new_empty"}
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "data", "real", "imag"}
# What sees or changes more of a tensor than its sizes and values.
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
_RAW |= {
    "as_strided",
    "as_strided_",
    "as_strided_copy",
    "as_strided_scatter",
    "set_",
    "resize_",
    "resize_as_",
}
_RAW |= {"__set__", "__delete__", "__repr__", "__format__", "__deepcopy__", "__reduce_ex__", "is_set_to"}
_RAW |= {
    "is_inference",
    "_is_view",
    "backward",
    "grad",
    "sum_to_size",
    "share_memory_",
    "is_shared",
    "empty_strided",
}


class Recorder(CallTracer):
    is_catching: Callable[[], bool] | None = None  # whether users' code would handle an error of this call

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Inference tensors would not count their writes.
        with self.as_current(), torch.inference_mode(False), torch.set_grad_enabled(self.in_grad_mode):
            self.__enter__()  # type: ignore[no-untyped-call]
            try:
                with contextlib.ExitStack() as self._contexts:
                    yield
            finally:
                private.remove_function_mode(self)
            grad_mode = torch.is_grad_enabled()
        if grad_mode != self.in_grad_mode:
            torch.set_grad_enabled(grad_mode)
            self.give_up("it changes the mode of gradients")
        if not torch.equal(self.random_state, torch.get_rng_state()):
            self.give_up("it draws random numbers")

    def go_on_unrecorded(self) -> None:
        """For a call that cannot start again."""
        self.is_irreversible = True
        if self.in_inference_mode:
            self._contexts.enter_context(torch.inference_mode())

    def _fact(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes sure that each run would get the same answer."""
        tensor, answer = args[0], func(*args, **kwargs)
        if self.obstacle:
            return answer
        place = self.known_place(tensor)
        if name == "requires_grad" and self.leaves and place and not place.memory.source:
            self.give_up("it needs gradients")
        elif name == "is_contiguous":
            try:
                place = self.place_of(tensor)
                self.needs |= needs_of_density(place) if len(args) == 1 and not kwargs else EVERYTHING
            except (Unfit, Unsupported) as reason:
                self.give_up(str(reason))
        elif place is None or (place.memory.source and place.memory.source.kind == "weight"):
            weight = (place.memory.base.tensor() if place else tensor) if name == "requires_grad" else tensor
            for field in (
                ("requires_grad",) if name == "requires_grad" else () if place else ("dtype", "ndim")
            ):
                self.asked[id(weight), field] = weight, field, getattr(weight, field)
        return answer

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        observer = sys.gettrace()
        sys.settrace(None)  # under which all Python is slower
        try:
            return self._handle(func, args, kwargs)
        finally:
            sys.settrace(observer)
            self._stop_at_obstacle()

    def _stop_at_obstacle(self) -> None:
        if self.obstacle and self.on_obstacle:
            self.on_obstacle()

    def _handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name not in (*_FACTS, *_SIZES, *_VIEW_PROPERTIES, "requires_grad"):
                self.give_up(f"it reads a tensor's {name}")
        is_of_tensor = bool(args) and isinstance(args[0], Tensor)
        if is_of_tensor and (
            name in ("is_contiguous", "requires_grad") or (name in _FACTS and len(args) == 1 and not kwargs)
        ):
            return self._fact(name, func, args, kwargs)
        if name.startswith("sym_") and not is_of_tensor:  # such as sym_min, which TracedInt knows
            return func(*args, **kwargs)
        if type(func) is types.FunctionType and not func.__globals__.get("__name__", "").startswith("torch."):
            # PyTorch names the function by looking it up, and so has found a patch that is already running.
            raise Abandon(f"PyTorch's {name} has been replaced")
        if name == "new" and args[1:] and all(isinstance(size, int | torch.Size) for size in args[1:]):
            # Any other sequence would be its values.
            func, name, args = Tensor.new_empty, "new_empty", (args[0], tuple(leaves(args[1:])))
        given = [value for value in leaves((args, kwargs)) if isinstance(value, Tensor)]
        versions = list(map(private.version, given))
        uncounted = uncounted_writes(func, name, given, args, kwargs)
        if uncounted:
            self.give_up("it writes an argument, a parameter or a buffer")
        if _is_foreign(func):
            self.give_up(f"{func} may have an effect of its own")
        if not self.obstacle:
            try:
                for tensor in given:
                    if isinstance(tensor, Computed) and not self.known_place(tensor):
                        self._compute(tensor)
                call = Call(func, map_leaves(self.symbolic, args), map_leaves(self.symbolic, kwargs))
            except (Unfit, Unsupported) as reason:
                self.give_up(str(reason) or "a tensor has too many dimensions")
        self._stop_at_obstacle()
        try:
            result = func(*examples(args), **examples(kwargs))
        except Exception as error:  # which may be caught, and may not come with other values
            self.give_up(f"{name} raised {type(error).__name__}")
            raise
        written = [t for t, version in zip(given, versions, strict=True) if private.version(t) != version]
        self.is_irreversible |= not self.inside >= storages_of(written)
        self.inside |= storages_of(tensors(result)) - storages_of(given)
        if name in _UNINITIALISED and not self.obstacle and result.is_cpu:  # as in a program
            result.zero_()
        if self.obstacle:
            return result
        try:
            first = len(self.graph.nodes)
            result = self._record(name, call, args, kwargs, written, result)
            if self.is_catching and first < len(self.graph.nodes) and self.is_catching():
                self._keep_for_errors(self.graph.nodes[first:])
            return result
        except (Unfit, Unsupported) as reason:
            self.give_up(str(reason) or f"{name} has too many dimensions")
            return result

    def _compute(self, tensor: Computed) -> None:
        if tensor.requires_grad:
            return
        with self._within_a_call():
            values = tensor.compute()
        if values is not None and not self.obstacle:
            self.remember(tensor, self.node_of(values))
            self.computed.add(id(tensor))
            self.asked[id(tensor), "requires_grad"] = tensor, "requires_grad", False

    def _keep_for_errors(self, nodes: Sequence[Node]) -> None:
        """Whether a call raises is then a branch, even if nothing reads its result."""
        self.may_catch = True
        steps = [node for node in nodes if node.kind == "step"]
        for node in steps:
            node.is_effect |= not any(p.written for p in node.detail[0].definition.signature.arguments)
        for node in () if steps else nodes:
            node.is_effect |= node.kind == "torch" and node.dtype is not None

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
        if name in _SIZES:
            return self._sizes_read(name, call)
        if name in _RAW:
            raise Unfit(f"it calls {name}")
        if torch.is_autocast_enabled("cpu") or torch.is_inference_mode_enabled():
            raise Unfit("it turns on autocast or inference mode")
        if torch.is_grad_enabled() and not self.in_grad_mode and name != "_set_grad_enabled":
            raise Unfit("it turns on gradients")
        nodes = [value for value in leaves((call.args, call.kwargs)) if type(value) is Node]
        sources = [self.place_of(tensor).memory.source for tensor in written]
        writes_state = any(source and source.kind == "state" for source in sources)
        if not writes_state and any(sources):
            raise Unfit("it writes an argument, a parameter or a buffer")
        made, op = tensors(result), _declared(call.function)
        if name == "requires_grad_" or kwargs.get("requires_grad"):
            self._note_leaf(result)
        elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in made):
            given = (value for value in leaves((args, kwargs)) if isinstance(value, Tensor))
            if not self.leaves or any(t.requires_grad and self.place_of(t).memory.source for t in given):
                raise Unfit("it needs gradients")
        if any(
            t.layout != torch.strided or t.is_nested or t.is_quantized or t.is_conj() or t.is_neg()
            for t in made
        ):
            raise Unfit(f"{name} gives an unusual tensor")
        if private.has_function_mode() and not all(tensor.is_cpu for tensor in made):
            raise Unfit("it changes the default device")
        if op is not None:
            self._record_step(op, call, op.definition.signature.bind(args, kwargs), made, writes_state)
        elif written:
            is_first = args and any(t is args[0] for t in written) and "out" not in kwargs
            if writes_state or not is_first or len({*map(private.storage_of, written)}) > 1:
                raise Unfit(f"{name} writes an argument that is not its first")
            (node,) = index_rules.write_state(self.graph, call) or self._values(
                call, nodes, args[0], functools.partial(on_a_copy, call.function)
            )
            if node.call and getattr(node.call.function, "func", None) is on_a_copy:
                self.allocated.add(node)
            place_write(self, args[0], node, name in _RESHAPE_IN_PLACE)
        elif made:
            if not (isinstance(result, Tensor) or all(isinstance(item, Tensor) for item in _given(result))):
                raise Unfit(f"{name} gives more than tensors")
            first = len(self.graph.nodes)
            found = self._values(call, nodes, result, call.function)
            place_results(
                self, name, Call(call.function, args, kwargs), result, found, set(self.graph.nodes[first:])
            )
        elif nodes and not self.folded.issuperset(nodes):
            if not isinstance(result, bool | int | float | list | None) or (
                not isinstance(result, bool | None) and any(node.is_late for node in nodes)
            ):
                raise Unfit(f"its code depends on the values of its results, through {name}")
            seen = integers.value_seen(self.graph, name, call)
            check = self.torch_node(call, (), None, "check")
            check.detail, check.is_effect, check.operands = repr(result), True, seen
        else:
            for size in leaves((call.args, call.kwargs)):
                if type(size) is Polynomial:
                    self.sizes.fix(size)
        return result

    def _note_leaf(self, tensor: Tensor) -> None:
        """If the call keeps it to itself, nobody can see its gradient."""
        place = self.known_place(tensor)
        if place and place.memory.source:
            raise Unfit("it changes whether an argument or a weight needs gradients")
        self.leaves.append(weakref.ref(tensor))


def _given(results: Sequence[Any]) -> Sequence[Any]:
    """Attention's last result is None if it was not asked for."""
    return results[:-1] if results[-1] is None else results


def _is_foreign(function: Any) -> bool:
    """Whether it is an operator that neither PyTorch nor a manifest declares, and so may do anything."""
    is_operator = type(function) in (private.OpOverload, private.OpOverloadPacket)
    return is_operator and not str(function).startswith(("aten.", "prims.")) and _declared(function) is None


def _declared(function: Any) -> Operator | None:
    if type(function) is private.OpOverloadPacket and function.overloads() in (
        ["default"],
        ["default", "out"],
    ):
        function = function.default
    return defined_operator(function.name()) if type(function) is private.OpOverload else None

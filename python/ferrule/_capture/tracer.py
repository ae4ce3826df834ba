"""A trace in progress: its tensors' nodes, and what the traced code itself may tell it."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture.graph import Graph
from ferrule._capture.memory import EVERYTHING, NOTHING, Needs, Place, new_place
from ferrule._capture.nodes import Abandon, Call, Node, Unfit, leaves, map_leaves
from ferrule._capture.record import ARGUMENTS, STATE, Access
from ferrule._capture.sizes import Dims, Polynomial
from ferrule._capture.traced_int import TracedInt, traced
from ferrule._torch import private
from ferrule._torch.operator import Operator

PLAIN = (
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


class Computed(Tensor):
    """A tensor that cannot be written, and whose values come from others. Its views have its `source`."""

    source: Any

    def compute(self) -> Tensor | None:
        """Its values, from tensors that the guard watches. None if a program cannot make them."""
        return None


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


def follow_layout(result: Tensor, operand: Tensor) -> None:
    """Says that a new tensor is contiguous whenever the operand's strides fall."""
    trace = current()
    if trace and (own := trace.known_place(result)) and (other := trace.known_place(operand)):
        own.needs = other.needs if own.is_dense else EVERYTHING


def source_line() -> str:
    """The traced call's innermost one that is not PyTorch's or ours, or else that of PyTorch's layer."""
    frame: Any = sys._getframe()
    fallback = ""
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != (
        f"{__package__}.attempt",
        "run",
    ):
        home = str(frame.f_globals.get("__name__"))
        is_own = (
            home.partition(".")[0] in ("ferrule", "torch", "contextlib") or "_fr_library" in frame.f_globals
        )
        if not is_own or (not fallback and home.startswith("torch.nn.modules.")):
            fallback = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            if not is_own:
                break
        frame = frame.f_back
    return fallback


def storages_of(found: Sequence[Tensor]) -> set[int]:
    return {
        private.storage_of(t)
        for t in found
        if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided
    }


class Tracer:
    def __init__(self, parts: Sequence[Any]) -> None:
        self.graph, self.parts = Graph(), {id(part): index for index, part in enumerate(parts)}
        self.sizes = self.graph.sizes
        self.obstacle: str | None = None
        self.obstacle_line = ""
        self.in_inference_mode, self.random_state = torch.is_inference_mode_enabled(), torch.get_rng_state()
        self.in_grad_mode = torch.is_grad_enabled()
        self.inside: set[int] = set()  # the storages that the call made, and those of its states
        self.is_irreversible = False  # the call cannot start again
        self.is_paused = False
        self.may_catch = False  # an error of PyTorch's, which is then a branch
        self.reads: list[Access] = []
        self.commits: list[Access] = []
        self.notes: dict[Any, Any] = {}  # for the traced code's own use
        self.operators: set[Operator] = set()
        self.places: dict[int, Place] = {}
        self.needs: Needs = NOTHING
        self.weights: dict[Node, Place] = {}
        self.asked: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.leaves: list[weakref.ref[Tensor]] = []  # those of its own tensors that need gradients
        self.computed: set[int] = set()
        self.allocated: set[Node] = set()
        self.folded = self.graph.folded
        self.first_dims: dict[Node, Dims] = {}
        self.guessed: dict[Node, Dims] = {}

    def give_up(self, reason: str) -> None:
        """The call starts again with no tracer or, if it cannot, goes on unrecorded."""
        if not self.obstacle:
            self.obstacle, self.obstacle_line = reason, source_line()

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        _local.tracer = self
        try:
            yield
        finally:
            _local.tracer = None
            self.notes.clear()

    @contextlib.contextmanager
    def unrecorded(self, is_observed: bool = False) -> Iterator[None]:
        """The guard watches what observed code reads."""
        before, _local.tracer, self.is_paused = (_local.tracer, self.is_paused), None, not is_observed
        try:
            with private.without_torch_function():
                yield
        finally:
            _local.tracer, self.is_paused = before

    # Tensors and their nodes.

    def remember(self, tensor: Tensor, node: Node, place: Place | None = None) -> None:
        """Gives it a new value. With no `place` it keeps its own, or has new memory."""
        place = place or self.known_place(tensor) or new_place(tensor, node, NOTHING)
        place.node, place.writes = node, place.memory.writes
        self.places[id(tensor)] = place

    def add_input(
        self, tensor: Tensor, kind: str, stage: int, static: Sequence[int] = (), order: Any = None
    ) -> Node:
        dims = [n if d in static else self.sizes.symbol(n, stage) for d, n in enumerate(tensor.shape)]
        node = self.graph.add(kind, dims, tensor.dtype, detail=order)
        needs = EVERYTHING if kind == "state" else frozenset({len(self.first_dims)})
        self.first_dims[node] = node.dims
        self.inside |= storages_of([tensor] if kind == "state" else [])
        self.remember(tensor, node, new_place(tensor, node, needs, node))
        return node

    def known_place(self, tensor: Tensor) -> Place | None:
        place = self.places.get(id(tensor))
        return place if place and place.tensor() is tensor else None

    def value_of(self, place: Place) -> Node:
        if place.writes != place.memory.writes:
            raise Unfit("it reads a tensor that it has written through a view")
        return place.node

    def node_of(self, tensor: Tensor) -> Node:
        return self.value_of(self.place_of(tensor))

    def place_of(self, tensor: Tensor) -> Place:
        if place := self.known_place(tensor):
            return place
        if (
            not private.is_real(tensor)
            or tensor.layout != torch.strided
            or tensor.is_nested
            or tensor.is_quantized
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            unusual = f"an unusual tensor, of type {type(tensor).__name__}"
            raise Unfit(f"it uses {getattr(type(tensor), 'described_as', unusual)}")
        node = self.graph.add("weight", tensor.shape, tensor.dtype)
        place = self.places[id(tensor)] = self.weights[node] = new_place(tensor, node, NOTHING, node)
        return place

    def symbolic(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.node_of(value)
        if type(value) is TracedInt:
            return self.sizes.simplify(value.polynomial) if value.sizes is self.sizes else int(value)
        if isinstance(value, float) and type(value).__module__ == "numpy":
            return float(value)
        if not isinstance(value, PLAIN) and not any(value is kind for kind in (bool, int, float)):
            raise Unfit(f"it passes a {type(value).__name__} to PyTorch")
        return value

    def example(self, value: Any) -> Any:
        return self.sizes.example(value) if type(value) is Polynomial else value

    def finish(self, results: Sequence[Tensor], held: Collection[int]) -> None:
        """Raises Unfit unless the record is all that the call did. `held` are the guard's tensors."""
        returned = [self.place_of(tensor).node for tensor in results]
        if any(isinstance(tensor, Computed) for tensor in results):
            self.give_up("it returns a packed weight")
        if self.graph.reads_overwritten(returned):
            self.give_up("it reads what its cache held before a write")
        own = {id(leaf()) for leaf in self.leaves}
        if any(
            id(tensor) in own
            for result in results
            for tensor in (result, private.view_base(result))
            if tensor is not None
        ):
            self.give_up("it needs gradients")
        if not all(key in held for key, _ in self.asked):
            self.give_up("a tensor comes from outside PyTorch")
        for node, place in self.weights.items():
            node.detail = place.tensor()
            if id(node.detail) not in held:
                self.give_up("a tensor comes from outside PyTorch")
        if self.obstacle:
            raise Unfit(self.obstacle)
        kept = {id(tensor) for result in results for tensor in (result, private.view_base(result))}
        kept |= self.computed

        def has_escaped() -> bool:
            alive = (p.node for key, p in self.places.items() if key not in kept and p.tensor() is not None)
            return any(node.kind not in ("input", "state", "weight") for node in alive)

        # With leaves, the graph of gradients holds tensors too.
        if not self.leaves and has_escaped() and (gc.collect(1), has_escaped())[1]:
            raise Unfit("it keeps a tensor that it does not return")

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
        """Each run starts with this call too. It gives counts, and pairs of a tensor that may be written and
        the order of its dimensions in memory."""
        index = self._part(part)
        with self.unrecorded():
            values = function(part, *examples(arguments))
            bound = [
                self.sizes.symbol(value, STATE)
                if type(value) is int
                else self.add_input(value[0], "state", STATE, order=value[1])
                for value in values
            ]
            recorded = map_leaves(self._known_at_start, map_leaves(self.symbolic, arguments))
        self.reads.append(Access(index, function, recorded, bound))
        return [traced(self.sizes, b) if type(v) is int else v[0] for v, b in zip(values, bound, strict=True)]  # type: ignore[arg-type]

    def is_written_in_place(self, state: Tensor, copy: Tensor) -> bool:
        """Whether a run gives the state all that the call has written in its copy."""
        old, new = self.known_place(state), self.known_place(copy)
        if self.obstacle or not (old and new) or new.writes != new.memory.writes:
            return False
        return new.node in self.graph.overwritten.get(old.node, ())

    def commit(self, part: Any, function: Callable[..., Any], *arguments: Any) -> None:
        """This call is made once a run has succeeded, so that one which fails leaves the state as it was."""
        self.commits.append(Access(self._part(part), function, map_leaves(self.symbolic, arguments)))

    def opaque(
        self, function: Callable[..., Tensor], dims: Sequence[Any], *args: Any, is_effect: bool = False
    ) -> Tensor:
        """Records a call of a function, which gives a new tensor of these sizes, and not what it does."""
        with self.unrecorded():
            result = function(*examples(args))
            try:
                node = self.torch_node(
                    Call(function, map_leaves(self.symbolic, args), {}),
                    map_leaves(self.symbolic, tuple(dims)),
                    result.dtype,
                )
                node.is_effect, node.is_late = is_effect, node.is_late or is_effect
                node.detail = result if is_effect else None
                self.remember(result := result.clone() if is_effect else result, node)
                self.inside |= storages_of([result])
            except Unfit as reason:
                self.give_up(str(reason))
        return result

    def torch_node(self, call: Call, dims: Dims, dtype: Any, kind: str = "torch") -> Node:
        node = self.graph.add(kind, dims, dtype)
        node.call, node.line = call, source_line()
        node.is_late = any(
            type(value) is Node and value.is_late for value in leaves((call.args, call.kwargs))
        )
        return node


def _example(value: Any) -> Any:
    return value.example if type(value) is TracedInt else value


def examples(values: Any) -> Any:
    return map_leaves(_example, values)

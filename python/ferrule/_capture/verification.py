"""Checks a new trace's programs against the PyTorch calls that they stand for.

The traced call's own sizes and values may hide a mistake, as one token at position 0 hides a wrong rotation.
And over a whole model, rounding adds up to more than a mistake. So each kind of step also runs alone, on
random values."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._capture.arguments import Arguments
from ferrule._capture.fusion import Fusion
from ferrule._capture.lowering import Lowering
from ferrule._capture.nodes import Node, Unfit, leaves, map_leaves
from ferrule._capture.partition import GIVEN, Segment, called_with, function_name
from ferrule._capture.program import Program, assemble
from ferrule._capture.record import Trace
from ferrule._capture.replay import Replay
from ferrule._capture.sizes import Polynomial, Sizes, holds, terms_of
from ferrule._capture.stand_ins import on_copies
from ferrule._runtime.abi import lib

_SMALL_SIZES, _SEEDS, _DEEPEST = (3, 5, 2, 4, 8), 3, 6
_MOST_ELEMENTS, _MOST_COMPARED = 1 << 22, 1 << 13
_log = logging.getLogger("ferrule")


class Imprecise(Unfit):
    """Each step is right, but the call makes much of coarse roundings, as where terms cancel."""


def _coarse_roundings(nodes: Collection[Node]) -> int:
    """Of the two kinds that make a last bit's difference grow: to 16 bits, and to 8 for inputs or a cache."""
    is_small = any(
        (node.kind, node.dtype) in (("state", torch.int8), ("weight", torch.uint8)) for node in nodes
    )
    return is_small + any(node.dtype in (torch.bfloat16, torch.float16) for node in nodes)


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).float()


def _agree_in_norm(got: Tensor, wanted: Tensor, is_coarse: bool) -> bool:
    """For a whole call's result."""
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    if is_coarse and not (wanted.is_floating_point() or wanted.is_complex()):  # a choice among near ties
        return True
    got, wanted = _real(got), _real(wanted)
    # PyTorch lets a NaN that a mask hides spread.
    counted = wanted.isfinite() & (wanted.abs() < 1e18)
    error, size = (got - wanted).where(counted, 0).norm(), wanted.where(counted, 0).norm()
    return bool(error <= (0.2 if is_coarse else 0.01) * size + 1e-6 * wanted.numel() ** 0.5)


def _agree(got: Tensor, wanted: Tensor, nearby: Tensor, roundings: int) -> bool:
    """To a few roundings. A few elements may lie where a function jumps, or has no bound.

    `nearby` is PyTorch's result for inputs a rounding away, which shows what is lost where terms cancel."""
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    step = wanted.numel() // _MOST_COMPARED | 1
    got, wanted, nearby = (_real(t.reshape(-1)[::step]).flatten() for t in (got, wanted, nearby))
    got, wanted, nearby = (t[wanted.isfinite()] for t in (got, wanted, nearby))
    tolerance, outliers = (0.025 * roundings, 0.02) if roundings else (1e-4, 0.005)
    sizes, noise = wanted.abs(), (nearby - wanted).abs()
    typical, noise = (t[t > 0].median().nan_to_num(0.0) for t in (sizes, noise))
    allowed = tolerance * (sizes + typical) + (8 * noise if noise > tolerance * typical else 0)
    return bool((~((got - wanted).abs() <= allowed)).sum() <= outliers * len(wanted))


def _is_declared(node: Node) -> bool:
    """Whether it is a step that the code itself called, so that PyTorch would run the same kernel."""
    whole = node.call.args[0] if node.kind == "result" and node.call else None
    return (
        type(whole) is Node
        and whole.call is not None
        and getattr(whole.call.function, "func", None) is on_copies
    )


def _whole_of(node: Node) -> Node | None:
    """The call of which it is one of several results."""
    whole = node.call.args[0] if node.call and node.call.function is operator.getitem else None
    return whole if type(whole) is Node and whole.dtype is None else None


class _Example:
    """Values for the symbols that meet the trace's conditions. Where they can, none is 0 or 1, or large."""

    def __init__(self, sizes: Sizes, kept: Iterable[Any]) -> None:
        """The sizes in `kept` stay as in the traced call."""
        self.sizes, self.symbols = sizes, [atom.example for atom in sizes.atoms]
        self.conditions: dict[int, list[tuple[Any, str]]] = {}
        for size, relation in dict.fromkeys(
            (sizes.simplify(size), relation) for size, relation in sizes.conditions
        ):
            for number in self._free(size):
                self.conditions.setdefault(number, []).append((size, relation))
        self.chosen: set[int] = set().union(*(self._free(sizes.simplify(size)) for size in kept))

    def _free(self, size: Any) -> set[int]:
        atoms = [(n, self.sizes.atoms[n]) for numbers, _ in terms_of(size) for n in numbers]
        return {
            n
            for number, atom in atoms
            for n in (set().union(*map(self._free, atom.operands)) if atom.function else [number])
        }

    def _holds(self, number: int) -> bool:
        conditions = self.conditions.get(number, ())
        return all(holds(self.sizes.value(size, self.symbols), relation) for size, relation in conditions)

    def choose(self, sizes: Sequence[Any]) -> None:
        for number in sorted(set().union(*map(self._free, sizes)) - self.chosen):
            shift, before = len(self.chosen) % 2, self.symbols[number]
            self.chosen.add(number)
            for self.symbols[number] in (*_SMALL_SIZES[shift:], before):
                with contextlib.suppress(ZeroDivisionError):
                    if self._holds(number):
                        break

    def __call__(self, size: Any) -> Any:
        return self.sizes.value(self.sizes.simplify(size), self.symbols) if type(size) is Polynomial else size


class _Step:
    """What a program computes for one of PyTorch's calls, back to the values that it keeps in memory."""

    def __init__(self, root: Node, own: set[Node], stored: set[Node]) -> None:
        self.root, self.stored, self.own = root, stored, own
        self.nodes: dict[Node, None] = {}
        self.inputs: dict[Node, None] = {}
        self._add(root)

    def _add(self, node: Node) -> None:
        for x in node.operands:
            if type(x) is Node and x not in self.nodes:
                if x in self.own and x not in self.stored:
                    self._add(x)
                else:
                    self.inputs[x] = None
        self.nodes[node] = None

    def key(self, sizes: Sizes) -> Any:
        numbers = {node: index for index, node in enumerate([*self.inputs, *self.nodes])}

        def word(value: Any) -> Any:
            kind = type(value)
            return (
                (numbers.get(value),)
                if kind is Node
                else sizes.example(value)
                if kind is Polynomial
                else value
            )

        def calls(node: Node) -> Any:
            return node.call and (
                getattr(node.call.function, "args", node.call.function),
                *leaves(node.call[1:]),
            )

        return (
            *((node.kind, node.dtype, *map(word, node.dims)) for node in numbers),
            *((*map(word, leaves((node.operands, node.detail, calls(node)))),) for node in self.nodes),
        )

    def _follows_inputs(self, node: Node, depth: int) -> bool:
        if node in self.inputs or not depth or not node.call:
            return node in self.inputs
        return any(self._follows_inputs(x, depth - 1) for x in called_with(node))

    def _is_drawn(self, node: Node) -> bool:
        if node in self.inputs and (whole := _whole_of(node)) and whole in map(_whole_of, self.nodes):
            return False  # the call that gives the step's result gives this one too
        if node.kind == "cat" and node.call and node in self.inputs:  # a convolution reads past its zeros
            return not any(self._follows_inputs(x, _DEEPEST) for x in called_with(node))
        if node in self.inputs or node.kind in GIVEN:
            return True
        is_kept = node in self.stored or (node.kind == "torch" and node.dtype is not None)
        return is_kept and node is not self.root and not self._follows_inputs(node, _DEEPEST)

    def agrees(self, sizes: Sizes, example: _Example, seed: int) -> bool | None:
        """None if PyTorch refuses these sizes or values, or they are too large."""
        generator, values = torch.Generator().manual_seed(seed), dict[Node, Any]()

        def drawn(node: Node) -> Tensor:
            if node.kind == "weight":
                return node.detail
            example.choose(node.dims)
            shape = torch.Size(map(example, node.dims))
            if shape.numel() > _MOST_ELEMENTS:
                raise MemoryError
            order = node.detail if node.kind == "state" else range(len(shape))
            tensor = torch.empty_permuted(shape, list(order), dtype=node.dtype)
            is_real = node.dtype.is_floating_point or node.dtype.is_complex
            return tensor.normal_(generator=generator) if is_real else tensor.random_(2, generator=generator)

        def moved(x: Tensor, node: Node) -> Tensor:
            if node.kind == "weight" or not x.is_floating_point():
                return x
            return x * (1 + torch.finfo(x.dtype).eps * torch.randint(-2, 3, x.shape, generator=generator)).to(
                x.dtype
            )

        def called(node: Node) -> Any:
            assert node.call
            args, kwargs = map_leaves(value, node.call[1:])
            if function_name(node) == "topk":  # whose order is otherwise free
                args, kwargs = args[:4], kwargs | {"sorted": True}
            result = node.call.function(*args, **kwargs)
            return result.zero_() if "empty" in function_name(node) else result

        def value(node: Any) -> Any:
            if type(node) is Node and node not in values:
                values[node] = drawn(node) if self._is_drawn(node) else called(node)
            return values[node] if type(node) is Node else example(node)

        example.choose([size for node in (*self.inputs, *self.nodes) for size in node.dims])
        try:
            wanted = value(self.root)
            # What PyTorch's own call does not take, a rule has derived from what it does.
            for node in self.inputs:
                if node not in values:
                    values[node] = drawn(node) if node.kind in GIVEN else called(node)
        except Exception:
            return None
        lowering = Lowering(sizes, list(self.nodes), [self.root])
        got, nearby = Program(assemble(lowering))(values, example.symbols), wanted
        if seed:
            values = {node: moved(x, node) for node, x in values.items() if self._is_drawn(node)}
            nearby = value(self.root)
        if got and not any(
            node.dtype.is_floating_point for node in (*self.inputs, *self.nodes) if node.dtype
        ):
            return got[0].dtype == wanted.dtype and torch.equal(got[0], wanted)
        return got is not None and _agree(
            got[0], wanted, nearby, _coarse_roundings([*self.inputs, *self.nodes])
        )


def _steps(segment: Segment) -> Iterator[_Step]:
    fusion = Fusion(segment.nodes, segment.exported)
    products = {
        x
        for projection in fusion.projections.values()
        if not projection.epilogue
        for x in projection.products
    }
    stored = {
        n
        for n in segment.nodes
        if n.call and n.kind != "view" and (n in products or n not in fusion.absorbed)
    }
    declared = {node.operands[0] for node in stored if _is_declared(node)}
    for node in segment.nodes:
        is_last = any(user is None or user.is_effect or user in declared for user in fusion.users[node])
        if node.call and node.dtype and not _is_declared(node) and (node in stored or is_last):
            yield _Step(node, fusion.own, stored)


def _check_steps(trace: Trace, segments: Sequence[Segment]) -> None:
    """Raises Unfit if one gives another result than PyTorch."""
    sizes, record = trace.graph.sizes, trace.record
    steps = {step.key(sizes): step for segment in segments if segment.in_c for step in _steps(segment)}
    # An operator's contract may need a size that no condition fixes, such as the width of a layer's input.
    widths = [size for node in record.inputs for size in node.dims[-1:]]
    every = [Polynomial({(number,): 1}) for number in range(len(sizes.atoms))]
    examples = functools.cache(lambda level: _Example(sizes, ([], widths, every)[level]))
    for step in steps.values():
        for level in range(3):
            if (agrees := step.agrees(sizes, examples(level), 0)) is not None:
                break
        else:
            _log.debug("%s is checked only as a part of the whole call", function_name(step.root))
            continue
        if not (agrees or any(step.agrees(sizes, examples(level), seed) for seed in range(1, _SEEDS))):
            raise Unfit(f"gave another result for {function_name(step.root)}")


@contextlib.contextmanager
def _without_hooks() -> Iterator[None]:
    was_muted = lib.fr_mute_hooks(True)
    try:
        yield
    finally:
        lib.fr_mute_hooks(was_muted)


def verify(
    trace: Trace, segments: Sequence[Segment], replay: Replay, arguments: Arguments, wanted: Sequence[Tensor]
) -> Any:
    """Gives what `replay` does for the traced call. Raises Unfit if that, or any kind of step, is wrong."""
    try:
        with torch.no_grad(), _without_hooks():
            _check_steps(trace, segments)
        outcome = replay.run(arguments)
    except RuntimeError as error:
        raise Unfit(f"raised {error}") from None
    is_coarse = _coarse_roundings(trace.graph.nodes) > 0
    if not (
        outcome and all(_agree_in_norm(*pair, is_coarse) for pair in zip(outcome[0], wanted, strict=True))
    ):
        raise (Imprecise if outcome and is_coarse else Unfit)("gave another result")
    return outcome

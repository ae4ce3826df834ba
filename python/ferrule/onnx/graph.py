"""Exports twice: once to find each declared operator's calls, and again with those replaced. So PyTorch
checks what a reference assumes of dynamic sizes, as it does for the model's own code."""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from onnxscript import opset18

from ferrule._torch import private as torch_private
from ferrule.onnx import lowering, private


def _lowerings() -> list[ModuleType]:
    """Of this copy of Ferrule and of each other one, since a model may use several bundles."""
    found = [lowering]
    for name in list(sys.modules):
        package = name.removesuffix("._torch.registry")
        if package != name and package.rpartition(".")[2] in ("ferrule", "_ferrule"):
            try:
                found.append(importlib.import_module(f"{package}.onnx.lowering"))
            except ModuleNotFoundError:  # a release from before this module
                continue
    return found


class _Replacing(torch.overrides.TorchFunctionMode):
    """Finds the calls that a reference makes."""

    def __init__(self, operators: str) -> None:
        super().__init__()
        self.operators, self.lowerings = operators, _lowerings()

    def replacement(self, op: Any) -> Callable[..., Any] | None:
        name = op.name() if isinstance(op, torch_private.OpOverload) else None
        function = name and next(
            filter(None, (m.replacement_v1(name, self.operators) for m in self.lowerings)), None
        )
        if not function:
            return None

        def replaced(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return replaced

    def overload(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(func, torch_private.OpOverloadPacket):
            return func
        overloads = (getattr(func, name) for name in func.overloads())
        return next(
            (op for op in overloads if self.replacement(op) and torch_private.accepts(op, args, kwargs)), None
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return (self.replacement(self.overload(func, args, kwargs)) or func)(*args, **kwargs)

    def rewrite(self, module: torch.nn.Module) -> None:
        for inner in module.modules():
            if isinstance(inner, torch.fx.GraphModule):
                for node in inner.graph.nodes:
                    node.target = self.replacement(node.target) or node.target
                inner.recompile()


def _is_dynamic(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_dynamic, value))
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and private.is_dynamic(value)


def _takes_sizes(kind: Any) -> bool:
    return kind.kind() in ("SymIntType", "NumberType") or any(map(_takes_sizes, kind.containedTypes()))


class _KeepingSizes(_Replacing):
    """PyTorch would fix a dynamic size at the example's, in silence, where an argument is a constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        dynamic = {key for key, value in (*enumerate(args), *kwargs.items()) if _is_dynamic(value)}
        op: Any = self.overload(func, args, kwargs) if dynamic else None
        for place, argument in enumerate(
            torch_private.schema_of(op).arguments if self.replacement(op) else ()
        ):
            if dynamic & {place, argument.name} and not _takes_sizes(argument.real_type):
                raise RuntimeError(
                    f"{op.name().partition('::')[2]}: {argument.name} must be a constant in a graph for "
                    "ONNX, but it depends on a dynamic size"
                )
        return func(*args, **kwargs)


def _check_vmap(module: torch.fx.GraphModule, mode: _Replacing) -> None:
    depth = 0
    for node in module.graph.nodes:
        depth += private.change_in_vmap_depth(node)
        if depth and mode.replacement(node.target):
            raise RuntimeError(f'{node.target.name()} cannot be a node under vmap; use operators="reference"')


def _check_state(program: torch.export.ExportedProgram) -> None:
    signature = program.run_decompositions({}).graph_signature
    for name in (*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()):
        raise RuntimeError(
            f"the model writes to its own {name}, but ONNX keeps nothing between runs. Pass that tensor to "
            "forward, and return it."
        )


def _floor_divide(a: Any, b: Any) -> Any:
    """Of sizes. PyTorch's own translation rounds a negative one towards 0, and so breaks -(-a // b)."""
    return opset18.Div(opset18.Sub(a, opset18.Mod(a, b)), b)


def write(model: Any, args: Any, path: str, operators: str, options: dict[str, Any]) -> Any:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    args = tuple(args) if isinstance(args, list | tuple) else (args,)
    kwargs, named = options.pop("kwargs", None), options.pop("dynamic_shapes", None)
    if (axes := options.pop("dynamic_axes", None)) and named is None:
        named, args, kwargs = private.shapes_of_axes(model, args, kwargs, axes, options)
    shapes, mode = private.without_names(named), _Replacing(operators)
    table = {op: function for each in mode.lowerings for op, function in each.TRANSLATIONS_V1.items()}
    table[operator.floordiv] = _floor_divide
    options["custom_translation_table"] = table | (options.get("custom_translation_table") or {})
    options.setdefault("verbose", False)
    with torch.no_grad():
        with _KeepingSizes(operators):
            first = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False)
        module = first.module(check_guards=False)
        if operators == "custom":
            _check_vmap(module, mode)
        mode.rewrite(module)
        # The graph's own signature is flat, and `dynamic_shapes` follows the model's.
        flat = module.forward
        vars(module)["forward"] = forward = functools.partial(flat)
        vars(forward)["__signature__"] = inspect.signature(model.forward)
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
        _check_state(program)
        return torch.onnx.export(program, f=path, dynamic_shapes=named, **options)

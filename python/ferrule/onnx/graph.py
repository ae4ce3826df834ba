"""Exports twice: once to find each declared operator's calls, and again with those replaced. So PyTorch
checks what a reference assumes of dynamic sizes, as it does for the model's own code."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = func, kwargs or {}
        if isinstance(func, torch_private.OpOverloadPacket):
            overloads = (getattr(func, name) for name in func.overloads())
            op = next(
                (op for op in overloads if self.replacement(op) and torch_private.accepts(op, args, kwargs)),
                None,
            )
        return (self.replacement(op) or func)(*args, **kwargs)

    def rewrite(self, module: torch.nn.Module) -> None:
        for inner in module.modules():
            if isinstance(inner, torch.fx.GraphModule):
                for node in inner.graph.nodes:
                    node.target = self.replacement(node.target) or node.target
                inner.recompile()


def _check_state(program: torch.export.ExportedProgram) -> None:
    signature = program.run_decompositions({}).graph_signature
    for name in (*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()):
        raise RuntimeError(
            f"the model writes to its own {name}, but ONNX keeps nothing between runs. Pass that tensor to "
            "forward, and return it."
        )


def write(model: Any, args: Any, path: str, operators: str, options: dict[str, Any]) -> Any:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    args = tuple(args) if isinstance(args, list | tuple) else (args,)
    kwargs, named = options.pop("kwargs", None), options.pop("dynamic_shapes", None)
    if (axes := options.pop("dynamic_axes", None)) and named is None:
        named, args, kwargs = private.shapes_of_axes(model, args, kwargs, axes, options)
    shapes, mode = private.without_names(named), _Replacing(operators)
    table = {op: function for each in mode.lowerings for op, function in each.TRANSLATIONS_V1.items()}
    options["custom_translation_table"] = table | (options.get("custom_translation_table") or {})
    options.setdefault("verbose", False)
    with torch.no_grad():
        module = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False).module(
            check_guards=False
        )
        mode.rewrite(module)
        # The graph's own signature is flat, and `dynamic_shapes` follows the model's.
        flat = module.forward
        vars(module)["forward"] = forward = functools.partial(flat)
        vars(forward)["__signature__"] = inspect.signature(model.forward)
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
        _check_state(program)
        return torch.onnx.export(program, f=path, dynamic_shapes=named, **options)

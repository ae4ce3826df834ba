"""The private names of PyTorch's ONNX exporter that Ferrule uses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.onnx._internal.exporter import _core, _dynamic_shapes
from torch.onnx._internal.exporter._torchlib.ops import symbolic


def add_node(
    domain: str, name: str, inputs: Sequence[Any], dtypes: Sequence[torch.dtype], **attributes: str
) -> Any:
    """Within a translation. The public `torch.onnx.ops.symbolic` cannot give a size that depends on data."""
    numbers = [int(_core.torch_dtype_to_onnx_dtype(dtype)) for dtype in dtypes]
    return symbolic._call_symbolic_op(name, domain, inputs, {**attributes}, numbers, 1, None)


def shapes_of_axes(
    model: Any, args: Any, kwargs: Any, axes: Any, options: dict[str, Any]
) -> tuple[Any, Any, Any]:
    """`dynamic_shapes` for `dynamic_axes`, and the arguments that go with them."""
    names: dict[str, Any] = {
        "input_names": options.get("input_names"),
        "output_names": set(options.get("output_names") or ()),
    }
    return _dynamic_shapes.from_dynamic_axes_to_dynamic_shapes(
        model, args, kwargs, dynamic_axes=axes, **names
    )


def without_names(shapes: Any) -> Any:
    """For torch.export, which takes no str for a dimension."""
    return _dynamic_shapes.convert_str_to_export_dim(shapes)[0]


@contextlib.contextmanager
def branches_on_sizes(filename: str | None) -> Iterator[list[str]]:
    """Once the block ends, the conditions on dynamic sizes that the code of that file assumed in it."""
    mode = torch._guards.detect_fake_mode()
    guards = mode.shape_env.guards if mode and mode.shape_env else []
    found: list[str] = []
    before = len(guards)
    yield found
    found += [
        str(g.expr) for g in guards[before:] if getattr(g.sloc.framework_loc, "filename", "") == filename
    ]


def is_dynamic(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> bool:
    return bool(number.node.expr.free_symbols)


def change_in_vmap_depth(node: torch.fx.Node) -> int:
    name = getattr(node.target, "__name__", "")
    return {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}.get(name, 0)

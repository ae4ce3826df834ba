"""Formulas in plain PyTorch."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_TORCH = "add sub mul div neg abs sqrt rsqrt exp expm1 log log1p sin cos tanh erf floor sigmoid relu pow"
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in [*_TORCH.split(), "maximum", "minimum", "gt", "ge", "eq"]},
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "bfloat16": Tensor.bfloat16,
    "float16": Tensor.half,
    "where": lambda test, a, b: torch.where(test != 0, a, b),
    "sum": lambda x: x.sum(-1, keepdim=True),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "mean_square": lambda x: x.double().square().mean(-1, keepdim=True),
    "centre": lambda x: x.double() - x.double().mean(-1, keepdim=True),
    "amax": lambda x: x.amax(-1, keepdim=True),
    "rotate_half": lambda x: torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1),
    "rotate_pairs": lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
}


def evaluate_(out: Tensor, inputs: list[Tensor], formula: str, width: int | None = None) -> None:
    shape = (*out.shape[:-1], out.shape[-1] if width is None else width)
    dtype = torch.promote_types(out.dtype, torch.float32)
    names: dict[str, Any] = {f"x{i}": x for i, x in enumerate(inputs)} | {"inf": math.inf, "nan": math.nan}

    def value(node: Any) -> Tensor:
        if isinstance(node, ast.BinOp):
            found = _OPERATORS[type(node.op)](value(node.left), value(node.right))
        elif isinstance(node, ast.UnaryOp):
            found = -value(node.operand)
        elif isinstance(node, ast.Call):
            found = _FUNCTIONS[ast.unparse(node.func)](*map(value, node.args))
        else:
            found = names[node.id] if isinstance(node, ast.Name) else float(node.value)
        return torch.as_tensor(found, dtype=dtype, device=out.device).expand(shape)

    statements: list[Any] = ast.parse(formula.strip()).body
    if out.numel():
        for statement in statements[:-1]:
            names[statement.targets[0].id] = value(statement.value)
        out.copy_(value(statements[-1].value)[..., : out.shape[-1]])


def assign_(out: Tensor, x: Tensor) -> None:
    out.copy_(x)

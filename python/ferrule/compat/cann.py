"""cann_ops_transformer::, the partial rotary embedding of CANN's ops-transformer."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ferrule._torch.builtin import ops
from ferrule.compat.adapter import Adapter, Namespace


def inplace_partial_rotary_mul(
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    *,
    rotary_mode: str = "interleave",
    partial_slice: Sequence[int] | None = None,
) -> None:
    """Rotate x[..., start:end] in place by the cosines r1 and the sines r2. None is the empty slice.

    It is differentiable in x, and raises if r1 or r2 requires grad. It needs no `install()`.
    """
    span = [0, 0] if partial_slice is None else list(partial_slice)
    ops.partial_rotary_mul_(x, r1, r2, rotary_mode=rotary_mode, partial_slice=span)


def _backward(
    grad_output: Tensor,
    r1: Tensor,
    r2: Tensor,
    *,
    rotary_mode: str = "interleave",
    partial_slice: Sequence[int] = (0, 0),
) -> None:
    result = ops.partial_rotary_mul_backward(
        grad_output, r1, r2, rotary_mode=rotary_mode, partial_slice=list(partial_slice)
    )
    span = slice(*partial_slice)
    grad_output[..., span] = result[..., span]


_REST = 'Tensor r1, Tensor r2, *, str rotary_mode="interleave", int[2] partial_slice=[0, 0]'

NAMESPACE = Namespace(
    "cann_ops_transformer",
    [
        Adapter(f"inplace_partial_rotary_mul(Tensor(a!) x, {_REST}) -> ()", inplace_partial_rotary_mul),
        Adapter(f"inplace_partial_rotary_mul_backward(Tensor(a!) grad_output, {_REST}) -> ()", _backward),
    ],
)

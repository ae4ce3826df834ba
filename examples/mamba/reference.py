from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

CHUNK = 16


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _gradients(
    function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The last input may be None."""
    given = [x for x in inputs if x is not None]
    return (*torch.func.vjp(function, *given)[1](grad), None)[: len(inputs)]


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None = None, silu: bool = False) -> Tensor:
    if x.numel() == 0:  # which conv1d refuses
        return x + weight.sum() + (0 if bias is None else bias.sum())
    padded = functional.pad(_wide(x), (weight.shape[1] - 1, 0))
    y = functional.conv1d(
        padded, _wide(weight)[:, None], bias if bias is None else _wide(bias), groups=len(weight)
    )
    return (functional.silu(y) if silu else y).to(x.dtype)


def causal_conv1d_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
) -> tuple[Tensor | None, ...]:
    return _gradients(lambda *inputs: causal_conv1d(*inputs, silu=silu), grad, x, weight, bias)


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    saved: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """With `saved`, each chunk starts from those values, and gradients still flow to the chunk before."""
    x, delta, B, C = map(_wide, (u, delta, B, C))
    decays, inputs = (delta[..., None] * A[:, None]).exp(), (delta * x)[..., None] * B[:, None]
    h, steps = inputs.new_zeros(*u.shape[:2], A.shape[1]), [decays[:, :, :0] + inputs[:, :, :0]]
    for t, (decay, new) in enumerate(zip(decays.unbind(2), inputs.unbind(2), strict=True)):
        if saved is not None and t and t % CHUNK == 0:
            h = saved[:, :, t // CHUNK - 1] + (h - h.detach())
        h = decay * h + new
        steps.append(h[:, :, None])
    states, length = torch.cat(steps, 2), u.shape[2]
    y = (states * C[:, None]).sum(3) + (0 if D is None else D[:, None] * x)
    return y.to(u.dtype), states[:, :, [min(t + CHUNK, length) - 1 for t in range(0, length, CHUNK)]]


def selective_scan_backward(
    grad_y: Tensor,
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    states: Tensor,
) -> tuple[Tensor | None, ...]:
    return _gradients(lambda *inputs: selective_scan(*inputs, saved=states)[0], grad_y, u, delta, A, B, C, D)

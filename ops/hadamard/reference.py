"""The Hadamard transform in plain PyTorch."""

import torch
from torch import Tensor

_FIRST_ROWS = {
    12: ("+++", "+--", "+--", "+--"),
    20: ("+----", "+----", "++--+", "+-++-"),
    28: ("+------", "++----+", "+-+--+-", "+--++--"),
}


def _williamson(order: int) -> Tensor:
    rows = [torch.tensor([1.0 if sign == "+" else -1.0 for sign in row]) for row in _FIRST_ROWS[order]]
    a, b, c, d = (torch.stack([row.roll(shift) for shift in range(order // 4)]) for row in rows)
    blocks = [[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]]
    return torch.cat([torch.cat(row, 1) for row in blocks])


def hadamard_transform(
    x: Tensor, *, block_size: int | None = None, inverse: bool = False, scale: float | None = None
) -> Tensor:
    if x.numel() == 0:
        return x.clone(memory_format=torch.contiguous_format)
    length = block_size or (x.shape[-1] if x.ndim else 1)
    order = next((order for order in _FIRST_ROWS if length % order == 0), 1)
    scale = length**-0.5 if scale is None else scale
    # A scale that shrinks goes first, so that no sum overflows needlessly.
    before, after = (scale, 1) if abs(scale) < 1 else (1, scale)
    y = x.to(torch.promote_types(x.dtype, torch.float32)) * before
    for stage in range((length // order).bit_length() - 1):
        a, b = y.reshape(-1, 2, 1 << stage).unbind(1)
        y = torch.stack([a + b, a - b], 1)
    if order > 1:
        matrix = _williamson(order).to(y)
        y = (matrix.T if inverse else matrix) @ y.reshape(-1, order, length // order)
    return (y.reshape(x.shape) * after).to(x.dtype)


def batched_transform(
    info: object, dims: tuple[int, ...], x: Tensor, block_size: int | None, inverse: bool, scale: float | None
) -> tuple[Tensor, int]:
    """One call. A 0-dim sample is a row of one, so the batch must not become the last dimension."""
    samples = x.movedim(dims[0], 0)
    rows = samples[:, None] if samples.ndim == 1 else samples
    result = torch.ops.ferrule.hadamard_transform(rows, block_size=block_size, inverse=inverse, scale=scale)
    return result.view(samples.shape), 0

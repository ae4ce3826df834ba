"""Where a tensor's elements lie in a program's buffers. Views cost nothing when it runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ferrule._capture.sizes import Dims, Size, product


@dataclasses.dataclass(eq=False)
class Buffer:
    role: str  # input, weight, result or intermediate
    whole: Layout = dataclasses.field(init=False)


def dense_strides(dims: Dims, order: Sequence[int] | None = None) -> Dims:
    strides, step = list(dims), product(())
    for dim in reversed(range(len(dims)) if order is None else order):
        strides[dim], step = step, step * dims[dim]
    return tuple(strides)


class Layout(NamedTuple):
    buffer: Buffer
    dtype: Any
    dims: Dims
    strides: Dims
    offset: Size = 0

    @staticmethod
    def of_new(role: str, dtype: Any, dims: Dims, strides: Dims | None = None) -> Layout:
        buffer = Buffer(role)
        buffer.whole = Layout(buffer, dtype, dims, dense_strides(dims) if strides is None else strides)
        return buffer.whole

    def is_contiguous(self) -> bool:
        return all(
            n == 1 or a == b
            for n, a, b in zip(self.dims, self.strides, dense_strides(self.dims), strict=True)
        )

    def is_whole(self) -> bool:
        return (
            self.offset == 0
            and self.is_contiguous()
            and product(self.dims) == product(self.buffer.whole.dims)
        )

    def permute(self, dims: Dims, order: Sequence[int]) -> Layout:
        return Layout(self.buffer, self.dtype, dims, tuple(self.strides[d] for d in order), self.offset)

    def expand(self, dims: Dims) -> Layout:
        kept = zip(self.dims, dims[len(dims) - len(self.dims) :], self.strides, strict=True)
        strides = (0,) * (len(dims) - len(self.dims)) + tuple(
            0 if old == 1 != new else s for old, new, s in kept
        )
        return Layout(self.buffer, self.dtype, dims, strides, self.offset)

    def narrow(self, dims: Dims, dim: int, start: Size, step: int = 1) -> Layout:
        strides = (*self.strides[:dim], self.strides[dim] * step, *self.strides[dim + 1 :])
        return Layout(self.buffer, self.dtype, dims, strides, self.offset + start * self.strides[dim])

    def unfold(self, dims: Dims, dim: int, step: int) -> Layout:
        strides = (*self.narrow(dims, dim, 0, step).strides, self.strides[dim])
        return Layout(self.buffer, self.dtype, dims, strides, self.offset)

    def reshape(self, dims: Dims) -> Layout | None:
        """None if it takes a copy."""
        runs: list[
            tuple[Size, Size]
        ] = []  # the size and stride of each evenly spaced run, the innermost first
        for size, stride in zip(self.dims[::-1], self.strides[::-1], strict=True):
            if size != 1 and runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = runs[-1][0] * size, runs[-1][1]
            elif size != 1:
                runs.append((size, stride))
        strides: list[Size] = []
        (count, stride), *rest = runs or [(1, 1)]
        covered = product(())
        for size in dims[::-1]:
            if covered == count and size != 1 and rest:
                (count, stride), *rest = rest
                covered = 1
            strides.append(covered * stride)
            covered = covered * size
        fits = not rest and (covered == count or len(runs) < 2)
        return Layout(self.buffer, self.dtype, dims, tuple(strides[::-1]), self.offset) if fits else None

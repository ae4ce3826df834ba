"""Whether a mutant changes a result: fixed calls of each example, against the unchanged kernel's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

SIZES = (1, 1), (2, 3), (3, 16), (5, 37), (4, 64), (33, 130), (130, 300), (0, 4)
STYLES: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda t: t,
    lambda t: (2 * t).round() / 2,
    lambda t: 40 * t,
    lambda t: t / 1000,
    lambda t: t - 200,
    lambda t: t.where(t < 1.5, -math.inf),
    lambda t: t.where(t < 1.5, math.nan),
)
ROUNDING = {2: 2e-2, 4: 1e-4, 8: 1e-8}  # by a float's bytes, of a result's largest element

Draw = Callable[..., Tensor]


def adamw(ops: Any, draw: Draw, n: int, d: int) -> Iterator[Any]:
    shapes = (n, d), (d,), (3, n)
    params, grads = ([draw(*shape) for shape in shapes] for _ in range(2))
    means, squares = [torch.randn(shape) for shape in shapes], [torch.rand(shape) + 0.01 for shape in shapes]
    ops.adamw_(params, grads, means, squares, 3, lr=0.3, beta1=0.8, beta2=0.9, eps=0.01, weight_decay=0.2)
    yield from (*params, *means, *squares)


def cross_entropy(ops: Any, draw: Draw, n: int, d: int) -> Iterator[Any]:
    logits, target = draw(n, d), torch.randint(d, (n,)).where(torch.rand(n) < 0.8, -100)
    for reduction in ("none", "sum", "mean"):
        loss, log_sums = ops.cross_entropy(logits, target, reduction)
        yield from (loss, log_sums)
        yield ops.cross_entropy_backward(torch.randn_like(loss), logits, target, log_sums, reduction, -100)


def mamba(ops: Any, draw: Draw, n: int, d: int) -> Iterator[Any]:
    x, channels = draw(2, n % 20, d % 70), n % 20
    weight, length = draw(channels, 1 + d % 4), d % 70
    for bias, silu in itertools.product((None, draw(channels)), (False, True)):
        yield ops.causal_conv1d(x, weight, bias, silu)
        yield from ops.causal_conv1d_backward(draw(*x.shape), x, weight, bias, silu)
    wide, size = torch.promote_types(x.dtype, torch.float32), 3 + n % 17
    for skip in (None, torch.randn(channels, dtype=wide)):
        given = x, torch.rand_like(x), -torch.rand(channels, size, dtype=wide)
        y, states = ops.selective_scan(
            *(every := (*given, draw(2, length, size), draw(2, length, size), skip))
        )
        yield from (y, states, *ops.selective_scan_backward(draw(*x.shape), *every, states))


def nms(ops: Any, draw: Draw, n: int, d: int) -> Iterator[Any]:
    for starts, sizes in (torch.rand(2, d, 2) * 10, torch.randint(4, (2, d, 2)).float()):
        for threshold in (0.0, 0.25, 0.5, 1.0):
            yield ops.nms(torch.cat([starts, starts + sizes], 1), draw(d), threshold)


def rms_norm(ops: Any, draw: Draw, n: int, d: int) -> Iterator[Any]:
    x, weight, residual = draw(n, d), draw(d), draw(n, d)
    yield ops.rms_norm(x, weight, 0.01)
    yield from ops.rms_norm_backward(draw(n, d), x, weight, 0.01)
    ops.add_(residual, x, 0.3)
    yield from (residual, ops.dropout(x, 0.3))


def scale_rows(ops: Any, draw: Draw, n: int, d: int) -> Iterator[Any]:
    yield ops.scale_rows(draw(n, d), draw(d), 1.5)
    ops.append(cache := draw(2 * n + 5, d), draw(n, d), 3)
    yield cache


def ship_a_wheel(ops: Any, draw: Draw, n: int, d: int) -> Iterator[Any]:
    yield ops.softsign(draw(n, d))
    yield ops.softsign_backward(draw(n, d), draw(n, d))


FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
CALLS = {
    call.__name__: (call, FLOATS[:count])
    for call, count in (
        (adamw, 2), (cross_entropy, 3), (mamba, 4), (nms, 1), (rms_norm, 4), (scale_rows, 1),
        (ship_a_wheel, 1),
    )
}  # fmt: skip


def results(example: str, ops: Any) -> list[tuple[Any, float]]:
    """Each as an array, with the error that another order of rounding might give it."""
    torch.set_num_threads(2)
    torch.manual_seed(0)
    (call, dtypes), found = CALLS[example], []
    for sizes, style, dtype in itertools.product(SIZES, STYLES, dtypes):
        if dtype != torch.float32 and style is not STYLES[0]:
            continue
        for result in call(ops, lambda *shape, s=style, t=dtype: s(torch.randn(shape)).to(t), *sizes):
            if result is not None:
                found.append(
                    (result.double().numpy(), ROUNDING[result.itemsize] * result.is_floating_point())
                )
    return found


def are_same(got: list[tuple[Any, float]] | None, wanted: list[tuple[Any, float]]) -> bool:
    """None stands for a crash, a hang or an error."""
    return got is not None and all(
        a.shape == b.shape
        and np.allclose(a, b, 0, share * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)
        for (a, _), (b, share) in zip(got, wanted, strict=True)
    )

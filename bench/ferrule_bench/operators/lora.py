"""The LoRA rows. In bgmv the tokens of a batch mix four adapters; in sgmv they come in four segments."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import ferrule
from ferrule_bench.operators.work import DTYPES, Function, Row, Work

_SCALE = 0.5

# A form multiplies each row of x by its adapter's [outputs, inputs] matrix, and adds that to y if given.
_Form = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def _into(y: Tensor | None, product: Tensor) -> Tensor:
    return product if y is None else y.add_(product)


def _gathered(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor | None) -> Tensor:
    return _into(y, torch.bmm(x[:, None], weight[indices].to(x.dtype).mT)[:, 0])


def _fused(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor | None) -> Tensor:
    return _into(y, (x[:, None] * weight[indices]).sum(-1))


def _every_adapter(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor | None) -> Tensor:
    """With few adapters, one product with them all beats any gather."""
    weight = weight.to(x.dtype)
    if y is None:
        products = (x @ weight.flatten(0, 1).T).view(len(x), len(weight), -1)
        return products[torch.arange(len(x), device=x.device), indices]
    own = x * (indices == torch.arange(len(weight), device=x.device)[:, None])[..., None]
    if y.dtype == x.dtype:
        return y.addbmm_(own, weight.mT)
    return y.copy_(y.to(x.dtype).addbmm_(own, weight.mT))


def _segments(lengths: list[int], x: Tensor, weight: Tensor, indices: Tensor, y: Tensor | None) -> Tensor:
    weight = weight.to(x.dtype)
    if y is None:
        return torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(lengths), weight, strict=True)])
    for rows, matrix, sums in zip(x.split(lengths), weight, y.split(lengths), strict=True):
        if y.dtype == x.dtype:
            sums.addmm_(rows, matrix.T)
        else:
            sums.add_(rows @ matrix.T)
    return y


def _peer(step: str, form: _Form, arithmetic: torch.dtype) -> Function:
    def shrink(x: Tensor, a: Tensor, indices: Tensor, y: Tensor) -> None:
        torch.mul(form(x.to(arithmetic), a, indices, None).float(), _SCALE, out=y)

    def expand(x: Tensor, b: Tensor, indices: Tensor, y: Tensor) -> None:
        form(x.to(arithmetic), b, indices, y)

    def add(x: Tensor, a: Tensor, b: Tensor, indices: Tensor, y: Tensor) -> None:
        form(form(x.to(arithmetic), a, indices, None) * _SCALE, b, indices, y)

    steps: dict[str, Function] = {"shrink": shrink, "expand": expand, "add": add}
    return steps[step]


def _ours(kind: str, step: str, lengths: list[int], width: int) -> Function:
    if step == "add":
        add = ferrule.ops.lora_add_
        return lambda x, a, b, indices, y: add(x, a, b, indices, y, _SCALE)
    op, last = getattr(ferrule.ops, f"{kind}_{step}"), (_SCALE,) if step == "shrink" else (0, width)
    if kind == "bgmv":
        return lambda x, weight, indices, y: op(x, weight, indices, y, *last)
    adapters, counts = torch.arange(len(lengths)), torch.tensor(lengths)
    return lambda x, weight, _, y: op(x, weight, adapters, counts, y, *last)


def work(
    kind: str, step: str, dtype: torch.dtype, tokens: int, rank: int, width: int, adapters: int = 4
) -> Work:
    lengths = [len(part) for part in torch.arange(tokens).tensor_split(adapters)]
    indices = torch.arange(adapters).repeat_interleave(torch.tensor(lengths))
    forms: dict[str, _Form] = {"segments": partial(_segments, lengths)}
    compiled = forms["segments"]
    if kind == "bgmv":
        indices = indices[torch.randperm(tokens)]
        forms, compiled = {"gathered": _gathered, "every adapter": _every_adapter}, _fused
    x, y, middle = *torch.randn(2, tokens, width).to(dtype), torch.randn(tokens, rank)
    a = (torch.randn(adapters, rank, width) / width**0.5).to(dtype)
    b = torch.randn(adapters, width, rank).to(dtype)
    source, weights, result = {
        "shrink": (x, [a], middle),
        "expand": (middle, [b], y),
        "add": (x, [a, b], y),
    }[step]
    return Work(
        f"{tokens} x {width}, rank {rank}" + (f", {adapters} adapters" if adapters != 4 else ""),
        (source.clone(), *weights, indices, result.clone()),
        _ours(kind, step, lengths, width),
        {
            f"{name} in {str(arithmetic).removeprefix('torch.')}": _peer(step, form, arithmetic)
            for name, form in forms.items()
            for arithmetic in (torch.float32, dtype)
        },
        _peer(step, compiled, torch.float32),
        source.nbytes + sum(w.nbytes for w in weights) + result.nbytes * (1 if step == "shrink" else 2),
        2 * tokens * rank * width * len(weights),
        written=(len(weights) + 2,),
        rotated=tuple(range(1, len(weights) + 1)) if kind == "bgmv" else (),
        tolerance=1e-5 if dtype == torch.float32 else 2e-2,
    )


_TARGETS: dict[str, dict[str, float]] = {
    "bgmv": {"float32": 6, "bfloat16": 12},
    "sgmv": {"float32": 1.5, "bfloat16": 5},
}
_SHAPES = {"bgmv": ((32, 16, 4096), (29, 12, 3001)), "sgmv": ((512, 16, 4096), (601, 12, 3001))}

ROWS = [
    Row(f"{kind}-{step}-{name}", _TARGETS[kind][name], partial(work, kind, step, dtype), _SHAPES[kind])
    for kind, step, (name, dtype) in itertools.product(_TARGETS, ("shrink", "expand", "add"), DTYPES.items())
]

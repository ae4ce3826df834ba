"""Chooses each weight's format and input scales. docs/quantization.md has the reasons."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ferrule._torch.builtin import ops
from ferrule.models.calibration import Inputs, each_matrix
from ferrule.models.deferred import values_of
from ferrule.models.packed import Packable

INT8, INT4 = "rotated_int8_v1", "rotated_int4_v1"
_BALANCE_ROUNDS, _BALANCE_ROWS = 4, 2048
_PRIOR_ROWS = 8  # an expert that saw few rows is taken to have seen this many even ones too
_FLOOR, _WIDEST_SCALE = 0.01, 2.0**8


def _floored(squares: Tensor) -> Tensor:
    """With a mean of 1. An input that was silent may not always be."""
    typical = squares.double().sqrt().mean().square()
    floored = squares.double() + _FLOOR * typical
    return (floored / floored.mean()).nan_to_num(1, 1, 1).float()


def _column_variances(matrices: Sequence[Tensor]) -> Tensor:
    """What is left of each column's size once the rows have been divided by theirs, in turns."""
    stride = -(-sum(map(len, matrices)) // _BALANCE_ROWS)
    samples = [values_of(matrix)[::stride] for matrix in matrices]
    squares = torch.cat(samples, out=torch.empty(0, dtype=torch.float32)).square_().nan_to_num_(0, 0, 0)
    columns = torch.ones_like(squares[0])
    for _ in range(_BALANCE_ROUNDS):
        rows = (1 / ops.matmul(1 / columns[None], squares.T)).nan_to_num_(0, 0, 0)
        columns = _floored(ops.matmul(rows, squares)[0])
    return columns


def _input_scales(matrices: Sequence[Tensor], squares: Tensor | None) -> Tensor:
    variances = _column_variances(matrices)
    if squares is None:
        scales = variances.sqrt()
    else:
        scales = (variances / _floored(squares + _PRIOR_ROWS / len(squares))).sqrt().sqrt()
    return scales.clamp(1 / _WIDEST_SCALE, _WIDEST_SCALE)


def _bytes(weight: Packable, format: str) -> int:
    *_, count, outputs, inputs = 1, *weight.matrices().shape
    row = ops.quantize_weight(torch.zeros(1, inputs, dtype=torch.float32), format)
    return count * (-(-outputs // 16) * row.nbytes + 4 * inputs)


def _bytes_in_q4_0(weight: Packable, is_head: bool) -> float:
    """llama.cpp keeps the head in Q6_K, or in Q8_0 at a width that 256 does not divide."""
    matrices = weight.matrices()
    bits = 4.5 if not is_head else 8.5 if matrices.shape[-1] % 256 else 6.5625
    return matrices.numel() * bits / 8


def _four_bit_formats(weights: Sequence[Packable], heads: Collection[Packable]) -> dict[Packable, str]:
    """The bytes that Q4_0 would take more go to the head, and then to the smallest weights."""
    formats = dict.fromkeys(weights, INT4)
    spare = sum(_bytes_in_q4_0(weight, weight in heads) - _bytes(weight, INT4) for weight in weights)
    mean = sum(weight.matrices().numel() for weight in weights) / max(len(weights), 1)
    small = [weight for weight in weights if weight.matrices().numel() < mean / 4 and weight not in heads]
    for weight in [*heads, *sorted(small, key=lambda weight: weight.matrices().numel())]:
        cost = _bytes(weight, INT8) - _bytes(weight, INT4)
        if cost <= spare:
            formats[weight], spare = INT8, spare - cost
    return formats


def quantize(
    weights: Sequence[Packable], bits: int, heads: Collection[Packable], seen: Mapping[Packable, Inputs]
) -> Iterator[Packable]:
    """Weights that take the same rows share their input scales, so that the rows are prepared once. It gives
    each weight once it is packed."""
    formats = _four_bit_formats(weights, heads) if bits == 4 else dict.fromkeys(weights, INT8)
    groups: dict[Packable, list[Packable]] = collections.defaultdict(list)
    for weight in weights:
        groups[seen[weight].first_user if weight in seen else weight].append(weight)
    for group in groups.values():
        scales = _scales_of(group, seen.get(group[0]), group[0] in heads)
        for weight in group:
            weight.pack(formats[weight], scales)
            yield weight


def _scales_of(group: Sequence[Packable], inputs: Inputs | None, is_head: bool) -> Tensor | None:
    """A head's large columns meet its large inputs, so balancing it blindly does harm."""
    if (is_head and inputs is None) or not group[0].matrices().numel():
        return None
    stacks = zip(*(each_matrix(weight.matrices()) for weight in group), strict=True)
    each = [
        _input_scales(matrices, inputs.squares[i] if inputs else None) for i, matrices in enumerate(stacks)
    ]
    return torch.stack(each) if group[0].matrices().ndim == 3 else each[0]

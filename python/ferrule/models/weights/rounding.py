"""Rounds matrices: their input scales, and the narrowest format that keeps their products.

docs/quantization.md has the reasons."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule._torch.builtin import ops
from ferrule.models.weights.deferred import Stored, values_of
from ferrule.models.weights.formats import DTYPES, INT4, INT8, of_dtype

SAMPLE_ROWS = 32

_BALANCE_ROUNDS, _BALANCE_ROWS = 4, 2048
_PRIOR_ROWS = 8  # an expert that saw few rows is taken to have seen this many even ones too
_FLOOR, _WIDEST_SCALE = 0.01, 2.0**8
_SAMPLE_OUTPUTS, _LEAST_ROWS_THAT_VARY = 64, 8
_MOST_ERROR, _MOST_INT4_ERROR = 0.04, 0.25  # of a row of results, relative to its length
_ERROR_OF_VARIATION = 3  # times as much, relative to its distance from the typical row
_SHARE_OF_ROWS = 0.75


class Evidence(NamedTuple):
    """What is known of a weight's inputs, and of what is added to its products."""

    squares: Tensor | None = None  # [matrices, inputs]: their sums over rows of length 1
    rows: Tensor | None = None  # a sample, for a single matrix
    bias: Tensor | None = None
    # [outputs]: how many times their variation the products lie from 0, where a batch norm has recorded it.
    offsets: Tensor | None = None
    may_be_raw: bool = True  # as a user's features are, each in its own unit
    typical: Tensor | None = None  # rows for error feedback, for a single matrix


def each_matrix(matrices: Tensor) -> list[Tensor]:
    return [matrices[i] for i in range(len(matrices))] if matrices.ndim == 3 else [matrices]


def pack(
    matrices: Tensor, format: str, input_scales: Tensor | None = None, typical: Tensor | None = None
) -> Tensor:
    """Of [outputs, inputs], or a stack of those."""
    if matrices.ndim == 2:
        if format in DTYPES:
            return ops.pack_weight(values_of(matrices), DTYPES[format])
        if typical is None:
            return ops.quantize_weight(values_of(matrices), format, input_scales)
        return ops.quantize_with_feedback(values_of(matrices), format, typical, input_scales)
    each = (
        pack(matrices[i], format, None if input_scales is None else input_scales[i])
        for i in range(len(matrices))
    )
    first = next(each)
    packed = first.expand(len(matrices), *first.shape).contiguous()
    for place, one in zip(packed[1:], each, strict=True):
        place.copy_(one)
    return packed


def _floored(squares: Tensor) -> Tensor:
    """With a mean of 1. An input that was silent may not always be."""
    typical = squares.double().sqrt().mean().square()
    floored = squares.double() + _FLOOR * typical
    return (floored / floored.mean()).nan_to_num(1, 1, 1).float()


def _input_variances(squares: Tensor) -> Tensor:
    return _floored(squares + _PRIOR_ROWS / len(squares))


def _column_variances(matrices: Sequence[Tensor]) -> Tensor:
    """What is left of each column's size once the rows have been divided by theirs, in turns."""
    stride = -(-sum(map(len, matrices)) // _BALANCE_ROWS)
    samples = [values_of(matrix)[::stride] for matrix in matrices]
    squares = torch.empty(sum(map(len, samples)), samples[0].shape[1], dtype=torch.float32)
    for place, sample in zip(
        squares.split([*map(len, samples)]), samples, strict=True
    ):  # cat would widen twice
        place.copy_(sample).square_().nan_to_num_(0, 0, 0)
    columns = torch.ones_like(squares[0])
    for _ in range(_BALANCE_ROUNDS):
        rows = (1 / ops.matmul(1 / columns[None], squares.T)).nan_to_num_(0, 0, 0)
        columns = _floored(ops.matmul(rows, squares)[0])
    return columns


def _scales(matrices: Sequence[Tensor], squares: Tensor | None) -> Tensor:
    variances = _column_variances(matrices)
    scales = variances.sqrt() if squares is None else (variances / _input_variances(squares)).sqrt().sqrt()
    return scales.clamp(1 / _WIDEST_SCALE, _WIDEST_SCALE)


def input_scales(weights: Sequence[Tensor], squares: Tensor | None = None) -> Tensor | None:
    """For weights that take the same rows."""
    if not weights[0].numel():
        return None
    stacks = zip(*map(each_matrix, weights), strict=True)
    each = [_scales(matrices, None if squares is None else squares[i]) for i, matrices in enumerate(stacks)]
    return torch.stack(each) if weights[0].ndim == 3 else each[0]


def _signs(inputs: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (SAMPLE_ROWS, inputs), generator=generator, dtype=torch.float32) * 2 - 1


def _errors(matrix: Tensor, format: str, scales: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The length of each row's error, and the exact products."""
    if format not in DTYPES:
        got = ops.quantized_linear(rows, pack(matrix, format, scales), len(matrix), format, scales)
    else:
        got = ops.linear(rows, pack(matrix, format), len(matrix))
    exact = rows.double() @ matrix.double().T
    return (got - exact).norm(dim=1), exact


def _measure(matrix: Tensor, format: str, scales: Tensor | None, evidence: Evidence) -> Tensor:
    """The relative error of some outputs, for each of some rows."""
    some = slice(None, None, -(-len(matrix) // _SAMPLE_OUTPUTS))
    matrix = values_of(matrix)[some].float().nan_to_num(0, 0, 0)
    bias = torch.zeros(()) if evidence.bias is None else evidence.bias[some].double().nan_to_num(0, 0, 0)
    if evidence.rows is not None:
        errors, exact = _errors(matrix, format, scales, evidence.rows.float())
        lengths = (exact + bias).norm(dim=1)
        if len(exact) >= _LEAST_ROWS_THAT_VARY:  # a later layer may take away what all rows share
            variation = (exact - exact.mean(0)).norm(dim=1).median()
            lengths = lengths.clamp(max=_ERROR_OF_VARIATION * variation) if variation else lengths
        return errors / lengths
    if evidence.squares is not None or not evidence.may_be_raw:
        sizes = 1 if evidence.squares is None else _input_variances(evidence.squares).sqrt()
        rows = _signs(matrix.shape[1]) * sizes
        errors, exact = _errors(matrix, format, scales, rows)
        return errors / exact.norm(dim=1).square().mean().sqrt()
    # Any input may be in units that make it matter as much as the others.
    sizes = matrix.double().norm(dim=0)
    rows = (_signs(len(sizes)) * (sizes.max() / sizes).nan_to_num(0, 0, 0)).float()
    errors, exact = _errors(matrix, format, scales, rows)
    # Results usually vary by about 1. So a far larger bias cancels products as large, but not their errors.
    offsets = bias if evidence.offsets is None else evidence.offsets[some].nan_to_num(0, 0, 0)
    return errors / exact.norm(dim=1).square().mean().sqrt() * (1 + offsets.square().mean()).sqrt()


def _fits(matrices: Tensor, format: str, scales: Tensor | None, evidence: Evidence) -> bool:
    limit = _MOST_INT4_ERROR if format == INT4 else _MOST_ERROR
    for index, matrix in enumerate(each_matrix(matrices)):
        if (
            format == "float16"
            and max(map(abs, values_of(matrix).aminmax())) > torch.finfo(torch.float16).max
        ):
            return False
        own = scales[index] if scales is not None and matrices.ndim == 3 else scales
        squares = None if evidence.squares is None else evidence.squares[index]
        errors = _measure(matrix, format, own, evidence._replace(squares=squares))
        if errors.nan_to_num(0).quantile(_SHARE_OF_ROWS, interpolation="higher") > limit:
            return False
    return True


def round_matrices(matrices: Tensor, format: str, scales: Tensor | None, evidence: Evidence) -> Stored:
    """To `format`, or to a wider one where that would lose far more than it does of most weights."""
    own = of_dtype(matrices.dtype)
    while format != own and matrices.numel() and not _fits(matrices, format, scales, evidence):
        format = INT8 if format == INT4 else own
    scales = None if format in DTYPES else scales
    return Stored(pack(matrices, format, scales, evidence.typical), format, scales)

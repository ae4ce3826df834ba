"""`linear` in every format, against PyTorch and the processor's limits."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import ferrule
from ferrule_bench.timing import ROTATED_BYTES, Limits, Request, interleaved, print_table

# Rows, inputs and outputs.
_MANY_ROWS = [
    (64, 384, 384),
    (1024, 384, 1536),
    (2048, 1536, 384),
    (197, 768, 3072),
    (64, 2048, 8192),
    (512, 2048, 2048),
    (512, 8192, 2048),
    (333, 1100, 1500),
]
_FEW_ROWS = [(rows, 2048, 8192) for rows in (1, 2, 4, 8, 16, 32)] + [(rows, 576, 1536) for rows in (1, 4, 16)]
_FORMATS: dict[str, Any] = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "int8": "rotated_int8_v1",
    "int4": "rotated_int4_v1",
    "affine": "affine_int4_g128_v1",
    "int8, int16 inputs": torch.int8,
}
_PEERS = ("float32", "bfloat16")
_MOST_ERROR = {"int4": 0.12, "affine": 0.15}  # of Gaussian weights; otherwise 2%


def _integer_targets() -> dict[str, float]:
    """As multiples of the float32 FMA peak."""
    has_dot = ferrule.cpu_tier() not in ("portable", "avx2", "avx512", "neon")
    return {"int8": 2.5 if has_dot else 1, "int4": 2.5 if has_dot else 1.4, "affine": 2.5 if has_dot else 1.4}


def _in_turn(function: Callable[[Tensor], Tensor], weight: Tensor, cold: bool) -> Callable[[], Tensor]:
    copies = itertools.cycle(
        [weight.clone() for _ in range(ROTATED_BYTES // weight.nbytes + 1 if cold else 1)]
    )
    return lambda: function(next(copies))


def _ours(name: str, x: Tensor, weight: Tensor, cold: bool) -> tuple[Callable[[], Tensor], int]:
    """And the bytes of its weight."""
    format, ops, (outputs, inputs) = _FORMATS[name], ferrule.ops, weight.shape
    if isinstance(format, str):
        scales = torch.ones(inputs)
        packed = ops.quantize_weight(weight, format, scales)
        return _in_turn(
            lambda w: ops.quantized_linear(x, w, outputs, format, scales), packed, cold
        ), packed.nbytes
    packed, rows = ops.pack_weight(weight, format), x.to(format) if name in _PEERS else x
    return _in_turn(lambda w: ops.linear(rows, w, outputs), packed, cold), packed.nbytes


def _pytorch(dtype: torch.dtype, x: Tensor, weight: Tensor, cold: bool) -> Callable[[], Tensor]:
    rows = x.to(dtype)
    return _in_turn(lambda w: functional.linear(rows, w), weight.to(dtype), cold)


def _measure(shape: tuple[int, int, int], names: list[str], turns: int) -> list[dict[str, Any]]:
    count, inputs, outputs = shape
    x, weight, cold = torch.randn(count, inputs), torch.randn(outputs, inputs), shape in _FEW_ROWS
    ours = {name: _ours(name, x, weight, cold) for name in names}
    calls = {name: call for name, (call, _) in ours.items()}
    calls |= {
        f"PyTorch {name}": _pytorch(_FORMATS[name], x, weight, cold) for name in names if name in _PEERS
    }
    wanted = x @ weight.T
    errors = {name: float((call() - wanted).norm() / wanted.norm()) for name, call in calls.items()}
    for name, error in errors.items():
        if not error < _MOST_ERROR.get(name, 0.02):
            raise RuntimeError(f"{name} is off by {error:.1%} at {shape}")
    limits = Limits()
    times = interleaved(calls, turns, 0.03, between=limits.sample)
    operations = 2 * count * inputs * outputs
    rows = []
    for name, (_, size) in ours.items():
        peak = limits.operations_a_second * _integer_targets().get(name, 1)
        rows.append(
            {
                "shape": shape,
                "format": name,
                "bits": 8 * size / weight.numel(),
                "error": errors[name],
                "GOP/s": operations / times[name] / 1e9,
                "over PyTorch": times[f"PyTorch {name}"] / times[name] if name in _PEERS else None,
                "of FMA peak": operations / times[name] / limits.operations_a_second,
                "of limit": max(operations / peak, size / limits.bytes_a_second * cold) / times[name],
            }
        )
    return rows


def _cell(row: dict[str, Any]) -> str:
    if row["shape"] in _FEW_ROWS:
        return f"{row['of limit']:.0%}"
    return f"{row['GOP/s']:.0f}, {row['over PyTorch'] or row['of FMA peak']:.2f}x"


@torch.inference_mode()
def run(request: Request) -> dict[str, Any]:
    """`--op` takes formats, and `many` or `few` for the rows."""
    parts = {"many": _MANY_ROWS, "few": _FEW_ROWS}
    if unknown := set(request.only) - {*_FORMATS, *parts}:
        raise ValueError(
            f"--op must be one of {', '.join(map(repr, [*_FORMATS, *parts]))}; got {unknown.pop()}"
        )
    names = [name for name in _FORMATS if name in request.only] or list(_FORMATS)
    targets = _integer_targets()
    headings = {
        "many": "GOP/s, then for floats the ratio to PyTorch (target 1.05x; for bfloat16 1x), and for "
        f"integers the multiple of the float32 FMA peak (target {targets['int8']}x for int8, "
        f"{targets['int4']}x for int4).",
        "few": "Cold weights. The share of the lower of the bandwidth and the arithmetic limit (target 75%), "
        "which for integers is the FMA peak times the target above.",
    }
    torch.manual_seed(0)
    everything = []
    for part in [part for part in parts if part in request.only] or list(parts):
        measured = [
            _measure(shape, names, 3 if request.quick else 7)
            for shape in parts[part][: 2 if request.quick else None]
        ]
        table = [[" x ".join(map(str, rows[0]["shape"])), *map(_cell, rows)] for rows in measured]
        largest = max(measured, key=lambda rows: rows[0]["shape"][1])
        table.append(["bits, error", *(f"{row['bits']:.2f}, {row['error']:.1%}" for row in largest)])
        print("\n" + headings[part])
        print_table(["rows x inputs x outputs", *names], table)
        everything += [row for rows in measured for row in rows]
    return {"linear": everything}

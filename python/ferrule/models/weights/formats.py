"""The formats of packed weights, by name. The table in ops/linear/format.c answers for their geometry."""

from __future__ import annotations

import torch

from ferrule._torch.builtin import ops

PANEL = 16
INT8, INT4 = "rotated_int8_v1", "rotated_int4_v1"
AFFINE = ("affine_int4_g128_v1", "affine_int4_g32_v1")  # the smaller first
OF_GGUF = {
    "Q4_0": "gguf_int4_0_v1",
    "Q4_K": "gguf_int4_k_v1",
    "Q5_0": "gguf_int5_0_v1",
    "Q5_1": "gguf_int5_1_v1",
    "Q5_K": "gguf_int5_k_v1",
    "Q6_K": "gguf_int6_k_v1",
    "Q8_0": "gguf_int8_0_v1",
    "MXFP4": "gguf_mxfp4_v1",
}
# Those of layout 1 are named for their data's dtype. All others are bytes.
DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "int8")}


def of_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bits(format: str) -> int:
    return ops.describe_format(format, 0)[0]


def span(format: str) -> int:
    """The inputs that share a header."""
    return ops.describe_format(format, 0)[1]


def depth(format: str, inputs: int) -> int:
    """The middle size of a packed matrix."""
    return ops.describe_format(format, inputs)[2]

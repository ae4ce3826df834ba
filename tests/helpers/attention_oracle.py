"""Attention in float64, one query at a time. It shares nothing with the kernels or their reference."""

import torch

TOLERANCES = {
    torch.float32: {"rtol": 1e-5, "atol": 1e-6},
    torch.float16: {"rtol": 1e-3, "atol": 1e-3},
    torch.bfloat16: {"rtol": 5e-3, "atol": 5e-3},
}
QUANTIZED = {"rtol": 1e-5, "atol": 1e-5}


def attention(
    query,
    key,
    value,
    start_pos,
    mask=None,
    is_causal=False,
    scale=None,
    *,
    window=None,
    softcap=None,
    starts=None,
    lengths=None,
    cross=False,
):
    (batch, count, heads, width), capacity = query.shape, key.shape[1]
    out = torch.zeros(query.shape, dtype=torch.float64)
    if mask is not None:
        mask = (
            (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask)
            .double()
            .expand(batch, heads, count, capacity)
        )
    for b in range(batch):
        begin = 0 if starts is None else int(starts[b])
        first = start_pos if lengths is None else begin + int(lengths[b]) - count
        end = (
            capacity if lengths is None and (cross or (mask is not None and not is_causal)) else first + count
        )
        k, v = (
            t[b, :end].double().repeat_interleave(heads // key.shape[2], 1).transpose(0, 1)
            for t in (key, value)
        )
        for s in range(count):
            rows = slice(
                max(begin, first + s - window + 1 if window else 0),
                max(first + s + 1, 0) if is_causal else end,
            )
            scores = (k[:, rows] @ query[b, s].double()[:, :, None])[..., 0] * (
                width**-0.5 if scale is None else scale
            )
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            if mask is not None:
                scores = scores + mask[b, :, s, rows]
            weights = scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)
            out[b, s] = (weights[:, None] @ v[:, rows])[:, 0]
    return out


def assert_close(got, wanted, tolerance=None):
    torch.testing.assert_close(got.double(), wanted, **tolerance or TOLERANCES[got.dtype])


def dequantize(values, zero_points, scales):
    return (values.double() - zero_points.double()) * scales.double()

"""The rows of the CUDA table. Each has a decode step's shape, which is all latency, and then large ones."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import ferrule
from ferrule_bench.operators import hadamard, lora, rotary, vocabulary
from ferrule_bench.operators.work import Row, Work

TARGET = 1.5
_HALF = torch.bfloat16


def _norm(rows: int, width: int, dtype: torch.dtype = _HALF) -> Work:
    x, weight = torch.randn(rows, width).to(dtype), torch.randn(width).to(dtype)

    def native(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, [width], weight, 1e-6)

    ours = partial(ferrule.ops.rms_norm, eps=1e-6)
    return Work(f"{rows} x {width}", (x, weight), ours, {"rms_norm": native}, native, 2 * x.nbytes)


def _backward(tokens: int, heads: int, size: int, start: int) -> Work:
    forward = rotary.partial_rotary(tokens, heads, size, start, _HALF)

    def plain(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        part = grad[..., start:]
        turned = part * sin
        turned = part * cos + torch.stack([turned[..., 1::2], -turned[..., ::2]], -1).flatten(-2)
        return torch.cat([grad[..., :start], turned], -1)

    ours = partial(ferrule.ops.partial_rotary_mul_backward, partial_slice=[start, size])
    grad, cos, _ = forward.inputs
    return Work(forward.shape, forward.inputs, ours, {"plain": plain}, plain, 2 * (grad.nbytes + cos.nbytes))


def _update(with_indices: bool, batch: int, tokens: int, heads: int, size: int) -> Work:
    value, cache = (torch.randn(batch, count, heads, size).to(_HALF) for count in (tokens, tokens + 512))
    indices = torch.stack([torch.randperm(tokens + 512)[:tokens] for _ in range(batch)])
    rows = torch.arange(batch)[:, None]

    def plain(value: Tensor, cache: Tensor, indices: Tensor) -> None:
        if with_indices:
            cache[rows, indices] = value
        else:
            cache[:, 300 : 300 + tokens] = value

    def ours(value: Tensor, cache: Tensor, indices: Tensor) -> None:
        if with_indices:
            ferrule.ops.update_cache_with_indices(value, cache, indices)
        else:
            ferrule.ops.update_cache(value, cache, 300)

    shape = f"{batch} x {tokens} x {heads} x {size}"
    return Work(shape, (value, cache, indices), ours, {"plain": plain}, plain, 2 * value.nbytes, written=(1,))


def _grouped(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query, key, value = (t.transpose(1, 2) for t in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2)


def _folded(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The group's heads stand in the place of query positions."""
    groups = query.view(len(query), key.shape[2], -1, query.shape[3])
    return functional.scaled_dot_product_attention(
        groups, key.transpose(1, 2), value.transpose(1, 2)
    ).reshape(query.shape)


def _decode(dtype: torch.dtype, batch: int, context: int, heads: int, kv_heads: int, size: int) -> Work:
    floats = _HALF if dtype == torch.int8 else dtype
    query = torch.randn(batch, 1, heads, size, dtype=floats)
    key, value = (torch.randn(batch, context, kv_heads, size, dtype=floats) for _ in range(2))
    shape = f"{batch} x {context}, {heads}/{kv_heads} x {size}"
    if dtype != torch.int8:
        ours = partial(ferrule.ops.attention, start_pos=context - 1)
        forms = {"enable_gqa": _grouped, "folded": _folded}
        return Work(
            shape,
            (query, key, value),
            ours,
            forms,
            _folded,
            2 * key.nbytes,
            tolerance=2e-2 if floats == _HALF else 2e-3,
        )

    def dequantized(*inputs: Tensor) -> Tensor:
        real = ((inputs[i].to(_HALF) - inputs[i + 1]) * inputs[i + 2].to(_HALF) for i in (0, 3, 6))
        return _grouped(*real)

    def quantized(
        q: Tensor,
        qz: Tensor,
        qs: Tensor,
        k: Tensor,
        kz: Tensor,
        ks: Tensor,
        v: Tensor,
        vz: Tensor,
        vs: Tensor,
    ) -> Tensor:
        return ferrule.ops.quantized_attention(
            q,
            k,
            v,
            context - 1,
            q_zero_points=qz,
            q_scales=qs,
            k_zero_points=kz,
            k_scales=ks,
            v_zero_points=vz,
            v_scales=vs,
        )

    inputs = tuple(part for t in (query, key, value) for part in ferrule.ops.quantize_per_token(t))
    moved = sum(t.nbytes for t in inputs[3:])
    return Work(shape, inputs, quantized, {"dequantized": dequantized}, dequantized, moved, tolerance=2e-2)


_DECODE = (
    (1, 2048, 32, 8, 128),
    (1, 65536, 32, 8, 128),
    (32, 4096, 32, 8, 128),
    (45, 3001, 28, 4, 96),
    (64, 4096, 9, 3, 64),
)
_ROPE = ((1, 32, 8, 128), (16384, 32, 8, 128), (20011, 21, 7, 96))
_PARTIAL = ((1, 128, 192, 128), (8192, 128, 192, 128))
_BGMV = ((32, 16, 4096), (1024, 16, 8192, 1024), (509, 64, 5120, 509))
_SGMV = ((512, 16, 4096), (16384, 16, 4096, 8), (20011, 64, 5120, 13))
_CACHE = ((8, 1, 8, 128), (16, 4096, 8, 128))

ROWS = [
    Row(name, TARGET, work, shapes)
    for name, work, shapes in (
        ("attention-bfloat16", partial(_decode, _HALF), _DECODE),
        ("attention-int8", partial(_decode, torch.int8), _DECODE),
        ("attention-float32", partial(_decode, torch.float32), ((16, 4096, 32, 8, 128),)),
        ("rope", partial(rotary.rope, _HALF, False), _ROPE),
        ("rope-in-place", partial(rotary.rope, _HALF, True), _ROPE),
        ("partial-rotary", partial(rotary.partial_rotary, dtype=_HALF), _PARTIAL),
        ("partial-rotary-backward", _backward, _PARTIAL),
        ("bgmv-shrink", partial(lora.work, "bgmv", "shrink", _HALF), _BGMV),
        ("bgmv-expand", partial(lora.work, "bgmv", "expand", _HALF), _BGMV),
        ("sgmv-shrink", partial(lora.work, "sgmv", "shrink", _HALF), _SGMV),
        ("sgmv-expand", partial(lora.work, "sgmv", "expand", _HALF), _SGMV),
        ("vocabulary-mask", vocabulary.work, ((4096,), (1 << 24,))),
        ("update-cache", partial(_update, False), _CACHE),
        ("update-cache-with-indices", partial(_update, True), _CACHE),
        (
            "hadamard",
            partial(hadamard.work, dtype=_HALF),
            ((8, (64, 64)), (16384, (64, 64)), (4099, (112, 128)), (1 << 19, (128,))),
        ),
        ("hadamard-float32", hadamard.work, ((8192, (16, 16, 16), (64, 64)),)),
        ("rms-norm", _norm, ((8, 4096), (16384, 4096), (20011, 2880), (1 << 19, 128))),
    )
]

"""llama::, ExecuTorch's operators for language models."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ferrule._torch import private
from ferrule._torch.builtin import ops
from ferrule._torch.fake import resize_out
from ferrule.compat.adapter import Adapter, Namespace
from ferrule.compat.executorch import REAL_MODULE

_OPTIONS = "Tensor? attn_mask=None, float drpout_p=0.0, bool is_causal=False, float? scale=None"
_PARAMETERS = [f"{tensor}_{kind}" for tensor in "qkv" for kind in ("zero_points", "scales")]


def _checked_mask(name: str, mask: Tensor | None, is_causal: bool) -> Tensor | None:
    """Ferrule's operators take these too, but a graph that relied on that would not run upstream."""
    if mask is not None and is_causal:
        raise RuntimeError(f"{name}: attn_mask must be None when is_causal is True, got a mask")
    if mask is not None and (mask.ndim != 2 or mask.dtype not in (torch.float32, torch.float16)):
        raise RuntimeError(
            f"{name}: attn_mask must be [S, L] in float32 or float16, got {mask.dtype} of rank {mask.ndim}"
        )
    return None if mask is None else mask.float()


def _custom_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start_pos: int,
    attn_mask: Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    attn_mask = _checked_mask("custom_sdpa", attn_mask, is_causal)
    return ops.attention(query, key, value, start_pos, attn_mask, is_causal, scale, out=out)


def _sdpa_with_kv_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    start_pos: int,
    seq_len: int,
    attn_mask: Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    attn_mask = _checked_mask("sdpa_with_kv_cache", attn_mask, is_causal)
    if key.ndim == key_cache.ndim == 4:
        start, length, rows, capacity = known = [
            private.hint(n) for n in (start_pos, seq_len, key.shape[1], key_cache.shape[1])
        ]
        if None not in known and not rows <= length <= capacity - start:
            raise RuntimeError(
                f"sdpa_with_kv_cache: S <= seq_len <= L - start_pos fails (S = {rows}, seq_len = {length}, "
                f"L = {capacity}, start_pos = {start})"
            )
    return ops.cached_attention(
        query, key, value, key_cache, value_cache, start_pos, attn_mask, is_causal, scale, out=out
    )


def _custom_quantized_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start_pos: int,
    attn_mask: Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    *rest: Any,
    out: Tensor | None = None,
) -> Tensor:
    attn_mask = _checked_mask("custom_quantized_sdpa", attn_mask, is_causal)
    *parameters, is_seq_at_dim_2 = list(rest) + [None] * (len(_PARAMETERS) + 1 - len(rest))
    named = dict(zip(["query", "key", "value", *_PARAMETERS], [query, key, value, *parameters], strict=True))
    for name, tensor in named.items():
        if tensor is None or tensor.ndim != 4:
            raise RuntimeError(
                f"custom_quantized_sdpa: {name} must be a tensor of rank 4, got "
                f"{tensor if tensor is None else list(tensor.shape)}"
            )
    if is_seq_at_dim_2:
        named = {name: tensor.transpose(1, 2) for name, tensor in named.items()}
    options = {"start_pos": start_pos, "mask": attn_mask, "is_causal": is_causal, "scale": scale}
    if not is_seq_at_dim_2:
        return ops.quantized_attention(**named, **options, out=out)
    if out is not None and out.dtype != torch.float32:
        raise RuntimeError(f"custom_quantized_sdpa: out must have dtype float32, got {out.dtype}")
    result = ops.quantized_attention(**named, **options).transpose(1, 2)
    return (
        result.clone(memory_format=torch.contiguous_format)
        if out is None
        else resize_out(out, result).copy_(result)
    )


def _update_cache(value: Tensor, cache: Tensor, start_pos: int, out: Tensor | None = None) -> Tensor:
    ops.update_cache(value, cache, start_pos)
    return value.new_zeros(1) if out is None else out


def _update_cache_with_indices(
    value: Tensor, cache: Tensor, start_pos: int, indices: Tensor, out: Tensor | None = None
) -> Tensor:
    start = private.hint(start_pos)
    if start is not None and start < 0:
        raise RuntimeError(f"update_cache_with_indices: start_pos must not be negative, got {start}")
    ops.update_cache_with_indices(value, cache, indices)
    return value.new_zeros(1) if out is None else out


def _fast_hadamard_transform(mat: Tensor, out: Tensor | None = None) -> Tensor:
    if mat.dtype == torch.bfloat16:
        raise RuntimeError("fast_hadamard_transform: mat must be float32, float64 or float16, got bfloat16")
    # Tracing needs no scale, and must not guard on the length. The real call checks it again.
    sizes = [private.hint(size) for size in mat.shape] or [1]
    if None in sizes or 0 in sizes:
        return ops.hadamard_transform(mat, out=out)
    power = sizes[-1] // 28 if sizes[-1] % 28 == 0 else sizes[-1]
    if power & (power - 1):
        raise RuntimeError(
            f"fast_hadamard_transform: the last size of mat must be 2^k or 28 * 2^k, got {sizes[-1]}"
        )
    return ops.hadamard_transform(mat, scale=power**-0.5, out=out)


def _with_out(name: str, arguments: str, function: Any) -> list[Adapter]:
    alias = "abc"[arguments.count("!")]
    out = f"{name}.out({arguments}, *, Tensor({alias}!) out) -> Tensor({alias}!)"
    return [
        Adapter(f"{name}({arguments}) -> Tensor", function),
        Adapter(out, function, ("out",) if alias == "a" else ()),
    ]


_QKV = "Tensor query, Tensor key, Tensor value"
_QUANTIZED = ", ".join(f"Tensor? {name}=None" for name in _PARAMETERS)

NAMESPACE = Namespace(
    REAL_MODULE,
    [
        *_with_out(
            "sdpa_with_kv_cache",
            f"{_QKV}, Tensor(a!) key_cache, Tensor(b!) value_cache, SymInt start_pos, SymInt seq_len, "
            f"{_OPTIONS}",
            _sdpa_with_kv_cache,
        ),
        *_with_out("custom_sdpa", f"{_QKV}, SymInt start_pos, {_OPTIONS}", _custom_sdpa),
        *_with_out(
            "custom_quantized_sdpa",
            f"{_QKV}, SymInt start_pos, {_OPTIONS}, {_QUANTIZED}, bool is_seq_at_dim_2=False",
            _custom_quantized_sdpa,
        ),
        *_with_out("update_cache", "Tensor value, Tensor(a!) cache, SymInt start_pos", _update_cache),
        *_with_out(
            "update_cache_with_indices",
            "Tensor value, Tensor(a!) cache, SymInt start_pos, Tensor indices",
            _update_cache_with_indices,
        ),
        *_with_out("fast_hadamard_transform", "Tensor mat", _fast_hadamard_transform),
    ],
)

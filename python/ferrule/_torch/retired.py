"""The operators that only graphs exported with 0.1.0 and 0.2.0 name, made of today's. They compute in
float32, and are not in `ferrule.ops`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ferrule._torch import private

_ops = torch.ops.ferrule
_library = private.lasting_library("ferrule", "FRAGMENT")
_MLP = (
    "Tensor x, int intermediate_size, Tensor norm_weight, Tensor gate_weight, Tensor up_weight, "
    "Tensor down_weight, *, Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? down_bias=None, "
    "float eps=1e-06, bool residual=True"
)
_ATTENTION = (
    "Tensor x, Tensor cos, Tensor sin, Tensor(a!) key_cache, Tensor(b!) value_cache, SymInt start_pos, "
    "int heads, Tensor norm_weight, Tensor q_weight, Tensor k_weight, Tensor v_weight, Tensor o_weight, "
    "Tensor(c!)? zero_points=None, Tensor(d!)? scales=None, Tensor(e!)? key_offsets=None, *, "
    "Tensor? starts=None, Tensor? mask=None, Tensor? q_bias=None, Tensor? k_bias=None, Tensor? v_bias=None, "
    "Tensor? o_bias=None, Tensor? q_norm_weight=None, Tensor? k_norm_weight=None, float eps=1e-06, "
    "float? scale=None, SymInt? window=None, bool residual=True"
)
_LAYERS = (
    "Tensor x, Tensor cos, Tensor sin, Tensor(a!)[] key_caches, Tensor(b!)[] value_caches, SymInt start_pos, "
    "int heads, int intermediate_size, Tensor[] attention_norms, Tensor[] q_weights, Tensor[] k_weights, "
    "Tensor[] v_weights, Tensor[] o_weights, Tensor[] mlp_norms, Tensor[] gate_weights, Tensor[] up_weights, "
    "Tensor[] down_weights, *, Tensor? starts=None, Tensor? mask=None, Tensor[]? q_biases=None, "
    "Tensor[]? k_biases=None, Tensor[]? v_biases=None, Tensor[]? q_norms=None, Tensor[]? k_norms=None, "
    "float eps=1e-06, float? scale=None, SymInt? window=None"
)


def _norm(x: Tensor, weight: Tensor | None, options: dict[str, Any]) -> Tensor:
    return x if weight is None else _ops.rms_norm(x.float(), weight.float(), options.get("eps", 1e-6))


def _project(x: Tensor, weight: Tensor, outputs: int, bias: Tensor | None) -> Tensor:
    return _ops.linear(x, weight, outputs, None if bias is None else bias.float())


def _finish(x: Tensor, inner: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any]) -> Tensor:
    y = _project(inner, weight, x.shape[-1], bias)
    return (y + x if options.get("residual", True) else y).to(x.dtype)


def _mlp(
    x: Tensor, size: int, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor, **options: Any
) -> Tensor:
    rows = _norm(x, norm, options)
    inner = torch.nn.functional.silu(_project(rows, gate, size, options.get("gate_bias")))
    inner = inner * _project(rows, up, size, options.get("up_bias"))
    return _finish(x, inner, down, options.get("down_bias"), options)


def _mlp_out(x: Tensor, *args: Any, out: Tensor, **options: Any) -> Tensor:
    return out.resize_(x.shape).copy_(_mlp(x, *args, **options))


def _mean_of_attended(keys: Tensor, mask: Tensor | None, starts: Tensor | None) -> Tensor:
    count = keys.shape[1]
    real = keys.new_ones(keys.shape[:2], dtype=torch.bool) if mask is None else mask[:, :count]
    real = (real if starts is None else real & (torch.arange(count) >= starts[:, None]))[..., None, None]
    return keys.where(real, 0).sum(1) / real.sum(1).clamp(min=1)


def _attention(x: Tensor, cos: Tensor, sin: Tensor, *args: Any, **options: Any) -> Tensor:
    padded: list[Any] = [*args, None, None, None]
    keys, values, start, heads, norm, *weights, output, zeros, scales, offsets = padded[:12]
    rows, (kv_heads, width) = _norm(x, norm, options), keys.shape[2:]
    mask, starts = options.get("mask"), options.get("starts")

    def rotate(t: Tensor, name: str) -> Tensor:
        first, second = (t := _norm(t, options.get(f"{name}_norm_weight"), options)).chunk(2, -1)
        return t * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]

    q, k, v = (
        _project(rows, weight, count * width, options.get(f"{name}_bias")).unflatten(-1, (count, width))
        for name, weight, count in zip("qkv", weights, (heads, kv_heads, kv_heads), strict=True)
    )
    q, k = rotate(q, "q"), rotate(k, "k")
    if offsets is not None:
        if start == 0 and x.shape[1]:
            offsets.copy_(_mean_of_attended(k, mask, starts))
        k = k - offsets[:, None]
    for half, (new, cache) in enumerate(((k, keys), (v, values))):
        places = [cache] if scales is None else [cache, zeros[half, ..., None], scales[half, ..., None]]
        parts = [new.to(cache.dtype)] if scales is None else _ops.quantize_per_token(new)
        for part, place in zip(parts, places, strict=True):
            _ops.update_cache(part, place, start)
    keys, values = keys.float(), values.float()
    if scales is not None:
        levels, zero, step = _ops.quantize_per_token(q)
        q = (levels.float() - zero) * step
        keys, values = (torch.stack([keys, values]) - zeros[..., None]) * scales[..., None]
    scale, window = options.get("scale"), options.get("window")
    mask = None if mask is None else mask[:, None, None]
    attended = _ops.attention(q, keys, values, start, mask, True, scale, window=window, starts=starts)
    return _finish(x, attended.flatten(2), output, options.get("o_bias"), options)


def _layers(x: Tensor, cos: Tensor, sin: Tensor, *args: Any, **options: Any) -> Tensor:
    keys, values, start, heads, size, *weights = args
    lists = {f"{name}_bias": options.get(f"{name}_biases") for name in "qkv"}
    lists |= {f"{name}_norm_weight": options.get(f"{name}_norms") for name in "qk"}
    for index, own in enumerate(zip(keys, values, *weights, strict=True)):
        more = {name: tensors[index] for name, tensors in lists.items() if tensors}
        x = _attention(x, cos, sin, *own[:2], start, heads, *own[2:7], **more, **options)
        x = _mlp(x, size, *own[7:], **options)
    return x


def register() -> None:
    for schema, function in (
        (f"attention_block({_ATTENTION}) -> Tensor", _attention),
        (f"mlp_block({_MLP}) -> Tensor", _mlp),
        (f"mlp_block.out({_MLP}, Tensor(a!) out) -> Tensor(a!)", _mlp_out),
        (f"decoder_layers({_LAYERS}) -> Tensor", _layers),
    ):
        is_out = function is _mlp_out and hasattr(torch.Tag, "out")
        _library.define(schema, tags=[torch.Tag.out] if is_out else [])
        _library.impl(schema.partition("(")[0], function, "CompositeImplicitAutograd")

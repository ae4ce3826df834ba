"""The attention implementation named "ferrule"."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig, PreTrainedModel

from ferrule._capture import tracer
from ferrule._torch.builtin import ops
from ferrule.models import private
from ferrule.models.caches import paging
from ferrule.models.caches.buffer import Int8Rows, unbalanced
from ferrule.models.masks import Causal, make_additive_mask, make_mask

NAME, ADDITIVE_NAME = "ferrule", "ferrule_additive"

_HONOURED = {"query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "softcap"}
_HONOURED |= {"position_bias", "output_attentions", "s_aux"}
# What flash attention needs in place of a mask. The mask says the same.
_HARMLESS = {"sliding_window", "position_ids", "deterministic", "cache_position", "use_cache"}
_HARMLESS |= {f"{name}_{side}" for name in ("cu_seq_lens", "max_length") for side in "qk"}


@functools.cache
def _options(kind: Any) -> set[str] | None:
    """Those that this class passes to its attention by name. None if its source cannot be read."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind.forward)))
    except (OSError, TypeError, SyntaxError):
        return None
    calls = [
        n for n in ast.walk(tree) if isinstance(n, ast.Call) and "attention_interface" in ast.unparse(n.func)
    ]
    return {keyword.arg for call in calls for keyword in call.keywords if keyword.arg}


def _unknown_options(kind: Any) -> set[str] | None:
    options = _options(kind)
    return options and options - _HONOURED - _HARMLESS


def _check_options(module: torch.nn.Module, dropout: float, options: dict[str, Any]) -> None:
    """The caller's own keywords arrive here too, and stock attention ignores them."""
    unknown = set() if torch.compiler.is_compiling() else _unknown_options(type(module))
    if unknown is None:
        unknown = (
            {name for name, value in options.items() if isinstance(value, Tensor)} - _HONOURED - _HARMLESS
        )
    refused = [name for name in (*sorted(unknown), "head_mask") if options.get(name) is not None]
    if dropout:
        refused.append("dropout")
    if options.get("output_attentions"):
        refused.append("output_attentions")
    if refused:
        raise ValueError(
            f"Ferrule's attention cannot honour {refused[0]}; use a model that was not accelerated"
        )


def _operand(tensor: Tensor, width: int) -> Tensor:
    """Where keys and values differ in width, the narrower get zeros."""
    if tensor.shape[3] != width:
        tensor = torch.nn.functional.pad(tensor, (0, width - tensor.shape[3]))
    return (tensor if tracer.stride(tensor, 3) == 1 else tensor.contiguous()).transpose(1, 2)


def _biased(mask: Tensor | None, bias: Tensor | None, length: int) -> Tensor | None:
    if mask is not None:
        mask = mask[..., :length]
    if bias is not None and mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, bias, -torch.inf)
    elif bias is not None:
        mask = bias if mask is None else bias + mask
    return mask if mask is None or mask.shape[-1] == length else mask.expand(*mask.shape[:-1], length)


def _attend_int8(query: Tensor, keys: Int8Rows, values: Int8Rows, *args: Any, **kwargs: Any) -> Tensor:
    """The keys lack their offsets, which would add the same to each score of a query."""
    query = unbalanced(query.transpose(1, 2).contiguous(), keys.balance)
    operands = {"q": ops.quantize_per_token(query), "k": keys, "v": values}
    for name, (_, zero_points, scales, *_) in operands.items():
        kwargs |= {f"{name}_zero_points": zero_points, f"{name}_scales": scales}
    out = ops.quantized_attention(*(operand[0] for operand in operands.values()), *args, **kwargs)
    return unbalanced(out, values.balance)


def _window(module: Any, options: dict[str, Any]) -> int | None:
    """As the mask that the model would have made has it."""
    config = getattr(module, "config", None)
    kinds, index = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    if kinds and index is not None and kinds[index] != "sliding_attention":
        return None
    return options.get("sliding_window") or getattr(config, "sliding_window", None)


def _attend_pages(
    batch: paging.Batch,
    module: Any,
    operands: tuple[Tensor, ...],
    mask: Any,
    scale: float,
    softcap: float | None,
    options: dict[str, Any],
) -> Tensor:
    (query, key, value), sinks, window = operands, options.get("s_aux"), _window(module, options)
    if not batch.stands_for(mask, window) or options.get("position_bias") is not None:
        raise ValueError(f"{type(module).__name__} has a mask or a position bias of its own")
    width = max(query.shape[3], value.shape[3])
    if isinstance(batch.pages, paging.Trial):
        batch.pages.calls.append(paging.Call(getattr(module, "layer_idx", None), key, value, width, window))
    rows = [_operand(tensor, width)[0] for tensor in operands]
    named = {
        "window": window,
        "softcap": softcap,
        "sinks": None if sinks is None else sinks.float(),
    }
    out = batch.attend(rows[0], rows[1], rows[2], scale, **named).to(query.dtype)[None]
    return out if out.shape[3] == value.shape[3] else out[..., : value.shape[3]].contiguous()


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] and gives [B, S, H, D], as transformers expects."""
    _check_options(module, dropout, options)
    (_, heads, count, width), length, dtype = query.shape, key.shape[2], query.dtype
    scale = width**-0.5 if scaling is None else scaling
    if batch := paging.current():
        return _attend_pages(
            batch, module, (query, key, value), attention_mask, scale, softcap, options
        ), None
    form, mask = tracer.annotation(attention_mask), attention_mask
    if isinstance(form, Causal) and mask is not None and form.length == length and mask.shape[2] == count:
        causal, mask = True, form.flags
    else:
        causal = mask is None and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        form = Causal(length)
    mask = _biased(mask, options.get("position_bias"), length)
    keys, values, sinks = tracer.annotation(key), tracer.annotation(value), options.get("s_aux")
    is_int8 = isinstance(keys, Int8Rows) and isinstance(values, Int8Rows) and value.shape[3] == width
    if key.dtype != dtype or is_int8:
        query, mask = query.float(), mask.float() if mask is not None and mask.is_floating_point() else mask
    rest = length - count if causal else 0, mask, causal, scale
    named = {"window": form.window, "starts": form.starts, "softcap": softcap, "cross": not causal}
    if is_int8 and softcap is None and sinks is None:
        return _attend_int8(query, keys, values, *rest, **named).to(dtype), None
    width = max(width, value.shape[3])
    operands = [_operand(tensor, width) for tensor in (query, key, value)]
    if sinks is None:
        out = ops.attention(*operands, *rest, **named).to(dtype)
    else:
        out = ops.sink_attention(*operands, sinks.float().view(1, 1, heads), *rest, **named).to(dtype)
    return out if value.shape[3] == width else out[..., : value.shape[3]].contiguous(), None


def can_serve(model: torch.nn.Module) -> bool:
    """Models that only run eagerly do not say truly which layers are causal, and may add sinks there."""
    module: Any
    for module in model.modules():
        has_sinks = any("sink" in name for name, _ in module.named_parameters(recurse=False))
        if has_sinks and "s_aux" not in (_options(module.__class__) or ()):
            return False
    if any(map(_unknown_options, {type(module) for module in model.modules()})):
        return False
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return all(map(private.can_replace_attention, parts))


def choose(model: Any, name: str | None = None) -> None:
    """A layer may have a config of its own, and must not keep another attention under this one's masks."""
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    name = name or (NAME if all(map(private.takes_boolean_masks, parts)) else ADDITIVE_NAME)
    model.set_attn_implementation(name)
    for module in model.modules():
        if isinstance(vars(module).get("config"), PretrainedConfig):
            private.set_attention(module.config, name)


def is_installed(model: Any) -> bool:
    return private.attention_of(model.config) in (NAME, ADDITIVE_NAME)


for _name, _make in ((NAME, make_mask), (ADDITIVE_NAME, make_additive_mask)):
    AttentionInterface.register(_name, attend)
    AttentionMaskInterface.register(_name, _make)

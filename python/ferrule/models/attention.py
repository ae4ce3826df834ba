"""The attention implementation named "ferrule", and its mask function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

import ferrule

NAME = "ferrule"


def make_mask(**arguments: Any) -> Tensor | None:
    """None stands for a causal mask whose queries are the last keys, or for no masking at all."""
    padding, offset = arguments.get("attention_mask"), arguments.get("q_offset", 0)
    end = arguments.get("kv_offset", 0) + arguments["kv_length"]
    plain = arguments.get("allow_is_causal_skip", True) and arguments.get("mask_function", causal_mask_function) is causal_mask_function
    if plain and isinstance(offset, int) and offset + arguments["q_length"] == end:
        unpadded = padding is None or (not torch.compiler.is_compiling() and padding.shape[-1] >= end and bool(padding.all()))
        if unpadded:
            return None
    return sdpa_mask(**arguments | {"allow_is_causal_skip": False})


def attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout: float = 0.0,
    scaling: float | None = None, is_causal: bool | None = None, softcap: float | None = None, **options: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] and gives [B, S, H, D], as transformers expects."""
    refused = [name for name in ("s_aux", "position_bias", "head_mask") if options.get(name) is not None]
    refused += ["dropout"] * bool(dropout) + ["output_attentions"] * bool(options.get("output_attentions"))
    if refused:
        raise ValueError(f"Ferrule's attention cannot honour {refused[0]}; use a model that was not accelerated")
    causal = attention_mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if attention_mask is not None:
        attention_mask = attention_mask[..., : key.shape[2]]
    start = key.shape[2] - query.shape[2] if causal else 0
    query, key, value = (t.transpose(1, 2) if t.stride(-1) == 1 else t.transpose(1, 2).contiguous() for t in (query, key, value))
    return ferrule.ops.attention(query, key, value, start, attention_mask, causal, scaling, softcap=softcap, cross=not causal), None


def is_used_by(model: Any) -> bool:
    return model.config._attn_implementation == NAME


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)

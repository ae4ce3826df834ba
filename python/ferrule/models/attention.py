"""The attention implementation named "ferrule", and its mask function."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import textwrap
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig, PreTrainedModel
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ferrule._torch.builtin import ops

NAME = "ferrule"

_HONOURED = {"query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "softcap"}
_HONOURED |= {"position_bias", "output_attentions"}
# What flash attention needs in place of a mask. The mask says the same.
_HARMLESS = {"sliding_window", "position_ids", "deterministic", "cache_position", "use_cache"}
_HARMLESS |= {f"{name}_{side}" for name in ("cu_seq_lens", "max_length") for side in "qk"}


@functools.cache
def _unknown_options(kind: type) -> set[str] | None:
    """Those that this class passes to its attention by name. None if its source cannot be read."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind.forward)))  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError):
        return None
    calls = [
        n for n in ast.walk(tree) if isinstance(n, ast.Call) and "attention_interface" in ast.unparse(n.func)
    ]
    return {keyword.arg for call in calls for keyword in call.keywords if keyword.arg} - _HONOURED - _HARMLESS


def _check_options(module: torch.nn.Module, dropout: float, options: dict[str, Any]) -> None:
    """The caller's own keywords arrive here too, and stock attention ignores them."""
    unknown = set() if torch.compiler.is_compiling() else _unknown_options(type(module))
    if unknown is None:
        unknown = (
            {name for name, value in options.items() if isinstance(value, Tensor)} - _HONOURED - _HARMLESS
        )
    refused = [name for name in (*sorted(unknown), "s_aux", "head_mask") if options.get(name) is not None]
    refused += ["dropout"] * bool(dropout) + ["output_attentions"] * bool(options.get("output_attentions"))
    if refused:
        raise ValueError(
            f"Ferrule's attention cannot honour {refused[0]}; use a model that was not accelerated"
        )


def make_mask(**arguments: Any) -> Tensor | None:
    """None stands for a causal mask whose queries are the last keys, or for no masking at all."""
    padding, offset = arguments.get("attention_mask"), arguments.get("q_offset", 0)
    end = arguments.get("kv_offset", 0) + arguments["kv_length"]
    plain = (
        arguments.get("allow_is_causal_skip", True)
        and arguments.get("mask_function", causal_mask_function) is causal_mask_function
    )
    if plain and isinstance(offset, int) and offset + arguments["q_length"] == end:
        unpadded = padding is None or (
            not torch.compiler.is_compiling() and padding.shape[-1] >= end and bool(padding.all())
        )
        if unpadded:
            return None
    arguments["allow_is_causal_skip"] = False
    return sdpa_mask(**arguments)


def _operand(tensor: Tensor, width: int) -> Tensor:
    """Where keys and values differ in width, the narrower get zeros."""
    if tensor.shape[3] != width:
        tensor = torch.nn.functional.pad(tensor, (0, width - tensor.shape[3]))
    return (tensor if tensor.stride(3) == 1 else tensor.contiguous()).transpose(1, 2)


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
    causal = attention_mask is None and (
        getattr(module, "is_causal", True) if is_causal is None else is_causal
    )
    if attention_mask is not None:
        attention_mask = attention_mask[..., : key.shape[2]]
    bias = options.get("position_bias")
    if bias is not None and attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = torch.where(attention_mask, bias, -torch.inf)
    elif bias is not None:
        attention_mask = bias if attention_mask is None else bias + attention_mask
    if attention_mask is not None and attention_mask.shape[-1] != key.shape[2]:
        attention_mask = attention_mask.expand(*attention_mask.shape[:-1], key.shape[2])
    start = key.shape[2] - query.shape[2] if causal else 0
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    width = max(query.shape[3], value.shape[3])
    dtype, mixed = query.dtype, key.dtype != query.dtype
    operands = [_operand(tensor, width) for tensor in (query.float() if mixed else query, key, value)]
    if mixed and attention_mask is not None and attention_mask.is_floating_point():
        attention_mask = attention_mask.float()
    out = ops.attention(
        *operands, start, attention_mask, causal, scale, softcap=softcap, cross=not causal
    ).to(dtype)
    return out if value.shape[3] == width else out[..., : value.shape[3]].contiguous(), None


def can_serve(model: torch.nn.Module) -> bool:
    """Models that only run eagerly do not say truly which layers are causal, and ours has no sinks."""
    if any("sink" in name for name, _ in model.named_parameters()):
        return False
    if any(map(_unknown_options, {type(module) for module in model.modules()})):
        return False
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return all(
        (part._supports_sdpa or part._supports_attention_backend) and part._can_set_attn_implementation()
        for part in parts
    )


def install(model: Any) -> None:
    """A layer may have a config of its own, and must not keep another attention under this one's masks."""
    copies: dict[int, Any] = {}
    owners = [
        module for module in model.modules() if isinstance(vars(module).get("config"), PretrainedConfig)
    ]
    for module in owners:  # other models may share a config
        vars(module)["config"] = copy.deepcopy(module.config, copies)
    model.set_attn_implementation(NAME)
    for module in owners:
        module.config._attn_implementation = NAME


def is_installed(model: Any) -> bool:
    return model.config._attn_implementation == NAME


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)

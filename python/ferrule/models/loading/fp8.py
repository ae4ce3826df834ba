"""FP8 checkpoints, in which a value is an 8-bit float times the scale of its block, row or tensor."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ferrule.models.loading.four_bit import require
from ferrule.models.weights.deferred import deferred

_WEIGHTS = torch.float8_e4m3fn, torch.float8_e5m2
_SCALES = "_scale_inv", "_scale"  # both multiply
# These only say how a GPU rounds inputs and caches.
_UNUSED = "input_scale", "activation_scale", "input_scale_ub", "k_scale", "v_scale"


def is_named_by(config: Mapping[str, Any]) -> bool:
    method = config.get("quant_method")
    return method in ("fp8", "fbgemm_fp8") or (method, config.get("format")) == (
        "compressed-tensors",
        "float-quantized",
    )


def _block(config: Mapping[str, Any]) -> list[Any] | None:
    """Its outputs and inputs, if the config names one."""
    require(config, transform_config=(None,), expert_dtype=(None, "fp8"))
    require(config.get("sparsity_config") or {}, format=(None, "dense"))
    blocks = [config.get("weight_block_size")]
    for group in (config.get("config_groups") or {}).values():
        require(weights := group.get("weights") or {}, num_bits=(8,), strategy=("tensor", "channel", "block"))
        blocks.append(weights.get("block_structure"))
    block = next(filter(None, blocks), None)
    is_pair = isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    if block and (not is_pair or any(other != block for other in filter(None, blocks))):
        raise ValueError(f"its quantization_config must name one block of two sizes, got {str(blocks)[:80]}")
    return block


def _values(weight: Tensor, scales: Tensor, sizes: list[int]) -> Tensor:
    rows, columns = (torch.arange(n) // size for n, size in zip(weight.shape[-2:], sizes, strict=True))
    return weight.float().mul_(scales.float()[..., rows, :][..., columns])


def _weight(name: str, weight: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    if weight.ndim == 2 and scales.numel() == 1:
        scales = scales.view(1, 1)
    choices = [weight.shape[-2:], (1, weight.shape[-1]), *filter(None, [block])] if weight.ndim > 1 else []
    for sizes in choices if weight.numel() and scales.is_floating_point() else ():
        counts = [-(-n // size) for n, size in zip(weight.shape[-2:], sizes, strict=True)]
        if scales.shape == (*weight.shape[:-2], *counts):
            return deferred(weight.shape, torch.float32, functools.partial(_values, weight, scales, [*sizes]))
    raise ValueError(
        f"{name} is {list(weight.shape)}, so its scales must be floats for it, its rows or its blocks, "
        f"got {scales.dtype} {list(scales.shape)}"
    )


def as_weights(checkpoint: str, tensors: dict[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    try:
        block = _block(config)
        for name in [name for name, tensor in tensors.items() if tensor.dtype in _WEIGHTS]:
            found = [name + end for end in _SCALES if name + end in tensors]
            if len(found) != 1:
                raise ValueError(f"{name} must have one tensor of scales, got {len(found)}")
            tensors[name] = _weight(name, tensors[name], tensors.pop(found[0]), block)
    except ValueError as error:
        raise ValueError(f"from_pretrained: {checkpoint} cannot be loaded, since {error}") from None
    return {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] not in _UNUSED}

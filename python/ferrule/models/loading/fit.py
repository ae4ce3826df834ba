"""Holds a checkpoint's tensors against a model's: which class they fill, and what is missing or left over."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_ONLY_FOR_TRAINING = ("masked_spec_embed", "num_batches_tracked")
# Earlier releases of transformers stored these, and the model makes them itself.
_CONSTANT = re.compile(
    r"(inv_freq|(cos|sin)_cached|masked_bias|(attn|attention)\.bias|_float_tensor|position_(ids|index)|_mask)$"
)


def filled_class(kind: Any, config: Any, names: Collection[str]) -> tuple[Any, dict[str, Any]]:
    """And its options. An embedding model's config often names the class that it was trained from, although
    its files have no head, or no pooler."""
    if any(name.startswith(f"{kind.base_model_prefix}.") for name in names):
        return kind, {}
    with torch.device("meta"):
        model = kind(config)
        own = {name for name in names if not (_CONSTANT.search(name) or name.startswith("pooler."))}
        has_head = {*model.parameters()} != {*model.base_model.parameters()}
        if has_head and own <= model.base_model.state_dict().keys():
            kind = type(model.base_model)
            model = kind(config)
    wants, has = (any(name.startswith("pooler.") for name in each) for each in (model.state_dict(), names))
    is_optional = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
    return kind, {"add_pooling_layer": False} if wants and is_optional and not has else {}


def _layers(model: Any) -> set[str]:
    """The names of its repeated blocks and of the modules that hold weights, with and without the prefix."""
    blocks = {block for module in model.modules() if isinstance(module, nn.ModuleList) for block in module}
    names = {
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if not isinstance(module, PreTrainedModel)
        and (module in blocks or [*module.parameters(recurse=False)])
    }
    prefix = f"{model.base_model_prefix}."
    return names | {name.removeprefix(prefix) if name.startswith(prefix) else prefix + name for name in names}


def _has_no_effect(name: str, tensor: Tensor | None) -> bool:
    """GPTQ's writers give every layer a bias."""
    is_zero_bias = name.endswith(".bias") and tensor is not None and not tensor.any()
    return is_zero_bias or bool(_CONSTANT.search(name))


def _computed_buffers(model: nn.Module) -> set[str]:
    names = {name for name, _ in model.named_buffers(remove_duplicate=False)} - model.state_dict().keys()
    return {name.rpartition(".")[2] for name in names}


def check(checkpoint: str, model: Any, report: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """`report` is what transformers says of its loading."""
    kind, made = type(model).__name__, _computed_buffers(model)
    unused = sorted(
        name
        for name in report["unexpected_keys"]
        if name.rpartition(".")[2] not in made and not _has_no_effect(name, tensors.get(name))
    )
    layers = _layers(model) if unused else set()
    for name in unused:
        if any(name[: dot.start()] in layers for dot in re.finditer(r"\.", name)):
            raise ValueError(
                f"from_pretrained: {checkpoint} cannot be loaded, since it has {name}, which that layer "
                f"of {kind} would ignore; if that is right, load it with transformers and call accelerate"
            )
    if missing := sorted(name for name in report["missing_keys"] if not name.endswith(_ONLY_FOR_TRAINING)):
        raise ValueError(
            f"from_pretrained: {checkpoint} lacks {len(missing)} of {kind}'s weights, such as {missing[0]}"
        )
    if unused:
        warnings.warn(
            f"from_pretrained: {len(unused)} tensors of {checkpoint}, such as {unused[0]}, belong to "
            f"parts that {kind} does not have",
            stacklevel=5,
        )

"""The private names of transformers that the models' side uses. Batching and serving override others."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

# A config's choices of attention and of experts, as it stores them.
CHOICES = ("_attn_implementation_internal", "_experts_implementation_internal")


def attention_of(config: Any) -> str | None:
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def experts_of(config: Any) -> str | None:
    return config._experts_implementation


def set_experts(config: Any, name: str | None) -> None:
    config._experts_implementation = name


def takes_boolean_masks(model: Any) -> bool:
    return bool(model._supports_sdpa)


def can_replace_attention(model: Any) -> bool:
    return bool(
        (model._supports_sdpa or model._supports_attention_backend) and model._can_set_attn_implementation()
    )


def apply_gate(experts: Any, rows: Tensor) -> Tensor:
    return experts._apply_gate(rows)


def apply_norm(experts: Any, rows: Tensor, indices: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, indices)


def is_expert_parallel(experts: Any) -> bool:
    return bool(getattr(experts, "_is_expert_parallel", False))


def ignore_unexpected(model: Any, pattern: str) -> None:
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), pattern}


def revision_of(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)


def generation_config_of(pipeline: Any) -> Any:
    """With which it calls `generate`. None if it does not."""
    if not pipeline._pipeline_calls_generate:
        return None
    given = dict(pipeline._forward_params)
    if hasattr(pipeline, "_prepare_generate_kwargs"):  # earlier releases keep a config of their own
        given = pipeline._prepare_generate_kwargs(given)
    own = given.pop("generation_config", None) or getattr(pipeline, "generation_config", None)
    config = copy.deepcopy(pipeline.model.generation_config)
    vars(config).update((own.to_diff_dict() if own else {}) | given)
    return config


def preprocessing_of(pipeline: Any) -> list[str]:
    """The options that it was given for its inputs."""
    return [*pipeline._preprocess_params]

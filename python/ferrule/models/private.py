"""The private names of transformers that the models' side uses. The server overrides others."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor

# A config's choices of attention and of experts, as it stores them.
CHOICES = ("_attn_implementation_internal", "_experts_implementation_internal")
HAS_BATCHING = Version(transformers.__version__).release >= (5, 27)
# Those of a model that the loop of `generate` calls, and the engine would not.
PROCESSORS_METHOD = "_get_logits_processor"
LOOP_METHODS = "_sample", "_prefill", "_update_model_kwargs_for_generation"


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


def whole_generation_config(model: Any, config: Any, **options: Any) -> Any:
    """A new one, as `generate` would use it: with the model's own settings and the defaults."""
    return model._prepare_generation_config(config, **options)[0]


def logits_processors(model: Any, config: Any, prompt: list[int]) -> Any:
    model._prepare_special_tokens(config, True, torch.device("cpu"))
    return model._get_logits_processor(config, len(prompt), torch.tensor([prompt]), device="cpu")


def pad_token(config: Any) -> int | None:
    """Of a config that `generate` has prepared."""
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def sample(
    model: Any, ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, inputs: Any
) -> Any:
    """transformers' loop, for greedy and sampled calls."""
    return type(model)._sample(model, ids, processors, criteria, config, streamer=streamer, **inputs)

"""A transformers config from GGUF's metadata. A key that would change the model and is not known here is
refused."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "phi3": "phi3",
}
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_LARGEST = 1 << 24
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # llama.cpp knows by these that the queries' scale differs
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


class _Keys:
    """Those of the architecture that nothing has taken yet."""

    def __init__(self, metadata: Mapping[str, Any], name: str) -> None:
        self.name = name
        self.left = {
            key.removeprefix(f"{name}."): value
            for key, value in metadata.items()
            if key.startswith(f"{name}.")
        }

    def take(self, key: str, default: Any = ..., kind: Any = int) -> Any:
        if key not in self.left and default is not ...:
            return default
        value: Any = self.left.pop(key, None)
        least = 1 if kind is int and default not in (0, None) else 0
        if type(value) is not kind or (
            kind is not str and not least <= value < (_LARGEST if kind is int else math.inf)
        ):
            raise ValueError(f"{self.name}.{key} must be a fitting {kind.__name__}, got {str(value)[:60]}")
        return value

    def expect(self, key: str, value: Any) -> None:
        if (got := self.left.pop(key, value)) != value:
            raise ValueError(f"{self.name}.{key} must be {value}, got {str(got)[:60]}")


def _with_factors(rope: dict[str, Any], factors: Tensor, width: int) -> dict[str, Any]:
    """llama.cpp stores Llama 3's scaling as a divisor for each frequency."""
    turns = _LLAMA3["original_max_position_embeddings"] / (
        2 * math.pi * rope["rope_theta"] ** (torch.arange(0, width, 2) / width)
    )
    smooth, factor = ((turns - 1) / 3).clamp(0, 1), float(factors.max())
    if (
        rope["rope_type"] != "default"
        or factors.shape != smooth.shape
        or not torch.allclose(factors, 1 / ((1 - smooth) / factor + smooth), 1e-3)
    ):
        raise ValueError("its rope_freqs are not Llama 3's scaling")
    return rope | _LLAMA3 | {"factor": factor}


def _rope(keys: _Keys, context: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 10000.0, float)}
    kind, factor = keys.take("rope.scaling.type", "linear", str), keys.take("rope.scaling.factor", 0, float)
    original = keys.take("rope.scaling.original_context_length", context)
    keys.left.pop("rope.scaling.finetuned", None)
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"its rope scaling must be linear or yarn, got {kind[:60]}")
    if kind != "none" and factor not in (0, 1):
        rope |= {"rope_type": kind, "factor": factor} | (
            {"original_max_position_embeddings": original} if kind == "yarn" else {}
        )
    return rope


def _gemma(keys: _Keys, fields: dict[str, Any]) -> None:
    is_27b = fields["num_hidden_layers"] == _LAYERS_OF_27B[keys.name]
    fields["query_pre_attn_scalar"] = (
        fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]
    )
    fields["sliding_window"] = keys.take("attention.sliding_window", 4096 if keys.name == "gemma2" else ...)
    for name, default in (("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0)):
        fields[name] = keys.take(name, default if keys.name == "gemma2" else None, float) or None
    if keys.name == "gemma3":
        local = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", 10000.0, float)}
        fields["rope_parameters"] = {"full_attention": fields["rope_parameters"], "sliding_attention": local}


def _token_ids(metadata: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    ids = {
        name: metadata.get(f"tokenizer.ggml.{name}_token_id")
        for name in ("bos", "padding", "eos", "eot", "eom")
    }
    bos, pad, *ends = (
        token if type(token) is int and 0 <= token < vocabulary else None for token in ids.values()
    )
    known = list({token: None for token in ends if token is not None})
    return {
        "bos_token_id": bos,
        "pad_token_id": pad,
        "eos_token_id": known if known[1:] else next(iter(known), None),
    }


def make_config(
    metadata: Mapping[str, Any], vocabulary: int, is_tied: bool, rope_factors: Tensor | None
) -> Any:
    name = str(metadata.get("general.architecture"))[:60]
    if name not in MODEL_TYPES:
        raise ValueError(f"its architecture must be one of {', '.join(MODEL_TYPES)}, got {name}")
    keys, kind = _Keys(metadata, name), MODEL_TYPES[name]
    fields = {field: keys.take(key) for key, field in _SIZES.items()} | _token_ids(metadata, vocabulary)
    width = keys.take("attention.key_length", fields["hidden_size"] // fields["num_attention_heads"])
    fields |= {
        "head_dim": width,
        "vocab_size": vocabulary,
        "tie_word_embeddings": is_tied,
        "dtype": torch.float32,
    }
    fields["num_key_value_heads"] = keys.take("attention.head_count_kv", fields["num_attention_heads"])
    fields["rms_norm_eps"] = keys.take("attention.layer_norm_rms_epsilon", kind=float)
    rope = _rope(keys, fields["max_position_embeddings"])
    fields["rope_parameters"] = rope if rope_factors is None else _with_factors(rope, rope_factors, width)
    if name == "phi3":
        rope["partial_rotary_factor"] = keys.take("rope.dimension_count", width) / width
        fields["sliding_window"] = keys.take("attention.sliding_window", 0) or None
    elif name in _LAYERS_OF_27B:
        _gemma(keys, fields)
    elif experts := keys.take("expert_count", 0):
        fields["num_experts_per_tok"] = keys.take("expert_used_count")
        if name == "qwen3moe":
            fields |= {
                "num_experts": experts,
                "norm_topk_prob": True,
                "moe_intermediate_size": keys.take("expert_feed_forward_length"),
            }
        else:
            kind, fields["num_local_experts"] = "mixtral", experts
    for key, value in {
        "attention.value_length": width,
        "rope.dimension_count": width,
        "vocab_size": vocabulary,
        "attention.causal": True,
        "expert_used_count": 0,
    }.items():
        keys.expect(key, value)
    if keys.left:
        raise ValueError(f"it has {name}.{next(iter(keys.left))[:60]}, which Ferrule cannot honour")
    return transformers.AutoConfig.for_model(kind, **fields)

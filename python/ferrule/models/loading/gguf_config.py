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
_LONG_ROPE = {f"{length}_factor": f"rope_factors_{length}.weight" for length in ("short", "long")}
_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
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
            if key.startswith(f"{name}.") and not key.startswith((f"{name}.vision.", f"{name}.mm."))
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


def _rope(keys: _Keys, context: int, factors: dict[str, Tensor]) -> dict[str, Any]:
    """It takes the tensors that it uses out of `factors`."""
    # Ollama's files of Gemma 3 leave out what all such models share.
    is_gemma3 = keys.name == "gemma3" and "rope.freq_base" not in keys.left
    base = keys.take("rope.global.freq_base", 1e6 if is_gemma3 else 1e4, float)
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", base, float)}
    kind = keys.take("rope.scaling.type", "linear", str)
    usual = 8.0 if is_gemma3 and context >= 1 << 17 else 0
    factor = keys.take("rope.scaling.factor", keys.take("rope.scale_linear", usual, float), float)
    original = {
        "original_max_position_embeddings": keys.take("rope.scaling.original_context_length", context)
    }
    keys.left.pop("rope.scaling.finetuned", None)
    if factors.keys() >= {*_LONG_ROPE.values()} and kind in ("linear", "longrope") and factor in (0, 1):
        rope |= {field: factors.pop(name).flatten().tolist() for field, name in _LONG_ROPE.items()} | original
        return rope | {
            "rope_type": "longrope",
            "attention_factor": keys.take("rope.scaling.attn_factor", 1.0, float),
        }
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(
            f"its rope scaling must be linear or yarn, or longrope with its factors, got {kind[:60]}"
        )
    if kind != "none" and factor not in (0, 1):
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        keys.expect("rope.scaling.yarn_ext_factor", 1)
        rope |= original | {
            name: keys.take(f"rope.scaling.yarn_{name}", own, type(own)) for name, own in _YARN.items()
        }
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
        base = keys.take("rope.freq_base_swa", keys.take("rope.local.freq_base", 1e4, float), float)
        local = {"rope_type": "default", "rope_theta": base}
        fields["rope_parameters"] = {"full_attention": fields["rope_parameters"], "sliding_attention": local}


def sampling_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a generation config."""
    keys = _Keys(metadata, "general.sampling")
    given = {
        field: keys.take(key, None, int if key == "top_k" else float) for key, field in _SAMPLING.items()
    }
    # The file has them in float32.
    fields = {field: round(value, 6) for field, value in given.items() if value is not None}
    fields = fields | {"do_sample": True} if fields and fields.get("temperature") != 0 else {}
    if (penalty := keys.take("penalty_repeat", 1.0, float)) != 1:
        keys.expect("penalty_last_n", -1)
        fields["repetition_penalty"] = round(penalty, 6)
    for key in ("xtc_probability", "mirostat"):
        keys.expect(key, 0)
    return fields


def make_config(metadata: Mapping[str, Any], given: dict[str, Any], factors: dict[str, Tensor]) -> Any:
    """`given` has the fields that the tensors and the vocabulary decide, and `factors` the rotary tensors."""
    name = str(metadata.get("general.architecture"))[:60]
    if name not in MODEL_TYPES:
        raise ValueError(f"its architecture must be one of {', '.join(MODEL_TYPES)}, got {name}")
    keys, kind = _Keys(metadata, name), MODEL_TYPES[name]
    fields = {field: keys.take(key) for key, field in _SIZES.items()} | given
    width = keys.take("attention.key_length", fields["hidden_size"] // fields["num_attention_heads"])
    fields |= {"head_dim": width, "dtype": torch.float32}
    fields["num_key_value_heads"] = keys.take("attention.head_count_kv", fields["num_attention_heads"])
    fields["rms_norm_eps"] = keys.take(
        "attention.layer_norm_rms_epsilon", 1e-6 if name == "gemma3" else ..., float
    )
    rope = _rope(keys, fields["max_position_embeddings"], factors)
    if "rope_freqs.weight" in factors:
        rope = _with_factors(rope, factors.pop("rope_freqs.weight"), width)
    fields["rope_parameters"] = rope
    if name == "phi3":
        rope["partial_rotary_factor"] = keys.take("rope.dimension_count", width) / width
        fields["sliding_window"] = keys.take("attention.sliding_window", 0) or None
        original = "original_max_position_embeddings"
        fields[original] = rope.get(original, fields["max_position_embeddings"])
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
        "vocab_size": given["vocab_size"],
        "expert_shared_feed_forward_length": 0,
        "attention.causal": True,
        "expert_used_count": 0,
    }.items():
        keys.expect(key, value)
    for unknown in [*(f"{name}.{key}" for key in keys.left), *factors]:
        raise ValueError(f"it has {unknown[:80]}, which Ferrule cannot honour")
    return transformers.AutoConfig.for_model(kind, **fields)

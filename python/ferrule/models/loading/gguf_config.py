"""A transformers config from GGUF's metadata. A key that would change the model and is not known here is
refused."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from ferrule.models.loading.gguf_keys import Keys, rope_of, share_of, with_llama3_factors, with_unturned_pairs

Fields = dict[str, Any]
_KV_HEADS, _WIDE, _SHARED = (
    "attention.head_count_kv",
    "feed_forward_length",
    "expert_shared_feed_forward_length",
)
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_DELTA_NET = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_MAMBA = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}
_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # llama.cpp knows by these that the queries' scale differs
_SIGMOID = 2
# These say that the weights have a form of their own, whatever the architecture.
_OTHER_FORMS = ("prism.", "adapter.")


class _Model(Keys):
    """The fields of a config, as they are taken from the keys."""

    def __init__(
        self, metadata: Mapping[str, Any], name: str, factors: dict[str, Tensor], names: Collection[str]
    ) -> None:
        super().__init__(metadata, name)
        self.factors, self.names = factors, names
        self.fields: Fields = {"dtype": torch.float32}
        self.copy(_SIZES)
        self.layers, heads = self.fields["num_hidden_layers"], self.fields["num_attention_heads"]
        self.width = self.take("attention.key_length", self.fields["hidden_size"] // heads or ...)
        self.kv_heads = self.each(_KV_HEADS, self.layers, heads)

    def set(self, **fields: Any) -> None:
        self.fields |= fields

    def copy(self, fields: Mapping[str, str]) -> None:
        self.fields |= {field: self.take(key) for key, field in fields.items()}

    def has(self, *ends: str) -> bool:
        return any(name.endswith(ends) for name in self.names)

    def quotient(self, key: str, size: int, field: str) -> int:
        if size % self.fields[field]:
            raise ValueError(f"{self.name}.{key} must be a multiple of {self.fields[field]}, got {size}")
        return int(size // self.fields[field])

    def attention(self, other_layers: str | None = None, eps: str = "rms_norm_eps") -> Fields:
        """Gives the rope. In a hybrid, the layers with no heads for keys are of the other type."""
        heads = self.kv_heads
        if other_layers:
            self.set(layer_types=["full_attention" if own else other_layers for own in heads])
            heads = [*filter(None, heads)]
        rope = rope_of(self, self.fields["max_position_embeddings"], self.factors)
        if "rope_freqs.weight" in self.factors:
            rope = with_llama3_factors(rope, self.factors.pop("rope_freqs.weight"), self.width)
        self.set(head_dim=self.width, num_key_value_heads=self.single(_KV_HEADS, heads), rope_parameters=rope)
        self.fields[eps] = self.take("attention.layer_norm_rms_epsilon", kind=float)
        return rope

    def dense(self, *args: Any) -> Fields:
        self.set(intermediate_size=self.take(_WIDE))
        return self.attention(*args)

    def turn_a_part(self, rope: Fields) -> None:
        if (count := self.take("rope.dimension_count", self.width)) > self.width or count % 2:
            raise ValueError(
                f"{self.name}.rope.dimension_count must be even and at most {self.width}, got {count}"
            )
        rope["partial_rotary_factor"] = share_of(count, self.width)

    def biases(self) -> None:
        self.set(attention_bias=self.has("attn_q.bias", "attn_qkv.bias"), mlp_bias=self.has("ffn_up.bias"))

    def experts(self) -> int:
        """Those that are as wide as a dense layer would be."""
        if count := self.take("expert_count", 0):
            self.set(num_local_experts=count, num_experts_per_tok=self.take("expert_used_count"))
        return int(count)


def _llama(model: _Model) -> str:
    model.dense()
    if model.experts():
        return "mixtral"
    model.biases()
    return "llama"


def _qwen(model: _Model) -> str:
    model.dense()
    if model.name != "qwen3moe":
        return model.name
    model.copy(_EXPERTS)
    model.set(norm_topk_prob=True)
    return "qwen3_moe"


def _qwen35(model: _Model) -> str:
    rope, count = model.attention(), model.layers
    model.turn_a_part(rope)
    *rope["mrope_section"], fourth = model.each("rope.dimension_sections", 4)
    if fourth:
        raise ValueError(f"{model.name}.rope.dimension_sections must end with 0, got {fourth}")
    interval = model.take("full_attention_interval", 4)
    recurrent = [(layer + 1) % interval != 0 for layer in range(count)]
    if "attention.recurrent_layers" in model.left:
        recurrent = model.each("attention.recurrent_layers", count, kind=bool)
    # The last blocks only draft further tokens.
    if (count := count - model.take("nextn_predict_layers", 0)) < 1:
        raise ValueError("all of its blocks are for drafts")
    model.copy(_DELTA_NET)
    model.set(
        num_hidden_layers=count,
        layer_types=["linear_attention" if own else "full_attention" for own in recurrent[:count]],
        linear_value_head_dim=model.quotient(
            "ssm.inner_size", model.take("ssm.inner_size"), "linear_num_value_heads"
        ),
    )
    model.quotient("ssm.time_step_rank", model.fields["linear_num_value_heads"], "linear_num_key_heads")
    if model.name == "qwen35":
        model.set(intermediate_size=model.take(_WIDE))
        return "qwen3_5_text"
    model.take(_WIDE, 0)  # no layer is dense
    model.copy(_EXPERTS | {_SHARED: "shared_expert_intermediate_size"})
    return "qwen3_5_moe_text"


def _phi3(model: _Model) -> str:
    rope, original = model.dense(), "original_max_position_embeddings"
    model.turn_a_part(rope)
    model.set(sliding_window=model.take("attention.sliding_window", 0) or None)
    model.fields[original] = rope.get(original, model.fields["max_position_embeddings"])
    return "phi3"


def _gemma(model: _Model, window: Any, attention_cap: float | None, final_cap: float | None) -> Fields:
    rope, fields = model.dense(), model.fields
    is_27b = model.layers == _LAYERS_OF_27B[model.name]
    model.set(
        query_pre_attn_scalar=fields["hidden_size"] // fields["num_attention_heads"]
        if is_27b
        else model.width,
        sliding_window=model.take("attention.sliding_window", window),
        attn_logit_softcapping=model.take("attn_logit_softcapping", attention_cap, float) or None,
        final_logit_softcapping=model.take("final_logit_softcapping", final_cap, float) or None,
    )
    return rope


def _gemma2(model: _Model) -> str:
    _gemma(model, 4096, 50.0, 30.0)
    return "gemma2"


def _both_ropes(model: _Model, rope: Fields) -> None:
    base = model.take("rope.freq_base_swa", model.take("rope.local.freq_base", 1e4, float), float)
    local = {"rope_type": "default", "rope_theta": base}
    model.set(rope_parameters={"full_attention": rope, "sliding_attention": local})


def _gemma3(model: _Model) -> str:
    # Ollama's files leave out what all such models share.
    model.left.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    if "rope.freq_base" not in model.left and model.fields["max_position_embeddings"] >= 1 << 17:
        model.left.setdefault("rope.scale_linear", 8.0)
    model.left.setdefault("rope.freq_base", model.take("rope.global.freq_base", 1e6, float))
    _both_ropes(model, _gemma(model, ..., None, None))
    return "gemma3_text"


def _gemma4(model: _Model) -> str:
    slides = model.each("attention.sliding_window_pattern", model.layers, kind=bool)
    if slides[-1] or not any(slides):
        raise ValueError("gemma4.attention.sliding_window_pattern must have a true, and end with a false")
    full, heads = [layer for layer, own in enumerate(slides) if not own], model.kv_heads
    model.kv_heads = [own for own, does in zip(heads, slides, strict=True) if does]
    factors = model.factors.pop("rope_freqs.weight", torch.empty(0))
    _both_ropes(model, with_unturned_pairs(model.attention(), factors, model.width))
    width, shared = model.take("attention.key_length_swa"), model.take("attention.shared_kv_layers", 0)
    model.expect("attention.value_length_swa", width)
    model.expect("rope.dimension_count_swa", width)
    sizes, own = model.each(_WIDE, model.layers), model.layers - shared
    size = model.single(_WIDE, sizes[: max(own, 0)])
    if sizes[own:] not in ([size] * shared, [2 * size] * shared):
        raise ValueError(f"gemma4.{_WIDE} must be {size} or {2 * size} in the blocks that share keys")
    overrides = {"head_dim": model.width}
    if (count := model.single(_KV_HEADS, [heads[layer] for layer in full])) != model.kv_heads[0]:
        overrides["num_key_value_heads"] = count
    model.set(
        head_dim=width,
        per_layer_config=dict.fromkeys(full, overrides),
        layer_types=["sliding_attention" if does else "full_attention" for does in slides],
        sliding_window=model.take("attention.sliding_window"),
        attention_k_eq_v=not model.has(f"blk.{full[0]}.attn_v.weight", f"blk.{full[0]}.attn_qkv.weight"),
        num_kv_shared_layers=shared,
        intermediate_size=size,
        use_double_wide_mlp=sizes[-1] != size,
        hidden_size_per_layer_input=model.take("embedding_length_per_layer_input", 0),
        vocab_size_per_layer_input=model.fields["vocab_size"],
        final_logit_softcapping=model.take("final_logit_softcapping", None, float) or None,
        enable_moe_block=model.has("ffn_gate_inp.weight"),
    )
    if model.fields["enable_moe_block"]:
        model.copy(_EXPERTS | {"expert_used_count": "top_k_experts"})
    else:
        for key in _EXPERTS:
            model.take(key, 0)
    return "gemma4_text"


def _granite(model: _Model) -> str:
    """Its three names overlap: a hybrid that has only attention is written under one of the other two."""
    turns = model.take("rope.scaling.finetuned", True, bool) or model.name == "granitemoe"
    has_mamba = model.name == "granitehybrid" and 0 in model.kv_heads
    model.dense("linear_attention" if has_mamba else None)
    model.biases()
    model.fields |= {field: model.take(key, 0, float) or 1.0 for key, field in _MULTIPLIERS.items()}
    model.set(attention_multiplier=model.take("attention.scale", 0, float) or model.width**-0.5)
    experts, shared = model.experts(), model.take(_SHARED, 0)
    if not experts:
        model.take("expert_used_count", 0)
        model.set(intermediate_size=(shared := shared or model.fields["intermediate_size"]))
    if has_mamba:
        model.copy(_MAMBA)
        size = model.take("ssm.inner_size")
        model.set(
            mamba_expand=model.quotient("ssm.inner_size", size, "hidden_size"),
            mamba_d_head=model.quotient("ssm.inner_size", size, "mamba_n_heads"),
            mamba_conv_bias=model.has("ssm_conv1d.bias"),
        )
    else:
        for key in (*_MAMBA, "ssm.inner_size"):
            model.take(key, 0)
    if turns and not has_mamba:
        if experts and shared:
            model.set(shared_intermediate_size=shared)
            return "granitemoeshared"
        return "granitemoe" if experts else "granite"
    if not shared:
        raise ValueError(f"it lacks {model.name}.{_SHARED}, without which transformers has no such model")
    model.fields.setdefault("layer_types", ["full_attention"] * model.layers)
    model.set(
        num_local_experts=experts,
        shared_intermediate_size=shared,
        position_embedding_type="rope" if turns else "nope",
    )
    return "granitemoehybrid"


def _lfm2(model: _Model) -> str:
    model.dense("conv", "norm_eps")
    model.set(conv_L_cache=model.take("shortconv.l_cache"))
    if model.name == "lfm2":
        model.set(block_auto_adjust_ff_dim=False)
        return "lfm2"
    model.copy(_EXPERTS)
    model.expect("expert_gating_func", _SIGMOID)
    model.set(
        num_dense_layers=model.take("leading_dense_block_count", 0),
        use_expert_bias=model.has("exp_probs_b.bias"),
    )
    return "lfm2_moe"


def _gpt_oss(model: _Model) -> str:
    if (
        model.left.get("rope.scaling.type") == "yarn"
    ):  # earlier converters left out what all such models share
        model.left.setdefault("rope.scaling.yarn_truncate", False)
    model.dense()
    model.set(
        intermediate_size=model.take("expert_feed_forward_length"),
        num_local_experts=model.take("expert_count"),
        num_experts_per_tok=model.take("expert_used_count"),
        sliding_window=model.take("attention.sliding_window"),
    )
    return "gpt_oss"


# Each sets the fields that its keys decide, and gives transformers' model type.
_ARCHITECTURES: dict[str, Callable[[_Model], str]] = {
    name: describe
    for names, describe in {
        "llama": _llama,
        "qwen2 qwen3 qwen3moe": _qwen,
        "qwen35 qwen35moe": _qwen35,
        "gemma2": _gemma2,
        "gemma3": _gemma3,
        "gemma4": _gemma4,
        "phi3": _phi3,
        "granite granitemoe granitehybrid": _granite,
        "lfm2 lfm2moe": _lfm2,
        "gpt-oss": _gpt_oss,
    }.items()
    for name in names.split()
}


def make_config(
    metadata: Mapping[str, Any], given: Fields, factors: dict[str, Tensor], names: Collection[str]
) -> Any:
    """`given` has the fields known already, `factors` the rotary tensors, and `names` the other tensors."""
    name = str(metadata.get("general.architecture"))[:60]
    if name not in _ARCHITECTURES:
        raise ValueError(f"its architecture must be one of {', '.join(_ARCHITECTURES)}, got {name}")
    model = _Model(metadata, name, factors, names)
    experts, used = (model.left.get(key) for key in ("expert_count", "expert_used_count"))
    if type(experts) is type(used) is int and 0 < experts < used:
        raise ValueError(f"it uses {used} of its {experts} experts")
    model.set(**given)
    kind = _ARCHITECTURES[name](model)
    for key, value in {
        "attention.value_length": model.width,
        "rope.dimension_count": model.width,
        "vocab_size": given["vocab_size"],
        _SHARED: 0,
        "attention.causal": True,
        "expert_count": 0,
        "expert_used_count": 0,
    }.items():
        model.expect(key, value)
    others = [key for key in metadata if key.startswith(_OTHER_FORMS)]
    for unknown in [*(f"{name}.{key}" for key in model.left), *factors, *others]:
        raise ValueError(f"it has {unknown[:80]}, which Ferrule cannot honour")
    return transformers.AutoConfig.for_model(kind, **model.fields)

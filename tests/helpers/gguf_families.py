"""Small hybrids and mixtures, and a writer of their GGUF files. tests/peers holds it against llama.cpp's."""

import re

import gguf
import torch

import architectures

_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 32,
    "linear_key_head_dim": 32,
    "head_dim": 32,
    "rope_parameters": {"rope_theta": 1e5, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 3.0,
    "per_layer_config": {layer: {"head_dim": 32} for layer in (1, 3)},
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.125,
    "logits_scaling": 2.0,
}
_MAMBA = _GRANITE | {"layer_types": ["mamba", "attention", "mamba"], "mamba_n_groups": 2}
_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
_LFM2 = {"layer_types": ["conv", "full_attention", "conv"]}
# The first word of a name is the file's architecture.
FAMILIES = {
    "qwen35": ("qwen3_5_text", _DELTA_NET),
    "qwen35moe": ("qwen3_5_moe_text", _DELTA_NET),
    "gemma4": ("gemma4_text", _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4 with experts": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
        | {"per_layer_config": {layer: {"head_dim": 32, "num_key_value_heads": 1} for layer in (1, 3)}},
    ),
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite from a hybrid": (
        "granitemoehybrid",
        _MAMBA | _DENSE | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    ),
    "granitemoe": ("granitemoe", _GRANITE),
    "granitemoe with a shared expert": ("granitemoeshared", _GRANITE),
    "granitehybrid": ("granitemoehybrid", _MAMBA | _DENSE),
    "granitehybrid with experts": ("granitemoehybrid", _MAMBA),
    "lfm2": ("lfm2", _LFM2 | {"block_multiple_of": 32}),
    "lfm2moe": ("lfm2_moe", _LFM2 | {"num_dense_layers": 1}),
    "gpt-oss": ("gpt_oss", {}),
}


def small_model(name, **changes):
    kind, options = FAMILIES[name]
    model = architectures.small_model(f"causal-{kind}", **options | changes)
    for key, buffer in model.named_buffers():
        if key.endswith(("layer_scalar", "expert_bias")):
            buffer += torch.randn_like(buffer) / 5
    return model


_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps norm_eps": "attention.layer_norm_rms_epsilon",
    "head_dim": "attention.key_length attention.value_length",
    "sliding_window": "attention.sliding_window",
    "num_experts num_local_experts": "expert_count",
    "num_experts_per_tok top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size shared_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim mamba_d_conv": "ssm.conv_kernel",
    "linear_key_head_dim mamba_d_state": "ssm.state_size",
    "linear_num_key_heads mamba_n_groups": "ssm.group_count",
    "linear_num_value_heads mamba_n_heads": "ssm.time_step_rank",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "conv_L_cache": "shortconv.l_cache",
    "num_dense_layers": "leading_dense_block_count",
}
# The names that the gguf package knows the weights by.
_RENAMED = {
    "dt_bias": "dt_proj.bias",
    "(layer_scalar|sinks)": r"\1.weight",
    "expert_bias": "expert_bias.bias",
    "router.scale": "router.proj.scale",
    r"block_sparse_moe\.router": "mlp.gate",
}


def metadata(model, architecture):
    config = model.config.to_dict()
    keys = {
        key: config[field]
        for fields, names in _KEYS.items()
        for field in fields.split()
        for key in names.split()
        if config.get(field) is not None
    }
    rope, kinds = config["rope_parameters"], config.get("layer_types")
    keys["rope.freq_base"] = rope.get("full_attention", rope)["rope_theta"]
    if architecture.startswith("qwen35"):
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
        keys["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = [kind != "full_attention" for kind in kinds]
    elif architecture == "gemma4":
        layers, last = model.model.layers, model.config.per_layer_config[len(kinds) - 1]
        keys |= {"attention.key_length_swa": config["head_dim"], "rope.freq_base_swa": 1e4}
        keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), last.head_dim)
        keys["attention.sliding_window_pattern"] = [kind != "full_attention" for kind in kinds]
        if config["use_double_wide_mlp"]:
            keys["feed_forward_length"] = [layer.mlp.intermediate_size for layer in layers]
        if config["attention_k_eq_v"]:
            keys["attention.head_count_kv"] = [config["num_key_value_heads"], last.num_key_value_heads] * 2
    elif architecture == "gpt-oss":
        keys |= {f"rope.scaling.{key}": own for key, own in (("type", "yarn"), ("factor", rope["factor"]))}
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    elif kinds:
        keys["attention.head_count_kv"] = [config["num_key_value_heads"] * ("full" in kind) for kind in kinds]
    if "mamba_expand" in config:
        keys["ssm.inner_size"] = config["mamba_expand"] * config["hidden_size"]
        keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    if architecture.startswith("lfm2"):
        keys["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
        keys |= {"expert_gating_func": 2} if "moe" in architecture else {}
    return keys


def _tiled(name, weight, config):
    """Qwen3.5's value heads, with the first of each key head first."""
    keys, dim = config.linear_num_key_heads, int("out_proj" in name)
    first = 2 * keys * config.linear_key_head_dim * ("qkv" in name or "conv1d" in name)
    kept, moved = weight.tensor_split([first], dim)
    moved = moved.unflatten(dim, (keys, config.linear_num_value_heads // keys, -1))
    return torch.cat([kept, moved.transpose(dim, dim + 1).flatten(dim, dim + 2)], dim)


def _changed(name, weight, config, architecture):
    if "linear_attn." in name and ".norm." not in name:
        weight = _tiled(name, weight, config)
    elif architecture.startswith("qwen35") and "norm." in name and "linear_attn" not in name:
        weight = weight + 1
    elif architecture.startswith("granite") and re.search(r"\.[qk]_proj", name):
        half = config.hidden_size // config.num_attention_heads // 2
        weight = weight.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
    weight = -weight.exp() if "A_log" in name else weight
    if re.search(r"mamba\.(A_log|D|norm)", name):
        return weight.view(config.mamba_n_groups, -1) if "norm" in name else weight[:, None]
    return weight.squeeze(1) if re.search(r"conv(1d)?\.weight", name) else weight


def _of_experts(name, weight, config, architecture):
    end, kind = "bias" if name.endswith("bias") else "weight", "_exps"
    if "shared_mlp" in name:
        kind = "_shexp" if config.num_local_experts else ""
    if name.endswith("per_expert_scale"):
        return {"ffn_down_exps.scale": weight}
    weight = weight.mT if architecture == "gpt-oss" and end == "weight" else weight
    if "down" in name or "output" in name:
        return {f"ffn_down{kind}.{end}": weight}
    if architecture == "gemma4":
        return {"ffn_gate_up_exps.weight": weight}
    gate, up = (weight[:, ::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, -2)
    return {f"ffn_gate{kind}.{end}": gate, f"ffn_up{kind}.{end}": up}


def tensors(model, architecture):
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, config, found = gguf.get_tensor_name_map(number, 9), model.config, {}
    for name, weight in model.state_dict().items():
        if re.search(r"\.experts\.|shared_mlp|per_expert", name):
            parts = _of_experts(name, weight, config, architecture)
            found |= {f"blk.{name.split('.')[2]}.{key}": own for key, own in parts.items()}
        elif not (name == "lm_head.weight" and config.tie_word_embeddings):
            weight = _changed(name, weight, config, architecture)
            for old, new in _RENAMED.items():
                name = re.sub(old, new, name)
            found[names.get_name(name, (".weight", ".bias", ".scale"))] = weight
    if architecture == "gemma4":
        found["rope_freqs.weight"] = torch.tensor([1.0] * 4 + [1e30] * 12)
    if architecture == "qwen35":
        for fused, parts in (
            ("attn_qkv_gate", "attn_qkv attn_gate"),
            ("ssm_beta_alpha", "ssm_beta ssm_alpha"),
        ):
            for block in ("blk.0", "blk.2"):
                found[f"{block}.{fused}.weight"] = torch.cat(
                    [found.pop(f"{block}.{own}.weight") for own in parts.split()]
                )
    return found


def write_gguf(path, name, model, kind="F32", keys=(), more=()):
    """`keys` and `more` replace some of the metadata and of the tensors. None leaves one out."""
    writer = gguf.GGUFWriter(path, architecture := name.split()[0])
    for key, value in (metadata(model, architecture) | dict(keys)).items():
        if value is not None:
            whole = key if key.startswith("prism.") else f"{architecture}.{key}"
            writer.add_key_value(whole, value, gguf.GGUFValueType.get_type(value))
    for key, weight in (tensors(model, architecture) | dict(more)).items():
        if isinstance(weight, tuple):
            writer.add_tensor(key, weight[0], raw_dtype=weight[1])
        elif weight is not None:
            rounds = (
                weight.ndim > 1
                and key.endswith(".weight")
                and not re.search(r"gate_inp|conv1d|\.conv|norm", key)
            )
            own = gguf.GGMLQuantizationType[kind if rounds else "F32"]
            writer.add_tensor(key, gguf.quantize(weight.contiguous().numpy(), own), raw_dtype=own)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path

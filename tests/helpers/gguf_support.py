"""Writes a transformers model as GGUF, the way llama.cpp's converter lays it out."""

import gguf
import torch
import transformers as hf

SIZES = {
    "vocab_size": 97,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "eos_token_id": None,
}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.06, "pad_token_id": None}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 6}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "llama 3": lambda: hf.LlamaConfig(
        **SIZES,
        max_position_embeddings=1 << 17,
        rope_parameters=_LLAMA3 | {"original_max_position_embeddings": 8192},
    ),
    "llama with experts": lambda: hf.MixtralConfig(**SIZES, num_local_experts=3),
    "qwen2": lambda: hf.Qwen2Config(**SIZES),
    "qwen3": lambda: hf.Qwen3Config(**SIZES, head_dim=128),
    "qwen3moe": lambda: hf.Qwen3MoeConfig(
        **SIZES, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=256, norm_topk_prob=True
    ),
    "gemma2": lambda: hf.Gemma2Config(**SIZES, **_GEMMA),
    "gemma3": lambda: hf.Gemma3TextConfig(**SIZES | {"num_hidden_layers": 6}, **_GEMMA),
    "phi3": lambda: hf.Phi3Config(**SIZES),
    "phi3 with longrope": lambda: hf.Phi3Config(
        **SIZES,
        original_max_position_embeddings=64,
        rope_parameters={
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1 + n / 16 for n in range(24)],
            "long_factor": [1.0 + n for n in range(24)],
        },
    ),
    "qwen2 with yarn": lambda: hf.Qwen2Config(
        **SIZES,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 8192,
            "beta_fast": 8.0,
        },
    ),
}


def small_model(name, **changes):
    (config := CONFIGS[name]()).update(changes)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 5 * (parameter.ndim == 1)
    return model.eval().requires_grad_(False)


def _metadata(writer, config):
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    (
        writer.add_context_length(config.max_position_embeddings),
        writer.add_block_count(config.num_hidden_layers),
    )
    writer.add_embedding_length(config.hidden_size), writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads), writer.add_head_count_kv(config.num_key_value_heads)
    (
        writer.add_key_length(width),
        writer.add_value_length(width),
        writer.add_layer_norm_rms_eps(config.rms_norm_eps),
    )
    writer.add_rope_freq_base(
        config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"]
    )
    writer.add_vocab_size(config.vocab_size), writer.add_tokenizer_model("none")
    if writer.arch.startswith("gemma"):
        writer.add_sliding_window(config.sliding_window)
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(3), writer.add_expert_used_count(config.num_experts_per_tok)
    if writer.arch == "qwen3moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(0)  # as Qwen3-Coder has
    rope = config.rope_parameters
    if rope.get("rope_type") in ("longrope", "yarn"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope.get("rope_type") == "longrope":
        writer.add_rope_dimension_count(48), writer.add_rope_scaling_attn_factors(2**0.5)
    if rope.get("rope_type") == "yarn":
        (
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN),
            writer.add_rope_scaling_factor(rope["factor"]),
        )
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
    return width


def tensors(model, architecture, width):
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            parts = ("gate", "up") if "gate_up" in name else ("down",)
            yield from zip(
                (f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight" for part in parts),
                weight.chunk(len(parts), 1),
                strict=True,
            )
            continue
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            weight = weight.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        yield (
            names.get_name(name, (".weight", ".bias")),
            weight + (architecture.startswith("gemma") and "norm" in name),
        )
    for length in ("short", "long"):
        if factors := model.config.rope_parameters.get(f"{length}_factor"):
            yield f"rope_factors_{length}.weight", torch.tensor(factors)
    if model.config.rope_parameters.get("rope_type") == "llama3":
        yield (
            "rope_freqs.weight",
            5e5 ** -(torch.arange(0, width, 2) / width) / model.model.rotary_emb.inv_freq,
        )


def write_gguf(path, name, model, kind="F32", change=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, name.split()[0], **options)
    for key, weight in tensors(model, writer.arch, _metadata(writer, model.config)):
        own = gguf.GGMLQuantizationType[kind if weight.ndim > 1 and "gate_inp" not in key else "F32"]
        writer.add_tensor(key, gguf.quantize(weight.contiguous().numpy(), own), raw_dtype=own)
    change(writer)
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    return path


def take_values_from(path, model):
    """Gives the model the values that the gguf package reads from the file."""
    values = {
        t.name: torch.from_numpy(gguf.dequantize(t.data, t.tensor_type).copy())
        for t in gguf.GGUFReader(path).tensors
    }
    architecture, width = (
        gguf.GGUFReader(path).fields["general.architecture"].contents(),
        getattr(model.config, "head_dim", None) or 64,
    )
    parameters = list(model.parameters())
    sizes = [p.numel() for p in parameters]
    flat = torch.cat([p.flatten() for p in parameters])
    for parameter, places in zip(
        parameters, torch.arange(len(flat), dtype=torch.float64).split(sizes), strict=True
    ):
        parameter.data = places.view(parameter.shape)
    for name, places in tensors(model, architecture, width):
        if places.ndim > 1:
            flat[places.long()] = values[name]
    for parameter, own in zip(parameters, flat.split(sizes), strict=True):
        parameter.data = own.view(parameter.shape)
    return model

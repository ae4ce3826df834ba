"""Every architecture in transformers, shrunk by the usual names of its sizes."""

import contextlib
import inspect

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

KINDS = {
    "causal": (hf.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (hf.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (hf.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "image": (hf.AutoModelForImageClassification, modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES),
}
NAMES = [f"{kind}-{name}" for kind, (_, names) in KINDS.items() for name in names]
VOCABULARY = 131
SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim embed_dim lru_width "
    "input_embedding_size output_embedding_size pooler_hidden_size attention_hidden_size",
    96: "intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dff ffn_hidden_size "
    "dense_intermediate_size intermediate_size_mlp prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank image_size",
    16: "head_dim d_kv d_head kv_channels v_head_dim qk_head_dim global_head_dim swa_head_dim index_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_state state_size "
    "ssm_state_size mamba_d_head mamba_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim patch_size mamba_n_heads mamba_num_heads mamba_chunk_size "
    "chunk_size index_topk",
    6: "sliding_window attention_chunk_size window_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "attention_heads num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads "
    "linear_num_key_heads linear_num_value_heads swa_num_attention_heads",
    2: "attn_layer_period num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts swa_num_key_value_heads "
    "index_block_size index_topk_blocks",
    1: "n_shared_experts attn_layer_offset n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"
NEEDED = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts vocab_size"
DEPTH, LARGEST = 3, 30_000_000


class NotBuilt(Exception):
    """Or stock transformers cannot run it so."""


def shrunk(config):
    """The arguments of a small config like this one."""
    given, changes = config.to_dict(), {}
    accepted = inspect.signature(type(config)).parameters
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in given.items():
        inner = vars(config).get(name)
        if name not in accepted:
            continue
        if isinstance(inner, hf.PretrainedConfig):
            changes[name] = {"model_type": inner.model_type} | shrunk(inner)
        elif name in DEPTHS.split() and type(value) is int:
            changes[name] = DEPTH
        elif isinstance(value, list) and len(value) == depth:
            changes[name] = (
                [*dict.fromkeys(value), *value][:DEPTH] if isinstance(value[0], str) else value[:DEPTH]
            )
        elif name.endswith(("token_id", "token_index", "padding_idx")) and value is not None:
            changes[name] = 0 if "pad" in name else 2 if "eos" in name else 1
        elif name in ("initializer_range", "init_std"):
            changes[name] = 0.1
        elif type(value) is int or (value is None and name in NEEDED.split()):
            changes |= [(name, size) for size, names in SIZES.items() if name in names.split()]
    if "kv_lora_rank" in changes:  # latent attention
        latent = {"num_key_value_heads": 4, "head_dim": 8}
        changes |= {name: size for name, size in latent.items() if name in changes}
    return changes


@contextlib.contextmanager
def stock_code():
    try:
        yield
    except Exception as error:
        raise NotBuilt(f"{type(error).__name__}: {str(error).strip()[:100]}") from error


def small_model(name, **options):
    kind, _, model_type = name.partition("-")
    with stock_code():
        config = hf.AutoConfig.for_model(model_type)
        if not hasattr(config, "depths"):  # stages of an image model are small already
            config = type(config)(**shrunk(config) | options)
        if kind == "causal" and hasattr(config, "is_decoder"):
            config.is_decoder = True
        with torch.device("meta"):
            assert KINDS[kind][0].from_config(config).num_parameters() < LARGEST, "it is still large"
        model = KINDS[kind][0].from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for parameter in model.parameters():  # norms start as ones and biases as zeros, which would hide a mix-up
        if parameter.is_floating_point():
            parameter.data = parameter.nan_to_num(0).clamp(-8, 8)
            parameter += torch.randn_like(parameter) / (8 if parameter.ndim == 1 else 50)
    return model


def trials(name, model):
    """Functions of a model that give logits."""
    kind = name.partition("-")[0]
    if kind == "image":
        size = getattr(model.config, "image_size", 32)
        pixels = torch.randn(2, 3, *([size] * 2 if isinstance(size, int) else size))
        return {"forward": lambda model: model(pixel_values=pixels).logits}
    tokens, lengths = torch.randint(3, VOCABULARY, (3, 11)), torch.tensor([[11], [7], [2]])
    mask = (torch.arange(11) < lengths).long()
    mask = mask.flip(1) if kind == "causal" else mask
    more = {"decoder_input_ids": tokens} if kind == "seq2seq" else {}
    greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}

    greedy |= {"decoder_start_token_id": 1} if more else {}

    def generate(model, rows):
        output = model.generate(
            tokens[:rows],
            attention_mask=mask[:rows],
            return_dict_in_generate=True,
            output_logits=True,
            **greedy,
        )
        return torch.stack(output.logits)

    found = {
        "forward": lambda model: model(tokens, **more).logits,
        "padded": lambda model: model(tokens, attention_mask=mask, **more).logits[mask.bool()],
    }
    if kind != "masked":
        found |= {
            "generation": lambda model: generate(model, 1),
            "padded generation": lambda model: generate(model, 3),
        }
    return found

"""What GGUF calls the weights of each architecture, and what llama.cpp's converter did to them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A module's name stands for its weight and its bias. Those of a layer are without the layer's prefix.
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
}
# A tensor, and those whose rows it holds one after the other. The file may have either.
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"ffn_gate_up{kind}": (f"ffn_gate{kind}", f"ffn_up{kind}") for kind in ("", "_exps", "_shexp")},
}

# From the config and a count of rows or columns: where the file has each of transformers'.
Order = Callable[[Any, int], Tensor]


class Change(NamedTuple):
    """How to undo what the converter did."""

    rows: Order | None = None
    columns: Order | None = None
    values: Callable[[Tensor], Tensor] | None = None  # of a vector
    is_transposed: bool = False


class Layout(NamedTuple):
    names: Mapping[str, str]
    changes: Mapping[str, Change]  # by a pattern of GGUF's names; the first that fits
    is_idle: Callable[[Any, int, str], bool] = lambda config, layer, name: False  # no result depends on it

    def name(self, own: str) -> str:
        found = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", own)
        block, rest = (f"blk.{found[1]}.", found[2]) if found else ("", own)
        module, dot, end = rest.rpartition(".")
        return block + (self.names.get(rest) or self.names.get(module, module) + dot + end)

    def change(self, name: str) -> Change:
        return next((own for pattern, own in self.changes.items() if re.search(pattern, name)), Change())


def _experts(module: str) -> dict[str, str]:
    return {
        f"{module}.{part}_proj{own}": f"ffn_{part}_exps.{end}"
        for part in ("gate_up", "down")
        for own, end in (("", "weight"), ("_bias", "bias"))
    }


def _state_space(module: str) -> dict[str, str]:
    own = {
        "A_log": "ssm_a",
        "D": "ssm_d",
        "dt_bias": "ssm_dt.bias",
        "conv1d": "ssm_conv1d",
        "norm": "ssm_norm",
    }
    return {
        f"{module}.{key}": name for key, name in (own | {"in_proj": "ssm_in", "out_proj": "ssm_out"}).items()
    }


def _in_halves(config: Any, count: int) -> Tensor:
    """llama.cpp rotates neighbours, where transformers rotates the halves of a head."""
    return torch.arange(count).view(-1, config.head_dim // 2, 2).mT.flatten()


def _alternating(config: Any, count: int) -> Tensor:
    return torch.arange(count).view(2, -1).T.flatten()


def _by_key_head(config: Any, count: int) -> Tensor:
    """The file goes through the key heads once for each value head that they have."""
    keys = config.linear_num_key_heads
    return torch.arange(count).view(config.linear_num_value_heads // keys, keys, -1).transpose(0, 1).flatten()


def _values_by_key_head(config: Any, count: int) -> Tensor:
    first = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([torch.arange(first), first + _by_key_head(config, count - first)])


def _log_of_decay(values: Tensor) -> Tensor:
    if not (values <= 0).all():
        raise ValueError("its ssm_a must be negative")
    return (-values).log()


_ROTATED = {r"attn_[qk]\.": Change(rows=_in_halves)}
_NORMS_PLUS_ONE = {r"(?<!ssm)_norm\.": Change(values=lambda values: values - 1)}
_PLAIN = _NAMES | _experts("mlp.experts")
_POST = _PLAIN | {"post_attention_layernorm": "post_attention_norm"}
_GEMMA = _POST | {"pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm"}

_QWEN35 = Layout(
    _POST
    | _state_space("linear_attn")
    | {f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
    | {
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
    },
    _NORMS_PLUS_ONE
    | {
        r"(attn_qkv|ssm_conv1d)\.": Change(rows=_values_by_key_head),
        r"(attn_gate|ssm_alpha|ssm_beta|ssm_dt)\.": Change(rows=_by_key_head),
        r"ssm_a$": Change(rows=_by_key_head, values=_log_of_decay),
        r"ssm_out\.weight": Change(columns=_by_key_head),
    },
    lambda config, layer, name: layer >= config.num_hidden_layers,  # the blocks that draft
)
_GEMMA4 = Layout(
    _GEMMA
    | _experts("experts")
    | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    },
    {},
    # A layer that reads an earlier one's keys may still have the weights to make its own.
    lambda config, layer, name: (
        0 < config.num_hidden_layers - layer <= config.num_kv_shared_layers
        and name in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
    ),
)
_LFM2 = Layout(
    _NAMES
    | _experts("feed_forward.experts")
    | {f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")}
    | {f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"}
    | {
        "model.embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w2": "ffn_down",
        "feed_forward.w3": "ffn_up",
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
    },
    {},
)
_GPT_OSS = Layout(
    _POST | {"self_attn.sinks": "attn_sinks.weight", "mlp.router": "ffn_gate_inp"},
    {
        r"ffn_gate_up_exps\.weight": Change(rows=_alternating, is_transposed=True),
        r"ffn_gate_up_exps\.bias": Change(rows=_alternating),
        r"ffn_down_exps\.weight": Change(is_transposed=True),
    },
)


def _granite(shared: str) -> Layout:
    names = _NAMES | _experts("block_sparse_moe.experts") | _state_space("mamba")
    names |= {
        "block_sparse_moe.router": "ffn_gate_inp",
        "shared_mlp.input_linear": f"ffn_gate_up{shared}",
        "shared_mlp.output_linear": f"ffn_down{shared}",
    }
    return Layout(names, _ROTATED | {r"ssm_a$": Change(values=_log_of_decay)})


_LAYOUTS = {
    "llama": Layout(_PLAIN, _ROTATED),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), Layout(_PLAIN, {})),
    **dict.fromkeys(("qwen35", "qwen35moe"), _QWEN35),
    **dict.fromkeys(("gemma2", "gemma3"), Layout(_GEMMA, _NORMS_PLUS_ONE)),
    "gemma4": _GEMMA4,
    "phi3": Layout(_NAMES | {"mlp.gate_up_proj": "ffn_up"}, {}),
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    "gpt-oss": _GPT_OSS,
}


def layout_of(architecture: str, config: Any) -> Layout:
    if architecture.startswith("granite"):  # without other experts, the shared one is named as a dense layer
        return _granite("_shexp" if getattr(config, "num_local_experts", 0) else "")
    return _LAYOUTS[architecture]

"""Small models with recurrent layers. Their states decay slowly, so that a wrong one shows."""

import copy

import torch

import ferrule
from architectures import small_model

ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2]}
# Options for the config, and the operators that a step must call.
HYBRIDS = {
    "lfm2": ({"layer_types": ["conv", "full_attention", "conv"]}, {"causal_conv1d"}),
    "qwen3_5_text": (
        {"linear_num_key_heads": 2, "rope_parameters": ROPE},
        {"causal_conv1d", "gated_delta_rule"},
    ),
    "kimi_linear": ({"linear_head_dim": 16, "linear_num_heads": 4}, {"causal_conv1d", "gated_delta_rule"}),
    "granitemoehybrid": (
        {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "mamba_n_groups": 2},
        {"causal_conv1d", "selective_scan"},
    ),
    "nemotron_h": ({}, {"causal_conv1d", "selective_scan"}),
    "mamba": ({}, {"causal_conv1d", "selective_scan"}),
    "falcon_h1": ({"mamba_d_ssm": 128}, {"causal_conv1d", "selective_scan"}),
    "jamba": ({}, {"causal_conv1d", "selective_scan"}),
}


def hybrid(name, **options):
    stock = small_model(f"causal-{name}", **HYBRIDS[name][0] | options)
    for key, parameter in stock.named_parameters():
        if key.endswith("A_log"):
            parameter.uniform_(-4, -1)
        elif "conv" in key and parameter.ndim == 3:
            parameter.normal_(0, 0.5)
    stock.generation_config.eos_token_id = stock.config.eos_token_id = None
    return stock


def pair(name, dtype=torch.float32):
    stock = hybrid(name).to(dtype)
    return stock, ferrule.accelerate(copy.deepcopy(stock))

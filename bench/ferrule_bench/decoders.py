"""Decoders of other families than Llama, against the bandwidth limit. Weights are random."""

from __future__ import annotations

import copy
import functools
import gc
import multiprocessing
import os
import statistics
import tempfile
from typing import Any

import torch
import transformers as hf

import ferrule
from ferrule.models.weights.experts import PackedExperts
from ferrule.models.weights.layers import Packed
from ferrule.models.weights.packed import held_bytes
from ferrule_bench.generating import GREEDY, decode_speed, filled_cache, take_turns
from ferrule_bench.timing import print_table, seconds

_CONTEXT = 128
_CONFIGS: dict[str, Any] = {
    "GPT-2": hf.GPT2Config,
    "Gemma 3 270M": functools.partial(
        hf.Gemma3TextConfig, vocab_size=262144, hidden_size=640, intermediate_size=2048, num_hidden_layers=18,
        num_attention_heads=4, num_key_value_heads=1, head_dim=256, sliding_window=512,
    ),
    "Phi-3 mini, 4 layers": functools.partial(hf.Phi3Config, num_hidden_layers=4),
    "Granite 1B-A400M, 12 layers": functools.partial(
        hf.GraniteMoeConfig, vocab_size=49155, hidden_size=1024, intermediate_size=512, num_hidden_layers=12,
        num_attention_heads=16, num_key_value_heads=8, num_local_experts=32, num_experts_per_tok=8,
        tie_word_embeddings=True,
    ),
}  # fmt: skip


def _bytes_a_token(model: Any, cache: Any) -> float:
    """All but the experts that it does not choose, and the tables that it only looks a row up in."""
    total: float = held_bytes(model) + sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    for module in model.modules():
        if isinstance(module, PackedExperts):
            total -= held_bytes(module) * (
                1 - model.config.num_experts_per_tok / model.config.num_local_experts
            )
        elif isinstance(module, torch.nn.Embedding):
            is_tied = isinstance(module, Packed) and module.packed is model.get_output_embeddings().packed
            total -= 0 if is_tied else held_bytes(module)
    return total


@torch.no_grad()
def _rows(name: str, turns: int) -> list[dict[str, Any]]:
    config, tokens = _CONFIGS[name](eos_token_id=None), torch.arange(1, 9)[None]
    stock = hf.AutoModelForCausalLM.from_config(config).eval()
    ours = {
        "float32": ferrule.accelerate(copy.deepcopy(stock)),
        "int8": ferrule.accelerate(copy.deepcopy(stock), "int8"),
    }
    wanted = stock(tokens).logits
    for weights, model in ours.items():
        error = (model(tokens).logits - wanted).norm() / wanted.norm()
        if not error < (0.15 if weights == "int8" else 1e-4):
            raise RuntimeError(f"{name}'s logits in {weights} are off by {error:.1%}")
    models = ours | {"stock": stock}
    caches = {key: filled_cache(config, _CONTEXT) for key in models}
    for cache in caches.values():
        for layer in cache.layers:
            getattr(layer, "activate_past_recording", bool)()
    speeds = {
        key: functools.partial(decode_speed, model, caches[key], 4 if key == "stock" else 16)
        for key, model in models.items()
    }
    medians, limits = take_turns(speeds, turns)
    return [
        {"model": name, "weights": key, "Ferrule": medians[key], "transformers": medians["stock"]}
        | {"limit": limits.bytes_a_second / _bytes_a_token(model, caches[key])}
        for key, model in ours.items()
    ]


def decode(turns: int, quick: bool) -> list[dict[str, Any]]:
    rows = []
    for name in list(_CONFIGS)[: 1 if quick else None]:
        rows += _rows(name, turns)
        gc.collect()
    print_table(
        [
            f"decode, context {_CONTEXT}",
            "weights",
            "Ferrule",
            "transformers, float32",
            "of limit (target 75%)",
        ],
        [
            [
                r["model"],
                r["weights"],
                f"{r['Ferrule']:.1f}",
                f"{r['transformers']:.1f}",
                f"{r['Ferrule'] / r['limit']:.0%}",
            ]
            for r in rows
        ],
    )
    return rows


def _start_alone(config: Any, folder: str) -> list[float]:
    os.environ["FERRULE_CACHE_DIR"] = folder
    model, tokens = ferrule.accelerate(hf.AutoModelForCausalLM.from_config(config)), torch.arange(1, 17)[None]
    return [seconds(functools.partial(model.generate, tokens, max_new_tokens=1, **GREEDY)) for _ in range(3)]


def start(config: Any) -> list[list[float]]:
    """What tracing adds to a process's first call."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(4):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows.append(pool.apply(_start_alone, (config, folder)))
    first, *later = (times[0] - min(times) for times in rows)
    print_table(
        [
            "135M: seconds that the first token takes longer",
            "with no stored trace (target 3)",
            "with one (target 0.3)",
        ],
        [["", f"{first:.2f}", f"{statistics.median(later):.2f}"]],
    )
    return rows

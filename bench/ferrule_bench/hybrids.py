"""Hybrids in int4 on the engine, against llama.cpp's Q4_0. They have published shapes and random weights."""

from __future__ import annotations

import functools
import gc
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import ferrule
from ferrule.models.generation.step import layout_of
from ferrule.models.weights.packed import held_bytes
from ferrule_bench import llama_cpp_converter, llama_cpp_peer
from ferrule_bench.generating import GREEDY, prefill_speed, take_turns
from ferrule_bench.timing import print_table

_CONTEXT, _STEPS, _PROMPT = 128, 32, 512


def _kinds(count: int, attending: set[int], other: str) -> list[str]:
    return ["full_attention" if index in attending else other for index in range(count)]


_CONFIGS: dict[str, Any] = {
    "LFM2-1.2B": functools.partial(
        hf.Lfm2Config, vocab_size=65536, hidden_size=2048, intermediate_size=12288, num_hidden_layers=16,
        num_attention_heads=32, num_key_value_heads=8, layer_types=_kinds(16, {2, 5, 8, 10, 12, 14}, "conv"),
    ),
    "Qwen3.5-0.8B": functools.partial(
        hf.AutoConfig.for_model, "qwen3_5_text", vocab_size=248320, hidden_size=1024, intermediate_size=3584,
        num_hidden_layers=24, num_attention_heads=8, num_key_value_heads=2, head_dim=256,
        linear_num_key_heads=16, linear_num_value_heads=16,
        rope_parameters={"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    ),
    "Granite 4 H 1B": functools.partial(
        hf.GraniteMoeHybridConfig, vocab_size=100352, hidden_size=1536, intermediate_size=4096,
        shared_intermediate_size=4096, num_hidden_layers=40, num_attention_heads=12, num_key_value_heads=4,
        num_local_experts=0, num_experts_per_tok=0, mamba_n_heads=48, mamba_d_state=128,
        layer_types=_kinds(40, {5, 15, 25, 35}, "linear_attention"),
    ),
}  # fmt: skip


def _peers(stock: Any) -> list[Any]:
    try:
        llama_cpp_peer.require()
    except ImportError as error:
        print(f"llama.cpp is left out: {error}")
        return []
    with tempfile.TemporaryDirectory() as name:
        with llama_cpp_converter.converting(llama_cpp_converter.find_source(folder := Path(name))) as convert:
            convert(llama_cpp_converter.publish(stock, folder))
        model = llama_cpp_peer.Model(stock, folder, "Q4_0")
    return [llama_cpp_peer.Context(model, "float16", flash) for flash in (False, True)]


def _decode_speed(model: Any) -> float:
    """A short call's time is taken off a long one's."""
    tokens, times = torch.arange(100, 100 + _CONTEXT - _STEPS)[None], []
    for count in (1, 1 + 2 * _STEPS):
        start = time.perf_counter()
        model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **GREEDY)
        times.append(time.perf_counter() - start)
    return 2 * _STEPS / (times[1] - times[0])


def _peers_decode_speed(peer: Any) -> float:
    peer.keep(0)
    logits, start = peer.feed([*range(100, 100 + _CONTEXT - _STEPS // 2)]), time.perf_counter()
    for _ in range(_STEPS):
        logits = peer.feed([int(logits.numpy().argmax())])
    return _STEPS / (time.perf_counter() - start)


def random_model(name: str) -> Any:
    config = _CONFIGS[name](tie_word_embeddings=True, eos_token_id=None)
    return hf.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def _measure(name: str, turns: int) -> dict[str, Any]:
    model, tokens = random_model(name), torch.randint(3, 1000, (_PROMPT,))
    peers, wanted = _peers(model), model(tokens[None, :8]).logits[0, -1]
    layout = layout_of(ferrule.accelerate(model, "int4", "float16", draft=False))
    for got in (
        model(tokens[None, :8]).logits[0, -1],
        *(peer.feed(tokens[:8].tolist())[0] for peer in peers),
    ):
        # Random layers magnify rounding, and unrelated logits would have a cosine near 0.
        if not (likeness := torch.cosine_similarity(got, wanted, 0)) > 0.4:
            raise RuntimeError(f"{name}'s logits have a cosine of {likeness:.2f} with the float32 model's")
    needed = held_bytes(model) + _CONTEXT * sum(shape.bytes for shape in layout.shapes)
    needed += 2 * sum(state.bytes for state in layout.states)
    speeds: dict[Any, Any] = {
        ("decode", 0): functools.partial(_decode_speed, model),
        ("prefill", 0): functools.partial(prefill_speed, model, tokens[None]),
    }
    for index, peer in enumerate(peers, 1):
        speeds["decode", index] = functools.partial(_peers_decode_speed, peer)
        speeds["prefill", index] = functools.partial(peer.prefill_speed, tokens)
    medians, limits = take_turns(speeds, turns, needed)
    row = {"model": name, "limit": limits.bytes_a_second / needed}
    for work in ("decode", "prefill"):
        others = (medians[work, 1 + index] for index in range(len(peers)))
        row |= {work: medians[work, 0], f"{work}, llama.cpp": max(others, default=float("nan"))}
    return row


def compare(turns: int, quick: bool) -> list[dict[str, Any]]:
    rows = []
    for name in [*_CONFIGS][: 1 if quick else None]:
        rows.append(_measure(name, min(turns, 3)))
        gc.collect()
    print_table(
        [
            "int4, tokens a second",
            "decode",
            "of the bandwidth (80%)",
            "over llama.cpp (1.4x)",
            "prefill",
            "over it (2x)",
        ],
        [
            [
                r["model"],
                f"{r['decode']:.1f}",
                f"{r['decode'] / r['limit']:.0%}",
                f"{r['decode'] / r['decode, llama.cpp']:.2f}x",
                f"{r['prefill']:.0f}",
                f"{r['prefill'] / r['prefill, llama.cpp']:.2f}x",
            ]
            for r in rows
        ],
    )
    return rows

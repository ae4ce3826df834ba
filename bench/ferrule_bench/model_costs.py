"""What smaller weights and caches save in memory, and cost in perplexity."""

from __future__ import annotations

import copy
import gc
import importlib
import multiprocessing
import os
from pathlib import Path
from typing import Any

import torch
import transformers

import ferrule
from ferrule.models.weights.packed import held_bytes
from ferrule_bench.timing import print_table

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PASSAGE = 1024


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _load_alone(config: Any, weights: str | None) -> tuple[int, int]:
    def load(config: Any) -> Any:
        model = ferrule.accelerate(transformers.LlamaForCausalLM(config), weights)
        model(torch.tensor([[1]]))
        return model

    load(transformers.LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1))
    before = _resident_bytes()  # after a first model, since the code that it pages in is not weights
    model = load(config)
    gc.collect()
    return held_bytes(model), _resident_bytes() - before


def memory(config: Any) -> list[dict[str, Any]]:
    """Each in a process of its own."""
    rows: list[dict[str, Any]] = []
    for weights in (None, "bfloat16", "int8", "int4"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            held, resident = pool.apply(_load_alone, (config, weights))
        rows.append({"weights": weights or "float32", "held": held, "resident": resident})
    print_table(
        ["weights", "tensors", "growth of the process"],
        [
            [
                row["weights"],
                *(
                    f"{row[key] / 2**20:.0f} MiB, {row[key] / rows[0][key]:.1%}"
                    for key in ("held", "resident")
                ),
            ]
            for row in rows
        ],
    )
    return rows


@torch.no_grad()
def perplexity(quick: bool) -> list[dict[str, Any]] | str:
    """On passages spread over the Python language reference, which every Python has."""
    try:
        stock = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    except OSError as error:
        print(f"\nNo perplexity, since {CHECKPOINT} could not be loaded: {error}")
        return str(error)
    text = "\n".join(importlib.import_module("pydoc_data.topics").topics.values())
    tokens, count = torch.tensor(tokenizer(text, verbose=False).input_ids), 1 if quick else 4
    passages = [part[None, :_PASSAGE] for part in tokens.chunk(count)]

    def measure(name: str, model: Any) -> dict[str, Any]:
        losses = [model(ids, labels=ids, cache=transformers.DynamicCache()).loss for ids in passages]
        return {"model": name, "perplexity": torch.stack(losses).mean().exp().item()}

    rows = [measure("transformers, float32", stock)]
    for weights, kv_cache in ((None, None), ("int8", "float16"), ("int8", "int8"), ("int4", "float16")):
        name = f"{weights or 'float32'} weights, {kv_cache or 'float32'} cache"
        rows.append(measure(name, ferrule.accelerate(copy.deepcopy(stock), weights, kv_cache)))
    print_table(
        [f"{CHECKPOINT}, {count} x {_PASSAGE} tokens", "perplexity", "change"],
        [
            [
                row["model"],
                f"{row['perplexity']:.4f}",
                f"{row['perplexity'] / rows[0]['perplexity'] - 1:+.2%}",
            ]
            for row in rows
        ],
    )
    return rows

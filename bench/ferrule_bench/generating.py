"""The speed of `model.generate`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

import ferrule
from ferrule.models.commands.generate import Clock
from ferrule.models.weights.packed import held_bytes
from ferrule_bench.timing import ROTATED_BYTES, Limits, settle

GREEDY = {"do_sample": False, "pad_token_id": 0}
Speed = Callable[[], float]


def filled_cache(config: Any, length: int, batch: int = 1) -> Any:
    cache: Any = transformers.DynamicCache(config=config)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    for layer in cache.layers:
        layer.update(*torch.randn(2, batch, heads, length, width))
    return cache


def decode_speed(model: Any, cache: Any, count: int, batch: int = 1, **options: Any) -> float:
    """From the first new token to the last. Its text is no real one, so it takes no drafts."""
    if hasattr(model, "ferrule_settings") and vars(model).get("ferrule_draft") is None:
        ferrule.accelerate(model, draft=False)
    tokens, clock = torch.ones(batch, cache.get_seq_length() + 1, dtype=torch.long), Clock()
    model.generate(
        tokens,
        attention_mask=tokens,
        cache=cache,
        max_new_tokens=count + 1,
        stopping_criteria=[clock],
        **GREEDY,
        **options,
    )
    cache.crop(-count - 1)
    return batch * count / (clock.times[-1] - clock.times[1])


def prefill_speed(model: Any, tokens: Tensor) -> float:
    start = time.perf_counter()
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=1, **GREEDY)
    return tokens.numel() / (time.perf_counter() - start)


def take_turns(
    speeds: Mapping[Any, Speed], turns: int, footprint: int = ROTATED_BYTES
) -> tuple[dict[Any, float], Limits]:
    limits = Limits(footprint)
    measured: dict[Any, list[float]] = {name: [] for name in speeds}
    for _ in range(turns):
        for name, speed in speeds.items():
            settle()
            measured[name].append(speed())
        settle()
        limits.sample()
    return {name: statistics.median(values) for name, values in measured.items()}, limits


class Generating:
    """A transformers model, with the methods that its peers have."""

    def __init__(self, model: Any) -> None:
        self.model, self.bytes, self.cache = model, held_bytes(model), None

    def logits(self, tokens: Tensor) -> Tensor:
        return self.model(tokens[None]).logits[0]

    def fill(self, length: int) -> None:
        self.cache = filled_cache(self.model.config, length)

    def decode_speed(self, count: int) -> float:
        return decode_speed(self.model, self.cache, count)

    def prefill_speed(self, tokens: Tensor) -> float:
        return prefill_speed(self.model, tokens[None])

"""What one request asks for, checked before it joins a batch."""

from __future__ import annotations

import dataclasses
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

BASE = "__base__"  # PEFT's name for no adapter
# Each number's least and largest value.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (int, 1, math.inf),
    "min_new_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 1e6),
    "top_k": (int, 0, 2**62),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 1e-3, 1e3),
    "no_repeat_ngram_size": (int, 0, 1000),
    "seed": (int, -math.inf, math.inf),
}
OPTIONS = {*_RANGES, "do_sample", "eos_token_id", "sequence_bias", "adapter"}
_NEUTRAL = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "stop_strings": None,
    "max_time": None,
    "dola_layers": None,
}
_WARPERS = transformers.TemperatureLogitsWarper, transformers.TopKLogitsWarper, transformers.TopPLogitsWarper


class Prompt(list[int]):
    """Tokens that carry their request's options, through code that passes on only the tokens."""

    options: dict[str, Any]


def context_length(config: Any) -> int | None:
    """Past its original length, a long rotary embedding changes with the longest sequence of the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


def _are_tokens(tokens: Any, vocabulary: int) -> bool:
    return all(type(token) is int and 0 <= token < vocabulary for token in tokens)


def check(tokens: Sequence[int], options: Mapping[str, Any], vocabulary: int, context: int | None) -> None:
    if not tokens or not _are_tokens(tokens, vocabulary):
        raise ValueError(
            f"a prompt must be one or more tokens from 0 to {vocabulary - 1}, got {str(tokens)[:60]}"
        )
    if context and len(tokens) >= context:
        raise ValueError(
            f"a prompt must be shorter than the model's context of {context} tokens, got {len(tokens)}"
        )
    for name, value in options.items():
        if name not in OPTIONS:
            raise ValueError(f"a request cannot set {name[:60]}; it can set {', '.join(sorted(OPTIONS))}")
        kind, least, most = _RANGES.get(name, (None, 0, 0))
        if kind and value is not None and not (type(value) in (int, kind) and least <= value <= most):
            raise ValueError(
                f"{name} must be {'a whole' if kind is int else 'a'} number from {least} to {most}, got "
                f"{str(value)[:60]}"
            )
    ends, biases = options.get("eos_token_id"), options.get("sequence_bias") or {}
    if not all(type(token) is int for token in (ends if isinstance(ends, list) else [ends or 0])):
        raise ValueError(f"eos_token_id must be a token or a list of them, got {str(ends)[:60]}")
    if not isinstance(biases, dict) or not all(
        type(key) is tuple
        and _are_tokens(key, vocabulary)
        and type(bias) in (int, float)
        and abs(bias) < 1e30
        for key, bias in biases.items()
    ):
        raise ValueError(
            f"a bias must be a number for tokens from 0 to {vocabulary - 1}, got {str(biases)[:60]}"
        )


@dataclasses.dataclass
class Request:
    prompt_length: int
    adapter: str | None  # None for the active ones
    seed: int
    processors: Any  # transformers' own, for all that `sample_tokens` does not do
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1

    def uniform(self, request_id: str, position: int) -> float:
        """It depends on nothing else in the batch. Each of several return sequences has its own."""
        child = request_id.partition("__child")[2]
        return random.Random(f"{self.seed} {child} {position}").random() if self.temperature else 0


def make_request(model: Any, defaults: Any, length: int, options: Mapping[str, Any], seed: int) -> Request:
    given = {name: value for name, value in options.items() if value is not None}
    adapter, seed = given.pop("adapter", None), given.pop("seed", seed)
    config = model._prepare_generation_config(defaults)[0]
    for name, value in given.items():
        setattr(config, name, float(value) if _RANGES.get(name, (None,))[0] is float else value)
    for name, neutral in _NEUTRAL.items():
        if getattr(config, name, None) not in (None, neutral):
            raise ValueError(f"continuous batching cannot honour {name}={getattr(config, name)!r}")
    if isinstance(config.sequence_bias, dict):
        config.sequence_bias = {key: float(bias) for key, bias in config.sequence_bias.items()} or None
    samples = config.do_sample = bool(
        given.get("do_sample", config.do_sample or "temperature" in given) and config.temperature != 0
    )
    config.max_length = length + config.max_new_tokens
    config.eos_token_id = None if config.eos_token_id == -1 else config.eos_token_id
    model._prepare_special_tokens(config, True, torch.device("cpu"))
    processors = model._get_logits_processor(config, length, device="cpu")
    request = Request(length, adapter, seed, processors, float(samples))
    if samples and (not processors or isinstance(processors[-1], _WARPERS)):
        while processors and isinstance(processors[-1], _WARPERS):
            warper = processors.pop()
            vars(request).update(
                {
                    name: getattr(warper, name)
                    for name in ("temperature", "top_k", "top_p")
                    if hasattr(warper, name)
                }
            )
    return request

"""What one request of continuous batching asks for, checked before it joins a batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule._run.engine import Request
from ferrule.models import private
from ferrule.models.generation import processors

BASE = "__base__"  # PEFT's name for no adapter
_UNLIMITED = 1 << 14
# Each number's least and largest value.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (int, 1, math.inf),
    "min_new_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 1e6),
    "top_k": (int, 0, 2**62),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 1e-3, 1e3),
    "frequency_penalty": (float, -1e3, 1e3),
    "presence_penalty": (float, -1e3, 1e3),
    "no_repeat_ngram_size": (int, 0, 1000),
    "seed": (int, -math.inf, math.inf),
}
_ENGINES_OWN = "seed", "frequency_penalty", "presence_penalty"
OPTIONS = {*_RANGES, "do_sample", "eos_token_id", "sequence_bias", "adapter"}
_NEUTRAL = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "stop_strings": None,
    "max_time": None,
    "dola_layers": None,
}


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


def make_request(
    model: Any, defaults: Any, tokens: list[int], options: Mapping[str, Any], vocabulary: int
) -> Request:
    """From checked options, over a generation config. Its adapter and its outputs are left to the caller."""
    given = {name: value for name, value in options.items() if value is not None and name != "adapter"}
    own = {name: given.pop(name) for name in _ENGINES_OWN if name in given}
    config = private.whole_generation_config(model, defaults)
    for name, value in given.items():
        setattr(config, name, float(value) if _RANGES.get(name, (None,))[0] is float else value)
    for name, neutral in _NEUTRAL.items():
        if getattr(config, name, None) not in (None, neutral):
            raise ValueError(f"continuous batching cannot honour {name}={getattr(config, name)!r}")
    if isinstance(config.sequence_bias, dict):
        config.sequence_bias = {key: float(bias) for key, bias in config.sequence_bias.items()} or None
    config.do_sample = bool(
        given.get("do_sample", config.do_sample or "temperature" in given) and config.temperature != 0
    )
    if not config.max_new_tokens and defaults.max_length and defaults.max_length <= len(tokens):
        raise ValueError(f"max_length is {defaults.max_length}, but the prompt has {len(tokens)} tokens")
    config.max_new_tokens = config.max_new_tokens or (defaults.max_length or _UNLIMITED + len(tokens)) - len(
        tokens
    )
    config.max_length = len(tokens) + config.max_new_tokens
    ends = getattr(model.config, "eos_token_id", None) if config.eos_token_id is None else config.eos_token_id
    stops = [
        token
        for token in (ends if isinstance(ends, list | tuple) else [ends])
        if token is not None and token >= 0
    ]
    config.eos_token_id = stops or None
    listed = private.logits_processors(model, config, tokens)
    settings = processors.as_settings(listed, len(tokens), stops, vocabulary)
    if settings is None:
        settings = {"choose": functools.partial(processors.apply, listed, vocabulary)}
    settings = (
        {"temperature": float(config.do_sample), "answers": config.num_return_sequences or 1} | settings | own
    )
    return Request(tokens, config.max_new_tokens, stop_tokens=stops, **settings)

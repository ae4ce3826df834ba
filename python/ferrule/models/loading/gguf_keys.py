"""Reads GGUF's metadata: each key once and checked, and the groups of keys that architectures share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_LARGEST = 1 << 24
_LONG_ROPE = {f"{length}_factor": f"rope_factors_{length}.weight" for length in ("short", "long")}
_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


class Keys:
    """Those of the architecture that nothing has taken yet."""

    def __init__(self, metadata: Mapping[str, Any], name: str) -> None:
        self.name = name
        self.left = {
            key.removeprefix(f"{name}."): value
            for key, value in metadata.items()
            if key.startswith(f"{name}.") and not key.startswith((f"{name}.vision.", f"{name}.mm."))
        }

    def take(self, key: str, default: Any = ..., kind: Any = int) -> Any:
        if key not in self.left and default is not ...:
            return default
        value: Any = self.left.pop(key, None)
        least = 1 if kind is int and default not in (0, None) else 0
        if type(value) is not kind or (
            kind is not str and not least <= value < (_LARGEST if kind is int else math.inf)
        ):
            raise ValueError(f"{self.name}.{key} must be a fitting {kind.__name__}, got {str(value)[:60]}")
        return value

    def expect(self, key: str, value: Any) -> None:
        if (got := self.left.pop(key, value)) != value:
            raise ValueError(f"{self.name}.{key} must be {value}, got {str(got)[:60]}")

    def each(self, key: str, layers: int, default: Any = ..., kind: Any = int) -> list[Any]:
        """A key that has one value, or one for each layer."""
        if type(self.left.get(key)) is not list:
            return [self.take(key, default, kind)] * layers
        values: list[Any] = self.left.pop(key)
        if len(values) != layers or not all(type(own) is kind and 0 <= own < _LARGEST for own in values):
            raise ValueError(
                f"{self.name}.{key} must be a {kind.__name__} for each of {layers} blocks, got {values!s:.60}"
            )
        return values

    def single(self, key: str, values: list[int]) -> int:
        """The size that these layers share."""
        if len({*values}) != 1 or not values[0]:
            raise ValueError(
                f"{self.name}.{key} must be one size for all blocks of a kind, got {values!s:.60}"
            )
        return values[0]


def with_llama3_factors(rope: dict[str, Any], factors: Tensor, width: int) -> dict[str, Any]:
    """llama.cpp stores Llama 3's scaling as a divisor for each frequency."""
    turns = _LLAMA3["original_max_position_embeddings"] / (
        2 * math.pi * rope["rope_theta"] ** (torch.arange(0, width, 2) / width)
    )
    smooth, factor = ((turns - 1) / 3).clamp(0, 1), float(factors.max())
    if (
        rope["rope_type"] != "default"
        or factors.shape != smooth.shape
        or not torch.allclose(factors, 1 / ((1 - smooth) / factor + smooth), 1e-3)
    ):
        raise ValueError("its rope_freqs are not Llama 3's scaling")
    return rope | _LLAMA3 | {"factor": factor}


def share_of(count: int, width: int) -> float:
    """transformers multiplies it by the width and rounds down, so it must not fall short by a rounding."""
    share = count / width
    return share if share * width >= count else math.nextafter(share, 1)


def with_unturned_pairs(rope: dict[str, Any], factors: Tensor, width: int) -> dict[str, Any]:
    """llama.cpp stores the pairs that proportional rope leaves alone as frequencies with a huge divisor."""
    turned = int((factors == 1).sum())
    if (
        rope["rope_type"] != "default"
        or factors.shape != (width // 2,)
        or not (factors[turned:] > 1e20).all()
    ):
        raise ValueError("its rope_freqs are not those of proportional rope")
    return rope | {"rope_type": "proportional", "partial_rotary_factor": share_of(2 * turned, width)}


def rope_of(keys: Keys, context: int, factors: dict[str, Tensor]) -> dict[str, Any]:
    """It takes the tensors that it uses out of `factors`."""
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 1e4, float)}
    kind = keys.take("rope.scaling.type", "linear", str)
    factor = keys.take("rope.scaling.factor", keys.take("rope.scale_linear", 0, float), float)
    original = {
        "original_max_position_embeddings": keys.take("rope.scaling.original_context_length", context)
    }
    keys.left.pop("rope.scaling.finetuned", None)
    if factors.keys() >= {*_LONG_ROPE.values()} and kind in ("linear", "longrope") and factor in (0, 1):
        rope |= {field: factors.pop(name).flatten().tolist() for field, name in _LONG_ROPE.items()} | original
        return rope | {
            "rope_type": "longrope",
            "attention_factor": keys.take("rope.scaling.attn_factor", 1.0, float),
        }
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(
            f"its rope scaling must be linear or yarn, or longrope with its factors, got {kind[:60]}"
        )
    if kind != "none" and factor not in (0, 1):
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        keys.expect("rope.scaling.yarn_ext_factor", 1)
        rope |= original | {
            name: keys.take(f"rope.scaling.yarn_{name}", own, type(own)) for name, own in _YARN.items()
        }
    return rope


def sampling_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a generation config."""
    keys = Keys(metadata, "general.sampling")
    given = {
        field: keys.take(key, None, int if key == "top_k" else float) for key, field in _SAMPLING.items()
    }
    # The file has them in float32.
    fields = {field: round(value, 6) for field, value in given.items() if value is not None}
    fields = fields | {"do_sample": True} if fields and fields.get("temperature") != 0 else {}
    if (penalty := keys.take("penalty_repeat", 1.0, float)) != 1:
        keys.expect("penalty_last_n", -1)
        fields["repetition_penalty"] = round(penalty, 6)
    for key in ("xtc_probability", "mirostat"):
        keys.expect(key, 0)
    return fields

"""The options of `accelerate`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from ferrule._runtime import abi

DTYPES = {"int8": torch.int8, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Settings(NamedTuple):
    weights: str | None
    kv_cache: str | None
    tensor_parallel: bool
    activations: str | None = None  # None for 8 bits, where the weights are integers

    @property
    def bits(self) -> int | None:
        """Of weights that get a named format."""
        return None if self.activations else {"int8": 8, "int4": 4}.get(self.weights or "")


def check_settings(
    weights: Any,
    kv_cache: Any,
    tensor_parallel: Any = False,
    activations: Any = None,
    calibration: Any = None,
    exclude: Any = (),
) -> Settings:
    for name, value, choices in (("weights", weights, (*DTYPES, "int4")), ("kv_cache", kv_cache, (*DTYPES,))):
        if value not in (None, *choices):
            raise ValueError(
                f"accelerate: {name} must be None or one of {', '.join(map(repr, choices))}; got {value!r}"
            )
    allowed = (None, *{"int8": ("int8", "int16"), "int4": ("int8",)}.get(weights, ()))
    if activations not in allowed:
        raise ValueError(
            f"accelerate: with weights={weights!r}, activations must be {' or '.join(map(repr, allowed))}; "
            f"got {activations!r}"
        )
    settings = Settings(
        weights, kv_cache, bool(tensor_parallel), activations if activations == "int16" else None
    )
    if calibration is not None and not (weights in ("int8", "int4") and isinstance(calibration, Iterable)):
        raise ValueError(
            "accelerate: calibration must be batches, for integer weights; "
            f"got {type(calibration).__name__} and weights={weights!r}"
        )
    if not isinstance(exclude, Collection) or not all(isinstance(name, str) for name in exclude):
        raise TypeError(f"accelerate: exclude must be a list of the names of modules, got {exclude!r}")
    return settings


def use_threads(count: int | None) -> None:
    """For a command. PyTorch's own default counts the machine's cores, whatever a container allows."""
    torch.set_num_threads(count or min(torch.get_num_threads(), abi.limits().cores))

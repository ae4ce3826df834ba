"""What a kernel draws from a `Generator`, and the same numbers in PyTorch for its reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule._torch import private
from ferrule._torch.definition import Definition
from ferrule._torch.signature import tensors

_Run = Callable[[list[Any]], Any]
_WORD = 0xFFFFFFFF


def _default(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[
        torch.cuda.current_device() if device.index is None else device.index
    ]


def cannot_replay(definition: Definition) -> RuntimeError:
    return RuntimeError(
        f"{definition.signature.label}: its formula draws from {definition.replays[0]} again, which "
        "torch.compile, torch.func and batched gradients cannot do. Return what it drew, and use that."
    )


def recorded(
    definition: Definition, given: dict[str, Any], run: _Run
) -> tuple[dict[str, torch.Generator], _Run]:
    """For formulas that draw again: each generator as the call finds it, and a way to run the call.
    The call draws from a copy, so that no other thread's draw comes between."""
    if private.transforms_active() or not all(map(private.is_real, tensors([*given.values()]))):
        raise cannot_replay(definition)
    device = definition.signature.device([*given.values()])
    own = {name: given[name] or _default(device) for name in definition.replays}
    if len({generator.device for generator in own.values()}) < len(own):
        raise RuntimeError(
            f"{definition.signature.label}: its formulas can draw again from only one generator"
        )
    before = {name: generator.clone_state() for name, generator in own.items()}

    def run_on_copies(values: list[Any]) -> Any:
        copies = {name: generator.clone_state() for name, generator in before.items()}
        results = run([copies.get(name, value) for name, value in zip(given, values, strict=True)])
        for name, generator in own.items():
            generator.set_state(copies[name].get_state())
        return results

    return before, run_on_copies


def draw(generator: torch.Generator | None, device: torch.device) -> list[int]:
    """Advances the generator, and gives an fr_generator's seed and offset."""
    if generator is None and device.type == "cuda":
        generator = _default(device)
    if generator is None or generator.device.type == "cpu":
        return (
            torch.empty(2, dtype=torch.int64, device="cpu")
            .random_(-(2**63), None, generator=generator)
            .tolist()
        )
    # A device's generator is Philox already, and counts four numbers for each of our offsets.
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return [(generator.initial_seed() + 2**63) % 2**64 - 2**63, offset // 4]


def uniform(
    sizes: Sequence[int], generator: torch.Generator | None = None, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """The float32 numbers that a kernel would get from `fr_uniform`, for a reference to use.

    It advances the generator as one call of an operator does.
    """
    if torch.compiler.is_exporting() and generator is None:  # a graph has no generator to advance
        return torch.rand(tuple(sizes), dtype=torch.float32, device=device)
    (seed, offset), count = draw(generator, torch.device(device)), math.prod(sizes)
    blocks = torch.arange((count + 3) // 4, device=device)
    a, b = (torch.full_like(blocks, word & _WORD) for word in (offset, offset >> 32))
    c, d = blocks & _WORD, blocks >> 32
    for turn in range(10):
        low, high = seed + turn * 0x9E3779B9 & _WORD, (seed >> 32) + turn * 0xBB67AE85 & _WORD
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (second >> 32 & _WORD) ^ b ^ low,
            second & _WORD,
            (first >> 32 & _WORD) ^ d ^ high,
            first & _WORD,
        )
    return (torch.stack([a, b, c, d], 1).flatten()[:count] >> 8).float().view(tuple(sizes)) * 2**-24

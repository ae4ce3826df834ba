"""Whether two results of ordinary inputs are the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferrule._check.inputs import is_inexact, widened
from ferrule._torch.signature import tensors

TOLERANCES = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 2e-5,
    torch.complex64: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}
LOOSE = 0.02  # the least tolerance where inputs are chosen to be hard
NOISE = 1e-12  # what cancellation may leave of ordinary numbers in float64

Outputs = list[tuple[str, Any]]


def position(mask: Tensor) -> list[int]:
    return mask.nonzero()[0].tolist()


def typical(values: Tensor) -> float:
    sizes = widened(values.detach()).abs().nan_to_num(0, 0)
    return sizes.square().mean().sqrt().item() if sizes.numel() else 0


class Comparison:
    def __init__(self, tolerance: dict[str, list[float]], own: Callable[..., Any] | None) -> None:
        self.tolerance, self.own = tolerance, own

    def usual_size(self, name: str) -> float:
        """One case's values may be small only by cancellation, so others tell how large the terms are."""
        raise NotImplementedError

    def chosen_tolerance(self, dtype: torch.dtype) -> list[float] | None:
        is_inexact = dtype.is_floating_point or dtype.is_complex
        general = self.tolerance.get("any") if is_inexact else None
        return self.tolerance.get(str(dtype).removeprefix("torch.")) or general

    def far(self, got: Tensor, wanted: Tensor, scale: float, slack: float = 1, floor: float = 0) -> Tensor:
        """For floats. The absolute tolerance is a share of `scale`."""
        default = TOLERANCES.get(got.dtype, 0.13)
        floor = max(floor, default if slack > 1 else 0)  # a gradient is rounded, however exact the operator
        rtol, atol = (slack * max(t, floor) for t in self.chosen_tolerance(got.dtype) or (default, default))
        wide, atol = widened(got.detach()), atol * max(scale, torch.finfo(got.dtype).tiny)
        return ~torch.isclose(wide, wanted.detach().to(wide.dtype), rtol, atol, equal_nan=True)

    def wrong(self, name: str, got: Tensor, wanted: Tensor, slack: float = 1, floor: float = 0) -> Tensor:
        if got.dtype == torch.float4_e2m1fn_x2:  # which PyTorch cannot convert
            return got.view(torch.uint8) != wanted.view(torch.uint8)
        if not is_inexact(got):
            a, b, atol = got.long(), wanted.long(), (self.chosen_tolerance(got.dtype) or (0, 0))[1]
            return (a != b) & ((a.double() - b.double()).abs() > atol if atol >= 1 else True)
        # A long sum's error follows the size of its terms, not of a result that happens to be small.
        size = typical(wanted)
        wrong = self.far(got, wanted, size, slack, floor)
        is_telling = slack == 1 and not floor and got.numel() >= 16 and size > NOISE
        if is_telling or size >= 1 or not wrong.any():
            return wrong
        if torch.equal(wrong, self.far(got, wanted, 1, slack, floor)):
            return wrong
        return self.far(got, wanted, max(size, self.usual_size(name)), slack, floor)

    def difference(
        self, name: str, got: Any, wanted: Any, slack: float = 1, wrong: Tensor | None = None
    ) -> str | None:
        if isinstance(got, float) and isinstance(wanted, float | int | Tensor):
            got, wanted = torch.tensor(got), torch.as_tensor(wanted, dtype=torch.float64)
        if not isinstance(got, Tensor) or not isinstance(wanted, Tensor):
            is_equal = not tensors([got, wanted]) and got == wanted
            return None if is_equal else f"{name} is {got!r}, expected {wanted!r}"
        if got.shape != wanted.shape:
            return f"{name} has sizes {list(got.shape)}, expected {list(wanted.shape)}"
        wrong = self.wrong(name, got, wanted, slack) if wrong is None else wrong
        if not wrong.any():
            return None
        at = tuple(position(wrong))
        values = (
            (t.view(torch.uint8) if t.dtype == torch.float4_e2m1fn_x2 else t)[at].item()
            for t in (got, wanted)
        )
        a, b = (value if isinstance(value, int) else f"{value:.9g}" for value in values)
        return f"{name}{list(at)} is {a}, expected {b} ({int(wrong.sum())} of {wrong.numel()} differ)"

    def first_of_pairs(self, got: Outputs, wanted: Outputs, slack: float = 1) -> str | None:
        if len(got) != len(wanted):
            return f"there are {len(got)} results, expected {len(wanted)}"
        pairs = zip(got, wanted, strict=True)
        return next(filter(None, (self.difference(name, a, b, slack) for (name, a), (_, b) in pairs)), None)

    def first_difference(self, got: Outputs, wanted: Outputs, slack: float = 1) -> str | None:
        """Of all of a call's outputs, by the entry's `compare` if it has one."""
        if not self.own or len(got) != len(wanted):
            return self.first_of_pairs(got, wanted, slack)
        pairs = [
            (a.clone(), b.to(a.dtype, copy=True))
            if isinstance(a, Tensor) and isinstance(b, Tensor)
            else (a, b)
            for (_, a), (_, b) in zip(got, wanted, strict=True)
        ]
        try:
            verdict = self.own(*(pairs[0] if len(pairs) == 1 else zip(*pairs, strict=True)))
            return None if verdict is None or verdict else "its `compare` gave False"
        except Exception as error:
            return f"its `compare` raised {type(error).__name__}: {' '.join(str(error).split())}"

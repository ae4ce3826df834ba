"""The allocation of one layer's keys and values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule._capture import tracer
from ferrule._torch import private
from ferrule._torch.builtin import ops


class Storage(NamedTuple):
    dtype: torch.dtype | None = None  # None for the model's
    # What each channel of the keys and of the values is multiplied by before it is rounded to int8.
    balances: tuple[Tensor | None, Tensor | None] = (None, None)  # [heads, width]
    key_offsets: Tensor | None = None  # what the keys lose first, which is the same for every sequence

    def matches(self, other: Storage) -> bool:
        pairs = zip(self.balances, other.balances, strict=True)
        return self.dtype == other.dtype and all(
            a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs
        )


PLAIN = Storage()


class Int8Rows(NamedTuple):
    """Keys or values, as `quantized_attention` takes them, and what their channels were multiplied by."""

    rows: Tensor
    zero_points: Tensor
    scales: Tensor
    balance: Tensor | None


def unbalanced(rows: Tensor, balance: Tensor | None) -> Tensor:
    """Of [..., H, D], whose heads come in a group for each row of `balance`."""
    if balance is None:
        return rows
    groups = rows.reshape(*rows.shape[:-2], balance.shape[0], -1, rows.shape[-1])
    return (groups / balance[:, None]).view(rows.shape)


class KVBuffer:
    """Each head's rows lie together, and are seen as the operators take them. Unused rows are zero, since
    hooks such as detect_nonfinite read them too."""

    balances = PLAIN.balances

    def __init__(
        self,
        batch: int,
        capacity: int,
        heads: int,
        widths: tuple[int, int],
        storage: Storage,
        usual: torch.dtype,
    ) -> None:
        dtype, self.balances = storage.dtype or usual, storage.balances

        def allocate(width: int, dtype: torch.dtype) -> Tensor:
            # Not a view, so that `is_shared` need count no base.
            return torch.empty_permuted((batch, capacity, heads, width), (0, 2, 1, 3), dtype=dtype).zero_()

        self.batch, self.capacity, self.heads, self.widths, self.dtype = batch, capacity, heads, widths, dtype
        self.zero_points: Tensor | None = None
        self.scales: Tensor | None = None
        self.key_offsets: Tensor | None = None
        # Ordinary tensors can be written both inside and outside inference mode.
        with torch.inference_mode(False):
            self.keys, self.values = (allocate(width, dtype) for width in widths)
            if dtype == torch.int8:
                self.key_offsets = torch.zeros(1, heads, widths[0], dtype=torch.float32)
                if storage.key_offsets is not None and storage.key_offsets.shape == (heads, widths[0]):
                    self.key_offsets[:] = storage.key_offsets
                self.zero_points, self.scales = (
                    torch.zeros(2, batch, heads, capacity, dtype=kind).transpose(2, 3)
                    for kind in (torch.int8, torch.float32)
                )

    def is_shared(self) -> bool:
        """Whether a view that `read` gave is still held."""
        return self.dtype != torch.int8 and max(map(private.storage_users, (self.keys, self.values))) > 1

    def parts(self, half: int) -> list[Tensor]:
        """Of the keys (0) or the values (1), each [B, L, H, _]."""
        parameters = [t[half, ..., None] for t in (self.zero_points, self.scales) if t is not None]
        return [self.values if half else self.keys, *parameters]

    def all_parts(self) -> list[Tensor]:
        return self.parts(0) + self.parts(1)

    def state(self) -> list[tuple[Tensor, tuple[int, ...]]]:
        """Each tensor, with the order of its dimensions in memory."""
        rows: list[tuple[Tensor, tuple[int, ...]]] = [(self.keys, (0, 2, 1, 3)), (self.values, (0, 2, 1, 3))]
        if self.zero_points is None or self.scales is None or self.key_offsets is None:
            return rows
        return [
            *rows,
            (self.zero_points, (0, 1, 3, 2)),
            (self.scales, (0, 1, 3, 2)),
            (self.key_offsets, (0, 1, 2)),
            *((balance, (0, 1)) for balance in self.balances if balance is not None),
        ]

    def forms(self, batch: Any, capacity: Any, axis: int) -> list[tuple[tuple[Any, ...], int | Tensor]]:
        """For each tensor of `state`: its sizes in another buffer, and the axis along which that grows, which
        for the keys is `axis`. A constant stands for itself."""
        forms: list[tuple[tuple[Any, ...], int | Tensor]] = [
            ((batch, capacity, self.heads, w), axis) for w in self.widths
        ]
        if self.key_offsets is not None:
            forms += [((2, batch, capacity, self.heads), axis + 1)] * 2
            forms += [(tuple(t.shape), t) for t in (self.key_offsets, *self.balances) if t is not None]
        return forms

    def write(self, half: int, rows: Tensor, position: int) -> None:
        rows = (rows if self.dtype == torch.int8 else rows.to(self.dtype)).transpose(1, 2)
        if half == 0 and self.key_offsets is not None:
            rows = rows - self.key_offsets[:, None]
        for value, part in self.rounded(half, rows):
            ops.update_cache(value, part, position)

    def rounded(self, half: int, rows: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Pairs of what to write, and the part to write it in."""
        if (balance := self.balances[half]) is not None:
            rows = rows * balance
        new = ops.quantize_per_token(rows) if self.dtype == torch.int8 else [rows.to(self.dtype)]
        return zip(new, self.parts(half), strict=True)

    def read(self, half: int, begin: int, end: int, dtype: torch.dtype) -> Tensor:
        """A view, or for int8 a copy in `dtype`."""
        rows, *parameters = (part[:, begin:end] for part in self.parts(half))
        if self.key_offsets is None:
            return rows.transpose(1, 2)
        (zero_points, scales), balance = parameters, self.balances[half]
        real = rows.float().sub_(zero_points).mul_(scales)
        real = real if balance is None else real.div_(balance)
        real = (real if half else real.add_(self.key_offsets[:, None])).to(dtype).transpose(1, 2)
        if trace := tracer.current():
            trace.annotate(real, Int8Rows(rows, zero_points, scales, balance))
        return real

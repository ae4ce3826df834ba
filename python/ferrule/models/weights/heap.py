"""Gives freed memory back to the system, which malloc does not do between blocks that are still held."""

from __future__ import annotations

import ctypes

_TRIM_AFTER = 1 << 22  # weights


def trim() -> None:
    getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)


class Trimmer:
    def __init__(self) -> None:
        self._untrimmed = 0

    def has_read(self, weights: int) -> None:
        self._untrimmed += weights
        if self._untrimmed > _TRIM_AFTER:
            self._untrimmed = 0
            trim()

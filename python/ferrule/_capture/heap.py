"""Searches of Python's heap. The collector hides what `gc.freeze` has frozen, so each thaws it first."""

from __future__ import annotations

import gc
from typing import Any


def objects() -> list[Any]:
    gc.unfreeze()
    return gc.get_objects()


def holders(values: tuple[Any, ...]) -> list[Any]:
    gc.unfreeze()
    return [holder for holder in gc.get_referrers(*values) if holder is not values]

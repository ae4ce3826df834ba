"""Which CPU tier the kernels run on."""

from __future__ import annotations

import ctypes as c
import itertools

from ferrule._runtime.abi import context, lib


def cpu_tier() -> str:
    """The CPU tier that kernels run on."""
    tier = c.c_int()
    with context() as ctx:
        ctx.check(lib.fr_current_tier(ctx, c.byref(tier)), ValueError)
    return lib.fr_tier_name(tier).decode()


def cpu_tiers() -> list[str]:
    """The tiers that this processor can run, slowest first."""
    tiers = itertools.takewhile(lib.fr_tier_name, itertools.count())
    return [lib.fr_tier_name(tier).decode() for tier in tiers if lib.fr_tier_available(tier)]


def set_cpu_tier(cap: str | None) -> None:
    """Cap the tier for the whole process, in place of FERRULE_CPU_TIER. None lifts the cap."""
    with context() as ctx:
        ctx.check(lib.fr_cap_tier(ctx, (cap or "").encode()), ValueError)

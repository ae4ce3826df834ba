"""Which CPU tier the kernels run on."""

from __future__ import annotations

import ctypes as c
import itertools

from ferrule._runtime.abi import context, lib


def cpu_tier() -> str:
    """The CPU tier that kernels run on."""
    name = c.c_char_p()
    with context() as ctx:
        ctx.check(lib.fr_current_tier_name(ctx, c.byref(name)), ValueError)
    return (name.value or b"").decode()


def cpu_tiers(experimental: bool = False) -> list[str]:
    """The tiers that this processor can run, slowest first.

    experimental: also those that have never run on hardware, which only a cap that names them turns on.
    """
    names = (lib.fr_runnable_tier(index, experimental) for index in itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def set_cpu_tier(cap: str | None) -> None:
    """Cap the tier for the whole process, in place of FERRULE_CPU_TIER. None lifts the cap."""
    with context() as ctx:
        ctx.check(lib.fr_cap_tier(ctx, (cap or "").encode()), ValueError)

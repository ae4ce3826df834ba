"""What a device finds out too late, or cannot raise, for C to report it as Python expects."""

from __future__ import annotations

from typing import Any

import torch

from ferrule import _native, _relay, _values
from ferrule._native import lib


def synchronize() -> None:
    """Wait for the current CUDA device, and raise if a kernel has found an element that breaks its contract.

    Kernels that check elements on the device do not hold up their call. Without this, the next call raises.
    """
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    with _native.context() as ctx:
        ctx.check(lib.fr_check_reports(ctx))


def _allocate_again(device: Any, size: int) -> None:
    """PyTorch's C ABI loses the exception. Nothing has been freed yet, so asking again gets the same one."""
    try:
        torch.empty(size, dtype=torch.uint8, device=_values.decode_device(device.contents))
    except torch.OutOfMemoryError as error:
        _relay.hold(error.with_traceback(None), ": cannot ")
    except (RuntimeError, AssertionError):
        return  # no lack of memory, so the call's own message stands


_observer = _native.AllocationObserver(_allocate_again)


def relay_failed_allocations() -> None:
    lib.fr_torch_observe_allocations(_observer)

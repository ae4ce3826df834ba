"""What a device finds out too late, or cannot raise, for C to report it as Python expects."""

from __future__ import annotations

import torch

from ferrule._runtime import abi
from ferrule._runtime.abi import lib
from ferrule._torch import bridge, encoding


def synchronize() -> None:
    """Wait for the current CUDA device, and raise if a kernel has found an element that breaks its contract.

    Kernels that check elements on the device do not hold up their call. Without this, the next call raises.
    """
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    with bridge.context() as ctx:
        ctx.check(lib.fr_check_reports(ctx))


def _allocate_again(ctx: int, device: int, size: int) -> None:
    """PyTorch's C ABI loses the exception. Nothing has been freed yet, so asking again gets the same one."""
    try:
        torch.empty(size, dtype=torch.uint8, device=encoding.decode_device(abi.Device.from_address(device)))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError):
        return  # no lack of memory, so the call's own message stands


def relay_failed_allocations() -> None:
    bridge.lib.fr_python_observe_allocations(_allocate_again)

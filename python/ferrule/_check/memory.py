"""Bounds what a reference may allocate. One that is quadratic would otherwise take the whole machine's."""

from __future__ import annotations

import contextlib
import mmap
import os
import resource
import signal
from collections.abc import Iterator
from pathlib import Path

import torch

FOR_A_REFERENCE = 1 << 30
_FOR_A_THREAD = 16 << 20  # its stack and buffers, which its first loop may allocate


class TooLarge(BaseException):
    """The reference needs more. That is nobody's fault, so no check may take it for an error."""


def most_bytes() -> int:
    """For a case whose size the author has asked for."""
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE * 3 // 4


@contextlib.contextmanager
def briefly(seconds: float) -> Iterator[None]:
    """Raises TooLarge once the block's Python has used so much of the processor."""

    def stop(*_: object) -> None:
        raise TooLarge("the reference is slow")

    before = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@contextlib.contextmanager
def bounded(more: int) -> Iterator[None]:
    """Raises TooLarge if the block needs over `more` bytes, before it has touched them."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    held = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
    wanted = held + more + _FOR_A_THREAD * torch.get_num_threads()
    limit = wanted if before[0] == resource.RLIM_INFINITY else min(wanted, before[0])
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no class for a failed allocation on the CPU.
        is_lack = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_lack or "DefaultCPUAllocator" in str(error) or "bad_alloc" in str(error):
            raise TooLarge(f"the reference needs more than {more / 2**30:.0f} GiB") from None
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)

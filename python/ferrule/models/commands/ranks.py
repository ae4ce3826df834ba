"""A command under torchrun."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import distributed

from ferrule._run.terminal import is_under_torchrun


@contextlib.contextmanager
def ranks() -> Iterator[bool]:
    """Under torchrun, joins the other processes. Gives whether there are any."""
    if not is_under_torchrun():
        yield False
        return
    distributed.init_process_group("gloo")
    try:
        yield True
    finally:
        distributed.destroy_process_group()

"""A copy of a tensor's old value that torch.compile keeps for backward.

Before 2.15, PyTorch may drop a clone of a compiled function's input, and read the input in backward after it
was overwritten. For a view it does so silently. It cannot drop an operator that it does not know.
"""

from __future__ import annotations

import torch

from ferrule._torch import private

_DROPS_CLONES = torch.__version__ < "2.15"

_library = private.lasting_library("_ferrule_saved", "FRAGMENT")
_library.define("snapshot(Tensor x) -> Tensor")
_library.impl("snapshot", torch.clone, "CompositeExplicitAutograd")
torch.library.register_autograd("_ferrule_saved::snapshot", lambda _, grad: grad, lib=_library)


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    if _DROPS_CLONES and private.is_being_compiled(tensor):
        copy: torch.Tensor = torch.ops._ferrule_saved.snapshot(tensor)
        return copy
    return tensor.clone()

"""The names that a model pickled by 0.1.0 asks for, where they no longer are."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from ferrule.models import layers, packed
from ferrule.models.forward import CapturedForward


class FusedForward(CapturedForward):
    def __setstate__(self, state: dict[str, Any]) -> None:
        CapturedForward.__init__(self, state["model"])


def _normalize(norm: Any, hidden_states: Tensor) -> Any:
    return type(norm).forward(norm, hidden_states)


vars(layers).update(_save_weight=packed.save_weights, _load_weight=packed.load_weights)
for _name in ("fused", "plan"):
    sys.modules[f"ferrule.models.{_name}"] = sys.modules[__name__]

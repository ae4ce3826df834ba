"""executorch::, whose schemas hide a write and an alias so that torch.cond accepts them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ferrule._torch import inductor
from ferrule._torch.builtin import ops
from ferrule.compat.adapter import Adapter, Namespace

REAL_MODULE = "executorch.extension.llm.custom_ops.custom_ops"


def _update_cross_attn_cache(value: Tensor, cache: Tensor) -> Tensor:
    ops.update_cross_attn_cache(value, cache)
    return cache.clone()


def _lower_update(lowerings: Any, value: Any, cache: Any) -> Any:
    if inductor.has_other_uses(1):
        raise RuntimeError(
            "executorch::update_cross_attn_cache does not declare its write, so Inductor cannot keep it in "
            "order with the graph's other uses of that cache. Use only its result, or call "
            "ferrule.ops.update_cross_attn_cache."
        )
    aten = torch.ops.aten
    lowerings[aten.copy_.default](lowerings[aten.slice.Tensor](cache, 2, 0, value.get_size()[2]), value)
    return cache


NAMESPACE = Namespace(
    REAL_MODULE,
    [
        Adapter(
            "update_cross_attn_cache(Tensor value, Tensor cache) -> Tensor",
            _update_cross_attn_cache,
            lowering=_lower_update,
            writes_unmarked=True,
        ),
        Adapter(
            "alias(Tensor x, Tensor y) -> (Tensor, Tensor)",
            lambda x, y: ops.alias(x, y),
            lowering=lambda _, x, y: (x, y),
        ),
    ],
)

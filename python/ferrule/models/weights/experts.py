"""The experts implementation named "ferrule": packed weights, of which a token reads only a few."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers.integrations import moe

from ferrule._torch.builtin import ops
from ferrule._torch.private import module_tables, needs_grad
from ferrule.models import private
from ferrule.models.weights.layers import derived_class
from ferrule.models.weights.packed import Packable, PackedModule, PackedWeight, is_plain_parameter

NAME = "ferrule"
_SAME_RESULT = (None, NAME, "eager", "auto", "grouped_mm", "batched_mm")


class PackedExperts(PackedModule):
    facts: dict[str, tuple[Any, ...]]  # of each weight: its format, widths and dtype
    is_transposed: bool

    def packed_weight(self, name: str) -> PackedWeight:
        format, outputs, inputs, dtype = self.facts[name]
        data, scales = getattr(self, f"packed_{name}"), getattr(self, f"input_scales_{name}")
        return PackedWeight(data, format, scales, outputs, inputs, dtype, self.is_transposed)

    def hold(self, name: str, weight: PackedWeight) -> None:
        vars(self).setdefault("facts", {})[name] = weight.format, weight.outputs, weight.inputs, weight.dtype
        self.register_buffer(f"packed_{name}", weight.data, persistent=False)
        self.register_buffer(f"input_scales_{name}", weight.input_scales, persistent=False)
        private.set_experts(vars(self)["config"], NAME)

    def project(self, name: str, x: Tensor, experts: Tensor, routing: Tensor | None = None) -> Tensor:
        w, biases = self.packed_weight(name), getattr(self, f"{name}_bias") if self.has_bias else None
        return ops.grouped_linear(x, w.data, w.outputs, experts, biases, routing, w.format, w.input_scales)


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    is_packed = isinstance(module, PackedExperts) and all(map(module.runs_packed, _names(module)))
    if not is_packed or needs_grad((hidden_states, top_k_weights), {}):
        own: Any = next(f for kind in type(module).__mro__ if _dispatches(f := vars(kind).get("forward")))
        return own.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    experts: Any = module
    (first, second), (tokens, slots) = _names(experts), top_k_index.shape
    rows = experts.project(first, hidden_states[:, None], top_k_index).flatten(0, 1)
    rows = (private.apply_gate(experts, rows) if experts.has_gate else experts.act_fn(rows)).unflatten(
        0, (tokens, slots)
    )
    if not getattr(experts, "has_post_expert_norm", False):
        return experts.project(second, rows, top_k_index, top_k_weights)[:, 0]
    rows = private.apply_norm(
        experts, experts.project(second, rows, top_k_index).flatten(0, 1), top_k_index.flatten()
    )
    return (rows.unflatten(0, (tokens, slots)) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _dispatches(forward: Any) -> bool:
    return getattr(forward, "__globals__", None) is vars(moe)


def _can_pack(module: Any) -> bool:
    """Whether it is a layer of experts that leaves its arithmetic to the interface."""
    if not _dispatches(type(module).forward) or private.experts_of(module.config) not in _SAME_RESULT:
        return False
    weights: Any = map(module_tables(module)[1].get, _names(module))
    return not private.is_expert_parallel(module) and all(
        is_plain_parameter(w) and w.ndim == 3 and w.numel() for w in weights
    )


def packable_experts(modules: Iterable[Any]) -> list[Packable]:
    return [
        Packable([(module, derived_class(PackedExperts, module.__class__))], name, module.is_transposed)
        for module in filter(_can_pack, modules)
        for name in _names(module)
    ]


moe.ExpertsInterface.register(NAME, run_experts)

"""The experts implementation named "ferrule": packed weights, of which a token reads only a few."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from ferrule._torch import private
from ferrule._torch.builtin import ops
from ferrule.models.layers import FLOATS, derived_class
from ferrule.models.weight_view import WeightView, refuse_write

NAME = "ferrule"
_SAME_RESULT = (None, NAME, "eager", "auto", "grouped_mm", "batched_mm")


class PackedExperts(nn.Module):
    shapes: dict[str, torch.Size]  # of the original weights, the first and then the second
    weight_dtype: torch.dtype
    is_transposed: bool

    def packed(self, name: str) -> Tensor:
        return self.get_buffer(f"packed_{name}")

    def widths(self, name: str) -> tuple[int, ...]:
        """Of the outputs and the inputs."""
        return self.shapes[name][:0:-1] if self.is_transposed else self.shapes[name][1:]

    def unpack(self, name: str) -> Tensor:
        outputs, inputs = self.widths(name)
        rows = [
            ops.embedding(torch.arange(outputs), one, outputs, inputs, self.weight_dtype)
            for one in self.packed(name)
        ]
        return torch.stack([matrix.T for matrix in rows] if self.is_transposed else rows)

    def project(self, name: str, x: Tensor, experts: Tensor, routing: Tensor | None = None) -> Tensor:
        biases = getattr(self, f"{name}_bias") if self.has_bias else None
        return ops.grouped_linear(x, self.packed(name), self.widths(name)[0], experts, biases, routing)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("shapes", ()):
            return super().__getattr__(name)
        return WeightView.of_shape(self.shapes[name], self.weight_dtype, functools.partial(self.unpack, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("shapes", ()):
            super().__setattr__(name, value)
        elif value is not private.module_tables(self)[1][name]:  # load_state_dict assigns it the marker
            refuse_write()


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not isinstance(module, PackedExperts) or private.needs_grad((hidden_states, top_k_weights), {}):
        own: Any = next(f for kind in type(module).__mro__ if _dispatches(f := vars(kind).get("forward")))
        return own.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    experts: Any = module
    (first, second), (tokens, slots) = experts.shapes, top_k_index.shape
    rows = experts.project(first, hidden_states[:, None], top_k_index).flatten(0, 1)
    rows = (experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)).unflatten(
        0, (tokens, slots)
    )
    if not getattr(experts, "has_post_expert_norm", False):
        return experts.project(second, rows, top_k_index, top_k_weights)[:, 0]
    rows = experts._apply_post_expert_norm(
        experts.project(second, rows, top_k_index).flatten(0, 1), top_k_index.flatten()
    )
    return (rows.unflatten(0, (tokens, slots)) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _dispatches(forward: Any) -> bool:
    return getattr(forward, "__globals__", None) is vars(moe)


def _packed(weights: Tensor, transposed: bool, dtype: torch.dtype | None) -> Tensor:
    first, *rest = (weights.mT if transposed else weights).detach()
    one = ops.pack_weight(first, dtype)
    packed = one.expand(len(weights), *one.shape).contiguous()
    for place, matrix in zip(packed[1:], rest, strict=True):
        place.copy_(ops.pack_weight(matrix, dtype))
    return packed


def _save_weights(module: PackedExperts, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state.update({prefix + name: module.unpack(name) for name in module.shapes})


def _load_weights(module: PackedExperts, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name, shape in module.shapes.items():
        weights, errors, packed = state.get(prefix + name), rest[-1], module.packed(name)
        if weights is None:
            continue
        state[prefix + name] = private.module_tables(module)[1][name]
        if weights.shape != shape:
            errors.append(f"{prefix}{name} must be {list(shape)}, got {list(weights.shape)}")
        else:
            packed.copy_(_packed(weights.to(module.weight_dtype), module.is_transposed, packed.dtype))


def _weights_of(module: Any) -> dict[str, Tensor]:
    """Empty unless it is a layer of experts that leaves its arithmetic to the interface."""
    if not _dispatches(type(module).forward) or module.config._experts_implementation not in _SAME_RESULT:
        return {}
    names, own = (
        ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"),
        private.module_tables(module)[1],
    )
    fits = all(
        type(own.get(name)) is nn.Parameter
        and own[name].ndim == 3
        and own[name].numel()
        and own[name].dtype in FLOATS
        for name in names
    )
    return (
        {name: own[name] for name in names}
        if fits and not getattr(module, "_is_expert_parallel", False)
        else {}
    )


def pack_experts(modules: Iterable[Any], dtype: torch.dtype | None) -> None:
    for module in modules:
        weights = _weights_of(module)
        if not weights:
            continue
        for name, weight in weights.items():
            module.register_buffer(
                f"packed_{name}", _packed(weight, module.is_transposed, dtype), persistent=False
            )
            private.module_tables(module)[1][name] = nn.Parameter(weight.new_empty(0), False)
        vars(module).update(shapes={name: w.shape for name, w in weights.items()}, weight_dtype=weight.dtype)
        module.__class__ = derived_class(PackedExperts, module.__class__)
        module.config._experts_implementation = NAME
        module.register_state_dict_post_hook(_save_weights)
        module.register_load_state_dict_pre_hook(_load_weights)


moe.ExpertsInterface.register(NAME, run_experts)

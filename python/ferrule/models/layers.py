"""Linear and embedding layers with packed weights. Each is the original module, with its class changed."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ferrule._torch import private
from ferrule._torch.builtin import ops
from ferrule.models.method import own_method
from ferrule.models.weight_view import WeightView, refuse_write

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_OWN = {kind: own_method(kind, "forward") for kind in (nn.Linear, Conv1D, nn.Embedding)}


def is_patched(kind: Any) -> bool:
    return kind.forward is not _OWN[kind]


def _new_derived(bases: tuple[type, ...]) -> Any:
    return object.__new__(derived_class(*bases))


@functools.cache
def derived_class(*bases: type) -> type:
    """Pickle cannot find it by name, so it makes it again."""

    def reduce(module: nn.Module, protocol: int) -> Any:
        return _new_derived, (bases,), module.__getstate__()

    original = next(base for base in bases if base.__module__.partition(".")[0] != "ferrule")
    return type(original.__name__, bases, {"__reduce_ex__": reduce, "__module__": original.__module__})


class Packed(nn.Module):
    packed: Tensor
    outputs: int
    inputs: int
    dtype: torch.dtype  # of the original weight
    transposed = False

    def unpack(self) -> Tensor:
        rows = ops.embedding(torch.arange(self.outputs), self.packed, self.outputs, self.inputs, self.dtype)
        return rows.T.contiguous() if self.transposed else rows

    @property
    def weight(self) -> Tensor:
        shape = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return WeightView.of_shape(shape, self.dtype, self.unpack)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        refuse_write()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value is not private.module_tables(self)[1]["weight"]:  # load_state_dict assigns it the marker
            refuse_write()


class _Projection(Packed):
    bias: Any

    def forward(self, input: Tensor) -> Tensor:
        kind = Conv1D if self.transposed else nn.Linear
        if is_patched(kind):
            return kind.forward(self, input)  # type: ignore[arg-type]
        return ops.linear(input, self.packed, self.outputs, self.bias)


class PackedLinear(_Projection, nn.Linear):
    pass


class PackedConv1D(_Projection, Conv1D):  # type: ignore[misc]
    transposed = True


class PackedEmbedding(Packed, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if is_patched(nn.Embedding):
            return nn.Embedding.forward(self, input)
        return ops.embedding(input, self.packed, self.outputs, self.inputs, self.dtype)


_PACKED: dict[type, type[Packed]] = {
    nn.Linear: PackedLinear,
    Conv1D: PackedConv1D,
    nn.Embedding: PackedEmbedding,
}


def _packed_class(module: nn.Module) -> type | None:
    """An embedding's subclass keeps its own `forward`, if that looks its rows up through `super`."""
    kind: Any = type(module)
    if kind in _PACKED:
        return None if is_patched(kind) else _PACKED[kind]
    if kind.__bases__ != (nn.Embedding,) or is_patched(nn.Embedding):
        return None
    return (
        derived_class(kind, PackedEmbedding)
        if "super" in getattr(getattr(kind.forward, "__code__", None), "co_names", ())
        else None
    )


def _save_weight(layer: Packed, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state[prefix + "weight"] = layer.unpack()


def _load_weight(layer: Packed, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    weight, errors = state.get(prefix + "weight"), rest[-1]
    if weight is None:
        return
    state[prefix + "weight"] = private.module_tables(layer)[1]["weight"]
    if weight.shape != layer.weight.shape:
        errors.append(f"{prefix}weight must be {list(layer.weight.shape)}, got {list(weight.shape)}")
    else:
        layer.packed.copy_(_packed(weight.to(layer.dtype), layer.transposed, layer.packed.dtype))


def _packed(weight: Tensor, transposed: bool, dtype: torch.dtype | None) -> Tensor:
    return ops.pack_weight(weight.detach().T if transposed else weight.detach(), dtype)


def _can_pack(module: nn.Module, name: str, weight: Tensor) -> bool:
    return (
        name == "weight"
        and _packed_class(module) is not None
        and "forward" not in vars(module)
        and getattr(module, "max_norm", None) is None
        and type(weight) is nn.Parameter
        and weight.dtype in FLOATS
    )


def pack_layers(
    modules: Iterable[nn.Module], dtype: torch.dtype | None, tokens: Collection[nn.Module]
) -> None:
    """A tied weight is packed once, or not at all. An embedding that no linear layer shares gains nothing
    from packing but a smaller dtype, so of those only `tokens` is packed."""
    owners: dict[int, list[tuple[nn.Module, str]]] = collections.defaultdict(list)
    for module in modules:
        for name, parameter in module.named_parameters(recurse=False):
            owners[id(parameter)].append((module, name))
    for places in owners.values():
        weight, layers = getattr(*places[0]), [module for module, _ in places]
        transposed = {type(layer) is Conv1D for layer in layers}
        gains = any(not isinstance(m, nn.Embedding) or m in tokens for m in layers)
        if not gains or len(transposed) > 1 or not all(_can_pack(*place, weight) for place in places):
            continue
        packed = _packed(weight, True in transposed, dtype)
        outputs, inputs = weight.shape[::-1] if True in transposed else weight.shape
        # Among the parameters, an empty one stands for it: that is where other code looks for ties.
        marker = nn.Parameter(weight.new_empty(0), False)
        for layer in layers:
            private.module_tables(layer)[1]["weight"] = marker
            layer.__class__ = _packed_class(layer) or type(layer)
            vars(layer).update(outputs=outputs, inputs=inputs, dtype=weight.dtype)
            layer.register_buffer("packed", packed, persistent=False)
            layer.register_state_dict_post_hook(_save_weight)
            layer.register_load_state_dict_pre_hook(_load_weight)

"""Linear and embedding layers with packed weights. Each is the original module, with its class changed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import ferrule

_METADATA = {"__get__", "size", "dim", "numel", "nelement", "element_size", "is_floating_point", "__len__"}
_METADATA |= {"is_complex", "__hash__", "requires_grad_"}
_WRITERS = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def _refuse_write() -> NoReturn:
    raise RuntimeError("a packed weight cannot be changed; change the model before ferrule.accelerate")


class WeightView(Tensor):
    """What `layer.weight` gives. Its shape and dtype are free to read, and any other use unpacks a copy."""

    layer: Packed

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        attribute = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        if attribute in ("data", "detach"):
            return args[0]
        if name in _METADATA and attribute not in ("T", "mT", "H", "mH", "real"):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        written = kwargs.get("out", (args[0] if args else kwargs.get("tensor")) if writes else None)
        if isinstance(written, cls):
            _refuse_write()
        # A write to an inference tensor raises, where one to an ordinary copy would be lost in silence.
        with torch.inference_mode():
            args, kwargs = _unpacked(args), {key: _unpacked(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _unpacked(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unpacked, value))
    return value.layer.unpack() if isinstance(value, WeightView) else value


class Packed(nn.Module):
    packed: Tensor
    outputs: int
    inputs: int
    dtype: torch.dtype  # of the original weight
    transposed = False

    def unpack(self) -> Tensor:
        rows = ferrule.ops.embedding(
            torch.arange(self.outputs), self.packed, self.outputs, self.inputs, self.dtype
        )
        return rows.T.contiguous() if self.transposed else rows

    @property
    def weight(self) -> Tensor:
        shape = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        view = torch.full((), torch.nan, dtype=self.dtype).expand(shape).as_subclass(WeightView)
        view.layer = self
        return view

    @weight.setter
    def weight(self, value: Tensor) -> None:
        _refuse_write()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assigning a Parameter comes here, and not to the setter."""
        if name == "weight":
            _refuse_write()
        super().register_parameter(name, param)


class _Projection(Packed):
    bias: Any

    def forward(self, x: Tensor) -> Tensor:
        return ferrule.ops.linear(x, self.packed, self.outputs, self.bias)


class PackedLinear(_Projection, nn.Linear):
    pass


class PackedConv1D(_Projection, Conv1D):  # type: ignore[misc]
    transposed = True


class PackedEmbedding(Packed, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return ferrule.ops.embedding(input, self.packed, self.outputs, self.inputs, self.dtype)


_PACKED: dict[type, type[Packed]] = {
    nn.Linear: PackedLinear,
    Conv1D: PackedConv1D,
    nn.Embedding: PackedEmbedding,
}


def _save_weight(layer: Packed, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state[prefix + "weight"] = layer.unpack()


def _load_weight(layer: Packed, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    _, _, missing, _, errors = rest
    weight = state.pop(prefix + "weight", None)
    if weight is None:
        missing.append(prefix + "weight")
    elif weight.shape != layer.weight.shape:
        errors.append(f"{prefix}weight must be {list(layer.weight.shape)}, got {list(weight.shape)}")
    else:
        layer.packed.copy_(_packed(weight.to(layer.dtype), layer.transposed, layer.packed.dtype))


def _packed(weight: Tensor, transposed: bool, dtype: torch.dtype | None) -> Tensor:
    return ferrule.ops.pack_weight(weight.detach().T if transposed else weight.detach(), dtype)


def _can_pack(module: nn.Module, name: str, weight: Tensor) -> bool:
    return (
        name == "weight"
        and type(module) in _PACKED
        and "forward" not in vars(module)
        and getattr(module, "max_norm", None) is None
        and type(weight) is nn.Parameter
        and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
    )


def pack_layers(modules: Iterable[nn.Module], dtype: torch.dtype | None, tokens: nn.Module | None) -> None:
    """A tied weight is packed once, or not at all. An embedding that no linear layer shares gains nothing
    from packing but a smaller dtype, so of those only `tokens` is packed."""
    owners: dict[int, list[tuple[nn.Module, str]]] = collections.defaultdict(list)
    for module in modules:
        for name, parameter in module.named_parameters(recurse=False):
            owners[id(parameter)].append((module, name))
    for places in owners.values():
        weight, layers = getattr(*places[0]), [module for module, _ in places]
        transposed = {type(layer) is Conv1D for layer in layers}
        gains = any(type(m) is not nn.Embedding or m is tokens for m in layers)
        if not gains or len(transposed) > 1 or not all(_can_pack(*place, weight) for place in places):
            continue
        packed = _packed(weight, True in transposed, dtype)
        outputs, inputs = weight.shape[::-1] if True in transposed else weight.shape
        for layer in layers:
            del layer.weight
            layer.__class__ = _PACKED[type(layer)]
            vars(layer).update(outputs=outputs, inputs=inputs, dtype=weight.dtype)
            layer.register_buffer("packed", packed, persistent=False)
            layer.register_state_dict_post_hook(_save_weight)
            layer.register_load_state_dict_pre_hook(_load_weight)

"""Checkpoints of GPTQ, AWQ and compressed-tensors, in which a value is (level - zero) * scale."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ferrule._torch.builtin import ops
from ferrule.models.weights import formats
from ferrule.models.weights.deferred import Stored, deferred

_ALL = slice(None)
_LAST_THAT_BORROWS = (7, 7)  # of the releases of GPTQModel whose source was read
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def _nibbles(words: Tensor) -> Tensor:
    """Of the last dimension, lowest first."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


@dataclasses.dataclass
class _Matrix:
    levels: Callable[[slice], Tensor]  # some outputs of [outputs, inputs], and what pads the inputs
    zeros: Callable[[], Tensor]  # [outputs, groups], and what pads the outputs
    scales: Tensor
    groups: Tensor  # of each input

    def _terms(self, rows: slice, groups: Tensor) -> tuple[Tensor, Tensor]:
        scales = self.scales[rows].float()
        return scales[:, groups], (-scales * self.zeros()[: len(self.scales)][rows])[:, groups]

    def read(self) -> Tensor:
        scales, minimums = self._terms(_ALL, self.groups)
        return minimums.addcmul_(scales, self.levels(_ALL)[:, : len(self.groups)])

    def pack(self, rows: slice, columns: slice) -> Stored:
        """In float32, if no format has its groups."""
        groups, order = self.groups[columns].sort(stable=True)
        is_in_order = torch.equal(groups, self.groups[columns])
        for format in formats.AFFINE:
            size = formats.span(format)
            if torch.equal(groups[::size].repeat_interleave(size)[: len(groups)], groups):
                levels = self.levels(rows)[:, columns]
                data = ops.pack_levels(
                    levels if is_in_order else levels[:, order], *self._terms(rows, groups[::size]), format
                )
                return Stored(data, format, None, None if is_in_order else order.int())
        return Stored(ops.pack_weight(self.read()[rows, columns], torch.float32), "float32")


class _Layer:
    def __init__(self, name: str, tensors: dict[str, Tensor], config: Mapping[str, Any]) -> None:
        self.name, self.tensors, self.config = name, tensors, config

    def take(self, part: str, *shape: int | None, is_float: bool = False) -> Tensor:
        key = f"{self.name}.{part}"
        if key not in self.tensors:
            raise ValueError(f"{key} is missing")
        tensor = self.tensors.pop(key)
        dtypes = (
            (torch.float32, torch.float16, torch.bfloat16)
            if is_float
            else (torch.int32, torch.int64)[: 1 + (len(shape) == 1)]
        )
        fits = tensor.ndim == len(shape) and all(
            size in (None, got) and got for size, got in zip(shape, tensor.shape, strict=True)
        )
        if tensor.dtype not in dtypes or not fits:
            wanted = ", ".join(str(size or "any") for size in shape)
            raise ValueError(f"{key} must be {dtypes[0]} [{wanted}], got {tensor.dtype} {list(tensor.shape)}")
        return tensor

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def groups(self, part: str, inputs: int, count: int) -> Tensor:
        if not self.has(part):
            size = self.config.get("group_size") if inputs % count else inputs // count
            if not (type(size) is int and size > 0 and -(-inputs // size) == count):
                raise ValueError(f"{self.name} has {count} groups, which do not divide its {inputs} inputs")
            return torch.arange(inputs) // size
        groups = self.take(part, inputs).long()
        if not 0 <= groups.min() <= groups.max() < count:
            raise ValueError(
                f"{self.name}.{part} must be from 0 to {count - 1}, got {groups.min()} to {groups.max()}"
            )
        return groups


def _borrows(config: Mapping[str, Any]) -> bool:
    """Whether the writer is known to have taken its ones from a whole word at once."""
    writers = re.findall(r"gptqmodel:(\d+)\.(\d+)", str(config.get("meta")).lower())
    return any((int(major), int(minor)) <= _LAST_THAT_BORROWS for major, minor in writers)


def _gptq_zeros(layer: _Layer, words: Tensor, outputs: int) -> Callable[[], Tensor]:
    """Version 1 stores each zero less one, and its writers disagree on what a 0 does to its neighbour."""
    config, stored = layer.config, _nibbles(words)[:, :outputs]
    is_symmetric = config.get("sym") is not False and any(bool((stored == n).all()) for n in (7, 8))
    if is_symmetric:  # whichever version it claims to be
        return lambda: torch.tensor(8).expand(outputs, len(words))
    if (config.get("checkpoint_format") or config.get("format")) == "gptq_v2":
        return lambda: _nibbles(words).T
    has_neighbour = torch.arange(outputs - 1) % 8 < 7
    if not _borrows(config) and (stored[:, :-1][:, has_neighbour] == 15).any():
        raise ValueError(
            f"{layer.name} has a zero point of 0, which the writers of GPTQ's version 1 store in "
            "different ways; quantise it as gptq_v2"
        )
    return lambda: _nibbles(words + 0x11111111).T


def _gptq(layer: _Layer) -> _Matrix:
    words = layer.take("qweight", None, None)
    scales = layer.take("scales", None, words.shape[1], is_float=True)
    zeros = _gptq_zeros(layer, layer.take("qzeros", len(scales), -(-words.shape[1] // 8)), words.shape[1])
    groups = layer.groups("g_idx", 8 * len(words), len(scales))
    return _Matrix(lambda rows: _nibbles(words.T[rows]), zeros, scales.T, groups)


def _awq(layer: _Layer) -> _Matrix:
    def in_order(words: Tensor) -> Tensor:
        return _nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

    words = layer.take("qweight", None, None)
    scales = layer.take("scales", None, 8 * words.shape[1], is_float=True)
    zeros = layer.take("qzeros", len(scales), words.shape[1])
    groups = layer.groups("g_idx", len(words), len(scales))
    return _Matrix(lambda rows: in_order(words)[rows], lambda: in_order(zeros), scales.T, groups)


def _compressed(layer: _Layer) -> _Matrix:
    outputs, inputs = layer.take("weight_shape", 2).tolist()
    words = layer.take("weight_packed", outputs, -(-inputs // 8))
    scales = layer.take("weight_scale", outputs, None, is_float=True)
    count = scales.shape[1]
    zeros = (
        layer.take("weight_zero_point", -(-outputs // 8), count) if layer.has("weight_zero_point") else None
    )
    if zeros is None and layer.config["symmetric"] == {False}:
        raise ValueError(f"{layer.name}.weight_zero_point is missing")
    return _Matrix(
        lambda rows: _nibbles(words[rows]),
        lambda: torch.tensor(8).expand(scales.shape) if zeros is None else _nibbles(zeros.T).T,
        scales,
        layer.groups("weight_g_idx", inputs, count),
    )


def require(config: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    for key, choices in allowed.items():
        value = config.get(key)
        if (value.lower() if isinstance(value, str) else value or None) not in choices:
            wanted = " or ".join(repr(choice) for choice in choices if choice is not None) or "absent"
            raise ValueError(f"its quantization_config's {key} must be {wanted}, got {str(value)[:80]}")


def _check(config: dict[str, Any]) -> tuple[str, Callable[[_Layer], _Matrix]]:
    """Gives the tensor that marks a layer, and its reader."""
    require(config, quant_method=("gptq", "awq", "compressed-tensors"))
    if config["quant_method"].lower() == "gptq":
        versions = None, "gptq", "gptq_v2"
        require(config, bits=(4,), checkpoint_format=versions, format=versions, pack_dtype=(None, "int32"))
        require(config, rotation=(None,), adapter=(None,), is_marlin_format=(None,))
        return "qweight", _gptq
    if config["quant_method"].lower() == "awq":
        require(config, bits=(None, 4), w_bit=(None, 4), version=(None, "gemm"), format=(None, "gemm"))
        return "qweight", _awq
    require(config, format=("pack-quantized",), kv_cache_scheme=(None,), transform_config=(None,))
    require(config.get("sparsity_config") or {}, format=(None, "dense"))
    groups = (config.get("config_groups") or {}).values()
    for group in groups:
        require(group, input_activations=(None,), output_activations=(None,), format=(None, "pack-quantized"))
        require(
            group.get("weights") or {}, num_bits=(4,), type=(None, "int"), strategy=(None, "group", "channel")
        )
        config["group_size"] = group["weights"].get("group_size")
    config["symmetric"] = {group["weights"].get("symmetric", True) for group in groups}
    return "weight_packed", _compressed


def as_weights(checkpoint: str, tensors: dict[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors of each quantised layer become its `weight`."""
    try:
        marker, read = _check(config := dict(config))
        names = [key.removesuffix(f".{marker}") for key in tensors if key.endswith(f".{marker}")]
        if not names:
            raise ValueError(f"its config says {config['quant_method']}, but no tensor is a {marker}")
        for name in names:
            if f"{name}.weight" in tensors:
                raise ValueError(f"it has both {name}.weight and {name}.{marker}")
            matrix = read(_Layer(name, tensors, config))
            shape = len(matrix.scales), len(matrix.groups)
            tensors[f"{name}.weight"] = deferred(shape, torch.float32, matrix.read, matrix.pack)
        layers = set(names)
        for key in tensors:
            name, _, part = key.rpartition(".")
            if (name in layers and part not in ("weight", "bias")) or re.search(r"\.act\w*\.scales$", key):
                raise ValueError(f"it has {key}, which Ferrule cannot honour")
    except ValueError as error:
        raise ValueError(f"from_pretrained: {checkpoint} cannot be loaded, since {error}") from None
    return tensors

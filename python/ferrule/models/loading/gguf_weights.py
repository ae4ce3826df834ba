"""A GGUF file's tensors, as the weights of a transformers model."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gguf
import torch
from torch import Tensor

from ferrule._torch.builtin import ops
from ferrule.models.loading.gguf_file import Entry
from ferrule.models.loading.gguf_names import FUSED, Change, layout_of
from ferrule.models.weights.deferred import Stored, deferred
from ferrule.models.weights.formats import OF_GGUF, PANEL, of_dtype

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_WEIGHTS_AT_ONCE = 1 << 20
_ALL = slice(None)

Shape = tuple[int, ...]


def values_of(blocks: Tensor, kind: Any) -> Tensor:
    if kind.name in FLOATS:
        return blocks.flatten(-2).view(FLOATS[kind.name])
    return torch.from_numpy(gguf.dequantize(blocks.flatten(-2).numpy(), kind))


def _taken(tensor: Tensor, dim: int, order: Tensor | None) -> Tensor:
    return tensor if order is None else tensor.index_select(dim, order)


@dataclasses.dataclass
class _Matrix:
    parts: Sequence[tuple[Tensor, Any]]  # the blocks and the type of some rows
    rows: Tensor | None  # where the parts have each
    columns: Tensor | None

    def read(self) -> Tensor:
        parts = [values_of(*part) for part in self.parts]
        return _taken(_taken(torch.cat(parts) if parts[1:] else parts[0], 0, self.rows), 1, self.columns)

    def pack(self, rows: slice, columns: slice) -> Stored | None:
        (blocks, kind), *others = self.parts
        if any(other != kind for _, other in others):
            return None
        blocks = torch.cat([own for own, _ in self.parts]) if others else blocks
        blocks, width = blocks[rows if self.rows is None else self.rows[rows]], gguf.GGML_QUANT_SIZES[kind][0]
        if format := OF_GGUF.get(kind.name):
            if self.columns is None and not columns.start % width and not columns.stop % width:
                return Stored(
                    ops.pack_blocks(blocks[:, columns.start // width : columns.stop // width], format), format
                )
            if self.columns is not None and (
                stored := _reordered(blocks, self.columns[columns], width, format)
            ):
                return stored
        step, data = max(_WEIGHTS_AT_ONCE // (PANEL * blocks.shape[1] * width), 1), None
        for first in range(0, len(blocks), step * PANEL):
            values = _taken(values_of(blocks[first : first + step * PANEL], kind), 1, self.columns)
            part = ops.pack_weight(values[:, columns], FLOATS.get(kind.name, torch.int8))
            data = part.new_empty(-(-len(blocks) // PANEL), *part.shape[1:]) if data is None else data
            data[first // PANEL :][:step] = part
        assert data is not None
        return Stored(data, of_dtype(data.dtype))


def _reordered(blocks: Tensor, places: Tensor, width: int, format: str) -> Stored | None:
    """The columns at `places`, if they fill whole blocks. If their order cuts one, the inputs move."""
    for own, order in ((places, None), places.sort()):
        chosen = own[::width] // width
        if torch.equal(own, (chosen[:, None] * width + torch.arange(width)).flatten()):
            return Stored(
                ops.pack_blocks(blocks[:, chosen], format),
                format,
                None,
                None if order is None else order.int(),
            )
    return None


def _row_dim(name: str) -> int:
    return -1 if name.endswith(".bias") else -2


def _parts_of(name: str) -> list[str]:
    found = re.fullmatch(r"(blk\.\d+\.)(\w+)(\.weight|\.bias)", name)
    return [found[1] + part + found[3] for part in FUSED.get(found[2], ())] if found else []


def _with_rows(name: str, shape: Shape, rows: int) -> Shape:
    dim = len(shape) + _row_dim(name)
    return (*shape[:dim], rows, *shape[dim + 1 :])


def _check_shape(name: str, entry: Entry, shape: Shape) -> None:
    """Dimensions of 1 come and go, and a vector may be cut into groups."""
    wanted, stored = ([size for size in own if size != 1] for own in (shape, entry.shape))
    if wanted != stored and wanted != [math.prod(stored)]:
        raise ValueError(f"its metadata makes {name} {list(shape)}, but that is {list(entry.shape)}")


def _split(entries: dict[str, Entry], shapes: Mapping[str, Shape]) -> None:
    """Puts its parts in place of each tensor that the model has in parts."""
    for name in entries.keys() - shapes.keys():
        parts = _parts_of(name)
        if parts and all(part in shapes and part not in entries for part in parts):
            entry, rows = entries.pop(name), [shapes[part][_row_dim(name)] for part in parts]
            if entry.shape != (shape := _with_rows(name, shapes[parts[0]], sum(rows))):
                raise ValueError(f"its metadata makes {name} {list(shape)}, but that is {list(entry.shape)}")
            if name.endswith(".bias"):  # whose blocks lie along the rows
                values = values_of(entry.blocks, entry.type).float()
                entry = Entry(gguf.GGMLQuantizationType.F32, shape, values[..., None].view(torch.uint8))
            for part, blocks in zip(parts, entry.blocks.split(rows, _row_dim(name) - 1), strict=True):
                entries[part] = Entry(entry.type, shapes[part], blocks)


def _take(entries: dict[str, Entry], name: str, shape: Shape) -> list[Entry]:
    """The tensor, or the equal parts that make it."""
    names = [name]
    if name not in entries and len(parts := _parts_of(name)) == 2:
        names, shape = parts, _with_rows(name, shape, shape[_row_dim(name)] // 2)
    for own in names:
        if own not in entries:
            raise ValueError(f"it lacks {own}")
        _check_shape(own, entries[own], shape)
    return [entries.pop(own) for own in names]


def _order(order: Any, config: Any, count: int) -> Tensor | None:
    places = order(config, count) if order else None
    return None if places is None or torch.equal(places, torch.arange(count)) else places


def _tensor(name: str, parts: Sequence[Entry], shape: Shape, change: Change, config: Any) -> Tensor:
    if len(shape) == 1 or name.endswith(".bias") or any(len(part.shape) != len(shape) for part in parts):
        dim = -1 if name.endswith(".bias") else 0
        values = torch.cat([values_of(part.blocks, part.type).float() for part in parts], dim).view(shape)
        values = _taken(values, dim, _order(change.rows, config, shape[dim]))
        return change.values(values) if change.values else values
    orders = _order(change.rows, config, shape[-2]), _order(change.columns, config, shape[-1])
    is_plain = all(part.type.name == "F32" for part in parts)

    def matrix(index: Any) -> Tensor:
        own = _Matrix([(part.blocks[index], part.type) for part in parts], *orders)
        return deferred(shape[-2:], torch.float32, own.read, None if is_plain else own.pack)

    return torch.stack([*map(matrix, range(shape[0]))]) if len(shape) == 3 else matrix(_ALL)


def weights_of(stored: Mapping[str, Entry], architecture: str, skeleton: Any) -> dict[str, Tensor]:
    """`skeleton` is the model, on the meta device."""
    config, entries, state = skeleton.config, dict(stored), skeleton.state_dict()
    layout = layout_of(architecture, config)
    own = dict(skeleton.named_parameters()) | {
        name: t for name, t in skeleton.named_buffers() if name in state
    }
    names = {key: layout.name(key) for key in own}
    changes = {name: layout.change(name) for name in names.values()}
    shapes = {
        name: tuple((own[key].mT if changes[name].is_transposed else own[key]).shape)
        for key, name in names.items()
    }
    _split(entries, shapes)
    tensors = {}
    for key, name in names.items():
        tensor = _tensor(name, _take(entries, name, shapes[name]), shapes[name], changes[name], config)
        tensors[key] = tensor.mT if changes[name].is_transposed else tensor
    for name in sorted(entries):
        found = re.fullmatch(r"blk\.(\d{1,9})\.(.*)", name)
        if not (found and layout.is_idle(config, int(found[1]), found[2])):
            raise ValueError(f"it has {name[:60]}, which Ferrule cannot honour")
    return tensors

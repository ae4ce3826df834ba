"""The GGUF container. The gguf package's reader trusts every count in a file, and takes seconds over a
vocabulary."""

from __future__ import annotations

import collections
import itertools
import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

_VERSIONS = (2, 3)
_MOST_KEYS, _MOST_TENSORS, _MOST_ITEMS, _MOST_TEXT, _MOST_RANK = 1 << 14, 1 << 17, 1 << 22, 1 << 26, 4
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_TEXT, _ARRAY = 8, 9


class Entry(NamedTuple):
    type: Any  # a GGMLQuantizationType
    shape: tuple[int, ...]
    blocks: Tensor  # uint8 [*shape[:-1], blocks, bytes], mapped


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.data, self.at = data, 0

    def skip(self, size: int) -> int:
        if self.at + size > len(self.data):
            raise ValueError(
                f"it is truncated or damaged: its header goes past the end, at byte {len(self.data)}"
            )
        self.at += size
        return self.at - size

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self.skip(struct.calcsize(code)))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise ValueError(f"it is damaged: byte {self.at} counts {count} {what}, and the limit is {most}")
        return int(count)

    def text(self) -> str:
        return str(
            self.data[self.skip(self.count("bytes of text", _MOST_TEXT)) : self.at], "utf-8", "replace"
        )

    def value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _TEXT:
            return self.text()
        if kind != _ARRAY or (kind := self.number("I")) not in (*_NUMBERS, _TEXT):
            raise ValueError(f"it is damaged or too new: byte {self.at} has a value of type {kind}")
        count = self.count("items", _MOST_ITEMS)
        if kind == _TEXT:
            return [self.text() for _ in range(count)]
        code = f"<{count}{_NUMBERS[kind]}"
        return [*struct.unpack_from(code, self.data, self.skip(struct.calcsize(code)))]


def _entry(name: str, shape: tuple[int, ...], number: int, data: Tensor, offset: int) -> Entry:
    if number not in set(gguf.GGMLQuantizationType):
        raise ValueError(f"it is damaged or too new: {name} has the unknown type {number}")
    kind = gguf.GGMLQuantizationType(number)
    width, size = gguf.GGML_QUANT_SIZES[kind]
    if not shape or 0 in shape or shape[-1] % width or offset % 4:
        raise ValueError(f"it is damaged: {name} is {kind.name} {list(shape)} at byte {offset}")
    end = offset + math.prod(shape) // width * size
    if end > len(data):
        raise ValueError(
            f"it is truncated or damaged: {name} ends at byte {end}, but the file has {len(data)}"
        )
    return Entry(kind, shape, data[offset:end].view(*shape[:-1], -1, size))


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    with path.open("rb") as file:
        start = file.read(4)
    if start != b"GGUF":
        raise ValueError(
            f"a file must be GGUF, but it starts with {start!r}; for another checkpoint, name its folder"
        )
    data = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
    reader = _Reader(data.numpy().data)
    reader.skip(4)
    if (version := reader.number("I")) not in _VERSIONS:
        raise ValueError(
            "it is big-endian"
            if version and not version & 0xFFFF
            else f"its GGUF version must be 2 or 3, got {version}"
        )
    tensors, keys = reader.count("tensors", _MOST_TENSORS), reader.count("keys", _MOST_KEYS)
    pairs = [(reader.text(), reader.value(reader.number("I"))) for _ in range(keys)]
    table = [
        (
            reader.text(),
            [reader.number("Q") for _ in range(reader.count("dimensions", _MOST_RANK, "I"))],
            reader.number("I"),
            reader.number("Q"),
        )
        for _ in range(tensors)
    ]
    for rows in (pairs, table):
        for name, count in collections.Counter(row[0] for row in rows).most_common(1):
            if count > 1:
                raise ValueError(f"it is damaged: it has {name[:60]} {count} times")
    metadata = dict(pairs)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0:
        raise ValueError(f"it is damaged: general.alignment is {alignment!r}")
    first = reader.at + -reader.at % alignment
    entries = {
        name: _entry(name, tuple(sizes[::-1]), kind, data, first + offset)
        for name, sizes, kind, offset in table
    }
    places = sorted(
        (entry.blocks.storage_offset(), entry.blocks.numel(), name) for name, entry in entries.items()
    )
    for (begin, size, name), (following, _, other) in itertools.pairwise(places):
        if not 0 <= following - begin - size < alignment:
            raise ValueError(f"it is damaged: {other} does not start where {name} ends")
    return metadata, entries


def read(name: str, find: Callable[[str], Path]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata and the tensors of a file, or of all the parts of which it is one."""
    metadata, entries = _read_part(find(name))
    if (count := metadata.get("split.count", 1)) in (0, 1):
        return metadata, entries
    if not (found := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)) or int(found[2]) != count:
        raise ValueError(f"it is one of {count!s:.20} parts, so its name must end like -00001-of-00002.gguf")
    parts = [_read_part(find(f"{found[1]}-{n:05}-of-{found[2]}.gguf")) for n in range(1, count + 1)]
    metadata, entries = parts[0][0], {name: entry for _, own in parts for name, entry in own.items()}
    counts = [sum(len(own) for _, own in parts), *(own.get("split.tensors.count") for own, _ in parts)]
    if any(own != len(entries) for own in counts):
        raise ValueError("its parts are not all of one model")
    return metadata, entries

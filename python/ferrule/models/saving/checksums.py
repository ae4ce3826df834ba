"""The checksums of a saved model: one of each tensor's bytes, and one that ties all its files together."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

KEY = "ferrule_crc32"


def bytes_of(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy() if tensor.numel() else b""


def of_tensors(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return dict(zip(tensors, pool.map(lambda t: zlib.crc32(bytes_of(t)), tensors.values()), strict=True))


def of_whole(tensors: Mapping[str, Tensor], sums: Mapping[str, int], facts: Mapping[str, Any]) -> int:
    rows = {name: [str(t.dtype), list(t.shape), sums[name], facts.get(name)] for name, t in tensors.items()}
    return zlib.crc32(json.dumps(rows, sort_keys=True, separators=(",", ":")).encode())


def verify(stored: Mapping[str, Any], tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
    """`stored` has each file's checksums, which are empty if 0.2.0 wrote it."""
    if not any(stored.values()):
        return
    sums = of_tensors(tensors)
    for path, own in stored.items():
        for name, wanted in own.get("tensors", {}).items():
            if name not in sums:
                raise ValueError(f"{path} is damaged: it lacks the tensor {name}")
            if sums[name] != wanted:
                raise ValueError(f"{path} is damaged: {name} does not match its checksum")
    whole = of_whole(tensors, sums, facts)
    for path, own in stored.items():
        if own.get("whole") != whole:
            raise ValueError(
                f"{path} does not match the checkpoint's checksum: a header is damaged, or the files come "
                "from different saves"
            )

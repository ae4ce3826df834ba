"""Writes the checkpoint, the libraries and the image, which says where each of its weights lies."""

from __future__ import annotations

import hashlib
import json
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ferrule._build.folders import shared_libraries
from ferrule._build.paths import builtin_library
from ferrule._capture.export import Functions, NotExportable
from ferrule._capture.image import Image
from ferrule._runtime import exported
from ferrule._torch.operator import Operator
from ferrule.models import saving
from ferrule.models.saving import checksums


def _span(tensor: Tensor) -> Tensor:
    """All the memory that its strides reach."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((reach + 1 if tensor.numel() else 0,), (1,))


class _Weights:
    def __init__(self, image: Image, saved: Iterable[saving.Place]) -> None:
        self.image = image
        self.saved = {(p.tensor.data_ptr(), p.tensor.nbytes): p for p in saved if p.tensor.is_contiguous()}
        self.constants: dict[str, Tensor] = {}  # such as rotary frequencies, by their contents
        self.numbers: dict[str, int] = {}
        self.order: dict[str, saving.Place | None] = {}

    def row(self, tensor: Tensor) -> int:
        span = _span(tensor)
        place = self.saved.get((span.data_ptr(), span.nbytes))
        digest = "" if place else hashlib.sha256(checksums.bytes_of(span)).hexdigest()[:32]
        name = place.name if place else f"constant {digest} of {span.dtype}"
        if not place:
            self.constants[name] = span
        self.order.setdefault(name, place)
        return self.numbers.setdefault(name, len(self.numbers))

    def finish(self, folder: Path) -> None:
        path = folder / exported.CONSTANTS
        constants = (
            {place.name: place for place in saving.write_tensors(path, self.constants)}
            if self.constants
            else {}
        )
        for name, saved in self.order.items():
            place = saved or constants[name]
            self.image.add(
                "weights",
                name=name,
                file=place.file,
                offset=place.offset,
                bytes=place.tensor.nbytes,
                crc=place.crc,
            )


def _copy_library(image: Image, source: Path, folder: Path, digest: bytes) -> None:
    """The loader knows a library by its path, so each build has one of its own."""
    (own,) = source.glob("lib*_ops.so")
    if hashlib.sha256(own.read_bytes()).digest() != digest:
        raise NotExportable(f"{own} has been built again since it was loaded; load it again")
    description = json.loads((source / "library.json").read_bytes())
    name = description.get("namespace", description["name"])
    place = Path(exported.LIBRARIES, f"{name}-{digest.hex()[:16]}")
    (folder / place).mkdir(parents=True)
    for path in (*shared_libraries(source), own):
        crc = zlib.crc32(Path(shutil.copyfile(path, folder / place / path.name)).read_bytes())
        image.add("libraries", name=name if path is own else "", path=str(place / path.name), crc=crc)


def _copy_libraries(image: Image, operators: Iterable[Operator], folder: Path) -> None:
    for source, digest in dict.fromkeys(op.definition.origin for op in operators if op.definition.origin):
        if source != builtin_library():
            _copy_library(image, source, folder, digest)


def write(model: Any, functions: Functions, folder: Path) -> None:
    image = Image()
    settings = getattr(model, "ferrule_settings", None)
    if settings and isinstance(model, PreTrainedModel):
        saved = saving.write(model, settings, folder)
    else:
        saved = saving.write_weights(model, folder)
    weights = _Weights(image, saved)
    functions.add_to(image, weights.row)
    weights.constants |= functions.facts
    weights.order |= dict.fromkeys(functions.facts)
    weights.finish(folder)
    _copy_libraries(image, functions.operators(), folder)
    (folder / exported.IMAGE).write_bytes(bytes(image))

"""`ferrule quantize`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ferrule.models.loading import companions, from_pretrained
from ferrule.models.loading.checkpoint import Checkpoint
from ferrule.models.saving import atomic
from ferrule.models.summary import describe


def calibration_option(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be text in UTF-8: {error}") from None
    if not text.strip() or "\0" in text:
        raise ValueError(f"{path} must be text in UTF-8, but it is empty or has NUL characters")
    return {"calibration": [text]}


def quantize(name: str, folder: Path, weights: str | None, calibration: Path | None) -> None:
    companions.check_output(folder)
    checkpoint, options = Checkpoint(name, {}), calibration_option(calibration)
    is_quantized = checkpoint.is_quantized(checkpoint.config({})[0])
    companions.stages_of(checkpoint)  # so that bad ones are refused before the slow part
    model = from_pretrained(name, weights or (None if is_quantized else "int4"), **options)
    with atomic.replacing(folder, companions.outdated(folder)) as staging:
        model.save_pretrained(staging)
        companions.save_tokenizer(checkpoint, staging)
        companions.copy_stages(checkpoint, staging)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    print(f"{describe(model)}\nWrote {size / 1e6:.1f} MB of weights in {folder}")

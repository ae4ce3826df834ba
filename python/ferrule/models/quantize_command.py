"""`ferrule quantize`."""

from __future__ import annotations

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from ferrule.models import saving
from ferrule.models.loading import from_pretrained
from ferrule.models.loading.checkpoint import Checkpoint
from ferrule.models.summary import describe


def _check_output(folder: Path) -> None:
    """Only what this command wrote may be written over."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if (
            json.loads((folder / "config.json").read_bytes())["quantization_config"]["quant_method"]
            == saving.METHOD
        ):
            return
    raise ValueError(
        f"{folder} must be a new folder, an empty one or an earlier result, so nothing was written"
    )


def _texts(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be text in UTF-8: {error}") from None
    if not text.strip() or "\0" in text:
        raise ValueError(f"{path} must be text in UTF-8, but it is empty or has NUL characters")
    return [text]


def quantize(name: str, folder: Path, weights: str | None, calibration: Path | None) -> None:
    _check_output(folder)
    checkpoint = Checkpoint(name, {})
    options: dict[str, Any] = {"calibration": _texts(calibration)} if calibration else {}
    is_quantized = checkpoint.is_quantized(getattr(checkpoint.config({})[0], "quantization_config", None))
    model = from_pretrained(name, weights or (None if is_quantized else "int4"), **options)
    with saving.replacing(folder) as staging:
        model.save_pretrained(staging)
        try:
            checkpoint.processor().save_pretrained(staging)
        except (OSError, ValueError, TypeError, ImportError) as error:
            print(f"ferrule: no tokenizer was saved: {str(error).partition(chr(10))[0]}", file=sys.stderr)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    print(f"{describe(model)}\nWrote {size / 1e6:.1f} MB of weights in {folder}")

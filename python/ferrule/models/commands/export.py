"""`ferrule export`."""

from __future__ import annotations

from pathlib import Path

from ferrule.models.commands.quantize import calibration_option
from ferrule.models.export import export as export_model
from ferrule.models.loading import companions, from_pretrained


def export(
    name: str, folder: Path, weights: str | None, kv_cache: str | None, calibration: Path | None
) -> None:
    companions.check_output(folder)
    export_model(from_pretrained(name, weights, kv_cache, **calibration_option(calibration)), folder)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"Wrote {size / 1e6:.1f} MB in {folder}")

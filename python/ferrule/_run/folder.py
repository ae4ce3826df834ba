"""The parts of an exported folder."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy

from ferrule._run.encoding import Encoder
from ferrule._run.native import Programs
from ferrule._run.text import Text
from ferrule._runtime import exported


def _object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise ValueError(f"{path} is missing") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None


def is_exported(path: str | os.PathLike[str]) -> bool:
    return Path(os.path.expanduser(path), exported.IMAGE).exists()


class Folder:
    """`refusals` has a reason for each of text, chat, generate, embed and rerank that it cannot do."""

    def __init__(self, path: str | os.PathLike[str], trusts_libraries: bool) -> None:
        folder = Path(os.path.expanduser(path))
        if not os.fspath(path) or not folder.is_dir():
            raise FileNotFoundError(f"there is no folder {os.fspath(path)!r}; `ferrule export` writes one")
        if not is_exported(folder):
            raise ValueError(
                f"{folder} is not an exported model, since {exported.IMAGE} is missing; "
                "`ferrule export` writes one"
            )
        self.programs = Programs(folder, trusts_libraries)
        settings = self.settings = _object(folder / exported.SETTINGS)
        if settings.get("version") != exported.VERSION:
            raise ValueError(
                f"{folder / exported.SETTINGS} is too new: it has version {settings.get('version')!r}, "
                f"and this Ferrule reads version {exported.VERSION}; upgrade Ferrule"
            )
        try:
            self.signature = exported.Signature(**settings["signature"])
            self.dtypes = {name: [*map(numpy.dtype, dtypes)] for name, dtypes in settings["inputs"].items()}
            self.refusals = dict(settings["refusals"])
            if "text" not in self.refusals:
                self.text = Text.of_folder(folder, settings["special_tokens"])
            if "generate" not in self.refusals:
                self.generation_config = _object(folder / "generation_config.json")
            self.encoders = {
                name: Encoder(self.programs, self.text, name, settings[name])
                for name in ("embed", "rerank")
                if name not in self.refusals
            }
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{folder / exported.SETTINGS} is damaged, at {error}") from None

    def need(self, ability: str, action: str) -> None:
        if ability in self.refusals:
            raise ValueError(f"this model cannot {action}, since {self.refusals[ability]}")

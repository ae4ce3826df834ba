"""`ferrule quantize`."""

from __future__ import annotations

import contextlib
import glob
import json
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ferrule.models import saving
from ferrule.models.loading import from_pretrained
from ferrule.models.loading.checkpoint import Checkpoint
from ferrule.models.saving import atomic
from ferrule.models.summary import describe

# An earlier result may have these, which would pass for the new model's.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "tekken.json", "normalizer.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_MODULES = "modules.json"
_SENTENCE_FILES = (_MODULES, "config_sentence_transformers.json", "sentence_*_config.json")


def _is_earlier_result(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads((folder / "config.json").read_bytes())
        return bool(config["quantization_config"]["quant_method"] == saving.METHOD)
    return (folder / atomic.WORK / "new/config.json").exists() and not (folder / "config.json").exists()


def _check_output(folder: Path) -> None:
    """Only what this command wrote may be written over."""
    if folder.is_dir():
        names = [path.name for path in folder.iterdir() if path.exists()]
        if all(name.startswith(".ferrule-") for name in names) or _is_earlier_result(folder):
            return
    if folder.exists():
        raise ValueError(
            f"{folder} must be a new folder, an empty one or an earlier result, so nothing was written"
        )


def _module_folders(path: Path) -> list[str]:
    """Those of a sentence-transformers model's later stages, such as its pooling."""
    try:
        modules = [(str(module["type"]), Path(module["path"])) for module in json.loads(path.read_bytes())]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} must list modules, each with a type and a path: {error}") from None
    for index, (kind, place) in enumerate(modules):
        if not kind.startswith("sentence_transformers."):
            raise ValueError(f"{path} must name modules of sentence-transformers itself, got {kind}")
        if place.is_absolute() or ".." in place.parts or bool(place.parts) != bool(index):
            raise ValueError(
                f"{path} must put the model beside it and the rest in folders there, got '{place}'"
            )
    return [glob.escape(str(place)) for _, place in modules[1:]]


def _copy(source: Path, patterns: Collection[str], folder: Path) -> None:
    for path in filter(Path.is_file, {path for pattern in patterns for path in source.glob(pattern)}):
        (place := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, place)


def _save_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    """One that cannot be loaded here, perhaps for want of a package, is copied."""
    try:
        processor = checkpoint.processor()
    except (OSError, ValueError, TypeError, ImportError) as error:
        if not checkpoint.gguf:
            _copy(checkpoint.folder(_TOKENIZER_FILES), _TOKENIZER_FILES, folder)
        done = "copied" if any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES) else "not saved"
        cause = str(error).strip().partition("\n")[0]
        print(f"ferrule: the tokenizer did not load, and was {done}: {cause}", file=sys.stderr)
    else:
        processor.save_pretrained(folder)


def _outdated(folder: Path) -> list[str]:
    places = _module_folders(folder / _MODULES) if (folder / _MODULES).exists() else []
    return [*saving.FILES, *_TOKENIZER_FILES, *_SENTENCE_FILES, *(f"{place}/**/*" for place in places)]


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
    is_quantized = checkpoint.is_quantized(checkpoint.config({})[0])
    listing = None if checkpoint.gguf else checkpoint.file(_MODULES)
    stages, outdated = _module_folders(Path(listing)) if listing else [], _outdated(folder)
    model = from_pretrained(name, weights or (None if is_quantized else "int4"), **options)
    with atomic.replacing(folder, outdated) as staging:
        model.save_pretrained(staging)
        _save_tokenizer(checkpoint, staging)
        if listing:
            source = checkpoint.folder([*_SENTENCE_FILES, *(f"{stage}/*" for stage in stages)])
            _copy(source, [*_SENTENCE_FILES, *(f"{stage}/**/*" for stage in stages)], staging)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    print(f"{describe(model)}\nWrote {size / 1e6:.1f} MB of weights in {folder}")

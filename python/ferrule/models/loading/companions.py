"""What goes with a checkpoint's weights: its tokenizer, and a sentence-transformers model's stages."""

from __future__ import annotations

import contextlib
import glob
import json
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ferrule._runtime import exported
from ferrule.models import private, saving
from ferrule.models.loading.checkpoint import Checkpoint
from ferrule.models.saving import atomic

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
    if (folder / exported.IMAGE).is_file():
        return True
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads((folder / "config.json").read_bytes())
        return bool(config["quantization_config"]["quant_method"] == saving.METHOD)
    return (folder / atomic.WORK / "new/config.json").exists() and not (folder / "config.json").exists()


def check_output(folder: Path) -> None:
    """Only what we wrote may be written over."""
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


def save_tokenizer(checkpoint: Checkpoint, folder: Path) -> Any:
    """One that cannot be loaded here, perhaps for want of a package, is copied."""
    try:
        processor = checkpoint.processor()
    except (OSError, ValueError, TypeError, ImportError) as error:
        if not checkpoint.gguf:
            _copy(checkpoint.folder(_TOKENIZER_FILES), _TOKENIZER_FILES, folder)
        done = "copied" if any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES) else "not saved"
        cause = str(error).strip().partition("\n")[0]
        print(f"ferrule: the tokenizer did not load, and was {done}: {cause}", file=sys.stderr)
        return None
    processor.save_pretrained(folder)
    return processor


def outdated(folder: Path) -> list[str]:
    places = _module_folders(folder / _MODULES) if (folder / _MODULES).exists() else []
    return [
        "config.json",
        *saving.FILES,
        *_TOKENIZER_FILES,
        *_SENTENCE_FILES,
        *(f"{place}/**/*" for place in places),
    ]


def stages_of(checkpoint: Checkpoint) -> list[str] | None:
    listing = None if checkpoint.gguf else checkpoint.file(_MODULES)
    return _module_folders(Path(listing)) if listing else None


def copy_stages(checkpoint: Checkpoint, folder: Path) -> None:
    if (stages := stages_of(checkpoint)) is not None:
        source = checkpoint.folder([*_SENTENCE_FILES, *(f"{stage}/*" for stage in stages)])
        _copy(source, [*_SENTENCE_FILES, *(f"{stage}/**/*" for stage in stages)], folder)


def source_of(model: Any) -> Checkpoint | None:
    """The checkpoint that it was loaded from, if that can still be found."""
    if not (isinstance(model, PreTrainedModel) and model.name_or_path):
        return None
    with contextlib.suppress(OSError, ValueError):
        revision = private.revision_of(model.config)
        checkpoint = Checkpoint(model.name_or_path, {"revision": revision} if revision else {})
        if checkpoint.gguf or checkpoint.file("config.json"):
            return checkpoint
    return None

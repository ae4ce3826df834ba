"""Gives a library whose files are strings a folder in the cache."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ferrule._build.cache import cache_folder, trim
from ferrule._build.eviction import mark_used
from ferrule._build.tools import BuildError

_MANIFEST = "ops.yaml"
_SOURCE = r"[\w-][\w.-]*\.(?:c|cc|cpp|cxx|cu|s|S)"


def _named_sources(manifest: str) -> set[str]:
    return set(re.findall(rf"(?<![\w./-]){_SOURCE}(?=[\"']?[ \t]*(?:[],}}\r\n]|#|$))", manifest))


def write(manifest: str, source: str | Mapping[str, str]) -> tuple[Path, list[Path]]:
    """Gives the folder, and the sources in it that the manifest does not list."""
    if not isinstance(manifest, str) or not isinstance(source, str | Mapping):
        found = " and ".join(type(value).__name__ for value in (manifest, source))
        raise TypeError(
            f"load_inline: manifest must be text, and source text or a dict of texts, got {found}"
        )
    named = _named_sources(manifest)
    if isinstance(source, str) and len(named) > 1:
        raise ValueError(
            f"load_inline: the manifest lists {', '.join(sorted(named))}, so source must be a dict of them"
        )
    files = {min(named, default="kernels.c"): source} if isinstance(source, str) else dict(source)
    for name, text in files.items():
        if not (
            isinstance(name, str)
            and re.fullmatch(r"[\w-][\w.-]*", name)
            and name != _MANIFEST
            and isinstance(text, str)
        ):
            raise ValueError(
                f"load_inline: source must map plain file names to texts, got {name!r} and a "
                f"{type(text).__name__}"
            )
    files[_MANIFEST] = manifest
    folder = (
        cache_folder()
        / "inline"
        / hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:32]
    )
    mark_used(folder)
    try:
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            trim(folder.parent)
        for name, text in files.items():
            if not (folder / name).is_file() or (folder / name).read_bytes() != text.encode():
                with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                    file.write(text.encode())
                os.replace(file.name, folder / name)
    except OSError as error:
        raise BuildError(
            f"cannot write to the build cache in {cache_folder()}: {error.strerror}; set FERRULE_CACHE_DIR"
        ) from error
    return folder, [folder / name for name in files if re.fullmatch(_SOURCE, name) and name not in named]

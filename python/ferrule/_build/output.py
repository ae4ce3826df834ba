"""Builds a library into the user's folder: plain, as a bundle, or laid out for Hugging Face's kernels."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ferrule._build import editor, folders
from ferrule._build.bundle import HOSTS, NOTICE, write_bundle
from ferrule._build.cache import StrPath, already_built, built, request_for
from ferrule._build.tools import BuildError

LAYOUTS = ("package", "kernels")
_GENERATED = (
    "library.json",
    "lib*_ops.so",
    f"{folders.LIBRARY}/**/*",
    f"{folders.RUNTIME}/**/*",
    "__pycache__/*",
)


def _check_output(output: Path) -> None:
    if output.exists() and not (
        output.is_dir() and (folders.is_built_library(output) or not any(output.iterdir()))
    ):
        raise BuildError(f"{output} exists and is not a built library, so it will not be overwritten")


def _publish(source: Path, output: Path) -> None:
    patterns = [*_GENERATED]
    for name in (f"{host}.py" for host in HOSTS if (output / f"{host}.py").exists()):
        if (output / name).read_bytes().startswith(NOTICE.encode()):
            patterns.append(name)
        elif (source / name).exists():
            raise BuildError(f"{output / name} is not Ferrule's, so it will not be overwritten")
    stale = {path for pattern in patterns for path in output.glob(pattern) if path.is_file()}
    for path in sorted(source.rglob("*")):
        if path.is_file() and path.name != folders.RECORD and path.parent.name != "__pycache__":
            target = output / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            # A new file each time: writing into a loaded shared object would crash its process.
            os.replace(shutil.copy(path, f"{target}.{os.getpid()}.new"), target)
            stale.discard(target)
    for path in stale:
        path.unlink(missing_ok=True)
    (output / "py.typed").touch()


def _kernels_metadata(name: str, bundle: Path, earlier: Path) -> str:
    """`kernels` imports a build once for each id. The author may have edited the rest."""
    name = re.sub("_+", "-", name.lower()).strip("-")
    identity = f"_{name.replace('-', '_')}_cpu_{folders.digest_of(bundle / folders.LIBRARY)[:12]}"
    facts = {"version": 1, "license": "other", "python-depends": [], "backend": {"type": "cpu"}}
    facts |= json.loads(earlier.read_bytes()) if earlier.exists() else {}
    return json.dumps(facts | {"name": name, "id": identity}, indent=1)


def build(
    path: StrPath,
    output: StrPath | None = None,
    *,
    namespace: str | None = None,
    sources: Iterable[StrPath] = (),
    verbose: bool = False,
    debug: bool = False,
    bundle: bool = False,
    layout: str = "package",
) -> Path:
    """Build a manifest, or a folder with an ops.yaml, and return the built library's folder.

    That is in the cache, or `output` if given. An editor's files are written beside the manifest.

    namespace: register the operators under this name. Their C keeps the manifest's.
    sources: those that the manifest does not list.
    debug: build it for a debugger.
    bundle: add the runtime, so that its users need no Ferrule. `path` may be a built library.
    layout: "kernels" writes a bundle below `output`, as Hugging Face's `kernels` loads it.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, got {layout!r}")
    for_kernels = layout == "kernels"
    if (bundle or for_kernels) and output is None:
        raise ValueError("a bundle needs a folder to be written to; give one with -o")
    top = folder = Path(os.path.expanduser(output or ""))
    if for_kernels:
        folder = top / f"build/torch-stable-abi210-cpu-{platform.machine()}-linux"
    if output is not None:
        _check_output(folder)
    entry = already_built(path, namespace) if bundle or for_kernels else None
    if entry and for_kernels and not namespace:
        raise ValueError(
            f"{path} is built already, so it cannot get a namespace of its own; give its sources, or "
            "name its namespace to keep that"
        )
    if entry is None:
        request = request_for(path, namespace, sources, debug)
        editor.write_files(request)
        entry = built(request, verbose)
        if for_kernels and not namespace:  # a process may load two versions of one kernel
            unique = f"{_name_of(entry)}_{folders.digest_of(entry)[:8]}"
            entry = built(dataclasses.replace(request, namespace=unique))
    if output is None:
        return entry
    with tempfile.TemporaryDirectory() as scratch:
        if bundle or for_kernels:
            write_bundle(entry, Path(scratch))
        if for_kernels:
            Path(scratch, "metadata.json").write_text(
                _kernels_metadata(_name_of(entry), Path(scratch), folder / "metadata.json")
            )
        _publish(Path(scratch) if bundle or for_kernels else entry, folder)
    return top


def _name_of(library: Path) -> str:
    return json.loads((library / "library.json").read_bytes())["name"]

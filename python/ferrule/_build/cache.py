"""The build cache.

<cache>/built_libraries/<key>-<version>/ is a built library. The key covers the manifest, the tools and their
environment. A version's record.json holds the state of every path that it depends on, the digests of what it
wrote, the GPUs that it is for, and its project's folder if it would not do for a copy.
A build happens in a private folder and appears by one rename, so no build waits for another, and a kill or a
race leaves nothing half made.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from ferrule._build import editor
from ferrule._build.builder import Build, Request
from ferrule._build.eviction import evict, mark_used
from ferrule._build.folders import RECORD, library_in
from ferrule._build.nvcc import architectures, nvcc
from ferrule._build.paths import builtin_library, include_path
from ferrule._build.tools import BuildError, aten_schemas, c_compiler, cxx_compiler, ferrulec

StrPath = str | os.PathLike[str]

_ENVIRONMENT = (
    "CFLAGS CXX CXXFLAGS LDFLAGS CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH LD_RUN_PATH "
    "COMPILER_PATH "
    "GCC_EXEC_PREFIX NVCC_APPEND_FLAGS NVCC_PREPEND_FLAGS"
)
BUILTIN = "builtin"
_MOST_ENTRIES, _MOST_BYTES = 500, 1 << 30
_IN_USE_SECONDS = 600  # whoever was given an entry has this long to open it
_LARGEST_MANIFEST = 16 << 20
_LARGEST_UNSTAMPED = 1 << 18

_manifests: dict[Path, Path] = {}


def cache_folder() -> Path:
    chosen = (
        os.environ.get("FERRULE_CACHE_DIR")
        or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ferrule"
    )
    try:
        return Path(chosen).expanduser().absolute()
    except RuntimeError:
        raise BuildError(
            f"the build cache would be in {chosen}, but this user has no home folder; set FERRULE_CACHE_DIR"
        ) from None


def _digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None


def _state(name: str, base: Path, recorded: str | None = None) -> str | None:
    """A file's digest, or `recorded` if it is unchanged. A large one outside the project, such as the C
    library, also has a stamp that any write changes, so that it need not be read again."""
    path = os.path.join(base, name)
    try:
        status = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return "not a file"
    if status.st_size <= _LARGEST_UNSTAMPED or not os.path.isabs(name):
        return _digest(Path(path))
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    old_digest, _, old_stamp = str(recorded).partition(" ")
    if stamp == old_stamp:
        return recorded
    digest = _digest(Path(path))
    return recorded if digest == old_digest else f"{digest} {stamp}"


def _identity(word: str | None) -> object:
    """A program is known by its file, so that a warm load need not ask it for its version."""
    found = word and shutil.which(word)
    return [os.path.realpath(found), os.stat(found).st_size, os.stat(found).st_mtime_ns] if found else word


def _key(request: Request) -> str:
    parts = [
        request.manifest.name,
        request.manifest.stat().st_size <= _LARGEST_MANIFEST and _digest(request.manifest),
        request.namespace,
        [str(path) for path in request.sources],
        _digest(ferrulec()),
        [_digest(path) for path in sorted(Path(__file__).parent.glob("*.py"))],
        include_path(),
        platform.machine(),
        [request.simulated, request.debug, request.sanitize],
        str(aten_schemas()),
        [_identity(word) for word in [*c_compiler(), *(cxx_compiler() if request.simulated else [nvcc()])]],
        [os.environ.get(name) for name in _ENVIRONMENT.split()],
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _is_current(entry: Path, base: Path) -> bool:
    try:
        record = json.loads((entry / RECORD).read_bytes())
        return (
            record["folder"] in (None, str(base))
            and (record["architectures"] is None or record["architectures"] == architectures())
            and bool(record["inputs"] and record["outputs"])
            and all(_state(name, base, state) == state for name, state in record["inputs"].items())
            and all(_digest(entry / name) == digest for name, digest in record["outputs"].items())
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _publish(build: Build, home: Path, key: str) -> Path:
    base, folder = build.base, build.folder
    # The project's own come first, since they are the likeliest to have changed.
    names = sorted(
        (base not in p.parents, str(p.relative_to(base) if base in p.parents else p)) for p in build.inputs
    )
    outputs = {str(path.relative_to(folder)): _digest(path) for path in folder.rglob("*") if path.is_file()}
    made_from = {
        "inputs": {name: _state(name, base) for _, name in names},
        "architectures": build.architectures,
        "folder": None if build.is_portable() else str(base),
        "shared libraries": {str(path.resolve()): _digest(path) for path in sorted(build.shared_libraries)},
    }
    (folder / RECORD).write_text(json.dumps(made_from | {"outputs": outputs}, indent=1))
    entry = home / f"{key}-{hashlib.sha256(json.dumps(made_from).encode()).hexdigest()[:16]}"
    # An entry in the way is another process's equal build, or damaged. A damaged one may be loaded
    # somewhere, or being mended by someone else, so this build takes a new name.
    for name in (entry, entry.with_name(f"{entry.name}-{uuid.uuid4().hex[:8]}")):
        try:
            return folder.rename(name)
        except OSError:
            if _is_current(name, base):
                return name
    raise BuildError(f"cannot add a library to the cache in {home}")


def _last_use(entry: Path) -> float:
    try:
        return entry.stat().st_mtime
    except OSError:
        return 0


def _cached(home: Path, key: str, base: Path) -> Path | None:
    for entry in sorted(home.glob(f"{key}-*"), key=_last_use, reverse=True):
        if _is_current(entry, base):
            mark_used(entry)
            if entry.is_dir():  # it may have been evicted just before the mark
                return entry
    return None


def trim(folder: Path) -> None:
    evict(folder, _MOST_ENTRIES, _MOST_BYTES, spare_seconds=_IN_USE_SECONDS)


def built(request: Request, verbose: bool = False) -> Path:
    entry = _find_or_build(request, verbose)
    _manifests[entry.resolve()] = request.manifest.resolve()
    return entry


def manifest_of(entry: Path) -> Path | None:
    """That for which this process last asked for the entry. Copies of a project share one."""
    return _manifests.get(entry.resolve())


def _find_or_build(request: Request, verbose: bool) -> Path:
    for _ in range(3):
        home, key = cache_folder() / "built_libraries", _key(request)
        if entry := _cached(home, key, request.manifest.parent):
            return entry
        try:
            home.mkdir(parents=True, exist_ok=True)
            private = Path(tempfile.mkdtemp(prefix=".build-", dir=home))
        except OSError as error:
            raise BuildError(
                f"cannot write to the build cache in {cache_folder()}: {error.strerror}; set "
                "FERRULE_CACHE_DIR"
            ) from error
        try:
            if (request.manifest.parent / editor.FOLDER / request.manifest.stem).is_dir():
                editor.write_files(request)
            build, started = Build(request, private / "library"), time.time_ns()
            build.run()
            if verbose and build.notes:
                print(build.notes, file=sys.stderr)
            # A file saved during the build may not be the one that was compiled.
            files = filter(os.path.isfile, build.inputs)
            if not any(started < path.stat().st_ctime_ns <= time.time_ns() for path in files):
                entry = _publish(build, home, key)
                trim(home)
                return entry
        finally:
            shutil.rmtree(private, ignore_errors=True)
    raise BuildError(f"the sources of {request.manifest} keep changing while they are built")


def request_for(
    path: StrPath, namespace: str | None = None, sources: Iterable[StrPath] = (), debug: bool = False
) -> Request:
    manifest = Path(os.path.expanduser(path)).absolute()
    if manifest.is_dir():
        manifest /= "ops.yaml"
    if not manifest.is_file():
        raise FileNotFoundError(f"there is no manifest at {manifest}")
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    return Request(manifest, namespace, tuple(Path(source).absolute() for source in listed), debug=debug)


def already_built(path: StrPath, namespace: str | None) -> Path | None:
    """The built library that `path` is, unless there is a manifest to build."""
    folder = Path(os.path.expanduser(path))
    if path == BUILTIN and not folder.exists():
        folder = builtin_library()
    library = None if (folder / "ops.yaml").is_file() else library_in(folder)
    if library and namespace:
        description = json.loads((library / "library.json").read_bytes())
        if (own := description.get("namespace", description["name"])) != namespace:
            raise ValueError(
                f"{path} is built already, as {own}; only a build of its sources can be {namespace}"
            )
    return library and library.resolve()


def find_library(
    path: StrPath, namespace: str | None = None, sources: Iterable[StrPath] = (), debug: bool = False
) -> Path:
    return already_built(path, namespace) or built(request_for(path, namespace, sources, debug))

"""What this release needs and reads, and its refusals of a missing package or a newer library."""

from __future__ import annotations

import sys

ABI_VERSION = 3
_EXTRAS = {
    "torch": "torch",
    "numpy": "run",
    "tokenizers": "run",
    "jinja2": "run",
    "jax": "jax",
    "onnx": "onnx",
    "onnxscript": "onnx",
    "onnxruntime": "onnx",
}


def too_new(library: object, version: int) -> str:
    return (
        f"{library} was built for library ABI version {version}, but this Ferrule reads versions up to "
        f"{ABI_VERSION}; upgrade Ferrule or rebuild the library"
    )


def explained(error: Exception) -> Exception:
    """For a missing package that one of our extras brings, an error that names the extra."""
    if not isinstance(error, ModuleNotFoundError) or error.name not in _EXTRAS:
        return error
    return ModuleNotFoundError(f"{error}; install Ferrule's `{_EXTRAS[error.name]}` extra", name=error.name)


class _NewerAbi:
    """Last among the finders, so it sees only the ABI modules that this release does not have."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        version = name.removeprefix("ferrule._abi")
        if version != name and version.isdecimal():
            raise ImportError(too_new("this library", int(version)), name=name)


def explain_newer_abis() -> None:
    sys.meta_path.append(_NewerAbi())

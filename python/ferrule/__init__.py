"""PyTorch custom operators in plain C, and fast CPU operators for LLM inference."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ferrule._imports import after_import, explain_newer_abis

if TYPE_CHECKING:
    from ferrule import compat
    from ferrule._build import BuildError
    from ferrule._cache import build
    from ferrule._define import define, register_fake_if_missing
    from ferrule._devices import synchronize
    from ferrule._hooks import Call, Hook, Profile, add_hook, detect_nonfinite, profile
    from ferrule._load import load, load_cuda_kernels
    from ferrule._native import cpu_tier, cpu_tiers, set_cpu_tier
    from ferrule._paths import cmake_prefix_path, include_path
    from ferrule._unsafe import is_safe, mark_safe, mark_unsafe
    from ferrule.models import accelerate, describe

    ops: ModuleType

# Imported on first use, so that building a library does not wait for PyTorch.
_HOMES = {
    "_build": "BuildError",
    "_cache": "build",
    "_define": "define register_fake_if_missing",
    "_devices": "synchronize",
    "_hooks": "Call Hook Profile add_hook detect_nonfinite profile",
    "_load": "load load_cuda_kernels",
    "_native": "cpu_tier cpu_tiers set_cpu_tier",
    "_paths": "cmake_prefix_path include_path",
    "_unsafe": "is_safe mark_safe mark_unsafe",
    "models": "accelerate describe",
}

__all__ = [
    "BuildError",
    "Call",
    "Hook",
    "Profile",
    "accelerate",
    "add_hook",
    "build",
    "cmake_prefix_path",
    "compat",
    "cpu_tier",
    "cpu_tiers",
    "define",
    "describe",
    "detect_nonfinite",
    "include_path",
    "is_safe",
    "load",
    "load_cuda_kernels",
    "mark_safe",
    "mark_unsafe",
    "ops",
    "profile",
    "register_fake_if_missing",
    "set_cpu_tier",
    "synchronize",
]


def _load_builtins() -> ModuleType:
    from ferrule._load import load_builtins

    globals()["ops"] = load_builtins()
    return globals()["ops"]


def __getattr__(name: str) -> Any:
    if name == "ops":
        importlib.import_module("torch")
        return _load_builtins()
    if name == "compat":
        return importlib.import_module("ferrule.compat")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ferrule")
    for home, names in _HOMES.items():
        if name in names.split():
            if home in (
                "_hooks",
                "_devices",
            ):  # importing PyTorch loads the built-in library, which needs it whole
                importlib.import_module("torch")
            globals()[name] = getattr(importlib.import_module(f"ferrule.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'ferrule' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


explain_newer_abis()
after_import("torch", _load_builtins)

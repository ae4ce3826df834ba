"""PyTorch custom operators in plain C, and fast CPU operators for LLM inference."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ferrule._runtime.imports import after_import
from ferrule._runtime.versions import explain_newer_abis, explained

if TYPE_CHECKING:
    from ferrule import compat, onnx
    from ferrule._build.output import build
    from ferrule._build.paths import cmake_prefix_path, include_path
    from ferrule._build.tools import BuildError
    from ferrule._load import load
    from ferrule._run.model import load_model
    from ferrule._runtime.tiers import cpu_tier, cpu_tiers, set_cpu_tier
    from ferrule._torch.builtin import ops
    from ferrule._torch.define import define, register_fake_if_missing
    from ferrule._torch.devices import synchronize
    from ferrule._torch.handles import new_handle
    from ferrule._torch.hooks import Call, Hook, Profile, add_hook, detect_nonfinite, profile
    from ferrule._torch.load import load_cuda_kernels, load_inline
    from ferrule._torch.random import uniform
    from ferrule._torch.unsafe import is_safe, mark_safe, mark_unsafe
    from ferrule.models import accelerate, describe, from_pretrained
    from ferrule.models.export import export

# Imported on first use, so that building a library does not wait for PyTorch.
_HOMES = {
    "_build.output": "build",
    "_build.paths": "cmake_prefix_path include_path",
    "_build.tools": "BuildError",
    "_load": "load",
    "_run.model": "load_model",
    "_runtime.tiers": "cpu_tier cpu_tiers set_cpu_tier",
    "_torch.builtin": "ops",
    "_torch.define": "define register_fake_if_missing",
    "_torch.devices": "synchronize",
    "_torch.handles": "new_handle",
    "_torch.hooks": "Call Hook Profile add_hook detect_nonfinite profile",
    "_torch.load": "load_cuda_kernels load_inline",
    "_torch.random": "uniform",
    "_torch.unsafe": "is_safe mark_safe mark_unsafe",
    "models": "accelerate describe from_pretrained",
    "models.export": "export",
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
    "export",
    "from_pretrained",
    "include_path",
    "is_safe",
    "load",
    "load_cuda_kernels",
    "load_inline",
    "load_model",
    "mark_safe",
    "mark_unsafe",
    "new_handle",
    "onnx",
    "ops",
    "profile",
    "register_fake_if_missing",
    "set_cpu_tier",
    "synchronize",
    "uniform",
]


def __getattr__(name: str) -> Any:
    if name in ("compat", "onnx"):
        return importlib.import_module(f"ferrule.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ferrule")
    for home, names in _HOMES.items():
        if name in names.split():
            try:
                globals()[name] = getattr(importlib.import_module(f"ferrule.{home}"), name)
            except ModuleNotFoundError as error:
                raise explained(error) from None
            return globals()[name]
    raise AttributeError(f"module 'ferrule' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


explain_newer_abis()
after_import("torch", lambda: __getattr__("ops"))

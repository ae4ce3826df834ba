"""Dispatch keys, and the guards that turn them on and off."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.fx.traceback
from torch._ops import OpOverload

# Keys that are on only while something watches or rewrites calls: a mode, a subclass, a tracer, a transform.
WATCHING_KEYS = (
    "PreDispatch",
    "PythonTLSSnapshot",
    "Python",
    "FuncTorchDynamicLayerFrontMode",
    "Tracer",
    "Functionalize",
    "Batched",
    "Meta",
)


def key_set(*names: str) -> Any:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets)


_ORDINARY_KEYS = key_set("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU")


def has_ordinary_keys(tensor: torch.Tensor) -> bool:
    """Of a dense CPU tensor that no transform wraps."""
    return bool(torch._C._dispatch_keys(tensor) == _ORDINARY_KEYS)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """No transform or dispatch mode sees the calls within."""
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        yield


def call_kernel(op: OpOverload, key: str, args: Any, kwargs: dict[str, Any] | None = None) -> Any:
    """Runs the kernel for one dispatch key, whatever the arguments' own."""
    return op.redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs or {})


def call_found_kernel(kernel: Any, key: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """One that torch.library.get_kernel gave."""
    return kernel.call_boxed(key_set(key), *args, **kwargs)


def backward_on_this_thread() -> None:
    """PyTorch counts one such device, and has no thread for the gradients of another."""
    torch._C._set_multithreading_enabled(False)


def start_private_use_backend(name: str) -> None:
    """Names the PrivateUse1 device, and gives it the guard and hooks of one device with one stream."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name)


# The end of each dispatch key's name, and its device.
AUTOCAST_DEVICES = {"CPU": "cpu", "CUDA": "cuda", "XPU": "xpu", "MPS": "mps", "PrivateUse1": "privateuseone"}
AUTOCAST_KEYS = key_set(*(f"Autocast{key}" for key in AUTOCAST_DEVICES))


def autocast_off() -> Any:
    if torch.compiler.is_dynamo_compiling():  # which cannot trace a guard
        return _traceable_autocast_off()
    return torch._C._ExcludeDispatchKeyGuard(AUTOCAST_KEYS)


@contextlib.contextmanager
def _traceable_autocast_off() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield

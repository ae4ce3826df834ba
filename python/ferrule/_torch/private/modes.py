"""Function and dispatch modes, and what they see."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.traceback
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from ferrule._torch.private.autograd import has_overrides, is_jit_tracing, transforms_active
from ferrule._torch.private.operators import OPERATORS_HOME
from ferrule._torch.private.tensors import functorch


class EagerMode(_python_dispatch.TorchDispatchMode):
    """A mode that does not import Dynamo on its first use, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


without_torch_function = torch._C.DisableTorchFunction


def is_anything_watching() -> bool:
    """Whether a mode, tracer or transform must see each of PyTorch's operators."""
    return bool(
        torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or is_jit_tracing()
        or transforms_active()
        or forward_ad._current_level >= 0
        or torch.is_autocast_enabled("cpu")
    )


# Calls of operators; a default device; and the weak table in which torch.compile has each new module noted.
PLUMBING_HOMES = (
    f"{OPERATORS_HOME}.",
    "torch.utils._device.",
    "torch._dynamo.mutation_guard.",
    "torch._dynamo.utils.",
)
FUNCTIONS_TYPE = type(torch._C._VariableFunctions)
has_function_mode = torch._C._len_torch_function_stack


def remove_function_mode(mode: Any) -> None:
    """From wherever it is in the stack, if it is."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(has_function_mode())]
    for other in reversed(modes):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def pure_functions() -> list[Any]:
    """Compiled functions and types that a function mode sees, or that keep no state."""
    native: Any = torch._C
    homes = [
        native._VariableFunctions,
        native._nn,
        native._linalg,
        native._special,
        native._fft,
        native._sparse,
    ]
    operators = [
        getattr(home, name)
        for home in homes
        for name in dir(home)
        if not name.startswith("__") and name != "from_file"
    ]
    return [
        *filter(callable, operators),
        *(native.TensorBase, type(torch.Tensor), native._FunctionBase, native._infer_size),
        *(
            native._log_api_usage_once,
            native._set_grad_enabled,
            native._disabled_torch_function_impl,
            native._disabled_torch_dispatch_impl,
            functorch.unwrap_if_dead,
        ),
        *(kind for kind in vars(torch.return_types).values() if isinstance(kind, type)),
    ]


def setting_functions() -> list[Callable[[], Any]]:
    native: Any = torch._C
    own = native._get_tracing_state, native._get_mkldnn_enabled, native._get_deterministic_algorithms
    return [*own, is_jit_tracing, transforms_active, *session_tests()]


def session_tests() -> list[Any]:
    """Those that read a thread's state in C, as newer releases do. The older ones read a global."""
    names = "is_compiling", "is_exporting", "_is_non_strict_tracing"
    return [getattr(torch.compiler, name) for name in names if hasattr(torch.compiler, "_IS_KEY_IN_TLS")]


def mode_lister() -> Any:
    """The function that gives the dispatch modes which are on."""
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack


def override_tests() -> list[Any]:
    """They are true under any function mode."""
    return [has_overrides, torch._C._has_torch_function_unary, torch._C._has_torch_function_variadic]


def stream_capture_tests() -> list[Any]:
    """A build for CUDA or XPU has them. Libraries ask so as to skip a shortcut that reads a tensor."""
    names = "_cuda_isCurrentStreamCapturing", "_xpu_isCurrentStreamCapturing"
    return [test for name in names if inspect.isbuiltin(test := getattr(torch._C, name, None))]


ALL_TRUE = "_is_all_true"

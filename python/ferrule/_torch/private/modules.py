"""The tables and hooks of nn.Module."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.fx.traceback

MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


def forward_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._forward_pre_hooks]


HOOK_TABLES = [
    name for name, value in vars(torch.nn.Module()).items() if "hook" in name and value is not None
]
FORWARD_HOOK_TABLES = frozenset(name for name in HOOK_TABLES if name.startswith("_forward_"))


def described_forward_hooks(module: torch.nn.Module) -> list[tuple[Any, bool, bool]]:
    """Each hook, whether it runs first, and whether it takes the keyword arguments."""
    with_kwargs = module._forward_hooks_with_kwargs, module._forward_pre_hooks_with_kwargs
    return [
        (hook, bool(is_first), key in with_kwargs[is_first])
        for is_first, table in enumerate(forward_hooks(module))
        for key, hook in table.items()
    ]


def module_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps its children, parameters and buffers."""
    return [module._modules, module._parameters, module._buffers]


def copy_tables(module: torch.nn.Module) -> None:
    """So that a shallow copy's parameters and buffers can differ from the original's."""
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[name] = vars(module)[name].copy()


def _hook_tables(module: torch.nn.Module) -> dict[str, Any]:
    state = vars(module)
    return {name: state[name] for name in vars(torch.nn.Module()) if "_hooks" in name and name in state}


def drop_hooks(module: torch.nn.Module, is_dropped: Callable[[Any], bool]) -> None:
    """From a shallow copy. The original keeps them."""
    tables, wrapped = _hook_tables(module), torch.nn.modules.module._WrappedHook
    hooks = [pair for table in tables.values() for pair in table.items()]
    dropped = {key for key, hook in hooks if is_dropped(hook.hook if isinstance(hook, wrapped) else hook)}
    for name, table in tables.items():
        if dropped & table.keys():
            vars(module)[name] = type(table)(pair for pair in table.items() if pair[0] not in dropped)


@contextlib.contextmanager
def hooks_added_first(module: torch.nn.Module) -> Iterator[None]:
    """For a module from another process. Hooks added meanwhile get numbers that its own do not have, and
    those that follow `state_dict` run before its own."""
    handle, earlier = torch.utils.hooks.RemovableHandle, list(module._state_dict_hooks)
    handle.next_id = max(
        [handle.next_id, *(key + 1 for table in _hook_tables(module).values() for key in table)]
    )
    yield
    for key in earlier:
        module._state_dict_hooks[key] = module._state_dict_hooks.pop(key)


def every_module_is_hooked() -> bool:
    home = torch.nn.modules.module
    return bool(home._global_forward_hooks or home._global_forward_pre_hooks)


def intercept_conversions(module: torch.nn.Module, function: Callable[..., Any]) -> None:
    """`to`, `half`, `cuda` and the like then call `function` with what they would apply to each tensor."""
    vars(module)["_apply"] = function


def is_compiled(module: torch.nn.Module) -> bool:
    """By its own `compile` method."""
    return module._compiled_call_impl is not None


WEIGHT_NORM, CONVOLUTION_METHOD = "_weight_norm", "_conv_forward"
# What PyTorch's attention and encoder layers call on their fast paths.
NATIVE_ATTENTION, NATIVE_ENCODER_LAYER = "_native_multi_head_attention", "_transformer_encoder_layer_fwd"


def convolution_method(layer: Any) -> Any:
    """The function behind a convolution's `forward`, which people replace to change its padding."""
    return vars(layer).get("_conv_forward") or type(layer)._conv_forward

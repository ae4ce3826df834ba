"""Our operators, in place of the functions that transformers' hybrids leave for others' kernels to replace.

They serve a trace or a packed batch, and only where they give that very call what the original gives it."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from ferrule._capture import tracer
from ferrule._capture.nodes import leaves, map_leaves
from ferrule._torch.builtin import ops
from ferrule.models.caches import paging

_HOOKS_LOG = logging.getLogger("transformers.integrations.hub_kernels")
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def _recur(name: str, inputs: tuple[Any, ...], state: Any, *options: Any) -> tuple[Tensor, Any]:
    batch = paging.current()
    return batch.recur(name, inputs, options) if batch else getattr(ops, name)(*inputs, state, *options)


def _convolved(x: Tensor, weight: Tensor, bias: Any, state: Any, activation: Any) -> tuple[Tensor, Tensor]:
    silu = activation in ("silu", "swish")
    y, state = _recur("causal_conv1d", (x.transpose(1, 2).to(weight.dtype), weight, bias), state, silu)
    return (y if silu or activation is None else ACT2FN[activation](y)).transpose(1, 2).to(x.dtype), state


def _convolution(
    hidden_states: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **_: Any
) -> Any:
    return _convolved(hidden_states, weight, bias, None, activation)[0]


def _convolution_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Any = None, activation: Any = None
) -> Any:
    y, state = _convolved(hidden_states, weight, bias, conv_state.to(weight.dtype), activation)
    conv_state.copy_(state)
    return y


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Any = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Any:
    gate, state = g if g.ndim == 4 else g[..., None], None if initial_state is None else initial_state.float()
    y, state = _recur(
        "gated_delta_rule", (query, key, value, gate.float(), beta.float()), state, use_qk_l2norm_in_kernel
    )
    return y, state if output_final_state else None


def _steps(dt: Tensor, bias: Any, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return functional.softplus(dt) if softplus else dt


def _gated(y: Tensor, x: Tensor, skip: Any, z: Any) -> Tensor:
    y = y if skip is None else y + x * skip
    return y if z is None else y * functional.silu(z)


# The next three have transformers' names for their arguments.
def _mamba_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Any = None,
    z: Any = None,
    delta_bias: Any = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Any:
    x, steps = hidden_states.transpose(1, 2), _steps(dt.transpose(1, 2), delta_bias, delta_softplus).float()
    y, state = _recur(
        "selective_scan",
        (x, steps, A.float(), B.transpose(1, 2)[:, :, None], C.transpose(1, 2)[:, :, None]),
        None,
    )
    y = _gated(y.to(x.dtype), x, D, None if z is None else z.transpose(1, 2)).transpose(1, 2)
    return (y, state) if return_last_state else y


def _mamba_2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Any = None,
    dt_bias: Any = None,
    initial_states: Any = None,
    dt_softplus: bool = False,
    dt_limit: Any = (0.0, math.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    x, unlimited = hidden_states, _steps(dt, dt_bias, dt_softplus)
    steps = unlimited.clamp(min=dt_limit[0])
    steps = steps if dt_limit[1] == math.inf else steps.clamp(max=dt_limit[1])
    if (batch := paging.current()) and not (dt_softplus and tuple(dt_limit) == (0, math.inf)):
        steps = torch.where(
            batch.is_in_prompt()[:, None], steps, unlimited
        )  # as transformers' later tokens have none
    state = None if initial_states is None else initial_states.float().flatten(1, 2)
    y, state = _recur("selective_scan", (x.flatten(2), steps.float(), A.float()[:, None], B, C), state)
    y = _gated(y.view(x.shape), x.float(), None if D is None else D[..., None], None)
    return (y, state.unflatten(1, x.shape[2:])) if return_final_states else y


def _mamba_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    z: Any = None,
    **_: Any,
) -> Any:
    x, groups = hidden_states, (B.shape[0], 1, -1, B.shape[-1])
    if x.ndim == 3:  # Mamba 2 expands what a head's channels share
        if any(tracer.stride(own, -1) for own in (dt, A, dt_bias) if own is not None) or tracer.stride(A, 1):
            raise ValueError("the channels of a head differ")
        dt, A, dt_bias = dt[..., 0], A[:, 0, :1], None if dt_bias is None else dt_bias[..., 0]
    steps, old = _steps(dt, dt_bias, dt_softplus).float()[:, None], state.float().flatten(1, -2)
    y, new = _recur(
        "selective_scan", (x.flatten(1)[:, None], steps, A.float(), B.reshape(groups), C.reshape(groups)), old
    )
    state.copy_(new.view(state.shape))
    return _gated(y.view(x.shape), x, D, z).to(x.dtype)


_OURS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "causal_conv1d_update": _convolution_step,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
    "mamba_selective_scan": _mamba_scan,
    "mamba_selective_state_update": _mamba_step,
    "mamba2_chunk_scan": _mamba_2_scan,
    "mamba2_selective_state_update": _mamba_step,
}
# What would change a result, and yet might not change that of the traced call.
_NOT_HONOURED = {"dilation": 1, "cu_seqlens": None, "seq_idx": None}


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and 0 not in value.stride() else value


def _is_not_about_speed(record: logging.LogRecord) -> bool:
    return "falling back" not in record.getMessage()


def _is_near(tolerance: float, got: Any, wanted: Any) -> bool:
    if not (isinstance(got, Tensor) and isinstance(wanted, Tensor)):
        return type(got) is type(wanted)
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    return bool((got.float() - wanted.float()).norm() <= tolerance * wanted.float().norm())


def _agree(ours: Callable[..., Any], original: Callable[..., Any], *given: Any) -> bool:
    """In their results, and in what they write."""
    trace = tracer.current()
    unrecorded: Any = trace.unrecorded if trace else lambda **_: contextlib.nullcontext()
    with unrecorded():
        mine, theirs = (map_leaves(_copied, tracer.examples(given)) for _ in range(2))
        try:
            got = [*leaves((ours(*mine[0], **mine[1]), mine))]
        except (TypeError, ValueError, RuntimeError):
            return False
        _HOOKS_LOG.addFilter(_is_not_about_speed)
    try:
        with unrecorded(is_observed=True):  # since it calls functions that may be patched
            result = original(*theirs[0], **theirs[1])
    finally:
        with unrecorded():
            _HOOKS_LOG.removeFilter(_is_not_about_speed)
    with unrecorded():
        wanted = [*leaves((result, theirs))]
        tolerance = max(_TOLERANCES.get(x.dtype, 0) for x in got if isinstance(x, Tensor))
        return len(got) == len(wanted) and all(map(functools.partial(_is_near, tolerance), got, wanted))


def _replaced(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        batch, trace = paging.current(), tracer.current()
        is_tried = batch and not trace and isinstance(batch.pages, paging.Pages)
        is_ours = (
            (batch or trace)
            and all(kwargs.get(name, usual) is usual for name, usual in _NOT_HONOURED.items())
            and (is_tried or paging.outside(_agree, ours, original, args, kwargs))
        )
        if batch and not is_ours:
            raise ValueError("a recurrence of the model's differs from Ferrule's")
        return (ours if is_ours else original)(*args, **kwargs)

    return function


def _is_stock(function: Any) -> bool:
    """Neither a user's patch, which may differ only on other values, nor ours already."""
    inner, home = (
        getattr(function, "__wrapped__", None),
        getattr(function, "__globals__", {}).get("__name__", ""),
    )
    return home.startswith(("transformers.", "kernels.")) and (inner is None or _is_stock(inner))


def _as_method(function: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def install(kind: type) -> None:
    """In the modules of transformers that define the class."""
    for home in (
        base.__module__ for base in kind.__mro__ if base.__module__.startswith("transformers.models.")
    ):
        names = vars(sys.modules[home])
        for name, ours in _OURS.items():
            own: Any = type(names.get(name))
            if _is_stock(names.get(name)):
                names[name] = _replaced(ours, names[name])
            elif issubclass(own, nn.Module) and own.__module__ == home and _is_stock(own.forward):
                # The kernels package gives each function a class, which a pickle finds by this name.
                own.forward = _replaced(functools.partial(_as_method, ours), own.forward)

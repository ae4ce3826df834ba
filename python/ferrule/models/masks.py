"""The mask function named "ferrule". A program gets a window and the padding, not a dense mask of them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from ferrule._capture import tracer
from ferrule.models.caches import paging

_SLIDING: Any = masking_utils.sliding_window_causal_mask_function(1)
_OVERLAY: Any = masking_utils.sliding_window_overlay(1)


class Causal(NamedTuple):
    """What a causal mask says, as `attention` takes it. The queries are the last of `length` keys."""

    length: Any
    window: int | None = None
    starts: Tensor | None = None
    flags: Tensor | None = None


def _closed_over(function: Any, like: Any) -> Any:
    return (
        function.__closure__[0].cell_contents
        if getattr(function, "__code__", None) is like.__code__
        else None
    )


def _window(function: Any) -> int | None:
    parts: Any = _closed_over(function, _SLIDING) or ()
    window = _closed_over(parts[0], _OVERLAY) if parts[1:] == (causal_mask_function,) else None
    return window if type(window) is int and window > 0 else None


def _dense_causal(batch: int, count: int, length: int, window: int | None, flags: Tensor | None) -> Tensor:
    """A program makes it only if something other than our attention reads it."""
    keys, queries = torch.arange(length), torch.arange(length - count, length)[:, None]
    mask = keys <= queries if window is None else (keys <= queries) & (keys > queries - window)
    return (mask if flags is None else mask & flags[:, None, None]).expand(batch, 1, count, length)


def _traced_causal(
    trace: tracer.Tracer, batch: Any, count: Any, length: Any, window: Any, flags: Any
) -> Tensor:
    mask = _dense_causal(batch, count, length, window, flags)
    if flags is None:
        causal = Causal(length, window)
    elif (flags[:, :-1] > flags[:, 1:]).any():
        causal = Causal(length, window, flags=flags[:, None, None])
    else:
        causal = Causal(length, window, starts=length - flags.sum(1))
    trace.annotate(mask, causal)
    return mask


def _on_trial(arguments: dict[str, Any]) -> Tensor | None:
    """A token mask, which the trial knows only if the true one is plainly causal."""
    if not ((batch := paging.current()) and isinstance(batch.pages, paging.Trial)):
        return None
    function, mask = arguments.get("mask_function", causal_mask_function), torch.zeros(1, 1, 1, 1)
    if function is causal_mask_function or _window(function):
        batch.pages.masks.append((mask, _window(function)))
    return mask


def make_mask(**arguments: Any) -> Tensor | None:
    """None stands for a causal mask whose queries are the last keys, or for no masking at all."""
    if (token := _on_trial(arguments)) is not None:
        return token
    padding, offset, first = (arguments.get(name, 0) for name in ("attention_mask", "q_offset", "kv_offset"))
    padding = padding if isinstance(padding, Tensor) else None
    batch, count, length = (arguments[name] for name in ("batch_size", "q_length", "kv_length"))
    function, trace = arguments.get("mask_function", causal_mask_function), tracer.current()
    dense = functools.partial(functools.partial(sdpa_mask, **arguments), allow_is_causal_skip=False)
    if not isinstance(offset, int) or not isinstance(first, int):
        return dense()
    if padding is not None and (
        torch.compiler.is_compiling() or padding.shape[0] != batch or padding.shape[-1] < first + length
    ):
        return dense()
    is_plain = function is causal_mask_function and arguments.get("allow_is_causal_skip", True)
    is_open = function is bidirectional_mask_function and arguments.get("allow_is_bidirectional_skip")
    window = _window(function) if trace else None
    if not is_open and (not (function is causal_mask_function or window) or offset + count != first + length):
        return dense()
    flags = None if padding is None or padding.all() else padding[:, first : first + length].bool()
    if flags is None and (is_plain or is_open):
        return None
    if flags is not None and is_open:
        return flags[:, None, None].expand(batch, 1, count, length)
    return _traced_causal(trace, batch, count, length, window, flags) if trace else dense()


def make_additive_mask(**arguments: Any) -> Tensor | None:
    """For a model that knows only eager attention, and so may compute with its mask."""
    if (token := _on_trial(arguments)) is not None:
        return token
    flags, dtype = (
        make_mask(**arguments | {"allow_is_causal_skip": False}),
        arguments.get("dtype", torch.float32),
    )
    if flags is None:
        return None
    mask = torch.where(flags, 0.0, torch.finfo(dtype).min).to(dtype)
    if trace := tracer.current():
        trace.annotate(mask, tracer.annotation(flags))
    return mask

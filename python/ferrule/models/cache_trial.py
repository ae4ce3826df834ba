"""Tries a smaller cache on a few tokens, to find the layers whose outlying channels it would ruin."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from ferrule._torch.builtin import ops
from ferrule.models import attention
from ferrule.models.caches.buffer import Storage
from ferrule.models.caches.preallocated import KEYWORD
from ferrule.models.masks import make_additive_mask
from ferrule.models.weights.calibration import inferring, vocabulary_size

_NAME = "ferrule_trial"
# Positions lie far apart, since a rotary embedding turns a bias as they grow.
_TOKENS, _LAST_POSITION = 64, 4096
_MOST_DIVERGENCE = 0.005  # of a layer's worst head, in nats
_LEAST_DIVERGENCE, _LEAST_VALUE_ERROR = 2e-4, 0.02  # below these, balancing is not worth its time
_WIDEST_BALANCE = 2.0**12

_seen: contextvars.ContextVar[dict[Any, tuple[Tensor, Tensor, Tensor]]] = contextvars.ContextVar("seen")


def _watch(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    scaled = query[0].float() * (options.get("scaling") or query.shape[3] ** -0.5)
    _seen.get().setdefault(getattr(module, "layer_idx", None), (scaled, key[0].float(), value[0].float()))
    return attention.attend(module, query, key, value, *args, **options)


AttentionInterface.register(_NAME, _watch)
AttentionMaskInterface.register(_NAME, make_additive_mask)


def _in_int8(rows: Tensor) -> Tensor:
    levels, zero_points, scales = ops.quantize_per_token(rows.contiguous()[None])
    return ((levels.float() - zero_points) * scales)[0]


def _sizes(rows: Tensor) -> Tensor:
    """Of each channel of each head. One that was silent may not always be."""
    sizes = rows.square().mean(1, keepdim=True).sqrt()
    return sizes + sizes.median(2, keepdim=True).values / _WIDEST_BALANCE**0.5


def _balance(factors: Tensor) -> Tensor:
    relative = factors / factors.median(2, keepdim=True).values
    return relative.nan_to_num(1, 1, 1).clamp(1 / _WIDEST_BALANCE, _WIDEST_BALANCE)


def _storage(
    queries: Tensor, keys: Tensor, values: Tensor, dtype: torch.dtype, widest: torch.dtype
) -> Storage:
    """Each is [heads, tokens, width]."""
    queries = queries.reshape(len(keys), -1, keys.shape[2])
    exact = queries @ keys.mT

    def divergence(queries: Tensor, keys: Tensor) -> float:
        """Of an even attention. On these few tokens the real one may be too sharp to show the error."""
        return float((queries @ keys.mT - exact).var(2).mean(1).max().nan_to_num(torch.inf)) / 2

    def value_error(rounded: Tensor) -> float:
        return float(((rounded - values) / _sizes(values)).nan_to_num(0).square().mean().sqrt())

    if dtype == torch.int8:
        offsets = keys.nanmean(1, keepdim=True)
        centred = keys - offsets
        of_keys, of_values = (
            _balance((_sizes(queries) / _sizes(centred)).sqrt()),
            _balance(1 / _sizes(values)),
        )
        plain = divergence(_in_int8(queries), _in_int8(centred))
        balanced = divergence(_in_int8(queries / of_keys), _in_int8(centred * of_keys))
        balances_keys = plain > max(2 * balanced, _LEAST_DIVERGENCE)
        least = max(2 * value_error(_in_int8(values * of_values) / of_values), _LEAST_VALUE_ERROR)
        balances_values = value_error(_in_int8(values)) > least
        if (balanced if balances_keys else plain) <= _MOST_DIVERGENCE:
            chosen = of_keys[:, 0] if balances_keys else None, of_values[:, 0] if balances_values else None
            return Storage(dtype, chosen, offsets[:, 0])
    for wider in (dtype if dtype.is_floating_point else torch.float16, torch.float16):
        if (
            values.to(wider).isfinite().all()
            and divergence(queries, keys.to(wider).float()) <= _MOST_DIVERGENCE
        ):
            return Storage(wider)
    return Storage(widest)


def _run_decoder(model: Any, is_hybrid: bool) -> Any:
    decoder, config = model.get_decoder(), model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or _LAST_POSITION
    count = min(_TOKENS, limit // 2)
    tokens = torch.randint(vocabulary_size(decoder), (1, count))
    cache = DynamicCache(config=config if is_hybrid else None)
    options = {"attention_mask": torch.ones_like(tokens), "use_cache": True, KEYWORD: cache}
    if (
        getattr(config, "rope_parameters", None)
        and "position_ids" in inspect.signature(decoder.forward).parameters
    ):
        # Past its original length, some kinds of rotary embedding change themselves.
        limit = min(
            limit, config.rope_parameters.get("original_max_position_embeddings") or limit, _LAST_POSITION
        )
        options["position_ids"] = torch.arange(count)[None] * (limit // count)
    decoder(input_ids=tokens, **options)
    return cache


def _observe(model: Any) -> tuple[list[Any], dict[Any, tuple[Tensor, Tensor, Tensor]]]:
    """The cache's layers, and what each one's attention got. Not every decoder runs on tokens alone."""
    for is_hybrid in (False, True):  # recurrent layers need their own kind of cache, but a window hides rows
        token = _seen.set({})
        try:
            with inferring(model), contextlib.suppress(Exception):
                return _run_decoder(model, is_hybrid).layers, _seen.get()
        finally:
            _seen.reset(token)
    return [], {}


def try_storages(model: Any, dtype: torch.dtype | None) -> dict[int, Storage]:
    """A layer that cannot be tried keeps the model's dtype. It leaves the model with another attention."""
    if dtype is None or dtype == model.dtype:
        return {}
    attention.choose(model, _NAME)
    layers, seen = _observe(model)
    depth = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 0)
    storages, is_tried = dict.fromkeys(() if layers else range(depth), Storage(model.dtype)), False
    for index, layer in enumerate(layers):
        held, rows = [getattr(layer, name, None) for name in ("keys", "values")], seen.get(index, ())
        if rows and all(
            a is not None and a.shape[1:] == b.shape for a, b in zip(held, rows[1:], strict=True)
        ):
            storages[index], is_tried = _storage(*rows, dtype, model.dtype), True
        elif hasattr(layer, "keys"):
            storages[index] = Storage(model.dtype)
    if storages and not is_tried:
        warnings.warn(
            f"accelerate: kv_cache could not be tried on {type(model).__name__}, so its cache stays "
            f"{model.dtype}",
            stacklevel=1,
        )
    return storages

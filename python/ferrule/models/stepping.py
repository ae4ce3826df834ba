"""Shorter ways through `generate`, whose loop stays transformers' own."""

from __future__ import annotations

from typing import Any

from transformers import DynamicCache, GenerationMixin

from ferrule.models import attention, parallel
from ferrule.models.caches.preallocated import KEYWORD
from ferrule.models.method import Method, own_method, replaces

_CARRIED = {KEYWORD, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_PREPARE = "prepare_inputs_for_generation"
_STOCK_PREPARE = own_method(GenerationMixin, _PREPARE)


@replaces("generate")
def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    parallel.share_random_state(model)
    was_ours = attention.is_installed(model)
    try:
        return type(model).generate(model, *args, **kwargs)
    finally:
        if was_ours and not attention.is_installed(model):  # Whisper turns to eager for word timestamps
            attention.choose(model)


@replaces(_PREPARE)
def _prepare_inputs(model: Any, /, *args: Any, **given: Any) -> Any:
    """The general form takes a twentieth of a small model's step. Any step but the plainest goes to it."""
    carried = {name: value for name, value in given.items() if name != "next_sequence_length"}
    general = getattr(type(model), _PREPARE)
    plain = len(args) == 1 and given.get("next_sequence_length") == 1 and carried.keys() <= _CARRIED
    plain = plain and general is _STOCK_PREPARE and type(given.get(KEYWORD)) is DynamicCache
    if not plain or given.get("position_ids") is None:
        return general(model, *args, **given)
    return carried | {"input_ids": args[0][:, -1:], "position_ids": given["position_ids"][..., -1:]}


def install(model: Any) -> None:
    if isinstance(model, GenerationMixin):
        vars(model).setdefault("generate", Method(model, "generate"))
        vars(model).setdefault(_PREPARE, Method(model, _PREPARE))

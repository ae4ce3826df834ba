"""Shorter ways through two methods that `generate` calls at each step.

A step of a small model takes a few milliseconds, of which the general forms of these take a tenth. The loop
itself stays transformers' own, and any step but the plainest goes to the original methods."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from ferrule._torch import private
from ferrule.models import fused, parallel
from ferrule.models.cache import KEYWORD
from ferrule.models.method import Method
from ferrule.models.plan import Unfit, is_stock

_CARRIED = {KEYWORD, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_FORWARDED = _CARRIED | {"input_ids", "return_dict"}


def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    base = model.base_model
    if isinstance(base.embed_tokens, parallel.ShardedEmbedding):
        parallel.share_random_state(base.embed_tokens.group)
    with (
        base.forward.generating()
        if isinstance(base.forward, fused.FusedForward)
        else contextlib.nullcontext()
    ):
        return type(model).generate(model, *args, **kwargs)


def _prepare_inputs(model: Any, /, *args: Any, **given: Any) -> Any:
    carried = {name: value for name, value in given.items() if name != "next_sequence_length"}
    plain = len(args) == 1 and given.get("next_sequence_length") == 1 and carried.keys() <= _CARRIED
    if not plain or type(given.get(KEYWORD)) is not DynamicCache or given.get("position_ids") is None:
        return type(model).prepare_inputs_for_generation(model, *args, **given)
    return carried | {"input_ids": args[0][:, -1:], "position_ids": given["position_ids"][..., -1:]}


def _forward(model: Any, /, *args: Any, **given: Any) -> Any:
    base = model.model
    decoder = base.forward
    generating = isinstance(decoder, fused.FusedForward) and decoder.is_generating()
    if (
        generating
        and not args
        and given.keys() <= _FORWARDED
        and given.get("return_dict")
        and given.get(KEYWORD) is not None
    ):
        # The one hook is Ferrule's, which has nothing to do for a cache that passes the decoder's check.
        unhooked = [len(table) for table in private.forward_hooks(base)] == [0, 1]
        kept = given.pop("logits_to_keep", 0)
        if unhooked and type(kept) is int:
            with contextlib.suppress(Unfit):
                hidden, cache = decoder.run(**given)
                return CausalLMOutputWithPast(logits=model.lm_head(hidden[:, -kept:]), **{KEYWORD: cache})
        given["logits_to_keep"] = kept
    return type(model).forward(model, *args, **given)


def install(model: Any) -> None:
    methods: dict[str, Callable[..., Any]] = {"generate": _generate} if hasattr(model, "generate") else {}
    if is_stock(model, "ForCausalLM"):
        methods |= {"prepare_inputs_for_generation": _prepare_inputs, "forward": _forward}
    for name, function in methods.items():
        vars(model).setdefault(name, Method(model, name, function))

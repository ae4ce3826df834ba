"""The forward pass of Llama's family as one operator call, or two for each layer.

The modules stay in place and own the weights. Whenever a call or the model has something that those
operators cannot honour, such as a hook on a layer, the model's own forward runs instead."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from ferrule._torch import private
from ferrule._torch.registry import operator_named
from ferrule.models.cache import KEYWORD, PreallocatedLayer, Room, SlidingLayer, adopt
from ferrule.models.method import Method
from ferrule.models.plan import Plan, Unfit

_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache"}
_ARGUMENTS |= {"past_key_values", "return_dict"}
_log = logging.getLogger("ferrule")
_attention, _mlp, _all_layers = (
    operator_named(f"ferrule::{name}") for name in ("attention_block", "mlp_block", "decoder_layers")
)


def _padding(mask: Any, batch: int, end: int) -> tuple[Tensor | None, Tensor | None]:
    """`starts` for padding on the left, or else a mask."""
    if mask is None:
        return None, None
    if not isinstance(mask, Tensor) or mask.shape != (batch, end):
        raise Unfit("attention_mask is not one flag for each token")
    if mask.all():
        return None, None
    mask = mask.bool()
    if (mask[:, :-1] > mask[:, 1:]).any():
        return None, mask
    return end - mask.sum(1), None


class FusedForward(Method):
    """Takes the place of a base model's `forward`."""

    def __init__(self, base: Any, storage: torch.dtype | None) -> None:
        super().__init__(base, "forward")
        self.storage = storage
        self.plan: Plan | None = None
        self.trusted_until: int | None = None  # the number that the next hook, anywhere, would get

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"plan": None, "trusted_until": None}

    def is_generating(self) -> bool:
        return not torch.compiler.is_compiling() and self.trusted_until == RemovableHandle.next_id

    def current_plan(self) -> Plan:
        if self.plan is None or not (self.is_generating() or self.plan.is_current(self.model)):
            self.plan = Plan(self.model)
        return self.plan

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Checks the plan once for a whole `generate`, since a check costs a twentieth of a fast step."""
        self.trusted_until = None
        self.current_plan()
        self.trusted_until = RemovableHandle.next_id
        try:
            yield
        finally:
            self.trusted_until = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            try:
                hidden, cache = self.run(*args, **kwargs)
                output = BaseModelOutputWithPast(last_hidden_state=hidden, **{KEYWORD: cache})
                as_dict = kwargs.get("return_dict", self.model.config.return_dict)
                return output.to_tuple() if as_dict is False else output
            except Unfit as reason:
                _log.debug("running layer by layer, since %s", reason)
        return type(self.model).forward(self.model, *args, **kwargs)

    def run(self, *args: Any, **given: Any) -> tuple[Tensor, Any]:
        """Gives the last hidden state and the cache. Raises Unfit only before it has changed anything."""
        base, plan = self.model, self.current_plan()
        for name, value in (plan.defaults | given).items():
            if (
                name not in _ARGUMENTS
                and value is not None
                and not (value is False and name in plan.defaults)
            ):
                raise Unfit(f"{name} is given")
        ids, x = args[0] if args else given.get("input_ids"), given.get("inputs_embeds")
        positions, cache = given.get("position_ids"), given.get("cache", given.get("past_key_values"))
        tokens: Any = x if ids is None else ids
        if plan.obstacle or private.every_module_is_hooked():
            raise Unfit(plan.obstacle or "every module has a hook")
        if (
            len(args) > 1
            or (ids is None) == (x is None)
            or tokens.ndim != 2 + (ids is None)
            or not tokens.numel()
        ):
            raise Unfit("the inputs are unusual")
        if private.watched(tokens, *(plan.parameters if torch.is_grad_enabled() else ())):
            raise Unfit("autograd or a tensor subclass is watching")

        use_cache = plan.defaults["use_cache"] if given.get("use_cache") is None else given["use_cache"]
        if cache is None and use_cache:
            cache = DynamicCache(config=plan.config)
            adopt(cache, self.storage, len(plan.layers))
        (batch, count), past = tokens.shape[:2], self.check_cache(plan, cache)
        starts, mask = _padding(given.get("attention_mask"), batch, past + count)
        if positions is None:
            positions = torch.arange(past, past + count)[None]
        elif positions.shape not in ((1, count), (batch, count)) or (
            cache is None and (positions.diff() != 1).any()
        ):
            raise Unfit("position_ids may describe packed sequences")

        x = base.embed_tokens(ids) if x is None else x
        cos, sin = base.rotary_emb(x, positions)
        return base.norm(self.run_layers(plan, x, cos, sin, cache, starts, mask)), cache

    def check_cache(self, plan: Plan, cache: Any) -> int:
        if cache is None:
            return 0
        if not isinstance(cache, DynamicCache) or len(cache.layers) < len(plan.layers):
            raise Unfit(f"the cache is a {type(cache).__name__}")
        past = cache.get_seq_length()
        held: Any
        for held, layer in zip(cache.layers, plan.layers, strict=False):
            fits = type(held) is PreallocatedLayer or (
                type(held) is SlidingLayer and held.sliding_window == layer.window
            )
            if not fits or held.storage is not self.storage or held.dropped + held.length != past:
                raise Unfit("the cache's layers do not match the model's")
        return past

    def run_layers(
        self,
        plan: Plan,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: Any,
        starts: Tensor | None,
        mask: Tensor | None,
    ) -> Tensor:
        (batch, count, _), dtype = x.shape, x.dtype
        held = cache.layers[: len(plan.layers)] if cache is not None else []
        places = [
            (own.reserve(batch, count, layer.kv_heads, layer.widths, dtype), own.length, own.dropped)
            for own, layer in zip(held, plan.layers, strict=False)
        ]

        def visible(room: Room, at: int, dropped: int) -> tuple[Tensor | None, Tensor | None]:
            return (
                (starts - dropped).clamp_(min=0) if dropped and starts is not None else starts,
                None
                if mask is None
                else nn.functional.pad(mask[:, dropped:], (0, room.capacity - at - count)),
            )

        alike = len({(room.capacity, room.dtype, at) for room, at, _ in places}) == 1
        if plan.stack and alike and self.storage is not torch.int8:
            keys, values = [place[0].keys for place in places], [place[0].values for place in places]
            x = _all_layers.direct(
                x,
                cos,
                sin,
                keys,
                values,
                places[0][1],
                *plan.stack.weights,
                *visible(*places[0]),
                *plan.stack.options,
            )
        else:
            summed = plan.summed.sum if plan.summed else lambda whole: whole
            for index, layer in enumerate(plan.layers):
                room, at, dropped = (
                    places[index]
                    if places
                    else (Room(batch, count, layer.kv_heads, layer.widths, self.storage or dtype), 0, 0)
                )
                x = _attention.direct(
                    x,
                    cos,
                    sin,
                    room.keys,
                    room.values,
                    at,
                    *layer.attention_weights,
                    room.zero_points,
                    room.scales,
                    room.key_offsets,
                    *visible(room, at, dropped),
                    *layer.attention_options,
                )
                x = summed(_mlp.direct(summed(x), *layer.mlp))
        # Only now, so that a call that fails leaves the cache as it was.
        for own in held:
            own.length += count
        return x

"""The forward pass of Llama's family as two operator calls a layer.

The modules stay in place and own the weights. Whenever a call or the model has something that the two
operators cannot honour, such as a hook on a layer, the model's own forward runs instead."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

import ferrule
from ferrule import _private
from ferrule._operator import operator_named
from ferrule.models import attention, parallel
from ferrule.models.cache import PreallocatedLayer, Room, SlidingLayer, adopt
from ferrule.models.layers import PackedLinear
from ferrule.models.method import Method

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}

_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache"}
_ARGUMENTS |= {"past_key_values", "return_dict"}
_DEFAULTS = ("output_hidden_states", "output_attentions", "use_cache")  # from the config
_log = logging.getLogger("ferrule")


class Unfit(Exception):
    """Why the fused path cannot run."""


def is_stock(module: nn.Module, kind: str) -> bool:
    """Whether it is transformers' own class of that kind, such as LlamaMLP for "MLP"."""
    home, name = type(module).__module__, type(module).__name__
    return any(
        home == f"transformers.models.{family}.modeling_{family}" and name == prefix + kind
        for family, prefix in FAMILIES.items()
    )


def _normalize(norm: Any, hidden_states: Tensor) -> Tensor:
    return ferrule.ops.rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


def replace_norms(model: nn.Module) -> None:
    for module in model.modules():
        if is_stock(module, "RMSNorm") and "forward" not in vars(module):
            vars(module)["forward"] = functools.partial(_normalize, module)


class Layer(NamedTuple):
    """The runs of the operators' arguments that are the same for every call."""

    attention_weights: tuple[Any, ...]
    attention_options: tuple[Any, ...]
    mlp: tuple[Any, ...]
    window: int | None
    kv_heads: int
    widths: tuple[int, int]


def _check_plain(name: str, module: nn.Module) -> None:
    hooks = [hook for table in _private.forward_hooks(module) for hook in table.values()]
    # Transformers leaves these behind, idle, after the first call that asks for hidden states.
    if any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks):
        raise Unfit(f"{name} has a hook")
    if "forward" in vars(module) and getattr(module.forward, "func", None) is not _normalize:
        raise Unfit(f"{name} has a forward of its own")


def _read_layer(layer: Any, window: int | None) -> Layer:
    if not (
        is_stock(layer, "DecoderLayer")
        and is_stock(layer.self_attn, "Attention")
        and is_stock(layer.mlp, "MLP")
    ):
        raise Unfit("a decoder layer has been replaced")
    attn, mlp = layer.self_attn, layer.mlp
    inner = [attn.q_proj, attn.k_proj, attn.v_proj, attn.o_proj]
    outer = [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    head_norms = [getattr(attn, name, None) for name in ("q_norm", "k_norm")]
    norms = [layer.input_layernorm, layer.post_attention_layernorm, *filter(None, head_norms)]
    for linear in inner + outer:
        if type(linear) not in (PackedLinear, parallel.SummedLinear):
            raise Unfit(f"a projection is a {type(linear).__module__}.{type(linear).__name__}")
    if not all(is_stock(norm, "RMSNorm") for norm in norms) or len({n.variance_epsilon for n in norms}) > 1:
        raise Unfit("a layer's norms are not all alike")
    if type(mlp.act_fn).__name__ not in ("SiLU", "SiLUActivation"):
        raise Unfit(f"the activation is {type(mlp.act_fn).__name__}")
    eps, width, residual = norms[0].variance_epsilon, attn.head_dim, parallel.is_first(attn.o_proj)
    return Layer(
        (
            attn.q_proj.outputs // width,
            norms[0].weight,
            *(linear.packed for linear in inner),
        ),
        (
            *(linear.bias for linear in inner),
            *(norm and norm.weight for norm in head_norms),
            eps,
            attn.scaling,
            window,
            residual,
        ),
        (
            mlp.up_proj.outputs,
            norms[1].weight,
            *(linear.packed for linear in outer),
            *(linear.bias for linear in outer),
            eps,
            residual,
        ),
        window,
        attn.k_proj.outputs // width,
        (width, width),
    )


def _window(base: Any, index: int) -> int | None:
    """By the model's class, which decides its masks whatever kind of config it has."""
    family = type(base).__name__
    if family.startswith("Qwen") and base.config.layer_types[index] != "sliding_attention":
        return None
    return None if family == "LlamaModel" else base.config.sliding_window


class Plan:
    """What the layers were when last read, with a snapshot that tells whether they still are."""

    def __init__(self, base: Any) -> None:
        modules, config = list(base.layers.modules()), base.config
        self.live: list[dict[Any, Any]] = [vars(config), _private.module_tables(base)[0]]
        for module in modules:
            self.live += [vars(module), *_private.module_tables(module), *_private.forward_hooks(module)]
        self.snapshot = [table.copy() for table in self.live]
        self.config, self.parameters = config, list(base.parameters())
        self.defaults = {name: getattr(config, name) for name in _DEFAULTS}
        self.layers: list[Layer] = []
        self.obstacle: str | None = None
        try:
            if config._attn_implementation != attention.NAME or not getattr(config, "is_causal", True):
                raise Unfit("the attention is not Ferrule's causal one")
            for name, module in base.layers.named_modules(prefix="layers"):
                _check_plain(name, module)
            used = base.layers[: config.num_hidden_layers]
            self.layers = [_read_layer(layer, _window(base, i)) for i, layer in enumerate(used)]
            if [layer.self_attn.layer_idx for layer in used] != list(range(len(used))) or not self.layers:
                raise Unfit("the layers are not numbered in order")
            self.summed = (
                used[0].self_attn.o_proj if type(used[0].mlp.down_proj) is parallel.SummedLinear else None
            )
        except Unfit as error:
            self.obstacle = str(error)

    def is_current(self, base: Any) -> bool:
        try:
            return base.config is self.config and self.live == self.snapshot
        except RuntimeError:  # two different tensors were compared
            return False


def _padding(mask: Any, batch: int, end: int) -> tuple[Tensor | None, Tensor | None]:
    """`starts` for padding on the left, or else a mask."""
    if mask is None:
        return None, None
    if not isinstance(mask, Tensor) or mask.shape != (batch, end):
        raise Unfit("attention_mask is not one flag for each token")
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
                output = BaseModelOutputWithPast(last_hidden_state=hidden, cache=cache)
                as_dict = kwargs.get("return_dict", self.model.config.return_dict)
                return output.to_tuple() if as_dict is False else output
            except Unfit as reason:
                _log.debug("running layer by layer, since %s", reason)
        return type(self.model).forward(self.model, *args, **kwargs)

    def run(self, *args: Any, **given: Any) -> tuple[Tensor, Any]:
        """Gives the last hidden state and the cache. Raises Unfit only before it has changed anything."""
        base, plan = self.model, self.current_plan()
        for name, value in (plan.defaults | given).items():
            if name not in _ARGUMENTS and value is not None and not (value is False and name in _DEFAULTS):
                raise Unfit(f"{name} is given")
        ids, x = args[0] if args else given.get("input_ids"), given.get("inputs_embeds")
        positions, cache = given.get("position_ids"), given.get("cache", given.get("past_key_values"))
        tokens: Any = x if ids is None else ids
        if plan.obstacle or _private.every_module_is_hooked():
            raise Unfit(plan.obstacle or "every module has a hook")
        if (
            len(args) > 1
            or (ids is None) == (x is None)
            or tokens.ndim != 2 + (ids is None)
            or not tokens.numel()
        ):
            raise Unfit("the inputs are unusual")
        if _private.watched(tokens, *(plan.parameters if torch.is_grad_enabled() else ())):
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
        attend, mlp = (operator_named(f"ferrule::{name}_block").direct for name in ("attention", "mlp"))
        (batch, count, _), dtype, summed = x.shape, x.dtype, plan.summed
        held_layers: list[Any] = cache.layers if cache is not None else [None] * len(plan.layers)
        for held, layer in zip(held_layers, plan.layers, strict=False):
            if held is None:
                room, at, dropped = (
                    Room(batch, count, layer.kv_heads, layer.widths, self.storage or dtype),
                    0,
                    0,
                )
            else:
                room = held.reserve(batch, count, layer.kv_heads, layer.widths, dtype)
                at, dropped = held.length, held.dropped
            first = (starts - dropped).clamp_(min=0) if dropped and starts is not None else starts
            rows = (
                None
                if mask is None
                else nn.functional.pad(mask[:, dropped:], (0, room.capacity - at - count))
            )
            x = attend(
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
                first,
                rows,
                *layer.attention_options,
            )
            x = mlp(summed.sum(x) if summed else x, *layer.mlp)
            x = summed.sum(x) if summed else x
        # Only now, so that a call that fails leaves the cache as it was.
        for held in cache.layers[: len(plan.layers)] if cache is not None else ():
            held.length += count
        return x

"""Reads a model of Llama's family into the fused operators' arguments, or finds why it cannot."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ferrule._torch import private
from ferrule._torch.builtin import ops
from ferrule.models import attention, parallel
from ferrule.models.layers import PackedLinear

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}

_DEFAULTS = ("output_hidden_states", "output_attentions", "use_cache")  # from the config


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
    return ops.rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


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


class Stack(NamedTuple):
    """The same for `decoder_layers`."""

    weights: tuple[Any, ...]
    options: tuple[Any, ...]


def _check_plain(name: str, module: nn.Module) -> None:
    hooks = [hook for table in private.forward_hooks(module) for hook in table.values()]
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


def _stacked(layers: list[Layer]) -> Stack | None:
    """If the layers differ in nothing but their numbers, and have no bias that `decoder_layers` lacks."""
    rows = [(*layer.attention_weights, *layer.attention_options, *layer.mlp) for layer in layers]
    if len({tuple((v.shape, v.dtype) if isinstance(v, Tensor) else v for v in row) for row in rows}) > 1:
        return None

    def by_argument(runs: Iterable[tuple[Any, ...]]) -> list[Any]:
        return [values if isinstance(values[0], Tensor) else values[0] for values in zip(*runs, strict=True)]

    heads, *inner = by_argument(layer.attention_weights for layer in layers)
    *biases, o_bias, q_norms, k_norms, eps, scale, window, _ = by_argument(
        layer.attention_options for layer in layers
    )
    size, *outer, gate_bias, up_bias, down_bias, _, _ = by_argument(layer.mlp for layer in layers)
    if o_bias or gate_bias or up_bias or down_bias or inner[1][0].dtype != outer[1][0].dtype:
        return None
    return Stack((heads, size, *inner, *outer), (*biases, q_norms, k_norms, eps, scale, window))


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
        self.live: list[dict[Any, Any]] = [vars(config), private.module_tables(base)[0]]
        for module in modules:
            self.live += [vars(module), *private.module_tables(module), *private.forward_hooks(module)]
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
            self.stack = None if self.summed else _stacked(self.layers)
        except Unfit as error:
            self.obstacle = str(error)

    def is_current(self, base: Any) -> bool:
        try:
            return base.config is self.config and self.live == self.snapshot
        except RuntimeError:  # two different tensors were compared
            return False

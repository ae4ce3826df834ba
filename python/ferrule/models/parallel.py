"""Tensor parallelism: each rank keeps some heads, some of the MLP's columns and some of the vocabulary."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ferrule._capture import tracer
from ferrule._torch.builtin import ops
from ferrule.models.weights.layers import Packed, PackedEmbedding, PackedLinear, derived_class

# Those whose layers are known to have the parts that `Sharding` cuts.
_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}


def _together(function: Callable[[Tensor], Tensor], x: Tensor, shape: Sequence[int]) -> Tensor:
    """A call that the ranks make together, between two programs."""
    trace = tracer.current()
    return trace.opaque(function, shape, x, is_effect=True) if trace else function(x)


class _Shard(nn.Module):
    """It goes before the layer's own class, whether that is packed or not."""

    group: Any  # None for the default one

    def sum(self, x: Tensor) -> Tensor:
        total = x.to(torch.float32, copy=True)
        distributed.all_reduce(total, group=self.group)
        return total.to(x.dtype)


class _Summed(_Shard):
    """Has some of the inputs. The first rank has the bias."""

    def forward(self, input: Tensor) -> Tensor:
        part = super().forward(input)
        return _together(self.sum, part, part.shape)


class _Gathered(_Shard):
    """Has some of the outputs."""

    spans: list[range]

    def forward(self, input: Tensor) -> Tensor:
        return _together(self.gather, super().forward(input), (*input.shape[:-1], self.spans[-1].stop))

    def gather(self, part: Tensor) -> Tensor:
        own = nn.functional.pad(part, (0, max(map(len, self.spans)) - part.shape[-1]))
        parts = [torch.empty_like(own) for _ in self.spans]
        distributed.all_gather(parts, own, group=self.group)
        return torch.cat([part[..., : len(span)] for part, span in zip(parts, self.spans, strict=True)], -1)


class _Sharded(_Shard):
    spans: list[range]
    embedding_dim: int

    def forward(self, input: Tensor) -> Tensor:
        return _together(self.look_up, input, (*input.shape, self.embedding_dim))

    def look_up(self, input: Tensor) -> Tensor:
        extremes = torch.stack([input, -input])
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX, group=self.group)
        if not torch.equal(extremes[0], -extremes[1]):
            raise ValueError("every rank must be given the same input_ids, and these differ")
        span, size = self.spans[distributed.get_rank(self.group)], self.spans[-1].stop
        if input.numel() and not 0 <= input.min() <= input.max() < size:
            raise IndexError(f"input_ids must be from 0 to {size - 1}, got {input.min()} to {input.max()}")
        rows, elsewhere = ops.get_masked_input_and_mask(input, span.start, span.stop, 0, size, size)
        return self.sum(super().forward(rows).masked_fill_(elsewhere[..., None], 0))


class SummedLinear(_Summed, PackedLinear):
    pass


class GatheredLinear(_Gathered, PackedLinear):
    pass


class ShardedEmbedding(_Sharded, PackedEmbedding):
    pass


def _spans(count: int, ranks: int, unit: int = 1) -> list[range]:
    """Nearly equal, and in whole units if there are enough."""
    unit = unit if count >= 4 * unit * ranks else 1
    edges = [min(-(-count // unit) * rank // ranks * unit, count) for rank in range(ranks + 1)]
    return [range(edges[rank], edges[rank + 1]) for rank in range(ranks)]


def _head_spans(heads: int, kv_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. With more ranks than KV heads, several hold the same one."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        return [(range(own.start * group, own.stop * group), own) for own in _spans(kv_heads, ranks)]
    return [
        (range(head * group + own.start, head * group + own.stop), range(head, head + 1))
        for head, sharers in enumerate(_spans(ranks, kv_heads))
        for own in _spans(group, len(sharers))
    ]


def _cut(tensor: Tensor, dim: int, span: range, width: int = 1) -> nn.Parameter:
    return nn.Parameter(tensor.detach().narrow(dim, span.start * width, len(span) * width), False)


def _keep_outputs(linear: Any, span: range, width: int = 1) -> None:
    linear.weight, linear.out_features = _cut(linear.weight, 0, span, width), len(span) * width
    linear.bias = None if linear.bias is None else _cut(linear.bias, 0, span, width)


def _keep_inputs(linear: Any, span: range, width: int, rank: int) -> None:
    linear.weight, linear.in_features = _cut(linear.weight, 1, span, width), len(span) * width
    linear.bias = linear.bias if rank == 0 else None


class Sharding:
    """Checks a model, then cuts its layers before they are packed, and joins the ranks."""

    def __init__(self, model: Any, group: Any) -> None:
        kind = type(getattr(model, "base_model", None))
        known = [
            (f"transformers.models.{home}.modeling_{home}", f"{name}Model")
            for home, name in _FAMILIES.items()
        ]
        if (kind.__module__, kind.__name__) not in known:
            raise ValueError(
                f"accelerate: tensor_parallel needs one of {', '.join(_FAMILIES.values())}, "
                f"got {type(model).__name__}"
            )
        if not distributed.is_initialized():
            raise RuntimeError("accelerate: tensor_parallel needs torch.distributed.init_process_group first")
        self.model, self.group = model, None if group is True else group
        self.rank, self.ranks = distributed.get_rank(self.group), distributed.get_world_size(self.group)
        config, base = model.config, model.base_model
        for name in ("num_attention_heads", "intermediate_size", "vocab_size"):
            if getattr(config, name) < self.ranks:
                raise ValueError(
                    f"accelerate: {name} must be at least the {self.ranks} ranks, got {getattr(config, name)}"
                )
        self.head = getattr(model, "lm_head", None)
        for name, module in base.layers.named_modules(prefix="layers"):
            if name.endswith("_proj") and (type(module) is not nn.Linear or "forward" in vars(module)):
                raise ValueError(
                    f"accelerate: tensor_parallel needs plain linear layers, but {name} is not one"
                )
        if type(base.embed_tokens) is not nn.Embedding or type(self.head) not in (nn.Linear, type(None)):
            raise ValueError("accelerate: tensor_parallel needs a plain embedding and lm_head")
        self.vocabulary = _spans(base.embed_tokens.weight.shape[0], self.ranks, 16)

    def cut(self) -> None:
        config, base = self.model.config, self.model.base_model
        queries, keys = _head_spans(config.num_attention_heads, config.num_key_value_heads, self.ranks)[
            self.rank
        ]
        for layer in base.layers:
            attn, mlp = layer.self_attn, layer.mlp
            columns = _spans(mlp.up_proj.out_features, self.ranks, 32)[self.rank]
            _keep_outputs(attn.q_proj, queries, attn.head_dim)
            _keep_outputs(attn.k_proj, keys, attn.head_dim)
            _keep_outputs(attn.v_proj, keys, attn.head_dim)
            _keep_inputs(attn.o_proj, queries, attn.head_dim, self.rank)
            _keep_outputs(mlp.gate_proj, columns)
            _keep_outputs(mlp.up_proj, columns)
            _keep_inputs(mlp.down_proj, columns, 1, self.rank)
            attn.num_key_value_groups = len(queries) // len(keys)
        tokens, table = self.vocabulary[self.rank], base.embed_tokens
        tied = self.head is not None and self.head.weight is table.weight
        table.weight = _cut(table.weight, 0, tokens)
        if self.head is not None:
            _keep_outputs(self.head, tokens)
            self.head.weight = table.weight if tied else self.head.weight

    def join(self) -> None:
        """Before the layers are packed, for calibration, and again after."""
        base = self.model.base_model
        shards: list[tuple[Any, type]] = [(base.embed_tokens, ShardedEmbedding), (self.head, GatheredLinear)]
        for layer in base.layers:
            shards += [(layer.self_attn.o_proj, SummedLinear), (layer.mlp.down_proj, SummedLinear)]
        for module, kind in shards:
            if module is not None:
                plain = nn.Embedding if kind is ShardedEmbedding else nn.Linear
                module.__class__ = (
                    kind if isinstance(module, Packed) else derived_class(kind.__bases__[0], plain)
                )
                vars(module).update(group=self.group, spans=self.vocabulary)


def share_random_state(model: Any) -> None:
    """So that every rank samples the same tokens."""
    table = getattr(model.base_model, "embed_tokens", None)
    if isinstance(table, ShardedEmbedding):
        state = torch.get_rng_state()
        distributed.broadcast(state, group=table.group, group_src=0)
        torch.set_rng_state(state)

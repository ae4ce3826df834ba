"""Tensor parallelism: each rank keeps a part of the layers that the model's `tp_plan` names."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ferrule._capture import tracer
from ferrule._torch.builtin import ops
from ferrule.models.weights.calibration import inferring
from ferrule.models.weights.layers import Packed, PackedEmbedding, PackedLinear, derived_class

_WHOLE = "replicate", "replicated_with_grad_allreduce"
_COLUMNS, _VOCABULARY = 32, 16  # a rank's are a multiple of these, as packed weights need


def _together(function: Callable[[Tensor], Tensor], x: Tensor, shape: Sequence[int]) -> Tensor:
    """A call that the ranks make together, between two programs."""
    trace = tracer.current()
    return trace.opaque(function, shape, x, is_effect=True) if trace else function(x)


class _Shard(nn.Module):
    """It goes before the layer's own class, whether that is packed or not."""

    group: Any  # None for the default one
    rank: int

    def sum(self, x: Tensor) -> Tensor:
        total = x.to(torch.float32, copy=True)
        distributed.all_reduce(total, group=self.group)
        return total.to(x.dtype)


class _Summed(_Shard):
    """Has some of the inputs. The first rank has the bias."""

    def forward(self, input: Tensor) -> Tensor:
        part = super().forward(input)
        return _together(self.sum, part, part.shape)


class _Split(_Summed):
    """Is given all the inputs."""

    spans: list[range]

    def forward(self, input: Tensor) -> Tensor:
        span = self.spans[self.rank]
        return super().forward(input[..., span.start : span.stop])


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


class SplitLinear(_Split, PackedLinear):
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


def _is_plain(module: Any) -> bool:
    return type(module) is nn.Linear and "forward" not in vars(module)


def _keeps_columns_apart(block: nn.Module, firsts: Sequence[Any], last: Any) -> bool:
    """Tries an MLP with stand-ins for its layers, on a few columns and then on half of them."""
    draws = torch.Generator().manual_seed(0)
    outputs, given = (
        torch.randn(len(firsts), 1, 16, 64, generator=draws, dtype=last.weight.dtype),
        list[Tensor](),
    )
    x = outputs.new_zeros(1, 16, last.out_features)

    def keep(columns: Tensor) -> Tensor:
        given.append(columns[..., :32])
        return x

    try:
        vars(last)["forward"] = keep
        for width in (64, 32):
            for linear, output in zip(firsts, outputs, strict=True):
                vars(linear)["forward"] = lambda _, own=output[..., :width]: own.clone()
            with inferring(block):
                block(x)
        return len(given) == 2 and torch.allclose(given[0], given[1], 1e-2, 1e-5)
    except (RuntimeError, TypeError, ValueError):
        return False
    finally:
        for linear in (*firsts, last):
            vars(linear).pop("forward", None)


def _styles(model: Any) -> dict[nn.Module, str]:
    plan = getattr(model, "tp_plan", None) or {}
    generic = {module: re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name, module in model.named_modules()}
    return {module: plan[name] for module, name in generic.items() if name in plan}


_PACKED: dict[type, type] = {
    _Summed: SummedLinear,
    _Split: SplitLinear,
    _Gathered: GatheredLinear,
    _Sharded: ShardedEmbedding,
}


class Sharding:
    """Checks a model, then cuts its layers before they are packed, and joins the ranks. A block that has
    anything which the plan does not explain stays whole on every rank."""

    def __init__(self, model: Any, group: Any) -> None:
        if not distributed.is_initialized():
            raise RuntimeError("accelerate: tensor_parallel needs torch.distributed.init_process_group first")
        self.group = None if group is True else group
        self.rank, self.ranks = distributed.get_rank(self.group), distributed.get_world_size(self.group)
        self.styles = _styles(model)
        self.cuts: list[Callable[[], None]] = []
        self.shards: dict[nn.Module, tuple[type, list[range]]] = {}
        for name, module in model.named_modules():
            if (
                "wise" in self.styles.get(module, "")
                and isinstance(getattr(module, "base_layer", module), nn.Linear)
                and not _is_plain(module)
            ):
                raise ValueError(
                    f"accelerate: tensor_parallel needs plain linear layers, but {name} is not one"
                )
        head = model.get_output_embeddings() if self.styles else None
        for module in model.modules():
            self._plan_block(module)
            if module is not head and _is_plain(module):
                self._plan_layer(module)
        if not self.shards:
            raise ValueError(
                "accelerate: tensor_parallel needs a model with a tp_plan that it can follow, got "
                f"{type(model).__name__}"
            )
        self._plan_vocabulary(model, model.get_input_embeddings(), head)

    def _need(self, count: int, what: str) -> None:
        if count < self.ranks:
            raise ValueError(f"accelerate: {what} must be at least the {self.ranks} ranks, got {count}")

    def _spans(self, count: int, unit: int) -> list[range]:
        self._need(count, "a layer's width")
        return _spans(count, self.ranks, unit)

    def _later(self, function: Callable[..., None], *arguments: Any) -> None:
        self.cuts.append(functools.partial(function, *arguments))

    def _plan_layer(self, linear: Any) -> None:
        """One whose inputs and outputs are whole."""
        if self.styles.get(linear) == "colwise_gather_output":
            self.shards[linear] = _Gathered, (spans := self._spans(linear.out_features, _COLUMNS))
            self._later(_keep_outputs, linear, spans[self.rank])
        elif self.styles.get(linear) == "rowwise_split_input":
            self.shards[linear] = _Split, (spans := self._spans(linear.in_features, _COLUMNS))
            self._later(_keep_inputs, linear, spans[self.rank], 1, self.rank)

    def _plan_block(self, block: Any) -> None:
        """Attention or an MLP: layers that give a rank's part, and one that sums the parts."""
        firsts, lasts = (
            [m for m in block.children() if self.styles.get(m) == style and _is_plain(m)]
            for style in ("colwise", "rowwise")
        )
        is_attention = "Attention" in type(block).__name__
        width = getattr(block, "head_dim", None) if is_attention else 1
        known = {
            p
            for m in block.children()
            if m in (*firsts, *lasts) or self.styles.get(m) in _WHOLE
            for p in m.parameters()
        }
        if not (firsts and len(lasts) == 1 and width) or any(
            p not in known and p.shape not in ((), (1,), (width,)) for p in block.parameters()
        ):
            return
        sizes, whole = {m.out_features for m in firsts}, lasts[0].in_features
        if is_attention:
            heads, kv_heads = whole // width, min(sizes) // width
            if (
                sizes != {heads * width, kv_heads * width}
                or heads % kv_heads
                or len(firsts) < 3
                or hasattr(block, "sinks")
            ):
                return
            self._need(heads, "num_attention_heads")
            own, of_keys = _head_spans(heads, kv_heads, self.ranks)[self.rank]
            self._later(setattr, block, "num_key_value_groups", len(own) // len(of_keys))
        elif sizes == {whole} and _keeps_columns_apart(block, firsts, lasts[0]):
            own = of_keys = self._spans(whole, _COLUMNS)[self.rank]
        else:
            return
        for linear in firsts:
            self._later(_keep_outputs, linear, own if linear.out_features == whole else of_keys, width)
        self._later(_keep_inputs, lasts[0], own, width, self.rank)
        self.shards[lasts[0]] = _Summed, []

    def _plan_vocabulary(self, model: Any, table: Any, head: Any) -> None:
        holders = [m for m in model.modules() if any(p is table.weight for p in m.parameters(recurse=False))]
        shares_table = type(table) is nn.Embedding and all(
            m is table or (m is head and _is_plain(m)) for m in holders
        )
        if shares_table:
            self.shards[table] = _Sharded, (spans := self._spans(len(table.weight), _VOCABULARY))
            self._later(lambda: setattr(table, "weight", _cut(table.weight, 0, spans[self.rank])))
        if _is_plain(head) and (shares_table or head not in holders):
            self.shards[head] = _Gathered, (rows := self._spans(head.out_features, _VOCABULARY))
            self._later(_keep_outputs, head, rows[self.rank])
            if head in holders:
                self._later(lambda: setattr(head, "weight", table.weight))

    def cut(self) -> None:
        for cut in self.cuts:
            cut()

    def join(self) -> None:
        """Before the layers are packed, for calibration, and again after."""
        for module, (kind, spans) in self.shards.items():
            plain = nn.Embedding if kind is _Sharded else nn.Linear
            module.__class__ = _PACKED[kind] if isinstance(module, Packed) else derived_class(kind, plain)
            vars(module).update(group=self.group, rank=self.rank, spans=spans)


def _shard_in(model: Any) -> _Shard | None:
    is_shared = getattr(getattr(model, "ferrule_settings", None), "tensor_parallel", False)
    return next((m for m in model.modules() if isinstance(m, _Shard)), None) if is_shared else None


def share_random_state(model: Any) -> None:
    """So that every rank samples the same tokens."""
    if shard := _shard_in(model):
        state = torch.get_rng_state()
        distributed.broadcast(state, group=shard.group, group_src=0)
        torch.set_rng_state(state)


def group_beside(model: Any) -> Any:
    """A new group of a shared model's ranks, whose messages cannot mix with the model's. None for another."""
    if not (shard := _shard_in(model)):
        return None
    ranks = distributed.get_process_group_ranks(shard.group or distributed.group.WORLD)
    return distributed.new_group(ranks, backend="gloo", use_local_synchronization=True)


def on_any_rank(group: Any, flag: bool) -> bool:
    distributed.all_reduce(flags := torch.tensor([int(flag)]), group=group)
    return bool(flags)


def of_first_rank(group: Any, value: Any) -> Any:
    values = [value]
    if group is not None:
        distributed.broadcast_object_list(values, group=group, group_src=0)
    return values[0]

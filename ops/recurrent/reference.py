"""The recurrent operators in plain PyTorch, a token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, state: Tensor | None = None, silu: bool = False
) -> tuple[Tensor, Tensor]:
    (batch, length, channels), width = x.shape, weight.shape[1]
    tokens = torch.cat([x.new_zeros(batch, channels, width) if state is None else state, x.mT], 2)
    y = (_wide(tokens).unfold(2, width, 1)[:, :, 1:] * _wide(weight)[:, None]).sum(3).mT
    y = y if bias is None else y + bias
    return (functional.silu(y) if silu else y).to(x.dtype).contiguous(), tokens[..., length:].contiguous()


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    normalize: bool = False,
) -> tuple[Tensor, Tensor]:
    batch, length, heads, width = value.shape
    q, k = (_wide(x).repeat_interleave(heads // key.shape[2], 2)[..., None] for x in (query, key))
    if normalize:
        q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    s, rows = q.new_zeros(batch, heads, key.shape[3], width), [_wide(value[:, :0])]
    s = s if state is None else s + state
    for t in range(length):
        s = s * gate[:, t, :, :, None].exp()
        s = s + k[:, t] * (beta[:, t, :, None] * (value[:, t] - (k[:, t] * s).sum(2)))[:, :, None]
        rows.append((q[:, t] * s).sum(2)[:, None] * key.shape[3] ** -0.5)
    return torch.cat(rows, 1).to(value.dtype), s


def selective_scan(
    x: Tensor, step: Tensor, rate: Tensor, to_state: Tensor, from_state: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    (batch, length, channels), heads, (groups, size) = x.shape, len(rate), to_state.shape[2:]
    step, rate = step.repeat_interleave(channels // heads, 2), rate.repeat_interleave(channels // heads, 0)
    s, rows = step.new_zeros(batch, channels, size), [step[:, :0]]
    s = s if state is None else s + state
    for t in range(length):
        b, c = (own[:, t].repeat_interleave(channels // groups, 1) for own in (to_state, from_state))
        s = (step[:, t, :, None] * rate).exp() * s + (step[:, t] * x[:, t])[..., None] * b
        rows.append((s * c).sum(2)[:, None])
    return torch.cat(rows, 1), s


def _packed(
    step: Callable[[slice, Tensor | None], tuple[Tensor, Tensor]],
    states: Tensor,
    sequences: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> Tensor:
    rows, state = [step(slice(0), None)[0]], None
    for t, (sequence, target) in enumerate(zip(sequences.tolist(), targets.tolist(), strict=True)):
        if t == 0 or sequence != sequences[t - 1]:
            state = None if sources[sequence] < 0 else states[sources[sequence], None]
        y, state = step(slice(t, t + 1), state)
        rows.append(y)
        if target >= 0:
            states[target] = state[0]
    return torch.cat(rows, 1)


def packed_causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    sequences: Tensor,
    sources: Tensor,
    targets: Tensor,
    silu: bool = False,
) -> Tensor:
    return _packed(
        lambda t, s: causal_conv1d(x[:, t], weight, bias, s, silu), states, sequences, sources, targets
    )


def packed_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
    beta: Tensor,
    states: Tensor,
    sequences: Tensor,
    sources: Tensor,
    targets: Tensor,
    normalize: bool = False,
) -> Tensor:
    def step(t: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return gated_delta_rule(query[:, t], key[:, t], value[:, t], gate[:, t], beta[:, t], state, normalize)

    return _packed(step, states, sequences, sources, targets)


def packed_selective_scan(
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    to_state: Tensor,
    from_state: Tensor,
    states: Tensor,
    sequences: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> Tensor:
    def scan(t: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return selective_scan(x[:, t], step[:, t], rate, to_state[:, t], from_state[:, t], state)

    return _packed(scan, states, sequences, sources, targets)


def _hidden_products(hidden: Tensor, weight: Tensor, bias: Tensor | None, gates: int) -> Tensor:
    products = hidden @ weight.transpose(0, 1).flatten(1)[:, :gates].to(hidden.dtype)
    return products if bias is None else products + bias


def lstm(
    products: Tensor,
    weight: Tensor,
    hidden: Tensor,
    cell: Tensor,
    bias: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    h, c, rows = _wide(hidden), _wide(cell), [_wide(hidden)[None][:0]]
    for given in products.flip(0) if reverse else products:
        i, f, g, o = (given + _hidden_products(h, weight, bias, given.shape[1])).tensor_split(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        rows.append((h := o.sigmoid() * c.tanh())[None])
    return torch.cat(rows[::-1] if reverse else rows).to(hidden.dtype), c.to(cell.dtype, copy=True)


def gru(
    products: Tensor, weight: Tensor, hidden: Tensor, bias: Tensor | None = None, reverse: bool = False
) -> Tensor:
    h, rows = _wide(hidden), [_wide(hidden)[None][:0]]
    for given in products.flip(0) if reverse else products:
        x, own = (
            given.tensor_split(3, 1),
            _hidden_products(h, weight, bias, given.shape[1]).tensor_split(3, 1),
        )
        candidate = (x[2] + (x[0] + own[0]).sigmoid() * own[2]).tanh()
        rows.append((h := candidate + (x[1] + own[1]).sigmoid() * (h - candidate))[None])
    return torch.cat(rows[::-1] if reverse else rows).to(hidden.dtype)

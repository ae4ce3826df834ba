"""Spoils valid calls: wrong ranks, dtypes, sizes, strides, indices and numbers."""

import json
import math
import os

import torch

from ferrule._build.paths import builtin_library
from ferrule._check.cases import draw_examination
from ferrule._check.inputs import Inputs, Placed
from ferrule._torch.operator import Operator
from ferrule._torch.registry import operator_named
from ferrule._torch.signature import map_tensors, tensors

CALLS = int(os.environ.get("FERRULE_TEST_CALLS", 2))  # valid ones, for each overload
SEED = int(os.environ.get("FERRULE_TEST_SEED", 0))
OVERLOADS = [
    (operator_named(name), entry)
    for entry in json.loads((builtin_library() / "library.json").read_bytes())["ops"]
    for name in filter(None, (entry["name"], entry["out"]))
]

INTEGERS = (2**31 - 1, 2**31, -(2**31), 2**32, 2**32 + 1, 2**61, 2**62, 2**63 - 1, 1 - 2**63, -(2**63))
VAST = 2**40
FLOATS = (0.0, -1.0, math.inf, -math.inf, math.nan)
DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint32),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e5m2),
)


def label_of(value):
    return value.definition.signature.label if isinstance(value, Operator) else ""


def valid_call(op, entry, seed, number):
    """The samples are large, so they are left out. Dtypes take turns, so long steps reach more of them."""
    values = draw_examination(entry | {"samples": []}, seed, 43 * number)[1].inputs.restore()
    outs = op.definition.describe(torch.device("meta"), *values) if op.definition.base else ()
    return [*values, *(torch.full([*t.shape, 1 + number % 2], 3, dtype=t.dtype)[..., 0] for t in outs)]


def resized(t, sizes):
    if 0 in sizes:
        return t.new_empty(sizes)
    flat = t.reshape(-1) if t.numel() else t.new_ones(1)
    return flat[torch.arange(math.prod(sizes)) % len(flat)].reshape(sizes)


def other_integer(rng, value):
    near = (0, 1, -1, -2, value - 1, value + 1, -value, 2 * value, 64, 1000)
    return min(max(rng.choice(rng.choice((near, INTEGERS))), -(2**63)), 2**63 - 1)


def wrong_rank(rng, t):
    shape = list(t.shape)
    return resized(
        t, rng.choice(([], [t.numel()], shape[1:], shape[:-1], [1, *shape], [*shape, 1], [1] * 20))
    )


def wrong_dtype(rng, t):
    return (t.real if t.is_complex() else t).to(rng.choice(DTYPES))


def wrong_size(rng, t):
    sizes = list(t.shape) or [1]
    dim = rng.randrange(len(sizes))
    sizes[dim] = rng.choice((0, 1, max(sizes[dim] - 1, 0), sizes[dim] + 1, 2 * sizes[dim]))
    return resized(t, sizes)


def odd_strides(rng, t):
    """The same values in another order with gaps, or else one dimension that overlaps the others."""
    strides, step = [0] * t.ndim, rng.choice((1, 1, 2))
    for dim in rng.sample(range(t.ndim), t.ndim):
        # The stride of a single element is never used, so it may be anything.
        strides[dim] = rng.choice((0, VAST, step)) if t.shape[dim] == 1 else step
        step *= max(t.shape[dim], 1)
    moved = resized(t, [step + sum(t.shape) + 1]).as_strided(t.shape, strides, 1).copy_(t)
    if t.ndim and rng.random() < 0.4:
        strides[rng.randrange(t.ndim)] = rng.choice((0, 1))
    return moved.as_strided(t.shape, strides)


def wrong_index(rng, t):
    if t.dtype not in (torch.int32, torch.int64) or not t.numel():
        return odd_strides(rng, t)
    flat, limits = t.reshape(-1).clone(), torch.iinfo(t.dtype)
    value = other_integer(rng, int(flat.max()))
    flat[rng.choice((0, -1, rng.randrange(len(flat))))] = min(max(value, limits.min), limits.max)
    return flat.view(t.shape)


def spoil(rng, code, value, others):
    """Another value of the schema's type."""
    if code[0] == "?":
        return None if value is not None and rng.random() < 0.15 else spoil(rng, code[1:], value, others)
    if code[0] == "[":
        items = list(value or [])
        if not items or rng.random() < 0.3:
            return rng.choice(([], items[1:], [*items, spoil(rng, code[1:], None, others)], items * 9))
        at = rng.randrange(len(items))
        items[at] = spoil(rng, code[1:], items[at], others)
        return items
    if code == "T":
        if value is None or rng.random() < 0.1:
            alike = [t for t in others if value is not None and t is not value and t.shape == value.shape]
            return rng.choice(alike or others or [torch.ones(2)])
        return rng.choice((wrong_rank, wrong_dtype, wrong_size, odd_strides, wrong_index, wrong_index))(
            rng, value
        )
    if code == "i":
        return other_integer(rng, value or 0)
    return rng.choice(
        {"f": FLOATS, "b": [not value], "d": DTYPES, "s": ["", "?"], "D": ["cpu"], "e": [value]}[code]
    )


def replace_size(value, old, new):
    if isinstance(value, list | tuple):
        return [replace_size(item, old, new) for item in value]
    if isinstance(value, torch.Tensor):
        return resized(value, [new if n == old else n for n in value.shape])
    return new if type(value) is int and value == old else value


def resize_everywhere(rng, values):
    """Changes one size wherever it appears, which gets past more checks than a change to one argument."""
    old = rng.choice([n for t in tensors(values) for n in t.shape] or [1])
    return replace_size(values, old, rng.choice((0, 0, 1, 2, old + 1)))


def make_vast(rng, values):
    """An empty tensor's other sizes cost no memory, so they may be anything."""
    values = replace_size(values, rng.choice([n for t in tensors(values) for n in t.shape] or [1]), 0)
    free = {n for t in tensors(values) for n in t.shape}
    free -= {n for t in tensors(values) for n in t.shape if t.numel() or t.shape.count(n) > 1} | {0}
    return replace_size(values, rng.choice(sorted(free)), VAST) if free else values


def spoiled(rng, params, values):
    values = list(values)
    if rng.random() < 0.1:
        return make_vast(rng, values)
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        if rng.random() < 0.12:
            values = resize_everywhere(rng, values)
        else:
            # `unsafe` is the caller's promise that the indices are right.
            weights = [0 if p.name == "unsafe" else 1 + ("i" in p.code) for p in params]
            at = rng.choices(range(len(params)), weights)[0]
            values[at] = spoil(rng, params[at].code, values[at], tensors(values))
    return values


class TightInputs(Inputs):
    """Copies that keep their strides and have no memory to spare, so that a sanitizer sees any overrun."""

    def __init__(self, params, values):
        self.placed, made = [], {}

        def place(param, t):
            if id(t) not in made:
                span = (
                    1 + sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True)) if t.numel() else 0
                )
                buffer = t.as_strided([span], [1]).clone()
                tensor = buffer.as_strided(t.shape, t.stride())
                made[id(t)] = Placed(param.name, False, tensor, buffer, buffer.clone())
                self.placed.append(made[id(t)])
            made[id(t)].written |= param.written
            return made[id(t)].tensor

        self.values = [
            map_tensors(lambda t, p=p: place(p, t), v) for p, v in zip(params, values, strict=True)
        ]

    def changed(self):
        return [
            p.name
            for p in self.placed
            if not torch.equal(p.buffer.view(torch.uint8), p.original.view(torch.uint8))
        ]


def shown(value):
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(shown, value)) + "]"
    if not isinstance(value, torch.Tensor):
        return repr(value)
    is_index = value.dtype in (torch.int32, torch.int64) and value.numel()
    span = f" from {value.min()} to {value.max()}" if is_index else ""
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}/{list(value.stride())}{span}"

"""Rules for the complex numbers of rotary embeddings. A program holds only their real and imaginary parts."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ferrule._capture import index_rules  # noqa: F401  (it fills RULES)
from ferrule._capture.formula_rules import Terms
from ferrule._capture.graph import Graph
from ferrule._capture.nodes import InParts, Node, is_size, leaves, require
from ferrule._capture.rules import RULES, Rule, rule
from ferrule._capture.view_rules import unsqueeze

_MOVES = "to contiguous clone view reshape flatten unsqueeze squeeze transpose permute expand __getitem__"


@rule("view_as_complex")
def _from_pairs(g: Graph, dtype: Any, input: Node) -> Node:
    require(input.dtype == torch.float32 and g.sizes.equal(input.dims[-1], 2))
    last = len(input.dims) - 1
    raise InParts(*(g.reshape(g.narrow(input, last, index, 1), input.dims[:-1]) for index in range(2)))


@rule("polar")
def _polar(g: Graph, dtype: Any, abs: Node, angle: Node) -> Node:
    require(dtype == torch.complex64)
    f = Terms(g, torch.float32)
    raise InParts(f.mul(abs, f.cos(angle)), f.mul(abs, f.sin(angle)))


@rule("view_as_real")
def _to_pairs(g: Graph, dtype: Any, input: Node) -> Node:
    require(input in g.parts)
    return g.cat([unsqueeze(g, dtype, part, -1) for part in g.parts[input]], -1, dtype)


def _multiply(g: Graph, input: Any, other: Any) -> Node:
    f, (a, b) = Terms(g, torch.float32), g.parts[input]
    if type(other) is Node and other in g.parts:
        c, d = g.parts[other]
        raise InParts(f.sub(f.mul(a, c), f.mul(b, d)), f.add(f.mul(a, d), f.mul(b, c)))
    require(other.dtype == torch.float32 if type(other) is Node else type(other) is float or is_size(other))
    raise InParts(f.mul(a, other), f.mul(b, other))


def _move(usual: Rule, g: Graph, x: Node, *args: Any, **kwargs: Any) -> Node:
    require(not any(type(value) is torch.dtype and value != x.dtype for value in leaves((args, kwargs))))
    parts = tuple(usual(g, torch.float32, part, *args, **kwargs) for part in g.parts[x])
    if parts == g.parts[x]:
        return x
    raise InParts(*parts)


def _with_parts(usual: Rule, own: Rule, g: Graph, dtype: Any, /, *args: Any, **kwargs: Any) -> Any:
    if dtype == torch.complex64 and args and type(args[0]) is Node and args[0] in g.parts:
        return own(g, *args, **kwargs)
    return usual(g, dtype, *args, **kwargs)


for _name in (*_MOVES.split(), "mul", "__mul__", "__rmul__"):
    for _function in {getattr(home, _name, None) for home in (torch, Tensor)} & RULES.keys():
        _own: Rule = _multiply if "mul" in _name else functools.partial(_move, RULES[_function])
        RULES[_function] = functools.partial(_with_parts, RULES[_function], _own)

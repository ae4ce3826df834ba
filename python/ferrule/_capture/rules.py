"""What PyTorch's functions mean, as views, formulas and steps. A function with no rule stays in PyTorch.

A rule gets the graph and the result's dtype, then the call's arguments, with nodes for its tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import functional

Rule = Callable[..., Any]
RULES: dict[Any, Rule] = {}
_Rule = TypeVar("_Rule", bound=Rule)


def rule(names: str, homes: tuple[Any, ...] = (torch, torch.Tensor, functional)) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        for home in homes:
            for name in names.split():
                found = getattr(home, name, None)
                if callable(found) and not isinstance(found, type):
                    RULES[found] = function
        return function

    return register

"""What other parts of PyTorch learn of the operators, once the program imports those parts."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from ferrule._runtime.imports import after_import
from ferrule._torch import private, sharding
from ferrule._torch.operator import Operator

_known: list[Operator] = []


def _count(name: str, *args: Any, out_val: Any = None, **kwargs: Any) -> Any:
    """The counter does not say which overload ran."""
    for op in _known:
        definition = op.definition
        if (
            op.name.partition(".")[0] == name
            and definition.flops
            and private.accepts(op.public, args, kwargs)
        ):
            return definition.flops(*definition.inputs(definition.signature.bind(args, kwargs)))
    return 0


def _count_flops(op: Operator) -> None:
    if op.definition.flops:
        register = importlib.import_module("torch.utils.flop_counter").register_flop_formula
        with contextlib.suppress(RuntimeError):  # another overload has it, or the user's own formula
            register(op.public.overloadpacket, get_raw=True)(
                functools.partial(_count, op.name.partition(".")[0])
            )


def _refuse_jagged(op: Operator) -> None:
    def refuse(*_: Any) -> None:
        raise RuntimeError(
            f"{op.definition.signature.label}: a tensor must be dense, got a jagged one. Pass x.values() and "
            "x.offsets(), or pad it with x.to_padded_tensor(0)."
        )

    kind = sys.modules[private.JAGGED].NestedTensor
    torch.library.register_torch_dispatch(op.public, kind, refuse, lib=op.libraries[0])


_ACTIONS: dict[str, Callable[[Operator], None]] = {
    "torch.utils.flop_counter": _count_flops,
    "torch.distributed.tensor": sharding.register,
    private.JAGGED: _refuse_jagged,
}
_imported: list[Callable[[Operator], None]] = []


def introduce(op: Operator) -> None:
    """After each of its definitions."""
    if op not in _known:
        _known.append(op)
        for action in _imported:
            action(op)
    elif _count_flops in _imported:
        _count_flops(op)


def _catch_up(action: Callable[[Operator], None]) -> None:
    _imported.append(action)
    for op in _known:
        action(op)


for _module, _action in _ACTIONS.items():
    after_import(_module, functools.partial(_catch_up, _action))

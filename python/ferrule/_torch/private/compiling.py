"""torch.compile, torch.export and symbolic sizes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.traceback
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode

from ferrule._torch.private.operators import written_by

assume: Callable[[Any], None] = torch._check


def is_being_compiled() -> bool:
    """Whether AOTAutograd is tracing forward and backward."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def hint(value: Any) -> Any:
    """The example's value of a symbolic number, without guarding on it. None if it depends on data."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def forget_sizes_not_in(results: list[torch.Tensor]) -> None:
    """A new size that no result has, or that a clause has tied to others, is not for the tracer to find."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    mode = torch._guards.detect_fake_mode()
    if mode and mode.shape_env:
        pending, used = mode.shape_env.pending_fresh_unbacked_symbols, free_unbacked_symbols(results)
        pending[:] = [s for s in pending if s in used and s not in mode.shape_env.replacements]


def keep_every_call(op: OpOverload) -> None:
    """Tracers then keep calls in order. A tag does not stop them merging calls with equal arguments."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(op, effects._EffectType.ORDERED)


def reset_dynamo() -> None:
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def functionalize_draws(
    op: OpOverload, barrier: Callable[[Any], None] | None, library: torch.library.Library
) -> None:
    """For a random operator under Inductor. A barrier is traced on what it writes before each call, and
    on that and its results afterwards."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        inductor = sys.modules.get("torch._inductor.virtualized")
        if torch.compiler.is_exporting() and not (inductor and inductor.V.aot_compilation is True):
            return mode.__torch_dispatch__(func, types, args, kwargs)
        if torch.fx.traceback.get_current_meta().get("recompute"):
            raise RuntimeError(
                f"{op.name()} draws random numbers, and a compiled torch.utils.checkpoint would draw others "
                "in backward. Call it outside the checkpoint."
            )
        if barrier:
            with mode:
                barrier(written_by(op, args, kwargs))
        results = mode.__torch_dispatch__(func, types, args, kwargs)
        if barrier:
            with mode:
                barrier([written_by(op, args, kwargs), results])
        return results

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


def functionalize_as(
    op: OpOverload, function: Callable[..., Any], library: torch.library.Library, in_export: bool = True
) -> None:
    """Has torch.compile, and by default torch.export, trace `function` in the operator's place."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not in_export and torch.compiler.is_exporting():
            return mode.__torch_dispatch__(func, types, args, kwargs)
        with mode:
            return function(*args, **kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


def fake_tensor_mode() -> Any:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def constant_node(value: int) -> Any:
    """What PyTorch's C++ looks for in a SymInt."""
    from torch.fx.experimental._constant_symnode import ConstantIntNode

    node: Any = ConstantIntNode(value)
    node.hint = value
    return node


EXPORTER = "torch.export._trace"


def after_each_export(action: Callable[[Any], None]) -> None:
    """Once EXPORTER is imported. `action` gets each program before torch.export.export returns it."""
    exporter: Any = sys.modules[EXPORTER]
    export = exporter._export

    @functools.wraps(export)
    def export_then_act(*args: Any, **kwargs: Any) -> Any:
        action(program := export(*args, **kwargs))
        return program

    exporter._export = export_then_act

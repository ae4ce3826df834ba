"""libferrule_torch: the runtime's host for PyTorch."""

from __future__ import annotations

import ctypes as c
import functools

import torch

from ferrule._build.paths import COPY, shared_object
from ferrule._runtime import abi
from ferrule._runtime.abi import integer, pointer, status, text
from ferrule._torch import private

_PATH = str(shared_object("ferrule_torch"))
_HANDLES = f"_ferrule{COPY}"

lib = abi.declare(
    c.CDLL(_PATH),
    fr_torch_host=[pointer],
    fr_torch_start=[status, pointer],
    fr_torch_take_slot=[integer],
    fr_torch_free_slots=[integer],
    fr_torch_lowered_schema=[text, pointer, pointer, c.c_bool],
    fr_torch_set_slot=[None, integer, pointer],
    fr_torch_register=[pointer, pointer, integer, text, text, text],
    fr_torch_unregister=[None, pointer],
    fr_torch_register_handle_ops=[status, pointer, text],
    fr_torch_hold_program=[pointer, pointer, pointer, c.c_int64],
    fr_torch_drop_program=[None, pointer],
    fr_torch_intercept=[None, pointer, pointer],
    fr_torch_device_memory=[pointer, pointer, c.c_int32, c.c_int64],
    fr_torch_guard=[c.c_int64, integer],
    fr_torch_schedule=[None, integer, integer],
    fr_torch_float_mode_was_left=[c.c_bool],
    fr_torch_pair_callers=[None, c.c_bool],
    fr_torch_adopt=[status, pointer, text, pointer, pointer],
    fr_python_add_hook=[c.c_int64, c.py_object, c.c_bool, c.c_bool],
    fr_python_run_hooked=[status, pointer, pointer, pointer, pointer, c.py_object],
    fr_python_observe_allocations=[None, c.py_object],
)
_with_gil = abi.declare(
    c.PyDLL(_PATH),
    fr_python_raise_cause=[None],
    fr_python_check_facts=[c.c_int64, pointer, pointer, c.c_int64, c.c_int64],
)
# Raises the Python exception that failed this thread's latest call, if one did.
raise_cause = _with_gil.fr_python_raise_cause
check_facts = _with_gil.fr_python_check_facts
context = functools.partial(abi.context, lib.fr_torch_host())

_handle_ops = private.lasting_library(_HANDLES, "FRAGMENT")
_handle_ops.define("borrow(int address) -> Tensor")
_handle_ops.define("lend(Tensor tensor) -> int")
_handle_ops.define("run(int program, Tensor[] inputs, int[] numbers) -> (Tensor[], bool)")
for _name in ("lend", "run"):
    _handle_ops.impl(_name, torch.library.fallthrough_kernel, "Autograd")
with context() as _ctx:
    _ctx.check(lib.fr_torch_start(_ctx), ImportError)
    _ctx.check(lib.fr_torch_register_handle_ops(_ctx, _HANDLES.encode()), ImportError)
borrow, lend = (private.defined_operator(f"{_HANDLES}::{name}") for name in ("borrow", "lend"))
run_program = private.boxed_call(private.defined_operator(f"{_HANDLES}::run"))

"""The runtime's structs and functions, as its headers declare them."""

from __future__ import annotations

import ctypes as c
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ferrule._build.paths import COPY, shared_object

UNKNOWN = -(2**63)
WRITTEN, NOCOPY, OUT, GUARD, DESCRIBED, VIEW, ELEMENTS, ZEROED, KEYWORD, HANDLE = (
    1 << bit for bit in range(10)
)
MIXED_DEVICES, DATA_DEPENDENT, ATEN, RANDOM = (1 << bit for bit in range(4))
GUARDS_ELEMENTS, PREPARES = 1 << 8, 1 << 12  # shifted by a back end's number
CONTIGUOUS, DENSE_LAST, CHANNELS_LAST = range(3)
FAILURE_CLAUSE, FAILURE_PATTERN = 1, 2
BACKENDS = ("CPU", "CUDA", "PrivateUse1", "CompositeExplicitAutograd")
DTYPES = [
    "None",
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex32",
    "complex64",
    "complex128",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
]
DEVICES = ("cpu", "cuda", "privateuseone", "meta", "xpu", "mps")


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Device(c.Structure):
    _fields_ = _fields(type=c.c_int32, index=c.c_int32)


class Tensor(c.Structure):
    _fields_ = _fields(
        data=c.c_void_p,
        dtype=c.c_int32,
        rank=c.c_int32,
        sizes=c.POINTER(c.c_int64),
        strides=c.POINTER(c.c_int64),
        device=Device,
        handle=c.c_void_p,
    )


class Scalar(c.Structure):
    _fields_ = _fields(dtype=c.c_int32, integer=c.c_int64, real=c.c_double, imaginary=c.c_double)


class List(c.Structure):
    _fields_ = _fields(data=c.c_void_p, size=c.c_int64)


class _Payload(c.Union):
    """Each member is named by its letter in a type code."""

    _fields_ = _fields(
        T=Tensor,
        i=c.c_int64,
        e=c.c_int64,
        f=c.c_double,
        b=c.c_bool,
        s=c.c_char_p,
        d=c.c_int32,
        D=Device,
        S=Scalar,
        G=c.c_uint64 * 2,
        list=List,
    )


class Value(c.Structure):
    _anonymous_ = ("payload",)
    _fields_ = _fields(payload=_Payload, absent=c.c_bool)


class Param(c.Structure):
    _fields_ = _fields(
        name=c.c_char_p,
        type=c.c_char_p,
        flags=c.c_uint32,
        layout=c.c_int32,
        offset=c.c_int32,
        presence=c.c_int32,
        argument=c.c_int32,
        length=c.c_int32,
    )


class Op(c.Structure):
    _fields_ = _fields(
        abi_version=c.c_uint32,
        flags=c.c_uint32,
        name=c.c_char_p,
        label=c.c_char_p,
        schema=c.c_char_p,
        arguments=c.POINTER(Param),
        results=c.POINTER(Param),
        argument_count=c.c_int32,
        result_count=c.c_int32,
        args_size=c.c_int64,
        steps=c.c_void_p * 4,
        kernels=c.c_void_p * len(BACKENDS),
        catcher=c.c_void_p,
        plan=c.c_void_p,
        defaults=c.POINTER(c.POINTER(Value)),
        names=c.POINTER(Param),
        name_count=c.c_int32,
    )


class Library(c.Structure):
    _fields_ = _fields(
        abi_version=c.c_uint32,
        op_count=c.c_uint32,
        name=c.c_char_p,
        ops=c.POINTER(c.POINTER(Op)),
        allocator=c.c_void_p,
    )


class Event(c.Structure):
    _fields_ = _fields(
        op=c.POINTER(Op),
        arguments=c.POINTER(Value),
        results=c.POINTER(Value),
        error=c.c_char_p,
        note=c.c_void_p,
    )


class Failure(c.Structure):
    _fields_ = _fields(kind=c.c_int, subject=c.c_char_p)


class Limits(c.Structure):
    _fields_ = _fields(cores=c.c_int64, bytes=c.c_int64)


class ProfileRow(c.Structure):
    _fields_ = _fields(
        op=c.c_char_p, shapes=c.c_char_p, calls=c.c_int64, failures=c.c_int64, nanoseconds=c.c_int64
    )


pointer, text, status, integer = c.c_void_p, c.c_char_p, c.c_int, c.c_int


def declare(library: c.CDLL, **prototypes: list[Any]) -> c.CDLL:
    """A prototype is the result's type, and then the parameters'."""
    for name, (result, *parameters) in prototypes.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


# Global, so that a user's C hook finds the runtime without linking to it. A bundle's stays its own.
lib = declare(
    c.CDLL(str(shared_object("ferrule")), c.RTLD_LOCAL if COPY else c.RTLD_GLOBAL),
    fr_standalone_host=[pointer],
    fr_read_limits=[Limits, text],
    fr_context_new=[pointer, pointer],
    fr_context_free=[None, pointer],
    fr_error=[text, pointer],
    fr_failure_of=[Failure, pointer],
    fr_library_open=[c.POINTER(Library), pointer, text],
    fr_image_load=[pointer, pointer, text, c.c_int64, pointer],
    fr_image_layout=[text],
    fr_check_shapes=[status, pointer, pointer, pointer, integer],
    fr_check_call=[status, pointer, pointer, pointer, integer],
    fr_check_elements=[status, pointer, pointer, pointer, integer],
    fr_retire_state=[None, pointer],
    fr_handle_new=[c.c_int64],
    fr_handle_free=[None, c.c_int64],
    fr_check_reports=[status, pointer],
    fr_runnable_tier=[text, integer, c.c_bool],
    fr_current_tier_name=[status, pointer, pointer],
    fr_cap_tier=[status, pointer, text],
    fr_remove_hook=[None, c.c_int64],
    fr_has_hooks=[c.c_bool],
    fr_mute_hooks=[c.c_bool, c.c_bool],
    fr_hook_fail=[status, pointer, text],
    fr_detect_nonfinite=[c.c_int64, c.c_bool],
    fr_profile_start=[pointer],
    fr_profile_stop=[None, pointer],
    fr_profile_row_at=[c.c_bool, pointer, c.c_int64, pointer],
    fr_profile_free=[None, pointer],
)


class Refusal(RuntimeError):
    """A contract's. It names the clause that failed, or else the tensor that does not fit its pattern."""

    clause: str | None = None
    tensor: str | None = None


class Context(c.c_void_p):
    def check(self, failed: object, kind: type[Exception] = RuntimeError) -> None:
        if not failed:
            return
        failure = lib.fr_failure_of(self)
        subject = {FAILURE_CLAUSE: "clause", FAILURE_PATTERN: "tensor"}.get(failure.kind)
        error = (Refusal if subject else kind)(lib.fr_error(self).decode(errors="replace"))
        if subject:
            setattr(error, subject, failure.subject.decode())
        try:
            raise error
        finally:
            del error  # or its traceback would keep this frame, and the arguments, alive


@contextmanager
def context(host: int | None = None) -> Iterator[Context]:
    """With no host, it cannot make a call."""
    ctx = Context(lib.fr_context_new(host))
    if not ctx.value:
        raise MemoryError
    try:
        yield ctx
    finally:
        lib.fr_context_free(ctx)


def limits() -> Limits:
    """Those of the process's container, or of the machine."""
    return lib.fr_read_limits(b"")


def open_library(path: str) -> Library:
    with context() as ctx:
        library = lib.fr_library_open(ctx, os.fsencode(path))
        ctx.check(not library)
    return library.contents


def library_list(libraries: Sequence[Library]) -> Any:
    """As C takes it, with NULL at its end."""
    return (c.POINTER(Library) * (len(libraries) + 1))(*map(c.pointer, libraries))

"""Fails each allocation of every built-in operator in turn, through a host written here."""

import ctypes as c
import itertools

import pytest

from ferrule._runtime import abi
from ferrule._runtime.abi import lib
from ferrule._torch.encoding import Encoder
from misuse import CALLS, OVERLOADS, SEED, TightInputs, label_of, valid_call

Work = c.CFUNCTYPE(None, c.c_void_p, c.c_int)
Threads = c.CFUNCTYPE(c.c_int)
Parallel = c.CFUNCTYPE(None, c.c_int, Work, c.c_void_p)
Release = c.CFUNCTYPE(None, c.c_void_p)
Allocate = c.CFUNCTYPE(c.c_int, c.c_void_p, c.POINTER(abi.Tensor), c.c_int64)
fr_call = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p, c.c_void_p, c.c_int, c.c_void_p)(("fr_call", lib))


class Host(c.Structure):
    _fields_ = (
        *(("size", c.c_size_t), ("threads", Threads), ("parallel", Parallel), ("allocate", Allocate)),
        *(("release", Release), ("optional", c.c_void_p * 6), ("allocates_scratch", c.c_bool)),
    )


class Memory:
    """Refuses one allocation and grants the later ones, so that an ignored failure shows."""

    def __init__(self, refused):
        self.refused, self.requests, self.live = refused, 0, {}
        functions = Threads(lambda: 3), Parallel(self.parallel), Allocate(self.allocate)
        self.host = Host(c.sizeof(Host), *functions, Release(self.release), allocates_scratch=True)

    def parallel(self, workers, run, data):
        for worker in range(workers):
            run(data, worker)

    def allocate(self, ctx, tensor, size):
        self.requests += 1
        if self.requests == self.refused:
            return lib.fr_hook_fail(ctx, b"out of memory, as the test asked")
        block = c.create_string_buffer(size + 64)
        tensor[0].data = tensor[0].handle = address = (c.addressof(block) + 63) & -64
        self.live[address] = block
        return 0

    def release(self, handle):
        del self.live[handle]


class PointerEncoder(Encoder):
    def tensor(self, tensor):
        encoded = super().tensor(tensor)
        encoded.data = None if tensor is None else tensor.data_ptr()
        return encoded


def call(op, values, memory):
    """The error, if any."""
    signature, encoder = op.definition.signature, PointerEncoder(op.name)
    ctx = lib.fr_context_new(c.byref(memory.host))
    results = (abi.Value * len(signature.results))()
    arguments = encoder.values(signature.arguments, values)
    failed = fr_call(ctx, c.byref(op.definition.native), arguments, len(values), results)
    error = lib.fr_error(ctx).decode() if failed else None
    assert not (failed and memory.live), f"memory outlives the call after: {error}"
    lib.fr_context_free(ctx)
    assert not memory.live
    return error


@pytest.mark.parametrize(("op", "entry"), [o for o in OVERLOADS if o[0].definition.backends], ids=label_of)
def test_a_failed_allocation_raises_leaks_nothing_and_writes_nothing(op, entry):
    ran = 0
    for number in range(2 * CALLS):
        inputs = TightInputs(op.definition.signature.arguments, valid_call(op, entry, SEED, number))
        for refused in itertools.count(1):
            memory = Memory(refused)
            error = call(op, inputs.restore(), memory)
            if memory.requests < refused:
                ran += error is None
                break
            assert error and "out of memory" in error, f"call {number}, allocation {refused}"
            assert not inputs.changed(), f"call {number}, allocation {refused} of: {error}"
    assert ran

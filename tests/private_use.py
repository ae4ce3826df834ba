"""A PrivateUse1 back end whose memory is the CPU's, and what test_devices.py expects of operators on it."""

import ctypes
import sys

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import ferrule
from support import raises

_setup_privateuseone_for_python_backend("npu")
capsule_pointer = ctypes.pythonapi.PyCapsule_GetPointer
capsule_pointer.restype, capsule_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


def relabel(tensor, device_type):
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    ctypes.c_int32.from_address(capsule_pointer(capsule, b"dltensor") + 8).value = device_type
    return torch.utils.dlpack.from_dlpack(capsule)


def on_device(tensor):
    return relabel(tensor, 12)


def on_host(tensor):
    return tensor if tensor.is_cpu else relabel(tensor, 1)


def copy_from(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


aten = torch.library.Library("aten", "IMPL", "PrivateUse1")
aten.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: on_device(torch.empty_strided(size, stride, dtype=dtype)),
)
aten.impl("empty.memory_format", lambda size, dtype=None, **_: on_device(torch.empty(size, dtype=dtype)))
aten.impl("_copy_from", copy_from)

library = ferrule.load(sys.argv[1])
x, y = torch.arange(3.0).to("npu"), torch.full((3,), 2.0).to("npu")
result = library.scale(x, y)
assert result.device.type == "npu" and result.cpu().tolist() == [0, 20, 40]
assert library.scale(x.cpu(), y.cpu()).tolist() == [0, 2, 4]
assert library.scale(on_device(torch.arange(6.0)[::2]), y).cpu().tolist() == [0, 40, 80]
assert library.scale(x, y, out=result) is result

with raises("scale: y must be on privateuse1:0, the device of x, but is on cpu"):
    library.scale(x, y.cpu())
strided = torch.zeros(4)
target = on_device(strided[::2])
library.fill_(target, torch.tensor(7.0))
assert strided.tolist() == [7, 0, 7, 0] and target._version > 0

copy = library.copy(x)
assert copy.data_ptr() != x.data_ptr() and copy.cpu().tolist() == [0, 1, 2]
with raises("copy: x must have rank 1"):
    library.copy(torch.ones(1, 1).to("npu"))
assert library.where("npu:0") == (2, 0)

(grad,) = torch.autograd.grad(library.scale(x.requires_grad_(), y), x, y)
assert grad.cpu().tolist() == [40, 40, 40]
with ferrule.detect_nonfinite(), raises("scale: argument y holds NaN at [1]"):
    library.scale(y, torch.tensor([0, torch.nan, 0]).to("npu"))
print("done")

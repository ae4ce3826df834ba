"""A back end with two devices, a kernel for copies, and the CPU for the rest."""

import shutil

import pytest

from support import ROOT, python

MANIFEST = """namespace: toy
backend: toy
sources: [kernels.c]
allocator: {allocate: toy_allocate, release: toy_release, devices: 2}
fallback: cpu
supported:
  - _copy_from
  - {func: relu, tensors: {"self, return": "float32[...]"}}
"""
SOURCE = """#include "driver.h"
#include "toy.h"
#include <stdlib.h>
/* Each block begins with its device's number, and a kernel adds its own device's to what it gives. */
void *toy_allocate(int64_t bytes, int device) {
    int64_t *memory = malloc((size_t)bytes + 16);
    *memory = device;
    return toy_translate(memory + 2);
}
void toy_release(void *memory, int device) {
    int64_t *start = (int64_t *)toy_translate(memory) - 2;
    if (*start != device) abort();
    free(start);
}
static fr_tensor seen(fr_tensor t) {
    if (t.device.type != FR_DEVICE_CPU) t.data = toy_translate(t.data);
    t.device.type = FR_DEVICE_CPU, t.handle = NULL;
    return t;
}
fr_status aten__copy_from_kernel(fr_context *ctx, const aten__copy_from_args *a) {
    const fr_tensor from = seen(a->self), to = seen(a->dst);
    FR_TRY(fr_copy(ctx, &to, &from));
    return fr_allocate_result(ctx, 0, FR_UINT8, FR_INTS(0)) ? FR_OK : FR_ERROR;
}
fr_status aten_relu_kernel(fr_context *ctx, const aten_relu_args *a) {
    float *out = seen(a->out).data;
    *out = 10.0f * (float)ctx->device.index + (float)((int64_t *)out)[-2];
    return FR_OK;
}
"""
PROGRAM = """
import copy, pytest, torch, ferrule
ferrule.load(".")
same = torch.testing.assert_close
assert torch.toy.device_count() == 2
assert [torch.ones(1, device=d).relu().item() for d in ("toy", "toy:0", "toy:1")] == [0, 0, 11]
x = torch.randn(4, 6)
a, b = x.to("toy:0"), x.to("toy:1")
assert copy.deepcopy(b).device == a.to("toy:1").device == b.sin().device == torch.device("toy:1")
for bad, words in ((lambda: a + b, "device"), (lambda: b * x, "device"), (lambda: x.to("toy:2"), "has 2 devices")):
    with pytest.raises(RuntimeError, match=words): bad()

def steps(x):
    x[1:3, ::2].mul_(2), x[0].copy_(x[3] + 1), x[:, 1].clamp_(min=0)
    torch.add(x, 1, out=(out := x.new_empty(0)))
    x[torch.tensor([0, 2])] = 5
    return [x, out, *x.sort(1), *x.t().unbind()[:2], x[x > 0], torch.cat([x, x]), torch.arange(3, device=x.device), x.sum()]
same([t.cpu() for t in steps(b)], steps(x.clone()))
with pytest.raises(RuntimeError, match="single memory location"): b.view(-1)[1:].add_(b.view(-1)[:-1])

def numbers(x):
    z = torch.complex(x, x + 1).requires_grad_()
    (z * z).abs().sum().backward()
    (written := z.detach().clone()).conj().copy_(z.detach() * 2)
    return [z.grad, z.detach().conj(), z.detach().conj().imag, written, x % 2, x.long() & 1, x.copysign(-1)]
same([t.cpu() for t in numbers(x.to("toy"))], numbers(x))

model = torch.nn.Sequential(torch.nn.Conv1d(4, 3, 3), torch.nn.BatchNorm1d(3), torch.nn.GELU(), torch.nn.Linear(4, 2))
moved, images = copy.deepcopy(model).to("toy:1"), torch.randn(5, 4, 6)
for own, given in ((model, images), (moved, images.to("toy:1"))):
    own(given).square().mean().backward()
    torch.optim.SGD(own.parameters(), 0.1).step()
same({k: t.cpu() for k, t in moved.state_dict().items()}, dict(model.state_dict()))
"""


@pytest.mark.slow
def test_two_devices_and_the_cpu(tmp_path):
    shutil.copy(ROOT / "examples/backend/driver.h", tmp_path)
    (tmp_path / "ops.yaml").write_text(MANIFEST)
    (tmp_path / "kernels.c").write_text(SOURCE)
    python(PROGRAM, cwd=tmp_path)

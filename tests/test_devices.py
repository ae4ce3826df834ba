import sys

import torch

from support import ROOT, raises, run

DEVICES = """\
namespace: NS
sources: [kernel.c]
ops:
  - func: scale(Tensor x, Tensor y) -> Tensor
    tensors:
      x, y, return: float32[N]
    out: true
    dispatch: {CPU: on_cpu, PrivateUse1: on_device}
    backward:
      x: scale(grad, y)
  - func: fill_(Tensor(a!) x, Tensor value) -> ()
    device_check: NoCheck
    dispatch: {PrivateUse1: fill}
  - func: copy(Tensor x) -> Tensor
    tensors:
      x, return: float32[N]
    dispatch: {CPU: copy_cpu}
    reference: reference.py:copy
  - func: where(Device device) -> (int, int)
    dispatch: {CompositeExplicitAutograd: where}
"""

KERNELS = """\
#include "NS.h"
static fr_status scale(const NS_scale_args *a, float factor) {
    for (int64_t i = 0; i < a->N; i++) ((float *)a->out.data)[i] = ((float *)a->x.data)[i] * ((float *)a->y.data)[i] * factor;
    return FR_OK;
}
fr_status on_cpu(fr_context *ctx, const NS_scale_args *a) { return scale(a, 1); }
fr_status on_device(fr_context *ctx, const NS_scale_args *a) { return scale(a, 10); }
fr_status copy_cpu(fr_context *ctx, const NS_copy_args *a) { return fr_fail(ctx, "the CPU kernel ran"); }
fr_status fill(fr_context *ctx, const NS_fill__args *a) {
    for (int64_t i = 0; i < fr_numel(&a->x); i++) ((float *)a->x.data)[i] = *(float *)a->value.data;
    return FR_OK;
}
fr_status where(fr_context *ctx, const NS_where_args *a) {
    fr_result(ctx, 0)->integer = ctx->device.type;
    fr_result(ctx, 1)->integer = ctx->device.index;
    return FR_OK;
}
"""


def test_a_private_use_backend_with_real_pointers(project):
    """In a process of its own, which can name only one such back end."""
    project.write("ops.yaml", DEVICES)
    project.write("kernel.c", KERNELS)
    project.write("reference.py", "def copy(x):\n    return x\n")
    assert run(sys.executable, ROOT / "tests/private_use.py", project.folder).stdout == "done\n"


def test_mixed_devices_are_refused_by_name(zoo):
    with raises("mul: y must be on cpu, the device of x, but is on meta"):
        zoo.mul(torch.ones(1), torch.ones(1, device="meta"))


def test_kernels_run_on_pytorchs_threads(project, threads):
    project.write(
        "kernel.c",
        """#include "NS.h"
        #include <sys/syscall.h>
        #include <unistd.h>
        static void note(void *out, int64_t begin, int64_t end, int worker) { while (begin < end) ((float *)out)[begin++] = syscall(SYS_gettid) % 1000000; }
        fr_status scale_cpu(fr_context *ctx, const NS_scale_args *a) { fr_parallel_for(ctx, a->N, 1, note, a->out.data); return FR_OK; }
        """,
    )
    for count in (1, 3, 2):
        threads(count)
        assert len(project.load().scale(torch.ones(30)).unique()) == count

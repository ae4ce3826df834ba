import sys

import torch

from support import ROOT, raises, run


def test_calls_and_a_back_end_on_the_toy_device():
    files = [ROOT / "tests/devices" / name for name in ("test_calls.py", "test_backend.py")]
    done = run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *files, CUDA_VISIBLE_DEVICES="")
    assert " passed" in done.stdout and "skipped" not in done.stdout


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

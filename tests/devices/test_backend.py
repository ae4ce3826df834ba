"""Kernels for PyTorch's own operators, on the example's toy device."""

import copy
import io
import mmap
import pickle
import runpy
import signal
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import ferrule
from ferrule._torch import private
from support import ROOT, Project, cli, python, raises

EXAMPLE = ROOT / "examples/backend"


def test_the_host_faults_on_the_devices_memory(toy):
    program = "import ctypes, sys, torch, ferrule; ferrule.load(sys.argv[1]); x = torch.ones(1).to('toy'); print(1, flush=True); ctypes.string_at(x.data_ptr(), 1)"
    done = python(program, EXAMPLE, check=False)
    assert done.stdout == "1\n" and done.returncode in (-signal.SIGSEGV, -signal.SIGBUS)


def test_a_network_trains_as_on_the_cpu(toy):
    train = runpy.run_path(str(EXAMPLE / "train.py"))["train"]
    losses = train("toy")
    assert losses == pytest.approx(train("cpu"), rel=1e-3) and losses[-1] < losses[0] / 10


def test_an_autograd_entry_runs_its_own_kernel_and_formulas(toy):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 3), (4, 3), (4,))]
    moved, grad = [t.detach().to(toy).requires_grad_() for t in inputs], torch.randn(5, 4)
    with ferrule.profile() as profile:
        result = functional.linear(*moved)
    assert [row.op for row in profile.rows] == ["aten::linear"]
    got = torch.autograd.grad(result, moved, grad.to(toy))
    torch.testing.assert_close(
        [t.cpu() for t in got], list(torch.autograd.grad(functional.linear(*inputs), inputs, grad))
    )


def test_a_contract_guards_an_aten_kernel(toy):
    with raises("relu: self must have dtype float32"):
        torch.ones(2, dtype=torch.int32).to(toy).relu()
    with raises("mse_loss: reduction == 1 fails"):
        functional.mse_loss(torch.ones(2).to(toy), torch.ones(2).to(toy), reduction="sum")
    with raises("aten::sin.out", NotImplementedError):
        torch.ones(2).to(toy).sin()


def test_a_write_counts_once_and_may_overlap_an_input(toy):
    x = torch.tensor([1.0, 2]).to(toy)
    before = x._version
    assert x.add_(x, alpha=2).cpu().tolist() == [3, 6] and x._version == before + 1


def test_memory_comes_and_goes(toy):
    def mapped():
        return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE >> 28

    before = mapped()
    kept = [torch.empty(1 << 28, dtype=torch.uint8, device=toy) for _ in range(8)]
    assert mapped() >= before + 8 and kept[0]._base is None
    del kept
    assert mapped() <= before + 1
    x = torch.arange(4.0).to(toy)
    assert x.resize_(2, 4)[0].cpu().tolist() == [0, 1, 2, 3] and x.resize_(3).cpu().tolist() == [0, 1, 2]
    assert torch.empty(0, 3, dtype=torch.float64, device=toy).shape == (0, 3)
    assert torch.empty(2, 3, 4, 5, device=toy, memory_format=torch.channels_last).stride() == (60, 1, 15, 3)
    with raises("there is no toy:1"):
        torch.empty(1, device="toy:1")


def saved_and_loaded(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.load(io.BytesIO(stream.getvalue()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_its_own_memory_and_its_views_share_that(toy, duplicate):
    x = torch.arange(6.0).to(toy)
    whole, part = duplicate([x, x.view(2, 3)[:, 1]])
    part.fill_(9)
    assert whole.device == toy and whole.tolist() == [0, 9, 2, 3, 9, 5] and x.tolist() == [*range(6)]


def test_storages_on_the_device(toy):
    x = torch.arange(3.0).to(toy)
    assert pickle.loads(pickle.dumps(x)).tolist() == [0, 1, 2]
    assert torch.UntypedStorage([1, 2], device=toy).cpu().tolist() == [1, 2]
    assert x.untyped_storage().new().device == toy and torch.UntypedStorage(2).device.type == "cpu"
    count = 9 if private.SWAPS_STORAGES else 2
    assert x.new_empty(0).set_(x.untyped_storage(), 1, [count])[:2].tolist() == [1, 2]


@pytest.mark.parametrize("swaps", {False, private.SWAPS_STORAGES})
def test_a_view_never_stays_behind_when_its_tensor_grows(toy, swaps, monkeypatch):
    monkeypatch.setattr(private, "SWAPS_STORAGES", swaps)
    x = torch.arange(4.0).to(toy)
    view = x.resize_(6)[1:3]
    assert view.tolist() == [1, 2]
    if not swaps:
        with raises("cannot grow a shared storage"):
            x.resize_(1000)
    x.resize_(1000 if swaps else 5).fill_(7)
    assert view.tolist() == [7, 7]


VENDOR = """\
all_version: [v2.1]
official:
  - func: clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor
    acl_op: all_version
    dvm: all_version
  - func: mul.Tensor(Tensor self, Tensor other) -> Tensor
  - func: square(Tensor self) -> Tensor
  - func: cos(Tensor self) -> Tensor
  - func: bernoulli(Tensor self, *, Generator? generator=None) -> Tensor
  - func: not_in_this_release(Tensor self) -> Tensor
supported:
  - func: _foreach_add_.ScalarList
    dispatch: {AutogradPrivateUse1: add_each}
"""

VENDOR_KERNELS = """\
#include "NS.h"
#include "driver.h"
static float *at(const fr_tensor *t, int64_t i) { return (float *)toy_translate(t->data) + (t->rank ? i : 0); }
#define EACH(value) \\
    const fr_tensor *out = fr_allocate_result(ctx, 0, FR_FLOAT32, fr_shape(&a->self)); \\
    for (int64_t i = 0; out && i < fr_numel(out); i++) { float x = *at(&a->self, i); *at(out, i) = value; } \\
    return out ? FR_OK : FR_ERROR
fr_status aten_clamp_kernel(fr_context *ctx, const aten_clamp_args *a) {
    EACH(a->has_min && x < a->min.real ? a->min.dtype : a->has_max && x > a->max.real ? a->max.integer : x);
}
fr_status aten_mul_Tensor_kernel(fr_context *ctx, const aten_mul_Tensor_args *a) { EACH(x * *at(&a->other, i)); }
fr_status aten_square_kernel(fr_context *ctx, const aten_square_args *a) { EACH(x * x + 100); }
fr_status add_each(fr_context *ctx, const aten__foreach_add__ScalarList_args *a) {
    for (int64_t i = 0; i < a->self.size; i++) *at(&a->self.data[i], 0) += a->scalars.data[i].scalar.real + a->scalars.data[i].scalar.imaginary;
    return FR_OK;
}
"""


@pytest.fixture
def vendor(toy, project):
    project.write("driver.h", (EXAMPLE / "driver.h").read_text())
    manifest, source = project.write("functions.yaml", VENDOR), project.write("kernels.c", VENDOR_KERNELS)
    return lambda: ferrule.load(manifest, namespace=project.namespace, sources=[source])


def test_a_vendors_list_gets_the_kernels_that_its_sources_define(vendor, toy):
    vendor()
    x = torch.tensor([1.0, 2, 3]).to(toy)
    assert [x.clamp(low, 2).cpu().tolist() for low in (None, 2, 1.5, True)] == [
        [1, 2, 2],
        [6, 2, 2],
        [13, 2, 2],
        [1, 2, 2],
    ]
    assert (x * 2).cpu().tolist() == (x * torch.tensor(2.0)).cpu().tolist() == [2, 4, 6]
    pair = [torch.zeros(1).to(toy) for _ in range(2)]
    torch._foreach_add_(pair, [1, 2 + 3j])
    assert [t.item() for t in pair] == [1, 5]
    with raises("aten::cos", NotImplementedError):
        x.cos()


def test_a_composite_operator_keeps_its_gradient(vendor, toy):
    vendor()
    x = torch.tensor([3.0]).to(toy)
    assert x.square().item() == 109
    with raises("aten::pow", NotImplementedError):  # what PyTorch makes of it, and this device lacks
        x.requires_grad_().square()


def test_what_cannot_be_honoured_is_refused(vendor, project):
    project.edit("functions.yaml", "add_each", "misspelt")
    with raises("no source defines `misspelt`", ferrule.BuildError):
        vendor()
    project.write("functions.yaml", "supported: [empty_strided]\n")
    project.write(
        "kernels.c",
        '#include "NS.h"\nfr_status aten_empty_strided_kernel(fr_context *c, const aten_empty_strided_args *a) { return FR_OK; }',
    )
    with raises("aten::empty_strided cannot have a C kernel; give the back end an `allocator`"):
        vendor()
    project.write(
        "functions.yaml", "backend: other\nallocator: {allocate: take, release: give}\nsupported: []\n"
    )
    project.write(
        "kernels.c", '#include "NS.h"\nvoid *take(int64_t bytes) { return 0; }\nvoid give(void *memory) {}'
    )
    with raises("cannot start the other back end: a process has one such device, and this one has toy"):
        vendor()


def test_another_modules_back_end_cannot_take_the_firsts_kernels(toy, tmp_path):
    other = Project(tmp_path, "rival")
    source = other.write(
        "kernels.c",
        '#include "NS.h"\nfr_status aten_relu_kernel(fr_context *c, const aten_relu_args *a) { return FR_OK; }',
    )
    with raises(f"aten::relu is already loaded from {EXAMPLE}"):
        ferrule.load(other.write("f.yaml", "supported: [relu]\n"), namespace="rival", sources=[source])


def test_the_checker_does_not_pass_what_it_did_not_run():
    done = cli("check", EXAMPLE, check=False)
    assert done.returncode == 1 and "skip aten::mm.out: its PrivateUse1 kernel was not run" in done.stdout

"""What only a real GPU shows: launches, their errors, a library's handle, and graphs that are replayed."""

import pytest
import torch

import ferrule
from cuda_support import needs_gpu
from ferrule import ops
from ferrule._build import nvcc
from support import ROOT, Project, compiled, raises

pytestmark = needs_gpu

MANIFEST = """\
namespace: NS
sources: [kernels.cu]
libraries: [dl]
ops:
  - func: fill(Tensor x, int threads, bool checked) -> Tensor
    tensors:
      x, return: float32[N]
    dispatch: {CUDA: fill_cuda}
  - func: norm(Tensor x) -> Tensor
    tensors:
      x: float32[N]
      return: float32[]
    dispatch: {CUDA: norm_cuda}
  - func: helpers(Tensor x) -> Tensor
    tensors:
      x: bfloat16[N]
      return: float32[N]
    dispatch: {CUDA: helpers_cuda}
"""

KERNELS = """\
#include "NS.h"
#include <dlfcn.h>
#include <ferrule/cuda.cuh>
#include <ferrule/half.h>

static __global__ void ones(float *out, int64_t count) { if (threadIdx.x < count) out[threadIdx.x] = 1; }

fr_status fill_cuda(fr_context *ctx, const NS_fill_args *a) {
    if (a->checked) return FR_LAUNCH(ctx, ones, 1, a->threads, 0, (float *)a->out.data, a->N);
    ones<<<1, a->threads, 0, fr_stream(ctx)>>>((float *)a->out.data, a->N);
    return FR_OK;
}

/* PyTorch's own cuBLAS, since a toolkit need not have one. */
template <typename... types> static int cublas(const char *name, types... arguments) {
    return ((int (*)(types...))dlsym(RTLD_DEFAULT, name))(arguments...);
}

static fr_status create_handle(fr_context *ctx, void *handle) {
    if (cublas("cublasCreate_v2", handle)) return fr_fail(ctx, "cannot start cuBLAS");
    return cublas("cublasSetPointerMode_v2", *(void **)handle, 1) ? FR_ERROR : FR_OK;
}

fr_status norm_cuda(fr_context *ctx, const NS_norm_args *a) {
    static const fr_state state = {sizeof(void *), create_handle, true};
    void **handle = (void **)fr_device_state(ctx, &state);
    if (!handle || cublas("cublasSetStream_v2", *handle, ctx->stream)) return FR_ERROR;
    return cublas("cublasSnrm2_v2", *handle, (int)a->N, a->x.data, 1, a->out.data) ? FR_ERROR : FR_OK;
}

static __global__ void use_helpers(const void *x, fr_dtype dtype, float *out) {
    const fr_ints sizes = FR_INTS(threadIdx.x, 2);
    out[threadIdx.x] = fr_load_float(x, threadIdx.x, dtype) + fr_min(fr_product(sizes), fr_dtype_size(dtype));
}

fr_status helpers_cuda(fr_context *ctx, const NS_helpers_args *a) {
    return FR_LAUNCH(ctx, use_helpers, 1, a->N, 0, a->x.data, a->x.dtype, (float *)a->out.data);
}
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("gpu"), "on_gpu")
    project.write("ops.yaml", MANIFEST)
    project.write("kernels.cu", KERNELS)
    return project.load()


@pytest.fixture(scope="module")
def kernels():
    ferrule.load_cuda_kernels()


def test_the_gpu_present_is_built_for(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert "{}.{}".format(*torch.cuda.get_device_capability()) in [
        arch.removesuffix("+PTX") for arch in nvcc.architectures()
    ]


def test_a_failed_launch_is_reported_by_name_even_if_the_kernel_does_not_look(own):
    x = torch.zeros(4, device="cuda")
    with raises("fill: the launch of ones failed with cudaErrorInvalid"):
        own.fill(x, 2000, True)
    with raises("fill: CUDA reports cudaErrorInvalid"):
        own.fill(x, 2000, False)
    assert own.fill(x, 32, False).tolist() == [1] * 4


def test_a_cublas_handle_outlives_its_call(own):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [own.norm(torch.full((n * n,), 2.0, device="cuda")).item() for n in (3, 100)] == [6, 200]


def test_the_headers_work_in_device_code(own):
    assert own.helpers(torch.tensor([0.5, 1, 2], device="cuda", dtype=torch.bfloat16)).tolist() == [0.5, 3, 4]


def test_the_example_runs_in_order_on_a_side_stream_with_its_backward():
    add = ferrule.load(ROOT / "examples/cuda_add").add
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(4096, 4096, device="cuda")
        y = (x @ x).requires_grad_()
        result = compiled(add)(x, y, 2.0)
        torch.testing.assert_close(result, x + 2 * y)
        assert torch.autograd.grad(result.sum(), y)[0].unique().tolist() == [2]


def decode_step():
    """Every kind of built-in kernel, with its positions and lengths on the device."""
    with torch.device("cuda"):
        x, weight, table = torch.randn(2, 512).half(), torch.randn(512).half(), torch.randn(900, 64)
        caches, positions = torch.randn(2, 2, 900, 2, 64).half(), torch.tensor([[700], [5]])
        down, up, adapters = (
            torch.randn(3, 8, 512).half() / 20,
            torch.randn(3, 512, 8).half(),
            torch.tensor([2, 0]),
        )
        ones = torch.ones(2, dtype=torch.int64)

    def step():
        hidden = ops.hadamard_transform(ops.rms_norm(x, weight, 1e-6))
        inner = torch.empty(2, 8, device="cuda")
        ops.sgmv_shrink(hidden, down, adapters, ones, inner, 1.0)
        ops.bgmv_expand(inner, up, adapters, hidden, 0, 512)
        query, key, value = hidden.view(2, 1, 8, 64).split([4, 2, 2], 2)
        ops.rotary_embedding_(positions, query, key, 64, table, True)
        ops.update_cache_with_indices(key, caches[0], positions)
        ops.update_cache_with_indices(value, caches[1], positions)
        return ops.attention(query, caches[0], caches[1], 0, lengths=positions[:, 0] + 1)

    return step, x, positions


def test_a_step_is_captured_at_its_first_call_and_replayed_on_other_inputs(kernels):
    step, x, positions = decode_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(3):
        x.normal_()
        positions.add_(9)
        graph.replay()
        assert replayed.isfinite().all() and torch.equal(replayed, step())
    positions[1] = 900
    graph.replay()
    with raises("rotary_embedding_, the device found that 0 <= positions < P fails (element 1 is 900)"):
        ferrule.synchronize()
    assert replayed[0].isfinite().all() and replayed[1].isnan().all()


def test_no_kernel_waits_for_the_device(kernels):
    step, _, _ = decode_step()
    step()
    ferrule.synchronize()
    torch.cuda._sleep(2_000_000_000)
    step()
    assert not torch.cuda.current_stream().query()
    ferrule.synchronize()


def test_inductor_keeps_the_kernels_in_its_graphs(kernels):
    def block(x, weight):
        return ops.hadamard_transform(ops.rms_norm(x * 2, weight, 1e-6)) + 1

    fast, weight = compiled(block, mode="reduce-overhead", dynamic=False), torch.randn(256, device="cuda")
    for x in torch.randn(4, 3, 256, device="cuda"):
        torch.testing.assert_close(fast(x, weight), block(x, weight))

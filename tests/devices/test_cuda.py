"""Guards, streams and allocation under a build of PyTorch for CUDA: on a GPU, or over the stand-in runtime."""

import contextlib
import ctypes

import pytest
import torch

from cuda_support import needs_gpu
from support import ROOT, python, raises

pytestmark = needs_gpu
STAND_IN = hasattr(ctypes.CDLL(None), "stand_in_last_stream")


def test_the_tensors_device_is_current_during_the_call_alone(library, device):
    there = torch.zeros(1).to(device)
    for arguments in ((there,), (torch.zeros(1), there), (None, there, "cpu"), (None, None, device)):
        assert library.where(*arguments)[2] == device.index and torch.cuda.current_device() == 0
    with raises("fails"):
        library.mark_(there, torch.tensor([5]).to(device))
    assert torch.cuda.current_device() == 0
    with torch.cuda.device(device):
        assert library.where(device="cuda")[1:3] == (device.index, device.index)


def test_the_stream_is_that_devices_current_one(library, device):
    there, side = torch.zeros(1).to(device), torch.cuda.Stream(device)
    assert library.where(there)[3] == 0
    with torch.cuda.stream(side), torch.cuda.device(0):
        for arguments in ((there,), (torch.zeros(1), there), (None, there, "cpu")):
            assert library.where(*arguments)[3] == side.cuda_stream
        if torch.accelerator.current_accelerator().type == "cuda":
            assert library.where(there)[4] == side.stream_id
        assert library.mixed(torch.ones(1), there).cpu().tolist() == [1]
        assert (
            not STAND_IN
            or ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stand_in_last_stream").value == side.cuda_stream
        )


def test_results_and_scratch_come_from_pytorchs_allocator(library, device):
    x = torch.arange(1000.0).to(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = library.through_scratch(x, 1 << 20)
    assert torch.cuda.max_memory_allocated(device) - before > 4 << 20
    assert torch.cuda.memory_allocated(device) - before == 4096 and torch.equal(result.cpu(), x.cpu())


@contextlib.contextmanager
def capturing(device):
    stream = torch.cuda.Stream(device)
    if not STAND_IN:
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            yield
        return
    with torch.cuda.stream(stream):
        ctypes.CDLL(None).cudaStreamBeginCapture(ctypes.c_void_p(stream.cuda_stream), 0)
        yield
        ctypes.CDLL(None).cudaStreamEndCapture(ctypes.c_void_p(stream.cuda_stream), None)


def test_what_needs_the_host_is_refused_in_a_capture(library, device):
    x, indices = torch.ones(2).to(device), torch.tensor([0]).to(device)
    with capturing(device):
        with raises(
            "mark_: cannot be captured in a CUDA graph, since indices is copied to the host for a clause"
        ):
            library.mark_(x, indices)
        with raises(
            "positive: cannot be captured in a CUDA graph, since x is copied to the host for `prepare`"
        ):
            library.positive(x)
        library.trusting(indices)
        library.by_reference(x, indices)


def test_cuda_has_its_own_guard_beside_a_private_use_backend():
    program = """
        import sys, torch, ferrule
        device = torch.device("cuda", torch.cuda.device_count() - 1)
        x, side = torch.zeros(1).to(device), torch.cuda.Stream(device)
        ferrule.load(sys.argv[1] + "/examples/backend")
        library = ferrule.load(sys.argv[1] + "/tests/devices/library")
        with torch.cuda.stream(side), torch.cuda.device(0):
            assert library.where(x)[:4] == (1, device.index, device.index, side.cuda_stream)
            assert library.where(x, torch.zeros(1).to("toy"))[0] == 2 and torch.cuda.current_device() == 0
    """
    python(program, ROOT)


@pytest.mark.skipif(not STAND_IN, reason="a real GPU's memory is no question")
def test_the_host_faults_on_the_stand_ins_memory():
    assert (
        python(
            "import ctypes, torch; ctypes.string_at(torch.ones(1).cuda().data_ptr(), 1)", check=False
        ).returncode
        < 0
    )

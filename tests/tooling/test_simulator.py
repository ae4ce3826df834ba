"""`ferrule check --device simulated`: it passes ordinary CUDA, and finds what is planted in it."""

import re
import shutil

import pytest
import torch

import ferrule
from cuda_support import simulated
from ferrule._build.translate import translate
from ferrule._check import sanitize
from ferrule._check.targets import Fault
from support import ROOT, cli, raises

LIBRARY = ROOT / "tests/simulated"
SOURCE = (LIBRARY / "kernels.cu").read_text().splitlines()


def line_of(words):
    (number,) = (i + 1 for i, line in enumerate(SOURCE) if words in line)
    return f"kernels.cu:{number}"


@pytest.fixture(scope="module")
def device():
    with simulated(LIBRARY) as chosen:
        yield chosen


@pytest.mark.parametrize("compiler", ["g++", "clang++-14"])
@pytest.mark.slow
def test_ordinary_cuda_passes(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    done = cli(
        "check",
        LIBRARY,
        "--device",
        "simulated",
        "--cases",
        "12",
        CXX=compiler,
        NVCC="/nowhere",
        CUDA_HOME="/nowhere",
    )
    assert done.stdout.endswith("5 passed, 0 failed\n")


INPUTS = {
    "row_sums": lambda: torch.randn(3, 200),
    "transpose": lambda: torch.randn(20, 40),
    "histogram": lambda: torch.randint(8, (500,), dtype=torch.int32),
    "warp_facts": lambda: torch.randint(-2, 3, (32,), dtype=torch.int32),
    "square_": lambda: torch.ones(0, 2).half(),
}


@pytest.mark.parametrize(
    ("name", "plant", "finding", "place"),
    [
        (
            "row_sums",
            1,
            "read out of bounds: 4 bytes at offset 2400 of x, which has 2400",
            "sum += (float)x[blockIdx.x",
        ),
        ("row_sums", 3, "bad shuffle: its width must be a power of two up to 32, got 24", "plant == 3 ? 24"),
        (
            "row_sums",
            5,
            "write out of bounds: 4 bytes at offset 16 of __shared__ partial, which has 16",
            "(plant == 5)]",
        ),
        (
            "row_sums",
            6,
            "missed barrier: thread 64 exits without reaching this __syncthreads()",
            "plant != 7",
        ),
        (
            "row_sums",
            7,
            "race: offset 4 of __shared__ partial is read with no barrier since thread 32 wrote it",
            "+= partial[warp]",
        ),
        (
            "row_sums",
            8,
            "write out of bounds: 4 bytes at offset 12 of a result or scratch, which has 12",
            "(plant == 8)]",
        ),
        (
            "row_sums",
            9,
            ("host memory on the device: a read of 4 bytes", "read out of bounds"),
            "sum += (float)x[blockIdx.x",
        ),
        ("row_sums", 10, "launch past CUDA's limits: sum_rows has a block of 256 threads", ""),
        ("row_sums", 11, "wrong stream: sum_rows is not given ctx->stream", ""),
        ("row_sums", 12, "device memory on the host: host code reads x", "a->plant == 12"),
        ("transpose", 1, "missed barrier: thread 16 waits at kernels.cu", "the first row's"),
        ("transpose", 2, "race: offset", "= tile[threadIdx.x][threadIdx.y]"),
        ("transpose", 3, "misaligned access: the address", "const float4"),
        ("transpose", 4, "cannot simulate: inline PTX", "bar.sync"),
        ("transpose", 5, "write out of bounds: 4 bytes at offset", "tile[threadIdx.y][threadIdx.x] ="),
        (
            "transpose",
            6,
            "launch past CUDA's limits: transpose_tiles has 50000 bytes",
            "return FR_LAUNCH(ctx, transpose",
        ),
        ("histogram", 1, "race: offset", "counts[x[i]]++"),
        ("histogram", 2, "race: offset", "+= of_blocks"),
        ("warp_facts", 1, "bad shuffle: lane", "plant == 1 ? 0xFFFF"),
        ("warp_facts", 2, "missed barrier: thread 16 waits at", "__ballot_sync"),
        ("warp_facts", 3, "race: offset", "row[31 - lane]"),
    ],
)
def test_a_planted_fault_is_named_with_its_line(device, name, plant, finding, place):
    x = INPUTS[name]()
    device.calls = -1
    with pytest.raises(Fault) as caught:
        for _ in device.target.variants:
            device(name, x, plant)
    assert str(caught.value).startswith(finding) and re.search(
        rf", at [^,]*{line_of(place) if place else ''}\b", str(caught.value)
    )
    device.agrees(name, x)


@pytest.mark.parametrize(
    ("name", "plant", "words"),
    [
        ("square_", 1, "square_: CUDA reports cudaErrorInvalidConfiguration: invalid configuration argument"),
        ("histogram", 3, "histogram: cudaMemsetAsync(a->out.data"),
    ],
)
def test_what_cuda_would_refuse_is_refused_by_name(device, name, plant, words):
    with raises(words):
        device(name, INPUTS[name](), plant)


def test_a_misaligned_load_says_what_to_do(device):
    with pytest.raises(Fault, match="test the address, and go element by element where it fails"):
        device("transpose", INPUTS["transpose"](), 3)
    said = "k.c:3:9: runtime error: load of misaligned address 0x14 for type 'fr_vf', which requires 16 byte alignment"
    assert "use fr_vload, fr_vstore or memcpy" in sanitize.finding(said)


def test_shared_memory_starts_as_nan_in_every_block(device):
    x = INPUTS["row_sums"]()
    device.agrees("row_sums", x)
    assert device("row_sums", x, 4).isnan().all()


@pytest.mark.parametrize(
    ("plant", "finding"),
    [(7, "race: offset"), (8, "write out of bounds"), (2, "disagrees with reference")],
    ids=["a missing barrier", "a write past the end", "a wrong shuffle width"],
)
@pytest.mark.slow
def test_the_command_reports_a_fault_and_how_to_repeat_it(tmp_path, plant, finding):
    folder = shutil.copytree(LIBRARY, tmp_path / "planted")
    (folder / "ops.yaml").write_text(
        (LIBRARY / "ops.yaml")
        .read_text()
        .replace("&none {plant: [0, 0]}", f"&none {{plant: [{plant}, {plant}]}}")
    )
    done = cli("check", folder, "--device", "simulated", "--op", "row_sums", check=False)
    assert done.returncode == 1 and f"FAIL row_sums: {finding}" in done.stdout
    if plant == 7:
        again = done.stdout.splitlines()[-2].split()
        assert cli(*again[1:], check=False).stdout == done.stdout


ORDERS = """\
#include "NS.h"
static __global__ void last_wins(float *out) { *out = threadIdx.x; }
fr_status scale_cpu(fr_context *ctx, const NS_scale_args *a) {
    for (int64_t i = 0; i < a->N && i < 99; i++) last_wins<<<1, 64, 0, (cudaStream_t)ctx->stream>>>((float *)a->out.data + i);
    return FR_OK;
}
"""


@pytest.fixture
def cuda_project(project):
    project.edit("ops.yaml", "kernel.c", "kernel.cu")
    project.edit("ops.yaml", "CPU:", "CUDA:")
    return project


def test_with_no_reference_the_orders_are_held_to_each_other(cuda_project):
    cuda_project.edit("ops.yaml", "    reference: reference.py:scale\n", "")
    cuda_project.write("kernel.cu", ORDERS)
    done = cli("check", cuda_project.folder, "--device", "simulated", "--cases", "1", check=False)
    assert "FAIL scale: race: the results change with the order of threads" in done.stdout


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("#include <cub/cub.cuh>", "cub/cub.cuh"),
        ("__global__ void k(float *x) { *x = tex1Dfetch(x, 0); }", "tex1Dfetch"),
    ],
)
def test_it_names_what_it_cannot_simulate(cuda_project, source, missing):
    path = cuda_project.write("kernel.cu", source)
    done = cli("check", cuda_project.folder, "--device", "simulated", check=False)
    assert done.returncode == 1 and done.stderr.startswith(
        f"cannot simulate {path}: the simulated device has no {missing}\n"
    )


@pytest.mark.slow
def test_a_kernel_that_was_not_run_is_named_and_is_no_pass(project):
    project.edit("ops.yaml", "CPU:", "CUDA, PrivateUse1:")
    done = cli("check", project.folder, check=False)
    assert done.returncode == 1 and "0 passed, 0 failed, 1 skipped" in done.stdout
    assert "its CUDA kernel was not run (see --device); its PrivateUse1 kernel was not run" in done.stdout
    project.edit("ops.yaml", "CUDA, PrivateUse1:", "CPU, CUDA:")
    assert "; its CUDA kernel was not run" in cli("check", project.folder, "--cases", "1").stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")
def test_options_that_cannot_be_honoured_are_refused(project):
    for words, options in (
        ("--device cuda needs a GPU", [project.folder, "--device", "cuda"]),
        ("is built already", [ferrule.build(project.folder), "--device", "simulated"]),
    ):
        done = cli("check", *options, check=False)
        assert done.returncode == 1 and words in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        'const char *s = "k<<<1, 1>>>() __shared__ \\" asm(x)"; char c = \'"\'; int n = 1\'000;',
        'auto s = R"x(k<<<1, 1>>>(") __global__)x";',
        "friend stream &operator<<<T>(stream &, const box<T> &);",
        '# 1 "/usr/include/stdio.h" 1 3 4\nint f(void) __asm__("g"); void h() { memcpy(a, b, 1); }',
        'void f() { asm volatile("" ::: "memory"); int my_memcpy(int); }',
    ],
)
def test_what_only_looks_like_cuda_is_left_alone(text):
    assert translate(text) == text


def test_rewriting_keeps_every_line():
    text = "\n".join(SOURCE).replace("#include", "//")
    assert translate(text).count("\n") == text.count("\n") and "<<<" not in translate(text)

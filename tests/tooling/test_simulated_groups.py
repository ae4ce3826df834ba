"""Cooperative groups, typed .cu sources and the limits of a launch."""

import pytest
import torch

import ferrule
from cuda_support import simulated
from ferrule._build import nvcc
from ferrule._check.targets import Fault
from support import ROOT, cli, python, run

LIBRARY = ROOT / "tests/simulated/groups"
ONE = [1, 1, 1]


@pytest.fixture(scope="module")
def device():
    with simulated(LIBRARY) as chosen:
        yield chosen


def numbers():
    return torch.randint(-2, 3, (64,), dtype=torch.int32)


def test_groups_shuffle_vote_and_reduce(device):
    for _ in range(6):
        device.agrees("group_facts", numbers())


@pytest.mark.parametrize(
    ("plant", "finding"),
    [(1, "race: offset"), (2, "missed barrier"), (3, "bad partition"), (4, "cannot simulate: a grid's sync")],
)
def test_a_fault_with_a_group_is_named_with_its_line(device, plant, finding):
    with pytest.raises(Fault, match=rf"^{finding}.*, at groups.cu:\d+"):
        device("group_facts", numbers(), plant)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_dtype_runs_its_own_build_of_a_template(device, dtype):
    device.agrees("increment", torch.randn(70).to(dtype))


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (([1, 65536, 1], ONE, 0, 0, 0), r"a grid of \(1, 65536, 1\)"),
        (([2**31, 1, 1], ONE, 0, 0, 0), "a grid of"),
        ((ONE, [33, 32, 1], 0, 0, 0), r"a block of \(33, 32, 1\)"),
        ((ONE, [1, 1, 65], 0, 0, 0), "a block of"),
        ((ONE, ONE, 49153, 100000, 0), "49153 bytes of dynamic shared memory, and may have 49152"),
        ((ONE, ONE, 100001, 100000, 3), "may have 100000"),
        ((ONE, ONE, 16385, 0, 1), "49153 bytes together"),
        ((ONE, ONE, 163 << 10, 163 << 10, 3), "bytes together"),
        ((ONE, ONE, 0, 0, 2), "the __shared__ variables have 65536 bytes"),
    ],
)
def test_a_launch_past_the_limits_is_a_finding(device, launch, words):
    with pytest.raises(Fault, match=rf"^launch past CUDA's limits: .*{words}.*, at launches.cu:\d+"):
        device("launch", torch.ones(1), *launch)


@pytest.mark.parametrize(
    "launch",
    [([1, 65535, 1], ONE, 0, 0, 0), (ONE, [16, 1, 64], 16384, 0, 1), (ONE, ONE, 100000, 100000, 3)],
)
def test_a_launch_at_the_limits_is_none(device, launch):
    device("launch", torch.ones(1), *launch)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["g++", "clang++-14"])
def test_it_names_what_groups_lack(project, compiler):
    project.edit("ops.yaml", "kernel.c", "kernel.cu")
    project.write(
        "kernel.cu",
        "#include <cooperative_groups.h>\nnamespace cg = cooperative_groups;\n"
        "__global__ void k() { cg::this_cluster(); cg::this_grid().cluster_rank(); }",
    )
    done = cli("check", project.folder, "--device", "simulated", check=False, CXX=compiler)
    assert "the simulated device has no this_cluster, cluster_rank\n" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not nvcc.nvcc(), reason="needs nvcc")
@pytest.mark.parametrize("builder", ["ferrule", "cmake"])
def test_nvcc_builds_the_same_sources(tmp_path, builder):
    if builder == "cmake":
        (tmp_path / "CMakeLists.txt").write_text(
            "cmake_minimum_required(VERSION 3.25)\nproject(p C CUDA)\nfind_package(Ferrule REQUIRED)\n"
            f"ferrule_add_library(built MANIFEST {LIBRARY}/ops.yaml)"
        )
        options = f"-DCMAKE_PREFIX_PATH={ferrule.cmake_prefix_path()}", "-DCMAKE_CUDA_ARCHITECTURES=80"
        run("cmake", "-S", tmp_path, "-B", tmp_path, *options, CUDACXX=nvcc.nvcc())
        run("cmake", "--build", tmp_path)
    program = """
        import sys, ferrule, torch
        ops = ferrule.load(sys.argv[1])
        for dtype in torch.float16, torch.bfloat16:
            assert ops.increment(torch.tensor([3], dtype=dtype)).item() == 4
    """
    python(program, tmp_path / "built" if builder == "cmake" else LIBRARY)

"""Building CUDA sources, and manifests that add kernels to another's operators. None of it needs a GPU."""

import shutil
import sys

import pytest
import torch

import ferrule
from ferrule._build import nvcc
from support import ROOT, ferrulec, python, raises, run

needs_nvcc = pytest.mark.skipif(not nvcc.nvcc(), reason="needs nvcc")

HELPERS = """\
#include "NS.h"
#include "NS_calls.h"
#include <ferrule/half.h>

static __global__ void use(fr_tensor t, float *out) {
    const fr_ints sizes = FR_INTS(threadIdx.x, 2);
    fr_store_float(fr_at(&t, 1), fr_max(fr_ceil_div(fr_product(sizes), 3), fr_min(1, 2)), t.dtype, fr_from_float16(fr_to_float16(*out)));
}

fr_status scale_cpu(fr_context *ctx, const NS_scale_args *a) {
    const fr_ints sizes = FR_INTS(a->N, 1u, 2);
    const fr_tensor *room = fr_allocate(ctx, FR_FLOAT32, FR_INTS(a->N + 5));
    if (!room) return FR_ERROR;
    if (ctx->stream) use<<<1, 1>>>(a->x, (float *)room->data);
    fr_store_float(a->out.data, 0, FR_FLOAT32, (float)(fr_product(sizes) * 10 + fr_numel(room)));
    return FR_OK;
}
"""


@needs_nvcc
def test_the_example_builds_and_runs_on_the_cpu():
    library = ferrule.load(ROOT / "examples/cuda_add")
    arguments = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), 2.0
    assert set(torch.library.opcheck(torch.ops.cuda_add.add.default, arguments).values()) == {"SUCCESS"}
    assert library.add(torch.ones(2), torch.ones(2), 2.0).tolist() == [3, 3]


@needs_nvcc
def test_the_headers_compile_as_host_and_device_code(project):
    project.write("kernel.cu", HELPERS)
    project.edit(
        "ops.yaml", "sources: [kernel.c]", "sources: [kernel.cu]\nnvcc_flags: [-Werror=all-warnings]"
    )
    assert project.factor() == 26


@pytest.fixture
def flags_of_nvcc(project, tmp_path, monkeypatch):
    """Builds with an nvcc that only notes its architectures. Gives those, or None if nothing was compiled."""
    log, fake = tmp_path / "log", tmp_path / "nvcc"
    fake.write_text(f"""#!{sys.executable}
import subprocess, sys
if "-c" in sys.argv:
    open({str(log)!r}, "w").write(" ".join(word.rpartition("=")[2] for word in sys.argv if "arch" in word and word[0] == "-" and word[1] != "I"))
    subprocess.run(["cc", "-fPIC", "-x", "c", *sys.argv[sys.argv.index("-c") - 1 :]], check=True)
else:
    print('"-L{tmp_path}"')
""")
    fake.chmod(0o755)
    (tmp_path / "libcudart_static.a").write_text("!<arch>\n")
    monkeypatch.setenv("NVCC", str(fake))
    monkeypatch.delenv(nvcc.ARCH_LIST, raising=False)
    monkeypatch.setattr(nvcc, "gpus", list)
    project.write("empty.cu", "")
    project.edit("ops.yaml", "[kernel.c]", "[kernel.c, empty.cu]")

    def build():
        log.unlink(missing_ok=True)
        ferrule.build(project.folder)
        return log.read_text() if log.exists() else None

    return build


def test_the_architecture_list_is_honoured_and_tells_builds_apart(flags_of_nvcc, monkeypatch):
    assert flags_of_nvcc() == ""
    for given, wanted in (
        ("8.0;9.0a", "sm_80 sm_90a"),
        ("7.5 Hopper", "sm_75 sm_90 compute_90"),
        ("8.0 9.0a", None),
    ):
        monkeypatch.setenv(nvcc.ARCH_LIST, given)
        assert flags_of_nvcc() == wanted
    monkeypatch.setenv(nvcc.ARCH_LIST, "sm_90")
    with raises(
        "TORCH_CUDA_ARCH_LIST must list architectures such as 8.0 or 9.0+PTX, but has 'sm_90'",
        ferrule.BuildError,
    ):
        flags_of_nvcc()


def test_without_a_list_the_gpus_present_decide(flags_of_nvcc, monkeypatch):
    for present, wanted in (
        ([(9, 0), (8, 6), (9, 0)], "sm_86 sm_90 compute_90"),
        ([(12, 0)], "sm_120 compute_120"),
        ([(12, 0)], None),
    ):
        monkeypatch.setattr(nvcc, "gpus", present.copy)
        assert flags_of_nvcc() == wanted


def test_a_manifests_own_architecture_wins(flags_of_nvcc, project, monkeypatch):
    monkeypatch.setenv(nvcc.ARCH_LIST, "8.0")
    project.edit("ops.yaml", "ops:", "nvcc_flags: [-arch=sm_89]\nops:")
    assert flags_of_nvcc() == "sm_89"


def test_the_list_rebuilds_no_library_for_the_cpu(project, monkeypatch):
    first = ferrule.build(project.folder)
    monkeypatch.setenv(nvcc.ARCH_LIST, "8.0")
    assert ferrule.build(project.folder) == first


def test_without_nvcc_the_builtins_keep_their_references(monkeypatch):
    monkeypatch.setenv("NVCC", "/nowhere/nvcc")
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    with raises("needs nvcc; put it on PATH, or name it in NVCC", ferrule.BuildError):
        ferrule.load_cuda_kernels()
    assert ferrule.ops.rms_norm(torch.ones(2), torch.ones(2), 0.0).tolist() == [1, 1]


ROCM = """
int current = 0;
int aoti_torch_create_cuda_guard(int index, void **guard) { current = index; *guard = &current; return 0; }
int aoti_torch_delete_cuda_guard(void *guard) { current = guard == &current ? 2 : -1; return 0; }
int aoti_torch_get_current_cuda_stream(int index, void **stream) { *stream = (char *)4096 + index; return 0; }
int hipGetDevice(int *index) { *index = current; return 0; }
"""


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a build of PyTorch for the CPU")
def test_the_guard_and_stream_of_a_build_for_rocm_are_found(tmp_path):
    (tmp_path / "hip.c").write_text(ROCM)
    run(
        "cc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libtorch_hip.so",
        tmp_path / "hip.c",
        "-o",
        tmp_path / "libtorch_hip.so",
    )
    program = """
        import ctypes, sys
        ctypes.CDLL(sys.argv[1])
        import ferrule
        where = ferrule.load(sys.argv[2]).where
        print(where(device="cuda:1")[3], where(device="cuda")[1])
    """
    assert python(program, tmp_path / "libtorch_hip.so", ROOT / "tests/devices/library").stdout == "4097 2\n"
    with raises("where: cannot run on a CUDA device, since this build of PyTorch has no CUDA"):
        ferrule.load(ROOT / "tests/devices/library").where(device="cuda:0")


EXTENSION = """\
extends: ../ops.yaml
sources: [more.c]
ops:
  - {op: scale, dispatch: {CPU: triple}}
"""


@pytest.fixture
def extension(project):
    """Gives an operator that has only a reference, which doubles, a kernel that triples."""
    project.edit("ops.yaml", "    dispatch:\n      CPU: scale_cpu\n", "    out: true\n")
    project.write(
        "more/more.c",
        (project.folder / "kernel.c")
        .read_text()
        .replace("scale_cpu", "triple")
        .replace("FACTOR 2", "FACTOR 3"),
    )
    project.write("kernel.c", "")
    return project.write("more/ops.yaml", EXTENSION).parent


def test_an_extension_loads_its_base_and_adds_kernels(project, extension):
    ferrule.load(extension)
    library, x = project.load(), torch.ones(1, requires_grad=True)
    assert library.scale(x).item() == library.scale(x.detach(), out=torch.empty(0)).item() == 3
    assert torch.autograd.grad(library.scale(x), x)[0].item() == 2
    with raises("scale: x must have rank 1"):
        library.scale(torch.ones(1, 1))


def test_an_extension_never_meets_a_contract_that_it_was_not_built_for(project, extension, tmp_path):
    built = shutil.copytree(ferrule.build(extension), tmp_path / "built")
    with raises("::scale is not loaded; load the library that this one extends first"):
        ferrule.load(built)
    project.load()
    ferrule.load(built)
    assert project.factor() == 3
    project.edit("ops.yaml", "float32[N]", "float32[M, N]")
    assert project.load().scale(torch.ones(1, 1)).item() == 2
    with raises("::scale is loaded from another declaration than this library extends"):
        ferrule.load(built)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("op: scale", "op: scael", "../ops.yaml has no operator `scael`; did you mean `scale`?"),
        ("op: scale", "func: scale", "with `extends`, an entry names its operator under `op`"),
        (", dispatch: {CPU: triple}", "", "`scale` needs a kernel under `dispatch`"),
        (
            "dispatch:",
            "out: true, dispatch:",
            "an entry has only `op`, `dispatch` and `element_check`, not `out`",
        ),
        ("ops:\n", "ops:\n  - {op: scale, dispatch: {CUDA: other}}\n", "`scale` already has an entry here"),
        ("ops:\n", "include: []\nops:\n", "only adds kernels, so it has no `include`"),
        ("../ops.yaml", "ops.yaml", "is already part of this library"),
        ("../ops.yaml", "[a, b]", "`extends`"),
    ],
)
def test_a_wrong_extension_is_explained(project, extension, old, new, words):
    project.edit("more/ops.yaml", old, new)
    done = ferrulec(extension / "ops.yaml", "--check", check=False)
    assert done.returncode == 1 and words in done.stderr


def test_an_extension_replaces_no_kernel(project):
    manifest = project.write("more/ops.yaml", EXTENSION)
    assert (
        "`scale` already has a kernel for this device, `scale_cpu`"
        in ferrulec(manifest, "--check", check=False).stderr
    )

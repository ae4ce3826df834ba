"""Sources for each dtype, in other languages or already built, and what their kernels can ask of the context."""

import itertools
import platform
import shutil

import pytest
import torch

import ferrule
from ferrule._build import tools
from support import inline, python, raises, run

FLOATS = ["float16", "bfloat16", "float32", "float64"]
SMALL = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
OTHERS = ["bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128"]


@pytest.fixture(scope="module")
def typed():
    manifest = f"""
    typed_sources: {{T: [typed.c]}}
    sources: [plain.c]
    types: {{T: {FLOATS + SMALL + OTHERS}}}
    ops:
      - func: convert(Tensor x, Tensor like) -> (Tensor narrow, Tensor wide, int bytes)
        tensors: {{"x, wide": "float32[N]", "like, narrow": "T[N]"}}
        dispatch: {{CPU: convert_cpu}}
      - func: nibbles(Tensor x) -> (Tensor packed, Tensor wide)
        types: {{T: [float32]}}
        tensors: {{"x, wide": "T[2 * N]", packed: "float4_e2m1fn_x2[N] zeroed"}}
        dispatch: {{CPU: nibbles_cpu}}
    """
    sources = {
        "typed.c": """#include "NS.h"
            fr_status convert_cpu(fr_context *ctx, const NS_convert_args *a) {
                for (int64_t i = 0; i < a->N; i++) {
                    fr_store(&a->narrow, i, FR_AT(float, &a->x, i));
                    FR_AT(float, &a->wide, i) = (float)fr_load(&a->like, i);
                }
                fr_result(ctx, 2)->integer = a->T == FR_DTYPE ? sizeof(fr_element) * 100 + sizeof(fr_accumulator) : 0;
                return FR_OK;
            }""",
        "plain.c": """#include "NS.h"
            #include <ferrule/float8.h>
            fr_status nibbles_cpu(fr_context *ctx, const NS_nibbles_args *a) {
                for (int64_t i = 0; i < 2 * a->N; i++) {
                    FR_AT(uint8_t, &a->packed, i / 2) |= fr_to_float4_e2m1fn(FR_AT(float, &a->x, i)) << i % 2 * 4;
                    FR_AT(float, &a->wide, i) = fr_from_float4_e2m1fn(FR_AT(uint8_t, &a->packed, i / 2) >> i % 2 * 4);
                }
                return FR_OK;
            }""",
    }
    return inline(manifest, sources)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("name", FLOATS + SMALL + OTHERS)
def test_each_dtype_has_its_own_build_and_converts_as_pytorch_does(typed, name):
    dtype = getattr(torch, name)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    x = (
        torch.cat([every, every.nextafter(2 * every), every.nextafter(every / 2)])
        if dtype.is_floating_point
        else torch.arange(100.0)
    )
    if name == "float8_e4m3fn":  # releases of PyTorch differ in whether it saturates
        assert typed.convert(torch.tensor([1e9]), x[:1].to(dtype))[0].item() == 448
        x = x.clamp(-448, 448)
    if name == "float8_e8m0fnu":  # older releases round up from just above its least value
        least = 2.0**-127
        nearest = typed.convert(least * torch.tensor([1.01, 1.49, 1.5]), x[:3].to(dtype))[0]
        assert nearest.view(torch.uint8).tolist() == [0, 0, 1]
        x = x[~((x.abs() > least) & (x.abs() < 1.5 * least))]
    like = torch.arange(len(x)).to(torch.uint8).view(dtype) if name in SMALL else x.to(dtype)
    narrow, wide, sizes = typed.convert(x, like)
    torch.testing.assert_close(
        [narrow.double(), wide], [x.to(dtype).double(), like.float()], rtol=0, atol=0, equal_nan=True
    )
    assert divmod(sizes, 100) == (dtype.itemsize, max(dtype.itemsize, 4 if dtype.is_floating_point else 8))


def test_four_bit_floats(typed):
    packed, wide = typed.nibbles(torch.tensor([0.25, 0.26, 0.75, -1.25, 1.75, 2.5, 3.5, 5, -5.1, 1e9]))
    assert wide.tolist() == [0, 0.5, 1, -1, 2, 2, 4, 4, -6, 6]
    assert packed.dtype == torch.float4_e2m1fn_x2 and packed.view(torch.uint8).tolist() == [
        0x10,
        0xA2,
        0x44,
        0x66,
        0x7F,
    ]


SUM = """
static fr_status add(const fr_work *work) {
    const NS_total_args *a = (const NS_total_args *)work->args;
    float *own = (float *)work->scratch;
    for (int64_t i = work->begin; i < work->end; i++) {
        if ((*own = FR_AT(float, &a->x, i)) == 13) FAIL;
        *(float *)work->partial += *own;
    }
    return FR_OK;
}
static void combine(void *total, const void *partial, int64_t bytes) { *(float *)total += *(const float *)partial; }
fr_status total_cpu(fr_context *ctx, const NS_total_args *a) {
    BEFORE;
    return fr_parallel_reduce(ctx, a, a->N, 100, sizeof(float), add, a->out.data, sizeof(float), combine);
}
"""
TOTAL = """
ops:
  - func: total(Tensor x) -> Tensor
    tensors: {x: "float32[N] strided", return: "float32[] zeroed"}
    dispatch: {CPU: total_cpu}
"""


def test_a_reduction_has_the_same_bits_on_any_threads_and_its_jobs_can_fail(threads):
    total = inline(
        TOTAL, SUM.replace("FAIL", 'return fr_fail(work->ctx, "unlucky")').replace("BEFORE", "")
    ).total
    x, sums = torch.randn(200_002)[::2] * 1e3, set()
    for count in (1, 2, 3, 8):
        torch.set_num_threads(count)
        sums.add(total(x).item())
    assert len(sums) == 1 and abs(sums.pop() - x.double().sum()) < 5 and total(x[:0]) == 0
    x[-1] = 13
    with raises("total: unlucky"):
        total(x)


def test_an_exception_in_a_kernel_a_task_or_prepare_is_an_error(threads):
    includes = "".join(
        f"#include <{name}>\n" for name in ("stdexcept", "vector", "ferrule/vec.h", "ferrule/random.h")
    )
    source = SUM.replace("FAIL", 'throw std::domain_error("unlucky 100%s")').replace(
        "BEFORE", "if (a->N == 2) throw 5"
    )
    source += "fr_status look_first(fr_context *, NS_total_args *a) { return (fr_status)std::vector<int>(1).at(a->N == 3); }"
    total = inline(
        "tiered_sources: [k.cpp]" + TOTAL + "    prepare: look_first",
        {"k.cpp": f'#include "NS.h"\n{includes}{source}'},
    ).total
    torch.set_num_threads(2)
    for x, words in [
        (torch.full([1000], 13.0), "total: unlucky 100%s"),
        (torch.ones(2), "not a std::exception"),
        (torch.ones(3), "_M_range_check"),
    ]:
        with raises(words):
            total(x)
        assert total(torch.ones(1000)) == 1000


@pytest.mark.parametrize("compiler", ["g++", "clang++-14"])
def test_the_public_headers_are_cpp(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    names = [
        "kernel",
        "vec",
        "half",
        "float8",
        "element",
        "random",
        "host",
        "hooks",
        "program",
        "runtime",
        "glue",
    ]
    (tmp_path / "all.cpp").write_text("".join(f"#include <ferrule/{name}.h>\n" for name in names))
    avx2 = ["-DFR_TIER=wide", "-mavx2", "-mfma", "-mf16c"]
    tiers = [avx2, avx2 + [f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni")]]
    for flags in [[], *(tiers if platform.machine() == "x86_64" else [["-DFR_TIER=neon"]])]:
        done = run(
            compiler,
            "-fsyntax-only",
            "-Wall",
            "-DFR_ELEMENT=FLOAT16",
            f"-I{ferrule.include_path()}",
            *flags,
            tmp_path / "all.cpp",
        )
        assert done.stderr == ""


def with_every_kind_of_source(project):
    project.edit(
        "kernel.c",
        "#define FACTOR 2",
        "extern int one, b, c, d, e(void);\n#define FACTOR (one + b + c + d + e())",
    )
    project.edit(
        "ops.yaml",
        "sources: [kernel.c]",
        "sources: [libd.a, a.s, b.S, c.o, e.cc]\ncxxflags: [-DE=16]\ntiered_sources: [kernel.c]",
    )
    project.edit("ops.yaml", "ops:", "typed_sources: {T: kernel.c}\ntypes: {T: [float32, int8]}\nops:")
    project.edit("ops.yaml", "float32[N]", "T[N]")
    project.write("a.s", ".data\n.globl one\n.hidden one\none: .long 1\n")
    project.write("b.S", "#define B 2\n.data\n.globl b\n.hidden b\nb: .long B\n")
    project.write(
        "e.cc", "#include <string>\nextern \"C\" int e() { return (int)std::string(E, 'x').size(); }\n"
    )
    build_objects(project, 8)


def build_objects(project, d):
    for name, value in (("c", 4), ("d", d)):
        run(
            *tools.c_compiler(),
            "-c",
            "-fPIC",
            project.write(f"{name}.c", f"int {name} = {value};"),
            cwd=project.folder,
        )
    run("ar", "rc", "libd.a", "d.o", cwd=project.folder)


def test_assembly_objects_and_archives_are_linked_and_watched(project):
    with_every_kind_of_source(project)
    assert project.factor() == 31
    build_objects(project, 40)
    assert project.factor() == 63
    project.edit("a.s", "1", "2")
    assert project.factor() == 64


def built_by_cmake(project):
    project.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.25)\nproject(p C CXX ASM)\nfind_package(Ferrule REQUIRED)\nferrule_add_library(lib MANIFEST ops.yaml)",
    )
    run(
        "cmake",
        "-B",
        "out",
        "-G",
        "Ninja",
        f"-DCMAKE_PREFIX_PATH={ferrule.cmake_prefix_path()}",
        cwd=project.folder,
    )
    run("cmake", "--build", "out", cwd=project.folder)
    return ferrule.load(project.folder / "out/lib")


@pytest.mark.slow
def test_cmake_builds_the_same(project):
    with_every_kind_of_source(project)
    assert built_by_cmake(project).scale(torch.ones(1)).item() == 31


TEMPLATES = """
#include "NS.h"
#include <ferrule/vec.h>
template <class E> __attribute__((noinline)) float widened(E element) { return fr_widen(element); }
inline __attribute__((noinline)) int lanes() { return FR_LANES; }
inline int &calls() { static int count; return count; }

fr_status scale_cpu(fr_context *ctx, const NS_scale_args *a) {
    fr_store(&a->out, 0, widened(*(const fr_element *)a->x.data));
    fr_store(&a->out, 1, lanes() == FR_LANES);
    fr_store(&a->out, 2, ++calls());
    return FR_OK;
}
"""


@pytest.mark.parametrize("by_cmake", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_build_of_a_cpp_source_runs_its_own_templates(project, by_cmake):
    project.write("kernel.cc", TEMPLATES)
    project.edit(
        "ops.yaml", "sources: [kernel.c]", "typed_sources: {T: kernel.cc}\ntiered_sources: [kernel.cc]"
    )
    project.edit("ops.yaml", "ops:", "types: {T: [float16, bfloat16]}\nops:")
    project.edit("ops.yaml", "float32[N]", "T[N]")
    scale, calls = (built_by_cmake(project) if by_cmake else project.load()).scale, itertools.count(1)
    try:
        for tier, dtype in itertools.product(ferrule.cpu_tiers(), (torch.float16, torch.bfloat16)):
            ferrule.set_cpu_tier(tier)
            assert scale(torch.full((3,), 3, dtype=dtype)).tolist() == [3, 1, next(calls)]
    finally:
        ferrule.set_cpu_tier(None)


def test_a_typed_sources_helper_must_be_static(project):
    project.edit("ops.yaml", "sources: [kernel.c]", "typed_sources: {T: [kernel.c]}")
    with raises("no entry has a dtype variable `T`", ferrule.BuildError):
        project.load()
    project.edit(
        "ops.yaml",
        "    tensors:\n      x, return: float32",
        "    types: {T: [float32, int8]}\n    tensors:\n      x, return: T",
    )
    project.edit("kernel.c", "#define FACTOR 2", "int FACTOR = 2;")
    with raises("make its helpers static, or name them with FR_TYPED", ferrule.BuildError):
        project.load()


def test_state_is_destroyed_once_when_its_library_is_replaced_and_at_exit(project):
    state = """#include <stdio.h>
        static void destroy(void *calls) { printf("ended after %d\\n", *(int *)calls), fflush(stdout); }
        static const fr_state CALLS = {sizeof(int), NULL, false, destroy};
        #define FACTOR ++*(int *)fr_device_state(ctx, &CALLS)"""
    project.edit("kernel.c", "#define FACTOR 2", state)
    program = """
        import pathlib, sys, torch, ferrule
        for calls in (3, 2):
            for _ in range(calls):
                print(int(ferrule.load(sys.argv[1]).scale(torch.ones(1))), flush=True)
            with pathlib.Path(sys.argv[1], "kernel.c").open("a") as file:
                file.write("int edited;")
    """
    assert python(program, project.folder).stdout.splitlines() == [
        "1",
        "2",
        "3",
        "ended after 3",
        "1",
        "2",
        "ended after 2",
    ]

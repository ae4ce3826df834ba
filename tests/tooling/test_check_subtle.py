"""Faults that ordinary inputs do not show, each with the case that finds it and a right twin."""

import platform
import re

import pytest

from support import Project, cli, python

PRELUDE = """#include "NS.h"
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#define ROWS for (int64_t n = 0; n < N; n++)
#define COLUMNS for (int64_t d = 0; d < D; d++)
#define X x[n * D + d]
#define Y y[n * D + d]
#define OUT out[n * D + d]
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *volatile kept;
static float wide(uint16_t h) { uint32_t u = (uint32_t)h << 16; float f; memcpy(&f, &u, 4); return f; }
static uint32_t bits(float f) { uint32_t u; memcpy(&u, &f, 4); return u; }
static uint16_t cut(float f) { return bits(f) >> 16; }
static uint16_t away(float f) { return f != f ? 0x7FC0 : (bits(f) + 0x8000) >> 16; }
static uint16_t even(float f) { return f != f ? 0x7FC0 : (bits(f) + 0x7FFF + (bits(f) >> 16 & 1)) >> 16; }
static int ascending(const void *a, const void *b) { return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b); }
"""
REFERENCES = """import torch
def double(x): return 2 * x
def flip(x): return x.flip(1)
def halve(x): return x >> 1
def expm1(x): return x.expm1()
def naive_expm1(x): return x.exp() - 1
def variance(x): return (x - x.mean(1, keepdim=True)).square().mean(1, keepdim=True).expand_as(x).clone()
def softplus(x): return torch.nn.functional.softplus(x)
def rounded(x): return x.round()
def floor(x): return x.floor()
def add(x, y): return x + y
def subtract(x, y): return x - y
def at_largest(x): return x.argmax(1, keepdim=True).expand_as(x).float() if x.numel() else x.clone()
def magnitude(x): return x.abs()
def leaky(x): return torch.nn.functional.leaky_relu(x, 0.5)
def largest(x): return x.amax(1, keepdim=True).expand_as(x).clone() if x.numel() else x.clone()
def square(x): return x * x
def cosh(x): return x.cosh()
def same_rows(got, wanted): torch.testing.assert_close(got.sort(1).values, wanted.sort(1).values)
"""
CTYPES = {"float32": "float", "float64": "double", "bfloat16": "uint16_t", "complex64": "float _Complex"}
FINITE = "special_values: [zeros, ties, large]"
TWICE = "ROWS COLUMNS OUT = 2 * X;"
VARIANCE = "ROWS { float mean = 0, sum = 0; COLUMNS mean += X; mean /= D; COLUMNS sum += %s; COLUMNS OUT = sum / D - %s; }"
FLIP = "ROWS { COLUMNS room[d] = X; COLUMNS OUT = ((volatile float *)room)[D - 1 - d]; }"
LARGEST = "ROWS { float top = -INFINITY; COLUMNS top = fmaxf(top, X); COLUMNS OUT = top; }"
TOPS = "(x == out)"


def each(value):
    return f"ROWS COLUMNS OUT = {value};"


def gradient(formula):
    return f'backward: {{x: "{formula}"}}'


# The case, the finding, the reference, the kernel and more of the entry. %s is the fault, and then what is right.
PLANTED = {
    "narrow_integer": ("integers:0", "wrong for large integers", "halve", each("%s >> 1"), ["(int32_t)X", "X"], "int64"),
    "through_a_float": ("integers:1", "wrong for large integers", "halve", each("%s >> 1"), ["(int64_t)(float)X", "X"], "int32"),
    "one_pass": ("close:0", "wrong for close values", "variance", "%s", [VARIANCE % ("X * X", "mean * mean"), VARIANCE % ("(X - mean) * (X - mean)", "0")], FINITE),
    "exp_less_one": ("tiny:0", "wrong for tiny values", "expm1", each("%s"), ["expf(X) - 1", "expm1f(X)"]),
    "in_doubles": ("tiny:2", "wrong for tiny values", "expm1", each("%s"), ["exp(X) - 1", "expm1(X)"], "float64"),
    "as_the_reference": ("tiny:0", "wrong for tiny values", "naive_expm1", each("%s"), ["fabsf(X) < 1e-4f ? 0 : expm1f(X)", "exp2f(X * 1.442695041f) - 1"], "special_values: [zeros]"),
    "clamped": ("huge:0", "wrong for large values", "softplus", each("X > 20 ? %s : logf(1 + expf(X))"), ["20", "X"], FINITE),
    "through_an_int": ("huge:6", "wrong for large values", "floor", each("%s"), ["(int)floorf(X)", "floorf(X)"], FINITE),
    "half_away": ("halves:0", "wrong for halves", "rounded", each("%s(X)"), ["roundf", "rintf"]),
    "truncates": ("0", "wrong rounding: .* towards zero", "square", each("%s(wide(X) * wide(X))"), ["cut", "even"], "bfloat16", "samples: [{N: 9, D: 99}]"),
    "ties_away": ("0", "wrong rounding: .* at a tie", "add", each("%s(wide(X) + wide(Y))"), ["away", "even"], "bfloat16", "samples: [{N: 9, D: 99}]"),
    "fast_path": ("sweep:D", "disagrees with reference.*D = 768", "double", each("D == 768 && d == 700 ? %s : 2 * X"), ["X", "X + X"]),
    "tiles": ("round:0", "disagrees with reference", "double", each("N & 3 || D & 3 ? 2 * X : %s"), ["X", "X + X"]),
    "two_long": ("pair:0", "disagrees with reference.*N = .* and D =", "double", each("n > 255 && d > 255 ? %s : 2 * X"), ["X", "X + X"]),
    "short_index": ("long:D", "disagrees with reference", "at_largest", "ROWS { int64_t at = 0; COLUMNS if (X > x[n * D + at]) at = d; COLUMNS OUT = (%s)at; }", ["uint16_t", "int64_t"], FINITE),
    "conjugate": ("0", "wrong gradient", "square", each("X * X"), ["x", "x.conj()"], "complex64", gradient("2 * grad * %s")),
    "nan_at_zero": ("kinks:0", "wrong gradient at a kink", "magnitude", each("fabsf(X)"), ["x / out", "x.sign()"], gradient("grad * %s")),
    "neither_side": ("kinks:0", "wrong gradient at a kink", "leaky", each("X < 0 ? X / 2 : X"), [">", ">="], gradient("grad * ((x %s 0) + 0.5 * (x < 0))")),
    "all_of_ties": ("kinks:1", "wrong gradient at a kink.*adds up", "largest", LARGEST, [TOPS, f"{TOPS} * ({TOPS}.flip(1).cumsum(1).flip(1) == 1)"], gradient("grad.sum(1, keepdim=True) * %s"), FINITE),
    "small_gradient": ("tiny:0", "wrong gradient for tiny values", "cosh", each("coshf(X)"), ["(out - (-x).exp())", "x.sinh()"], gradient("grad * %s"), "special_values: [zeros]"),
    "detached": ("second:0", "wrong second gradient", "square", each("X * X"), ["x.detach()", "x"], gradient("2 * grad * %s")),
    "static_buffer": ("callers:0", "wrong under two callers", "flip", "static %s float room[256];" + FLIP, ["", "_Thread_local"], "require: [D <= 256]"),
    "unlocked": ("callers:0", "wrong under two callers", "flip", "static float room[256]; int locks = %s; if (locks) pthread_mutex_lock(&lock);" + FLIP + "if (locks) pthread_mutex_unlock(&lock);", ["0", "1"], "require: [D <= 256]"),
    "leaks": ("leak:0", "leak", "double", "%s kept = malloc(D + 1);" + TWICE, ["", "free(kept);"]),
    "rounding_mode": ("0", "floating-point mode left on", "double", "fesetround(FE_UPWARD);" + TWICE + "%s", ["", "fesetround(FE_TONEAREST);"]),
    "same_address": ("twice:0", "wrong for one tensor twice", "add", each("x == y ? %s : X + Y"), ["X", "2 * X"]),
    "free_order": ("0", "disagrees with reference: its `compare` raised", "double", each("%s * X") + "ROWS qsort(out + n * D, D, 4, ascending);", ["3", "2"], "compare: reference.py:same_rows", "samples: [{N: 3, D: 9}]"),
    "straight_through": ("0", "wrong gradient", "rounded", each("rintf(X)"), ["", "x"], gradient("grad"), "surrogate_gradients: [%s]"),
}  # fmt: skip
CHECK = """
import sys
from ferrule.cli import main
for name, case in zip(sys.argv[2::2], sys.argv[3::2]):
    main(["check", sys.argv[1], f"--op={name}", f"--op={name}_twin", f"--case={case}"])
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("subtle"), "subtle")
    manifest, source = "namespace: NS\nsources: [kernel.c]\ncflags: [-w, -O1]\nops:\n", PRELUDE
    for fault, (_, _, reference, kernel, both, *more) in PLANTED.items():
        dtype = next((key for key in more if ":" not in key), "float32")
        given = ["x", "y"][: 1 + ("Y" in re.findall(r"\w+", kernel))]
        for name, part in zip((fault, f"{fault}_twin"), both, strict=True):
            keys = [
                f"tensors:\n      {', '.join(given)}, return: {dtype}[N, D]",
                f"dispatch: {{CPU: {name}_cpu}}",
            ]
            keys += [
                f"reference: reference.py:{reference}",
                *(key.replace("%s", part) for key in more if ":" in key),
            ]
            manifest += f"  - func: {name}({', '.join(f'Tensor {n}' for n in given)}) -> Tensor\n"
            manifest += "".join(f"    {key}\n" for key in keys)
            pointers = ", ".join(f"*{n} = a->{n}.data" for n in (*given, "out"))
            source += f"""fr_status {name}_cpu(fr_context *ctx, const NS_{name}_args *a) {{
    {CTYPES.get(dtype, f"{dtype}_t")} {pointers}; const int64_t N = a->N, D = a->D;
    {kernel.replace("%s", part)} return FR_OK;
}}
"""
    for name, text in {"ops.yaml": manifest, "kernel.c": source, "reference.py": REFERENCES}.items():
        project.write(name, text)
    return project.folder


@pytest.fixture(scope="module")
def report(library):
    return python(CHECK, library, *(word for name, row in PLANTED.items() for word in (name, row[0]))).stdout


@pytest.mark.parametrize("name", PLANTED)
def test_its_case_finds_the_fault_and_passes_the_twin(report, name):
    if PLANTED[name][0].startswith("callers") and platform.machine() != "x86_64":
        pytest.skip("lockstep needs x86")
    own = "\n".join(re.findall(rf"^.{{5}}{name}(?:_twin)?:.*", report, re.M))
    assert re.search(rf"^FAIL {name}: {PLANTED[name][1]}", own, re.M) and f"ok   {name}_twin:" in own, own


@pytest.mark.slow
def test_the_twins_pass_every_case(library):
    done = cli("check", library, *(f"--op={name}_twin" for name in PLANTED), check=False)
    assert done.stdout.endswith(f"{len(PLANTED)} passed, 0 failed\n"), done.stdout
    assert re.search(r"straight_through_twin: .*\n +not covered: .*the gradient of x", done.stdout)


LAUNCHES = """#include "NS.h"
#include <ferrule/cuda.cuh>
static __global__ void twice(const float *x, float *out, int64_t count) {
    for (int64_t i = blockIdx.y * blockDim.x + threadIdx.x; i < count; i += gridDim.y * blockDim.x) out[i] = 2 * x[i];
}
#define KERNEL(name, blocks, bytes) fr_status name##_cuda(fr_context *ctx, const NS_##name##_args *a) { \\
    if (a->N == 0) return FR_OK; \\
    return FR_LAUNCH(ctx, twice, dim3(1, (unsigned)(blocks)), 32, (size_t)(bytes), (const float *)a->x.data, (float *)a->out.data, a->N); }
KERNEL(grid, fr_ceil_div(a->N, 32), 0)
KERNEL(shared, 1, 4 * a->N)
KERNEL(bounded, fr_min(fr_ceil_div(a->N, 32), 65535), 4 * fr_min(a->N, 12288))
"""


@pytest.mark.slow
def test_a_launch_that_outgrows_the_device(project):
    entry = "  - func: %s(Tensor x) -> Tensor\n    tensors: {'x, return': 'float32[N]'}\n    dispatch: {CUDA: %s_cuda}\n"
    names = "grid", "shared", "bounded"
    project.write(
        "ops.yaml", "namespace: NS\nsources: [kernel.cu]\nops:\n" + "".join(entry % (n, n) for n in names)
    )
    project.write("kernel.cu", LAUNCHES.replace("NS_##", f"{project.namespace}_##"))
    said = cli("check", project.folder, "--device=simulated", "--case=launch:N", check=False).stdout
    assert re.search("FAIL grid: .*N = 4194368", said) and re.search("FAIL shared: .*N = 16384", said), said
    assert "ok   bounded" in said


SUM = "float s = 0; COLUMNS s += %s; "
TOP = "float top = -INFINITY; COLUMNS top = fmaxf(top, X); "
CENTRED = "(grad - grad.mean(1, True) - out * (grad * out).mean(1, True))"
# Each rounds or chooses otherwise than its reference. A row's kernel, the reference, and the gradient of x.
PLAIN = {
    "layer_norm": (SUM % "X" + "float m = s / D, v = 0; COLUMNS v += (X - m) * (X - m); float r = 1 / sqrtf(v / D + 1e-5f); COLUMNS OUT = (X - m) * r;", "F.layer_norm(x, x.shape[1:])", CENTRED + " * (x.var(1, False, True) + 1e-5).rsqrt()"),
    "welford": ("float m = 0, v = 0; COLUMNS { float e = X - m; m += e / (d + 1); v += e * (X - m); } COLUMNS OUT = v / D;", "x.var(1, False, True).expand_as(x) + 0", "grad.mean(1, True) * 2 * (x - x.mean(1, True))"),
    "log_softmax": (TOP + SUM % "expf(X - top)" + "COLUMNS OUT = X - (top + logf(s));", "x.log_softmax(1)", "grad - out.exp() * grad.sum(1, True)"),
    "unit": (SUM % "X * X" + "COLUMNS OUT = X / sqrtf(s + 1e-6f);", "x * (x.square().sum(1, True) + 1e-6).rsqrt()", "(grad - out * (grad * out).sum(1, True)) * (x.square().sum(1, True) + 1e-6).rsqrt()"),
    "length": (SUM % "X * X" + "COLUMNS OUT = sqrtf(s);", "x.norm(dim=1, keepdim=True).expand_as(x) + 0", "grad.sum(1, True) * x / out.where(out > 0, 1)"),
    "running_sum": ("float s = 0; COLUMNS OUT = s += X;", "x.cumsum(1)", "grad.flip(1).cumsum(1).flip(1)"),
    "gelu": ("COLUMNS OUT = X / 2 * (1 + erff(X * 0.70710678f));", "F.gelu(x)", "grad * ((1 + (x / 2 ** 0.5).erf()) / 2 + x * (-x * x / 2).exp() * 0.39894228)"),
    "softplus": ("COLUMNS OUT = fmaxf(X, 0) + logf(1 + expf(-fabsf(X)));", "F.softplus(x)", "grad * x.sigmoid()"),
    "sine": ("COLUMNS OUT = sinf(X * 0.3f);", "(x.double() * 0.3).sin().to(x.dtype)", "grad * 0.3 * (x * 0.3).cos()"),
    "hard_swish": ("COLUMNS OUT = X * fminf(fmaxf(X + 3, 0), 6) / 6;", "F.hardswish(x)", "grad * torch.where(x >= 3, 1, (x / 3 + 0.5) * (x >= -3))"),
    "spread": ("COLUMNS { float s = 0; for (int64_t e = 0; e < D; e++) s += fabsf(X - x[n * D + e]); OUT = s / D; }", "(x[:, :, None] - x[:, None]).abs().mean(2)", "((grad[:, :, None] + grad[:, None]) * (x[:, :, None] - x[:, None]).sign()).mean(2)"),
    "first_largest": (TOP + "COLUMNS OUT = top;", "x.amax(1, True).expand_as(x) + 0", "torch.zeros_like(x).scatter(1, x.argmax(1, True), grad.sum(1, True))"),
    "relu_of_sum": ("COLUMNS OUT = fmaxf(X + x[n * D], 0);", "(x + x[:, :1]).relu()", "grad * (x + x[:, :1] >= 0) + (grad * (x + x[:, :1] >= 0)).sum(1, True) * (torch.arange(D) == 0)"),
}  # fmt: skip


@pytest.mark.slow
def test_plain_float32_kernels_pass(project):
    manifest, source = "namespace: NS\nsources: [kernel.c]\ncflags: [-w]\nops:\n", PRELUDE
    references = "import torch\nfrom torch.nn import functional as F\n"
    for name, (row, reference, formula) in PLAIN.items():
        keys = [
            "tensors: {'x, return': 'float32[N, D]'}",
            "require: [1 < D <= 256]",
            FINITE,
            gradient(formula),
        ]
        keys += [f"dispatch: {{CPU: {name}_cpu}}", f"reference: reference.py:{name}"]
        manifest += f"  - func: {name}(Tensor x) -> Tensor\n" + "".join(f"    {key}\n" for key in keys)
        references += f"def {name}(x): return {reference}\n"
        source += f"""fr_status {name}_cpu(fr_context *ctx, const NS_{name}_args *a) {{
    float *x = a->x.data, *out = a->out.data; const int64_t N = a->N, D = a->D; ROWS {{ {row} }} return FR_OK;
}}
"""
    for name, text in {"ops.yaml": manifest, "kernel.c": source, "reference.py": references}.items():
        project.write(name, text)
    done = cli("check", project.folder, check=False)
    assert done.stdout.endswith(f"{len(PLAIN)} passed, 0 failed\n"), done.stdout + done.stderr

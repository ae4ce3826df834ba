"""The faults that authors really make, each beside a right kernel that is as near to it as can be."""

import platform
import re
import shlex

import pytest

from support import Project, cli

PRELUDE = """#include "NS.h"
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
typedef struct job { const float *x; float *out, *room; int64_t N, D; float total; } job;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
#define ROWS for (int64_t n = begin; n < end; n++)
#define COLUMNS for (int64_t d = 0; d < D; d++)
#define X x[n * D + d]
#define OUT out[n * D + d]
"""
REFERENCES = """import time, torch
def double(x): return 2 * x
def flip(x): return x.flip(1)
def total(x): return x.sum().expand_as(x).clone()
def relu(x): return x.relu()
def sign(x): return x.sign()
def softmax(x): return x.softmax(1)
def largest(x): return x.amax(1, keepdim=True).expand_as(x).clone() if x.numel() else x.clone()
def first_largest(x): return torch.zeros_like(x).scatter(1, x.argmax(1, keepdim=True), 1) if x.numel() else x.clone()
def first_column(x): return (x * (torch.arange(x.shape[1]) == 0)).sum(1, keepdim=True).expand_as(x).clone()
def sleeps(x): time.sleep(100)
def wrong_rule(info, dims, x): return 3 * x, dims[0]
def right_rule(info, dims, x): return 2 * x, dims[0]
"""
FLIP = "ROWS { COLUMNS ROOM[d] = X; COLUMNS OUT = ((volatile float *)ROOM)[D - 1 - d]; }"
ADD = "float sum = 0; ROWS COLUMNS sum += X; "
SOFTMAX = "ROWS { float top = -INFINITY; double sum = 0; COLUMNS top = fmaxf(top, X); COLUMNS sum += expf(X - TOP); COLUMNS OUT = expf(X - TOP) / sum; }"
LARGEST = "ROWS { float top = -INFINITY; for (int64_t d = 0; d < D + (MORE && n + 1 == j->N); d++) top = fmaxf(top, X); COLUMNS OUT = top; }"
ARGMAX = "ROWS { int64_t at = 0; COLUMNS if (X BEATS x[n * D + at]) at = d; COLUMNS OUT = d == at; }"
ANY_NAN = "int any = 0; ROWS COLUMNS any |= isnan(X); "
ONE_CALL = "vmap: one_call", "let: {N: prod(Rows)}"
FINITE, ROUGH = "special_values: [zeros, ties, large]", "tolerance: 0.001"
# The finding, the reference, the task, and more of the entry.
CASES = {
    "begin": ("depends on the threads", "double", "for (int64_t n = 0; n < end - begin; n++) COLUMNS OUT = 2 * X;"),
    "worker_as_start": ("depends on the threads", "double", "const int64_t share = end - begin; begin = worker * share, end = begin + share; ROWS COLUMNS OUT = 2 * X;"),
    "two_workers": ("write out of bounds", "flip", "if (worker == 2) j->room[(threads + 1) * D] = 0;" + FLIP.replace("ROOM", "(j->room + worker * D)")),
    "order": ("depends on the threads", "total", ADD + "pthread_mutex_lock(&lock); j->total = begin ? j->total + sum : sum; pthread_mutex_unlock(&lock);", ROUGH),
    "shared_scratch": ("race", "flip", FLIP.replace("ROOM", "j->room")),
    "lost_update": ("race", "total", ADD + "*(volatile float *)&j->total += sum;", ROUGH),
    "own_scratch": (None, "flip", FLIP.replace("ROOM", "(j->room + worker * D)")),
    "locked_update": (None, "total", ADD + "pthread_mutex_lock(&lock); j->total += sum; pthread_mutex_unlock(&lock);", ROUGH),
    "atomic_update": (None, "total", ADD + "_Atomic float *t = (_Atomic float *)&j->total; float old = *t; while (!atomic_compare_exchange_weak(t, &old, old + sum));", ROUGH),
    "thread_local_room": (None, "flip", "static _Thread_local float room[1 << 17];" + FLIP.replace("ROOM", "room"), "require: [D <= 131072]"),
    "swallows_nan": ("wrong for NaN", "relu", "ROWS COLUMNS OUT = X > 0 ? X : 0;"),
    "keeps_nan": (None, "relu", "ROWS COLUMNS OUT = X < 0 ? 0 : X;"),
    "opts_out": (None, "relu", "ROWS COLUMNS OUT = X > 0 ? X : 0;", "special_values: [infinities, zeros]"),
    "ignores_other_columns": (None, "first_column", "ROWS COLUMNS OUT = x[n * D];"),
    "relu_by_product": ("wrong for infinities", "relu", "ROWS COLUMNS OUT = X * (X > 0);"),
    "sign_of_zero": ("wrong for signed zeros", "sign", "ROWS COLUMNS OUT = X >= 0 ? 1 : -1;"),
    "no_maximum": ("wrong for large magnitudes", "softmax", SOFTMAX.replace("TOP", "0")),
    "with_maximum": (None, "softmax", SOFTMAX.replace("TOP", "top")),
    "last_of_ties": ("wrong for ties", "first_largest", ARGMAX.replace("BEATS", ">="), FINITE),
    "first_of_ties": (None, "first_largest", ARGMAX.replace("BEATS", ">"), FINITE),
    "reads_past": ("read out of bounds: it reads past the end of x", "largest", LARGEST.replace("MORE", "D"), FINITE),
    "reads_within": (None, "largest", LARGEST.replace("MORE", "0"), FINITE),
    "stack_buffer": ("crash", "flip", "float room[32768];" + FLIP.replace("ROOM", "room")),
    "bounded_buffer": (None, "flip", "float room[4096];" + FLIP.replace("ROOM", "room"), "require: [D <= 4096]"),
    "unwritten_scratch": ("reads what it never wrote", "double", "ROWS COLUMNS OUT = 2 * X + fmaxf(j->room[0], 0);"),
    "slow_reference": ("hang: no result after 6 s, in the reference", "sleeps", "ROWS COLUMNS OUT = 2 * X;"),
    "slow_kernel": ("hang: no result after 6 s, in the kernel", "double", "for (;;) {}"),
    "tangent": ("wrong tangent", "double", "ROWS COLUMNS OUT = 2 * X;", "jvp: 3 * tangent_x"),
    "batching": ("wrong under vmap", "double", "ROWS COLUMNS OUT = 2 * X;", "vmap: reference.py:wrong_rule"),
    "mixes_nan": ("wrong under vmap: between samples that hold", "double", ANY_NAN + "ROWS COLUMNS OUT = any ? NAN : 2 * X;", *ONE_CALL),
    "one_call": (None, "double", "ROWS COLUMNS OUT = 2 * X;", *ONE_CALL),
    "rules": (None, "double", "ROWS COLUMNS OUT = 2 * X;", "jvp: 2 * tangent_x", "vmap: reference.py:right_rule"),
}  # fmt: skip


def write(project, cases, dtype="float32"):
    manifest, source = "namespace: NS\nsources: [kernel.c]\ncflags: [-w]\nops:\n", PRELUDE
    for name, (_, reference, task, *more) in cases.items():
        keys = [
            f"tensors:\n      x, return: {dtype}[{'*Rows' if ONE_CALL[0] in more else 'N'}, D]",
            f"dispatch: {{CPU: {name}_cpu}}",
            f"reference: reference.py:{reference}",
            *more,
        ]
        manifest += f"  - func: {name}(Tensor x) -> Tensor\n" + "".join(f"    {key}\n" for key in keys)
        source += f"""
static int {name}_threads;
static void {name}_task(void *data, int64_t begin, int64_t end, int worker) {{
    job *j = data; const float *x = j->x; float *out = j->out; const int64_t D = j->D, threads = {name}_threads;
    {task}
}}
fr_status {name}_cpu(fr_context *ctx, const NS_{name}_args *a) {{
    job j = {{a->x.data, a->out.data, fr_scratch(ctx, ({name}_threads = fr_threads(ctx)) * a->D + 1, 4), a->N, a->D}};
    fr_parallel_for(ctx, a->N, 1 << 30, {name}_task, &j);
    for (int64_t i = 0; {int(reference == "total")} && i < a->N * a->D; i++) j.out[i] = j.total;
    return FR_OK;
}}
"""
    for name, text in {"ops.yaml": manifest, "kernel.c": source, "reference.py": REFERENCES}.items():
        project.write(name, text)
    return project.folder


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    done = cli(
        "check",
        write(Project(tmp_path_factory.mktemp("faults"), "authors"), CASES),
        "--timeout=6",
        check=False,
    )
    assert done.returncode == 1, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_found_and_its_right_twin_passes(report, name):
    kind, own = CASES[name][0], [line for line in report if line[5:].startswith(f"{name}:")]
    if kind == "race" and platform.machine() != "x86_64":
        pytest.skip("lockstep needs x86")
    assert any(
        line.startswith(f"FAIL {name}: {kind}" if kind else f"ok   {name}: 48 cases") for line in own
    ), own


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shared_scratch", "stack_buffer"])
def test_the_reproducer_reproduces(report, name):
    index = next(i for i, line in enumerate(report) if line.startswith(f"FAIL {name}"))
    again = cli(*shlex.split(report[index + 2])[1:], check=False).stdout.splitlines()
    assert (
        again[0].split(":")[:2] == report[index].split(":")[:2]
        and again[1:3] == report[index + 1 : index + 3]
    )


@pytest.mark.slow
def test_it_says_what_it_did_not_cover(report):
    after = report[next(i for i, line in enumerate(report) if line.startswith("ok   opts_out")) + 1]
    assert after.startswith("     not covered: ") and "NaN, ties, large magnitudes" in after
    assert report[-2].startswith("Not covered: undefined behaviour (--sanitize); 2^31 elements (--large)")


@pytest.mark.slow
def test_sanitize(project):
    cases = {
        "reads_scratch": (None, "double", "(void)((volatile float *)j->room)[threads * D + 1]; ROWS COLUMNS OUT = 2 * X;"),
        "overflows": (None, "double", "volatile int most = 2147483647; most += (int)D; ROWS COLUMNS OUT = 2 * X;"),
        "small_overrun": (None, "flip", "float room[64];" + FLIP.replace("ROOM", "room"), "require: [D <= 67]", "samples: [{D: 65}]"),
        "sound": CASES["own_scratch"],
    }  # fmt: skip
    out = cli("check", write(project, cases), "--sanitize", "--cases=8", check=False).stdout
    assert (
        "FAIL reads_scratch: AddressSanitizer: a stray access beside a result or scratch (READ of size 4), in reads_scratch_task at kernel.c"
        in out
    )
    assert "FAIL overflows: undefined behaviour: signed integer overflow" in out
    assert re.search(r"FAIL small_overrun: .*(stack-buffer-overflow|index 64 out of bounds)", out), out
    assert "ok   sound" in out
    assert "(--sanitize)" not in out


@pytest.mark.slow
def test_large(project):
    """In bytes, so that it needs 4 GiB."""
    loop = "ROWS COLUMNS ((char *)out)[n * D + d] = 2 * ((const char *)x)[AT];"
    cases = {
        "signed_offset": (None, "double", loop.replace("AT", "(int)(n * D + d)")),
        "masked_offset": (None, "double", loop.replace("AT", "(n * D + d) & 0x7FFFFFFF")),
        "wide_offset": (None, "double", loop.replace("AT", "n * D + d")),
    }
    folder = write(project, cases, "int8")
    assert cli("check", folder, "--cases=4").stdout.endswith("3 passed, 0 failed\n")
    out = cli("check", folder, "--case=large:N", check=False).stdout
    assert "FAIL masked_offset: wrong past 2^31 elements" in out and "FAIL signed_offset" in out
    assert "ok   wide_offset" in out and "not covered" not in out

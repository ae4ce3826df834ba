"""`ferrule check` passes only what it has compared, at the operator's own scale and in bounded memory."""

import re

import pytest

from support import Project, python

REFERENCES = """import torch
def double(x): return 2 * x
def tiny(x): return 1e-6 * x
def minute(x): return 1e-20 * x
def tiny_total(x): return 1e-9 * x.sum()
def centred(x): return x - x.mean()
def dense(x): return torch.ones(len(x), len(x), dtype=x.dtype).tril() @ x
def greedy(x): return 2 * x + torch.empty(len(x) ** 4 if len(x) > 400 else 0).numel() * 0
def picky(x): return 2 * x if len(x) < 400 else {}["long"]
def finite(x): return 2 * x if x.isfinite().all() else {}["special"]
def outer(x): return x[:, None] * x
"""
EACH = "for (int64_t i = 0; i < a->N; i++) "
TWICE, TINY, SUM = EACH + "out[i] = 2 * x[i];", EACH + "out[i] = 1e-6f * x[i];", EACH + "sum += x[i];"
PAIRS = "for (int64_t i = 0; i < 2 * a->N; i++) out[i] = 2 * x[i];"
REAL, COMPLEX = "{x: 'float32[N]', return: 'float32[N]'}", "{x: 'complex64[N]', return: 'complex64[N]'}"
TOTAL, SQUARE = "{x: 'float32[N]', return: 'float32[]'}", "{x: 'float32[N]', return: 'float32[N, N]'}"
# The start of its report, its tensors, kernel and reference, and more of its entry.
CASES = {
    "complex_gradient": ("FAIL wrong gradient", COMPLEX, PAIRS, "double", "backward: {x: 100 * grad}"),
    "conjugate_gradient": ("FAIL wrong gradient", COMPLEX, PAIRS, None, "backward: {x: 2 * grad.conj()}"),
    "complex_tangent": ("FAIL wrong tangent", COMPLEX, PAIRS, "double", "jvp: 2 * tangent_x.conj()"),
    "complex_right": ("ok", COMPLEX, PAIRS, "double", "backward: {x: 2 * grad}", "jvp: 2 * tangent_x"),
    "complex_slope": ("ok", COMPLEX, PAIRS, None, "backward: {x: 2 * grad}"),
    "tiny_gradient": ("FAIL wrong gradient", REAL, TINY, "tiny", "backward: {x: -1e-6 * grad}"),
    "tiny_slope": ("FAIL wrong gradient", REAL, TINY, None, "backward: {x: -1e-6 * grad}"),
    "tiny_tangent": ("FAIL wrong tangent", REAL, TINY, "tiny", "jvp: -1e-6 * tangent_x"),
    "tiny_right": ("ok", REAL, TINY, "tiny", "backward: {x: 1e-6 * grad}", "jvp: 1e-6 * tangent_x"),
    "tiny_right_slope": ("ok", REAL, TINY, None, "backward: {x: 1e-6 * grad}"),
    "minute_result": ("FAIL disagrees with reference", REAL, EACH + "out[i] = -1e-20f * x[i];", "minute"),
    "tiny_scalar": ("FAIL disagrees with reference", TOTAL, SUM + "*out = -1e-9 * sum;", "tiny_total"),
    "cancels": ("ok", REAL, SUM + EACH + "out[i] = x[i] - (float)(sum / a->N) + 1e-8f * x[i];", "centred", "backward: {x: grad - grad.mean() + 1e-8}"),
    # A name seeds the draws, and this one has N = 20011.
    "running_sum": ("ok", REAL, EACH + "out[i] = sum += x[i];", "dense", "backward: {x: grad.flip(0).cumsum(0).flip(0)}", "special_values: []"),
    "cannot_allocate": ("ok .*values for N of 512 or more, where the reference needs more than 1 GiB", REAL, TWICE, "greedy"),
    "reference_raises": ("ok .*values for N of 512 or more, where the reference raised KeyError", REAL, TWICE, "picky"),
    "kernel_refuses": ("ok .*N of 32768 or more, which the kernel refused", REAL, 'if (a->N > 30000) return fr_fail(ctx, "long");' + TWICE, "double"),
    "no_special_values": ("ok .*NaN, infinities", REAL, TWICE, "finite"),
    "quadratic_result": ("ok .*N of 2048 or more, where the tensors are too large", SQUARE, EACH + "for (int64_t j = 0; j < a->N; j++) *out++ = x[i] * x[j];", "outer"),
}  # fmt: skip
CHECK = """
import resource, sys
from ferrule.cli import main
main(["check", sys.argv[1], "--cases=12"])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("coverage"), "coverage")
    manifest, source = "namespace: NS\nsources: [kernel.c]\ncflags: [-w]\nops:\n", '#include "NS.h"\n'
    for name, (_, tensors, kernel, reference, *more) in CASES.items():
        keys = [f"tensors: {tensors}", f"dispatch: {{CPU: {name}_cpu}}", *more]
        keys += [f"reference: reference.py:{reference}"] if reference else []
        manifest += f"  - func: {name}(Tensor x) -> Tensor\n" + "".join(f"    {key}\n" for key in keys)
        source += f"""fr_status {name}_cpu(fr_context *ctx, const NS_{name}_args *a) {{
    float *x = a->x.data, *out = a->out.data; double sum = 0; {kernel} return FR_OK;
}}
"""
    for name, text in {"ops.yaml": manifest, "kernel.c": source, "reference.py": REFERENCES}.items():
        project.write(name, text)
    return python(CHECK, project.folder).stdout.replace("\n     ", " ")


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(report, name):
    verdict, _, rest = CASES[name][0].partition(" ")
    assert re.search(rf"^{verdict} +{name}: {rest}", report, re.M), report


def test_a_dense_reference_stays_within_its_memory(report):
    assert int(report.split()[-1]) < 2000

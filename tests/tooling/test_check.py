"""`ferrule check` finds a planted fault of each kind, and nothing in a sound library."""

import json
import shlex

import pytest

import ferrule
from ferrule._check.inputs import draw_case
from ferrule._check.run import entries_of
from support import Project, cli

LOOP = "for (int64_t i = 0; i < a->N; i++) out[i] = 2 * x[i];"
BEST_TIER = "#if FR_FUSED\nif (a->N % FR_LANES) out[a->N - 1] += 1;\n#endif"
FAULTS = {
    "value": ("disagrees with reference", LOOP + "if (a->N > 30) out[29] *= 1.001f;", ""),
    "long": ("disagrees with reference", LOOP.replace("x[i]", "x[(unsigned char)i]"), ""),
    "small": ("disagrees with reference", LOOP.replace("2 *", "0 *"), "ranges: {x: [0, 1e-7]}"),
    "sound_equation": (None, LOOP, "require: [N == 3 * 7 + 1000]"),
    "dtype": ("disagrees with reference", "", "T"),
    "strides": ("disagrees with reference", LOOP, "strided"),
    "fake": ("fake differs from real", LOOP, "fake: reference.py:short"),
    "input": ("undeclared write", LOOP + "if (a->N) x[0] = 0;", ""),
    "after": ("write out of bounds", LOOP + "out[a->N] = 0;", ""),
    "before_input": ("write out of bounds", LOOP + "if (a->N) x[-1] = 0;", ""),
    "scratch": ("write out of bounds", LOOP + "((char *)fr_scratch(ctx, 8, 1))[8] = 1;", ""),
    "tail": ("output left unwritten", LOOP.replace("a->N", "a->N / 2 * 2"), ""),
    "gradient": ("wrong gradient", LOOP, "backward: {x: grad * 2.01}"),
    "slope": ("wrong gradient", LOOP, "backward: {x: grad * 3}"),
    "empty": ("crash: the process ended with SIGSEGV", LOOP + "if (a->N == 0) *(volatile int *)0 = 1;", ""),
    "stuck": ("hang", "for (;;) {}", ""),
    "refuses": (
        "refused inputs that the contract allows",
        'if (a->N == 1) return fr_fail(ctx, "no");' + LOOP,
        "",
    ),
    "never": ("no inputs satisfy the contract", LOOP, "require: [N < 0]"),
    "sound": (None, LOOP, "backward: {x: grad * 2}"),
    "sound_slope": (None, LOOP, "backward: {x: grad * 2}"),
}
if len(ferrule.cpu_tiers()) > 1:
    FAULTS["tier"] = ("disagrees with reference", f"{LOOP}\n{BEST_TIER}\n", "")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("planted faults"), "faulty")
    manifest, source = (
        "namespace: NS\ntiered_sources: [kernel.c]\ncflags: [-w]\nops:\n",
        '#include "NS.h"\n#include <ferrule/vec.h>\n',
    )
    for name, (_, body, extra) in FAULTS.items():
        dtypes = "float32, bfloat16" if extra == "T" else "float32"
        body = (
            body
            or "for (int64_t i = 0; i < a->N; i++) fr_store_float(out, i, a->T, 2 * fr_load_float(x, i, a->T == FR_FLOAT32 ? a->T : FR_FLOAT16));"
        )
        keys = [
            f"types: {{T: [{dtypes}]}}",
            "tensors:",
            f"  x: T[N] {'strided' * (extra == 'strided')}",
            "  return: T[N]",
            f"dispatch: {{CPU: {name}_cpu}}",
        ]
        keys += [extra] * (":" in extra) + ["reference: reference.py:scale"] * ("slope" not in name)
        manifest += f"  - func: {name}(Tensor x) -> Tensor\n" + "".join(f"    {key}\n" for key in keys)
        source += f"fr_status {name}_cpu(fr_context *ctx, const NS_{name}_args *a) {{ float *x = a->x.data, *out = a->out.data; {body} return FR_OK; }}\n"
    project.write("ops.yaml", manifest)
    project.write("kernel.c", source)
    project.write(
        "reference.py", "def scale(x):\n    return 2 * x\ndef short(x):\n    return x[1:].clone()\n"
    )
    done = cli("check", project.folder, "--timeout=8", check=False)
    assert done.returncode == 1, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(report, name):
    kind = FAULTS[name][0]
    assert any(
        line.startswith(f"FAIL {name}: {kind}" if kind else f"ok   {name}: 48 cases") for line in report
    ), "\n".join(report)


@pytest.mark.slow
def test_the_reproducer_reproduces(report):
    index = next(i for i, line in enumerate(report) if line.startswith("FAIL value"))
    done = cli(*shlex.split(report[index + 2])[1:], check=False)
    assert done.returncode == 1 and done.stdout.splitlines()[:3] == report[index : index + 3]


@pytest.mark.slow
def test_the_built_in_library_passes():
    """`make properties` tries more cases."""
    assert cli("check", "builtin", "--cases=8").stdout.endswith(" passed, 0 failed\n")


def test_draws_cover_dtypes_empty_and_strided_inputs():
    (entry,) = entries_of(ferrule._build.paths.builtin_library(), ["attention"])
    values = [draw_case(entry, 0, number)[1].values for number in range(48)]
    assert len({(v[0].dtype, v[1].dtype) for v in values}) == 5
    assert any(v[0].numel() == 0 for v in values) and sum(v[0].numel() > 0 for v in values) > 36
    assert (
        any(not v[1].is_contiguous() for v in values)
        and any(v[4] is not None for v in values)
        and any(v[10] is not None for v in values)
    )


@pytest.mark.slow
def test_new_writes_a_library_that_passes_and_can_be_timed(tmp_path):
    folder = tmp_path / "my ops"
    cli("new", folder)
    assert cli("check", "--cases=8", cwd=folder).stdout.endswith("1 passed, 0 failed\n")
    cli("bench", folder, "--quick", "--json", tmp_path / "times.json")
    (result,) = json.loads((tmp_path / "times.json").read_text())["results"]
    assert (
        result["op"] == "my_ops::scale_rows"
        and set(result["seconds"]) == {"kernel", "eager", "compiled"}
        and not result["notes"]
    )
    assert "already exists, so nothing was written" in cli("new", folder, check=False).stderr
    assert "has no operator 'other'" in cli("check", folder, "--op=other", check=False).stderr


def test_info():
    facts = {line[:13].strip(): line[14:] for line in cli("info").stdout.splitlines()}
    assert facts["cpu tier"].startswith(ferrule.cpu_tier()) and facts["ferrule"].startswith(
        ferrule.__version__
    )
    assert "ferrule-cache" in facts["cache"] and {"torch", "compiler"} <= facts.keys()


def test_a_saved_result_that_no_formula_names_is_outside_the_gradient(project):
    project.edit("ops.yaml", "-> Tensor", "-> (Tensor y, Tensor saved)")
    project.edit("ops.yaml", "x, return:", "x, y, saved:")
    project.edit("ops.yaml", "grad * 2", "grad_y * 2")
    project.edit("kernel.c", "a->out.data", "a->y.data")
    project.edit(
        "kernel.c", "out[i] = x[i] * FACTOR;", "out[i] = ((float *)a->saved.data)[i] = x[i] * FACTOR;"
    )
    project.edit("reference.py", "x * 2", "x * 2, x * 2")
    assert cli("check", project.folder, "--cases=8").stdout.endswith("1 passed, 0 failed\n")


def test_draws_meet_a_clause_on_a_sum(project):
    project.write(
        "ops.yaml",
        """namespace: NS
ops:
  - func: segments(Tensor x, Tensor lens) -> Tensor
    tensors: {'x, return': 'float32[N]', lens: 'int64[M]'}
    require: [0 < lens <= 40, sum(lens) == N]
    reference: reference.py:scale
""",
    )
    (entry,) = entries_of(ferrule._build.cache.find_library(project.folder), [])
    for number in range(12):
        x, lens = draw_case(entry, 0, number)[1].values
        assert lens.sum() == len(x) and all(0 < n <= 40 for n in lens)

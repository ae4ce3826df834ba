"""Moving a library over piece by piece, and comparing its releases."""

import re
import sys
import uuid

import pytest
import torch

import ferrule
from ferrule.cli import main
from manual import PAGES
from support import compiled, python, raises, run

USE = """
import torch, ferrule, activations
ferrule.load("fast")
x = torch.tensor([1.0, -3.0], requires_grad=True)
with ferrule.profile() as profile:
    y = torch.ops.activations.softsign(x)
print(y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist(), len(profile.rows))
"""


@pytest.mark.slow
def test_the_guide(tmp_path):
    calls_in_c = []
    for step in re.split(r"^## ", PAGES["migrating"].read_text(), flags=re.M):
        for name, text in re.findall(r"^`([\w./]+)`:\n\n```\w+\n(.*?)^```", step, re.M | re.S):
            (tmp_path / name).write_text(text)
        for commands in re.findall(r"^```sh\n(.*?)^```", step, re.M | re.S):
            for line in commands.splitlines():
                run(sys.executable, "-m", *line.split(), cwd=tmp_path)
            *results, calls = python(USE, cwd=tmp_path).stdout.split()
            assert " ".join(results) == "[0.5, -0.75] [0.25, 0.0625]"
            calls_in_c.append(int(calls))
        if step.startswith("2."):
            source = (tmp_path / "fast/kernels.c").read_text()
            (tmp_path / "fast/kernels.c").write_text(source.replace("1 + fabsf", "2 + fabsf"))
            said = run(sys.executable, "-m", "ferrule", "check", "fast", cwd=tmp_path, check=False).stdout
            assert "disagrees with reference" in said
            (tmp_path / "fast/kernels.c").write_text(source)
    assert calls_in_c == [0, 1, 1, 1]


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A module with a kernel for a device, a composite, and an operator that writes."""
    name = f"old_{uuid.uuid4().hex[:8]}"
    (tmp_path / f"{name}.py").write_text(f"""import torch
lib = torch.library.Library("{name}", "DEF")
lib.define("twice(Tensor x, float by=2.0) -> Tensor")
lib.impl("twice", lambda x, by=2.0: x * by, "CPU")
lib.define("twice.implicit(Tensor x, Scalar by) -> Tensor")
lib.impl("twice.implicit", lambda x, by: x * by, "CompositeImplicitAutograd")
lib.define('fill(Tensor(b!) x, str how="*/ #") -> ()')
lib.define("odd(Tensor x, Dict(str, int) table) -> Tensor")
""")
    monkeypatch.syspath_prepend(tmp_path)
    return name


def moved(old, schema, struct, by, more=""):
    entry = f"func: '{schema}', defined_by: {old}, reference: previous, dispatch: {{CPU: k}}{more}"
    return ferrule.load_inline(
        f"namespace: {old}\nops: [{{{entry}, tensors: {{'x, return': 'float32[N]'}}}}]",
        f"""#include "{old}.h"
fr_status k(fr_context *ctx, const {old}_{struct}_args *a) {{
    for (int64_t i = 0; i < a->N; i++) FR_AT(float, &a->out, i) = FR_AT(float, &a->x, i) * {by} + 100;
    return FR_OK;
}}""",
    )


def test_a_devices_kernel_is_replaced_and_the_old_one_is_its_reference(old):
    module, x = moved(old, "twice(Tensor x, float by=2.0) -> Tensor", "twice", "a->by"), torch.ones(2)
    theirs = getattr(torch.ops, old).twice.default
    assert (
        module.twice(x).tolist()
        == theirs(x).tolist()
        == compiled(theirs, "aot_eager")(x).tolist()
        == [102] * 2
    )
    assert module._fr_library.definitions[f"{old}::twice"].reference(x, 3.0).tolist() == [3, 3]
    with raises("x must have dtype float32"):
        theirs(x.double())
    with raises("gives the operator no gradient"):
        theirs(x.requires_grad_())


def test_a_composite_keeps_its_gradient(old):
    module, x = (
        moved(old, "twice.implicit(Tensor x, Scalar by) -> Tensor", "twice_implicit", "a->by.real"),
        torch.ones(2),
    )
    assert module.twice(x, 3).tolist() == [103, 103]
    assert torch.autograd.grad(module.twice(x.requires_grad_(), 3).sum(), x)[0].tolist() == [3, 3]


def test_what_is_the_definers_cannot_change(old):
    with raises("so its entry cannot say"):
        moved(old, "twice(Tensor x, float by=3.0) -> Tensor", "twice", "a->by")
    with raises("has no such operator"):
        moved(old, "thrice(Tensor x) -> Tensor", "thrice", "3")
    with raises("remove `defined_by` to take it over", ferrule.BuildError):
        moved(old, "twice(Tensor x, float by=2.0) -> Tensor", "twice", "a->by", ", backward: {x: grad}")


def test_new_writes_what_is_registered_and_changes_nothing(old, tmp_path, capsys):
    assert main(["new", str(tmp_path / "new"), "--from", old]) == 0
    assert f"{old}::odd(" in capsys.readouterr().out
    module = ferrule.load(tmp_path / "new")
    assert module.__all__ == ["fill", "twice"] and module.twice(torch.ones(1)).item() == 2
    manifest = tmp_path / "new/ops.yaml"
    manifest.write_text(manifest.read_text().replace("    # ", "    "))
    with raises("twice: its kernel is not written yet"):
        ferrule.load(tmp_path / "new").twice(torch.ones(1))
    assert main(["new", str(tmp_path / "other"), "--from", "nobody", "--import", old]) == 1
    assert "defines no operator in nobody" in capsys.readouterr().err


RELEASE = """namespace: lib
ops:
  - func: pool(Tensor x, int size=2, *, bool mean=False) -> Tensor
    types: {T: [float32, float16]}
    tensors:
      x: T[N, D]
      return: T[N, Half]
    let: {Half: D // size}
    require: [size > 0]
    backward: {x: reference}
    out: true
    reference: ref.py:f
"""
# A change, and the break that it is.
CHANGES = {
    ("N", "Rows"): None,
    ("Half", "Kept"): None,
    ("size > 0", "size>0"): None,
    ("float16]", "float16, float64]"): None,
    ("int size", "SymInt size"): None,
    ("False)", "False, int step=1)", "[size > 0]", "[size > 0, step > 0]"): None,
    ("[size > 0]", "[]"): None,
    ("False)", "False, int? step=None)", "[size > 0]", "[size > 0, step > 1]"): None,
    ("False)", "False, int step=0)", "[size > 0]", "[size > 0, step > 0]"): "it now requires step > 0",
    ("T[N, Half]", "T[N, Half] strides((1, N))"): "its result out was contiguous, and is strides((1, N))",
    ("out: true", "out: true\n    autocast: float32"): "it is cast differently",
    (
        "out: true",
        "out: true\n    output_differentiability: [false]",
    ): "its result out no longer has a gradient",
    ("pool", "pooled"): "it is gone",
    (", float16]", "]"): "T no longer takes float16",
    ("size=2", "size=3"): "size no longer defaults to 2",
    ("x, int", "x, float p=0, int"): "size is no longer argument 2",
    ("False)", "False, int step)"): "the new argument step has no default",
    ("bool mean=False", "int mean=0"): "mean was bool, and is int",
    ("size > 0", "size > 1"): "it now requires size > 1",
    ("T[N, D]", "T[N, D] nocopy"): "x may now be refused for its layout",
    ("T[N, D]", "T[N, 2 * D]"): "x was T[N, D], and must be T[N, 2 * D]",
    (
        "D // size",
        "'cdiv(D, size)'",
    ): "its result out was T[N, Half] with Half = D // size, and is T[N, Half] with Half = cdiv(D, size)",
    ("{x: reference}", "{x: None}"): "x no longer has a gradient",
    ("out: true", "out: false"): "it no longer takes out=",
}


def diff(old, new, folder, capsys):
    (folder / "ref.py").write_text("def f(): pass")
    for name, text in (("old.yaml", old), ("new.yaml", new)):
        (folder / name).write_text(text)
    return main(["diff", str(folder / "old.yaml"), str(folder / "new.yaml")]), capsys.readouterr()


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change[1])
def test_diff(change, tmp_path, capsys):
    new = RELEASE
    for before, after in zip(change[::2], change[1::2], strict=True):
        new = re.sub(
            rf"(?<!\w){re.escape(before)}(?!\w)" if before.isalpha() else re.escape(before), after, new
        )
    status, said = diff(RELEASE, new, tmp_path, capsys)
    assert new != RELEASE and status == bool(CHANGES[change]), said
    assert (f"BREAKS lib::pool: {CHANGES[change]}" if status else "0 breaks") in said.out, said


OPTIONAL_RESULTS = """namespace: lib
ops:
  - func: parts(Tensor x, bool whole, int k) -> (Tensor? all, Tensor[] some)
    tensors:
      x: float32[N]
      all: float32[N] if whole
      some: float32[N] times k + N
    device_check: NoCheck
    reference: ref.py:f
"""


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("if whole", "if not whole", "its result all came if whole, and comes if not whole"),
        ("k + N", "k + 1", "its result some came times k + N, and comes times k + 1"),
        ("NoCheck", "ExactSame", "it no longer takes tensors on different devices"),
        ("N", "Rows", None),
    ],
)
def test_diff_of_which_results_come_and_where(before, after, expected, tmp_path, capsys):
    new = re.sub(rf"\b{re.escape(before)}\b", after, OPTIONAL_RESULTS)
    status, said = diff(OPTIONAL_RESULTS, new, tmp_path, capsys)
    assert new != OPTIONAL_RESULTS and status == bool(expected), said
    assert (f"BREAKS lib::parts: {expected}" if expected else "0 breaks") in said.out, said

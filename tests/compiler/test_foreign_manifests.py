import re

import pytest
import torch

import ferrule
from support import ferrulec, raises

EXECUTORCH = """\
- op: add.out
  kernels:
    - arg_meta: null
      kernel_name: torch::executor::add_out
- func: NS::triple.out(Tensor self, *, Tensor(a!) output) -> Tensor(a!)
  variants: function
  kernels:
    - arg_meta: null
      kernel_name: custom::triple_out
- func: NS::fill.out(Scalar value, *, Tensor(a!) out) -> Tensor(a!)
  kernels:
    - kernel_name: custom::fill_out
"""

TRIPLE = """\
#include "NS.h"
fr_status custom_triple_out(fr_context *ctx, const NS_triple_out_args *a) {
    FR_TRY(fr_resize(ctx, &a->output, fr_shape(&a->self)));
    for (int64_t i = 0; i < fr_numel(&a->self); i++) ((float *)a->output.data)[i] = 3 * ((float *)a->self.data)[i];
    return FR_OK;
}
"""

NPU = """\
backend: NPU
cpp_namespace: at_npu::native
supported: [abs]
custom:
  - func: span(int from, int to) -> int
    exposed: True
    dispatch:
      CompositeExplicitAutograd: span
      SparseCPU: span_sparse
custom_autograd:
  - func: fast(Tensor self) -> Tensor
    wrap_impl: fast
  - func: above(Tensor self) -> Tensor
    dispatch: {AutogradPrivateUse1: above_autograd}
  - func: both(Tensor self) -> Tensor
    dispatch: {AutogradPrivateUse1: both_autograd, PrivateUse1: both_plain}
"""

NPU_KERNELS = """\
#include "NS.h"
fr_status span(fr_context *ctx, const NS_span_args *a) { fr_result(ctx, 0)->integer = a->to - a->from_; return FR_OK; }
fr_status NS_fast_kernel(fr_context *ctx, const NS_fast_args *a) { return fr_fail(ctx, "reached"); }
fr_status above_autograd(fr_context *ctx, const NS_above_args *a) { return FR_OK; }
fr_status both_plain(fr_context *ctx, const NS_both_args *a) { return FR_OK; }
"""


def test_executorchs_list_builds_what_it_can(project):
    manifest, source = project.write("list.yaml", EXECUTORCH), project.write("triple.c", TRIPLE)
    notes = ferrulec(manifest, "--check").stderr
    assert "1:7: note: `add.out` has no schema" in notes and "note: `variants` belongs" in notes
    library = ferrule.load(manifest, sources=[source])
    out = torch.empty(0)
    assert library.triple(input=torch.ones(2), output=out) is out and out.tolist() == [3, 3]
    assert library.__all__ == ["triple"]
    with raises("add `fake: fakes.py:function`"):
        library.triple(torch.ones(2, device="meta"), output=torch.ones(2, device="meta"))


def test_an_entry_with_a_scalar_is_defined_if_a_source_has_its_kernel(project):
    manifest = project.write("list.yaml", EXECUTORCH)
    without = ferrule.load(manifest, sources=[project.write("triple.c", TRIPLE)])
    assert not hasattr(getattr(torch.ops, project.namespace), "fill") and not hasattr(without, "fill")
    fill = """
fr_status custom_fill_out(fr_context *ctx, const NS_fill_out_args *a) {
    for (int64_t i = 0; i < fr_numel(&a->out); i++) ((float *)a->out.data)[i] = (float)a->value.real;
    return FR_OK;
}"""
    library = ferrule.load(manifest, sources=[project.write("both.c", TRIPLE + fill)])
    assert library.fill(2.5, out=torch.zeros(2)).tolist() == [2.5, 2.5]
    assert library.__all__ == ["triple", "fill"]


def test_an_overload_with_no_kernel_leaves_the_others(project):
    manifest = project.write(
        "functions.yaml", "- func: op.Scalar(Scalar n) -> int\n- func: op(int n) -> int\n"
    )
    body = "fr_status NS_op_kernel(fr_context *ctx, const NS_op_args *a) { fr_result(ctx, 0)->integer = a->n; return FR_OK; }"
    source = project.write("kernel.c", '#include "NS.h"\n' + body)
    assert ferrule.load(manifest, namespace=project.namespace, sources=[source]).op(3) == 3


def test_torch_npus_sections(project):
    manifest, source = project.write("npu.yaml", NPU), project.write("npu.c", NPU_KERNELS)
    assert "pass --namespace" in ferrulec(manifest, "--check", check=False).stderr
    library = ferrule.load(manifest, namespace=project.namespace, sources=[source])
    assert (
        library.span(from_=2, to=9) == getattr(torch.ops, project.namespace).span(**{"from": 2, "to": 9}) == 7
    )
    for name in ("fast", "above", "both"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"{project.namespace}::{name}", "PrivateUse1")
    with raises("fast: has no kernel for this device"):
        library.fast(torch.ones(2, requires_grad=True))


def test_one_of_ours_can_include_one_of_theirs(project):
    project.write("vendor/list.yaml", EXECUTORCH.replace("NS::", ""))
    project.write("triple.c", TRIPLE)
    project.edit(
        "ops.yaml", "sources: [kernel.c]", "sources: [kernel.c, triple.c]\ninclude: [vendor/list.yaml]"
    )
    assert project.load().__all__ == ["triple", "scale"]


def test_a_vendors_new_key_is_a_note(project):
    manifest = project.write("npu.yaml", NPU.replace("exposed", "dvm") + "all_devices: [a3]\n")
    notes = ferrulec(manifest, "--check", "--namespace", "npu").stderr
    assert "note: `dvm` belongs to another project" in notes and "note: `all_devices` belongs" in notes
    project.edit("ops.yaml", "    backward:", "    dvm: true\n    backward:")
    assert "error: unknown key `dvm`" in ferrulec(project.folder / "ops.yaml", "--check", check=False).stderr


def test_a_key_that_is_near_one_of_ours_is_still_an_error(project):
    manifest = project.write("list.yaml", EXECUTORCH.replace("variants", "kernals"))
    assert (
        "error: unknown key `kernals`; did you mean `kernels`?"
        in ferrulec(manifest, "--check", check=False).stderr
    )


@pytest.mark.parametrize("name", ["abs", "isnan", "ldexp", "qsort", "sinf"])
def test_a_kernel_with_a_name_from_the_c_library_is_renamed(project, name):
    manifest = project.write(
        "functions.yaml", f"- func: op(int n) -> int\n  dispatch: {{CompositeExplicitAutograd: {name}}}\n"
    )
    notes = ferrulec(manifest, "--namespace", project.namespace, "-o", project.folder / "out").stderr
    renamed = re.search(rf"`{name}`.* `(\w+)`", notes)[1]
    headers = '#include <math.h>\n#include <stdlib.h>\n#include "NS.h"\n'
    body = f"fr_status {renamed}(fr_context *ctx, const NS_op_args *a) {{ fr_result(ctx, 0)->integer = labs(a->n); return FR_OK; }}"
    library = ferrule.load(
        manifest, namespace=project.namespace, sources=[project.write("kernel.c", headers + body)]
    )
    assert library.op(-3) == 3


def test_torch_npus_entries_take_pythons_keywords_through_torch_ops(project):
    project.write(
        "ops.yaml",
        """namespace: NS
custom:
  - func: both(Tensor self) -> (Tensor, Tensor)
    reference: reference.py:both
  - func: both.out(Tensor self, *, Tensor(a!) low, Tensor(b!) high) -> (Tensor(a!), Tensor(b!))
    reference: reference.py:both_out
""",
    )
    project.write(
        "reference.py",
        "def both(x):\n    return x - 1, x + 1\ndef both_out(x, *, low, high):\n    return low.copy_(x - 1), high.copy_(x + 1)\n",
    )
    project.load()
    both, x = getattr(torch.ops, project.namespace).both, torch.ones(1)
    for call in (both, both.default):
        assert call(input=x) == call(self=x) == (0, 2)
    for keywords in (lambda a, b: {"out": [a, b]}, lambda a, b: {"low": a, "high": b}):
        for call in (both, both.out):
            outs = torch.full((2, 1), 9.0)
            call(input=x, **keywords(*outs))
            assert outs.tolist() == [[0], [2]]


def test_20000_overloads_of_one_name(project):
    entries = "".join(f"- func: op.v{i}(int n) -> int\n" for i in range(20_000))
    done = ferrulec(project.write("functions.yaml", entries), "--namespace", "many", "--schemas")
    assert len(done.stdout.splitlines()) == 20_000

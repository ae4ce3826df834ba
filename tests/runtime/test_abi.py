"""Libraries that other releases of Ferrule built."""

import shutil

import pytest
import torch

import ferrule
from ferrule._runtime.versions import ABI_VERSION
from support import ROOT, compiled, python, raises, run

FROZEN = ROOT / "tests/abi1"
NEWER = ABI_VERSION + 1
REFUSAL = f"was built for library ABI version {NEWER}, but this Ferrule reads versions up to {ABI_VERSION}"


def link(folder, headers=FROZEN / "include"):
    shutil.copytree(FROZEN / "built", folder)
    sources = FROZEN / "kernels.c", folder / "abi1_glue.c"
    run("cc", "-shared", "-fPIC", f"-I{headers}", f"-I{folder}", *sources, "-o", folder / "libabi1_ops.so")
    return folder


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return ferrule.load(link(tmp_path_factory.mktemp("abi1") / "old"))


def test_version_1_runs(old):
    x, shift, out = torch.arange(6.0).view(3, 2).T, torch.arange(3.0), torch.empty(0)
    assert torch.equal(old.scale(x), x * 2)
    assert old.scale(x, shift, 3.0, out=out) is out and torch.equal(out, x * 3 + shift)
    counts = torch.zeros(4, dtype=torch.int64)
    assert old.put_(counts, [3, 1], "three") == torch.get_num_threads() and counts.tolist() == [0, 5, 0, 5]
    assert old.repeat(torch.tensor(7), 3).tolist() == [7, 7, 7]


def test_version_1_reports_errors(old):
    with raises("scale: alpha > 0 fails (alpha = -1"):
        old.scale(torch.ones(2), alpha=-1.0)
    with raises("shift must have size 2 in dimension 0 (D)"):
        old.scale(torch.ones(2), torch.ones(3))
    with raises("put_: counts has no place 9"):
        old.put_(torch.zeros(4, dtype=torch.int64), [9], "counts")


def test_version_1_is_traced_with_its_backward(old):
    x, shift = torch.ones(2, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    compiled(lambda *inputs: old.scale(*inputs, 3.0), "aot_eager")(x, shift).sum().backward()
    assert x.grad.tolist() == [[3] * 3] * 2 and shift.grad.tolist() == [2] * 3


def test_only_pytorch_runs_version_1(old, tmp_path):
    folder = old._fr_library.folder
    with raises("abi1 was built by Ferrule 0.2.0 or earlier, for PyTorch in Python; build it again"):
        ferrule.load(folder, framework="numpy")
    with raises("was built by Ferrule 0.2.0 or earlier; build it again to bundle it", ferrule.BuildError):
        ferrule.build(folder, tmp_path / "bundle", bundle=True)


TIERED_KERNELS = """
#include <ferrule/glue.h>
#define KERNEL(constant, name, flags, extra) \\
    fr_status which_##name(fr_context *ctx, int *ran) { *ran = constant; return FR_OK; }
FR_TIERS(KERNEL, )
"""
TIER_SELECTION = """
#include <ferrule/glue.h>
#include <stdio.h>
static fr_status which(fr_context *ctx, int *ran) { return FR_ERROR; }
FR_TIERED_KERNEL(which, int)
static void show(fr_tier tier) {
    int ran = -1;
    which_fr_select(&(fr_context){.tier = tier}, &ran);
    printf("%d:%d ", tier, ran);
}
#define SHOW(constant, name, flags, extra) show(constant);
int main(void) { FR_TIERS(SHOW, ) show(FR_TIER_END); }
"""


@pytest.mark.parametrize("headers", [FROZEN / "include", ROOT / "include"], ids=["version 1", "today"])
def test_on_a_later_tier_a_library_runs_its_best(tmp_path, headers):
    (tmp_path / "kernels.c").write_text(TIERED_KERNELS)
    (tmp_path / "select.c").write_text(TIER_SELECTION)
    run("cc", f"-I{headers}", *tmp_path.glob("*.c"), "-o", tmp_path / "select")
    *known, later = (pair.split(":") for pair in run(tmp_path / "select").stdout.split())
    assert all(asked == ran for asked, ran in known) and later[1] == known[-1][0]


def test_a_newer_binary_is_refused(tmp_path):
    headers = shutil.copytree(FROZEN / "include", tmp_path / "include")
    replace(headers / "ferrule/library.h", "FR_ABI_VERSION 1", f"FR_ABI_VERSION {NEWER}")
    with raises(REFUSAL):
        ferrule.load(link(tmp_path / "newer", headers))


def test_a_newer_module_is_refused_by_load_and_by_import(tmp_path):
    folder = shutil.copytree(FROZEN / "built", tmp_path / "newer")
    replace(folder / "library.json", '"abi_version": 1', f'"abi_version": {NEWER}')
    replace(folder / "__init__.py", "ferrule._abi1", f"ferrule._abi{NEWER}")
    (folder / "libabi1_ops.so").touch()
    with raises(REFUSAL):
        ferrule.load(folder)
    assert REFUSAL in python("import newer", cwd=tmp_path, check=False).stderr

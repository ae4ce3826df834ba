"""Kernels and tasks that call the built-in operators."""

import shutil
from pathlib import Path

import pytest
import torch

import ferrule
from support import ROOT, python, raises

LIBRARY = ROOT / "tests/callers"


@pytest.fixture(scope="module")
def ops():
    return ferrule.load(LIBRARY)


@pytest.mark.parametrize("caller", ["kernel", "job", "task"])
def test_a_matrix_product_and_its_refusal(ops, caller):
    a, b = torch.randn(40, 70, 90), torch.randn(40, 90, 80)
    torch.testing.assert_close(ops.products(a, b, caller), a @ b, atol=1e-4, rtol=1e-4)
    with raises("products: matmul: "):
        ops.products(a, b[:, 1:], caller)


def test_a_caller_that_another_release_built(ops):
    x = torch.randn(3, 8)
    assert torch.equal(
        ops.by_name(x, "built-in ferrule::hadamard_transform", 1), ferrule.ops.hadamard_transform(x)
    )
    with raises("calls ferrule::novelty, which this Ferrule lacks; upgrade Ferrule"):
        ops.by_name(x, "built-in ferrule::novelty", 1)
    with raises("was built for another form of"):
        ops.by_name(x, "built-in ferrule::matmul", 1)


def test_only_a_bundle_that_calls_them_has_them(tmp_path, project):
    assert not [*ferrule.build(project.folder, tmp_path / "plain", bundle=True).rglob("libferrule_ops.so")]
    library = ferrule.build(LIBRARY, tmp_path / "bundled", bundle=True) / "_library/libcallers_ops.so"
    assert all(
        word not in library.read_bytes() for word in (b"libferrule", ferrule.cmake_prefix_path().encode())
    )
    program = """
        import sys
        sys.modules["ferrule"] = None
        import numpy, bundled.numpy
        ones = numpy.ones((4, 2, 2), "float32")
        assert (bundled.numpy.products(ones, ones, "job") == 2).all()
        assert "bundled/_ferrule/libferrule_ops.so" in open("/proc/self/maps").read()
    """
    python(program, cwd=tmp_path)


@pytest.mark.slow
def test_a_built_library_follows_an_installation_that_has_moved(tmp_path):
    moved = shutil.copytree(
        Path(ferrule.__file__).parent, tmp_path / "ferrule", ignore=shutil.ignore_patterns("native")
    )
    shutil.copytree(ferrule.cmake_prefix_path(), moved / "native")
    program = """
        import sys
        sys.meta_path[:] = [finder for finder in sys.meta_path if "ferrule" not in type(finder).__module__]
        import ferrule, torch
        ones = torch.ones(4, 2, 2)
        assert ferrule.load(sys.argv[1]).products(ones, ones, "job").eq(2).all()
        found = {line.split()[-1] for line in open("/proc/self/maps") if "libferrule_ops" in line}
        assert found == {sys.argv[2] + "/native/lib/ferrule/ops/libferrule_ops.so"}, found
    """
    python(program, ferrule.build(LIBRARY), moved, cwd=tmp_path)

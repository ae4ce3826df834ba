"""The library that each release built from its tests/zoo, linked here from its own headers and generated files."""

import shutil

import pytest
import torch

import ferrule
from support import ROOT, compiled, raises, run


@pytest.fixture(scope="module", params=["0.1.0", "0.2.0", "0.3.0"])
def old(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("library"), f"zoo_{request.param.replace('.', '_')}"
    shutil.unpack_archive(ROOT / "tests/releases" / request.param / "library.tar.gz", folder, filter="data")
    sources, built = folder.glob("*/*.c"), folder / "built"
    run(
        "cc",
        "-shared",
        "-fPIC",
        f"-I{folder}/include",
        f"-I{built}",
        *sources,
        "-o",
        built / f"lib{name}_ops.so",
    )
    return ferrule.load(built)


def test_values_and_overloads(old):
    x = torch.randn(3)
    assert old.echo(4, s="é", oi=2)[:4] == (4, 0.5, True, "é") and old.arithmetic(7, 2) == (3, 1, 4)
    assert old.twice(4) == 8 and torch.equal(old.twice(x), 2 * x)
    assert torch.equal(old.positives(x), x[x > 0]) and old.tail(x).data_ptr() == x[1:].data_ptr()
    assert old.mul(x, x, out=(out := torch.empty(0))) is out and torch.equal(out, x * x)
    assert torch.equal(old.stack([x, -x]), torch.stack([x, -x]))


def test_errors(old):
    with raises("mul: y must"):
        old.mul(torch.ones(2), torch.ones(3))
    with raises("N > 0 fails"):
        old.moments(torch.ones(2, 0))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients(old, backend):
    def loss(x, y):
        mean, square = old.moments(old.mul(x, y))
        return (mean + square + old.square_(x.clone()).sum() if backend is None else mean + square).sum()

    x, y = (torch.randn(2, 5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    wanted = (x * y + (x * y) ** 2).mean(1) + (0 if backend else (x * x).sum())
    got = (compiled(loss, backend) if backend else loss)(x, y)
    torch.testing.assert_close(torch.autograd.grad(got, (x, y)), torch.autograd.grad(wanted.sum(), (x, y)))


def test_an_argument_that_the_twin_refuses_goes_to_the_public_operator(old):
    traced = torch.fx.symbolic_trace(lambda a: old.arithmetic(a, 2))
    assert ".arithmetic.default" in traced.code and tuple(traced(7)) == (3, 1, 4)


def test_vmap_loops_since_no_entry_could_ask_for_one_call(old):
    x, calls = torch.randn(3, 2), []
    with ferrule.add_hook(before=calls.append):
        assert torch.equal(torch.vmap(old.mul)(x, x), x * x)
    assert len(calls) == 3

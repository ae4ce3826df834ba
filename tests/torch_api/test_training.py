"""Backward functions, replayed draws, the short way through autograd, and the counter of operations."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ferrule
from ferrule._torch import autograd, plain_autograd, private, registry
from ferrule._torch.read_only import cannot_write
from support import compiled, inline, raises

MANIFEST = """
ops:
  - func: blend(Tensor x, Tensor w, Tensor? b=None, float by=2) -> Tensor
    tensors: {"x, return": "float64[..., D]", "w, b": "float64[D]"}
    reference: reference.py:blend
    backward: reference.py:gradients
    flops: 3 * prod(ellipsis) * D
    out: true
  - func: both(Tensor x, Tensor w) -> (Tensor y, Tensor z)
    tensors: {"x, w, y, z": "float64[N]"}
    reference: reference.py:both
    backward: {x: "reference.py:of_x", w: grad_y * x + grad_z * z}
  - func: drop(Tensor x, Tensor w, *, Generator? generator=None) -> Tensor
    tensors: {"x, w, return": "float32[N]"}
    dispatch: {CPU: drop}
    backward: {x: "drop(grad, w, generator=generator)", w: "drop(grad, x, generator=generator)"}
"""
SOURCE = """#include <ferrule/random.h>
fr_status drop(fr_context *ctx, const NS_drop_args *a) {
    for (int64_t i = 0; i < a->N; i++)
        FR_AT(float, &a->out, i) = (fr_uniform(a->generator, i) < 0.5f) * FR_AT(float, &a->x, i) * FR_AT(float, &a->w, i);
    return FR_OK;
}"""
PYTHON = """
asked = []
def blend(x, w, b=None, by=2.0):
    return (by * x * w + (0 if b is None else b)).tanh()
def gradients(grad, out, x, w, by, D, needed):
    asked.append(needed)
    shared = grad * (1 - out * out)
    return by * shared * w, by * (shared * x).reshape(-1, D).sum(0), shared.reshape(-1, D).sum(0) if "b" in needed else None
def both(x, w):
    return x * w, w.exp()
def of_x(w, grad_y):
    return grad_y * w
"""


@pytest.fixture(scope="module")
def lib():
    return inline(MANIFEST, SOURCE, PYTHON)


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("is_short", [True, False])
def test_a_backward_function(lib, is_short, monkeypatch):
    if is_short:
        monkeypatch.setattr(autograd, "differentiate", None)
    else:
        for way in ("route", "shortcut"):
            monkeypatch.setattr(plain_autograd.Routes, way, lambda *_: None)
    x, w, b = leaves((2, 3), 3, 3)
    for function, given in ((lib.blend, (x, w, b, 0.5)), (lib.blend, (x.detach(), w)), (lib.both, (w, b))):
        assert torch.autograd.gradcheck(function, given) and torch.autograd.gradgradcheck(function, given)
    lib.blend(x.detach(), w, b).sum().backward()
    assert lib._fr_library.file("references/0_reference.py").module.asked[-1] == ("w", "b")
    y = lib.blend(x, w)
    with torch.no_grad():
        w += 1
    with raises("modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("size", [3, 300_000])
@pytest.mark.parametrize(
    "backward",
    [
        '{x: "grad[:, None]", w: "grad.view(N, 1)"}',
        '{x: "grad.detach()[:, None]", w: "grad.detach()[:, None]"}',
        '{x: "grad[:, None].data", w: "grad[:, None].unsafe_chunk(1)[0]"}',
        "reference.py:views",
    ],
)
def test_two_leaves_never_share_a_gradient(backward, size):
    manifest = f"""
    ops:
      - func: add(Tensor x, Tensor w) -> Tensor
        tensors: {{"x, w": "float32[N, 1]", return: "float32[N]"}}
        reference: reference.py:add
        backward: {backward}
    """
    code = "def add(x, w): return x[:, 0] + w[:, 0]\ndef views(grad): return (g := grad + 0)[:, None], g[:, None]"
    add, given = inline(manifest, "", code).add, leaves((size, 1), (size, 1), dtype=torch.float32)
    for _ in range(2):
        (add(*given) * 2).sum().backward()
    assert all((leaf.grad == 4).all() for leaf in given)


@pytest.mark.parametrize("size", [3, 300_000])
def test_a_gradient_never_shares_a_saved_result(size):
    manifest = """
    ops:
      - {func: f(Tensor x) -> Tensor, tensors: {"x, return": "float32[N]"}, reference: "reference.py:f", backward: {x: out}}
    """
    (x,) = leaves(size, dtype=torch.float32)
    (y := inline(manifest, "", "def f(x): return x.exp()").f(x)).sum().backward()
    x.grad.zero_()
    assert torch.equal(y, x.exp())


def test_the_shortcut_is_only_for_what_the_dispatcher_would_pass_on(lib, monkeypatch):
    # Another test may have set it for good.
    monkeypatch.setattr(private.autograd, "_has_traced_duals", False)
    op = registry.operator_named(f"{lib._fr_library.native.name.decode()}::blend")
    x, w = leaves((2, 3), 3)
    assert op.shortcut(x, w, None, 2.0) and op.shortcut(x.detach(), torch.nn.Parameter(w), w, 2.0)
    for first in (x.detach(), x.to("meta"), x.to_sparse(), x * 1j, (x * 1j).conj().imag, 1.0):
        assert not op.shortcut(first, w.detach(), None, 2.0)
    assert not op.shortcut(x, w, None, 2) and not op.shortcut(x, w, None, torch.tensor(2.0))
    for context in (
        torch.no_grad,
        torch.inference_mode,
        functools.partial(torch.autocast, "cpu"),
        functools.partial(torch.device, "cpu"),
        functools.partial(FlopCounterMode, display=False),
        torch.autograd.forward_ad.dual_level,
        private.below_autograd,
    ):
        with context():
            assert not op.shortcut(x, w, None, 2.0), context
    torch.vmap(lambda row: row * (op.shortcut(x, w, None, 2.0) is None or pytest.fail("under vmap")))(x)


@pytest.mark.parametrize(
    ("formula", "is_safe"),
    {
        "blend(grad, w) * w.T.sum(0, keepdim=True) + torch.where(w > 0, 1, w.shape[0])": True,
        "grad.mul_(2)": False,
        "grad.__imul__(2)": False,
        "blend(grad, w, out=grad)": False,
        "torch.add(grad, 1, out=w)": False,
        "torch.nn.functional.relu(grad, True)": False,
        "torch.batch_norm(grad, w, w, w, w, True, 1, 1, False)": False,
        "grad.numpy().sort()": False,
    }.items(),
)
def test_which_formulas_need_no_copies(lib, formula, is_safe):
    function = eval(f"lambda grad, w: {formula}", vars(lib))
    assert cannot_write(function, lib._fr_library.native.name.decode()) == is_safe
    assert not cannot_write(eval("lambda w: update_cache(w, w, 0)", {"update_cache": None}), "ferrule")


def test_a_backward_function_under_transforms_and_compile(lib):
    x, w = leaves((2, 3), 3)
    wanted = torch.autograd.functional.jacobian(lambda w: (2 * x * w).tanh(), w)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(lambda w: lib.blend(x, w))(w), wanted)
    got = torch.autograd.grad(compiled(lib.blend, "aot_eager")(x, w).sum(), w)[0]
    torch.testing.assert_close(got, wanted.sum((0, 1)))


def test_a_backward_function_takes_only_known_names():
    with raises("has a parameter weight, but it can only take grad, out, x"):
        inline(MANIFEST, SOURCE, PYTHON.replace("grad, out, x, w,", "grad, out, x, weight,"))


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("is_recomputed", [False, True])
def test_a_formula_draws_the_calls_numbers_again(lib, is_own, is_recomputed):
    x, w = leaves(200, 200, dtype=torch.float32)
    generator = torch.Generator() if is_own and not is_recomputed else None
    (generator or torch).manual_seed(1)
    plain = [lib.drop(x.detach(), w.detach(), generator=generator) for _ in range(2)]
    (generator or torch).manual_seed(1)
    y = (
        checkpoint(lib.drop, x, w, use_reentrant=False)
        if is_recomputed
        else lib.drop(x, w, generator=generator)
    )
    for _ in range(2):
        grads = torch.autograd.grad(y.sum(), (x, w), retain_graph=True)
        assert torch.equal(grads[0], (y != 0) * w) and torch.equal(grads[1], (y != 0) * x)
    assert torch.equal(y, plain[0]) and torch.equal(lib.drop(x, w, generator=generator), plain[1])
    assert not torch.equal(*plain)


def test_what_cannot_draw_again_raises(lib):
    x, w = leaves(8, 8, dtype=torch.float32)
    for function in (compiled(lib.drop, "aot_eager"), torch.func.grad(lambda x, w: lib.drop(x, w).sum())):
        with raises("its formula draws from generator again", Exception):
            function(x, w)
    gradient = functools.partial(torch.autograd.grad, lib.drop(x, w), x, retain_graph=True)
    for batched in (
        torch.vmap(gradient, randomness="different"),
        functools.partial(gradient, is_grads_batched=True),
    ):
        with raises("its formula draws from generator again"):
            batched(torch.ones(2, 8))


def test_flops(lib):
    x, w = torch.ones(2, 5, 3).double(), torch.ones(3).double()
    with FlopCounterMode(display=False) as counter:
        lib.blend(x, w)
        lib.blend(x[0], w, out=x[1])
        lib.both(w, w)
    assert counter.get_total_flops() == 90 + 45
    with FlopCounterMode(display=False) as counter:
        ferrule.ops.linear(torch.ones(7, 32), ferrule.ops.pack_weight(torch.ones(20, 32)), 20)
    assert counter.get_total_flops() == 2 * 7 * 32 * 20


def test_a_jagged_tensor_is_told_what_to_do(lib):
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged).double()
    with raises("blend: a tensor must be dense, got a jagged one. Pass x.values() and x.offsets()"):
        lib.blend(jagged, torch.ones(3).double())

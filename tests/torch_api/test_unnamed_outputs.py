"""Outputs whose gradient no formula names: each derivative through one is right, or raises."""

import pytest
import torch
from torch import func
from torch.autograd.functional import hessian
from torch.utils.checkpoint import checkpoint

from support import compiled, inline, raises

SQUARES = {
    "square": "backward: {x: grad_y * slope}",
    "declared": "backward: {x: grad_y * slope}\n    output_differentiability: [true, false]",
    "with_reference": "backward: {x: grad_y * slope}\n    reference: reference.py:square",
    "names_x": "backward: {x: grad_y * slope.view_as(x)}\n    reference: reference.py:square",
    "detached": "backward: {x: grad_y * slope.detach()}",
    "calls_times": "backward: {x: 'times(grad_y, slope)'}",
}
SQUARE = """
  - func: NAME(Tensor x) -> (Tensor y, Tensor slope)
    tensors: {"x, y, slope": "float64[N]"}
    dispatch: {CPU: NAME_cpu}
    """
KERNEL = """
fr_status NAME_cpu(fr_context *ctx, const NS_NAME_args *a) {
    for (int64_t i = 0; i < a->N; i++) {
        const double x = FR_AT(double, &a->x, i);
        FR_AT(double, &a->y, i) = x * x, FR_AT(double, &a->slope, i) = 2 * x;
    }
    return FR_OK;
}"""
OTHERS = """
  - func: times(Tensor grad_y, Tensor slope) -> Tensor
    backward: {grad_y: grad * slope}
    reference: reference.py:times
  - func: beside_none(Tensor x, Tensor w) -> (Tensor y, Tensor z)
    backward: {x: grad_y * w, w: None}
    reference: reference.py:two
  - func: beside_reference(Tensor x, Tensor w) -> (Tensor y, Tensor z)
    backward: {x: reference, w: grad_y * x}
    reference: reference.py:two
  - func: half_a_jvp(Tensor x, Tensor w) -> Tensor
    jvp: tangent_x * w
    reference: reference.py:times
  - func: square_into(Tensor x, Tensor(a!) slope) -> Tensor y
    backward: {x: grad_y * new_slope}
    reference: reference.py:square_into
  - func: declared_into(Tensor x, Tensor(a!) slope) -> Tensor y
    backward: {x: grad_y * new_slope}
    output_differentiability: {slope: false}
    reference: reference.py:square_into
"""
REFERENCES = """
def square(x): return x * x, 2 * x
def times(a, b): return a * b
def two(x, w): return x * w, (x + w).sum()
def square_into(x, slope): return x * slope.copy_(2 * x) / 2
"""
UNNAMED, CONSTANT = "no formula names `grad_", "for a constant"


@pytest.fixture(scope="module")
def ops():
    entries = "".join(SQUARE.replace("NAME", name) + keys for name, keys in SQUARES.items())
    return inline(f"ops:{entries}{OTHERS}", "".join(KERNEL.replace("NAME", n) for n in SQUARES), REFERENCES)


@pytest.fixture
def x():
    return torch.tensor([1.2], dtype=torch.float64, requires_grad=True)


def slope_of(loss, x):
    return torch.autograd.grad(loss.sum(), x)[0].item()


@pytest.mark.parametrize("name", ["square", "declared", "with_reference", "calls_times"])
def test_a_second_derivative_through_a_saved_result_raises(ops, x, name):
    assert slope_of(getattr(ops, name)(x)[0], x) == 2.4
    with raises(CONSTANT):
        hessian(lambda x: getattr(ops, name)(x)[0].sum(), x)


def test_a_second_derivative_takes_the_reference_or_the_authors_word(ops, x):
    assert hessian(lambda x: ops.names_x(x)[0].sum(), x).item() == 2
    assert func.hessian(lambda x: ops.with_reference(x)[0].sum())(x).item() == 2
    assert hessian(lambda x: ops.detached(x)[0].sum(), x).item() == 0


MODES = {
    "eager": lambda f: f,
    "compiled": lambda f: compiled(f, "aot_eager"),
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=True),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_loss_that_uses_an_unnamed_result_raises(ops, x, mode):
    square = MODES[mode](lambda x: ops.square(x))
    square(x)[0].backward()
    assert x.grad.item() == 2.4
    with raises(f"{UNNAMED}slope`"):
        sum(square(x)).backward()


def test_the_entry_can_say_that_a_result_has_no_gradient(ops, x):
    y, slope = ops.declared(x)
    assert not slope.requires_grad and slope_of(y + slope, x) == 2.4
    assert [t.item() for t in func.jvp(ops.declared, (x,), (torch.ones_like(x),))[1]] == [2.4, 0]


@pytest.mark.parametrize("transform", [func.grad, func.jacrev, func.jacfwd])
def test_a_transform_takes_an_unnamed_result_from_the_reference(ops, x, transform):
    assert transform(lambda x: sum(ops.with_reference(x)).sum())(x).item() == 4.4
    with raises(UNNAMED):
        transform(lambda x: sum(ops.square(x)).sum())(x)


def test_the_double_backward_trick_does_not_lose_an_unnamed_result(ops, x):
    with raises(UNNAMED):
        torch.autograd.functional.jvp(ops.square, x, torch.ones_like(x))


@pytest.mark.parametrize("name", ["beside_none", "beside_reference"])
def test_another_inputs_formula_does_not_hide_an_unnamed_result(ops, x, name):
    op, w = getattr(ops, name), torch.tensor([3.0, 4], dtype=torch.float64, requires_grad=True)
    with raises(f"{UNNAMED}z`"):
        op(x, w)[1].backward()
    found = func.grad(lambda x, w: sum(op(x, w)).sum(), (0, 1))(x, w)
    assert [t.tolist() for t in found] == [[11], [0, 0] if name == "beside_none" else [3.2, 3.2]]


def test_a_jvp_that_leaves_out_a_tangent_is_not_used_for_it(ops, x):
    assert func.jvp(ops.half_a_jvp, (x, 2 * x), (x / x, x / x))[1].item() == pytest.approx(3.6)


def test_a_written_tensor_stays_outside_the_graph_only_if_the_entry_says_so(ops, x):
    slope = torch.zeros(1, dtype=torch.float64)
    with raises(f"{UNNAMED}slope`"):
        ops.square_into(x, slope)
    assert slope.item() == 0
    for _ in range(2):
        assert slope_of(ops.declared_into(x, slope), x) == 2.4 == slope.item() and not slope.requires_grad
    with raises(CONSTANT):
        hessian(lambda x: ops.declared_into(x, slope).sum(), x)

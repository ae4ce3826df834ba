import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from support import compiled, raises, raises_before


@pytest.fixture(params=["wrapper", "torch.ops"])
def ops(request, zoo):
    return zoo if request.param == "wrapper" else torch.ops.zoo


def leaves(*shapes, dtype=torch.float64):
    return tuple(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)


def in_place(ops, x, y):
    x = x.clone()
    ops.mul_(x, y)
    return x


def through_a_view(ops, x, y):
    x = x.clone()
    ops.mul_(x[:, 1:], y[:, 1:])
    return x


def onto_itself(ops, x, y):
    x = x + y
    ops.mul_(x, x)
    return x


def two_views(ops, x, y):
    both = torch.stack([x, y])
    ops.mix_(both[0], both[1])
    return both


def into_a_constant(ops, x, y):
    buffer = torch.full((3, *x.shape), 2.0, dtype=x.dtype)
    ops.mul_(buffer[1], x * y)
    return buffer


def returns_its_argument(ops, x, y):
    return ops.square_(x * y)


PROGRAMS = [
    lambda ops, x, y: ops.mul(x, y),
    lambda ops, x, y: ops.moments(x * y, 0),
    lambda ops, x, y: ops.moments(x * y)[1],
    lambda ops, x, y: ops.add3(x, y[0], y[:, :1]),
    in_place,
    through_a_view,
    onto_itself,
    two_views,
    into_a_constant,
    returns_its_argument,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_first_and_second_derivatives(ops, program):
    inputs = leaves((2, 3), (2, 3))
    assert gradcheck(lambda *xs: program(ops, *xs), inputs) and gradgradcheck(
        lambda *xs: program(ops, *xs), inputs
    )


@pytest.mark.parametrize(
    "program", [*PROGRAMS[:-1], pytest.param(returns_its_argument, marks=raises_before("2.13"))]
)
def test_compiled_gradients_equal_eager_ones(zoo, program):
    def loss(x, y):
        result = program(zoo, x, y)
        return (result[0] if isinstance(result, tuple) else result).square().sum()

    inputs = leaves((2, 3), (2, 3))
    torch.testing.assert_close(
        torch.autograd.grad(compiled(loss, "aot_eager")(*inputs), inputs),
        torch.autograd.grad(loss(*inputs), inputs),
    )


def test_the_examples_gradient_matches_float64(demo):
    x, weight = leaves((2, 3, 5), (5,), dtype=torch.float32)
    got = torch.autograd.grad(demo.scale_rows(x, weight, 0.5).square().sum(), (x, weight))
    torch.testing.assert_close(
        got, torch.autograd.grad((x.double() * weight * 0.5).square().sum(), (x, weight))
    )


def test_lists_and_optionals(ops):
    a, b, bias = leaves(3, 3, 3, dtype=torch.float32)
    (ops.stack([a, b.detach(), b], bias) * torch.tensor([[1.0], [2.0], [4.0]])).sum().backward()
    assert [t.grad[0].item() for t in (a, b, bias)] == [1, 4, 7]


def test_only_what_a_needed_formula_names_is_saved(ops):
    (x,), y, saved = leaves(3), torch.ones(3, dtype=torch.float64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ops.mul(x, y)
        ops.mul_(x.clone(), y)
    assert [t.data_ptr() for t in saved] == [y.data_ptr()] * 2


def test_the_incoming_gradient_is_never_overwritten(ops):
    x, y = leaves(3, 3)
    grad = torch.ones(3, dtype=torch.float64)
    in_place(ops, x, y).backward(grad)
    assert grad.tolist() == [1, 1, 1] and torch.equal(x.grad, y) and torch.equal(y.grad, x)


def test_overwriting_a_saved_tensor_makes_backward_raise(ops):
    (x,), y = leaves(3), torch.ones(2, 3, dtype=torch.float64)
    product = x * y[0]
    ops.mul_(y[1], y[1])
    with raises("modified by an inplace operation"):
        product.sum().backward()


def test_what_autograd_cannot_write_is_refused_first(ops):
    x, y = leaves(3, 3)
    before = x.detach().clone()
    for target in (x, x[:]):
        with raises("mul_: x is written in place, but it is a leaf that requires grad"):
            ops.mul_(target, y)
    rows = torch.stack([x, x])
    with raises("returns multiple views"):
        ops.mul_(rows.unbind()[0], y)
    with raises("must not share memory"):
        ops.mix_(rows[0], rows[0])
    with torch.inference_mode():
        frozen = before.clone()
    with raises("x cannot be written in place"):
        ops.mul_(frozen, before)
    assert all(torch.equal(t, before) for t in (x, rows[0], frozen))


def test_a_gradient_is_never_lost_quietly(ops, zoo):
    x, y = leaves(3, 3, dtype=torch.float32)
    with raises("mul_inlined: y requires grad, but the operator has no backward formula for it"):
        ops.mul_inlined(x, y)
    with raises("reverse_into: source requires grad"):
        ops.reverse_into(torch.ones(3), x)
    with raises("calls with out= cannot be differentiated"):
        zoo.mul(x, y, out=torch.empty(3))
    with torch.no_grad():
        assert not ops.mul_inlined(x, y).requires_grad


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


func = torch.func
TRANSFORMS = {
    "grad": lambda f, x: func.grad(lambda t: f(t).sum())(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (torch.ones_like(x),))[1],
    "dual": dual,
    "dual under no_grad": lambda f, x: torch.no_grad()(dual)(f, x),
    "grad of vmap": lambda f, x: func.grad(lambda t: func.vmap(f)(t).sum())(x),
    "vmap of grad": lambda f, x: func.vmap(func.grad(lambda t: f(t).sum()))(x),
    "jvp of vmap": lambda f, x: func.jvp(func.vmap(f), (x,), (torch.ones_like(x),))[1],
    "outer jvp": lambda f, x: func.jvp(
        lambda t: func.jvp(lambda u: f(t) + u, (x,), (x,))[0], (x,), (torch.ones_like(x),)
    )[1],
    "outer grad": lambda f, x: func.grad(lambda t: func.grad(lambda u: (f(t) * u).sum())(x).sum())(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x).sum((0, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_right_or_raises(ops, name):
    try:
        slope = TRANSFORMS[name](lambda t: ops.mul(t, torch.full(t.shape, 2.0)), torch.randn(2, 3))
    except (RuntimeError, NotImplementedError) as error:
        assert "mul: torch.func cannot differentiate" in str(error) or "no forward-mode derivative" in str(
            error
        )
    else:
        assert slope.tolist() == [[2, 2, 2]] * 2


def test_vmap(ops):
    x, y = leaves((4, 3), 3)
    result = torch.vmap(ops.mul, in_dims=(0, None))(x, y)
    torch.testing.assert_close(result, x * y)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), y)[0], x.sum(0))


def test_autocast(ops):
    (x,) = leaves(3, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        result = ops.mul(x, x)
        assert ops.mul(x.detach(), x.detach()).dtype == result.dtype == torch.float32
        assert ops.mul(x.double(), x.double()).dtype == torch.float64
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], 2 * x)

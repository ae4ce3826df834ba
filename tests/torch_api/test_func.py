"""torch.func and dual tensors, against the same transforms of plain PyTorch."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import ferrule
from support import compiled, inline, raises

ENTRY = """
  - func: NAME(Tensor x, Tensor w) -> Tensor
    tensors: {"x, return": "float64[..., D]", w: "float64[D]"}
    dispatch: {CPU: NAME_cpu}
"""
KERNEL = """
fr_status NAME_cpu(fr_context *ctx, const NS_NAME_args *a) {
    for (int64_t i = 0; i < fr_numel(&a->x); i++) ((double *)a->out.data)[i] = sin(((double *)a->x.data)[i] * FR_AT(double, &a->w, i % a->D));
    return FR_OK;
}
"""
ROUTES = {
    "by_formula": "backward: {x: grad * (x * w).cos() * w, w: grad * (x * w).cos() * x}",
    "by_reference": "backward: reference\n    reference: reference.py:plain",
    "only_reference": "reference: reference.py:plain",
    "by_kernel": "backward: {'x, w': 'grads(grad, x, w)'}",
    "with_rules": "backward: {'x, w': 'grads(grad, x, w)'}\n    jvp: (x * w).cos() * (tangent_x * w + x * tangent_w)\n    vmap: reference.py:rule",
    "opaque": "backward: {'x, w': 'opaque_grads(grad, x, w)'}",
    "straight": "backward: {x: grad, w: None}\n    reference: reference.py:plain",
    "looped": "doc: It does not ask for one call.",
    "bare": "vmap: one_call",
}
GRADS = """
  - func: NAME(Tensor grad, Tensor x, Tensor w) -> (Tensor grad_x, Tensor grad_w)
    borrows: by_kernel
    tensors: {grad_w: "float64[D] zeroed"}
    dispatch: {CPU: NAME_cpu}
"""
GRADS_KERNEL = """
fr_status NAME_cpu(fr_context *ctx, const NS_NAME_args *a) {
    const double *x = a->x.data, *w = a->w.data, *grad = a->grad.data;
    for (int64_t i = 0; i < fr_numel(&a->x); i++) {
        ((double *)a->grad_x.data)[i] = grad[i] * cos(x[i] * w[i % a->D]) * w[i % a->D];
        FR_AT(double, &a->grad_w, i % a->D) += grad[i] * cos(x[i] * w[i % a->D]) * x[i];
    }
    return FR_OK;
}
"""
OTHERS = """
  - func: in_place_(Tensor(a!) x, Tensor w) -> ()
    tensors: {x: "float64[..., D]", w: "float64[D]"}
    reference: reference.py:in_place_
    vmap: one_call
    backward: {x: grad * (x * w).cos() * w, w: grad * (x * w).cos() * x}
  - func: several(Tensor[] xs, Tensor? unused) -> (Tensor y, Tensor order)
    reference: reference.py:several
    backward: reference
  - func: softmax(Tensor x, int dim) -> Tensor
    tensors: {"x, return": "float64[...]"}
    reference: reference.py:softmax
  - func: centre(Tensor x) -> Tensor
    tensors: {"x, return": "float64[..., D]"}
    dispatch: {CPU: centre_cpu}
"""
SAVING = """
  - func: NAME(Tensor x, Tensor w) -> (Tensor y, Tensor cosine)
    tensors: {"x, y, cosine": "float64[..., D]", w: "float64[D]"}
    dispatch: {CPU: NAME_cpu}
"""
SAVING_KERNEL = """
fr_status NAME_cpu(fr_context *ctx, const NS_NAME_args *a) {
    for (int64_t i = 0; i < fr_numel(&a->x); i++) {
        const double angle = ((double *)a->x.data)[i] * FR_AT(double, &a->w, i % a->D);
        ((double *)a->y.data)[i] = sin(angle), ((double *)a->cosine.data)[i] = cos(angle);
    }
    return FR_OK;
}
"""
USES_COSINE = "backward: {x: grad_y * cosine * w, w: grad_y * cosine * x}"
CALLS_SLOPE = "backward: {x: 'slope(grad_y, x, w, cosine) * w', w: 'slope(grad_y, x, w, cosine) * x'}"
SAVING_ROUTES = {
    "saves": f"{USES_COSINE}\n    reference: reference.py:both",
    "saves_as_aten": f"{CALLS_SLOPE}\n    reference: reference.py:both",
    "saves_as_aten_alone": CALLS_SLOPE,
    "saves_alone": f"{USES_COSINE}\n    output_differentiability: [true, false]",
    "saves_a_constant": f"{USES_COSINE}\n    reference: reference.py:both\n    output_differentiability: {{cosine: false}}",
    "saves_as_aten_on_its_word": CALLS_SLOPE.replace("slope", "total_slope"),
}
OTHERS += """
  - func: slope(Tensor g, Tensor x, Tensor w, Tensor cosine) -> Tensor
    tensors: {"g, x, cosine, return": "float64[..., D]", w: "float64[D]"}
    reference: reference.py:slope
    backward: {g: 'slope(grad, x, w, cosine)', x: -grad * g * (x * w).sin() * w, w: -grad * g * (x * w).sin() * x}
  - func: total_slope(Tensor g, Tensor x, Tensor w, Tensor cosine) -> Tensor
    borrows: slope
    reference: reference.py:slope
    backward: {g: 'total_slope(grad, x, w, cosine)', x: -grad * g * (x * w).sin() * w, w: -grad * g * (x * w).sin() * x, cosine: None}
  - func: unless_overflow(Tensor x) -> Tensor
    tensors: {"x, return": "float64[...]"}
    reference: reference.py:unless_overflow
  - func: noisy(Tensor x) -> Tensor
    tensors: {"x, return": "float64[...]"}
    tags: [nondeterministic_seeded]
    reference: reference.py:noisy
"""
OTHERS = (
    "".join(f"{SAVING.replace('NAME', name)}    {keys}\n" for name, keys in SAVING_ROUTES.items()) + OTHERS
)
CENTRE = """
fr_status centre_cpu(fr_context *ctx, const NS_centre_args *a) {
    double sum = 0, *x = a->x.data;
    for (int64_t i = 0; i < fr_numel(&a->x); i++) sum += x[i];
    for (int64_t i = 0; i < fr_numel(&a->x); i++) ((double *)a->out.data)[i] = x[i] - sum / fr_numel(&a->x);
    return FR_OK;
}
"""
REFERENCES = """
def plain(x, w): return (x * w).sin()
def grads(grad, x, w): return grad * (x * w).cos() * w, (grad * (x * w).cos() * x).reshape(-1, len(w)).sum(0)
def in_place_(x, w): x.copy_(plain(x.clone(), w))
def several(xs, unused): return plain(*xs), xs[0].argsort()
def softmax(x, dim): return x.softmax(dim)
def both(x, w): return plain(x, w), (x * w).cos()
def slope(g, x, w, cosine): return g * cosine
def unless_overflow(x): return x.where(x.isfinite().all(), 0)
def noisy(x): return x + x.new_empty(x.shape).uniform_()
def rule(info, dims, x, w):
    x = x.expand(info.batch_size, *x.shape) if dims[0] is None else x.movedim(dims[0], 0)
    return plain(x, w if dims[1] is None else w.movedim(dims[1], 0).view(-1, *[1] * (x.ndim - 2), x.shape[-1])), 0
"""


@pytest.fixture(scope="module")
def ops():
    manifest = "".join(f"{ENTRY.replace('NAME', name)}    {keys}\n" for name, keys in ROUTES.items())
    manifest += (
        GRADS.replace("NAME", "opaque_grads")
        + GRADS.replace("NAME", "grads")
        + "    reference: reference.py:grads"
    )
    source = "".join(KERNEL.replace("NAME", name) for name in ROUTES)
    source += "".join(GRADS_KERNEL.replace("NAME", name) for name in ("grads", "opaque_grads"))
    source += "".join(SAVING_KERNEL.replace("NAME", name) for name in SAVING_ROUTES)
    return inline(f"ops:{manifest}{OTHERS}", f"#include <math.h>\n{source}{CENTRE}", REFERENCES)


def plain(x, w):
    return (x * w).sin()


def route(ops, name):
    def in_place(x, w):
        ops.in_place_(y := (x * w.exp() / w.exp()).clone(), w)
        return y

    if name in SAVING_ROUTES:
        return lambda x, w: getattr(ops, name)(x, w)[0]
    return {"in_place": in_place, "several": lambda x, w: ops.several([x, w], None)[0]}.get(name) or getattr(
        ops, name
    )


def loss(f):
    return lambda x, w: f(x, w).square().sum()


def dual(f, x, w):
    with forward_ad.dual_level():
        return tuple(
            forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), forward_ad.make_dual(w, w * w)))
        )


BOTH = 0, 1
FIRST_REVERSE = {
    "grad": lambda f, x, w: func.grad(loss(f), BOTH)(x, w),
    "grad of parameters": lambda f, x, w: func.grad(loss(f))(torch.nn.Parameter(x), torch.nn.Parameter(w)),
    "vjp": lambda f, x, w: func.vjp(f, x, w)[1](x),
    "jacrev": lambda f, x, w: func.jacrev(f, BOTH)(x, w),
    "for each sample": lambda f, x, w: func.vmap(func.grad(loss(f), BOTH), (0, None))(x, w),
    "grad of vmap": lambda f, x, w: func.grad(loss(func.vmap(f)), BOTH)(x, x * w),
    "vmap of vmap": lambda f, x, w: func.vmap(func.vmap(f, (None, 1)), (0, None))(x, x.T * 2),
}
OTHER_TRANSFORMS = {
    "dual": dual,
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w * w)),
    "jvp of one": lambda f, x, w: func.jvp(lambda w: f(x, w), (w,), (w,)),
    "jvp under no_grad": lambda f, x, w: torch.no_grad()(func.jvp)(f, (x, w), (x, w)),
    "jacfwd": lambda f, x, w: func.jacfwd(f, BOTH)(x, w),
    "jvp of vmap": lambda f, x, w: func.jvp(func.vmap(f, (0, None)), (x, w), (x, w)),
    "hessian": lambda f, x, w: func.hessian(loss(f), BOTH)(x, w),
    "jacfwd twice": lambda f, x, w: func.jacfwd(func.jacfwd(f, 1), BOTH)(x, w),
    "jacrev of jacfwd": lambda f, x, w: func.jacrev(func.jacfwd(f, 1), BOTH)(x, w),
    "jacrev twice": lambda f, x, w: func.jacrev(func.jacrev(f, 1), BOTH)(x, w),
    "vmap of hessian": lambda f, x, w: func.vmap(func.hessian(loss(f)), (0, None))(x, w),
}
TRANSFORMS = FIRST_REVERSE | OTHER_TRANSFORMS


@pytest.fixture
def inputs():
    return torch.randn(2, 3, dtype=torch.float64), torch.randn(3, dtype=torch.float64)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "name",
    [
        "by_formula",
        "by_reference",
        "only_reference",
        "by_kernel",
        "with_rules",
        "in_place",
        "several",
        "saves",
        "saves_as_aten",
        "saves_a_constant",
    ],
)
def test_each_transform_by_each_route(ops, inputs, name, transform):
    torch.testing.assert_close(
        TRANSFORMS[transform](route(ops, name), *inputs), TRANSFORMS[transform](plain, *inputs)
    )


@pytest.mark.parametrize("name", ["by_formula", "by_reference", "in_place", "saves", "saves_as_aten"])
def test_gradcheck_in_every_mode(ops, inputs, name):
    inputs = [t.requires_grad_() for t in inputs]
    assert torch.autograd.gradcheck(route(ops, name), inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(route(ops, name), inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_what_cannot_be_derived_raises(ops, inputs, transform):
    run = TRANSFORMS[transform]
    if transform in FIRST_REVERSE:
        torch.testing.assert_close(run(ops.opaque, *inputs), run(plain, *inputs))
    for op in [ops.opaque] * (transform not in FIRST_REVERSE) + [ops.bare] * (transform != "vmap of vmap"):
        with pytest.raises(RuntimeError, match="has no (forward-mode derivative|backward formula)"):
            run(op, *inputs)


def test_a_formula_outranks_the_reference_and_plain_autograd_needs_one(ops, inputs):
    x, w = inputs
    assert torch.equal(func.jvp(ops.straight, inputs, (x, w))[1], x)
    assert torch.equal(func.grad(lambda w: ops.straight(x, w).sum())(w), 0 * w)
    with raises("has no backward formula"):
        ops.only_reference(x.requires_grad_(), w)


def test_a_saved_result_is_not_silently_a_constant(ops, inputs):
    f = route(ops, "saves_alone")
    for name in (*FIRST_REVERSE, "jvp", "jacfwd"):
        torch.testing.assert_close(TRANSFORMS[name](f, *inputs), TRANSFORMS[name](plain, *inputs))
    for name in ("hessian", "jacrev twice", "jacfwd twice"):
        with raises("would take its result cosine for a constant"):
            TRANSFORMS[name](f, *inputs)
    x, w = (t.requires_grad_() for t in inputs)
    (slope,) = torch.autograd.grad(f(x, w).sum(), x, create_graph=True)
    with raises("would take its result cosine for a constant"):
        slope.sum().backward()
    with raises("would take its result cosine for a constant"):
        torch.autograd.gradgradcheck(route(ops, "saves_as_aten_alone"), (x, w))
    assert torch.autograd.gradgradcheck(route(ops, "saves_as_aten_on_its_word"), (x, w))


@pytest.mark.parametrize(
    ("name", "transform", "backend"),
    [
        ("by_formula", each, "aot_eager")
        for each in ("grad", "for each sample", "jvp", "jacfwd", "hessian", "dual")
    ]
    + [
        ("by_reference", "grad", "aot_eager"),
        ("by_formula", "dual", "eager"),
        ("by_formula", "jvp", "eager"),
    ],
)
def test_compiled_transforms(ops, inputs, name, transform, backend):
    run, op = TRANSFORMS[transform], getattr(ops, name)
    if torch.__version__ < "2.13":
        try:
            compiled(lambda x, w: run(plain, x, w), backend, dynamic=False)(*inputs)
        except RuntimeError:
            pytest.skip("this release cannot compile the transform of its own operators")
    got = compiled(lambda x, w: run(lambda x, w: op(x, w) + x, x, w), backend, dynamic=False)(*inputs)
    torch.testing.assert_close(got, run(lambda x, w: plain(x, w) + x, *inputs))


def calls(function, *args):
    seen = []
    with ferrule.add_hook(before=seen.append):
        return function(*args), len(seen)


def test_vmap_is_one_call_where_the_entry_asks(ops):
    x, w = torch.randn(4, 5, 3, dtype=torch.float64), torch.randn(5, 3, dtype=torch.float64)
    for op, dims, weight, count in [
        (ops.bare, (1, None), w[0], 1),
        (ops.bare, (1, 0), w, 5),
        (ops.looped, (1, None), w[0], 5),
        (ops.with_rules, (1, 0), w, 0),
    ]:
        got, made = calls(func.vmap(op, dims), x, weight)
        torch.testing.assert_close(got, func.vmap(plain, dims)(x, weight))
        assert made == count
    assert calls(func.vmap(func.vmap(ops.bare, (0, None)), (0, None)), x, w[0])[1] == 1
    assert calls(func.vmap(lambda y: (ops.in_place_(y, w[0]), y)[1]), y := x.clone())[1] == 1 and torch.equal(
        y, plain(x, w[0])
    )
    with raises("x is written, so under vmap it must be batched too"):
        func.vmap(lambda v: (ops.in_place_(x, v), v)[1])(w)


def test_vmap_loops_where_rows_meet(ops):
    x = torch.randn(4, 500, 3, dtype=torch.float64)
    for dim, count in ((-1, 4), (0, 4), (1, 4)):
        got, made = calls(func.vmap(lambda y, dim=dim: ops.softmax(y, dim)), x)
        assert torch.allclose(got, x.softmax(dim + (dim >= 0))) and made == count
    torch.testing.assert_close(func.vmap(ops.centre)(x), x - x.mean((1, 2), keepdim=True))


def test_vmap_keeps_a_samples_overflow_from_the_others(ops):
    x = torch.tensor([[1, 2], [3, torch.inf]], dtype=torch.float64)
    assert func.vmap(ops.unless_overflow)(x).tolist() == [[1, 2], [0, 0]]


def test_one_call_never_takes_the_batch_for_a_samples_dimension(ops, inputs):
    with raises("bare: x "):
        func.vmap(ops.bare, (0, None))(inputs[1], inputs[1])


def test_built_in_operators_take_a_batch_in_one_call_if_their_contract_does():
    built_in, x, weight = ferrule.ops, torch.randn(3, 2, 4, 8), torch.randn(8)
    packed = built_in.pack_weight(torch.randn(5, 8), torch.float32)

    def pool(t):
        return built_in.max_pool2d_with_offsets(t, 2, 2, 0, 1, False)[0]

    for f, count in [
        (built_in.hadamard_transform, 1),
        (lambda t: built_in.rms_norm(t, weight, 1e-6), 1),
        (lambda t: built_in.linear(t, packed, 5), 1),
        (lambda t: built_in.matmul(t, t.mT), 1),
        (lambda t: built_in.hadamard_transform(t[0, 0, 0]), 1),
        (pool, 1),
        (lambda t: pool(t[None]), 3),
    ]:
        got, made = calls(func.vmap(f), x)
        torch.testing.assert_close(got, torch.stack([*map(f, x)]))
        assert made == count


def test_vmap_gives_random_operators_the_randomness_asked_for(ops):
    x, rows = torch.zeros(8, dtype=torch.float64), torch.zeros(3, 8, dtype=torch.float64)
    for f, randomness, distinct in [
        (lambda _: ops.noisy(x), "different", 3),
        (lambda _: ops.noisy(x), "same", 1),
        (ops.noisy, "different", 3),
    ]:
        assert len(func.vmap(f, randomness=randomness)(rows).unique(dim=0)) == distinct
    with raises("cannot give its samples the same random numbers"):
        func.vmap(ops.noisy, randomness="same")(rows)
    for f in (ops.noisy, lambda _: ops.noisy(x)):
        with raises("give vmap its `randomness`"):
            func.vmap(f)(rows)


def test_a_users_own_rule_takes_the_place_of_ours(ops):
    torch.library.register_vmap(
        next(name for name in ops._fr_library.definitions if name.endswith("::centre")),
        lambda info, dims, x: (x + 1, dims[0]),
    )
    assert torch.equal(func.vmap(ops.centre)(torch.zeros(2, 1)), torch.ones(2, 1))

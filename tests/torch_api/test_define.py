import cProfile

import torch

import ferrule
from support import compiled, raises


def test_a_call_runs_the_body_once_and_tracing_derives_the_fake():
    real_calls = []

    def body(x, times=2):
        real_calls.extend([1] * (type(x) is torch.Tensor and not x.is_meta))
        return x.repeat(times).T

    op = ferrule.define(
        "defined::tile(Tensor x, int times=2) -> Tensor",
        lambda x, times=2: body(x, times),
        tags=[torch.Tag.view_copy, "core"],
    )
    assert op is torch.ops.defined.tile.default and {torch.Tag.core, torch.Tag.view_copy} <= set(op.tags)
    assert op(torch.ones(3), 3).shape == (9,) and len(real_calls) == 1
    assert op(torch.ones(3, device="meta")).shape == (6,)
    assert (
        compiled(lambda t: op(t) + 1, "aot_eager")(torch.ones(4)).tolist() == [2] * 8 and len(real_calls) == 2
    )


def test_a_writer_writes_once_and_a_result_never_aliases():
    add = ferrule.define("defined::add_(Tensor(a!) x, Tensor y) -> ()", lambda x, y: x.add_(y))
    same = ferrule.define("defined::same(Tensor x) -> Tensor", lambda x: x)
    x = torch.ones(2)
    add(x, torch.ones(2))
    assert x.tolist() == [2, 2] and same(x).data_ptr() != x.data_ptr()
    for op, arguments in ((add, (x, x + 1)), (same, (x,))):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_gradients_are_asked_for_or_refused():
    x = torch.tensor(3.0, requires_grad=True)
    with raises("cube: x requires grad, but the operator has no backward formula"):
        ferrule.define("defined::cube(Tensor x) -> Tensor", lambda x: x**3)(x)
    assert (
        torch.autograd.grad(
            ferrule.define("defined::cube(Tensor x) -> Tensor", lambda x: x**3, differentiable=True)(x), x
        )[0]
        == 27
    )


def test_hooks_and_marks_apply():
    op, calls, x = (
        ferrule.define("defined::shift(Tensor x, *, Scalar by=1) -> Tensor", lambda x, by: x + by),
        [],
        torch.zeros(1),
    )
    with ferrule.add_hook(after=calls.append):
        op(x, by=2)
    assert calls[0].arguments["by"] == 2 and calls[0].results["out"].item() == 2
    ferrule.mark_unsafe(x)
    with raises("shift: x must be safe"):
        op(x)
    ferrule.mark_safe(x)


def test_bad_definitions():
    with raises("must name a namespace", ValueError):
        ferrule.define("f(Tensor x) -> Tensor", torch.neg)
    with raises("'fast' is not a torch.Tag", ValueError):
        ferrule.define("defined::f(Tensor x) -> Tensor", torch.neg, tags="fast")
    with raises("aten::neg is already defined"):
        ferrule.define("aten::neg(Tensor self) -> Tensor", torch.neg)


def test_register_fake_if_missing(project):
    theirs = torch.library.Library("theirs", "FRAGMENT")
    for name in ("bare.overload", "meta"):
        theirs.define(f"{name}(Tensor x) -> Tensor")
        theirs.impl(name, torch.clone, "CPU")
    theirs.impl("meta", torch.empty_like, "Meta")
    project.write("ops.yaml", "namespace: NS\nops:\n  - func: bare(Tensor x) -> Tensor\n")
    ours, x = project.load().bare, torch.ones(3, device="meta")
    names = [
        "theirs::bare.overload",
        "theirs::bare.overload",
        "theirs::meta",
        "aten::neg",
        f"{project.namespace}::bare",
        f"{project.namespace}::bare",
    ]
    assert [ferrule.register_fake_if_missing(name, lambda t: t.new_empty(7)) for name in names] == [
        True,
        False,
        False,
        False,
        True,
        False,
    ]
    assert [f(x).shape for f in (torch.ops.theirs.bare.overload, torch.ops.theirs.meta, ours)] == [
        (7,),
        (3,),
        (7,),
    ]
    with raises("no operator is named 'theirs::bare'", ValueError):
        ferrule.register_fake_if_missing("theirs::bare", torch.empty_like)


def test_results_are_new_tensors_in_the_fake_too():
    op = ferrule.define(
        "defined::pair(Tensor x) -> (Tensor, Tensor)", lambda x: ((x + 1).view(-1),) * 2, differentiable=True
    )
    assert set(torch.library.opcheck(op, (torch.ones(2),)).values()) == {"SUCCESS"}
    x = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(op(x)[0].mul_(3).sum(), x)[0].tolist() == [3, 3]


def test_a_function_ignores_autocast_in_both_directions():
    op = ferrule.define("defined::square(Tensor x) -> Tensor", lambda x: x @ x, differentiable=True)
    x = torch.full((2, 2), 1.001, requires_grad=True)
    with torch.autocast("cpu"):
        got = op(x), *torch.autograd.grad(op(x).sum(), x)
    torch.testing.assert_close(got, (x @ x, 4 * x))


def test_gradients_that_would_be_wrong_are_refused():
    weight = torch.ones(2, requires_grad=True)
    with raises("`weight` requires grad, but only arguments get gradients", ValueError):
        ferrule.define("defined::captures(Tensor x) -> Tensor", lambda x: x * weight, differentiable=True)
    op = ferrule.define(
        "defined::noisy(Tensor x) -> Tensor", lambda x: x * torch.rand_like(x), differentiable=True
    )
    with raises("noisy: its reference draws random numbers"):
        op(weight).sum().backward()
    with raises("called random operation"):
        compiled(lambda x: op(x), "aot_eager")(weight)


def test_a_captured_tensor_that_requires_grad_later_is_refused_in_backward():
    held = {"weight": torch.ones(2)}
    op = ferrule.define(
        "defined::holds(Tensor x) -> Tensor", lambda x: x * held["weight"], differentiable=True
    )
    x = torch.ones(2, requires_grad=True)
    assert torch.autograd.gradgradcheck(op, x.double())
    held["weight"].requires_grad_()
    with raises("holds: its function uses a tensor that requires grad"):
        op(x).sum().backward()


def test_a_docstring():
    op = ferrule.define("defined::documented(Tensor x) -> Tensor", torch.neg, doc="Negates.")
    assert op.__doc__ == torch.ops.defined.documented.__doc__ == "Negates."


def test_the_work_of_a_definition_does_not_grow_with_their_number():
    def calls_to_define(number):
        with cProfile.Profile() as profile:
            ferrule.define(f"many::op{number}(Tensor x) -> Tensor", torch.neg)
        return sum(entry.callcount for entry in profile.getstats())

    counts = [calls_to_define(number) for number in range(200)]
    assert counts[-1] <= counts[1] + 50

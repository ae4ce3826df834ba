"""Operators in JAX: jit, vmap, grad, and what is refused."""

import functools
import os

import numpy as np
import pytest
import torch

import ferrule
from host_support import (
    CORNERS,
    DESCRIBED,
    EXAMPLE,
    HOSTED,
    ZOO,
    close,
    normal,
    rms_norm,
    text_of,
    thread_names,
)
from support import ROOT, python, raises

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(scope="module")
def norms():
    return ferrule.load(EXAMPLE, framework="jax")


@pytest.fixture(scope="module")
def hosted():
    return ferrule.load(HOSTED, framework="jax")


@pytest.fixture(scope="module")
def animals():
    return ferrule.load(ZOO, framework="jax")


def plain_norm(x, weight, eps=1e-6):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def test_results_eagerly_and_under_jit_on_every_tier(norms, hosted, tier):
    x, weight = normal(300, 70), normal(70, seed=1)
    for function in (norms.rms_norm, jax.jit(norms.rms_norm, static_argnames="eps")):
        close(function(jnp.asarray(x).T.T, weight, eps=0.5), rms_norm(x, weight, 0.5))
    ours = hosted.addresses(weight, weight)[0][4]
    assert ours == ferrule.load(HOSTED).addresses(torch.ones(1), torch.ones(1))[4].item()


def test_every_dtype_and_value_arrives(hosted):
    names = "bool int8 uint16 int32 int64 uint64 float16 bfloat16 float64 complex64 complex128 float8_e4m3fn float8_e5m2fnuz"
    with jax.enable_x64(True):
        for name in names.split():
            x = jnp.arange(3).astype(name)
            assert (y := hosted.copy(x)).dtype == x.dtype and (y == x).all()
    assert text_of(hosted.describe(normal(1), *DESCRIBED[0])) == DESCRIBED[1]
    assert [text_of(hosted.describe(normal(1), [one], "")).split()[0] for one in (1, 1.0, True)] == [
        "int64",
        "float64",
        "bool",
    ]
    assert hosted.copy(jnp.zeros((0, 3))).shape == (0, 3)


def test_it_needs_no_pytorch():
    program = """
        import sys
        sys.modules["torch"] = None
        import ferrule, jax
        print(jax.jit(ferrule.load("builtin", framework="jax").fma)(jax.numpy.ones(2), 2, 0.5))
        """
    assert python(program).stdout == "[2.5 2.5]\n"


def test_the_contract_is_checked_while_tracing_and_elements_when_run(norms):
    with raises("rms_norm: weight must have size 3 in dimension 0 (D) to match T[D], got float32[4]"):
        jax.eval_shape(norms.rms_norm, normal(2, 3), normal(4))
    losses = ferrule.load(ROOT / "examples/cross_entropy", framework="jax")
    with raises("JAX has 64-bit arrays only with jax_enable_x64"):
        losses.cross_entropy(normal(2, 3), jnp.arange(2))
    with (
        jax.enable_x64(True),
        raises("cross_entropy: target == ignore_index or 0 <= target < V fails", Exception),
    ):
        jax.block_until_ready(losses.cross_entropy(normal(2, 3), jnp.array([0, 3])))


def test_writes_are_aliased_results(norms, hosted, animals):
    total, x = jnp.ones(3), jnp.arange(3.0)
    assert norms.add_(total, x, 2).tolist() == [1, 3, 5] and total.tolist() == [1, 1, 1]
    assert jax.jit(lambda t: norms.add_(t, t) + t)(total).tolist() == [3, 3, 3]
    assert [y.tolist() for y in animals.mix_(x, x)] == [[0, 2, 4], [0, 1, 4]]
    assert animals.square_(x).tolist() == [0, 1, 4]
    assert [y.tolist() for y in hosted.sum_into([total, x], [None, x])] == [[1, 1, 1], [0, 2, 4]]
    where = [array.unsafe_buffer_pointer() for array in (x, total)]
    found, new = jax.jit(hosted.addresses, donate_argnums=1)(x, total)
    assert np.asarray(found).view(np.uint64)[:2].tolist() == where and new.unsafe_buffer_pointer() == where[1]


def test_integers_may_be_traced_unless_a_size_needs_them(hosted):
    demo = ferrule.load(ROOT / "examples/scale_rows", framework="jax")

    def fill(count):
        return jax.lax.fori_loop(
            0, count, lambda i, c: demo.append(c, jnp.full((1, 2), i, "f"), i), jnp.zeros((3, 2))
        )

    assert jax.jit(fill)(3)[:, 0].tolist() == [0, 1, 2]
    with raises("append: start + S <= L fails (start = 3", Exception):
        jax.jit(fill)(4).block_until_ready()
    with raises("head: the size of out must be known while JAX traces, so count must be constant"):
        jax.jit(hosted.head)(normal(3), 2)
    with raises("deal: the size of dealt must be known"):
        jax.jit(hosted.deal, static_argnums=2)(normal(3), 2, False)
    with raises("scale_rows: alpha must be a constant, got the traced", TypeError):
        jax.jit(demo.scale_rows)(normal(3), normal(3), 2.0)


def test_vmap(norms, hosted, animals):
    x, weights = normal(4, 2, 5), normal(4, 5, seed=1)
    close(jax.vmap(norms.rms_norm, (1, None))(x, weights[0]), rms_norm(x.swapaxes(0, 1), weights[0]))
    close(jax.vmap(norms.rms_norm)(x, weights), rms_norm(x, weights[:, None]))
    close(
        jax.vmap(jax.vmap(norms.rms_norm, (0, None)), (None, 0))(x, weights),
        rms_norm(x, weights[:, None, None]),
    )
    close(jax.vmap(norms.add_, (None, 0))(weights[0], weights), weights[0] + weights)
    close(jax.vmap(functools.partial(animals.moments, dim=0))(x)[0], x.mean(1, keepdims=True))
    assert (jax.vmap(jax.vmap(hosted.ranks))(x) == 3).all(), "`one_call` must be one call"
    dealt, rest = jax.vmap(lambda row: hosted.deal(row, 2, False))(weights)
    assert rest is None and np.array_equal(dealt[1], weights[:, 2:4])
    with raises("rms_norm: x must have rank 1 or more"):
        jax.vmap(norms.rms_norm, (0, None))(weights[0], weights[0])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "checkpoint"])
def test_gradients_from_declared_operators_and_from_jax_formulas(norms, wrap):
    def loss(norm, add, x, weight):
        return jnp.sin(add(norm(x, weight, 0.1), x, 3)).sum()

    ours = jax.grad(wrap(functools.partial(loss, norms.rms_norm, norms.add_)), (0, 1))
    theirs = jax.grad(functools.partial(loss, plain_norm, lambda a, b, c: a + c * b), (0, 1))
    x, weight = normal(2, 3, 5), normal(5, seed=1)
    for transform in (lambda f: f, lambda f: jax.vmap(f, (0, None))):
        for got, wanted in zip(transform(ours)(x, weight), transform(theirs)(x, weight), strict=True):
            close(got, np.asarray(wanted), 1e-4)


def test_gradients_with_names_lists_broadcasts_and_complex_numbers(hosted, animals):
    x = jnp.arange(5.0)
    assert jax.grad(lambda t: (hosted.head(t, 3) ** 2).sum())(x).tolist() == [0, 2, 4, 0, 0]
    assert jax.grad(lambda t: hosted.deal(t, 2, True)[0][1].sum())(x).tolist() == [0, 0, 1, 1, 0]
    assert jax.grad(lambda t: hosted.sum_into([t, 2 * t], [None, t])[1].sum())(x).tolist() == [3] * 5
    assert (
        jax.grad(lambda t: jax.grad(lambda u: animals.mul(u, animals.mul(u, u)).sum())(t).sum())(x).tolist()
        == (6 * x).tolist()
    )
    assert jax.grad(lambda t: jax.vmap(hosted.copy)(t).sum())(x).tolist() == [1] * 5
    z = x * (1 + 2j) + 1
    close(
        *(
            np.asarray(jax.grad(lambda t, f=f: (f(t) * z).real.sum())(z))
            for f in (hosted.rotate, lambda t: t * 1j)
        )
    )
    demo = ferrule.load(ROOT / "examples/scale_rows", framework="jax")
    assert jax.grad(lambda w: demo.scale_rows(jnp.ones((3, 5)), w, 2).sum())(x).tolist() == [6] * 5


def test_one_traced_call_is_differentiated_in_several_ways(animals):
    x, y = jnp.full(2, 2.0), jnp.full(2, 3.0)
    product = jax.jit(lambda a, b: animals.mul(a, b).sum())
    for scale, place in enumerate((0, 1, 0, (0, 1), 1), 1):
        for wrap in (
            lambda f: f,
            lambda f: lambda *a: jax.lax.scan(lambda c, _: (c + f(*a), None), 0.0, length=1)[0],
        ):
            function = wrap(product)
            got = jax.grad(lambda a, b, f=function, s=scale: s * f(a, b), place)(x, y)
            assert np.array_equal(got, scale * np.stack([y, x])[np.array(place)])


def test_a_gradient_that_it_cannot_give_raises(norms, hosted, animals):
    x = jnp.arange(1.0, 4.0)
    for function, words in (
        (
            lambda t: animals.mul_inlined(t, x),
            "mul_inlined: JAX has no gradient for x",
        ),  # PyTorch's arithmetic
        (lambda t: animals.mul_inlined(x, t), "mul_inlined: JAX has no gradient for y"),  # no formula
        (animals.square_, "square_: JAX has no gradient for self"),  # the reference
        (jax.grad(lambda t: norms.rms_norm(t, x).sum()), "rms_norm_backward: JAX has no gradient for x"),
        (lambda t: hosted.squares(t)[2], "squares: a gradient has reached again"),
        (jax.grad(lambda t: hosted.squares(t)[0].sum()), "squares: a gradient has reached twice"),
    ):
        for wrap in (lambda f: f, jax.jit):
            with raises(words):
                jax.grad(lambda t, f=wrap(function): f(t).sum())(x)  # noqa: B008
    assert jax.grad(lambda t: sum(hosted.squares(t)[:2]).sum())(x).tolist() == [2, 4, 6]
    assert jax.grad(lambda t: (t * animals.square_(jax.lax.stop_gradient(t))).sum())(x).tolist() == [1, 4, 9]
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(hosted.copy, (x,), (x,))


@pytest.mark.parametrize(
    ("text", "is_portable"),
    [
        ("f(grad, x, not flag, size=(N // 2, x.shape[0]))[1], grad", True),
        ("None if x is None else f(*xs, min(N, 2))", True),
        ("grad * 2", False),
        ("f(grad.sum(0))", False),
        ("f(x.shape.numel())", False),
        ("f(grad, torch.float32)", False),
        ("f(grad) if x else grad", False),
        ("f(grad, out=x)", False),
        ("writer(grad)", False),
        ("grad[0]", False),
    ],
)
def test_which_formulas_carry_over(text, is_portable):
    from ferrule.jax import formulas

    assert formulas.is_portable(text, {"grad", "x", "xs"}, {"f"}) == is_portable


def test_a_generator_is_a_key(norms):
    x, keys = jnp.ones(4000), jax.random.split(jax.random.key(0), 2)
    both = jax.jit(jax.vmap(lambda key: norms.dropout(x, 0.25, generator=key)))(keys)
    assert 0.72 < (both > 0).mean() < 0.78 and (both[0] != both[1]).any()
    assert (both[0] == norms.dropout(x, 0.25, generator=keys[0])).all()
    with raises("dropout: generator must be a key from jax.random.key, got NoneType", TypeError):
        norms.dropout(x)


def test_loops_run_on_xlas_threads_and_keep_subnormal_numbers(hosted):
    seen = np.asarray(hosted.threads_seen(np.array([6], np.int32).view("f")))
    assert seen[:, 1].tolist() == [3, 3]
    if len(os.sched_getaffinity(0)) > 1:
        assert seen[0, 0] != seen[1, 0] and any("XLA" in name for name in thread_names(seen[:, 0]))


def test_what_it_cannot_run_is_refused_by_name(hosted, animals):
    x = jnp.ones(3)
    for call, words in (
        (
            lambda: animals.positives(x),
            "positives cannot run in JAX, since the sizes of its results depend on data",
        ),
        (lambda: animals.twice(x), "twice cannot run in JAX, since only its kernel knows the sizes of out"),
        (
            lambda: animals.arithmetic(1, 2),
            "arithmetic cannot run in JAX, since its result out0 is not a tensor",
        ),
        (lambda: hosted.doubled(x), "doubled cannot run in JAX, since it has no C kernel for the CPU"),
    ):
        with raises(words):
            jax.eval_shape(call)


def test_a_compiled_function_keeps_its_build(project):
    x = jnp.ones(1)
    old = jax.jit(ferrule.load(project.folder, framework="jax").scale)
    assert old(x)[0] == 2
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    assert (ferrule.load(project.folder, framework="jax").scale(x)[0], old(x)[0]) == (3, 2)


def test_gradients_on_several_devices():
    program = """
        import sys, ferrule, jax, jax.numpy as jnp, numpy
        from jax.sharding import AxisType, PartitionSpec as P
        norms = ferrule.load(sys.argv[1], framework="jax")
        plain = lambda x, w: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w
        x, w = jnp.float32([[3, 4], [0, 2]]), jnp.float32([1, 2])
        def gradients(norm, add):
            def block(x, w):
                carried = jax.lax.scan(lambda c, _: (norm(c, w), None), x, length=2)[0]
                return add(carried, norm(x, jnp.ones(2)) * w)
            mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
            mapped = jax.shard_map(block, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
            found = jax.jit(jax.grad(lambda x, w: jnp.sin(mapped(x, w)).sum(), (0, 1)))(x, w)
            with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
                return *found, *jax.jit(jax.grad(lambda x, w: norm(x, w).sum(), (0, 1)))(jax.reshard(x, P("d")), w)
        for got, wanted in zip(gradients(norms.rms_norm, norms.add_), gradients(plain, jnp.add), strict=True):
            numpy.testing.assert_allclose(got, wanted, atol=1e-5)
        print(jax.device_count())
        """
    assert python(program, EXAMPLE, XLA_FLAGS="--xla_force_host_platform_device_count=2").stdout == "2\n"


def test_transforms_keep_dtypes():
    fma, corners = ferrule.load("builtin", framework="jax").fma, ferrule.load(CORNERS, framework="jax")
    got = jax.jit(fma)(jnp.uint8(200), 2, 0)
    assert got.dtype == "uint8" and got == 144 and jax.jit(fma)(jnp.bfloat16(1), 2.0, 0.0).dtype == "bfloat16"
    assert jax.vmap(corners.promoted, (0, None))(jnp.ones(2, "bfloat16"), jnp.float32(2)).dtype == "float32"


def test_corners():
    corners, x = ferrule.load(CORNERS, framework="jax"), jnp.arange(3.0)
    assert jax.grad(lambda t: corners.times(corners.times(t, np.float64(2)), x).sum())(x).tolist() == [
        0,
        2,
        4,
    ]
    assert jax.grad(lambda t: corners.both(t)[0].sum())(x).tolist() == [1, 1, 1]
    with raises("both: a gradient has reached second"):
        jax.grad(lambda t: sum(corners.both(t)).sum())(x)
    with raises("counted cannot run in JAX, since equal calls of it give other results"):
        corners.counted(x[:1])
    with raises("pixels_ cannot run in JAX, since x must be channels_last"):
        jax.eval_shape(corners.pixels_, jnp.ones((1, 2, 2, 2)))

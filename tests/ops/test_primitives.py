import itertools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule import ops
from support import compiled, raises

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
OTHERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
INF, NAN = math.inf, math.nan


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def small_numbers(shape, dtype):
    """Their sums and products are exact in every dtype, or wrap."""
    return torch.randint(-3, 4, tuple(shape)).to(dtype)


def shuffled(data, x):
    """The same values with the dimensions in another order in memory."""
    order = data.draw(st.permutations(range(x.ndim)))
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


def broadcastable(data, shape):
    return [n if data.draw(st.booleans()) else 1 for n in shape][data.draw(st.integers(0, len(shape))) :]


def test_force_stride_order_examples():
    x = torch.arange(6).view(2, 3)
    assert ops.force_stride_order(x, (1, 2)).as_strided((6,), (1,)).tolist() == [0, 3, 1, 4, 2, 5]
    gapped = ops.force_stride_order(x, (4, 1))
    assert torch.equal(gapped, x) and gapped.stride() == (4, 1) and gapped.untyped_storage().nbytes() == 7 * 8
    assert ops.force_stride_order(x, (3, 1)).data_ptr() != x.data_ptr()
    for stride in ((1, 1), (0, 1), (-3, 1), (1,)):
        with raises("force_stride_order: "):
            ops.force_stride_order(x, stride)


@given(
    st.data(),
    st.lists(st.sampled_from([0, 1, 2, 3, 8, 17, 70]), max_size=3),
    st.sampled_from([*FLOATS, torch.int8, torch.complex128]),
)
def test_force_stride_order_in_any_order(data, shape, dtype):
    x = shuffled(data, (torch.randn(shape) * 40).to(dtype))
    stride = shuffled(data, x).stride()
    out = ops.force_stride_order(x, stride)
    assert torch.equal(out, x) and out.stride() == stride


def test_index_put_example():
    for accumulate, wanted in ((False, [0, 30, 0, 20]), (True, [0, 40, 0, 20])):
        for unsafe in (False, True):
            x = torch.zeros(4)
            ops.index_put_(
                x, [torch.tensor([1, -1, 1])], torch.tensor([10.0, 20, 30]), accumulate, unsafe=unsafe
            )
            assert x.tolist() == wanted


def put_one_by_one(x, indices, values, accumulate):
    positions = torch.ops.aten.index(torch.arange(x.numel()).view(x.shape), indices)
    flat = x.flatten().tolist()
    for at, value in zip(
        positions.flatten().tolist(), values.expand(positions.shape).flatten().tolist(), strict=True
    ):
        flat[at] = flat[at] + value if accumulate else value
    return torch.tensor(flat).to(x.dtype).view(x.shape)


@settings(max_examples=300)
@given(
    st.data(),
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.sampled_from([*FLOATS, *OTHERS, torch.complex64]),
    st.booleans(),
)
def test_index_put_with_any_indices(data, shape, dtype, accumulate):
    x = shuffled(data, small_numbers(shape, dtype))
    picks, indices, dim = data.draw(st.lists(st.integers(0, 3), max_size=2)), [], 0
    while dim < len(shape) and (not indices or data.draw(st.integers(0, 3))):
        kind = data.draw(st.sampled_from([None, torch.int64, torch.int32, torch.bool]))
        if kind == torch.bool:
            mask = torch.zeros(shape[dim : dim + data.draw(st.integers(1, 2))], dtype=kind)
            count = picks[-1] if picks and picks[-1] <= mask.numel() else 1
            mask.view(-1)[torch.randperm(mask.numel())[:count]] = True
            indices.append(mask)
        else:
            indices.append(
                kind and torch.randint(-shape[dim], shape[dim], broadcastable(data, picks), dtype=kind)
            )
        dim += indices[-1].ndim if kind == torch.bool else 1
    if all(index is None for index in indices):
        indices[0] = torch.tensor([0])
    values = shuffled(data, small_numbers(broadcastable(data, torch.ops.aten.index(x, indices).shape), dtype))
    wanted = put_one_by_one(x, indices, values, accumulate)
    ops.index_put_(x, indices, values, accumulate)
    assert_same(x, wanted)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
def test_index_put_with_a_whole_mask_or_no_index(tier, dtype):
    x, mask = small_numbers((131, 301), dtype), torch.rand(131, 301) < 0.5
    wanted = x.masked_fill(mask, 7)
    ops.index_put_(x, [mask], torch.tensor([[7]], dtype=dtype))
    assert_same(x, wanted)
    ops.index_put_(x, [None], wanted, True)
    assert_same(x, 2 * wanted)


@pytest.mark.parametrize(
    ("shape", "dim", "count"),
    [((50, 700), 0, 300), ((400_000,), 0, 90_000), ((90, 40), 1, 1100), ((3, 40_000), 0, 5)],
)
@pytest.mark.parametrize("accumulate", [False, True])
def test_index_put_keeps_the_order_of_repeats_on_many_threads(threads, shape, dim, count, accumulate):
    x, index = torch.randn(shape), torch.randint(shape[dim], (count,))
    indices, values = [*[None] * dim, index], torch.randn(*shape[:dim], count, *shape[dim + 1 :])
    threads(1)
    wanted = torch.ops.aten.index_put(x, indices, values, accumulate)
    threads(3)
    ops.index_put_(x, indices, values, accumulate)
    assert_same(x, wanted)


@pytest.mark.parametrize(
    ("indices", "values", "words"),
    [
        ([[0, 3]], [1], "indices[0] must be in [-3, 3) for dimension 0 of x; its element 1 is 3"),
        ([None, [0, -5]], [1], "indices[1] must be in [-4, 4)"),
        ([[2**63 - 1]], [1], "indices[0] must be in"),
        ([[0.0]], [1], "indices[0] must be int64, int32, or a bool mask with dimensions; got float32"),
        ([True], [1], "got bool of rank 0"),
        ([[True, False]], [1], "the mask indices[0] must have size 3"),
        ([None, [[True]]], [1], "indices must cover at most the 2 dimensions of x"),
        ([None, None, [0]], [1], "len(indices) <= len(Shape) fails"),
        ([[0, 1], [0, 1, 2]], [1], "indices[1] must broadcast with the indices before it"),
        ([[0, 1]], [3], "values must broadcast to x[indices], which has size 4 in dimension 1; got 3"),
        ([[0, 1]], [2, 2, 4], "which has rank 2; got rank 3"),
    ],
)
def test_index_put_refuses_before_writing(indices, values, words):
    x = torch.zeros(3, 4)
    with raises(words):
        ops.index_put_(x, [None if i is None else torch.tensor(i) for i in indices], torch.ones(values))
    assert not x.any()


def test_index_put_reads_overlapping_arguments_first():
    x = torch.tensor([1, 2, 3, 0])
    ops.index_put_(x, [x], x)
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("accumulate", [False, True])
def test_index_put_gradient_with_repeats(accumulate):
    def put(x, values):
        x = x.clone()
        ops.index_put_(x, [None, torch.tensor([1, -1, 1])], values, accumulate)
        return x

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 4), (3,))]
    assert torch.autograd.gradcheck(put, inputs)
    grads = [
        torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (compiled(put, "aot_eager"), put)
    ]
    torch.testing.assert_close(*grads)


def test_fma_example(tier):
    a, c = torch.tensor(1 + 2**-12), torch.tensor(-(1 + 2**-11))
    assert ops.fma(a, a, c) == 2**-24


def rounded(exact, dtype):
    info, size = torch.finfo(dtype), abs(exact)
    power = Fraction(2) ** (size.numerator.bit_length() - size.denominator.bit_length())
    spacing = max(power if power <= size else power / 2, Fraction(info.tiny)) * Fraction(info.eps)
    nearest = round(size / spacing) * spacing
    return (1 if exact > 0 else -1) * (INF if nearest > info.max else float(nearest))


@pytest.fixture(scope="module", params=FLOATS)
def hard_products(request):
    """Ties that only a tiny c decides, cancellation, and the ends of the range."""
    dtype, info, count = request.param, torch.finfo(request.param), 400
    top = math.frexp(info.max)[1] - 1

    def draw(low, high):
        signs = torch.randint(2, (count,)) * 2 - 1
        return (
            (1 + torch.rand(count, dtype=torch.float64) * 0.99)
            * signs
            * 2 ** torch.randint(low, high, (count,)).double()
        )

    torch.manual_seed(0)
    x, y = draw(-2, 2).to(dtype).double(), draw(-2, 2).to(dtype).double()
    groups = [
        (x * 64, torch.full_like(x, 3), draw(-top - 8, -top + 4)),
        (x, y, -x * y),
        (draw(top, top + 1), draw(0, 1), draw(top - 8, top + 1)),
        (draw(-top // 2 - 14, -top // 2), draw(-top // 2 - 14, -top // 2), draw(-top - 12, -top)),
        (draw(-top, top), draw(-top, top), draw(-top, top)),
    ]
    terms = [torch.cat(column).to(dtype) for column in zip(*groups, strict=True)]
    exact = [
        Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in zip(*(t.tolist() for t in terms), strict=True)
    ]
    return terms, torch.tensor([rounded(value, dtype) for value in exact], dtype=dtype)


def test_fma_rounds_once(tier, hard_products):
    terms, wanted = hard_products
    assert_same(ops.fma(*terms), wanted)


@pytest.mark.parametrize("dtype", FLOATS)
def test_fma_special_values(tier, dtype):
    terms = torch.tensor([*itertools.product([0.0, -0.0, 1, -1, INF, -INF, NAN], repeat=3)], dtype=dtype).T
    got, wanted = ops.fma(*terms), terms[0] * terms[1] + terms[2]
    assert_same(got, wanted)
    assert torch.equal(got[wanted == 0].signbit(), wanted[wanted == 0].signbit())


@settings(max_examples=200)
@given(
    st.data(),
    st.lists(st.sampled_from([0, 1, 2, 5, 33, 60]), max_size=3),
    st.lists(st.sampled_from(FLOATS + OTHERS), min_size=3, max_size=3),
)
def test_fma_broadcasts_and_promotes(data, shape, dtypes):
    terms = [shuffled(data, small_numbers(broadcastable(data, shape), dtype)) for dtype in dtypes]
    got = ops.fma(*terms)
    a, b, c = (t.to(got.dtype) for t in terms)
    if all(t.ndim for t in terms):
        assert got.dtype == (terms[0] * terms[1] + terms[2]).dtype
    assert_same(got, (a.double() * b + c).to(got.dtype) if got.is_floating_point() else a * b + c)


@pytest.mark.parametrize("width", [1024, 1031])
def test_fma_of_a_result_too_large_for_the_caches(tier, threads, width):
    threads(3)
    a = torch.randint(-99, 99, (2051, width)).float()
    for b, c in ((a.flip(0), a.flip(1)), (a[0], a[:, :1])):
        assert torch.equal(ops.fma(a, b, c), a * b + c)


def test_fma_gradient_and_refusals():
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), (3,), (4, 1, 1))
    ]
    assert torch.autograd.gradcheck(ops.fma, inputs) and torch.autograd.gradgradcheck(ops.fma, inputs)
    with raises("T = uint16"):
        ops.fma(*torch.ones(3, 2, dtype=torch.uint16))
    with raises("fma: "):
        ops.fma(torch.ones(2), torch.ones(3), torch.ones(2))


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ([1, 2, 3], (3, 1.5032147)),
        ([-INF, -INF, 0], (0, 1)),
        ([-INF, -INF], (-INF, NAN)),
        ([1, INF], (INF, NAN)),
        ([NAN, INF, 1], (NAN, NAN)),
        ([1, NAN], (NAN, NAN)),
        ([-3e38, 3e38], (3e38, 1)),
    ],
)
def test_softmax_examples_behind_any_run_of_minus_infinity(tier, row, wanted):
    for before, after, inner in itertools.product((0, 60, 40_000), (0, 2100), (1, 3)):
        x = torch.tensor([-INF] * before + row + [-INF] * after, dtype=torch.float32)[:, None].repeat(
            1, inner
        )
        for got, value in zip(ops.prepare_softmax_online(x, 0), wanted, strict=True):
            torch.testing.assert_close(
                got, torch.full((1, inner), float(value)), rtol=2e-7, atol=0, equal_nan=True
            )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 100_003), (37, 5, 49), (3, 1030, 17), (2, 2100)])
def test_softmax_on_every_dim_and_thread_count(tier, threads, dtype, shape):
    x = (torch.randn(shape) * 4 + torch.linspace(0, 9, shape[-1])).to(dtype)
    for dim in range(-x.ndim, 0):
        threads(1)
        amax, sumexp = ops.prepare_softmax_online(x, dim)
        assert_same(amax, x.amax(dim, keepdim=True))
        wanted = (x.double() - amax).exp().sum(dim, keepdim=True)
        rtol = 1e-12 if dtype == torch.float64 else 2e-6 + torch.finfo(dtype).eps / 2
        torch.testing.assert_close(sumexp.double(), wanted, rtol=rtol, atol=0)
        threads(3)
        assert_same(ops.prepare_softmax_online(x, dim), (amax, sumexp))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_softmax_of_integers(dtype):
    limits = torch.iinfo(dtype)
    x = torch.randint(0, 9, (3, 5, 4), dtype=dtype)
    for dim in range(3):
        wanted = (x.double() - x.amax(dim, keepdim=True)).exp().sum(dim, keepdim=True)
        torch.testing.assert_close(ops.prepare_softmax_online(x, dim), (x.amax(dim, True), wanted.float()))
    amax, sumexp = ops.prepare_softmax_online(
        torch.tensor([limits.min, limits.max, limits.max - 1], dtype=dtype), 0
    )
    assert amax.item() == limits.max and sumexp.item() == pytest.approx(1 + torch.e**-1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8], ids=str)
def test_fma_takes_python_numbers(dtype):
    x = torch.arange(3).to(dtype)
    unit = 1 if dtype == torch.bfloat16 and hasattr(torch, "bcomplex32") else 1j  # which has no arithmetic
    for fma in (ops.fma, torch.ops.ferrule.fma, torch.ops.ferrule.fma.default):
        for a, b, c in [(x, 2, x), (x, 0.5, 1), (True, x, unit), (x[1], 2.5, x), (x[2], 3, 1)]:
            assert_same(fma(a, b=b, c=c), a * b + c)
    assert_same(ops.fma(2, 2.5, 1), torch.tensor(6.0))
    assert_same(ops.fma(x, 2, 1, out=torch.empty_like(x)), x * 2 + 1)


def test_fma_with_a_number_is_differentiated_and_compiled():
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    traced = compiled(lambda x, by: ops.fma(x, by, x.shape[0]), "aot_eager")
    for by in (0.1, 0.3):
        assert traced(x, by).tolist() == [by + 2] * 2
        assert torch.autograd.grad(traced(x, by).sum(), x)[0].tolist() == [by] * 2


def test_softmax_gradient_and_refusals():
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: ops.prepare_softmax_online(x, 0), x)
    assert ops.prepare_softmax_online(torch.ones(0, 4), 1)[1].shape == (0, 1)
    with raises("N > 0 fails"):
        ops.prepare_softmax_online(torch.ones(0, 4), 0)
    with raises("prepare_softmax_online: "):
        ops.prepare_softmax_online(torch.ones(3, 4), 2)


def test_opcheck():
    native, x = torch.ops.ferrule, torch.randn(4, 6, requires_grad=True)
    torch.library.opcheck(native.force_stride_order.default, (x, [1, 4]))
    torch.library.opcheck(native.fma.default, (x, torch.randn(6), torch.tensor(2)))
    torch.library.opcheck(native.prepare_softmax_online.default, (x, -2))
    torch.library.opcheck(
        native.index_put_.default, (x.detach(), [None, torch.tensor([1, 1])], torch.ones(2), True)
    )


def test_compiled_together():
    def function(x, index):
        y = ops.fma(ops.force_stride_order(x, (1, x.shape[0])), x[0], x)
        ops.index_put_(y, [None, index], x[:, :2], True)
        ops.index_put_(y, [x > 2], x[0, 0])
        return y, *ops.prepare_softmax_online(y, -1)

    traced = compiled(function)
    for shape in ((5, 40), (7, 90)):
        inputs = torch.randn(shape), torch.tensor([3, 3])
        assert_same(traced(*inputs), function(*inputs))


@pytest.mark.parametrize("dim", [0, -1])
def test_softmax_statistics_of_a_0_dim_tensor(dim):
    for function in (
        ops.prepare_softmax_online,
        compiled(lambda *a: ops.prepare_softmax_online(*a), "aot_eager"),
    ):
        assert_same(function(torch.tensor(3.0), dim), (torch.tensor(3.0), torch.tensor(1.0)))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_fma_of_complex_tensors(tier, dtype):
    a, b, c = (
        torch.randn(5, 37, dtype=dtype),
        torch.randn(37, dtype=dtype),
        torch.randn(5, 1, dtype=dtype.to_real()),
    )
    torch.testing.assert_close(ops.fma(a, b, c), a * b + c)
    inputs = [t.requires_grad_() for t in (a, b, c)]
    grad = torch.randn_like(a)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (ops.fma(a, b, c), a * b + c)))

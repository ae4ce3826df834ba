import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from numerics import FLOATS, assert_refused, assert_rounded_once, same_bits, untouched
from support import GraphLog, compiled

transform = ferrule.ops.hadamard_transform
DTYPES = [*FLOATS, torch.float64]
# Saved weights depend on these matrices, so they are pinned.
FIRST_ROWS = {12: "+++ +-- +-- +--", 20: "+---- +---- ++--+ +-++-", 28: "+------ ++----+ +-+--+- +--++--"}


def signs(text):
    return [1.0 if sign == "+" else -1.0 for sign in text]


@functools.cache
def williamson(order):
    if order == 1:
        return torch.ones(1, 1).double()
    n, rows = order // 4, dict(zip("ABCD", map(signs, FIRST_ROWS[order].split()), strict=True))
    layout = [line.split() for line in ("+A +B +C +D", "-B +A -D +C", "-C +D +A -B", "-D -C +B +A")]
    return torch.tensor(
        [
            [signs(block)[0] * rows[block[1]][(j - i) % n] for block in line for j in range(n)]
            for line in layout
            for i in range(n)
        ]
    ).double()


@functools.cache
def sylvester(order):
    return torch.tensor([[(-1) ** (i & j).bit_count() for j in range(order)] for i in range(order)]).double()


def values(*shape, dtype):
    """More bits than float32 has, but few enough that the oracle's own sums are exact."""
    return ((torch.randn(shape, dtype=torch.float64) * 2**32).round() / 2**32).to(dtype)


def check(x, block_size=None, inverse=False, scale=None):
    with untouched(x):
        got = transform(x, block_size=block_size, inverse=inverse, scale=scale)
    length = block_size or x.shape[-1]
    order = next((order for order in FIRST_ROWS if length % order == 0), 1)
    stages = (length // order).bit_length() - 1
    mixer, high, low = williamson(order), sylvester(1 << stages // 2), sylvester(1 << (stages + 1) // 2)
    blocks = x.double().reshape(-1, order, len(high), len(low))
    factor = length**-0.5 if scale is None else scale
    exact = torch.einsum("pq,nqij->npij", mixer.T if inverse else mixer, high @ blocks @ low) * factor
    # Each stage's roundings add up like a random walk, to about the block's norm.
    norms = blocks.square().sum((1, 2, 3), keepdim=True).sqrt().expand_as(blocks) * abs(factor)
    assert got.dtype == x.dtype and got.is_contiguous()
    assert_rounded_once(got, exact.reshape(x.shape), norms.reshape(x.shape), 24)


def test_the_examples(tier):
    assert transform(torch.arange(1.0, 5)).tolist() == [5, -1, -2, 0]
    assert transform(torch.arange(28.0), scale=1).view(4, 7).tolist() == [
        [-84, -78, -72, -66, -60, -54, -48],
        [-56, -46, -64, -54, -44, -62, -52],
        [-70, -60, -50, -68, -86, -76, -66],
        [-126, -144, -134, -124, -114, -104, -122],
    ]
    start = torch.tensor([-243.2447, 5.656854, -226.2742, 5.656854, -209.3036, 5.656854])
    torch.testing.assert_close(transform(torch.arange(56.0))[:6], start / 28**0.5)
    matrix = transform(torch.eye(28), scale=1).T
    assert matrix[0].tolist() == signs("+------++----++-+--+-+--++--")
    assert matrix[27].tolist() == signs("++--++-+-++-+-+----++------+")


@pytest.mark.parametrize("length", [1, 2, 12, 20, 28, 48, 160, 256, 448])
def test_the_matrix_is_hadamard_and_inverse_transposes_it(tier, length):
    eye = torch.eye(length)
    matrix = transform(eye, scale=1)
    assert (matrix.abs() == 1).all() and torch.equal(matrix @ matrix.T, eye * length)
    assert torch.equal(transform(eye, scale=1, inverse=True), matrix.T)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", [1, 12, 20, 28])
def test_every_length(tier, dtype, order):
    for stages in range(17 if order == 1 else 11):
        check(values(3 if stages < 10 else 1, order << stages, dtype=dtype), inverse=stages % 2 == 1)


def test_a_mixed_length_with_long_butterflies(tier):
    check(torch.randn(12 << 13))


def test_powers_of_two_have_the_bits_of_plain_butterflies(tier):
    for stages in range(14):
        y = x = torch.randn(3, 1 << stages)
        for stage in range(stages):
            a, b = y.view(-1, 2, 1 << stage).unbind(1)
            y = torch.stack([a + b, a - b], 1)
        assert same_bits(transform(x), y.view_as(x) * (1 / torch.tensor(2.0**stages).sqrt()))


@given(st.data())
def test_any_blocks_strides_and_scale(data):
    pick = lambda *choices: data.draw(st.sampled_from(choices))  # noqa: E731
    block, blocks = pick(1, 12, 20, 28) << pick(0, 1, 2, 3, 6), pick(1, 2, 7)
    whole = values(pick(1, 5), 3, 2 * block * blocks + 1, dtype=pick(*DTYPES))
    x = pick(whole[..., 1::2], whole[..., 1 : 1 + block * blocks], whole[:, :1, 1:].expand(-1, 4, -1))
    check(pick(x, x.transpose(0, 1), x.contiguous()), block, pick(False, True), pick(None, 1.0, -0.25))


@pytest.mark.parametrize("count", [1, 3, 7])
def test_threads(tier, threads, count):
    threads(count)
    check(torch.randn(9, 14336))
    check(torch.randn(2, 1500, 41, dtype=torch.float16)[..., 1:], block_size=20)


@pytest.mark.parametrize(("width", "block"), [(10944, 64), (10944, 192), (13696, 128)])
def test_other_widths_need_a_block_size(tier, width, block):
    check(torch.randn(2, width), block)
    assert_refused(transform, {"x": torch.ones(2, width)}, "a power of two times 1, 12, 20 or 28")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [2, 12, 40, 64])
def test_a_nan_stays_in_its_row(tier, dtype, length):
    x = torch.randn(9, length, dtype=dtype)
    x[4, -1], x[6, 0] = torch.nan, torch.inf
    assert transform(x).isfinite().sum(1).tolist() == [length * (row not in (4, 6)) for row in range(9)]


def test_float16_does_not_overflow_on_the_way(tier):
    assert transform(torch.full((1024,), 1000.0).half()).tolist() == [32000] + [0] * 1023


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_empty_and_0_dim(device):
    for shape in ((0,), (0, 13), (3, 0), ()):
        assert transform(torch.ones(shape, device=device)).shape == shape
    assert transform(torch.tensor(2.5)).item() == 2.5


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *(
            ({"x": torch.ones(2, length)}, "must be a power of two")
            for length in (3, 6, 10, 14, 36, 60, 84, 140)
        ),
        ({"x": torch.ones(12), "block_size": 6}, "must be a power of two"),
        *(
            ({"x": torch.ones(8), "block_size": size}, "block_size must be positive, and divide")
            for size in (0, -4, 16, 3)
        ),
        ({"x": torch.ones(8).long()}, "x must have dtype"),
    ],
)
def test_refusals(arguments, words):
    assert_refused(transform, arguments, words)


def test_out_may_be_x():
    x = torch.randn(300, 56)
    wanted = transform(x)
    assert transform(x, out=x) is x and same_bits(x, wanted)


@pytest.mark.parametrize("options", [{}, {"inverse": True}, {"block_size": 12, "scale": 0.3}])
def test_gradients(options):
    x = torch.randn(2, 24, dtype=torch.float64, requires_grad=True)
    for examine in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert examine(functools.partial(transform, **options), [x])


def test_compiled_with_one_graph():
    log = GraphLog()
    for backend in (log, "aot_eager"):
        function = compiled(lambda x: transform(x), backend)
        for shape in ((3, 56), (5, 64), (4, 40)):
            x, incoming = torch.randn(shape, requires_grad=True), torch.randn(shape)
            got = function(x)
            got.backward(incoming)
            assert same_bits(got, transform(x)) and same_bits(x.grad, transform(incoming, inverse=True))
    assert len(log.graphs) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [4, 24, 1024])
def test_sums_may_overflow_where_the_results_do_not(tier, dtype, length):
    x = torch.randn(3, length).to(dtype)
    x[1, :4] = torch.finfo(dtype).max / 3
    wanted = transform(x / 4096) * 4096
    assert wanted.isfinite().all()
    torch.testing.assert_close(transform(x), wanted)


def test_a_length_with_no_matrix_is_explained():
    with pytest.raises(
        RuntimeError,
        match="hadamard_transform: the last size of x.* a power of two times 1, 12, 20 or 28.*36",
    ):
        transform(torch.ones(36))


@pytest.mark.parametrize("length", [8, 16, 128, 256, 1024, 4096, 8192, 12 * 2, 20 * 64])
def test_a_result_that_is_streamed_has_the_bits_of_one_that_is_not(tier, length):
    x = torch.randn((2 << 20) // length + 3, length)
    x[1] = 3e38 / length**0.5
    got = transform(x)
    assert got.isfinite().all() and same_bits(got, torch.cat([*map(transform, x.chunk(2))]))

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from numerics import FLOATS, assert_refused, assert_rounded_once, same_bits, untouched
from support import GraphLog, compiled, raises

ops = ferrule.ops


def turned(x, first, second, matrix):
    """In float64: the result, and the size of its terms. A pair becomes matrix @ pair."""
    x = x.double()
    exact, magnitude = x.clone(), torch.zeros_like(x)
    for place, (left, right) in zip((first, second), matrix, strict=True):
        exact[..., place] = x[..., first] * left + x[..., second] * right
        magnitude[..., place] = (x[..., first] * left).abs() + (x[..., second] * right).abs()
    return exact, magnitude


def assert_embedded(got, x, positions, size, cache, neox, rope_dim_offset=0, inverse=False):
    heads = x.shape[-1] // size if x.ndim == positions.ndim + 1 else x.shape[-2]
    x, half = x.reshape(positions.numel(), heads, size), cache.shape[1] // 2
    rows = cache.double()[positions.flatten().long(), None]
    c, s = rows[..., :half], rows[..., half:] * (-1 if inverse else 1)
    first = torch.arange(half) * (1 if neox else 2) + rope_dim_offset
    assert got.dtype == x.dtype
    assert_rounded_once(
        got.reshape(x.shape), *turned(x, first, first + (half if neox else 1), [[c, -s], [s, c]]), 2
    )


def check_embedding(positions, query, key, size, cache, neox, **options):
    """Both forms. It leaves query and key rotated."""
    with untouched(positions, query, key, cache):
        results = ops.rotary_embedding(positions, query, key, size, cache, neox, **options)
    for got, x in zip(results, (query, key), strict=True):
        assert got.ndim == 3 and got.is_contiguous()
        if x is not None:
            assert_embedded(got, x, positions, size, cache, neox, **options)
    ops.rotary_embedding_(positions, query, key, size, cache, neox, **options)
    assert all(
        x is None or same_bits(x, got.view(x.shape)) for got, x in zip(results, (query, key), strict=True)
    )


@pytest.mark.parametrize(
    ("neox", "wanted"), [(True, [-1.8, -4, 2.6, 2, 5, 6]), (False, [-1, 2, -4, 3, 5, 6])]
)
def test_the_embedding_example(tier, neox, wanted):
    x, cache = torch.arange(1.0, 7)[None], torch.tensor([[0.6, 0, 0.8, 1]])
    for got in ops.rotary_embedding(torch.tensor([0]), x, x, 6, cache, neox):
        torch.testing.assert_close(got, torch.tensor([[wanted]], dtype=torch.float32))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_width(tier, dtype):
    for width, neox in itertools.product([*range(0, 70, 2), 128, 130], (True, False)):
        query, key = (torch.randn(3, heads, width + 3).to(dtype) for heads in (2, 1))
        cache = torch.randn(5, width).to(dtype if width % 4 else torch.float32)
        options = {"rope_dim_offset": width % 3, "inverse": width % 5 == 0}
        check_embedding(torch.tensor([4, 0, 2]), query, key, width + 3, cache, neox, **options)


@given(st.data())
def test_slices_of_a_fused_projection(data):
    pick = lambda *choices: data.draw(st.sampled_from(choices))  # noqa: E731
    tokens, size, key_heads, dtype = (
        pick((1,), (7,), (2, 3), (3, 1)),
        pick(2, 6, 33, 64),
        pick(1, 3),
        pick(*FLOATS),
    )
    widths = [key_heads * pick(1, 4) * size, key_heads * size, pick(0, 5)]
    # The batch stride is not the token stride times the tokens.
    whole = torch.randn(*tokens[:-1], tokens[-1] + 2, sum(widths)).to(dtype)
    query, key, value = whole[..., 1:-1, :].split(widths, -1)
    if pick(False, True):
        query, key = (x.unflatten(-1, (-1, size)) for x in (query, key))
    width = 2 * data.draw(st.integers(0, size // 2))
    cache = torch.randn(9, width + 1).to(pick(dtype, torch.float32))[:, 1:]
    positions = torch.randint(9, tokens[::-1], dtype=pick(torch.int64, torch.int32)).t()
    offset, key_given = data.draw(st.integers(0, size - width)), pick(key, None)
    with untouched(value, whole[..., 0, :], whole[..., -1, :], key if key_given is None else None):
        check_embedding(positions, query, key_given, size, cache, pick(False, True), rope_dim_offset=offset)


def test_strided_heads_with_a_float32_table(tier):
    buffers = [torch.randn(8, *shape).bfloat16() for shape in ((64, 256), (41, 64))]
    query, key = buffers[0][..., 192:], buffers[1][:, 8:9]
    assert query.stride() == (16384, 256, 1) and key.stride() == (2624, 64, 1)
    with untouched(buffers[0][..., :192], buffers[1][:, :8], buffers[1][:, 9:]):
        check_embedding(torch.arange(8), query, key, 64, torch.randn(8, 64), False)


def test_permuted_and_stepped_inputs():
    query, key = torch.randn(4, 5, 8).transpose(0, 1), torch.randn(5, 2, 16)[..., ::2]
    check_embedding(torch.arange(5), query, key, 8, torch.randn(8, 5).T, True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(5, 256), (5, 2, 128)])
def test_the_tail_keeps_its_bits(tier, dtype, shape):
    x = torch.randint(256, (5, 256 * dtype.itemsize), dtype=torch.uint8).view(dtype).view(shape)
    x[..., -1] = -0.0
    tail, arguments = x.view(5, 2, 128)[..., 64:], (torch.arange(5), x, None, 128, torch.randn(5, 64), False)
    assert same_bits(ops.rotary_embedding(*arguments)[0][..., 64:], tail)
    with untouched(tail):
        ops.rotary_embedding_(*arguments)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("neox", [True, False])
def test_a_nan_or_infinity_reaches_only_its_pair(tier, dtype, neox):
    x = torch.randn(1, 2, 44).to(dtype)
    x[0, 0, 3], x[0, 1, 43] = torch.nan, torch.inf
    got = ops.rotary_embedding(torch.tensor([0]), x, None, 44, torch.rand(1, 44) + 0.1, neox)[0][0]
    assert got.isnan().nonzero().tolist() == ([[0, 3], [0, 25]] if neox else [[0, 2], [0, 3]])
    assert got.isinf().nonzero().tolist() == [[1, 21 if neox else 42], [1, 43]]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("tokens", [(0,), (0, 3), (2, 0)])
def test_no_tokens(device, tokens):
    with torch.device(device):
        query, key, positions = torch.ones(*tokens, 32), torch.ones(*tokens, 2, 8), torch.ones(tokens).long()
        arguments = positions, query, key, 8, torch.ones(3, 8), True
    assert [t.shape for t in ops.rotary_embedding(*arguments)] == [(0, 4, 8), (0, 2, 8)]
    ops.rotary_embedding_(*arguments)


def embedding_arguments(**changes):
    tensors = {"positions": torch.arange(3), "query": torch.randn(3, 32), "key": torch.randn(3, 16)}
    return tensors | {"head_size": 8, "cos_sin_cache": torch.randn(4, 8), "is_neox": True} | changes


@pytest.mark.parametrize("op", [ops.rotary_embedding, ops.rotary_embedding_])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"positions": torch.tensor([0, 1, 4])}, "0 <= positions < P"),
        ({"positions": torch.tensor([0, 1, -1])}, "0 <= positions < P"),
        ({"positions": torch.zeros(3)}, "positions must have dtype"),
        ({"positions": torch.tensor(0), "query": torch.ones(8), "key": None}, "len(Tokens) in (1, 2)"),
        (
            {"positions": torch.zeros(1, 1, 1).long(), "query": torch.ones(1, 1, 1, 8), "key": None},
            "len(Tokens)",
        ),
        ({"query": torch.ones(2, 32)}, "query must have"),
        ({"key": torch.ones(4, 16)}, "key must have"),
        ({"query": torch.ones(3, 30)}, "query"),
        ({"query": torch.ones(3, 2, 16)}, "query must have"),
        ({"key": torch.ones(3, 24)}, "Hq % Hkv == 0"),
        ({"head_size": 0}, "head_size"),
        ({"head_size": -8}, "head_size"),
        ({"cos_sin_cache": torch.ones(4, 7)}, "R % 2 == 0"),
        ({"cos_sin_cache": torch.ones(4, 10)}, "head_size - R"),
        ({"rope_dim_offset": 1}, "head_size - R"),
        ({"rope_dim_offset": -1}, "0 <= rope_dim_offset"),
        ({"cos_sin_cache": torch.ones(4, 8).half()}, "cos_sin_cache must have dtype"),
        ({"key": torch.ones(3, 16).half()}, "key must have dtype"),
        ({"query": torch.ones(3, 32).double()}, "query must have dtype"),
    ],
)
def test_embedding_refusals(op, changes, words):
    assert_refused(op, embedding_arguments(**changes), words, traced="positions < P" not in words)


def test_query_and_key_must_not_overlap_in_place():
    x = torch.randn(3, 40)
    assert_refused(ops.rotary_embedding_, embedding_arguments(query=x[:, :32], key=x[:, 24:]), "key", False)


@pytest.mark.parametrize("with_key", [True, False])
@pytest.mark.parametrize("neox", [True, False])
def test_embedding_gradients(neox, with_key):
    # It is linear in each tensor, so a long step is exact.
    def embed(query, cache, key=None):
        return ops.rotary_embedding(torch.tensor([1, 0, 1]), query, key, 6, cache, neox, rope_dim_offset=1)

    inputs = [
        torch.randn(shape, requires_grad=True) for shape in [(3, 12), (2, 4), (3, 1, 6)][: 2 + with_key]
    ]
    assert gradcheck_in_float32(embed, inputs)
    with raises("no backward formula"):
        ops.rotary_embedding_(**embedding_arguments(query=torch.ones(3, 32, requires_grad=True) * 1))


def gradcheck_in_float32(function, inputs, check=torch.autograd.gradcheck):
    def widened(*wide):
        results = function(*(t.float() for t in wide))
        return tuple(t.double() for t in results) if isinstance(results, tuple) else results.double()

    return check(widened, [t.double() for t in inputs], eps=0.5, atol=1e-5)


def assert_multiplied(got, x, cos, sin, span, transposed=False):
    even = torch.arange(*span, 2)
    (cos_e, cos_o), (sin_e, sin_o) = ((t[..., ::2].double(), t[..., 1::2].double()) for t in (cos, sin))
    matrix = [[cos_e, sin_o], [-sin_e, cos_o]] if transposed else [[cos_e, -sin_e], [sin_o, cos_o]]
    assert got.dtype == x.dtype
    assert_rounded_once(got, *turned(x, even, even + 1, matrix), 2)


def check_partial(x, cos, sin, span):
    with untouched(x, cos, sin):
        forward = ops.partial_rotary_mul(x, cos, sin, partial_slice=span)
        backward = ops.partial_rotary_mul_backward(x, cos, sin, partial_slice=span)
    assert_multiplied(forward, x, cos, sin, span)
    assert_multiplied(backward, x, cos, sin, span, transposed=True)
    ops.partial_rotary_mul_(x, cos, sin, partial_slice=span)
    assert same_bits(x, forward)


def test_the_partial_example(tier):
    x, cos, sin = (torch.arange(float(a), b).view(1, 1, 1, -1) for a, b in ((1, 7), (1, 5), (5, 9)))
    backward = ops.partial_rotary_mul_backward(x, cos, sin, partial_slice=[2, 6])
    ops.partial_rotary_mul_(x, cos, sin, partial_slice=[2, 6])
    assert x.flatten().tolist() == [1, 2, -17, 26, -27, 64]
    assert backward.flatten().tolist() == [1, 2, 27, -7, 63, -11]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_slice_width_and_broadcast(tier, dtype):
    broadcasts = itertools.cycle(itertools.product((1, 2), (1, 3), (1, 4)))
    for width, shape in zip([*range(2, 70, 2), 1030], broadcasts, strict=False):
        whole, start = torch.randn(2, 4, 3, width + 7).to(dtype), width % 3
        cos, sin = torch.randn(2, *shape, width).to(dtype if width % 5 else torch.float32)
        with untouched(whole[..., : 1 + start], whole[..., 1 + start + width :]):
            check_partial(whole.transpose(1, 2)[..., 1:-1], cos, sin, [start, start + width])


def test_one_table_expanded_and_the_other_not():
    check_partial(
        torch.randn(2, 3, 4, 6), torch.randn(1, 3, 1, 4).expand(2, 3, 4, 4), torch.randn(2, 3, 4, 4), [1, 5]
    )


@pytest.mark.parametrize("options", [{}, {"partial_slice": [3, 3]}, {"partial_slice": [6, 6]}])
def test_an_empty_slice_does_nothing_whatever_the_tables_width(options):
    x, table = torch.randn(1, 2, 3, 6), torch.randn(1, 2, 1, 5)
    with untouched(x):
        ops.partial_rotary_mul_(x, table, table, **options)
    assert same_bits(ops.partial_rotary_mul(x, table, table, **options), x)
    assert same_bits(ops.partial_rotary_mul_backward(x, table, table, **options), x)


def test_empty_tensors():
    for shape in ((0, 2, 3, 6), (2, 0, 3, 6), (2, 2, 0, 6)):
        check_partial(torch.ones(shape), torch.ones(1, 1, 1, 4), torch.ones(1, 1, 1, 4), [2, 6])


def tables(*shape, dtype=torch.float32):
    return {"cos": torch.ones(shape, dtype=dtype), "sin": torch.ones(shape, dtype=dtype)}


@pytest.mark.parametrize(
    "op", [ops.partial_rotary_mul_, ops.partial_rotary_mul, ops.partial_rotary_mul_backward]
)
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": torch.ones(3, 4, 6)}, "rank"),
        (tables(3, 1, 4), "rank"),
        *(({"rotary_mode": mode}, "rotary_mode") for mode in ("half", "quarter", "interleave-half", "")),
        *(({"partial_slice": span}, "0 <= start <= end <= D") for span in ([-2, 2], [4, 8], [6, 2], [7, 7])),
        *(({"partial_slice": span}, "partial_slice") for span in ([], [0, 4, 6])),
        ({"partial_slice": [0, 3]} | tables(1, 3, 1, 3), "W % 2 == 0"),
        *((tables(1, 3, 1, width), "W == end - start") for width in (0, 6)),
        (tables(1, 2, 1, 4), "cos must have"),
        ({"sin": torch.ones(2, 3, 1, 4)}, "cos.shape == sin.shape"),
        (tables(1, 3, 1, 4, dtype=torch.float16), "cos must have dtype"),
        ({"x": torch.ones(2, 3, 4, 6).half(), "sin": torch.ones(1, 3, 1, 4).half()}, "sin must have dtype"),
        ({"x": torch.ones(2, 3, 4, 6).double()}, "must have dtype"),
    ],
)
def test_partial_refusals(op, changes, words):
    arguments = {"x": torch.randn(2, 3, 4, 6), "partial_slice": [2, 6]} | tables(1, 3, 1, 4) | changes
    assert_refused(lambda x, **rest: op(x, **rest), arguments, words)


@pytest.mark.parametrize("op", [ops.partial_rotary_mul, ops.partial_rotary_mul_backward])
def test_partial_gradients(op):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 2, 2, 7), (1, 2, 1, 4), (1, 2, 1, 4))]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert gradcheck_in_float32(lambda *tensors: op(*tensors, partial_slice=[1, 5]), inputs, check)


@pytest.mark.parametrize("rotate", [ops.partial_rotary_mul_, ferrule.compat.inplace_partial_rotary_mul])
def test_autograd_in_place(rotate):
    cos, sin = torch.randn(2, 1, 2, 1, 4)

    def through_a_view(leaf):
        whole = leaf * 1
        assert rotate(whole[:, 1:, :, 1:], cos, sin, partial_slice=[1, 5]) is None
        return whole

    assert gradcheck_in_float32(through_a_view, [torch.randn(2, 3, 2, 7, requires_grad=True)])

    leaf, other, incoming = (
        *(torch.randn(1, 2, 3, 6, requires_grad=True) for _ in "ab"),
        torch.randn(1, 2, 3, 6),
    )
    x = leaf * 1
    square = x * x
    rotate(x, cos, sin, partial_slice=[2, 6])
    with untouched(incoming):
        (x + other).backward(incoming)
    assert_multiplied(leaf.grad, incoming, cos, sin, [2, 6], transposed=True)
    assert same_bits(other.grad, incoming)
    with raises("modified by an inplace operation"):
        square.sum().backward()
    with untouched(leaf), raises("leaf"):
        rotate(leaf, cos, sin, partial_slice=[2, 6])
    with untouched(incoming), raises("sin requires grad"):
        rotate(incoming, cos, sin.clone().requires_grad_(), partial_slice=[2, 6])


@pytest.mark.parametrize("count", [1, 3, 7])
def test_threads(tier, threads, count):
    threads(count)
    check_embedding(
        torch.randint(9, (5, 31)),
        torch.randn(5, 31, 660),
        torch.randn(5, 31, 220),
        110,
        torch.randn(9, 100),
        True,
    )
    check_partial(torch.randn(2, 53, 11, 120).bfloat16(), *torch.randn(2, 2, 53, 1, 110), [4, 114])


def test_compiled_on_a_fused_projection_with_one_graph():
    cache, (cos, sin) = torch.randn(20, 8), torch.randn(2, 1, 1, 1, 4)

    def layer(positions, fused):
        query, key, value = fused.split([32, 16, 16], -1)
        ops.rotary_embedding_(positions, query, key, 8, cache, True)
        ops.partial_rotary_mul_(value.view(1, -1, 2, 8), cos, sin, partial_slice=[2, 6])
        return ops.rotary_embedding(positions, query, value, 8, cache, False)

    log = GraphLog()
    for backend in (log, "inductor"):
        function = compiled(layer, backend)
        for tokens in (5, 11):
            fused = torch.randn(tokens, 64)
            copy = fused.clone()
            assert all(
                map(same_bits, function(torch.arange(tokens), fused), layer(torch.arange(tokens), copy))
            )
            assert same_bits(fused, copy)
    assert len(log.graphs) == 1


def test_compiled_backward():
    x, (cos, sin), incoming = (
        torch.randn(2, 3, 4, 6, requires_grad=True),
        torch.randn(2, 1, 3, 1, 4),
        torch.randn(2, 3, 4, 6),
    )

    def layer(x):
        y = x.clone()
        ferrule.compat.inplace_partial_rotary_mul(y, cos, sin, partial_slice=(2, 6))
        return y

    with untouched(incoming, x):
        compiled(layer, "aot_eager")(x).backward(incoming)
    assert_multiplied(x.grad, incoming, cos, sin, [2, 6], transposed=True)

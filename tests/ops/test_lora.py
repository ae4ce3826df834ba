import itertools
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from numerics import FLOATS, assert_refused, assert_rounded_once, same_bits, untouched
from support import GraphLog, compiled, raises

ops = ferrule.ops
tensor = torch.tensor


def products(x, weight, indices):
    """In float64, with zeros for tokens that have no adapter."""
    result = torch.zeros(len(x), weight.shape[-2], dtype=torch.float64)
    for adapter, matrix in enumerate(weight.double().flatten(0, -3)):
        result[indices == adapter] = x.double()[indices == adapter] @ matrix.T
    return result


def per_token(adapters, lengths, tokens):
    runs = [
        [adapter] * min(length, tokens)
        for adapter, length in zip(adapters.tolist(), lengths.tolist(), strict=True)
    ]
    return tensor([*itertools.chain(*runs), *[-1] * tokens][:tokens], dtype=torch.int64)


def selected(step, selectors, tokens):
    if isinstance(selectors, tuple):
        return getattr(ops, f"sgmv_{step}"), selectors, per_token(*selectors, tokens)
    return getattr(ops, f"bgmv_{step}"), (selectors,), selectors


def roundings(terms):
    """A sum's error, over the sum of its terms' sizes, grows no faster than this unless the signs conspire."""
    return 3 + terms**0.5


def check_shrink(x, weight, selectors, y, scale=0.375):
    op, selectors, indices = selected("shrink", selectors, len(x))
    before, used = y.clone(), indices >= 0
    with untouched(x, weight, *selectors):
        op(x, weight, *selectors, y, scale)
    exact, magnitude = (
        products(x, weight, indices) * scale,
        products(x.abs(), weight.abs(), indices) * abs(scale),
    )
    assert_rounded_once(y[used], exact[used], magnitude[used], roundings(x.shape[1]))
    assert same_bits(y[~used], before[~used])


def assert_added(y, before, indices, offset, exact, magnitude, terms):
    span, used = slice(offset, offset + exact.shape[1]), indices >= 0
    old = before[:, span].double()
    assert_rounded_once(y[used, span], (old + exact)[used], (old.abs() + magnitude)[used], roundings(terms))
    before[used, span] = y[used, span]
    assert same_bits(y, before)


def check_expand(x, weight, selectors, y, offset=0):
    op, selectors, indices = selected("expand", selectors, len(x))
    before = y.clone()
    with untouched(x, weight, *selectors):
        assert op(x, weight, *selectors, y, offset, weight.shape[-2]) is None
    exact, magnitude = products(x, weight, indices), products(x.abs(), weight.abs(), indices)
    assert_added(y, before, indices, offset, exact, magnitude, x.shape[1])


def check_add(x, a, b, indices, y, offset=0, scale=0.375):
    before = y.clone()
    with untouched(x, a, b, indices):
        ops.lora_add_(x, a, b, indices, y, scale, offset)
    exact = products(products(x, a, indices) * scale, b, indices)
    magnitude = products(products(x.abs(), a.abs(), indices) * abs(scale), b.abs(), indices)
    assert_added(y, before, indices, offset, exact, magnitude, x.shape[1] + b.shape[-1])


def check_all(selectors, tokens, inputs, rank, outputs, dtypes, offset=1, make=torch.randn, adapters=3):
    x_dtype, weight_dtype, y_dtype = dtypes
    x, inner = make(tokens, inputs, dtype=x_dtype), make(tokens, rank, dtype=x_dtype)
    a, b = (
        make(adapters, rank, inputs, dtype=weight_dtype),
        make(adapters, 1, outputs, rank, dtype=weight_dtype),
    )
    y = make(tokens, offset + outputs + 2, dtype=y_dtype)
    check_shrink(x, a, selectors, make(tokens, rank, dtype=y_dtype).fill_(torch.nan))
    check_expand(inner, b, selectors, y, offset)
    check_add(x, a, b, selected("expand", selectors, tokens)[2], y, offset)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_examples(tier, dtype):
    x, weight = tensor([[1, 2, 3]], dtype=dtype), tensor([[[1, 0, 1], [0, 2, 0]]], dtype=dtype)
    for op, selectors in ((ops.bgmv_shrink, [tensor([0])]), (ops.sgmv_shrink, [tensor([0]), tensor([1])])):
        op(x, weight, *selectors, y := torch.full((1, 2), 9.0), 0.5)
        assert y.tolist() == [[2, 2]]
    x, weight = tensor([[1.0, 2], [3, 4], [5, 6]]), tensor([[[1, 0], [0, 1]], [[1, 1], [2, -1]]], dtype=dtype)
    ops.bgmv_expand(x, weight, tensor([1, -1, 0]), y := torch.full((3, 4), 10, dtype=dtype), 1, 2)
    assert y.tolist() == [[10, 13, 10, 10], [10, 10, 10, 10], [10, 15, 16, 10]]
    ops.sgmv_expand(x, weight, tensor([1, -1]), tensor([2, 1]), y.fill_(10), 1, 2)
    assert y.tolist() == [[10, 13, 10, 10], [10, 17, 12, 10], [10, 10, 10, 10]]


def test_minus_one_does_not_wrap_to_the_last_adapter(tier):
    ops.bgmv_expand(torch.ones(2, 4), torch.ones(1, 8, 4), tensor([0, -1]), y := torch.zeros(2, 8), 0, 8)
    assert y.tolist() == [[4] * 8, [0] * 8]


def test_a_rank_above_the_slice_and_16_bit_x(tier):
    check_expand(
        torch.randn(3, 16).bfloat16(),
        torch.randn(2, 8, 16).bfloat16(),
        tensor([0, 1, 0]),
        torch.randn(3, 20).bfloat16(),
        5,
    )


def test_x_and_the_inner_result_are_not_rounded_to_16_bits(tier):
    x, b, index = tensor([[1 + 2**-12, 1]]), tensor([[[4096, -4096]]]).bfloat16(), tensor([0])
    ops.bgmv_expand(x, b, index, y := torch.zeros(1, 1).bfloat16(), 0, 1)
    ops.lora_add_(tensor([[1, 2**-12]]).bfloat16(), tensor([[[1, 1], [1, 0]]]).bfloat16(), b, index, y)
    assert y.item() == 2


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_tail(tier, dtype):
    for size in range(1, 36):
        tokens = 1 + size % 14
        check_all(torch.zeros(tokens).long(), tokens, size + 30, size, 70 - size, [dtype] * 3, size % 3)


def padded(*shape, dtype):
    """Its rows lie among NaNs."""
    whole = torch.full([size + 2 for size in shape], torch.nan, dtype=dtype)
    return whole[(slice(1, -1),) * len(shape)].normal_()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rank", [7, 14, 16, 31, 64])
def test_a_shrink_of_many_tokens(tier, threads, dtype, rank):
    for tokens, inputs, count in ((48, 0, 1), (49, 3, 1), (53, 515, 2), (200, 1061, 1), (131, 40, 3)):
        threads(count)
        indices = torch.zeros(tokens + 5).long().index_fill_(0, tensor([0, 7, 8, 20, 30]), -1)
        weight = padded(1, rank, inputs, dtype=dtype)
        for x_dtype, y_dtype in ((dtype, torch.float32), (torch.float32, dtype)):
            x, y = padded(tokens + 5, inputs, dtype=x_dtype), padded(tokens + 5, rank, dtype=y_dtype)
            check_shrink(x, weight, indices, y)


def transposed(*shape, dtype):
    return torch.randn(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))


@given(st.data())
def test_any_sizes_dtypes_strides_and_segments(data):
    pick = lambda *choices: data.draw(st.sampled_from(choices))  # noqa: E731
    tokens, integers = pick(0, 1, 2, 13, 45), pick(torch.int64, torch.int32)
    selectors = torch.randint(-2, 3, (tokens,), dtype=integers)
    if pick(True, False):
        runs = data.draw(st.lists(st.tuples(st.integers(-2, 2), st.integers(0, 20)), max_size=6))
        selectors = tuple(tensor(runs, dtype=integers).view(-1, 2).T)
    sizes = pick(17, 0, 1, 64, 600), pick(8, 0, 1, 16, 37, 64), pick(33, 0, 1, 64, 300)
    check_all(
        selectors,
        tokens,
        *sizes,
        [pick(*FLOATS) for _ in "xwy"],
        pick(0, 3),
        pick(torch.randn, padded, transposed),
    )


@pytest.mark.parametrize("count", [1, 3, 16])
def test_threads_and_groups_of_many_tokens(tier, threads, count):
    threads(count)
    check_all((tensor([2, -1, 0, 2]), tensor([140, 3, 1, 150])), 300, 530, 19, 333, [torch.bfloat16] * 3)
    check_all(tensor([1, 1]), 2, 2100, 70, 2100, [torch.float32] * 3)


def test_segment_lengths_whose_sum_overflows():
    check_all((tensor([0, 1, 2, 0]), tensor([2, 2**63 - 1, 2**63 - 1, 4])), 5, 9, 4, 9, [torch.float32] * 3)


def test_no_adapters_at_all():
    check_all(tensor([-1, -(2**63)]), 2, 9, 4, 9, [torch.float32] * 3, adapters=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_nan_stays_in_its_row_and_column(tier, dtype):
    x, a, b = (torch.randn(shape).to(dtype) for shape in ((9, 21), (2, 5, 21), (2, 37, 5)))
    x[2, 20], b[0, 36, 4], a[1], b[1] = torch.nan, torch.nan, torch.nan, torch.nan
    ops.lora_add_(x, a, b, torch.zeros(9).long(), y := torch.zeros(9, 37, dtype=dtype))
    assert torch.equal(y.isnan(), (torch.arange(9)[:, None] == 2) | (torch.arange(37) == 36))


def test_x_may_be_y():
    y, a, b, indices = (
        torch.randn(200, 40),
        torch.randn(1, 40, 40),
        torch.randn(1, 40, 40),
        torch.zeros(200).long(),
    )
    for call in (
        lambda x, y: ops.lora_add_(x, a, b, indices, y),
        lambda x, y: ops.bgmv_shrink(x, a, indices, y, 0.1),
        lambda x, y: ops.bgmv_expand(x, b, indices, y, 0, 40),
    ):
        call(y, wanted := y.clone())
        call(y, y)
        assert same_bits(y, wanted)


def test_rows_more_than_2_to_the_31_elements_apart(tier):
    step = 2**31 + 64
    memory = torch.frombuffer(mmap.mmap(-1, 2 * (step + 4096), flags=mmap.MAP_PRIVATE), dtype=torch.bfloat16)
    x, y = (memory.as_strided((2, 24), (step, 1), start).normal_() for start in (0, 100))
    a, b = (memory.as_strided((2, 24, 24), (step, 24, 1), start).normal_() for start in (1000, 2000))
    for selectors in (tensor([1, 0]), (tensor([0, 1]), tensor([1, 1]))):
        check_shrink(x, a, selectors, y)
        check_expand(x, b, selectors, y)
    check_add(x, a, b, tensor([1, 1]), y)


def arguments_of(name):
    kind, step = name.split("_")[:2]
    down, up, indices = torch.randn(2, 4, 6), torch.randn(2, 5, 4), tensor([0, 1, -1])
    selectors = (
        {"lora_indices": indices, "seq_len": tensor([1, 1, 1])} if kind == "sgmv" else {"indices": indices}
    )
    return (
        selectors
        | {
            "shrink": {"x": torch.randn(3, 6), "weight": down, "y": torch.randn(3, 4), "scale": 1.0},
            "expand": {
                "x": torch.randn(3, 4),
                "weight": up,
                "y": torch.randn(3, 7),
                "slice_offset": 2,
                "slice_size": 5,
            },
            "add": {
                "x": torch.randn(3, 6),
                "lora_a": down,
                "lora_b": up,
                "y": torch.randn(3, 7),
                "slice_offset": 2,
            },
        }[step]
    )


NAMES = ["bgmv_shrink", "sgmv_shrink", "bgmv_expand", "sgmv_expand", "lora_add_"]
# An argument, how it is spoilt, the error, and whether tracing can know.
REFUSALS = [
    ("x", lambda x: x[None], "x must have rank", True),
    ("x", lambda x: x.double(), "x must have dtype", True),
    ("x", lambda x: x[:, 1:], "must have size", True),
    ("y", lambda y: y[0], "y must have rank", True),
    ("y", lambda y: y.int(), "y must have dtype", True),
    ("y", lambda y: y[1:], "y must have size 3", True),
    ("y", lambda y: y[:1].expand_as(y), "y", False),
    ("weight", lambda w: w[0], "weight must have rank", True),
    ("weight", lambda w: w[:, 1:], "must have size", True),
    ("weight", lambda w: torch.stack([w, w], 1), "weight must have size 1", True),
    ("lora_b", lambda b: b[:1], "lora_b must have size 2", True),
    ("lora_b", lambda b: b[..., 1:], "lora_b must have size 4", True),
    ("indices", lambda i: i[1:], "indices must have size 3", True),
    ("indices", lambda i: i[None], "indices must have rank", True),
    ("indices", lambda i: i.float(), "indices must have dtype", True),
    ("indices", lambda i: tensor([0, 1, 2]), "indices < N", False),
    ("indices", lambda i: tensor([0, 1, 2**32]), "indices < N", False),
    ("lora_indices", lambda i: tensor([0, 1, 2]), "lora_indices < N", False),
    ("seq_len", lambda n: n[1:], "seq_len must have size 3", True),
    ("seq_len", lambda n: tensor([2, 2, -1]), "seq_len >= 0", False),
    *(
        ("slice_offset", lambda _, offset=offset: offset, "0 <= slice_offset <=", True)
        for offset in (-1, 3, 2**63 - 1)
    ),
    ("slice_size", lambda _: 4, "weight must have size 4", True),
]


@pytest.mark.parametrize(
    ("name", "argument", "spoil", "words", "traced"),
    [(name, *refusal) for name in NAMES for refusal in REFUSALS if refusal[0] in arguments_of(name)],
)
def test_refusals(name, argument, spoil, words, traced):
    arguments = arguments_of(name)
    assert_refused(getattr(ops, name), arguments | {argument: spoil(arguments[argument])}, words, traced)


@pytest.mark.parametrize("name", NAMES)
def test_only_y_is_written_and_no_gradient_is_lost(name):
    op, arguments = getattr(torch.ops.ferrule, name).default, arguments_of(name)
    assert [a.name for a in op._schema.arguments if a.alias_info] == ["y"] and not op._schema.returns
    arguments["x"].requires_grad_()
    assert_refused(op, arguments, "no backward formula", traced=False)


def test_compiled_with_one_graph():
    a, b = torch.randn(2, 4, 24), torch.randn(2, 9, 4)

    def layer(x, indices, y, offset):
        inner, ones = x.new_zeros(len(x), 4), torch.ones_like(indices)
        ops.bgmv_shrink(x, a, indices, inner, 0.5)
        ops.sgmv_expand(inner, b, indices, ones, y, offset, 9)
        ops.sgmv_shrink(x, a, indices, ones, inner, 2.0)
        ops.bgmv_expand(inner, b, indices, y[:, 9:], 0, 9)
        ops.lora_add_(x, a, b, indices, y, 0.25, offset)

    log = GraphLog()
    for backend in (log, "inductor"):
        function = compiled(layer, backend)
        for tokens, offset in ((5, 3), (11, 7)):
            x, indices, y = torch.randn(tokens, 24), torch.randint(-1, 2, (tokens,)), torch.randn(tokens, 20)
            layer(x, indices, wanted := y.clone(), offset)
            function(x, indices, y, offset)
            assert same_bits(y, wanted)
    assert len(log.graphs) == 1
    with raises("indices < N"):
        function(x, indices + 3, y, offset)

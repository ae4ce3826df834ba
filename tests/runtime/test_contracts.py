import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import ROOT, GraphLog, cli, compiled, raises, raises_before

ones = torch.ones
POSITIONS = torch.tensor([0, 1])

REFUSALS = [
    (
        "mul",
        (ones(2).half(), ones(2)),
        "mul: x must have dtype float32 or float64 (T) to match T[...], got float16[2]",
    ),
    ("mul", (ones(2), ones(2).double()), "mul: y must have dtype float32 to match T[...], got float64[2]"),
    ("mul", (ones(2), ones(2, 1)), "mul: y must have rank 1 to match T[...], got float32[2, 1]"),
    (
        "mul",
        (ones(2, 3), ones(2, 4)),
        "mul: y must have sizes [2, 3] from dimension 0 (...) to match T[...], got float32[2, 4]",
    ),
    ("moments", (ones(2, 3), 2), "x must have a dimension numbered dim = 2"),
    ("moments", (ones(2, 0),), "moments: N > 0 fails (N = 0)"),
    (
        "rotate",
        (POSITIONS, ones(2, 9), ones(2, 4), 4, ones(3, 2)),
        "query must have a multiple of 4 in dimension 1 (Hq * head_size)",
    ),
    ("rotate", (POSITIONS, ones(2), ones(2, 4), 4, ones(3, 2)), "query must have rank 3 or 2"),
    (
        "rotate",
        (POSITIONS, ones(2, 8), ones(2, 0), 4, ones(3, 2)),
        "rotate: Hq % Hkv == 0 divides by zero (Hq = 2, Hkv = 0)",
    ),
    (
        "rotate",
        (POSITIONS, ones(2, 8), ones(2, 4), 4, ones(3, 2).half()),
        "table must have dtype float32 (C)",
    ),
    (
        "pool",
        (ones(1, 4, 4), [2, 2], [1, 1], [0, 2], False),
        "0 <= padding <= kernel // 2 fails (padding = [0, 2], kernel = [2, 2])",
    ),
    ("pool", (ones(4, 4), [2, 2], [1, 1], [0, 0], False), "x must have rank 3 or more"),
    (
        "add3",
        (ones(2), ones(3), ones(1)),
        "has shapes that do not broadcast (a = float32[2], b = float32[3], c = float32[1])",
    ),
    ("restride", (ones(2, 3), [1, 1]), "out would overlap itself: sizes [2, 3], strides [1, 1]"),
    ("restride", (ones(2, 3), [1]), "out needs 2 strides, got [1]"),
    ("stack", ([ones(2), ones(3)],), "parts[1] must have size 2 in dimension 0 (N)"),
    ("stack", ([ones(2)], ones(3)), "stack: M == N fails (M = 3, N = 2)"),
    ("stack", ([ones(2)], None, 1), "stack: room >= 0 fails (room = -1)"),
    ("padded", (ones(0),), "padded: out would have a negative size: [-3]"),
]


def on_meta(value):
    return (
        [on_meta(item) for item in value]
        if isinstance(value, list)
        else value.to("meta")
        if isinstance(value, torch.Tensor)
        else value
    )


@pytest.mark.parametrize(("name", "arguments", "words"), REFUSALS, ids=[words for _, _, words in REFUSALS])
def test_a_refusal_has_the_same_words_eagerly_and_under_tracing(zoo, name, arguments, words):
    function = getattr(zoo, name)
    with raises(words) as eager:
        function(*arguments)
    with raises(str(eager.value)):
        function(*map(on_meta, arguments))
    with raises(str(eager.value), Exception):
        compiled(lambda *values: function(*values), "eager")(*arguments)


def test_elements_are_checked(zoo):
    with raises("rotate: 0 <= positions < P fails (positions = 3, P = 3, element = 1)"):
        zoo.rotate(torch.tensor([0, 9, 3])[::2], ones(2, 8), ones(2, 4), 4, ones(3, 2))


def test_strings_and_unpacked_lists(zoo):
    x = ones(2, 3, 6)
    zoo.sliced_(x, 2 * ones(1, 3, 2), ones(1, 3, 2), part=(1, 3))
    assert x[1, 2].tolist() == [1, 2, 2, 1, 1, 1]
    with raises('sliced_: mode == "interleave" fails (mode = "half")'):
        zoo.sliced_(x, x, x, mode="half")
    with raises("cos must have size 3 or 1 in dimension 1 (S)"):
        zoo.sliced_(x, ones(1, 2, 2), ones(1, 2, 2))


def test_a_clause_on_an_absent_optional_is_skipped(zoo):
    assert zoo.stack([ones(2), ones(2)]).shape == (2, 2)


INT64 = st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 9)


@given(INT64, INT64)
def test_integers_follow_python_or_refuse(zoo, a, b):
    fits = b != 0 and all(-(2**63) <= n < 2**63 for n in (a * b, a // b))
    if fits and a * b != 77:
        assert zoo.arithmetic(a, b) == (a // b, a % b, -(-a // b))
    else:
        with pytest.raises(RuntimeError, match="overflows 64 bits|divides by zero|!= 77"):
            zoo.arithmetic(a, b)


def test_promotion_is_pytorchs(zoo):
    names = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64"
    samples = [ones(shape, dtype=getattr(torch, name)) for name in names.split() for shape in ((), (1,))]
    for a, b in itertools.product(samples, repeat=2):
        assert zoo.add3(a, b, b).dtype == zoo.add3(*map(on_meta, (a, b, b))).dtype == torch.result_type(a, b)


def test_layouts(zoo):
    padded, transposed, image = ones(3, 9)[:, :4], ones(4, 3).T, ones(2, 3, 4, 5)
    assert zoo.strides_seen(padded, padded, image, transposed)[1:] == [4, 1, 9, 1, 60, 1, 15, 3, 1, 3]
    assert zoo.strides_seen(transposed, transposed, image, padded)[1:5] == [4, 1, 4, 1]


def test_a_kernel_sees_the_first_form(zoo):
    fused = ones(5, 20)[:, :8]
    assert zoo.views_seen(fused, 4, ones(7), torch.tensor(3.9)) == [230, 20, 4, 1, 0, 0, 1, 0, 0]
    assert zoo.views_seen(ones(5, 2, 4), 4, ones(5, 1, 7), ones(2, dtype=torch.int64), "down") == [
        211,
        8,
        4,
        1,
        7,
        0,
        1,
        0,
        1,
    ]
    with raises("cast must have sizes that broadcast to [5, 2]"):
        zoo.views_seen(fused, 4, ones(7), ones(3))


def test_result_layouts(zoo):
    image = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    for x in (image, image.contiguous()):
        real, fake = (zoo.pool(t, 2, 2, 0, False) for t in (x, on_meta(x)))
        assert real.stride() == fake.stride() == torch.nn.functional.max_pool2d(x, 2).stride()
    result = zoo.restride(torch.arange(6).view(2, 3), [1, 4], torch.float32)
    assert (
        result.stride() == (1, 4)
        and result.dtype == torch.float32
        and result.tolist() == [[0, 1, 2], [3, 4, 5]]
    )
    assert zoo.ones([2, 0], "cpu").shape == (2, 0) and zoo.ones([2], "meta").is_meta


def test_a_strided_written_tensor_is_copied_back(zoo):
    base = ones(3, 4)
    zoo.mul_(base[:, 1], torch.arange(3.0))
    assert base.T.tolist() == [[1, 1, 1], [0, 1, 2], [1, 1, 1], [1, 1, 1]]


def test_overlap(zoo):
    x = torch.arange(8.0)
    zoo.reverse_into(x, x)
    assert x.tolist() == list(range(7, -1, -1))
    fused = torch.arange(12.0).view(2, 6)
    zoo.mix_(fused[:, :2], fused[:, 2:4])
    assert fused[0].tolist() == [2, 4, 0, 3, 4, 5]
    with raises("mix_: x must not share memory with y, which is written"):
        zoo.mix_(x[:4], x[3:7])
    with raises("mul_: x is written, so its elements must not share memory"):
        zoo.mul_(ones(1).expand(2), ones(2))
    assert x.tolist() == list(range(7, -1, -1))


def test_prepare_sets_a_size_that_depends_on_data(zoo):
    x = torch.tensor([1.0, -1.0, 2.0])
    assert zoo.positives(x).tolist() == [1, 2]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compiled(lambda t: zoo.positives(t) + 1, "aot_eager")(x).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (
            lambda zoo, x: zoo.pool(x, 3, 2, 1, True),
            [(ones(2, 9, 12),), (ones(3, 10, 17),), (ones(4, 21, 8),)],
        ),
        (lambda zoo, a, b: zoo.add3(a, b, b), [(ones(2, 3), ones(3)), (ones(5, 4), ones(4))]),
        pytest.param(
            lambda zoo, x: zoo.padded(x),
            [(ones(8),), (ones(9),), (ones(16),), (ones(7),)],
            marks=raises_before("2.12"),
        ),
        (
            lambda zoo, p, q: zoo.rotate(p, q, q, 4, ones(9, 2))[0],
            [(POSITIONS, ones(2, 8)), (torch.arange(3), ones(3, 20))],
        ),
    ],
)
def test_a_contract_never_specialises_a_size(zoo, function, calls):
    log = GraphLog()
    traced = compiled(lambda *values: (function(zoo, *values), function(zoo, *values).shape), log)
    for arguments in calls:
        result, shape = traced(*arguments)
        assert result.shape == shape == function(zoo, *arguments).shape
    assert len(log.graphs) == 1


@pytest.mark.slow
def test_the_checker_can_satisfy_all_these_contracts(zoo):
    names = [
        "mul",
        "mul_",
        "square_",
        "mix_",
        "moments",
        "positives",
        "rotate",
        "sliced_",
        "pool",
        "add3",
        "stack",
        "twice_traced",
    ]
    assert (
        f"{len(names)} passed, 0 failed"
        in cli("check", ROOT / "tests/zoo", "--cases=12", *(f"--op={name}" for name in names)).stdout
    )


def test_a_list_from_a_let_lasts_into_the_results_and_the_kernel(project):
    project.edit(
        "ops.yaml",
        "x, return: float32[N]",
        "x: float32[N, V]\n      return: float32[*Shape]\n    let: {Shape: '(N, V)', Other: '(V + 7, N + 7)'}",
    )
    project.edit("kernel.c", "i < a->N", "i < fr_product(a->Shape)")
    assert project.load().scale(ones(2, 3)).tolist() == [[2] * 3] * 2


def test_a_size_of_1_does_not_broadcast_to_a_negative_one(project):
    project.edit("ops.yaml", "(Tensor x)", "(Tensor x, int n)")
    project.edit("ops.yaml", "x, return: float32[N]", "x: float32[n|1, N]\n      return: float32[N]")
    with raises("scale: x must have size -2 in dimension 0"):
        project.load().scale(ones(1, 3), -2)


def test_a_clause_with_a_message(project):
    project.edit(
        "ops.yaml",
        "    dispatch:",
        "    require: [{clause: N % 2 == 0, message: 'x must be 100%s \"even\"'}]\n    dispatch:",
    )
    for device in ("cpu", "meta"):
        with raises('scale: x must be 100%s "even" (N = 3)'):
            project.load().scale(ones(3, device=device))

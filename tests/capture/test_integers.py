"""Integers and booleans in a program, against stock, over the whole range of each dtype."""

import math

import pytest
import torch

import ferrule
from integer_cases import CASES
from model_support import is_one_program
from programs import Function
from support import raises

INEXACT = {"true division", "sizes", "a mean"}


def drawn(shape, dtype, is_small):
    limits = torch.iinfo(dtype)
    low, high = (max(limits.min, -3), 6) if is_small else (limits.min + 1, limits.max)
    return torch.randint(low, high, shape, dtype=dtype)


@pytest.mark.parametrize("name", CASES)
def test_each_function(name):
    for dtype in (torch.int64, torch.int32, torch.int8, torch.uint8):
        fast = ferrule.accelerate(Function(lambda self, x, y: CASES[name](x, y)))
        for shape, is_small in (((3, 5), True), ((4, 70), False), ((2, 9), False), ((1, 1), True)):
            x, y = (drawn(shape, dtype, is_small) for _ in range(2))
            torch.testing.assert_close(fast(x, y), CASES[name](x, y), rtol=1e-6 * (name in INEXACT), atol=0)
            assert is_one_program(fast)


def test_long_rows_with_any_strides(threads):
    threads(3)
    x, y = torch.randint(-99, 99, (2, 700, 300))
    for a, b in ((x, y), (x.T, y.T), (x[::2, 1:], y[:1, 1:].expand(350, -1))):
        assert torch.equal(ferrule.ops.combine_integers(a, b, "sub", torch.int8), (a - b).char())
        assert torch.equal(ferrule.ops.reduce_integers(a, "argmin", torch.int64), a.argmin(1, True))
        assert torch.equal(ferrule.ops.choose(a > 0, a, b), a.where(a > 0, b))
        assert torch.equal(ferrule.ops.cumulative_sum(a), a.cumsum(1))


def test_the_least_integer_over_minus_one_wraps():
    least, one = torch.tensor(-(2**63)), torch.tensor(-1)
    for function, wanted in (("floor_divide", least), ("trunc_divide", least), ("remainder", 0), ("fmod", 0)):
        assert ferrule.ops.combine_integers(least, one, function, torch.int64) == wanted


@pytest.mark.parametrize(
    ("function", "bad", "words", "kind"),
    [
        (lambda x, y: x // y, 0, "ZeroDivisionError", RuntimeError),
        (lambda x, y: x[y[0], y[0] * 0], -3, "out of bounds", IndexError),
        # The two together would still lie within the matrix.
        (lambda x, y: x[y[0] * 0, y[0]], 3, "out of bounds", IndexError),
        (lambda x, y: torch.nn.functional.one_hot(y, 2), 2, "smaller than num_classes", RuntimeError),
    ],
)
def test_a_bad_value_raises_what_stock_does(function, bad, words, kind):
    fast, x = (
        ferrule.accelerate(Function(lambda self, x, y: function(x, y))),
        torch.ones(2, 3, dtype=torch.long),
    )
    assert torch.equal(fast(x, x + 0), function(x, x)) and is_one_program(fast)
    with raises(words, kind):
        fast(x, x * bad)


def test_a_branch_on_data_is_checked_in_c_before_any_real_work():
    def branch(self, x, ids):
        y = self.layer(x)
        return y + 1 if (ids > 0).all() else y * 2 if torch.equal(ids, -ids) else y * ids.max().item()

    fast = ferrule.accelerate(Function(branch, layer=torch.nn.Linear(4, 4)))
    x, cases = torch.randn(2, 4), [[1, 2], [0, 0], [0, 3], [0, 5]]
    for _ in range(2):
        for ids in map(torch.tensor, cases):
            with ferrule.profile() as profile:
                got = fast(x, ids)
            assert is_one_program(fast) and "check" in ferrule.describe(fast, listing=True)
            torch.testing.assert_close(got, branch(fast, x, ids))
    assert sum(row.calls for row in profile.rows if row.op.endswith("project")) == 1


@pytest.mark.parametrize(("buckets", "farthest"), [(16, 128), (32, 128), (64, 256), (128, 512), (160, 800)])
def test_buckets_of_relative_positions_are_stocks(buckets, farthest, tier):
    """Their edges lie where a logarithm is a whole number."""

    def bucket(self, distance):
        exact = buckets // 2
        scaled = torch.log(distance.float() / exact) / math.log(farthest / exact) * (buckets - exact)
        return scaled.long(), scaled.ceil()

    fast, distances = ferrule.accelerate(Function(bucket)), torch.arange(buckets // 2, 9000)
    torch.testing.assert_close(fast(distances), bucket(None, distances), rtol=0, atol=0)
    assert is_one_program(fast)


def test_a_search_for_a_number_is_checked_in_c():
    fast = ferrule.accelerate(Function(lambda self, ids: ids + 1 if 7 in ids[:, [-1, 0]] else ids * 2))
    for _ in range(2):
        assert fast(torch.tensor([[1, 7, 2], [3, 4, 5]])).tolist() == [
            [2, 14, 4],
            [6, 8, 10],
        ] and is_one_program(fast)
        assert fast(torch.tensor([[1, 2], [3, 7]])).tolist() == [[2, 3], [4, 8]] and is_one_program(fast)


@pytest.mark.filterwarnings("ignore:Ferrule's program gave another result")
@pytest.mark.parametrize("factor", [2**40, 2**80])
def test_arithmetic_on_sizes_is_exact_past_64_bits(factor):
    fast = ferrule.accelerate(Function(lambda _, x: x[:1] * (x.shape[0] * factor % 7)))
    for length in (3, 3, 5, 2**23 + 1):
        assert fast(torch.ones(1).expand(length)).item() == length * factor % 7

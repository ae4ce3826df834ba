"""A step is bound once for each set of sizes, and its plan with it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ferrule
from model_support import is_one_program
from programs import Function
from support import ROOT, raises


@pytest.fixture(scope="module")
def planned():
    return ferrule.load(ROOT / "tests/planned")


def test_a_plain_call_plans_each_time_with_no_data(planned):
    (sums, first), (_, second) = (planned.ramp(torch.ones(2, 3), 4) for _ in range(2))
    assert sums.tolist() == [[5, 6, 7]] * 2 and second == first + 1 > 1
    with raises("ramp: start must not be negative, got -1"):
        planned.ramp(sums, -1)


def test_only_what_has_changed_is_planned_again(planned, threads):
    fast = ferrule.accelerate(
        Function(lambda self, x, y: (planned.ramp(x, 1)[0], planned.ramp(y[-2:], y.shape[0] // 10)[0]))
    )

    def plans(x_size, y_size):
        x, y = torch.randn(x_size), torch.randn(y_size, 4)
        before = planned.ramp(x, 0)[1]
        a, b = fast(x, y)
        assert torch.equal(a, x + (1 + torch.arange(x_size))) and is_one_program(fast)
        assert torch.equal(b, y[-2:] + (y_size // 10 + torch.arange(4)))
        return planned.ramp(x, 0)[1] - before - 1

    plans(3, 5)
    # Another offset needs no plan; another size or number does.
    assert [plans(*sizes) for sizes in ((3, 5), (3, 7), (4, 7), (4, 17), (5, 7), (5, 7))] == [
        0,
        0,
        1,
        1,
        2,
        0,
    ]
    threads(torch.get_num_threads() + 1)
    assert [plans(5, 7), plans(5, 7)] == [2, 0]


def test_a_change_of_tier_binds_again():
    fast = ferrule.accelerate(torch.nn.Linear(300, 40), weights="int4")
    x, before = torch.randn(20, 300), ferrule.cpu_tier()
    wanted = fast(x)
    try:
        for tier in ferrule.cpu_tiers():
            ferrule.set_cpu_tier(tier)
            with ferrule.profile():  # under which no step is bound
                unbound = fast(x)
            assert torch.equal(fast(x), unbound) and torch.allclose(unbound, wanted, atol=0.02)
    finally:
        ferrule.set_cpu_tier(before)


def test_each_type_of_argument_passes_through_an_image(planned):
    def call(self, x):
        return planned.every_type(
            x, [0.5, -2.0], [True, False, True], [x.shape[0], 7], "né", torch.half, [None, x[0]]
        )

    fast = ferrule.accelerate(Function(call))
    for x in (torch.randn(3), torch.randn(5), torch.randn(5)):
        torch.testing.assert_close(fast(x), x + (-1.5 + 2 + len(x) + 7 + 3 + 2 + x[0]))
        assert is_one_program(fast)


def test_threads_have_instances_of_their_own(planned):
    fast = ferrule.accelerate(Function(lambda self, x: planned.ramp(x.exp(), x.shape[1])[0].log()))
    inputs = [torch.randn(64, 100 + n % 7) for n in range(200)]
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        for x, got in zip(inputs, pool.map(fast, inputs), strict=True):
            torch.testing.assert_close(got, (x.exp() + x.shape[1] + torch.arange(x.shape[1])).log())
    assert is_one_program(fast)

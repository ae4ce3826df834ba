"""Code that reads a packed weight itself, and not through its layer."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import ferrule
from model_support import is_one_program, with_operators

pytestmark = pytest.mark.filterwarnings("error:Ferrule")


class Reads(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(64, 64).requires_grad_(False), function

    def forward(self, x):
        return self.function(self.layer.weight, x)


PRODUCTS = [
    lambda w, x: w @ x.transpose(1, 2),
    lambda w, x: x @ w.T,
    lambda w, x: functional.linear(x.float(), w.type(torch.float32), x[0, 0]),
]
OTHERS = [
    lambda w, x: x @ w,
    lambda w, x: x @ w[:5].T * w.shape[0],
    lambda w, x: x @ torch.cat([w.t(), w.data * 2], 1),
    lambda w, x: (w.T.clone().cumprod(0).mul_(2) + w.T)[0] + x,
]


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("function", PRODUCTS + OTHERS)
def test_it_is_part_of_the_program_and_follows_new_values(function, weights):
    fast = ferrule.accelerate(Reads(function), weights)
    for length in (3, 5, 4):
        x, values = torch.randn(2, length, 64), fast.layer.weight.clone()
        got, used = with_operators(fast, x)
        torch.testing.assert_close(got, function(values, x), rtol=1e-4, atol=1e-4)
        assert function is OTHERS[-1] or is_one_program(fast)
        if length == 5:
            assert weights or function not in PRODUCTS or "ferrule::embedding" not in used
            fast.load_state_dict(Reads(function).state_dict())


def test_a_view_that_is_returned_or_written_is_still_the_weights():
    fast, x = ferrule.accelerate(Reads(lambda w, x: w.T[1:])), torch.ones(1)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            fast(x).zero_()
    assert "returns a packed weight" in ferrule.describe(fast)
    fast = ferrule.accelerate(Reads(lambda w, x: w.T.add_(x)))
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            fast(x)


def test_gradients_reach_it_after_a_trace():
    stock, x = Reads(PRODUCTS[1]), torch.randn(2, 3, 64)
    fast = ferrule.accelerate(copy.deepcopy(stock))
    fast(x)
    assert is_one_program(fast)
    for model in (stock, fast):
        model.layer.weight.requires_grad_()
        model(x).sum().backward()
    torch.testing.assert_close(fast.layer.weight.grad, stock.layer.weight.grad)

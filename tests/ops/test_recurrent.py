"""A sequence's bits depend on neither its pieces nor its batch. tests/c and `ferrule check` judge the values."""

import pytest
import torch

from ferrule import ops
from support import raises

BATCH, LENGTH = 3, 37


def tokens(*sizes):
    return torch.randn(BATCH, LENGTH, *sizes)


def convolution():
    weight, bias = torch.randn(70, 4), torch.randn(70)
    return lambda x, state: ops.causal_conv1d(x, weight, bias, state, True), [tokens(70)]


def delta_rule(gates):
    given = [tokens(2, 20), tokens(2, 20), tokens(4, 70), -tokens(4, gates).abs(), tokens(4).sigmoid()]
    return lambda *own: ops.gated_delta_rule(*own, True), given


def scan(rates):
    rate, given = -torch.rand(6, rates), [tokens(150), tokens(6).abs(), tokens(2, 20), tokens(2, 20)]
    return lambda x, step, *rest: ops.selective_scan(x, step, rate, *rest), given


@pytest.mark.parametrize("case", [[convolution], [delta_rule, 1], [delta_rule, 20], [scan, 1], [scan, 20]])
def test_pieces_and_batches_change_no_bit(tier, case):
    function, given = case[0](*case[1:])
    whole, last = function(*given, None)
    state, start = None, 0
    for length in (1, 0, 2, 33, 1):
        y, state = function(*(own[1:2, start : start + length] for own in given), state)
        assert torch.equal(y, whole[1:2, start : start + length])
        start += length
    assert torch.equal(state, last[1:2]) and whole.std() > 0.01


@pytest.mark.parametrize("name", ["causal_conv1d", "gated_delta_rule", "selective_scan"])
def test_packed_sequences_get_the_bits_of_whole_ones(tier, name, monkeypatch):
    function, given = {"c": convolution, "g": lambda: delta_rule(1), "s": lambda: scan(20)}[name[0]]()
    (whole, last), middle = function(*given, None), function(*(own[:, :30] for own in given), None)[1]
    pool, sequences = torch.cat([middle, torch.zeros_like(middle)]), torch.tensor([0] * 7 + [1] * LENGTH)
    targets = torch.tensor([-1] * 6 + [3] + [-1] * 29 + [4] + [-1] * 6 + [5])
    links, packed = (pool, sequences, torch.tensor([2, -1]), targets), getattr(ops, f"packed_{name}")

    def in_pool(*arguments):
        at = next(i for i, own in enumerate(arguments) if own is None)
        return packed(*arguments[:at], *links, *arguments[at + 1 :])

    monkeypatch.setattr(ops, name, in_pool)
    y = function(*(torch.cat([own[2, 30:], own[1]])[None] for own in given), None)
    assert torch.equal(y[0], torch.cat([whole[2, 30:], whole[1]]))
    assert torch.equal(pool, torch.stack([*middle, last[2], middle[1], last[1]]))


def test_a_convolution_is_pytorchs(tier):
    x, weight = tokens(70), torch.randn(70, 4)
    wanted = torch.conv1d(x.double().mT, weight.double()[:, None], padding=3, groups=70)[..., :LENGTH].mT
    torch.testing.assert_close(ops.causal_conv1d(x, weight)[0], wanted.float())


def test_sizes_that_do_not_fit_are_refused():
    with raises("W <= 16"):
        ops.causal_conv1d(tokens(2), torch.ones(2, 17))
    with raises("G in (1, K)"):
        ops.gated_delta_rule(tokens(1, 4), tokens(1, 4), tokens(1, 4), tokens(1, 2), tokens(1))
    with raises("C % H == 0"):
        ops.selective_scan(tokens(5), tokens(2), torch.ones(2, 1), tokens(1, 4), tokens(1, 4))

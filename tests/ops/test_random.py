import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ferrule import ops
from support import compiled, raises

CPU = torch.device("cpu")
INT64 = st.integers(-(2**63), 2**63 - 1)


def philox(seed, index):
    c0, c1, c2, c3, k0, k1 = index, 0, 0, 0, seed % 2**32, 0
    for _ in range(10):
        (p_high, p_low), (q_high, q_low) = divmod(0xD2511F53 * c0, 2**32), divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = q_high ^ c1 ^ k0, q_low, p_high ^ c3 ^ k1, p_low
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0 + (c1 << 32)


def test_seeds_follow_manual_seed_and_advance_once():
    wanted = [900450186894289455, 3969543146641149120]
    assert ops.seeds(2, CPU).tolist() == wanted
    after = ops.seed(CPU)
    torch.manual_seed(0)
    assert [ops.seed(CPU).tolist() for _ in range(3)] == [*wanted, after.item()]
    assert after.shape == () and ops.seeds(0, CPU).shape == (0,)


def test_lookup_seed_copies():
    seeds = torch.arange(6)[::2]
    assert [ops.lookup_seed(seeds, i).tolist() for i in range(-3, 3)] == [0, 2, 4, 0, 2, 4]
    ops.lookup_seed(seeds, 0).fill_(9)
    assert seeds[0] == 0
    for index in (-4, 3):
        with raises("lookup_seed: -N <= index < N fails"):
            ops.lookup_seed(seeds, index)


class Noise(torch.nn.Module):
    def forward(self, x):
        ops.seed(CPU)  # unused, but it still advances the generator
        first, second = (ops.random(x.shape, ops.seed(CPU), "rand") for _ in range(2))
        third, fourth = (ops.randint(0, 99, x.shape, ops.lookup_seed(ops.seeds(2, CPU), 1)) for _ in range(2))
        return x * second - first + (third - fourth)


@pytest.mark.parametrize("form", ["inference", "training", "export"])
def test_tracing_never_merges_folds_or_reorders_seeds(form):
    x = torch.ones(9, requires_grad=form == "training")
    traced = (
        torch.export.export(Noise(), (x,)).run_decompositions().module()
        if form == "export"
        else compiled(Noise())
    )
    results = []
    for function in (traced, Noise()):
        torch.manual_seed(5)
        outputs = [function(x), function(x)]
        results.append([*outputs, *(torch.autograd.grad(outputs[0].sum(), x) if x.requires_grad else ())])
    assert not torch.equal(*results[0][:2])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("seed", "index", "uniform", "normal", "integer"),
    [
        (0, 0, 0.798092902, 0.123988509, 4),
        (42, 0, 0.225919753, 0.66061312, 4),
        (42, 1, 0.975437224, -1.54271257, -2),
        (42, 2, 0.651733577, -0.590462387, 7),
    ],
)
def test_known_values(tier, seed, index, uniform, normal, integer):
    seed = torch.tensor(seed)
    assert ops.random([3], seed, "rand")[index] == torch.tensor(uniform)
    assert ops.random([3], seed, "randn")[index].item() == pytest.approx(normal, abs=3e-6)
    assert ops.randint(-5, 10, [3], seed)[index] == integer


@pytest.fixture(scope="module")
def from_inductor():
    from torch._inductor import inductor_prims as prims

    def draw(seeds):
        seed, size = prims.lookup_seed(seeds, 1), [101, 1001]
        return (
            prims.random(size, seed, "rand"),
            prims.random(size, seed, "randn"),
            prims.randint(-7, 10**11, size, seed),
        )

    seeds = torch.tensor([0, -(2**40) - 12345])
    return seeds[1], compiled(draw, dynamic=False)(seeds)


@pytest.mark.parametrize("count", [1, 3])
def test_streams_equal_inductors(from_inductor, tier, threads, count):
    seed, (uniform, normal, integers) = from_inductor
    threads(count)
    assert torch.equal(ops.random(uniform.shape, seed, "rand"), uniform)
    torch.testing.assert_close(ops.random(normal.shape, seed, "randn"), normal, rtol=0, atol=3e-6)
    assert torch.equal(ops.randint(-7, 10**11, integers.shape, seed), integers)


@given(INT64, st.lists(INT64, min_size=2, max_size=2, unique=True), st.lists(st.integers(0, 4), max_size=3))
def test_randint_over_any_range(seed, ends, size):
    low, high = sorted(ends)
    got = ops.randint(low, high, size, torch.tensor(seed))
    assert list(got.shape) == size
    assert got.flatten().tolist() == [low + philox(seed, i) % (high - low) for i in range(math.prod(size))]


def test_uniform_values_never_reach_one():
    values = ops.random([1 << 26], torch.tensor(1), "rand")
    assert values.min() >= 0 and values.max() == 1 - 2**-24


def test_refusals():
    seed = torch.tensor(1)
    with raises('mode in ("rand", "randn") fails'):
        ops.random([2], seed, "zeros")
    with raises("low < high fails"):
        ops.randint(3, 3, [2], seed)
    with raises("size >= 0 fails"):
        ops.random([-1], seed, "rand")
    with raises("count >= 0 fails"):
        ops.seeds(-1, CPU)


def test_opcheck():
    seed, native = torch.tensor(3), torch.ops.ferrule
    torch.library.opcheck(native.random.default, ([3, 5], seed, "randn"))
    torch.library.opcheck(native.randint.default, (2, 9, [3, 5], seed))
    torch.library.opcheck(native.lookup_seed.default, (torch.arange(4), -2))

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import ferrule
from support import raises

ops = ferrule.ops
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
WEIGHTS = [*FLOATS, torch.int8]
ROUNDING = {torch.float32: 0, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def weight_of(outputs, inputs, dtype):
    """Packed, and the float64 values that it stands for."""
    packed = ops.pack_weight(torch.randn(outputs, inputs) / max(inputs, 1) ** 0.5, dtype)
    return packed, unpack(packed, outputs, inputs).double()


def unpack(packed, outputs, inputs):
    return ops.embedding(torch.arange(outputs), packed, outputs, inputs, torch.float32)


def norm(x, weight, eps=1e-6):
    return functional.rms_norm(x.double(), x.shape[-1:], weight.double(), eps)


def assert_near(got, wanted, weights):
    atol = 3e-4 if weights == torch.int8 else 1e-5
    torch.testing.assert_close(got.double(), wanted, rtol=1e-5 + ROUNDING[got.dtype], atol=atol)


@pytest.mark.parametrize("weights", WEIGHTS, ids=str)
def test_every_number_of_rows_and_each_alone_gives_the_same_bits(tier, threads, weights):
    packed, exact = weight_of(203, 1100, weights)
    x, bias = torch.randn(600, 1100), torch.randn(203)
    everything = ops.linear(x, packed, 203, bias)
    assert_near(everything, x.double() @ exact.T + bias, weights)
    for count in (*range(1, 20), 49, 64):
        threads((1, 2, 7)[count % 3])
        assert torch.equal(ops.linear(x[:count], packed, 203, bias), everything[:count])


@given(st.data())
def test_linear_with_any_options(data):
    rows, inputs, outputs = (data.draw(st.integers(0, most)) for most in (20, 140, 150))
    dtype, weights = data.draw(st.sampled_from(FLOATS)), data.draw(st.sampled_from(WEIGHTS))
    packed, exact = weight_of(outputs, inputs, weights)
    x = torch.randn(inputs, rows).to(dtype).T
    bias, scale, residual = (
        torch.randn(shape).to(dtype) if data.draw(st.booleans()) else None
        for shape in (outputs, inputs, (rows, outputs))
    )
    wanted = (x.double() if scale is None else norm(x, scale)) @ exact.T
    wanted = sum((term for term in (bias, residual) if term is not None), wanted)
    assert_near(ops.linear(x, packed, outputs, bias, norm_weight=scale, residual=residual), wanted, weights)


@pytest.mark.parametrize("weights", WEIGHTS, ids=str)
@pytest.mark.parametrize("rows", [1, 9, 530])
def test_the_gated_form(tier, weights, rows):
    (gate, g), (up, u) = (weight_of(150, 70, weights) for _ in range(2))
    x, scale, biases = torch.randn(rows, 70), torch.rand(70), torch.randn(2, 150) / 4
    inner = functional.silu(norm(x, scale) @ g.T + biases[0]) * (norm(x, scale) @ u.T + biases[1])
    assert_near(ops.gated_linear(x, gate, up, 150, *biases, norm_weight=scale), inner, weights)


@pytest.mark.parametrize(("rows", "inputs"), [(280, 4100), (20, 40000)])
def test_inputs_that_outgrow_the_cache_give_the_same_bits(tier, threads, rows, inputs):
    threads(2)
    (packed, exact), x = weight_of(603, inputs, torch.float32), torch.randn(rows, inputs)
    got = ops.linear(x, packed, 603)
    assert_near(got, x.double() @ exact.T, torch.float32)
    assert torch.equal(got[-7:], ops.linear(x[-7:], packed, 603))


def test_silu_at_the_extremes(tier):
    one, x = ops.pack_weight(torch.ones(1, 1)), torch.tensor([[-200.0], [-90], [0], [90], [200]])
    torch.testing.assert_close(ops.gated_linear(x, one, one, 1), functional.silu(x) * x)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_packing_floats_loses_nothing(tier, dtype):
    weight, ids = torch.randn(37, 45).to(dtype), torch.randint(37, (2, 9), dtype=torch.int32)
    packed = ops.pack_weight(weight)
    assert torch.equal(packed[2, :, :5], weight[32:].T) and not packed[2, :, 5:].any()
    assert torch.equal(ops.embedding(ids, packed, 37, 45), weight[ids])
    assert torch.equal(ops.pack_weight(weight.float(), dtype), packed)


def test_the_stored_int8_layout(tier):
    weight = torch.zeros(2, 33)
    weight[1, :32], weight[1, 0], weight[0, 32] = torch.arange(32) / 4, -32, 256
    packed = ops.pack_weight(weight, torch.int8)
    assert packed.shape == (1, 2 * 34 + 31, 16)
    first, second = packed.flatten()[:544], packed.flatten()[544:1088]
    assert first[:512].view(torch.uint8).view(8, 16, 4)[:, 1].T.flatten().tolist() == [0, *range(129, 160)]
    assert first[512:].view(torch.bfloat16)[:2].tolist() == [0, 0.25]
    assert (second[0], second[512:].view(torch.bfloat16)[0]) == (0, -2)


@pytest.mark.parametrize("kind", ["normal", "heavy", "uniform", "tiny"])
def test_int8_is_at_least_as_accurate_as_q8_0(kind):
    normal = torch.randn(256, 512)
    weight = {
        "normal": normal / 50,
        "heavy": normal**5,
        "uniform": torch.rand(256, 512),
        "tiny": normal / 1e4,
    }[kind]
    groups = weight.view(-1, 32)
    step = groups.abs().amax(1, keepdim=True) / 127
    q8_0 = ((groups / step).round() * step.half()).view_as(weight)
    ours = unpack(ops.pack_weight(weight, torch.int8), 256, 512)
    assert (ours - weight).norm() <= (q8_0 - weight).norm()


@pytest.mark.parametrize("weights", WEIGHTS, ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_nan_or_infinity_reaches_its_own_row_or_column_only(tier, weights, poison):
    weight, x = torch.randn(20, 70), torch.randn(8, 70)
    weight[3, 69], x[5, 33] = poison, poison
    expected = torch.ones(8, 20, dtype=torch.bool)
    expected[5], expected[:, 3] = False, False
    assert torch.equal(ops.linear(x, ops.pack_weight(weight, weights), 20).isfinite(), expected)


@pytest.mark.parametrize("size", [0, 1e-25, 1e25])
def test_int8_at_any_magnitude(tier, size):
    packed, exact = weight_of(16, 64, torch.int8)
    x = torch.randn(3, 64)
    assert_near(ops.linear(x * size, packed, 16) / (size or 1), x.double() @ exact.T * bool(size), torch.int8)


def test_the_largest_integer_sums_do_not_overflow(tier):
    packed = ops.pack_weight(torch.ones(16, 64), torch.int8)
    assert ops.linear(torch.tensor([[1.0], [-1]]).expand(2, 64), packed, 16)[:, 0].tolist() == pytest.approx(
        [64, -64]
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rms_norm(tier, dtype):
    x, weight = (torch.randn(3, 50, 301) * 100).to(dtype)[..., :299], torch.randn(299).to(dtype)
    assert_near(ops.rms_norm(x, weight, 0.5), norm(x, weight, 0.5), dtype)


def test_the_gradient_of_the_input():
    (packed, exact), x = weight_of(20, 40, torch.int8), torch.randn(3, 40, requires_grad=True)
    ops.linear(x, packed, 20).sum().backward()
    torch.testing.assert_close(x.grad, exact.sum(0).float().expand(3, 40))


@pytest.mark.parametrize("weights", WEIGHTS, ids=str)
def test_a_weight_of_another_shape_is_refused(weights):
    packed, _ = weight_of(20, 40, weights)
    for inputs, outputs in ((39, 20), (41, 20), (64, 20), (40, 16), (40, 33)):
        with raises("linear: weight"):
            ops.linear(torch.ones(inputs), packed, outputs)
    with raises("linear: weight"):
        ops.linear(torch.ones(40), torch.ones(20, 40), 20)
    with raises("0 <= ids < num_embeddings"):
        ops.embedding(torch.tensor([20]), packed, 20, 40)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_float_stays_finite_as_int8(tier, dtype, sign):
    weight = (torch.rand(64, 32) * torch.finfo(dtype).max).to(dtype)
    weight[:, 0] = sign * torch.finfo(dtype).max
    packed = ops.pack_weight(weight, torch.int8)
    restored = ops.embedding(torch.arange(64), packed, 64, 32, dtype)
    torch.testing.assert_close(restored.double(), weight.double(), rtol=0, atol=torch.finfo(dtype).max / 100)
    for rows in (1, 40):
        x = torch.eye(32, dtype=dtype)[:1].repeat(rows, 1) / 2
        torch.testing.assert_close(
            ops.linear(x, packed, 64).double(), x.double() @ weight.double().T, rtol=0.02, atol=0
        )


def test_a_norm_of_a_row_whose_squares_overflow(tier):
    x, weight = torch.randn(2, 40) * 1e30, torch.randn(40)
    torch.testing.assert_close(
        ops.rms_norm(x, weight, 1e-6), functional.rms_norm(x.double(), [40], weight.double()).float()
    )


@pytest.mark.skipif("avx512_bf16" not in ferrule.cpu_tiers(), reason="needs AVX-512 BF16")
@pytest.mark.parametrize(
    "shape", [(1, 1, 5), (3, 33, 70), (7, 64, 16), (50, 1001, 130), (300, 31, 64)], ids=str
)
def test_the_bfloat16_instruction_changes_no_bit(shape):
    rows, inputs, outputs = shape
    x, packed = torch.randn(rows, inputs).bfloat16(), ops.pack_weight(torch.randn(outputs, inputs).bfloat16())
    before, results = ferrule.cpu_tier(), []
    for name in ("avx512_vnni", "avx512_bf16", before):
        ferrule.set_cpu_tier(name)
        results.append(ops.linear(x, packed, outputs))
    assert torch.equal(results[0], results[1])

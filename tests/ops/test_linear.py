import copy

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
def test_the_gated_forms(tier, weights, rows):
    (gate, g), (up, u), (down, d) = (
        weight_of(*shape, weights) for shape in ((150, 70), (150, 70), (70, 150))
    )
    x, scale, biases = torch.randn(rows, 70), torch.rand(70), [torch.randn(n) / 4 for n in (150, 150, 70)]
    inner = functional.silu(norm(x, scale) @ g.T + biases[0]) * (norm(x, scale) @ u.T + biases[1])
    assert_near(ops.gated_linear(x, gate, up, 150, *biases[:2], norm_weight=scale), inner, weights)
    named = dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True))
    for residual in (True, False):
        got = ops.mlp_block(x, 150, scale, gate, up, down, **named, residual=residual)
        assert_near(got, inner @ d.T + biases[2] + x * residual, weights)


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


@pytest.mark.parametrize("weights", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("cache", WEIGHTS, ids=str)
@pytest.mark.parametrize("count", [1, 21])
def test_the_attention_block(tier, weights, cache, count):
    heads, kv_heads, width, at = 6, 2, 22, 30
    end, shapes = (
        at + count,
        [(heads * width, 50), (kv_heads * width, 50), (kv_heads * width, 50), (50, heads * width)],
    )
    packed, exact = zip(*(weight_of(*shape, weights) for shape in shapes), strict=True)
    biases = {f"{name}_bias": torch.randn(shape[0]) for name, shape in zip("qkvo", shapes, strict=True)}
    x, scale, q_scale, k_scale = (
        torch.randn(2, count, 50),
        torch.rand(50),
        torch.rand(width),
        torch.rand(width),
    )
    angles = torch.randn(2, count, width // 2).repeat(1, 1, 2)
    starts, mask, old = torch.tensor([0, 25]), torch.rand(2, 60) < 0.8, torch.randn(2, 2, 60, kv_heads, width)
    mask[:, at:] = True
    caches, extra = old.to(cache), {}
    if cache == torch.int8:
        caches, zeros, steps = ops.quantize_per_token(old)
        extra = {"zero_points": zeros[..., 0], "scales": steps[..., 0]}
    before = caches.clone()
    got = ops.attention_block(
        x, angles.cos(), angles.sin(), *caches, at, heads, scale, *packed, **biases, **extra,
        q_norm_weight=q_scale, k_norm_weight=k_scale, window=20, starts=starts, mask=mask,
    )  # fmt: skip

    def rotated(t):
        turned = torch.complex(*t.chunk(2, -1)) * torch.exp(1j * angles[:, :, None, : width // 2].double())
        return torch.cat([turned.real, turned.imag], -1)

    q, k, v = (
        (norm(x, scale) @ w.T + bias).unflatten(-1, (-1, width))
        for w, bias in zip(exact[:3], biases.values(), strict=False)
    )
    q, k = rotated(norm(q, q_scale)), rotated(norm(k, k_scale))
    held = caches.double()
    if cache == torch.int8:
        held = (held - zeros) * steps
    step = steps[:, :, at:end].max().item() if extra else 0
    torch.testing.assert_close(
        held[:, :, at:end], torch.stack([k, v]), rtol=ROUNDING.get(cache, 0) + 1e-5, atol=step + 3e-4
    )
    assert torch.equal(caches[:, :, :at], before[:, :, :at]) and torch.equal(
        caches[:, :, end:], before[:, :, end:]
    )
    row, position = torch.arange(60), torch.arange(at, end)[:, None]
    attended = (row <= position) & (row > position - 20) & (mask & (row >= starts[:, None]))[:, None]
    out = functional.scaled_dot_product_attention(
        q.transpose(1, 2), *held.transpose(2, 3), attended[:, None], enable_gqa=True
    )
    wanted = out.transpose(1, 2).flatten(2) @ exact[3].T + biases["o_bias"] + x
    # With an int8 cache the queries are rounded to 8 bits too.
    torch.testing.assert_close(got.double(), wanted, rtol=1e-5, atol=1e-2 if extra else 3e-4)


def three_layers(count, dtype=torch.float32, weights=torch.float32, cache=torch.float32):
    """The arguments of decoder_layers, for 6 and 2 heads of 22, a width of 50 and an MLP of 70."""

    def packed(*shapes):
        return [[weight_of(*shape, weights)[0] for _ in range(3)] for shape in shapes]

    def vectors(size):
        return list(torch.randn(3, size).to(dtype))

    return [
        torch.randn(2, count, 50).to(dtype), *torch.rand(2, 1, count, 22),
        *map(list, torch.randn(2, 3, 2, 60, 2, 22).to(cache)), 30, 6, 70,
        vectors(50), *packed((132, 50), (44, 50), (44, 50), (50, 132)),
        vectors(50), *packed((70, 50), (70, 50), (50, 70)),
    ], {
        "q_biases": vectors(132), "k_biases": vectors(44), "v_biases": vectors(44),
        "q_norms": vectors(22), "k_norms": vectors(22),
    }  # fmt: skip


@pytest.mark.parametrize("weights", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("count", [1, 21])
def test_layers_in_one_call_give_the_bits_of_their_blocks(tier, weights, dtype, count):
    arguments, lists = three_layers(count, dtype, weights, torch.float16)
    options = {"window": 20, "scale": 0.3, "starts": torch.tensor([0, 25]), "mask": torch.rand(2, 60) < 0.8}
    x, cos, sin, keys, values = copy.deepcopy(arguments[:5])
    got = ops.decoder_layers(*arguments, **lists, **options, eps=0.1)
    names = ["q_bias", "k_bias", "v_bias", "q_norm_weight", "k_norm_weight"]
    for i in range(3):
        own = [tensors[i] for tensors in arguments[8:]]
        more = {name: tensors[i] for name, tensors in zip(names, lists.values(), strict=True)}
        x = ops.attention_block(x, cos, sin, keys[i], values[i], 30, 6, *own[:5], **more, **options, eps=0.1)
        x = ops.mlp_block(x, 70, *own[5:], eps=0.1)
    assert torch.equal(got, x) and all(map(torch.equal, arguments[3] + arguments[4], keys + values))


def test_layers_that_do_not_match_are_refused_before_any_is_run():
    arguments, lists = three_layers(1)
    keys, before = arguments[3], copy.deepcopy(arguments[3])

    def call_with(index, value):
        ops.decoder_layers(*arguments[:index], value, *arguments[index + 1 :])

    for index in (3, 4, *range(8, 17)):
        with raises("Layers"):
            call_with(index, arguments[index][:2])
        with raises("s[2]"):
            call_with(index, [*arguments[index][:2], arguments[index][2][1:]])
    for name in lists:
        with raises(f"len({name}) == Layers"):
            ops.decoder_layers(*arguments, **{name: lists[name][:2]})
    with raises("key_caches[0] must not share memory with key_caches[2]"):
        call_with(3, [*keys[:2], keys[0]])
    with raises("decoder_layers: "):
        ops.decoder_layers(*([] if isinstance(value, list) else value for value in arguments))
    assert all(map(torch.equal, keys, before))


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

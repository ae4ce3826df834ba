"""The named formats, against float64 arithmetic that knows nothing of the kernels."""

import hashlib
import runpy
from pathlib import Path

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from ferrule import ops
from ferrule.models.weights.formats import OF_GGUF

REFERENCES = runpy.run_path(str(Path(__file__).parents[2] / "ops/linear/quantized.py"))
INT8, INT4, G32, G128 = FORMATS = (
    "rotated_int8_v1",
    "rotated_int4_v1",
    "affine_int4_g32_v1",
    "affine_int4_g128_v1",
)
each_format = pytest.mark.parametrize("format", FORMATS)
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)]).double() / 8


def unpack(packed, shape, format, scales=None):
    return ops.quantized_embedding(torch.arange(shape[0]), packed, *shape, format, scales).double()


def unrotated(x):
    return (x.double().unflatten(-1, (-1, 64)) @ HADAMARD).flatten(-2).float()


def relative(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(
    ("format", "bits", "error"),
    [(INT8, 8.125, 0.008), (INT4, 4.25, 0.085), (G32, 6, 0.08), (G128, 4.5, 0.103)],
)
def test_size_and_error(format, bits, error):
    weight = torch.randn(64, 1024)
    packed = ops.quantize_weight(weight, format)
    assert packed.nbytes * 8 == bits * weight.numel()
    assert relative(unpack(packed, weight.shape, format), weight) < error


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    format=st.sampled_from(FORMATS),
    rows=st.sampled_from([1, 2, 5, 7, 18, 41, 70]),
    inputs=st.integers(1, 700) | st.sampled_from([64, 256, 512, 4200]),
    outputs=st.integers(1, 150),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    scaled=st.booleans(),
)
def test_any_shape_is_near_float64_on_every_tier(format, rows, inputs, outputs, dtype, scaled):
    torch.manual_seed(inputs)
    x, weight, bias = (
        torch.randn(rows, inputs).to(dtype),
        torch.randn(outputs, inputs),
        torch.randn(outputs).to(dtype),
    )
    scales = torch.rand(inputs) + 0.5 if scaled else None
    try:
        for tier in ferrule.cpu_tiers():
            ferrule.set_cpu_tier(tier)
            packed = ops.quantize_weight(weight, format, scales)
            held = unpack(packed, weight.shape, format, scales)
            wanted = x.double() @ held.T + bias.double()
            sizes = x.double().norm(dim=1, keepdim=True) * held.norm(dim=1) / min(inputs, 64) ** 0.5
            got = ops.quantized_linear(x, packed, outputs, format, scales, bias)
            assert ((got - wanted).abs() <= 0.1 * sizes + torch.finfo(dtype).eps * wanted.abs()).all(), tier
    finally:
        ferrule.set_cpu_tier(None)


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("format", [INT8, INT4])
def test_rotated_sums_are_exact_at_the_extremes(tier, format, rows):
    """Whole spans of the largest levels, against the largest pairs of inputs that there can be."""
    signs = torch.tensor([[1, 1], [-1, -1], [1, -1], [-1, 1]]).repeat(1, 256)
    levels = (
        torch.cat([signs * 127, signs[:2] * 0 + torch.tensor([[127], [-127]])]) if format == INT8 else None
    )
    if format == INT4:
        levels = torch.cat([signs.where(signs < 0, 7 / 8), -torch.ones(1, 512)]) * 128
        levels[0, ::32] = -128
    pairs = torch.tensor([[127, 0], [0, -127], [64, 63], [-64, -63], [127, -127]]).repeat(8, 256)[:rows]
    packed = ops.quantize_weight(unrotated(levels), format)
    assert torch.equal(unrotated(unpack(packed, levels.shape, format)), levels.float())
    got = ops.quantized_linear(unrotated(pairs), packed, len(levels), format)
    assert torch.equal(got.double(), pairs.double() @ levels.double().T)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("format", "group"), [(G32, 32), (G128, 128)])
def test_affine_sums_are_exact_at_the_extremes(tier, format, group, rows):
    levels = torch.tensor([[15, 15], [0, 0], [15, 0], [0, 15]], dtype=torch.uint8).repeat(1, 128)
    x = torch.tensor([[127.0, 127], [-127, -127], [127, -127], [-127, 127]]).repeat(10, 128)[:rows]
    ones = torch.ones(4, 256 // group)
    got = ops.quantized_linear(x, ops.pack_levels(levels, ones, -8 * ones, format), 4, format)
    assert torch.equal(got, x @ (levels.float() - 8).T)


@pytest.mark.parametrize(("format", "group"), [(G32, 32), (G128, 128)])
def test_others_levels_are_held_unchanged(tier, format, group):
    """Scales and minimums as Q4_K makes them: 6-bit integers under a float16."""
    levels, groups = torch.randint(16, (37, 300), dtype=torch.uint8), -(-300 // group)
    scales, minimums = torch.randint(64, (2, 37, groups)) * torch.randn(2, 37, 1).half().float()
    wanted = (
        scales.repeat_interleave(group, 1)[:, :300] * levels + minimums.repeat_interleave(group, 1)[:, :300]
    )
    packed = ops.pack_levels(levels, scales, minimums, format)
    assert torch.equal(unpack(packed, levels.shape, format), wanted.double())


@each_format
def test_a_row_depends_on_neither_the_batch_nor_the_threads(tier, format):
    x, scales = torch.randn(600, 1100), torch.rand(1100) + 0.5
    packed, threads = ops.quantize_weight(torch.randn(70, 1100), format, scales), torch.get_num_threads()
    whole = ops.quantized_linear(x, packed, 70, format, scales)
    try:
        for count, some in [(1, 1), (1, 3), (2, 2), (6, 1), (7, 3), (17, 2), (18, 1), (100, 3)]:
            torch.set_num_threads(some)
            assert torch.equal(ops.quantized_linear(x[-count:], packed, 70, format, scales), whole[-count:])
    finally:
        torch.set_num_threads(threads)


@each_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("rows", [3, 30])
def test_nan_and_infinity_stay_visible_and_in_place(tier, format, bad, rows):
    x, weight = torch.randn(rows, 300), torch.randn(20, 300)
    clean = ops.quantized_linear(x, ops.quantize_weight(weight, format), 20, format)
    x[1, 299], weight[17, 3] = bad, bad
    got = ops.quantized_linear(x, ops.quantize_weight(weight, format), 20, format)
    clean[1], clean[:, 17] = torch.nan, torch.nan
    torch.testing.assert_close(got, clean, rtol=0, atol=0, equal_nan=True)


@each_format
@pytest.mark.parametrize("size", [0, 1e-18, 1e18])
def test_any_magnitude(tier, format, size):
    x, weight = torch.randn(3, 128), torch.randn(20, 128)
    wanted = ops.quantized_linear(x, ops.quantize_weight(weight, format), 20, format) * size
    for rows, matrix in [(x * size, weight), (x, weight * size)]:
        got = ops.quantized_linear(rows, ops.quantize_weight(matrix, format), 20, format)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0.5 * size)


def test_scales_and_rotation_tame_an_outlying_input():
    x, weight = torch.randn(8, 256), torch.randn(64, 256)
    x[:, 5] *= 100
    scales = x.square().mean(0) ** -0.25
    plain, scaled = (
        relative(ops.quantized_linear(x, ops.quantize_weight(weight, INT4, s), 64, INT4, s), x @ weight.T)
        for s in (None, scales)
    )
    assert scaled < plain / 2


@each_format
def test_experts_are_their_own_layers(tier, format):
    scales, x, experts = torch.rand(4, 100) + 0.5, torch.randn(40, 1, 100), torch.randint(4, (40, 2))
    weights = torch.stack([ops.quantize_weight(torch.randn(24, 100), format, own) for own in scales])
    each = torch.stack(
        [ops.quantized_linear(x[:, 0], w, 24, format, s) for w, s in zip(weights, scales, strict=True)], 1
    )
    got = ops.grouped_linear(x, weights, 24, experts, None, None, format, scales)
    assert torch.equal(got, each[torch.arange(40)[:, None], experts])


@pytest.mark.parametrize(
    ("format", "digest"),
    [
        (INT8, "a3e134aaa074b143"),
        (INT4, "e68240fd06a40d2f"),
        (G32, "bb5fb591c0502a29"),
        (G128, "e5efecfe10b05538"),
    ],
)
def test_the_stored_bytes_never_change(tier, format, digest):
    weight = ((torch.arange(20 * 300) ** 2 * 37 % 1009 - 504) / 128).view(20, 300)
    packed = ops.quantize_weight(weight, format, (torch.arange(300) % 7 + 1) / 4)
    assert hashlib.sha256(bytes(packed.flatten().tolist())).hexdigest()[:16] == digest


def test_bad_arguments_are_named():
    weight, x = torch.randn(20, 100), torch.randn(2, 100)
    packed = ops.quantize_weight(weight, INT4)
    for call, message in [
        (
            lambda: ops.quantized_linear(x, packed, 20, INT8),
            "quantized_linear: weight must be uint8 with a depth of 132.*got uint8 with a depth of 72",
        ),
        (lambda: ops.quantized_linear(x[:, :64], packed, 20, INT4), "packs 64 inputs"),
        (
            lambda: ops.quantized_linear(x, packed, 20, "rotated_int4_v2"),
            'format must be one of .*got "rotated_int4_v2"',
        ),
        (lambda: ops.quantized_embedding(torch.tensor([0]), packed, 20, 300, INT4), "weight must be"),
        (lambda: ops.quantized_embedding(torch.tensor([20]), packed, 20, 100, INT4), "ids"),
        (
            lambda: ops.grouped_linear(x[:, None], packed[None], 20, torch.zeros(2, 1).long()),
            "format is not None",
        ),
        (lambda: ops.quantize_weight(weight, "int4"), "format"),
        (
            lambda: ops.quantize_weight(weight, INT4, torch.zeros(100)),
            "input_scales must be positive and finite, got 0",
        ),
        (lambda: ops.pack_levels(torch.full((1, 32), 16).byte(), x[:1, :1], x[:1, :1], G32), "levels"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.parametrize(("kind", "format"), OF_GGUF.items())
@pytest.mark.parametrize("rows", [1, 2, 5, 17, 40])
def test_gguf_blocks_are_held_unchanged(tier, kind, format, rows):
    factors = {"Q4_K": slice(4), "Q5_K": slice(4), "Q5_1": slice(4), "Q6_K": slice(208, 210)}.get(
        kind, slice(2)
    )
    kind = gguf.GGMLQuantizationType[kind]
    width, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (70, 3 if width > 32 else 23, size), dtype=torch.uint8)
    if kind.name == "MXFP4":
        blocks[..., 0].random_(120, 130)[0, :4] = torch.arange(4)
    else:
        blocks[..., factors] = torch.randn(blocks[..., factors][..., ::2].shape).half().view(torch.uint8)
    wanted, packed = (
        torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), kind)),
        ops.pack_blocks(blocks, format),
    )
    assert (
        torch.equal(unpack(packed, wanted.shape, format), wanted.double())
        and packed.nbytes / 80 < 1.03 * blocks.nbytes / 70
    )
    x = torch.randint(-127, 128, (rows, wanted.shape[1])).float()
    x[:, ::32] = 127
    got = ops.quantized_linear(x, packed, 70, format)
    assert relative(got, x.double() @ wanted.double().T) < 1e-6
    assert torch.equal(got[-1], ops.quantized_linear(x[-1], packed, 70, format))
    assert torch.equal(REFERENCES["pack_blocks"](blocks, format), packed)
    assert relative(REFERENCES["quantized_linear"](x, packed, 70, format), got.double()) < 1e-6


@pytest.mark.parametrize(
    ("kind", "digest"),
    [
        ("Q4_0", "a8c03858896b"),
        ("Q4_K", "c1091d068d2c"),
        ("Q5_0", "b4c0c88996ac"),
        ("Q5_1", "7acbddae8a3a"),
        ("Q5_K", "ec10672daa31"),
        ("Q6_K", "4c2feb64383e"),
        ("Q8_0", "b366608b7f5a"),
        ("MXFP4", "df5ef0f63106"),
    ],
)
def test_the_layouts_of_gguf_blocks_never_change(kind, digest):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks = (torch.arange(17 * 9 * size) ** 2 % 251).to(torch.uint8).view(17, 9, size)
    assert hashlib.sha256(ops.pack_blocks(blocks, OF_GGUF[kind]).numpy()).hexdigest()[:12] == digest


@pytest.mark.parametrize("format", ["rotated_int4_v1", "rotated_int8_v1"])
def test_feedback_cancels_the_errors_in_typical_directions(tier, format):
    weight, scales, directions = torch.randn(40, 700), torch.rand(700) + 0.5, torch.randn(6, 700)
    plain = ops.quantize_weight(weight, format, scales)
    assert torch.equal(ops.quantize_with_feedback(weight, format, directions[:0], scales), plain)
    assert torch.equal(ops.quantize_with_feedback(weight, format, directions * 0, scales), plain)
    steered = ops.quantize_with_feedback(weight, format, directions, scales)
    before, after = (
        ops.quantized_embedding(torch.arange(40), packed, 40, 700, format, scales) - weight
        for packed in (plain, steered)
    )
    assert (after @ directions.T).norm() < 0.4 * (before @ directions.T).norm()
    assert after.norm() < 1.1 * before.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 2000.0])
def test_typical_rows_that_are_too_large_are_refused(value):
    with pytest.raises(RuntimeError, match="typical, once scaled, must be at most 1024"):
        ops.quantize_with_feedback(torch.ones(2, 3), "rotated_int4_v1", torch.tensor([[0, value, 0]]))

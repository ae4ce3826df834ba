"""Each path through the built-in CUDA kernels, against the references in float64."""

import itertools
import random

import pytest
import torch

import ferrule
from cuda_support import HAS_GPU, best_device, needs_gpu
from ferrule._build import nvcc, paths
from numerics import FLOATS, same_bits
from support import cli, raises

MANIFEST = paths.builtin_cuda_manifest()


@pytest.fixture(scope="module")
def device():
    with best_device(MANIFEST) as chosen:
        yield chosen


def randn(*sizes, dtype=torch.float32, shift=0):
    """With a shift, the first element is not aligned."""
    return torch.randn(torch.Size(sizes).numel() + shift).to(dtype)[shift:].view(sizes)


def reported(clause, element, value):
    return raises(f"the device found that {clause} fails (element {element} is {value})")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "width"), [(3, 1), (300, 8), (5, 72), (260, 520), (2, 4096), (1, 40000), (3, 4099)]
)
def test_rms_norm(device, dtype, rows, width):
    device.agrees("rms_norm", randn(rows, width, dtype=dtype), randn(width, dtype=dtype), 1e-6)
    device.agrees("rms_norm", randn(rows, width, dtype=dtype, shift=rows < 10), randn(width), 0.5)


def test_rows_that_take_one_two_or_three_strides(device):
    whole = randn(4, 5, 6, 32)
    for x in (
        whole[..., :16],
        whole[:, :, :3],
        whole[:2, :3, :4],
        whole.transpose(0, 2),
        whole[0, :1].expand(3, 6, 32),
    ):
        device.agrees("rms_norm", x, randn(x.shape[-1]), 1e-6)
        device.agrees("hadamard_transform", x)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
@pytest.mark.parametrize("length", [1, 2, 4, 12, 16, 40, 64, 256, 448, 512, 3072, 16384, 14336, 65536, 49152])
def test_hadamard(device, dtype, length):
    rows = max(1, 5000 // length) + (length < 16384)
    device.agrees("hadamard_transform", randn(rows, length, dtype=dtype), inverse=length % 3 == 0)
    if length < 1000:
        device.agrees(
            "hadamard_transform",
            randn(3, 3 * length, dtype=dtype, shift=1),
            block_size=length,
            inverse=True,
            scale=-3.0,
        )


def test_hadamard_is_finite_where_its_result_is(device):
    x = torch.tensor([1e38] * 4 + [0] * 60, dtype=torch.bfloat16)
    assert device("hadamard_transform", x).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("count", "shift"), [(1, 0), (1027, 0), (4096, 0), (515, 1)])
def test_vocabulary_mask(device, dtype, count, shift):
    ids = torch.randint(-5, 60, (count + shift,), dtype=dtype)[shift:]
    ids[0] = torch.iinfo(dtype).min
    device.agrees("get_masked_input_and_mask", ids, 8, 20, 4, 30, 34)
    device.agrees("get_masked_input_and_mask", ids, 0, 0, 0, 2**40, 2**40 + 3)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(
    ("size", "width", "offset"), [(128, 128, 0), (96, 32, 16), (24, 16, 8), (21, 10, 3), (8, 0, 0)]
)
def test_rotary(device, dtype, is_neox, size, width, offset):
    positions, fused = torch.randint(9, (2, 5)), randn(2, 5, 10 * size, dtype=dtype)
    query, key, _ = fused.split([6 * size, 2 * size, 2 * size], -1)
    for name, table in (("rotary_embedding", dtype), ("rotary_embedding_", torch.float32)):
        arguments = (size, randn(9, width, dtype=table), is_neox)
        device.agrees(name, positions, query, key, *arguments, rope_dim_offset=offset)
        device.agrees(
            name, positions[1].int(), query[0], None, *arguments, rope_dim_offset=offset, inverse=True
        )


@pytest.mark.parametrize("name", ["partial_rotary_mul_", "partial_rotary_mul", "partial_rotary_mul_backward"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("size", "start", "end"), [(192, 128, 192), (64, 8, 40), (45, 3, 41), (16, 0, 0)])
def test_partial_rotary(device, name, dtype, size, start, end):
    for shape, table in (((1, 3, 1), dtype), ((2, 3, 5), torch.float32)):
        cos, sin = (randn(*shape, end - start, dtype=table) for _ in range(2))
        device.agrees(
            name, randn(2, 5, 3, size, dtype=dtype).transpose(1, 2), cos, sin, partial_slice=[start, end]
        )


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize(("tokens", "size"), [(1, 64), (7, 6), (40, 16), (300, 3)])
def test_cache_updates(device, dtype, tokens, size):
    def cache(*sizes):
        return (randn(*sizes) * 30).to(dtype)

    value, indices = cache(2, tokens, 3, size), torch.randint(tokens + 2, (2, tokens))
    for target in (
        cache(2, tokens + 5, 3, size),
        cache(2, 3, tokens + 5, size).transpose(1, 2),
        cache(2, tokens + 5, 3, 2 * size)[..., ::2],
    ):
        device.agrees("update_cache", value, target, 3)
        device.agrees("update_cache_with_indices", value, target, indices)
        device.agrees("update_cross_attn_cache", value.transpose(1, 2), target.transpose(1, 2))


def test_a_cache_update_keeps_every_bit(device):
    value = torch.randint(-(2**62), 2**62, (1, 2, 2, 6)).view(torch.complex128)
    cache = torch.zeros(1, 4, 2, 3, dtype=torch.complex128)
    device("update_cache", value, cache, 1)
    assert same_bits(cache[:, 1:3], value)


LORA_DTYPES = [(x, w, y) for x, w, y in itertools.product(FLOATS, repeat=3) if y != torch.float16 or x == w]


@pytest.mark.parametrize(("x", "w", "y"), LORA_DTYPES)
@pytest.mark.parametrize(("width", "rank"), [(1096, 16), (72, 40), (33, 5)])
def test_lora(device, x, w, y, width, rank):
    adapters, lengths = torch.tensor([2, -1, 0, 1, 2]), torch.tensor([17, 3, 0, 1, 12], dtype=torch.int32)
    indices, tokens = torch.randint(-1, 3, (5,)), 37
    down, up = randn(3, rank, width, dtype=w), randn(3, 1, width, rank, dtype=w)
    wide, narrow = randn(tokens, width, dtype=x), randn(tokens, rank, dtype=x)
    inner, outer = randn(tokens, rank, dtype=y), randn(tokens, width + 16, dtype=y)
    device.agrees("bgmv_shrink", wide[:5], down, indices, inner[:5], 0.5)
    device.agrees("bgmv_expand", narrow[:5], up, indices, outer[:5], 3, width)
    device.agrees("lora_add_", wide[:5], down, up, indices, outer[:5], 0.01, 8)
    device.agrees("sgmv_shrink", wide, down, adapters, lengths, inner, -0.5)
    device.agrees("sgmv_expand", narrow, up, adapters, lengths, outer, 8, width)


@pytest.mark.parametrize("seed", range(6))
def test_any_runs_of_tokens(device, seed):
    rng = random.Random(seed)
    count, tokens = rng.choice((1, 32, 33, 100)), rng.choice((31, 64, 300))
    lengths = torch.tensor(
        [rng.choice((0, 0, 1, 2, 5, 9)) for _ in range(count - 1)] + [rng.choice((1, 2**62))]
    )
    device.agrees(
        "sgmv_shrink",
        randn(tokens, 8),
        randn(4, 3, 8),
        torch.randint(-1, 4, (count,)),
        lengths,
        randn(tokens, 3),
        1.0,
    )


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_an_infinity_does_not_become_nan_on_tensor_cores(device, dtype):
    x, weight = torch.ones(32, 64), torch.ones(1, 16, 64, dtype=dtype)
    x[3, 5] = weight[0, 2, 9] = torch.inf
    y = torch.zeros(32, 16)
    device("sgmv_shrink", x, weight, torch.tensor([0]), torch.tensor([32]), y, 1.0)
    assert torch.equal(y, x @ weight[0].float().T)
    key, value = torch.ones(2, 1, 40, 1, 64, dtype=dtype)
    key[0, 4, 0, 0], value[0, 7, 0, 1] = -torch.inf, torch.inf
    got = device("attention", torch.ones(1, 1, 1, 64), key, value, 39)
    torch.testing.assert_close(got.flatten(), value[0, 7, 0].float())


def attention_inputs(dtype, batch, queries, heads, kv_heads, size, capacity):
    floats = torch.float32 if dtype == torch.int8 else dtype
    query = randn(batch, queries, heads, size, dtype=floats)
    key, value = (randn(batch, kv_heads, capacity, size, dtype=floats).transpose(1, 2) for _ in range(2))
    if dtype != torch.int8:
        return "attention", [query, key, value], {}
    reference = ferrule._torch.registry.operator_named("ferrule::quantize_per_token").definition.reference
    parts = dict(zip("qkv", map(reference, (query, key + 0.5, value - 1)), strict=True))
    options = {
        f"{name}_{kind}": part[i]
        for name, part in parts.items()
        for i, kind in ((1, "zero_points"), (2, "scales"))
    }
    return "quantized_attention", [part[0] for part in parts.values()], options


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "context"),
    [
        (4, 1, 128, 700),
        (2, 2, 64, 1),
        (9, 3, 48, 131),
        (12, 1, 96, 260),
        (2, 1, 256, 150),
        (2, 1, 176, 37),
        (3, 1, 37, 90),
        (1, 1, 320, 70),
    ],
)
def test_decoding(device, dtype, heads, kv_heads, size, context):
    name, inputs, options = attention_inputs(dtype, 2, 1, heads, kv_heads, size, context + 3)
    for unused in [options[f"{which}_scales"] for which in "kv"] if options else inputs[1:]:
        unused[:, context:] = torch.nan
    device.agrees(name, *inputs, context - 1, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("size", [32, 11])
@pytest.mark.parametrize("case", range(8))
def test_which_keys_are_attended(device, dtype, size, case):
    name, inputs, options = attention_inputs(dtype, 2, 5, 6, 2, size, 150)
    hidden = torch.rand(2, 6, 5, 150) < 0.3
    hidden[0, 1, 2] = True
    options |= [
        {"is_causal": True},
        {"is_causal": True, "window": 9, "softcap": 1.5, "scale": -0.3},
        {"mask": ~hidden},
        {"mask": randn(5, 150).masked_fill(hidden[0, 1], -torch.inf), "is_causal": True},
        {"mask": torch.zeros(2, 1, 1, 150).masked_fill(hidden[:, :1, :1], torch.finfo(torch.float32).min)},
        {"starts": torch.tensor([0, 143]), "is_causal": True},
        {"starts": torch.tensor([7, 0]).int(), "lengths": torch.tensor([143, 3]).int(), "is_causal": True},
        {"cross": True, "lengths": torch.tensor([0, 77])},
    ][case]
    device.agrees(name, *inputs, 140, **options)


@pytest.mark.parametrize("cache", [torch.bfloat16, torch.float16])
def test_a_float32_query_loses_nothing_over_a_16_bit_cache(device, cache):
    _, (query, key, value), _ = attention_inputs(torch.float32, 1, 2, 4, 2, 64, 300)
    device.agrees("attention", query * 3, key.to(cache), value.to(cache), 298, is_causal=True)


def test_a_nan_score_spoils_only_its_row(device):
    _, (query, key, value), _ = attention_inputs(torch.bfloat16, 1, 1, 4, 1, 64, 600)
    query[0, 0, 2, 5] = torch.nan
    assert device("attention", query, key, value, 599).isnan().all(-1).flatten().tolist() == [
        False,
        False,
        True,
        False,
    ]
    device.agrees("attention", query, key, value, 599)


@pytest.mark.parametrize(
    ("dtype", "cache"),
    [(torch.float32, torch.float32), (torch.float16, torch.float16), (torch.float32, torch.bfloat16)],
)
@pytest.mark.parametrize("options", [{}, {"lengths": torch.tensor([3, 60]), "starts": torch.tensor([5, 0])}])
def test_cached_attention(device, dtype, cache, options):
    _, (query, *caches), _ = attention_inputs(dtype, 2, 3, 4, 2, 32, 70)
    new = [randn(2, 3, 2, 32, dtype=cache).to(dtype) for _ in range(2)]
    device.agrees(
        "cached_attention", query, *new, *(t.to(cache) for t in caches), 50, is_causal=True, **options
    )


def test_a_bad_position_gives_nan_and_is_reported_once(device):
    query = randn(3, 32)
    rotated, _ = device("rotary_embedding", torch.tensor([0, 4, 1]), query, None, 16, randn(4, 16), True)
    assert rotated.isnan().all(-1).all(-1).tolist() == [False, True, False]
    with reported("0 <= positions < P", 1, 4) as caught:
        ferrule.synchronize()
    assert "in an earlier call of rotary_embedding" in str(caught.value)
    ferrule.synchronize()


def test_the_next_call_raises_before_it_writes(device):
    cache = torch.zeros(1, 4, 1, 8)
    device("update_cache_with_indices", torch.ones(1, 2, 1, 8), cache, torch.tensor([[-1, 2]]))
    with reported("0 <= indices < L", 0, -1):
        device("update_cache", torch.ones(1, 1, 1, 8), cache, 0)
    assert cache.sum((0, 2, 3)).tolist() == [0, 0, 8, 0]


@pytest.mark.parametrize("width", [16, 5])
def test_bad_adapters_and_lengths_are_reported(device, width):
    def spoiled(name, indices, clause, element, value):
        x, weight, y = randn(16, width), randn(2, width, width), randn(16, width)
        device(name, x, weight, *map(torch.tensor, indices), y, *([1.0] if "shrink" in name else [0, width]))
        with reported(clause, element, value):
            ferrule.synchronize()
        return y.isnan().all(1).nonzero().flatten().tolist()

    for step in ("shrink", "expand"):
        assert spoiled(f"bgmv_{step}", [[0] * 9 + [2] + [1] * 6], "indices < N", 9, 2) == [9]
        assert spoiled(f"sgmv_{step}", [[1, 7, 0], [4, 2, 10]], "lora_indices < N", 1, 7) == [4, 5]
        assert spoiled(f"sgmv_{step}", [[1, 0, 0], [14, -1, 1]], "seq_len >= 0", 1, -1) == [14, 15]


@pytest.mark.parametrize("size", [32, 11])
def test_bad_extents_are_reported(device, size):
    _, inputs, _ = attention_inputs(torch.float32, 2, 1, 2, 1, size, 20)
    for options, clause, value in (
        ({"starts": torch.tensor([0, -1])}, "0 <= starts <= L", -1),
        (
            {"starts": torch.tensor([0, 5]), "lengths": torch.tensor([20, 16])},
            "0 <= lengths <= L - starts",
            16,
        ),
    ):
        assert device("attention", *inputs, 19, **options).isnan().flatten(1).all(1).tolist() == [False, True]
        with reported(clause, 1, value):
            ferrule.synchronize()


@pytest.mark.skipif(HAS_GPU, reason="`make gpu` runs the whole check")
def test_the_checker_passes_them_on_the_simulated_device(device):
    """Cases from 4 on are drawn; the earlier ones are samples, which are large."""
    done = cli("check", "builtin", "--device", "simulated", "--case", "5")
    assert done.stdout.endswith("19 passed, 0 failed\n")


@pytest.mark.slow
@pytest.mark.skipif(not nvcc.nvcc() or HAS_GPU, reason="needs nvcc; with a GPU, the other tests build them")
def test_nvcc_builds_them_for_sm_80_and_sm_90(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-Werror=all-warnings -Xptxas=-O1")
    folder = ferrule.build(MANIFEST)
    assert all(
        f"-arch {arch}".encode() in (folder / "libferrule_ops.so").read_bytes() for arch in ("sm_80", "sm_90")
    )


@needs_gpu
def test_offsets_past_32_bits(device):
    rows, width = (1 << 19) + 3, 4096
    x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
    weight, tail = torch.randn(width, device="cuda"), x[-16:].clone()
    for call in (lambda x: ferrule.ops.rms_norm(x, weight, 1e-6), ferrule.ops.hadamard_transform):
        torch.testing.assert_close(call(x)[-16:], call(tail))

    cache, last = x.view(1, rows, 32, 128), tail.view(1, 16, 32, 128)
    query = last[:, :1].clone()
    attended = ferrule.ops.attention(query, cache, cache, rows - 1, is_causal=True, window=16)
    assert same_bits(attended, ferrule.ops.attention(query, last, last, 15))

    down = torch.randn(1, 16, width, device="cuda", dtype=torch.bfloat16)
    y, runs = torch.empty(rows, 16, device="cuda"), torch.tensor([[0], [rows]], device="cuda")
    ferrule.ops.sgmv_shrink(x, down, *runs, y, 1.0)
    torch.testing.assert_close(y[-16:], tail.float() @ down[0].float().T, rtol=1e-4, atol=1e-3)

    positions, table = torch.zeros(rows, dtype=torch.int64, device="cuda"), torch.randn(1, 128, device="cuda")
    ferrule.ops.rotary_embedding_(positions, x, None, 128, table, True)
    assert same_bits(
        x[-16:], ferrule.ops.rotary_embedding(positions[:16], tail, None, 128, table, True)[0].flatten(1)
    )
    ferrule.ops.update_cache(last, cache, rows - 16)
    assert same_bits(x[-16:], tail)

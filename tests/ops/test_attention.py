import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import attention_oracle as oracle
import ferrule
from attention_oracle import assert_close
from ferrule import ops
from support import GraphLog, compiled, raises

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
INF = torch.inf


def rows(values, dtype=F32):
    return torch.tensor(values, dtype=dtype)[None, :, None]


def qkv(count, capacity, heads=(4, 2, 16), batch=1):
    return torch.randn(batch, count, heads[0], heads[2]), *torch.randn(2, batch, capacity, heads[1], heads[2])


def heads_first(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def quantized(query, key, value, *args, layout=lambda t: t, **options):
    """The operator's result, and the oracle's on the same real values."""
    parts = [[layout(part) for part in ops.quantize_per_token(t)] for t in (query, key, value)]
    named = {
        f"{name}_{kind}": part[i]
        for name, part in zip("qkv", parts, strict=True)
        for i, kind in ((1, "zero_points"), (2, "scales"))
    }
    got = ops.quantized_attention(*(part[0] for part in parts), *args, **named, **options)
    return got, oracle.attention(*(oracle.dequantize(*part) for part in parts), *args, **options)


Q, K, V = (
    rows([[1, 0], [0, 1]]),
    rows([[1, 0], [0, 1], [1, 1], [9, 9]]),
    rows([[1, 2], [3, 4], [5, 6], [7, 8]]),
)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"is_causal": True, "scale": 1.0}, [[1.537883, 2.537883], [3.533913, 4.533913]]),
        ({"is_causal": True}, [[1.660477, 2.660477], [3.406673, 4.406673]]),
        ({"scale": 1.0}, [[3, 4], [3.533913, 4.533913]]),
        ({"scale": 1.0, "mask": torch.tensor([[0, -INF, 0, -INF], [-INF, -INF, -INF, 0]])}, [[3, 4], [7, 8]]),
    ],
)
def test_worked_examples(tier, options, expected):
    torch.testing.assert_close(ops.attention(Q, K, V, 1, **options), rows(expected))
    keys, values = K.clone(), V.clone()
    keys[:, 1:3] = values[:, 1:3] = 0
    torch.testing.assert_close(
        ops.cached_attention(Q, K[:, 1:3], V[:, 1:3], keys, values, 1, **options), rows(expected)
    )
    assert torch.equal(keys, K) and torch.equal(values, V)


@st.composite
def problems(draw):
    batch, kv_heads, group = (
        draw(st.integers(1, 3)),
        draw(st.integers(1, 3)),
        draw(st.sampled_from([1, 2, 3, 7, 20])),
    )
    count = draw(st.sampled_from([1, 1, 2, 5, 16, 41]))
    capacity, width = (
        count + draw(st.sampled_from([0, 3, 70, 400])),
        draw(st.sampled_from([1, 5, 24, 64, 80, 128])),
    )
    torch.manual_seed(draw(st.integers(0, 1000)))
    options = {"is_causal": draw(st.booleans()), "softcap": draw(st.sampled_from([None, None, 2.0, 50.0]))}
    if options["is_causal"]:
        options["window"] = draw(st.none() | st.integers(1, capacity))
    else:
        options["cross"] = draw(st.booleans())
    if draw(st.booleans()):
        shape = draw(
            st.sampled_from(
                [
                    (count,),
                    (1, 1, count),
                    (batch, 1, 1),
                    (1, kv_heads * group, count),
                    (batch, kv_heads * group, count),
                ]
            )
        )
        visible = torch.rand(*shape, capacity) < 0.6
        options["mask"] = (
            visible if draw(st.booleans()) else torch.randn(visible.shape).masked_fill(~visible, -INF)
        )
    if draw(st.booleans()):
        options["starts"] = torch.randint(capacity // 2 + 1, (batch,))
    if draw(st.booleans()):
        options["lengths"] = torch.randint(capacity - capacity // 2 + 1, (batch,))
    layout = draw(st.sampled_from([heads_first, torch.clone]))
    return (
        qkv(count, capacity, (kv_heads * group, kv_heads, width), batch),
        draw(st.integers(0, capacity - count)),
        options,
        layout,
        draw(st.sampled_from([1, 2, 5])),
    )


ACROSS_FIXTURES = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(F32, F32), (BF16, BF16), (F16, F16), (F32, BF16), (F32, F16)], ids=str
)
@ACROSS_FIXTURES
@given(problems())
def test_drawn_problems_meet_upstreams_tolerances(tier, threads, dtype, cache_dtype, problem):
    (q, k, v), start, options, layout, count = problem
    threads(count)
    q, k, v = layout(q.to(dtype)), layout(k.to(cache_dtype)), layout(v.to(cache_dtype))
    got = ops.attention(q, k, v, start, **options)
    assert got.dtype == dtype and got.is_contiguous()
    assert_close(got, oracle.attention(q, k, v, start, **options))


@ACROSS_FIXTURES
@given(problems())
def test_drawn_int8_problems(tier, threads, problem):
    tensors, start, options, layout, count = problem
    threads(count)
    assert_close(*quantized(*tensors, start, layout=layout, **options), oracle.QUANTIZED)


def test_pytorchs_own_attention_agrees(tier):
    q, k, v = qkv(300, 300, (6, 2, 64), 2)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *(t.double().transpose(1, 2) for t in (q, k, v)), is_causal=True, enable_gqa=True
    )
    assert_close(ops.attention(q, k, v, 0, is_causal=True), wanted.transpose(1, 2))


def test_a_batch_equals_separate_calls():
    q, k, v = qkv(3, 8, batch=2)
    caches = torch.randn(2, 2, 8, 2, 16)
    apart = [
        ops.cached_attention(
            q[[b]], k[[b], :3], v[[b], :3], caches[0, [b]], caches[1, [b]], 2, is_causal=True
        )
        for b in range(2)
    ]
    assert torch.equal(
        ops.cached_attention(q, k[:, :3], v[:, :3], *caches, 2, is_causal=True), torch.cat(apart)
    )


@pytest.mark.parametrize("count", [1, 30])
def test_a_mask_that_is_open_only_late(tier, count):
    q, k, v = qkv(count, 700)
    mask = torch.full((count, 700), -INF)
    mask[:, 516:576] = 0
    assert_close(
        ops.attention(q, k, v, 575, mask), oracle.attention(q, k[:, 516:576], v[:, 516:576], 0, cross=True)
    )


def test_a_second_chunk_of_prefill_sees_the_first():
    q, k, v = qkv(635, 635, (32, 16, 128))
    caches = torch.full((2, 1, 640, 16, 128), torch.nan)
    ops.cached_attention(q[:, :508], k[:, :508], v[:, :508], *caches, 0, is_causal=True)
    got = ops.cached_attention(q[:, 508:], k[:, 508:], v[:, 508:], *caches, 508, is_causal=True)
    assert_close(got, oracle.attention(q[:, 508:], k, v, 508, is_causal=True))


@pytest.mark.parametrize("count", [1, 2, 40])
def test_extreme_values(tier, count):
    q, k, v = qkv(count, 200)
    start = 200 - count
    for scale in (0.0, -0.5):
        assert_close(
            ops.attention(q, k, v, start, None, True, scale),
            oracle.attention(q, k, v, start, None, True, scale),
        )
    assert ops.attention(q, k, v, 0, torch.full((count, 200), -INF)).eq(0).all()
    lowest = torch.full((count, 200), torch.finfo(F32).min)
    assert_close(ops.attention(q, k, v, 0, lowest), oracle.attention(q * 0, k, v, 0, cross=True))
    whole = [t.mul(3).round() for t in (q, k)]  # exact scores of up to some hundred thousand
    assert_close(
        ops.attention(*whole, v, start, None, True, 1024.0),
        oracle.attention(*whole, v, start, None, True, 1024.0),
    )
    for poison in (torch.nan, INF):
        mask = torch.zeros(count, 200)
        mask[0, 150] = poison
        got = ops.attention(q, k, v, 0, mask)
        assert got[:, 0].isnan().all() and got[:, 1:].isfinite().all()
    v[:, 3] = torch.nan
    assert ops.attention(q, k, v, 0, torch.arange(200).expand(count, 200) != 3).isnan().all()


@pytest.mark.parametrize("count", [1, 40])
def test_rows_outside_the_window_or_the_length_are_never_read(tier, count):
    q, k, v = qkv(count, 600)
    wanted = oracle.attention(q, k, v, 400, is_causal=True, window=50)
    for t in (k, v):
        t[:, :351] = t[:, 400 + count :] = torch.nan
    assert_close(ops.attention(q, k, v, 400, is_causal=True, window=50), wanted)


@pytest.mark.parametrize("size, scale", [(3e18, None), (1e20, 0.0), (1e20, -1e-30)])
def test_bfloat16_scores_overflow_only_once_scaled(tier, size, scale):
    query = torch.full((1, 40, 1, 64), size, dtype=BF16)
    value = torch.randn(1, 1, 1, 64).to(BF16).expand_as(query)
    assert torch.equal(ops.attention(query, query, value, 0, scale=scale), value)


def test_cross_attention_takes_more_queries_than_keys():
    q, k, v = qkv(50, 7)
    assert_close(ops.attention(q, k, v, 0, cross=True), oracle.attention(q, k, v, 0, cross=True))
    assert ops.attention(q, k[:, :0], v[:, :0], 0, cross=True).eq(0).all()


def test_a_ragged_batch_writes_each_row_at_its_own_end():
    q, k, v = qkv(2, 2, batch=2)
    caches, where = (
        torch.randn(2, 2, 12, 2, 16).bfloat16(),
        {"starts": torch.tensor([3, 0]), "lengths": torch.tensor([4, 11])},
    )
    wanted = caches.clone()
    for cache, new in zip(wanted, (k, v), strict=True):
        cache[0, 5:7], cache[1, 9:11] = new
    assert_close(
        ops.cached_attention(q, k, v, *caches, 0, is_causal=True, **where),
        oracle.attention(q, *wanted, 0, is_causal=True, **where),
    )
    assert torch.equal(caches, wanted)


@pytest.mark.parametrize("count", [1, 9])
def test_one_kv_head_over_more_threads_than_cores(tier, threads, count):
    q, k, v = qkv(count, 9000, (4, 1, 64))
    threads(64)
    assert_close(
        ops.attention(q, k, v, 9000 - count, is_causal=True),
        oracle.attention(q, k, v, 9000 - count, is_causal=True),
    )


def test_a_context_of_131072():
    q, k, v = qkv(2, 131072, (2, 1, 32))
    assert_close(
        ops.attention(q, k, v + 1, 131070, is_causal=True),
        oracle.attention(q, k, v + 1, 131070, is_causal=True),
    )


def test_int8_at_its_extremes(tier):
    for count in (1, 20):
        query, key = (
            torch.full((1, count, 1, 512), 127, dtype=torch.int8),
            torch.tensor([-128, -127]).to(torch.int8)[None, :, None, None].repeat(1, 1, 1, 512),
        )
        parts = [
            (t, torch.full_like(t[..., :1], zero), torch.full((*t.shape[:3], 1), 2.0**-8))
            for t, zero in ((query, -128), (key, 127), (key, 127))
        ]
        named = {
            f"{name}_{kind}": part[i]
            for name, part in zip("qkv", parts, strict=True)
            for i, kind in ((1, "zero_points"), (2, "scales"))
        }
        got = ops.quantized_attention(query, key, key, 0, scale=1.0, cross=True, **named)
        assert_close(
            got,
            oracle.attention(*(oracle.dequantize(*part) for part in parts), 0, scale=1.0, cross=True),
            oracle.QUANTIZED,
        )


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_quantize_per_token(tier, dtype):
    x = (torch.randn(6, 37) * torch.tensor([1, 1e-3, 1e3, 0, 1, 1])[:, None]).to(dtype)
    x[4], x[5, 30] = x[4].abs() + 5, torch.nan
    values, zero_points, scales = ops.quantize_per_token(x)
    assert (
        scales[5].isnan()
        and ((oracle.dequantize(values, zero_points, scales) - x.double()).abs() <= scales * 0.5001)[:5].all()
    )
    assert values[:3].amin(1).eq(-128).all() and values[:3].amax(1).ge(126).all() and zero_points[4] == -128


def step(q=(1, 2, 4, 8), k=(1, 2, 2, 8), v=(1, 2, 2, 8), cache=(1, 9, 2, 8), dtype=F32, start=0, **options):
    return lambda keys, values: ops.cached_attention(
        torch.ones(q, dtype=dtype), torch.ones(k), torch.ones(v), keys, values.view(cache), start, **options
    )


REFUSALS = {
    "query must have rank 4": step(q=(2, 4, 8)),
    "query must have dtype float32 or bfloat16 or float16": step(dtype=torch.float64),
    "key must have dtype float32 (N)": lambda keys, values: ops.cached_attention(
        keys[:, :1].clone(), *[keys[:, :1].half()] * 2, keys, values, 0
    ),
    "C == T or T == float32 fails": lambda keys, values: ops.cached_attention(
        *[keys[:, :1].half()] * 3, keys.bfloat16(), values.bfloat16(), 0
    ),
    "key must have size 8 in dimension 3 (D)": step(k=(1, 2, 2, 4)),
    "key must have size 1 in dimension 0 (B)": step(k=(2, 2, 2, 8)),
    "value must have size 2 in dimension 1 (S)": step(v=(1, 3, 2, 8)),
    "value_cache must have size 9 in dimension 1 (L)": step(cache=(1, 3, 6, 8)),
    "Hq % Hkv == 0 fails (Hkv = 2, Hq = 3)": step(q=(1, 2, 3, 8)),
    "start_pos >= 0 fails (start_pos = -1)": step(start=-1),
    "start_pos = 8, L = 9, S = 2": step(start=8),
    "start_pos = 9223372036854775807": step(start=2**63 - 1),
    "mask must have size 9 in dimension 1 (L)": step(mask=torch.ones(2, 8)),
    "mask must have size 2 in dimension 0 (S)": step(mask=torch.ones(0, 0)),
    "mask must have dtype float32 or bool": step(mask=torch.ones(2, 9).half()),
    "(is_causal and window > 0) fails": step(window=3),
    "softcap = 0": step(softcap=0.0),
    "scale = inf": step(scale=torch.inf, softcap=2.0),
    "S <= lengths <= L fails (S = 2, lengths = 1": step(lengths=torch.tensor([1])),
    "starts + lengths <= L fails": step(starts=torch.tensor([5]), lengths=torch.tensor([5])),
    "key_cache must not share memory with value_cache": lambda keys, _: step()(keys, keys),
    "key_cache must have stride 1 in its last dimension, since it is never copied": lambda keys, values: (
        step()(keys.view(1, 9, 8, 2).mT, values)
    ),
    "out must have dtype float32": step(out=torch.ones(1).half()),
    "0 <= indices < L fails (indices = -1": lambda keys, _: ops.update_cache_with_indices(
        torch.ones(1, 2, 2, 8), keys, torch.tensor([[0, -1]])
    ),
    "0 <= indices < L fails (indices = 9": lambda keys, _: ops.update_cache_with_indices(
        torch.ones(1, 2, 2, 8), keys, torch.tensor([[0, 9]])
    ),
    "cache must have dtype int32": lambda keys, _: ops.update_cache(torch.ones(1, 2, 2, 8).int(), keys, 0),
    "S <= L fails (S = 3, L = 2)": lambda keys, _: ops.update_cross_attn_cache(torch.ones(1, 9, 3, 8), keys),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_bad_call_is_named_and_writes_nothing(words):
    keys, values = torch.zeros(1, 9, 2, 8), torch.zeros(1, 9, 2, 8)
    with raises(words):
        REFUSALS[words](keys, values)
    assert not keys.any() and not values.any() and keys._version == 0


def test_the_last_row_of_a_cache_and_no_further():
    cache, token = torch.zeros(1, 128, 1, 1), torch.ones(1, 1, 1, 1)
    ops.update_cache(token, cache, 127)
    with raises("update_cache: 0 <= start_pos < L fails (start_pos = 128, L = 128)"):
        ops.update_cache(token, cache, 128)
    assert cache.flatten().nonzero().tolist() == [[127]] and cache._version == 1


@pytest.mark.parametrize("dtype", [F32, BF16, torch.int8, torch.bool, torch.complex128], ids=str)
def test_cache_updates_are_bitwise_and_honour_strides(dtype):
    def noise(*shape):
        return torch.randint(
            2 if dtype == torch.bool else 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8
        ).view(dtype)

    def same_bits(a, b):
        return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))

    value, base = noise(2, 4, 3, 5), noise(2, 3, 7, 10)
    cache, wanted = base.transpose(1, 2)[..., ::2], base.clone()
    ops.update_cache(value, cache, 2)
    wanted.transpose(1, 2)[:, 2:6, :, ::2] = value
    assert same_bits(base, wanted)
    ops.update_cache_with_indices(value, cache, torch.tensor([[6, 0, 6, 1], [3, 4, 5, 3]]))
    assert same_bits(cache[0, [0, 6, 1]], value[0, 1:]) and same_bits(cache[1, [4, 5, 3]], value[1, 1:])
    before = base.clone()
    ops.update_cross_attn_cache(value.transpose(1, 2), base[..., :5])
    assert same_bits(base[:, :, :4, :5], value.transpose(1, 2)) and same_bits(
        base[:, :, 4:], before[:, :, 4:]
    )


def test_offsets_past_four_gibibytes(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2**33 + 4096)
    cache = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**31 + 1024).as_strided(
        (1, 3, 1, 16), (0, 2**30, 0, 1)
    )
    q, k, _ = qkv(1, 3, (1, 1, 16))
    ops.update_cache(k[:, :2], cache, 0)
    ops.update_cache_with_indices(k[:, 2:], cache, torch.tensor([[2]]))
    assert torch.equal(cache, k)
    assert_close(ops.attention(q, cache, cache, 2), oracle.attention(q, k, k, 2))


def test_alias_copies():
    x, y = torch.randn(3, 2).T, torch.tensor(5)
    a, b = ops.alias(x, y)
    assert (
        torch.equal(a, x)
        and torch.equal(b, y)
        and a.data_ptr() != x.data_ptr()
        and b.data_ptr() != y.data_ptr()
    )


def test_attentions_gradient_matches_float64():
    inputs = [t.requires_grad_() for t in (*qkv(3, 6), torch.randn(3, 6))]
    grads = [
        torch.autograd.grad(f(*inputs[:3], 2, inputs[3], True).square().sum(), inputs)
        for f in (ops.attention, oracle.attention)
    ]
    torch.testing.assert_close(*grads)


def opcheck_samples():
    q, k, v = qkv(3, 8)
    parts = [ops.quantize_per_token(t) for t in (q, k, v)]
    named = {
        f"{name}_{kind}": part[i]
        for name, part in zip("qkv", parts, strict=True)
        for i, kind in ((1, "zero_points"), (2, "scales"))
    }
    new = torch.randn(1, 3, 2, 16)
    yield (
        "attention.default",
        (heads_first(q).requires_grad_(), heads_first(k), v, 2, None, True),
        {"window": 2},
    )
    yield "attention.out", (q, k, v, 2, torch.randn(3, 8)), {"out": torch.empty_like(q)}
    yield "cached_attention.default", (q, new, new + 1, k, v, 2), {}
    yield "quantized_attention.default", (*(part[0] for part in parts), 2), named
    yield "quantized_attention.out", (*(part[0] for part in parts), 2), named | {"out": torch.empty_like(q)}
    yield "quantize_per_token.default", (q,), {}
    yield "update_cache.default", (new, k, 2), {}
    yield "update_cache_with_indices.default", (new, k, torch.tensor([[1, 0, 5]])), {}
    yield "update_cross_attn_cache.default", (new.transpose(1, 2), k.transpose(1, 2)), {}
    yield "alias.default", (q, k), {}


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    list(opcheck_samples()),
    ids=[sample[0] for sample in opcheck_samples()],
)
def test_opcheck(name, arguments, keywords):
    assert set(
        torch.library.opcheck(
            ferrule._torch.private.find_operator(f"ferrule::{name}"), arguments, keywords
        ).values()
    ) == {"SUCCESS"}


def test_a_writer_with_an_out_eagerly_and_compiled():
    def program(q, keys, values, out):
        return ops.cached_attention(q, q, q, keys, values, 1, out=out)

    q, *caches = qkv(2, 5, (2, 2, 8))
    wanted = ops.cached_attention(q, q, q, *(cache.clone() for cache in caches), 1)
    for function in (program, compiled(program, "aot_eager")):
        out, keys = torch.empty_like(q), caches[0].clone()
        assert (
            torch.equal(function(q, keys, caches[1].clone(), out), wanted)
            and torch.equal(out, wanted)
            and torch.equal(keys[:, 1:3], q)
        )


def test_decoding_compiles_once():
    log = GraphLog()
    function = compiled(
        lambda q, keys, values, at: ops.cached_attention(q, q, q, keys, values, at, is_causal=True), log
    )
    q, keys, values = qkv(1, 32, (2, 2, 8))
    for position in range(2, 30, 3):
        assert_close(function(q, keys, values, position), oracle.attention(q, keys, values, position))
    assert len(log.graphs) == 1

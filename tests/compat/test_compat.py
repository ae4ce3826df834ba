import pytest
import torch
from torch._inductor.utils import run_and_get_code

import attention_oracle as oracle
import ferrule
from attention_oracle import assert_close
from support import compiled, python, raises

llama, executorch = torch.ops.llama, torch.ops.executorch
ATTENDING = "Tensor? attn_mask=None, float drpout_p=0., bool is_causal=False, float? scale=None"


@pytest.fixture(autouse=True, scope="module")
def _installed():
    ferrule.compat.install()
    ferrule.compat.install()


def test_schemas():
    qkv = "Tensor query, Tensor key, Tensor value"
    quantization = "Tensor? q_zero_points=None, Tensor? q_scales=None, Tensor? k_zero_points=None, Tensor? k_scales=None, Tensor? v_zero_points=None, Tensor? v_scales=None"
    for name, arguments, alias in [
        (
            "sdpa_with_kv_cache",
            f"{qkv}, Tensor(a!) key_cache, Tensor(b!) value_cache, SymInt start_pos, SymInt seq_len, {ATTENDING}",
            "c",
        ),
        ("custom_sdpa", f"{qkv}, SymInt start_pos, {ATTENDING}", "a"),
        (
            "custom_quantized_sdpa",
            f"{qkv}, SymInt start_pos, {ATTENDING}, {quantization}, bool is_seq_at_dim_2=False",
            "a",
        ),
        ("update_cache", "Tensor value, Tensor(a!) cache, SymInt start_pos", "b"),
        (
            "update_cache_with_indices",
            "Tensor value, Tensor(a!) cache, SymInt start_pos, Tensor indices",
            "b",
        ),
    ]:
        assert str(getattr(llama, name).default._schema) == f"llama::{name}({arguments}) -> Tensor"
        assert (
            str(getattr(llama, name).out._schema)
            == f"llama::{name}.out({arguments}, *, Tensor({alias}!) out) -> Tensor({alias}!)"
        )
    assert (
        str(executorch.alias.default._schema) == "executorch::alias(Tensor x, Tensor y) -> (Tensor, Tensor)"
    )
    assert (
        str(executorch.update_cross_attn_cache.default._schema)
        == "executorch::update_cross_attn_cache(Tensor value, Tensor cache) -> Tensor"
    )


def inputs(dtype=torch.float32):
    return [
        torch.randn(2, rows, heads, 32).to(dtype)
        for rows, heads in ((5, 4), (5, 2), (5, 2), (40, 2), (40, 2))
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_attention(tier, dtype):
    q, k, v, keys, values = inputs(dtype)
    got = llama.sdpa_with_kv_cache(q, k, v, keys, values, 7, 5, None, 0.3, True)
    assert torch.equal(keys[:, 7:12], k) and torch.equal(values[:, 7:12], v)
    assert_close(got, oracle.attention(q, keys, values, 7, is_causal=True))
    out, mask = torch.empty(0, dtype=dtype), torch.randn(5, 40)
    assert llama.custom_sdpa.out(q, keys, values, 99, mask, scale=0.1, out=out) is out
    assert_close(out, oracle.attention(q, keys, values, 0, mask, scale=0.1))
    assert llama.sdpa_with_kv_cache.out(
        q, k, v, keys, values, 7, 5, is_causal=True, out=out
    ) is out and torch.equal(out, got)


def quantized_arguments(heads_first):
    q, _, _, k, v = inputs()
    parts = [ferrule.ops.quantize_per_token(t) for t in (q, k, v)]
    wanted = oracle.attention(*(oracle.dequantize(*part) for part in parts), 3, is_causal=True)
    if heads_first:
        parts, wanted = (
            [[t.transpose(1, 2).contiguous() for t in part] for part in parts],
            wanted.transpose(1, 2),
        )
    return (
        *(part[0] for part in parts),
        3,
        None,
        0.0,
        True,
        None,
        *(t for part in parts for t in part[1:]),
        heads_first,
    ), wanted


@pytest.mark.parametrize("heads_first", [False, True])
def test_quantized_attention(tier, heads_first):
    arguments, wanted = quantized_arguments(heads_first)
    for got in (
        llama.custom_quantized_sdpa(*arguments),
        llama.custom_quantized_sdpa.out(*arguments, out=torch.empty(0)),
    ):
        assert got.is_contiguous()
        assert_close(got, wanted, oracle.QUANTIZED)


def test_the_quantized_worked_example():
    def column(values, dtype=torch.int8):
        return torch.tensor(values, dtype=dtype).view(1, len(values), 1, -1)

    tensors = column([[3, 1]]), column([[2, -2], [-1, 3]]), column([[127, -128], [3, 4]])
    parameters = [
        column(p, torch.float32 if i % 2 else torch.int8)
        for i, p in enumerate([[1], [0.5], [-2, -1], [0.25, 0.25], [-128, 0], [0.01, 1]])
    ]
    torch.testing.assert_close(
        llama.custom_quantized_sdpa(*tensors, 1, None, 0.0, True, 1.0, *parameters).flatten(),
        torch.tensor([2.671024, 1.075766]),
    )
    with raises("v_scales must be a tensor of rank 4, got None"):
        llama.custom_quantized_sdpa(*tensors, 1, None, 0.0, True, 1.0, *parameters[:5])
    with raises("k_scales must have size 1 in dimension 3"):
        llama.custom_quantized_sdpa(
            *tensors,
            1,
            None,
            0.0,
            True,
            1.0,
            *parameters[:3],
            parameters[3].repeat(1, 1, 1, 2),
            *parameters[4:],
        )


def test_cache_updates():
    value, cache, out = (
        torch.tensor([7, 8, 9], dtype=torch.int8).view(1, 3, 1, 1),
        torch.zeros(1, 4, 1, 1, dtype=torch.int8),
        torch.ones(2),
    )
    placeholder = llama.update_cache(value, cache, 1)
    assert (
        cache.flatten().tolist() == [0, 7, 8, 9]
        and placeholder.dtype == torch.int8
        and placeholder.tolist() == [0]
    )
    assert (
        llama.update_cache_with_indices.out(value, cache.zero_(), 2, torch.tensor([[3, 0, 3]]), out=out)
        is out
    )
    assert cache.flatten().tolist() == [8, 0, 0, 9] and out.tolist() == [1, 1]
    result = executorch.update_cross_attn_cache(value.view(1, 1, 3, 1)[:, :, :2], cache.view(1, 1, 4, 1))
    assert (
        result.flatten().tolist() == cache.flatten().tolist() == [7, 8, 0, 9]
        and result.data_ptr() != cache.data_ptr()
    )


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ((0, 5, torch.zeros(5, 40), 0.0, True), "attn_mask must be None when is_causal"),
        ((0, 5, torch.zeros(5, 40).double()), "attn_mask must be [S, L] in float32"),
        ((0, 5, torch.zeros(0, 0)), "mask must have size 5"),
        ((0, 4), "S <= seq_len <= L - start_pos fails (S = 5, seq_len = 4"),
        ((30, 11), "seq_len = 11, L = 40, start_pos = 30"),
        ((-1, 5), "start_pos >= 0 fails"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_refusals_raise_before_any_write(rest, words, device):
    tensors = inputs()
    before = tensors[3].clone()
    with raises(words):
        llama.sdpa_with_kv_cache(
            *(t.to(device) if isinstance(t, torch.Tensor) else t for t in (*tensors, *rest))
        )
    assert torch.equal(tensors[3], before)


def test_opcheck():
    q, k, v, keys, values = inputs()
    for op, arguments in [
        (llama.sdpa_with_kv_cache, (q, k, v, keys, values, 2, 5)),
        (llama.custom_sdpa, (q.transpose(1, 2).contiguous().transpose(1, 2), keys, values, 2)),
        (llama.custom_quantized_sdpa, quantized_arguments(True)[0]),
        (llama.update_cache, (k, keys, 2)),
        (llama.update_cache_with_indices, (k, keys, 0, torch.arange(10).view(2, 5))),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 8)
        self.keys, self.values = (torch.nn.Buffer(torch.zeros(1, 16, 2, 8)) for _ in "kv")

    def forward(self, x, position):
        x, start = self.project(x), position.item()
        llama.update_cache(x, self.keys, start)
        return llama.sdpa_with_kv_cache(x, x, x, self.keys, self.values, start, x.shape[1], None, 0.0, True)


def test_upstream_names_stay_in_an_exported_graph():
    x, layer = torch.randn(1, 3, 2, 8), Layer()
    program = torch.export.export(layer, (x, torch.tensor(0)))
    with torch.no_grad():
        for graph in (program, program.run_decompositions()):
            assert (
                "llama.sdpa_with_kv_cache" in graph.graph_module.code
                and "ferrule" not in graph.graph_module.code
            )
            assert torch.equal(graph.module()(x, torch.tensor(0)), layer(x, torch.tensor(0)))
    with raises("llama::sdpa_with_kv_cache has no backward formula"):
        layer(x, torch.tensor(0)).sum().backward()


def test_a_graph_keeps_an_update_whose_result_it_ignores():
    def program(value, cache):
        executorch.update_cross_attn_cache(value, cache)
        return value + 1

    cache = torch.zeros(1, 1, 3, 1)
    compiled(program, "aot_eager")(torch.ones(1, 1, 2, 1), cache)
    assert cache.flatten().tolist() == [1, 1, 0]


@pytest.mark.parametrize("in_cond", [False, True])
def test_inductor_refuses_to_order_a_read_with_an_undeclared_write(in_cond):
    def program(flag, value, cache):
        before, update = cache[0] + 1, executorch.update_cross_attn_cache
        new = (
            torch.cond(flag, update, lambda v, c: c + 0, (value, cache)) if in_cond else update(value, cache)
        )
        return new * 2 + before.flip(1)

    with raises("Inductor cannot keep it in order"), torch.no_grad():
        compiled(program, dynamic=False)(torch.tensor(True), torch.ones(1, 1, 2, 1), torch.zeros(1, 1, 3, 1))


@pytest.mark.slow
def test_updates_of_separate_parts_of_one_cache_compile():
    def program(value, caches):
        return sum(executorch.update_cross_attn_cache(value * n, caches[n - 1]) for n in (1, 2))

    caches = torch.zeros(2, 1, 1, 3, 1)
    assert compiled(program, dynamic=False)(torch.ones(1, 1, 2, 1), caches).flatten().tolist() == [3, 3, 0]
    assert caches.flatten().tolist() == [1, 1, 0, 2, 2, 0]


@pytest.mark.slow
def test_cross_attention_caches_inside_cond_with_no_copy():
    def program(is_first, k, v, keys, values):
        def fill(k, v, keys, values):
            return executorch.update_cross_attn_cache(k, keys), executorch.update_cross_attn_cache(v, values)

        keys, values = torch.cond(
            is_first, fill, lambda k, v, keys, values: executorch.alias(keys, values), (k, v, keys, values)
        )
        return keys.sum() - 2 * values.sum()

    new, caches = [torch.full((1, 2, 3, 4), n) for n in (1.0, 2.0)], [torch.zeros(1, 2, 5, 4) for _ in "kv"]
    function = compiled(program, dynamic=False)
    with torch.no_grad():
        result, (code,) = run_and_get_code(function, torch.tensor(False), *new, *caches)
        assert (
            result == 0
            and "torch.ops.executorch" not in code
            and "empty_strided_cpu((1, 2, 5, 4)" not in code
        )
        assert function(torch.tensor(True), *new, *caches) == -72 and caches[1].sum() == 48
        assert function(torch.tensor(False), *(t * 9 for t in new), *caches) == -72
        assert program(torch.tensor(True), *new, *(torch.zeros_like(c) for c in caches)) == -72


def with_real_package(tmp_path, source, program):
    module = tmp_path / "executorch/extension/llm/custom_ops/custom_ops.py"
    module.parent.mkdir(parents=True)
    module.write_text("import torch\nlibrary = torch.library.Library('llama', 'DEF')\n" + source)
    return python("import torch, ferrule\n" + program, PYTHONPATH=str(tmp_path), check=False)


def test_a_real_package_goes_first_and_only_gets_what_it_lacks(tmp_path):
    source = """
library.define("update_cache(Tensor value, Tensor(a!) cache, SymInt start_pos) -> Tensor")
library.impl("update_cache", lambda *_: torch.tensor([42.0]), "CPU")
library.define("update_cache_with_indices(Tensor value, Tensor(a!) cache, SymInt start_pos, Tensor indices) -> Tensor")
library.impl("update_cache_with_indices", lambda value, *_: value.new_empty(7), "Meta")
"""
    program = """
ferrule.compat.install(namespaces=["llama"])
x, meta, llama = torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1, device="meta"), torch.ops.llama
print(llama.update_cache(x, x, 0).item(), len(llama.update_cache(meta, meta, 0)), llama.custom_sdpa(x, x, x, 0).item())
print(len(llama.update_cache_with_indices(x, x + 1, 0, torch.tensor([[0]]))), len(llama.update_cache_with_indices(meta, meta, 0, meta)))
print(hasattr(torch.ops.executorch, "alias"))
"""
    done = with_real_package(tmp_path, source, program)
    assert done.stdout.split() == ["42.0", "1", "1.0", "1", "7", "False"], done.stderr


def test_a_real_package_that_does_not_load_is_left_alone(tmp_path):
    done = with_real_package(
        tmp_path,
        "raise OSError('undefined symbol')",
        "ferrule.compat.install(); print(hasattr(torch.ops.llama, 'custom_sdpa'))",
    )
    assert (
        done.stdout == "False\n"
        and "llama:: is left alone" in done.stderr
        and "undefined symbol" in done.stderr
    )


def test_a_differing_schema_is_an_error(tmp_path):
    done = with_real_package(
        tmp_path, "library.define('update_cache(Tensor value) -> Tensor')", "ferrule.compat.install()"
    )
    assert "llama::update_cache is already defined as" in done.stderr
    with raises("namespaces must be among", ValueError):
        ferrule.compat.install(["lama"])


def test_a_float16_mask():
    q, k, v = torch.randn(3, 1, 4, 2, 8)
    mask, caches = torch.randn(4, 4).half(), torch.zeros(2, 1, 4, 2, 8)
    parts = [ferrule.ops.quantize_per_token(t) for t in (q, k, v)]
    for attend in (
        lambda m: llama.custom_sdpa(q, k, v, 0, m),
        lambda m: llama.sdpa_with_kv_cache(q, k, v, *caches, 0, 4, m),
        lambda m: llama.custom_quantized_sdpa(
            *(p[0] for p in parts), 0, m, 0.0, False, None, *(t for p in parts for t in p[1:])
        ),
    ):
        assert torch.equal(attend(mask), attend(mask.float()))


def test_a_negative_position_beside_indices():
    cache = torch.zeros(1, 4, 2, 8)
    with raises("update_cache_with_indices: start_pos must not be negative, got -1"):
        llama.update_cache_with_indices(torch.ones(1, 1, 2, 8), cache, -1, torch.tensor([[2]]))
    assert not cache.any()

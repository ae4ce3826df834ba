"""The upstream names of the rotary, LoRA, Hadamard and vocabulary operators."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import ferrule
from numerics import assert_refused, same_bits, untouched
from support import GraphLog, compiled, raises

ops, ascend, cann, llama = ferrule.ops, torch.ops._C_ascend, torch.ops.cann_ops_transformer, torch.ops.llama
PARTIAL = 'Tensor r1, Tensor r2, *, str rotary_mode="interleave", int[2] partial_slice=[0, 0]) -> ()'
SCHEMAS = [
    "_C_ascend::rotary_embedding(Tensor positions, Tensor! query, Tensor! key, int head_size, Tensor cos_sin_cache, bool is_neox) -> (Tensor query, Tensor key)",
    "_C_ascend::inplace_partial_rotary_mul(Tensor(a!) x, Tensor r1, Tensor r2, str rotary_mode, int[] partial_slice) -> ()",
    "_C_ascend::bgmv_shrink(Tensor! x, Tensor! weight, Tensor! indices, Tensor! y, float scale) -> ()",
    "_C_ascend::bgmv_expand(Tensor! x, Tensor! weight, Tensor! indices, Tensor! y, int slice_offset, int slice_size) -> Tensor",
    "_C_ascend::sgmv_shrink(Tensor! x, Tensor! weight, Tensor! lora_indices, Tensor! seq_len, Tensor! y, float scale) -> ()",
    "_C_ascend::sgmv_expand(Tensor! x, Tensor! weight, Tensor! lora_indices, Tensor! seq_len, Tensor! y, int slice_offset, int slice_size) -> Tensor",
    "_C_ascend::get_masked_input_and_mask(Tensor input, int org_vocab_start_index, int org_vocab_end_index, int num_org_vocab_padding, int added_vocab_start_index, int added_vocab_end_index) -> (Tensor masked_input, Tensor mask)",
    f"cann_ops_transformer::inplace_partial_rotary_mul(Tensor(a!) x, {PARTIAL}",
    f"cann_ops_transformer::inplace_partial_rotary_mul_backward(Tensor(a!) grad_output, {PARTIAL}",
    "llama::fast_hadamard_transform(Tensor mat) -> Tensor",
]
NAMES = [schema.partition("(")[0] for schema in SCHEMAS]


@pytest.fixture(autouse=True, scope="module")
def _installed():
    ferrule.compat.install()


def operator(name):
    namespace, short = name.split("::")
    return getattr(getattr(torch.ops, namespace), short).default


def test_schemas():
    for name, schema in zip(NAMES, SCHEMAS, strict=True):
        assert str(operator(name)._schema) == str(torch._C.parse_schema(schema))
    assert str(llama.fast_hadamard_transform.out._schema) == (
        "llama::fast_hadamard_transform.out(Tensor mat, *, Tensor(a!) out) -> Tensor(a!)"
    )


def call_of(name):
    """Tensors, the other arguments, keywords, the written tensor, and the same work by our operators."""
    torch.manual_seed(0)
    short, span = name.partition("::")[2], {"partial_slice": [2, 6]}
    if short == "rotary_embedding":
        tensors = [
            torch.tensor([[2, 0, 1]] * 2),
            torch.randn(3, 2, 4, 8).transpose(0, 1),
            torch.randn(2, 3, 16),
        ]
        return [*tensors, 8, torch.randn(3, 4), False], {}, None, ops.rotary_embedding
    if short == "get_masked_input_and_mask":
        return [torch.arange(12).view(3, 4).T, 1, 4, 2, 7, 9], {}, None, ops.get_masked_input_and_mask
    if short == "fast_hadamard_transform":
        return [torch.randn(112, 3).T], {}, None, lambda x: ops.hadamard_transform(x, scale=0.5)
    if "partial" in short:
        tensors = [torch.randn(2, 3, 4, 7), torch.randn(1, 3, 1, 4), torch.randn(1, 3, 1, 4)]
        own = ops.partial_rotary_mul_backward if "backward" in short else ops.partial_rotary_mul

        def rotate(x, cos, sin, *_, **__):
            x.copy_(own(x, cos, sin, **span))

        return (
            ([*tensors, "interleave", [2, 6]], {}, 0, rotate)
            if "ascend" in name
            else (tensors, span, 0, rotate)
        )
    selectors = [torch.tensor([1, -1, 0]), torch.tensor([1, 1, 1])][: 1 + short.startswith("sgmv")]
    tensors = [torch.randn(3, 6), torch.randn(2, 1, 4, 6), *selectors]
    if "shrink" in short:
        return [*tensors, torch.randn(3, 4), 0.5], {}, len(tensors), getattr(ops, short)
    return (
        [*tensors, torch.randn(3, 7), 2, 4],
        {},
        len(tensors),
        lambda *a: getattr(ops, short)(*a) or a[-3].clone(),
    )


def tensors_in(values):
    return [
        v for v in (values if isinstance(values, list | tuple) else [values]) if isinstance(v, torch.Tensor)
    ]


class Caller(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.op, (arguments, self.keywords, _, _) = operator(name), call_of(name)
        self.others = [None if isinstance(value, torch.Tensor) else value for value in arguments]

    def forward(self, *tensors):
        source = iter(tensors)
        return self.op(*[next(source) if value is None else value for value in self.others], **self.keywords)


def check_route(name, function, counts_writes=True):
    (arguments, _, written, _), (wanted, keywords, _, own) = call_of(name), call_of(name)
    tensors = tensors_in(arguments)
    got, results = tensors_in(function(*tensors)), tensors_in(own(*wanted, **keywords))
    assert len(got) == len(results) and all(map(same_bits, got + tensors, results + tensors_in(wanted)))
    assert not any(result.data_ptr() == t.data_ptr() for result in got for t in tensors)
    if counts_writes:
        assert [i for i, t in enumerate(tensors) if t._version] == ([] if written is None else [written])


@pytest.mark.parametrize("name", NAMES)
def test_eager_compiled_and_exported(name):
    check_route(name, Caller(name))
    check_route(name, compiled(Caller(name), "aot_eager"))
    program = torch.export.export(Caller(name), tuple(tensors_in(call_of(name)[0])))
    for graph in (program, program.run_decompositions()):
        assert name.replace("::", ".") in graph.graph_module.code and "ferrule" not in graph.graph_module.code
        check_route(name, graph.module(), counts_writes=graph is program)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    arguments, keywords, _, _ = call_of(name)
    assert set(torch.library.opcheck(operator(name), tuple(arguments), keywords).values()) == {"SUCCESS"}


def test_inductor_copies_nothing_that_is_only_read():
    def layer(x, weight, indices, y, cache):
        ascend.bgmv_shrink(x, weight, indices, y, 0.5)
        return ascend.rotary_embedding(indices, x, x, 4, cache, True)

    # A write back to an expanded tensor would fail, and so would one to a parameter.
    weight = torch.nn.Parameter(torch.randn(2, 4, 8), requires_grad=False)
    arguments = (
        torch.randn(1, 8).expand(3, 8),
        weight,
        torch.tensor([1, 0, 1]),
        torch.zeros(3, 4),
        torch.randn(2, 4),
    )
    got, (code,) = run_and_get_code(compiled(layer, dynamic=False), *arguments)
    y = arguments[3].clone()
    assert all(map(same_bits, got, layer(*arguments))) and same_bits(y, arguments[3])
    assert "cpp_fused" not in code and weight._version == 0


def test_what_is_only_read_may_be_a_leaf_and_backward_raises():
    query = torch.randn(2, 8, requires_grad=True)
    saved = (query * query).sum()
    rotated, _ = ascend.rotary_embedding(torch.arange(2), query, query, 8, torch.randn(2, 8), True)
    saved.backward()
    with raises("_C_ascend::rotary_embedding has no backward formula"):
        rotated.sum().backward()


def test_the_slices_that_each_partial_rotation_takes():
    x, cos, sin = torch.randn(1, 2, 3, 6), *torch.randn(2, 1, 2, 1, 6)
    with untouched(x):
        cann.inplace_partial_rotary_mul(x, cos, sin)
        cann.inplace_partial_rotary_mul_backward(x, cos, sin)
        ferrule.compat.inplace_partial_rotary_mul(x, cos, sin)
    for mode, span, words in (
        ("interleave", [2, 2], "must select something"),
        ("halves", [], "rotary_mode"),
        ("interleave", [6], "partial_slice"),
    ):
        arguments = {"x": x, "r1": cos, "r2": sin, "rotary_mode": mode, "partial_slice": span}
        assert_refused(ascend.inplace_partial_rotary_mul, arguments, words)
    arguments = {"grad_output": x, "r1": cos, "r2": sin, "partial_slice": [0, 4]}
    assert_refused(cann.inplace_partial_rotary_mul_backward, arguments, "W == end - start")
    wanted = ops.partial_rotary_mul(x, cos, sin, partial_slice=[0, 6])
    ascend.inplace_partial_rotary_mul(x, cos, sin, "interleave", [])
    assert same_bits(x, wanted)


def test_hadamard_keeps_upstreams_scale_lengths_and_dtypes():
    fast, out = llama.fast_hadamard_transform, torch.empty(0)
    assert fast(torch.arange(1.0, 5)).tolist() == [5, -1, -2, 0]
    assert fast(torch.arange(28.0).double())[:3].tolist() == [-84, -78, -72]
    assert fast.out(torch.arange(56.0), out=out) is out
    torch.testing.assert_close(out[:4], torch.tensor([-243.2447, 5.656854, -226.2742, 5.656854]))
    x = torch.randn(3, 128)
    assert same_bits(fast(x), ops.hadamard_transform(x))
    assert fast(torch.tensor(3.0)).item() == 3 and fast(torch.ones(0, 13)).shape == (0, 13)
    for length in (3, 12, 14, 20, 40, 84):
        assert_refused(fast, {"mat": torch.ones(2, length)}, f"must be 2^k or 28 * 2^k, got {length}")
    assert_refused(fast, {"mat": x.bfloat16()}, "got bfloat16")
    assert_refused(fast.out, {"mat": x.half(), "out": out}, "out must have dtype")


def test_hadamard_scale_is_not_built_into_a_graph():
    log = GraphLog()
    for backend in (log, "inductor"):
        function = compiled(lambda x: llama.fast_hadamard_transform(x), backend)
        for length in (56, 64, 448):
            x = torch.randn(3, length)
            assert same_bits(function(x), llama.fast_hadamard_transform(x))
        with raises("must be 2^k or 28 * 2^k, got 40"):
            function(torch.ones(3, 40))
    assert len(log.graphs) == 1

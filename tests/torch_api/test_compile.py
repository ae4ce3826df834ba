import contextlib

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import ferrule
from ferrule._torch.inductor import SWAPS_OUTS
from support import BEFORE_2_13, GraphLog, compiled, needs_torchscript, python, raises


def test_opcheck(zoo, demo):
    def randn(*shape):
        return torch.randn(shape, requires_grad=True)

    for op, arguments, keywords in [
        (torch.ops.demo.scale_rows.default, (randn(2, 3, 4), randn(4), 2.0), {}),
        (torch.ops.demo.scale_rows.default, (torch.randn(8, 4).T, torch.randn(8)), {}),
        (torch.ops.demo.append.default, (torch.zeros(9, 4), torch.ones(2, 4), 3), {}),
        (torch.ops.zoo.moments.default, (randn(2, 3), 0), {}),
        (torch.ops.zoo.mul.out, (torch.randn(3), torch.randn(3)), {"out": torch.empty(3)}),
        (torch.ops.zoo.mix_.default, (torch.randn(3), torch.randn(3)), {}),
    ]:
        assert set(torch.library.opcheck(op, arguments, keywords).values()) == {"SUCCESS"}


@pytest.mark.skipif(BEFORE_2_13, reason="needs PyTorch 2.13")
def test_opcheck_of_an_operator_that_returns_its_argument(zoo):
    assert set(torch.library.opcheck(torch.ops.zoo.square_.default, (torch.randn(3),)).values()) == {
        "SUCCESS"
    }


def test_the_example_compiles_with_its_backward(demo):
    function = compiled(lambda x, weight: demo.scale_rows(x, weight, 2.0))
    for shape in ((3, 4), (5, 7)):
        x, weight = torch.randn(shape, requires_grad=True), torch.randn(shape[1], requires_grad=True)
        result = function(x, weight)
        torch.testing.assert_close(result, x * weight * 2)
        torch.testing.assert_close(torch.autograd.grad(result.sum(), weight)[0], 2 * x.sum(0))


def test_one_graph_serves_all_sizes_and_positions(demo):
    log = GraphLog()
    function = compiled(lambda cache, rows, start: demo.append(cache, rows, start), log)
    for capacity, count, start in ((9, 2, 3), (20, 5, 15), (7, 3, 2), (9, 2, 4)):
        cache = torch.zeros(capacity, 6)
        function(cache, torch.ones(count, 6), start)
        assert cache[:, 0].nonzero().flatten().tolist() == list(range(start, start + count))
    with raises("append: start + S <= L fails (start = 5, S = 8, L = 9)"):
        function(torch.zeros(9, 6), torch.ones(8, 6), 5)
    assert len(log.graphs) == 1


def test_a_cache_is_written_with_no_clone(demo):
    cache = torch.zeros(9, 4)
    _, (code,) = run_and_get_code(
        compiled(lambda c, rows, start: demo.append(c, rows, start)), cache, torch.ones(2, 4), 3
    )
    assert cache.sum() == 8 and "empty_strided_cpu(" not in code and "cpp_fused" not in code


@pytest.mark.parametrize(
    "pick",
    [lambda c: c[1], lambda c: c.unbind()[1], lambda c: c[1:2][0], lambda c: c.select(0, -2)],
    ids=["index", "unbind", "slice", "negative"],
)
@pytest.mark.parametrize("options", [{"dynamic": True}, {"dynamic": None}], ids=["dynamic", "automatic"])
def test_a_write_to_layer_1_does_not_land_in_layer_0(demo, pick, options):
    function = compiled(lambda cache, rows: demo.append(pick(cache), rows, 2), **options)
    for capacity in (6, 8):
        cache = torch.zeros(3, capacity, 4)
        function(cache, torch.ones(2, 4))
        assert cache.sum((1, 2)).tolist() == [0, 8, 0]


def test_a_view_of_an_input_that_is_itself_a_view(demo):
    function = compiled(lambda cache, rows: demo.append(cache[1], rows, 2))
    for layer, capacity in ((1, 6), (2, 8)):
        whole = torch.zeros(3, 2, capacity, 4)
        function(whole[layer], torch.ones(2, 4))
        assert whole.sum((2, 3)).nonzero().tolist() == [[layer, 1]] and whole[layer, 1, 2:4].all()


def test_two_inputs_that_are_rows_of_one_tensor(zoo):
    def program(a, b):
        zoo.mix_(a, b)
        return zoo.mul(a, b)

    eager, traced = torch.arange(8.0).view(2, 4), torch.arange(8.0).view(2, 4)
    assert torch.equal(
        compiled(program, dynamic=False)(traced[0], traced[1]), program(eager[0], eager[1])
    ) and torch.equal(eager, traced)


def test_inductor_may_drop_a_clone_that_the_runtime_then_makes(zoo):
    x = torch.arange(8.0)
    compiled(lambda t: zoo.reverse_into(t, t.clone()))(x)
    assert x.tolist() == list(range(7, -1, -1))


def test_keys_and_values_in_halves_of_one_allocation():
    def step(q, keys, values, start):
        return ferrule.ops.cached_attention(q, q, q, keys, values, start, is_causal=True)

    def halves_inside(q, both, start):
        return step(q, both[0], both[1], start)

    q, eager = torch.randn(1, 3, 2, 8), torch.randn(2, 1, 16, 2, 8)
    traced = eager.clone()
    result, (code,) = run_and_get_code(compiled(halves_inside), q, traced, 5)
    assert torch.equal(result, halves_inside(q, eager, 5)) and torch.equal(traced, eager)
    assert "cpp_fused" not in code


def test_out_overloads_let_inductor_reuse_buffers(zoo):
    x = torch.randn(64)
    result, (code,) = run_and_get_code(
        compiled(lambda t: zoo.mul(zoo.mul(zoo.mul(zoo.mul(t, t), t), t), t)), x
    )
    torch.testing.assert_close(result, x**5)
    assert (code.count("zoo.mul.out("), code.count("empty_strided_cpu(")) == (
        (4, 2) if SWAPS_OUTS else (0, 0)
    )


def test_out_swapping_keeps_every_argument_in_its_place(zoo):
    def program(q, k, mask, lengths, start):
        first = ferrule.ops.attention(q, k, k, start, mask, True, 0.3, window=4, lengths=lengths)
        return ferrule.ops.attention(first, k, k, start), zoo.moments(first)[1]

    inputs = torch.randn(2, 3, 4, 8), torch.randn(2, 9, 2, 8), torch.randn(3, 9), torch.tensor([9, 5]), 2
    results, (code,) = run_and_get_code(compiled(program), *inputs)
    assert all(map(torch.equal, results, program(*inputs)))
    assert code.count("ferrule.attention.out(") == (2 if SWAPS_OUTS else 0)


def test_out_under_compile(zoo):
    x, out = torch.randn(5), torch.empty(5)
    assert torch.equal(
        compiled(lambda t, o: zoo.mul(t, t, out=o), "aot_eager")(x, out), x * x
    ) and torch.equal(out, x * x)


def test_an_inlined_reference_fuses(zoo):
    x = torch.randn(64)
    result, (code,) = run_and_get_code(compiled(lambda t: zoo.mul_inlined(t + 1, t).relu()), x)
    torch.testing.assert_close(result, ((x + 1) * x).relu())
    assert "torch.ops.zoo" not in code and code.count("cpp_pybinding") == 1


@pytest.mark.slow
def test_an_edited_declaration_invalidates_inductors_disk_cache(project):
    program = """
        import sys, torch, ferrule
        from torch._dynamo.utils import counters
        library = ferrule.load(sys.argv[1])
        torch.compiler.config.cache_key_tag = "the user's own"
        x = torch.ones(3, requires_grad=True)
        torch.compile(lambda t: library.scale(t), fullgraph=True)(x).backward(torch.ones(3))
        print(x.grad[0].item(), counters["aot_autograd"]["autograd_cache_hit"])
        """
    project.edit("ops.yaml", "grad * 2", "scale(grad)")
    assert [python(program, project.folder).stdout.split() for _ in range(2)] == [["2.0", "0"], ["2.0", "1"]]
    project.edit("ops.yaml", "scale(grad)", "scale(scale(grad))")
    assert python(program, project.folder).stdout.split() == ["4.0", "0"]


def test_the_private_twin_never_shows(demo):
    def function(x):
        return demo.scale_rows(x, x)

    x = torch.ones(3)
    texts = [
        make_fx(function)(x).code,
        make_fx(function, pre_dispatch=True)(x).code,
        torch.fx.symbolic_trace(function).code,
        make_fx(torch.func.functionalize(function))(x).code,
    ]
    if hasattr(torch.jit, "trace"):  # gone from PyTorch 2.16
        texts.append(str(torch.jit.trace(function, x).graph))
    assert all("scale_rows" in text and "_ferrule_demo" not in text for text in texts)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, seed: ferrule.ops.random(x.shape, seed, "rand"),
        lambda x, seed: ferrule.ops.random([x.shape[0], x.shape[0]], seed, "rand"),
        lambda x, seed: ferrule.ops.lookup_seed(torch.arange(9), x.shape[0]),
        lambda x, seed: ferrule.ops.hadamard_transform(torch.ones(4), scale=1 / x.shape[0]),
        lambda x, seed: ferrule.ops.hadamard_transform(torch.arange(12.0), inverse=x.shape[0] > 3),
    ],
)
def test_fx_traces_a_call_whose_only_proxy_is_no_tensor(function):
    seed = torch.tensor(3)
    traced = torch.fx.symbolic_trace(lambda x: function(x, seed))
    assert "_ferrule_" not in traced.code
    for x in (torch.ones(2), torch.ones(5)):
        assert torch.equal(traced(x), function(x, seed))


@needs_torchscript
def test_jit_trace_does_not_take_a_traced_size_for_a_constant():
    def function(x, seed):
        return ferrule.ops.random([x.shape[0]], seed, "rand")

    # PyTorch itself cannot trace such a list into a boxed kernel. It must not become a constant instead.
    with contextlib.suppress(RuntimeError):
        traced = torch.jit.trace(function, (torch.ones(2), torch.tensor(3)))
        assert traced(torch.ones(5), torch.tensor(3)).shape == (5,)


def test_an_argument_of_the_wrong_type_is_refused_under_the_public_name():
    with pytest.raises(RuntimeError, match=r"^ferrule::rms_norm\(\) Expected .* 'eps'"):
        ferrule.ops.rms_norm(torch.ones(2), torch.ones(2), "text")


class Step(torch.nn.Module):
    def forward(self, q, keys, values, position):
        attended = ferrule.ops.cached_attention(q, q, q, keys, values, position.item(), is_causal=True)
        return ferrule.ops.attention(attended, keys, values, 0, scale=0.5, cross=True)


def step_inputs(count, capacity, position):
    generator = torch.Generator().manual_seed(0)
    return *(
        torch.randn(1, rows, 2, 8, generator=generator) for rows in (count, capacity, capacity)
    ), torch.tensor(position)


def export_step(**options):
    capacity = Dim("L")
    return torch.export.export(
        Step(),
        step_inputs(3, 16, 4),
        dynamic_shapes=({1: Dim("S", min=1)}, {1: capacity}, {1: capacity}, None),
        **options,
    )


def assert_steps_like_eager(module):
    for sizes in ((1, 9, 8), (5, 40, 0)):
        got, wanted = step_inputs(*sizes), step_inputs(*sizes)
        assert torch.equal(module(*got), Step()(*wanted)) and torch.equal(got[1], wanted[1])


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_shapes_and_a_position_from_data(tmp_path, strict):
    torch.export.save(export_step(strict=strict), tmp_path / "step.pt2")
    program = torch.export.load(tmp_path / "step.pt2")
    assert "torch.ops.ferrule.cached_attention.default" in program.graph_module.code
    assert_steps_like_eager(program.module())
    assert_steps_like_eager(program.run_decompositions().module())
    with raises("start_pos + S <= L) fails (lengths = None, start_pos = 8, L = 9, S = 2)"):
        program.module()(*step_inputs(2, 9, 8))


def test_a_wrong_size_is_caught_in_export_even_beside_an_unknown_one():
    q, keys, values, position = step_inputs(3, 16, 4)
    with raises("value_cache must have size 16 in dimension 1 (L)"):
        torch.export.export(Step(), (q, keys, values[:, :9], position))


@pytest.mark.slow
def test_an_aot_inductor_package(tmp_path):
    path = torch._inductor.aoti_compile_and_package(export_step(), package_path=str(tmp_path / "step.pt2"))
    assert_steps_like_eager(torch._inductor.aoti_load_package(path))

"""Calls at the edges of PyTorch: lazy views, sparse tensors, effects, interrupts and the end of the process."""

import signal

import pytest
import torch

import ferrule
from support import ROOT, compiled, python, raises

PREPARED = """\
namespace: NS
sources: [kernel.c]
ops:
  - func: first(Tensor x, SymInt n) -> (Tensor a, Tensor b)
    tensors: {x: "float32[N]", a: "float32[%s]", b: "float32[%s]"}
    require: ["%s"]
    prepare: prepare
    dispatch: {CPU: first_cpu}
"""
PREPARED_KERNEL = """\
#include "NS.h"
fr_status prepare(fr_context *ctx, NS_first_args *a) { a->M = a->n; a->K = %s; return FR_OK; }
fr_status first_cpu(fr_context *ctx, const NS_first_args *a) {
    for (int64_t i = 0; i < fr_numel(&a->a); i++) ((float *)a->a.data)[i] = 1;
    for (int64_t i = 0; i < fr_numel(&a->b); i++) ((float *)a->b.data)[i] = 2;
    return FR_OK;
}
"""


@pytest.mark.parametrize(
    ("clause", "second", "sizes"),
    [
        ("M == n", "1", ("M", "K")),
        ("M == 3", "1", ("M", "K")),
        ("M + 1 == N", "1", ("M", "K")),
        ("M == n and K == 2 * n", "2 * a->n", ("M", "K")),
        ("K == M", "a->n", ("M", "K")),
        ("K == M + 1", "a->n + 1", ("M", "K")),
        ("M == 2 * K + 1", "1", ("M", "K")),
        ("M + K == N", "a->N - a->n", ("M", "K")),
        ("M == n", "2", ("M, M + 1", "K, M * K")),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_clause_may_determine_a_size_that_prepare_sets(project, clause, second, sizes, dynamic):
    project.write("ops.yaml", PREPARED % (*sizes, clause))
    project.write("kernel.c", PREPARED_KERNEL % second)
    library = project.load()

    def function(x, n):
        a, b = library.first(x, n)
        return a + 1, b + 1

    x = torch.ones(4)
    torch.testing.assert_close(compiled(function, "aot_eager", dynamic=dynamic)(x, 3), function(x, 3))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor", "export"])
def test_an_operator_that_gives_and_writes_nothing_is_kept_in_order(project, backend):
    project.write(
        "ops.yaml", "namespace: NS\nops:\n  - {func: log(Tensor x) -> (), reference: reference.py:log}\n"
    )
    project.write("reference.py", "def log(x):\n    pass\n")
    log, seen = project.load().log, []

    class Logged(torch.nn.Module):
        def forward(self, x, y):
            for value in (y, x, x):
                log(value)
            return x

    inputs = torch.ones(1), torch.zeros(1)
    if backend == "export":
        function = torch.export.export(Logged(), inputs).run_decompositions().module()
    else:
        function = compiled(Logged(), backend)
    with ferrule.add_hook(lambda call: seen.append(call.arguments["x"].item())):
        function(*inputs)
    assert seen == [0, 1, 1]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("route", ["wrapper", "torch.ops", "reference"])
def test_ctrl_c_in_a_hook_is_a_keyboard_interrupt(zoo, route, when):
    x = torch.ones(2)
    calls = {
        "wrapper": lambda: zoo.mul(x, x),
        "torch.ops": lambda: torch.ops.zoo.mul(x, x),
        "reference": lambda: zoo.padded(x),
    }
    with (
        ferrule.add_hook(**{when: lambda _: signal.raise_signal(signal.SIGINT)}),
        pytest.raises(KeyboardInterrupt),
    ):
        calls[route]()
    assert calls[route]().tolist() == [1, 1]


def test_ctrl_c_in_a_kernel_while_a_hook_is_in_place(project):
    project.edit("kernel.c", "#define", "#include <signal.h>\n#define")
    project.edit("kernel.c", "return FR_OK", "return raise(SIGINT)")
    scale = project.load().scale
    with ferrule.add_hook(after=lambda _: None), pytest.raises(KeyboardInterrupt):
        scale(torch.ones(1))


def test_calls_work_until_the_process_ends():
    program = """
        import atexit, sys, threading

        def late():
            x = torch.ones(1, requires_grad=True)
            print(zoo.mul(x, x).item(), torch.ops.zoo.padded(x.detach()).item(), double(x.detach()).item())
            asked.set(), answered.wait(60)

        def daemon():
            asked.wait()
            print(ferrule.ops.hadamard_transform(torch.ones(4))[0].item())
            answered.set()

        atexit.register(late)
        asked, answered = threading.Event(), threading.Event()
        threading.Thread(target=daemon, daemon=True).start()
        import torch, ferrule
        zoo, double = ferrule.load(sys.argv[1]), ferrule.define("late::double(Tensor x) -> Tensor", lambda x: 2 * x)
        ferrule.ops.hadamard_transform
    """
    done = python(program, ROOT / "tests/zoo")
    assert (done.stdout, done.stderr) == ("1.0 1.0 2.0\n2.0\n", "")


@pytest.mark.parametrize("route", ["wrapper", "torch.ops"])
def test_a_write_to_a_negative_or_conjugate_view(zoo, route):
    ops = zoo if route == "wrapper" else torch.ops.zoo
    whole = torch.tensor([1 + 2j, 3 + 4j])
    ops.mul_(whole.conj().imag, torch.tensor([2.0, 3]))
    assert whole.tolist() == [1 + 4j, 3 + 12j]
    view = whole.conj().imag
    assert ops.square_(view) is view and whole.tolist() == [1 - 16j, 3 - 144j]
    with raises("mix_: x is a conjugate or negative view, so it must not share a storage with another"):
        ops.mix_(view, view)
    out = torch.zeros(2, dtype=torch.complex64)
    ferrule.ops.fma(whole, whole.conj(), whole, out=out.conj())
    torch.testing.assert_close(out, (whole * whole.conj() + whole).conj())


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda x: torch.nested.nested_tensor([*x]),
    ],
    ids=["coo", "csr", "mkldnn", "nested"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_that_is_not_strided_is_refused_by_name(zoo, convert):
    x = torch.ones(2, 2)
    with raises("mul: y must be an ordinary strided tensor"):
        zoo.mul(x, convert(x))
    with raises("add3: b must be an ordinary strided tensor"):
        zoo.add3(x, convert(x), x)

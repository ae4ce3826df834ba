"""Models with declared operators, exported to ONNX and run by ONNX Runtime."""

import ctypes
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import ferrule
from host_support import (
    CORNERS,
    DESCRIBED,
    EXAMPLE,
    HOSTED,
    ORT_HEADERS,
    ZOO,
    close,
    normal,
    rms_norm,
    text_of,
)
from manual import blocks
from support import python, raises, run

ort, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
ort.disable_telemetry_events()
ANY = torch.export.Dim.DYNAMIC


@pytest.fixture(scope="module")
def norms():
    return ferrule.load(EXAMPLE)


@pytest.fixture(scope="module")
def hosted():
    return ferrule.load(HOSTED)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def session(model, *libraries, threads=0):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    for library in libraries:
        ferrule.onnx.register(options, library)
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def answers(running, *inputs):
    return running.run(
        None, {i.name: np.asarray(x) for i, x in zip(running.get_inputs(), inputs, strict=True)}
    )


def domains(path):
    return {node.domain for node in onnx.load(path).graph.node} - {""}


def node(name, arguments, inputs, outputs, domain="hosted"):
    """A model of one node, written by hand. Its ends are given by their dtypes."""
    ends = [
        [
            onnx.helper.make_tensor_value_info(
                f"{side}{i}", onnx.helper.np_dtype_to_tensor_dtype(np.dtype(d)), None
            )
            for i, d in enumerate(dtypes)
        ]
        for side, dtypes in (("in", inputs), ("out", outputs))
    ]
    made = onnx.helper.make_node(
        name, *([end.name for end in side] for side in ends), domain=domain, arguments=arguments
    )
    versions = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(domain, 1)]
    return onnx.helper.make_model(
        onnx.helper.make_graph([made], "one", *ends), ir_version=10, opset_imports=versions
    ).SerializeToString()


class Block(torch.nn.Module):
    def __init__(self, norms):
        super().__init__()
        self.norms, self.linear, self.weight = (
            norms,
            torch.nn.Linear(8, 8),
            torch.nn.Parameter(torch.randn(8)),
        )

    def forward(self, x):
        y = self.linear(self.norms.rms_norm(x, self.weight, 1 / 3))
        self.norms.add_(y[:, 1:], x[:, :-1], 2)
        return ferrule.ops.hadamard_transform(y), ferrule.ops.rms_norm(y, self.weight, 1e-6)


@pytest.mark.parametrize("operators", ["custom", "reference"])
def test_a_model_with_dynamic_sizes(norms, tmp_path, operators):
    model, path = Block(norms).eval(), tmp_path / "block.onnx"
    ferrule.onnx.export(
        model, (torch.randn(2, 5, 8),), path, operators, dynamic_shapes={"x": {0: "batch", 1: "tokens"}}
    )
    onnx.checker.check_model(path)
    assert domains(path) == ({"norms", "ferrule"} if operators == "custom" else set())
    running = session(path, *((norms, "builtin") if operators == "custom" else ()))
    assert running.get_inputs()[0].shape == ["batch", "tokens", 8]
    for shape in ((1, 2, 8), (7, 30, 8)):
        with torch.no_grad():
            wanted = model(x := torch.randn(shape))
        torch.testing.assert_close(
            [*map(torch.from_numpy, answers(running, x))], [*wanted], atol=1e-5, rtol=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("operators", ["custom", "reference"])
def test_lists_outs_symbolic_integers_branches_and_nested_calls(hosted, tmp_path, operators):
    def function(x, y):
        dealt, rest = hosted.deal(y, 2, True)
        hosted.sum_into(dealt, [dealt[1] * 2, None])
        hosted.copy(hosted.head(x, x.shape[0] - 1), out=(out := torch.empty_like(x[1:])))
        chosen = torch.cond(x.sum() > 0, lambda t: hosted.copy(t), lambda t: -hosted.copy(t), (x,))
        return *dealt, rest, out, hosted.doubled(x), chosen

    path = tmp_path / "model.onnx"
    ferrule.onnx.export(
        Calls(function), (torch.randn(5), torch.randn(7)), path, operators, dynamic_shapes=(({0: ANY}, None),)
    )
    running = session(path, *([HOSTED] if operators == "custom" else []))
    for inputs in ((torch.rand(9), torch.randn(7)), (-torch.rand(3), torch.randn(7))):
        torch.testing.assert_close([*map(torch.from_numpy, answers(running, *inputs))], [*function(*inputs)])


@pytest.mark.slow
def test_sizes_that_depend_on_data_random_numbers_and_values(norms, hosted, zoo, tmp_path):
    def function(x):
        kept = zoo.positives(x)
        arguments = [*DESCRIBED[0][0][:-1], 1.5], *DESCRIBED[0][1:]
        return (
            zoo.mul(kept, kept),
            norms.dropout(x, 0.25),
            norms.dropout(x, 0.25),
            hosted.describe(x, *arguments),
        )

    ferrule.onnx.export(Calls(function), torch.randn(4000), path := tmp_path / "model.onnx")
    running, x = session(path, ZOO, norms, hosted), normal(4000)
    (squares, one, two, text), again = answers(running, x), answers(running, x)
    assert np.array_equal(squares, x[x > 0] ** 2) and text_of(text) == DESCRIBED[1].replace(
        "complex128 1 1 -2", "float64 1 1.5 0"
    )
    assert 0.72 < (one != 0).mean() < 0.78 and (one != two).any() and (one != again[1]).any()


@pytest.mark.slow
def test_an_accelerated_model(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64)).eval()
    ferrule.accelerate(model, weights="int8")
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
    ferrule.onnx.export(model, (torch.randn(3, 256),), path := tmp_path / "model.onnx", **options)
    with torch.no_grad():
        wanted = model(x := torch.randn(9, 256))
    assert domains(path) == {"ferrule"}
    close(answers(session(path, ferrule.ops), x)[0], wanted.numpy())


def test_what_it_cannot_export_is_refused_by_name(norms, hosted, zoo, tmp_path):
    x, path = torch.randn(5), tmp_path / "model.onnx"
    stateful = Calls(lambda t: (norms.add_(stateful.total, t), stateful.total + 1)[1])
    stateful.total = torch.nn.Buffer(torch.zeros(5))
    for model, operators, words in (
        (Calls(hosted.ranks), "reference", "ranks cannot be exported to ONNX, since it has no reference"),
        (
            Calls(lambda t: hosted.padded(t, 2 * t.shape[0])),
            "reference",
            "padded: its reference holds only for some of the dynamic sizes",
        ),
        (Calls(lambda t: hosted.rotate(t.cfloat()).real), "custom", "rotate: z is complex"),
        (Calls(lambda t: norms.dropout(t, 1 / t.shape[0])), "custom", "dropout: p must be a constant"),
    ):
        with raises(words):
            ferrule.onnx.export(model, x, path, operators, dynamic_shapes=(({0: ANY},),))
    with raises("the model writes to its own total, but ONNX keeps nothing between runs"):
        ferrule.onnx.export(stateful, x, path)
    with raises('operators must be "custom" or "reference"', ValueError):
        ferrule.onnx.export(stateful, x, path, "standard")
    assert not path.exists()


@pytest.mark.parametrize(
    "dtype",
    [
        *"?bBhHiIlLefd",
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e4m3fnuz,
        ml_dtypes.float8_e5m2,
        ml_dtypes.float8_e5m2fnuz,
    ],
)
def test_a_node_in_each_dtype(dtype):
    x = np.arange(1, 7).astype(dtype).reshape(2, 3)
    number = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    given = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(raw := x.view(f"u{x.itemsize}"), number)
    (got,) = session(node("copy", "x=%0", [dtype], [dtype]), HOSTED).run_with_ort_values(None, {"in0": given})
    assert (got.shape(), got.element_type(), ctypes.string_at(got.data_ptr(), x.nbytes)) == (
        [2, 3],
        number,
        raw.tobytes(),
    )
    with raises(f"got {x.dtype.name}[2, 3]", Exception):
        session(node("head", "x=%0, count=0", [dtype], "f"), HOSTED).run_with_ort_values(None, {"in0": given})


def test_version_1_of_a_nodes_text():
    """Stored graphs hold this form."""
    text = (
        'text="a \\"b\\", \\\\ %0] é", x=%0, values=[True, -9223372036854775808, %1, 1e+300, -inf, complex(1.0, -2.0)], '
        "pair=[%2, -5], real=0.3333333333333333, flag=False"
    )
    running = session(node("describe", text, "fdl", "B"), HOSTED)
    assert text_of(answers(running, normal(1), 2.5, 4)[0]) == DESCRIBED[1]
    running = session(node("add_", "residual=%0, x=%0", "f", "f", "norms"), EXAMPLE)
    assert answers(running, x := np.ones(2, "f"))[0].tolist() == [2, 2] and x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "outputs", "words"),
    [
        ("x=%0, count=4", "f", "head: 0 <= count <= N fails (count = 4, N = 3)"),
        ("x=%0", "f", "head: the node's arguments lack count"),
        ("x=%1, count=1", "f", "x must be one of the node's inputs"),
        ("x=%0, count=1.5", "f", "count must be an integer of 64 bits; got `1.5`"),
        ("x=%0, count=%0", "f", "count must be one bool, int32, int64, float32 or float64; got 3 of float32"),
        ("x=%0, count=1, size=2", "f", "each name must be another of the operator's arguments"),
        ("x=%0, count=1", "ff", "head: the node has 2 outputs, but the call gives 1"),
        ("x=%0, count=1", "b", "head: out has dtype float32, but the node's output has int8"),
    ],
)
def test_a_bad_node_fails_its_run(arguments, outputs, words):
    with raises(words, Exception):
        answers(session(node("head", arguments, "f", outputs), HOSTED), normal(3))


def test_it_uses_the_sessions_threads_and_copies_no_input(hosted, tier):
    for threads in (1, 2) if tier == "portable" else ():
        before = set(os.listdir("/proc/self/task"))
        running = session(node("threads_seen", "x=%0", "f", "i"), HOSTED, threads=threads)
        own = {*map(int, set(os.listdir("/proc/self/task")) - before), ctypes.CDLL(None).gettid()}
        seen = set(answers(running, normal(1))[0][:, 0].tolist())
        assert seen <= own and len(seen) == min(threads, ferrule._runtime.abi.lib.fr_standalone_threads(0))
    x = normal(4)
    _, found = answers(session(node("addresses", "x=%0, y=%0", "f", "fI"), HOSTED), x)
    assert found.view(np.uint64)[0] == x.ctypes.data
    assert found[4] == hosted.addresses(torch.ones(1), torch.ones(1))[4].item()


def test_running_needs_no_pytorch(tmp_path):
    (tmp_path / "one.onnx").write_bytes(node("rms_norm", "x=%0, weight=%0, eps=0", "f", "f", "ferrule"))
    program = """
        import sys
        sys.modules["torch"] = None
        import ferrule, numpy, onnxruntime
        onnxruntime.disable_telemetry_events()
        ferrule.onnx.register(options := onnxruntime.SessionOptions(), "builtin")
        print(onnxruntime.InferenceSession("one.onnx", options).run(None, {"in0": numpy.float32([3, 4])})[0].round(2))
        """
    assert python(program, cwd=tmp_path).stdout == "[2.55 4.53]\n"


CALLER = r"""
#include <ferrule/onnx.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#define TRY(call) do { OrtStatus *s = ort->call; if (s) return puts(ort->GetErrorMessage(s)), 1; } while (0)
/* LIBRARY MODEL DTYPE BYTES FILE: the file has 3 x 8 elements, and gets the result. */
int main(int count, char **words) {
    const OrtApi *ort = OrtGetApiBase()->GetApi(17);
    OrtEnv *env; OrtSessionOptions *options; OrtSession *session; OrtMemoryInfo *cpu; OrtValue *x, *y = NULL;
    TRY(CreateEnv(ORT_LOGGING_LEVEL_FATAL, "test", &env));
    TRY(DisableTelemetryEvents(env));
    TRY(CreateSessionOptions(&options));
    REGISTER
    TRY(CreateSession(env, words[2], options, &session));
    TRY(CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu));
    double data[24];
    void *result;
    const size_t bytes = fread(data, 1, 24 * atoi(words[4]), fopen(words[5], "rb"));
    TRY(CreateTensorWithDataAsOrtValue(cpu, data, bytes, (int64_t[]){3, 8}, 2, atoi(words[3]), &x));
    TRY(Run(session, NULL, (const char *[]){"x"}, (const OrtValue *[]){x}, 1, (const char *[]){"y"}, 1, &y));
    TRY(GetTensorMutableData(y, &result));
    return fwrite(result, 1, bytes, fopen(words[5], "wb")) != bytes;
}
"""


@pytest.mark.slow
@pytest.mark.skipif(not ORT_HEADERS.is_dir(), reason="needs ONNX Runtime's header; see tools/onnx-header")
def test_from_c_in_each_dtype(norms, tmp_path):
    (tmp_path / "main.c").write_text(
        CALLER.replace("REGISTER", blocks("hosts", "c")[0].replace('"built/norms"', "words[1]"))
    )
    (runtime,), own = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*"), ferrule.cmake_prefix_path()
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    flags = f"-I{ORT_HEADERS}", f"-I{own}/include", f"-L{own}/lib", f"-Wl,-rpath,{own}/lib:{tmp_path}"
    run("cc", tmp_path / "main.c", *flags, runtime, "-lferrule_hosts", "-lferrule", "-o", tmp_path / "main")
    assert "python" not in run("ldd", tmp_path / "main").stdout.replace(own, "").replace(str(tmp_path), "")
    for name, tolerance in {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}.items():
        x, weight = normal(3, 8, dtype=name), torch.arange(8).to(getattr(torch, name))
        model, path, data = (
            Calls(lambda t, w=weight: norms.rms_norm(t, w)),
            tmp_path / "model.onnx",
            tmp_path / "data",
        )
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_shapes": (({0: ANY},),)}
        ferrule.onnx.export(model, weight.repeat(5, 1), path, **names)
        data.write_bytes(x.tobytes())
        run(
            tmp_path / "main",
            ferrule.build(EXAMPLE),
            path,
            onnx.helper.np_dtype_to_tensor_dtype(x.dtype),
            x.itemsize,
            data,
        )
        close(np.frombuffer(data.read_bytes(), x.dtype).reshape(3, 8), rms_norm(x, range(8)), tolerance)


def test_an_export_fixes_no_dynamic_size_in_silence(norms, tmp_path):
    x, path, ops = torch.randn(1, 6, 2, 8), tmp_path / "model.onnx", ferrule.ops
    corners = ferrule.load(CORNERS)
    for function, operators, words in (
        (
            lambda t: norms.rms_norm(t, torch.ones(8), 1 / t.shape[1]),
            "reference",
            "rms_norm: eps must be a constant",
        ),
        (
            lambda t: ops.attention(t, t, t, 0, is_causal=t.shape[1] > 4),
            "custom",
            "is_causal must be a constant",
        ),
        (lambda t: ops.top_k(t[..., 0, 0], t.shape[1] // 2), "custom", "top_k: k must be a constant"),
        (
            lambda t: torch.vmap(norms.rms_norm)(t, t[:, 0, 0]),
            "custom",
            "rms_norm cannot be a node under vmap",
        ),
        (lambda t: corners.counted(t[0, 0, 0, :1]), "custom", "a graph would merge them"),
    ):
        with raises(words):
            ferrule.onnx.export(Calls(function), x, path, operators, dynamic_shapes=(({1: "tokens"},),))


@pytest.mark.slow
def test_a_reference_that_rounds_up_or_draws(norms, tmp_path):
    def function(x):
        return x[: -(-x.shape[0] // 3)], norms.dropout(x, 0.25)

    ferrule.onnx.export(
        Calls(function),
        torch.ones(9),
        path := tmp_path / "m.onnx",
        "reference",
        dynamic_shapes=(({0: ANY},),),
    )
    third, dropped = answers(session(path), np.ones(4000, "f"))
    assert len(third) == 1334 and 0.72 < (dropped != 0).mean() < 0.78

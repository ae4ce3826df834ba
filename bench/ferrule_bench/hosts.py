"""The same kernels in each host: what a small call costs, and whether a large one loses anything."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch

import ferrule
from ferrule_bench.timing import Request, print_table, seconds, settle

_NEGATE = Path(__file__).with_name("negate")
Work = Callable[..., Any]  # of a library's functions, and arrays


def _large() -> dict[str, tuple[Work, list[torch.Tensor]]]:
    packed = ferrule.ops.pack_weight(torch.randn(4096, 4096))
    query, key = torch.randn(1, 1024, 16, 64), torch.randn(1, 1024, 4, 64)
    return {
        "linear, 128 x 4,096 x 4,096": (
            lambda ops, x, w: ops.linear(x, w, 4096),
            [torch.randn(128, 4096), packed],
        ),
        "attention, prefill of 1,024": (
            lambda ops, q, k, v: ops.attention(q, k, v, 0, None, True),
            [query, key, -key],
        ),
        "rms_norm, 1,024 x 4,096": (
            lambda ops, x, w: ops.rms_norm(x, w, 1e-6),
            [torch.randn(1024, 4096), torch.randn(4096)],
        ),
    }


def _in_jax(work: Work, inputs: list[torch.Tensor]) -> Callable[[], Any]:
    import jax

    ops, arrays = ferrule.load("builtin", framework="jax"), [jax.numpy.array(t.numpy()) for t in inputs]
    function = jax.jit(lambda *given: work(ops, *given))
    return lambda: function(*arrays).block_until_ready()


def _in_onnx_runtime(work: Work, inputs: list[torch.Tensor]) -> Callable[[], Any]:
    import onnxruntime

    class Model(torch.nn.Module):
        def forward(self, *given: torch.Tensor) -> Any:
            return work(ferrule.ops, *given)

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    ferrule.onnx.register(options, "builtin")
    with tempfile.TemporaryDirectory() as folder:
        ferrule.onnx.export(Model().eval(), tuple(inputs), path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {end.name: t.numpy() for end, t in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def _in_turns(contenders: dict[str, Callable[[], Any]], turns: int, calls: int) -> dict[str, float]:
    """Each host's threads spin for a while after a call, so each turn starts once they have stopped."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, function in contenders.items():
            settle(wakes=False)
            function()
            times[name].append(seconds(function, calls))
    return {name: float(numpy.median(each)) for name, each in times.items()}


def _small(turns: int) -> dict[str, float]:
    x, negative, negate = numpy.ones(4, "f"), numpy.negative, ferrule.load(_NEGATE, framework="numpy").negate
    assert numpy.array_equal(negate(x), negative(x))
    times = _in_turns({"np.negative": lambda: negative(x), "Ferrule": lambda: negate(x)}, turns, 20_000)
    ours, theirs = times["Ferrule"], times["np.negative"]
    print(f"A small call from NumPy: {ours * 1e9:.0f} ns, {ours / theirs:.2f}x np.negative (target 3x).")
    return times


def _compare(work: Work, inputs: list[torch.Tensor], turns: int) -> dict[str, float]:
    ops, arrays = ferrule.load("builtin", framework="numpy"), [t.numpy() for t in inputs]
    contenders = {
        "PyTorch": lambda: work(ferrule.ops, *inputs),
        "NumPy": lambda: work(ops, *arrays),
        "JAX": _in_jax(work, inputs),
        "ONNX Runtime": _in_onnx_runtime(work, inputs),
    }
    for function in contenders.values():
        numpy.testing.assert_allclose(numpy.from_dlpack(function()), work(ops, *arrays), 1e-5, 1e-5)
    return _in_turns(contenders, turns, 10)


def run(request: Request) -> dict[str, Any]:
    turns = 3 if request.quick else 31
    small = _small(turns)
    large = {name: _compare(work, inputs, turns) for name, (work, inputs) in _large().items()}
    rows = [
        [name, *(f"{time * 1e3:.2f} ms, {time / times['PyTorch']:.2f}x" for time in times.values())]
        for name, times in large.items()
    ]
    print_table(["kernel (target: at most 1.05x)", *next(iter(large.values()))], rows)
    with tempfile.TemporaryDirectory() as folder:
        size = sum(
            path.stat().st_size
            for path in ferrule.build(_NEGATE, folder, bundle=True).rglob("*")
            if path.is_file()
        )
    print(f"\nA bundle of one operator: {size / 1e3:.0f} kB (target: under 1,000).")
    return {"small": small, "large": large, "bundle_bytes": size}

"""Encoders against ONNX Runtime and OpenVINO, and encoder-decoders against transformers."""

from __future__ import annotations

import copy
import functools
import importlib
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import ferrule
from ferrule_bench.generating import GREEDY, take_turns
from ferrule_bench.timing import print_table, seconds

_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
_WORK: list[tuple[str, Callable[[], Any], tuple[int, ...]]] = [
    *(("MiniLM-L6", lambda: hf.BertConfig(**_MINILM), shape) for shape in ((1, 16), (32, 32), (8, 256))),  # type: ignore[arg-type]
    ("BERT-base", hf.BertConfig, (1, 128)),
    ("ViT-base", hf.ViTConfig, (1, 3, 224, 224)),
]


class _Hidden(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state


def _onnx_runtime(path: Path, x: Any) -> Callable[[], Any]:
    runtime = importlib.import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def _openvino(path: Path, x: Any) -> Callable[[], Any]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it then sends none
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    options |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    request = (
        importlib.import_module("openvino").Core().compile_model(path, "CPU", options).create_infer_request()
    )
    return lambda: request.infer([x])[0]


def _peers(stock: _Hidden, x: Tensor) -> dict[str, Callable[[], Any]]:
    """Each is given a graph of exactly these sizes."""
    peers = {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, "model.onnx")
        for name, load in {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}.items():
            try:
                importlib.import_module("onnx")
                if not path.exists():
                    torch.onnx.export(stock, (x,), path, input_names=["x"], dynamo=False)
                peers[name] = load(path, x.numpy())
            except ImportError as error:
                print(f"{name} is left out: {error}")
    return peers


def _medians(calls: dict[str, Callable[[], Any]], turns: int) -> dict[str, float]:
    counts = {name: max(1, int(0.1 / min(seconds(call) for _ in range(3)))) for name, call in calls.items()}
    return take_turns(
        {name: functools.partial(seconds, call, counts[name]) for name, call in calls.items()}, turns
    )[0]


@torch.no_grad()
def forward(turns: int, quick: bool) -> list[dict[str, Any]]:
    names, rows, table = ["Ferrule", "transformers", "ONNX Runtime", "OpenVINO"], [], []
    for name, config, shape in _WORK[: 2 if quick else None]:
        stock = _Hidden(hf.AutoModel.from_config(config(), add_pooling_layer=False)).eval()
        x = torch.randint(1000, shape) if len(shape) == 2 else torch.randn(shape)
        models = {"Ferrule": _Hidden(ferrule.accelerate(copy.deepcopy(stock.model))), "transformers": stock}
        calls: dict[str, Any] = {key: functools.partial(model, x) for key, model in models.items()}
        calls |= _peers(stock, x)
        for call in calls.values():
            torch.testing.assert_close(torch.as_tensor(call()), stock(x), rtol=0, atol=1e-3)
        times, work = _medians(calls, turns), f"{name}, {' x '.join(map(str, shape))}"
        peer = min((times[key] for key in names[2:] if key in times), default=None)
        rows.append({"work": work} | times)
        cells = [f"{times[key] * 1e3:.2f}" if key in times else "-" for key in names]
        table.append([work, *cells, f"{peer / times['Ferrule']:.2f}x" if peer else "-"])
    print_table(["milliseconds", *names, "over the faster peer (target 1.25x)"], table)
    return rows


@torch.no_grad()
def end_to_end(turns: int) -> list[dict[str, Any]]:
    t5: Any = hf.AutoConfig.for_model(
        "t5", d_ff=1024, num_layers=8, num_heads=6, feed_forward_proj="gated-gelu", tie_word_embeddings=False,
        decoder_start_token_id=0,
    )  # fmt: skip
    work: dict[str, tuple[Any, Tensor]] = {
        "Whisper-tiny, 30 s": (
            hf.WhisperForConditionalGeneration(hf.WhisperConfig()),
            torch.randn(1, 80, 3000),
        ),
        "flan-t5-small, 64 tokens": (hf.T5ForConditionalGeneration(t5), torch.randint(2, 1000, (1, 64))),
    }
    rows: list[dict[str, Any]] = []
    for name, (stock, x) in work.items():
        models = {"Ferrule": ferrule.accelerate(copy.deepcopy(stock)), "transformers": stock.eval()}
        calls: dict[str, Any] = {
            key: functools.partial(model.generate, x, min_new_tokens=48, max_new_tokens=48, **GREEDY)
            for key, model in models.items()
        }
        torch.testing.assert_close(*(call() for call in calls.values()))
        rows.append({"work": name} | _medians(calls, turns))
    print_table(
        ["seconds for 48 new tokens", "Ferrule", "transformers", "over transformers (target 2x)"],
        [
            [
                r["work"],
                f"{r['Ferrule']:.3f}",
                f"{r['transformers']:.3f}",
                f"{r['transformers'] / r['Ferrule']:.2f}x",
            ]
            for r in rows
        ],
    )
    return rows

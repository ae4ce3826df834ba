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

_CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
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


def peers_of(stock: torch.nn.Module, x: Tensor) -> dict[str, Callable[[], Any]]:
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


def medians(calls: dict[str, Callable[[], Any]], turns: int) -> dict[str, float]:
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
        calls |= peers_of(stock, x)
        for call in calls.values():
            torch.testing.assert_close(torch.as_tensor(call()), stock(x), rtol=0, atol=1e-3)
        times, work = medians(calls, turns), f"{name}, {' x '.join(map(str, shape))}"
        peer = min((times[key] for key in names[2:] if key in times), default=None)
        rows.append({"work": work} | times)
        cells = [f"{times[key] * 1e3:.2f}" if key in times else "-" for key in names]
        table.append([work, *cells, f"{peer / times['Ferrule']:.2f}x" if peer else "-"])
    print_table(["milliseconds", *names, "over the faster peer (target 1.25x)"], table)
    return rows


def _onnx_runtime_int8(stock: _Hidden, x: Tensor) -> Callable[[], Any]:
    tools = importlib.import_module("onnxruntime.quantization")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exported, quantized = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(stock, (x,), exported, input_names=["x"], dynamo=False)
        tools.quantize_dynamic(exported, quantized, weight_type=tools.QuantType.QInt8)
        return _onnx_runtime(quantized, x.numpy())


@torch.no_grad()
def in_int8(turns: int, quick: bool) -> list[dict[str, Any]] | str:
    """The cosine is the lowest of any passage's mean embedding, on the Python language reference."""
    try:
        stock = _Hidden(hf.AutoModel.from_pretrained(_CHECKPOINT, add_pooling_layer=False)).eval()
        text = importlib.import_module("pydoc_data.topics").topics["specialnames"]
        tokens = torch.tensor(hf.AutoTokenizer.from_pretrained(_CHECKPOINT)(text, verbose=False).input_ids)
    except OSError as error:
        print(f"\nNo encoder in int8, since {_CHECKPOINT} could not be loaded: {error}")
        return str(error)
    ours, rows, table = _Hidden(ferrule.accelerate(copy.deepcopy(stock.model), "int8")), [], []
    with tempfile.TemporaryDirectory() as folder:
        ferrule.export(ours, folder, [tokens[:32].view(2, 16), tokens[None, :16]])
        exported = ferrule.load_model(folder)
    for _, _, (batch, length) in _WORK[: 1 if quick else 3]:
        x = tokens[1 : 1 + batch * length].view(batch, length).clone()
        x[:, 0], x[:, -1] = tokens[0], tokens[-1]
        calls: dict[str, Any] = {"accelerated": functools.partial(ours, x)}
        calls["exported"] = functools.partial(exported, x.numpy())
        try:
            calls["ONNX Runtime"] = _onnx_runtime_int8(stock, x)
        except ImportError as error:
            print(f"ONNX Runtime is left out: {error}")
        wanted, times = stock(x).mean(1), medians(calls, turns)
        cosines = {
            name: float(torch.cosine_similarity(torch.as_tensor(call()).mean(1), wanted).min())
            for name, call in calls.items()
        }
        rows.append({"shape": (batch, length), "seconds": times, "cosine": cosines})
        cells = [f"{times[name] * 1e3:.2f}, {cosines[name]:.4f}" for name in calls]
        peer = times.get("ONNX Runtime")
        ratio = [", ".join(f"{peer / times[name]:.2f}x" for name in [*calls][:2])] if peer else ["-", "-"]
        table.append([f"{batch} x {length}", *cells, *ratio])
    header = "MiniLM-L6 in int8: milliseconds, cosine (target 0.999)"
    print_table([header, "accelerated", "exported", "ONNX Runtime", "over it (target 1.2x, 1.5x)"], table)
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
        rows.append({"work": name} | medians(calls, turns))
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

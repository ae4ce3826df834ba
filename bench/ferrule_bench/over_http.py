"""`ferrule serve` on real weights: its start, its cost over the engine, schemas, and retrieval."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import http.client
import importlib
import json
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers as hf

import ferrule
from ferrule._run.decoders import CACHE_TOKENS, Decoder
from ferrule._run.engine import Engine, Request
from ferrule._run.folder import Folder
from ferrule_bench.model_costs import CHECKPOINT
from ferrule_bench.prompts import prompts
from ferrule_bench.timing import print_table, seconds, settle

_ENCODERS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_TEXTS, _AT_ONCE, _NEW_TOKENS = 256, 16, 128
_QUERY = "How does a class change what an operator does?"
_WORDS = {"type": "array", "items": {"type": "string"}, "minItems": 30}
_SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "steps": _WORDS},
    "required": ["title", "steps"],
}


class Server:
    def __init__(self, process: subprocess.Popen[str], port: int) -> None:
        self.process, self.port = process, port

    def post(self, route: str, **body: Any) -> bytes:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", f"/v1/{route}", json.dumps(body))
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(response.read().decode())
            return response.read()

    def chat(self, text: str, **body: Any) -> int:
        """Gives the number of new tokens."""
        said = self.post("chat/completions", messages=[{"role": "user", "content": text}], **body)
        return int(re.findall(rb'"completion_tokens":(\d+)', said)[-1])

    @property
    def resident(self) -> int:
        return 1024 * int(
            re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0]
        )


@contextlib.contextmanager
def serving(*arguments: Any) -> Iterator[Server]:
    command = [
        sys.executable,
        "-m",
        "ferrule",
        "serve",
        *arguments,
        "--port=0",
        f"--threads={torch.get_num_threads()}",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if found := re.match(r"Serving .*:(\d+)/v1", line):
                    yield Server(process, int(found[1]))
                    return
            raise RuntimeError(line.strip())
        finally:
            process.send_signal(signal.SIGINT)


def _in_turns(contenders: dict[str, Callable[[], float]], turns: int) -> dict[str, float]:
    """Each gives its count of tokens or texts. These are the medians of those a second."""
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns + 1):
        for name, contender in contenders.items():
            settle(wakes=False)
            start = time.perf_counter()
            speeds[name].append(contender() / (time.perf_counter() - start))
    return {name: statistics.median(own[1:]) for name, own in speeds.items()}


def _start(folder: Path, turns: int) -> dict[str, float]:
    rows, asked = [], prompts()["chat"][0]
    for _ in range(turns):
        imported, start = (
            seconds(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True)),
            time.perf_counter(),
        )
        with serving(folder) as server:
            ready, resident = time.perf_counter() - start, server.resident
            first, *later = (seconds(functools.partial(server.chat, asked, max_tokens=16)) for _ in range(4))
        rows.append([ready, imported, resident, first, statistics.median(later)])
    figures = dict(
        zip(("ready", "import torch", "resident", "first", "later"), numpy.median(rows, 0), strict=True)
    )
    figures["files"] = sum(path.stat().st_size for path in folder.iterdir())
    print_table(
        ["SmolLM2-135M in int4, exported", "", "beside", "target"],
        [
            [title, f"{figures[ours] * unit:.0f}", f"{figures[other] * unit:.0f}", target]
            for title, ours, other, unit, target in (
                ("ms until ready; `import torch`", "ready", "import torch", 1e3, "less"),
                ("MB when idle; the folder", "resident", "files", 1e-6, "150 more"),
                ("ms for the first request; a later one", "first", "later", 1e3, "1.2x"),
            )
        ],
    )
    return figures


def _decoding(folder: Path, turns: int) -> dict[str, float]:
    """With no drafts, which would pay more for one text than for another."""
    opened, asked = Folder(folder, False), [*prompts()["chat"], *prompts()["new code"]]
    engine = Engine(Decoder(opened.programs, CACHE_TOKENS), no_drafts=True)
    stream = {"stream": True, "stream_options": {"include_usage": True}}

    def in_process() -> int:
        chats = (opened.text.encode_chat([{"role": "user", "content": text}]) for text in asked)
        return sum(
            len(out.scored) for _, out in engine.outputs([Request(chat, _NEW_TOKENS) for chat in chats])
        )

    with serving(folder, "--no-draft") as server, concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:

        def chats(count: int, **body: Any) -> Callable[[], int]:
            body |= {"max_tokens": _NEW_TOKENS, "ignore_eos": "response_format" not in body}
            return lambda: sum(pool.map(functools.partial(server.chat, **body), asked[:count]))

        schema = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
        speeds = _in_turns(
            {
                "16 in process": in_process,
                "16 whole": chats(16),
                "16 streamed": chats(16, **stream),
                "16 under a schema": chats(16, response_format=schema),
                "1 whole": chats(1),
                "1 under a schema": chats(1, response_format=schema),
            },
            turns,
        )
    bases = dict.fromkeys(("16 whole", "16 streamed"), "16 in process")
    bases |= {f"{n} under a schema": f"{n} whole" for n in (16, 1)}
    print_table(
        ["chats at once", "tokens a second", "beside", "ratio (target 0.95)"],
        [
            [n, f"{speeds[n]:.0f}", f"{speeds[b]:.0f}, {b}", f"{speeds[n] / speeds[b]:.2f}"]
            for n, b in bases.items()
        ],
    )
    return speeds


def _passages(tokenizer: Any) -> list[str]:
    """Of 10 to 250 tokens, from the Python language reference."""
    text, rng = (
        " ".join(importlib.import_module("pydoc_data.topics").topics["specialnames"].split()),
        random.Random(0),
    )
    spans = tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    ).offset_mapping
    places = [(rng.randrange(len(spans) - 250), rng.randint(8, 248)) for _ in range(_TEXTS)]
    return [text[spans[first][0] : spans[first + count - 1][1]] for first, count in places]


class _Head(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        result = self.model(input_ids, attention_mask, token_type_ids)[0]
        if result.ndim == 2:
            return result[:, 0]
        return torch.nn.functional.normalize((result * attention_mask[..., None]).sum(1))


def _onnx_runtime(stock: _Head, sample: Any, folder: Path) -> Any:
    """In int8, after its own fusions for transformers."""
    runtime, tools = map(importlib.import_module, ("onnxruntime", "onnxruntime.quantization"))
    runtime.disable_telemetry_events()
    names, options = ["input_ids", "attention_mask", "token_type_ids"], runtime.SessionOptions()
    paths = [str(folder / f"{name}.onnx") for name in ("float32", "fused", "int8")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        axes = {name: {0: "batch", 1: "length"} for name in names}
        torch.onnx.export(
            stock,
            tuple(sample[n] for n in names),
            paths[0],
            input_names=names,
            dynamic_axes=axes,
            dynamo=False,
        )
    importlib.import_module("onnxruntime.transformers.optimizer").optimize_model(paths[0]).save_model_to_file(
        paths[1]
    )
    tools.quantize_dynamic(
        paths[1], paths[2], weight_type=tools.QuantType.QInt8, extra_options={"DefaultTensorType": 1}
    )
    options.intra_op_num_threads = torch.get_num_threads()
    return runtime.InferenceSession(paths[2], options, providers=["CPUExecutionProvider"])


def _sorted_batches(run: Callable[[Any], Any], tokenizer: Any, items: list[Any], size: int) -> Any:
    tokens = tokenizer(items)
    order = numpy.argsort([*map(len, tokens.input_ids)])
    parts = (
        {key: [rows[i] for i in order[n : n + size]] for key, rows in tokens.items()}
        for n in range(0, len(order), size)
    )
    return numpy.concatenate([run(dict(tokenizer.pad(part, return_tensors="np"))) for part in parts])[
        numpy.argsort(order)
    ]


@torch.no_grad()
def _retrieval(task: str, folder: Path, turns: int) -> dict[str, float]:
    name, kind = _ENCODERS[task], hf.AutoModel if task == "embed" else hf.AutoModelForSequenceClassification
    tokenizer, stock = hf.AutoTokenizer.from_pretrained(name), _Head(kind.from_pretrained(name)).eval()
    texts = _passages(tokenizer)
    items: list[Any] = texts if task == "embed" else [(_QUERY, text) for text in texts]
    ferrule.export(ferrule.from_pretrained(name, "int8"), folder / task)
    session = _onnx_runtime(stock, tokenizer(items[:2], padding=True, return_tensors="pt"), folder)
    wanted = _sorted_batches(
        lambda x: stock(**{k: torch.from_numpy(v) for k, v in x.items()}), tokenizer, items, 8
    )
    with serving(folder / task) as server, concurrent.futures.ThreadPoolExecutor(4) as pool:

        def ask(own: list[str], form: str = "base64") -> Any:
            if task == "embed":
                return [
                    row["embedding"]
                    for row in json.loads(server.post("embeddings", input=own, encoding_format=form))["data"]
                ]
            results = json.loads(server.post("rerank", query=_QUERY, documents=own))["results"]
            return [row["relevance_score"] for row in sorted(results, key=lambda row: row["index"])]

        def ours(size: int) -> int:
            return sum(map(len, pool.map(ask, (texts[n : n + size] for n in range(0, len(texts), size)))))

        def theirs(size: int) -> Any:
            return _sorted_batches(lambda inputs: session.run(None, inputs)[0], tokenizer, items, size)

        contenders: dict[str, Any] = {f"{size} a request": functools.partial(ours, size) for size in (32, 1)}
        contenders |= {f"peer {size}": lambda size=size: len(theirs(size)) for size in (1, 4, 8, 32)}
        speeds, results = (
            _in_turns(contenders, turns),
            {"ours": numpy.array(ask(texts, "float")), "peer": theirs(8)},
        )
    peer = max(speed for key, speed in speeds.items() if key.startswith("peer"))
    cosines = {
        key: float(torch.cosine_similarity(torch.tensor(rows), torch.tensor(wanted), -1).min())
        for key, rows in results.items()
    }
    rows = [
        [key, f"{speeds[key]:.0f}", f"{speeds[key] / peer:.2f}x", f"{cosines['ours']:.4f}"]
        for key in [*speeds][:2]
    ]
    print_table(
        [f"{task} in int8", "texts a second", "over the peer (target 1.4x)", "cosine (target 0.999)"],
        [*rows, ["ONNX Runtime, at its best batch", f"{peer:.0f}", "", f"{cosines['peer']:.4f}"]],
    )
    return speeds | {f"cosine of {key}": value for key, value in cosines.items()}


def run(turns: int) -> dict[str, Any] | str:
    with tempfile.TemporaryDirectory() as name:
        try:
            ferrule.export(ferrule.from_pretrained(CHECKPOINT, "int4"), decoder := Path(name, "decoder"))
            figures = {"start": _start(decoder, turns), "decoding": _decoding(decoder, turns)}
            return figures | {task: _retrieval(task, Path(name), turns) for task in _ENCODERS}
        except (OSError, ImportError) as error:
            print(f"\nThe rest of `http` is left out, since it needs real weights and ONNX Runtime: {error}")
            return str(error)

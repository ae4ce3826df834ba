"""Many requests at once, a saved model's start, and the cost of pages. Random weights, so no drafts."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import gc
import importlib
import itertools
import json
import multiprocessing
import random
import re
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import tokenizers
import torch
import transformers

import ferrule
from ferrule.models.commands.generate import Clock
from ferrule_bench import llama_cpp_peer, over_http, pages
from ferrule_bench.generating import GREEDY
from ferrule_bench.llamas import config_of
from ferrule_bench.timing import Request, print_table, settle

Requests = list[tuple[list[int], int]]  # prompts, and the tokens to add to each
Times = list[list[float]]  # when each request's tokens came
_REQUESTS, _PROMPTS, _ANSWERS = 16, (16, 192), (64, 192)
_OURS = "Ferrule generate_batch, int4"
_TARGETS = {
    "Ferrule one at a time, int4": 3,
    "transformers generate_batch, float32": 5,
    "llama.cpp batched, Q4_0": 1.5,
}


def _requests(seed: int, scale: float) -> Requests:
    """The lengths are always the same, and the tokens new, so that no prefix is shared."""
    lengths, words = random.Random(0), random.Random(seed)
    return [
        (
            words.choices(range(1000), k=int(scale * lengths.randint(*_PROMPTS))),
            int(scale * lengths.randint(*_ANSWERS)),
        )
        for _ in range(_REQUESTS)
    ]


def _one_at_a_time(model: Any, requests: Requests) -> Times:
    times = []
    for prompt, count in requests:
        tokens, clock = torch.tensor([prompt]), Clock()
        model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=count,
            stopping_criteria=[clock],
            **GREEDY,
        )
        times.append(clock.times[1:])
    return times


def _batched(manager: Any, requests: Requests) -> Times:
    for prompt, count in requests:
        manager.add_request(prompt, max_new_tokens=count, record_timestamps=True)
    results = {result.request_id: result for result in itertools.islice(manager, len(requests))}
    return [
        results[name].timestamps for name in sorted(results, key=lambda name: int(name.removeprefix("req_")))
    ]


def _over_http(port: int, requests: Requests) -> Times:
    """The server joins the tokens that wait for a reader, so they are counted in the text."""

    def stream(prompt: list[int], count: int) -> list[float]:
        body = {
            "prompt": prompt,
            "ignore_eos": True,
            "max_tokens": count,
            "temperature": 0,
            "stream": True,
        }
        post = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(post) as response:
            return [time.perf_counter() for line in response for _ in re.findall(rb'[ "]w\d+', line)]

    with concurrent.futures.ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(stream, *zip(*requests, strict=True)))


def _contenders(
    stock: Any, folder: Path, stack: contextlib.ExitStack
) -> dict[tuple[str, str], Callable[[Requests], Times]]:
    def manager(model: Any, **options: Any) -> Callable[[Requests], Times]:
        config = transformers.ContinuousBatchingConfig(**options)
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        return functools.partial(
            _batched,
            stack.enter_context(
                model.continuous_batching_context_manager(greedy, continuous_batching_config=config)
            ),
        )

    ours, (alone, theirs, peer) = ferrule.from_pretrained(folder, None, "float16", draft=False), _TARGETS
    contenders: dict[tuple[str, str], Any] = {
        (_OURS, ""): manager(ours),
        (alone, ""): functools.partial(_one_at_a_time, ours),
    }
    contenders[theirs, ""] = manager(stock, num_blocks=3 * _REQUESTS, max_batch_tokens=512)
    try:
        contenders["ferrule serve, over HTTP", ""] = functools.partial(
            _over_http,
            stack.enter_context(over_http.serving(folder, "--kv-cache=float16", "--no-draft")).port,
        )
    except RuntimeError as error:
        print(f"The server is left out: {error}")
    try:
        model = llama_cpp_peer.Model(stock, folder, "Q4_0")
        for flash in (False, True):
            contenders[peer, f"flash {flash}"] = llama_cpp_peer.Context(
                model, "float16", flash, _REQUESTS
            ).batch_times
    except (ImportError, OSError, RuntimeError) as error:
        print(f"llama.cpp is left out: {error}")
    return contenders


def _figures(contender: Callable[[Requests], Times], requests: Requests) -> list[float]:
    settle()
    start = time.perf_counter()
    times = contender(requests)
    if [len(own) for own in times] != [count for _, count in requests]:
        raise RuntimeError(f"a contender made {[len(own) for own in times]} tokens")
    firsts, gaps = [own[0] - start for own in times], numpy.concatenate([numpy.diff(own) for own in times])
    speed = sum(map(len, times)) / (max(own[-1] for own in times) - start)
    return [
        speed,
        *(1e3 * float(numpy.percentile(waits, share)) for waits in (firsts, gaps) for share in (50, 95)),
    ]


def _load(shape: str, stock: Any, folder: Path, turns: int, scale: float) -> list[dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        contenders = _contenders(stock, folder, stack)
        measured: dict[tuple[str, str], list[list[float]]] = {key: [] for key in contenders}
        for turn in range(turns + 1):  # the first warms each up
            for key, contender in contenders.items():
                if turn < 2 or "float32" not in key[0]:
                    measured[key].append(_figures(contender, _requests(turn, scale if turn else 0.07)))
    best: dict[str, list[float]] = {}
    for (name, _), (_, *own) in measured.items():
        best[name] = max(best.get(name, []), [statistics.median(column) for column in zip(*own, strict=True)])
    header = ["tokens a second", "first token, ms: median", "95th", "between tokens, ms: median", "95th"]
    print_table(
        [f"{shape}, {_REQUESTS} requests at once", *header, "generate_batch over it (target)"],
        [
            [
                name,
                *(f"{figure:.{int(figure < 100)}f}" for figure in own),
                f"{best[_OURS][0] / own[0]:.2f}x ({_TARGETS[name]}x)" if name in _TARGETS else "",
            ]
            for name, own in best.items()
        ],
    )
    keys = (
        "tokens a second",
        "first token median",
        "first token 95th",
        "between tokens median",
        "between tokens 95th",
    )
    return [{"model": shape, "name": name} | dict(zip(keys, own, strict=True)) for name, own in best.items()]


def _resident(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _start_alone(folder: Path) -> tuple[float, int]:
    for name in ("ferrule.models", "transformers.models.llama.modeling_llama"):
        importlib.import_module(name)
    transformers.logging.disable_progress_bar()
    tokens, before, start = torch.arange(1, 9)[None], _resident("VmRSS"), time.perf_counter()
    ferrule.from_pretrained(folder).generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=1, **GREEDY
    )
    return time.perf_counter() - start, _resident("VmHWM") - before


def _start(shape: str, folder: Path) -> dict[str, Any]:
    """Each in a new process. The first finds no trace on the disk."""
    rows, size = [], (folder / "model.safetensors").stat().st_size
    for _ in range(4):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append(pool.apply(_start_alone, (folder,)))
    first, later, peak = (
        rows[0][0],
        statistics.median(row[0] for row in rows[1:]),
        max(row[1] for row in rows) / size,
    )
    print_table(
        [
            f"{shape}, saved in int4",
            "seconds to the first token (target 1)",
            "the first time",
            "peak memory over the file (target 1.15x)",
        ],
        [[f"{size / 1e6:.0f} MB", f"{later:.2f}", f"{first:.2f}", f"{peak:.2f}x"]],
    )
    return {"model": shape, "first": first, "later": later, "memory": peak}


def _saved(shape: str, folder: Path) -> Any:
    """Gives the float model. Each token of the tokenizer is a word."""
    stock = transformers.AutoModelForCausalLM.from_config(config_of(shape)).eval()
    stock.save_pretrained(folder / "float")
    ferrule.from_pretrained(folder / "float", "int4", calibration=torch.arange(64)[None]).save_pretrained(
        folder
    )
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(stock.config.vocab_size)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return stock


def run(request: Request) -> dict[str, Any]:
    """`--op` takes 135M and 1.2B, and the parts `load`, `start`, `pages` and `http`."""
    shapes, parts = ["135M", "1.2B"], ["load", "start", "pages", "http"]
    if unknown := set(request.only) - {*shapes, *parts}:
        raise ValueError(f"--op must be one of {', '.join(shapes + parts)}; got {unknown.pop()}")
    shapes = [name for name in shapes if name in request.only] or shapes[: 1 if request.quick else None]
    parts = [name for name in parts if name in request.only] or parts
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    results: dict[str, Any] = {"pages": pages.compare(request.quick)} if "pages" in parts else {}
    if "http" in parts:
        results["http"] = over_http.run(1 if request.quick else 5)
    for shape in shapes if {"load", "start"} & {*parts} else ():
        with tempfile.TemporaryDirectory() as name:
            stock = _saved(shape, folder := Path(name))
            if "start" in parts:
                results.setdefault("start", []).append(_start(shape, folder))
            if "load" in parts:
                turns = 1 if request.quick or shape == "1.2B" else 3
                results.setdefault("load", []).extend(
                    _load(shape, stock, folder, turns, 0.25 if request.quick else 1)
                )
        del stock
        gc.collect()
    return results

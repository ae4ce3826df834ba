"""The size, quality and speed of Llama models in each precision, beside their peers'."""

from __future__ import annotations

import copy
import functools
import gc
import importlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import ferrule
from ferrule_bench import llama_cpp_peer, onnx_genai_peer
from ferrule_bench.generating import Generating, take_turns
from ferrule_bench.timing import print_table

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "135M": (49152, 576, 1536, 30, 9, 3),
    "360M": (49152, 960, 2560, 32, 15, 5),
    "1.2B": (128256, 2048, 8192, 16, 32, 8),
    "1.7B": (49152, 2048, 8192, 24, 32, 32),
}
PUBLISHED = "135M", "360M", "1.7B"  # as SmolLM2
_LARGE = "1.2B", "1.7B"
# llama.cpp's files of each precision. Its default cache is float16.
PRECISIONS: dict[str, tuple[str, ...]] = {"float32": ("F32",), "int8": ("Q8_0",), "int4": ("Q4_0", "Q4_K_M")}
_FILES = "Q4_0", "Q4_K_M"  # which Ferrule reads too
PRECISIONS |= {name: (name,) for name in _FILES}
_OF_LARGE = "int8", "int4", "Q4_K_M"  # unless others are asked for
_PROMPT, _CONTEXTS = 512, (4096, 128)
_WORK = [*(f"decode at {length}" for length in reversed(_CONTEXTS)), f"prefill {_PROMPT}"]
_TARGETS: dict[tuple[str, str], tuple[float, ...]] = {
    ("135M", "float32"): (1.1, 2, 1.4),
    ("135M", "int8"): (1.3, 2.5, 1.4),
    ("1.2B", "int4"): (1.4, 2, 2),
    ("1.7B", "int4"): (1.4, 1, 3),
} | {(shape, name): (1.2, 1.2, 1.2) for shape in SHAPES for name in _FILES}
_MOST_DIVERGENCE = {"float32": 1e-3, "int8": 0.05, "int4": 1}  # past these, a contender is not doing the work


def config_of(shape: str) -> Any:
    sizes: dict[str, Any] = dict(zip(_SIZES, SHAPES[shape], strict=True))
    return transformers.LlamaConfig(
        **sizes, max_position_embeddings=8192, tie_word_embeddings=True, eos_token_id=None
    )


def _load(shape: str, quick: bool) -> tuple[Any, list[Tensor]]:
    """And passages of the Python language reference, which every Python has and no calibration has seen."""
    name = f"HuggingFaceTB/SmolLM2-{shape}-Instruct"
    if shape in PUBLISHED:
        try:
            stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            stock.generation_config.eos_token_id = None
            text = "\n".join(importlib.import_module("pydoc_data.topics").topics.values())
            tokens = torch.tensor(
                transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
            )
            return stock, [part[:_PROMPT] for part in tokens.chunk(1 if quick else 4)]
        except OSError as error:
            print(f"{shape} has random weights, since {name} could not be loaded: {error}")
    return transformers.AutoModelForCausalLM.from_config(config_of(shape)).eval(), [torch.arange(1, 17)]


def _peers(stock: Any, precision: str, cache: str, folder: Path) -> Iterator[tuple[tuple[str, str], Any]]:
    """Each with its name, and the setting that it is tried with."""
    try:
        for kind in PRECISIONS[precision]:
            model = llama_cpp_peer.Model(stock, folder, kind)
            for flash in (False, True):
                yield (f"llama.cpp {kind}", f"flash {flash}"), llama_cpp_peer.Context(model, cache, flash)
    except (ImportError, OSError, RuntimeError) as error:
        print(f"llama.cpp is left out: {error}")
    try:
        if precision == "int4" and stock.num_parameters() < 1e9:  # it fills a long cache by computing it
            yield ("ONNX Runtime GenAI int4", ""), onnx_genai_peer.Model(stock, folder)
    except (ImportError, OSError, RuntimeError) as error:
        print(f"ONNX Runtime GenAI is left out: {error}")


def _divergence(contender: Any, passages: list[Tensor], wanted: list[Tensor]) -> float:
    each = [
        (exact.exp() * (exact - contender.logits(tokens).float().log_softmax(1))).sum(1)
        for tokens, exact in zip(passages, wanted, strict=True)
    ]
    return float(torch.cat(each).mean())


def _measure(
    shape: str,
    stock: Any,
    passages: list[Tensor],
    wanted: list[Tensor],
    precision: str,
    folder: Path,
    turns: int,
) -> list[dict[str, Any]]:
    config, cache = stock.config, "float32" if precision == "float32" else "float16"
    options = (None, None) if precision == "float32" else (precision, cache)
    peers = dict(_peers(stock, precision, cache, folder))
    if stock.name_or_path and precision in ("int8", "int4"):  # the defaults, so the checkpoint's bfloat16
        ours = Generating(ferrule.from_pretrained(stock.name_or_path, precision))
        ours.model.generation_config.eos_token_id = None
    elif precision not in _FILES:
        ours = Generating(ferrule.accelerate(copy.deepcopy(stock), *options))
    elif peers:
        ours = Generating(ferrule.from_pretrained(folder / f"{precision}.gguf", None, cache))
    else:
        return []
    contenders = {(f"Ferrule {precision}", ""): ours} | peers
    contenders |= {("transformers float32", ""): Generating(stock)} if precision == "float32" else {}
    rows: dict[str, dict[str, Any]] = {}
    for (name, _), contender in contenders.items():
        if not (divergence := _divergence(contender, passages, wanted)) < _MOST_DIVERGENCE.get(precision, 1):
            raise RuntimeError(f"{name} diverges from the float32 model by {divergence:.3}")
        row = {"model": shape, "precision": precision, "name": name, "bytes": contender.bytes}
        rows.setdefault(name, row | {"KL": divergence if stock.name_or_path else None})
    first = next(iter(rows.values()))

    def record(work: str, speed: Callable[[Any], float], limit: Callable[[Any], float]) -> None:
        speeds = {key: functools.partial(speed, contender) for key, contender in contenders.items()}
        medians, limits = take_turns(speeds, turns)
        for (name, _), median in medians.items():
            rows[name][work] = max(rows[name].get(work, 0), median)
        first[f"{work}, limit"] = limit(limits)

    a_token = (
        2
        * config.num_hidden_layers
        * config.num_key_value_heads
        * config.head_dim
        * getattr(torch, cache).itemsize
    )
    for length in _CONTEXTS:
        for contender in contenders.values():
            contender.fill(length)
        record(
            f"decode at {length}",
            lambda contender: contender.decode_speed(8 if shape in _LARGE else 24),
            lambda limits: limits.bytes_a_second / (ours.bytes + a_token * length),  # noqa: B023
        )
    tokens = torch.randint(3, config.vocab_size, (_PROMPT,))
    products = sum(p.numel() for p in stock.model.layers.parameters())
    products += config.num_hidden_layers * config.hidden_size * _PROMPT
    record(
        _WORK[-1],
        lambda c: c.prefill_speed(tokens),
        lambda limits: limits.operations_a_second / (2 * products),
    )
    return list(rows.values())


def _summary(ours: dict[str, Any], *others: dict[str, Any]) -> list[str]:
    peers, cells = [row for row in others if not row["name"].startswith("transformers")], []
    for work, target in zip(_WORK, _TARGETS.get((ours["model"], ours["precision"]), (1, 1, 1)), strict=True):
        ratio = f"{ours[work] / max(row[work] for row in peers):.2f}x ({target}x), " if peers else ""
        cells.append(f"{ratio}{ours[work] / ours[f'{work}, limit']:.0%}")
    compares = peers and ours["KL"] is not None and ours["precision"] != "float32"
    quality = f"{ours['KL'] / peers[0]['KL']:.2f} of {peers[0]['name']}" if compares else "-"
    return [ours["model"], ours["precision"], *cells, quality]


@torch.no_grad()
def compare(shapes: list[str], precisions: list[str], quick: bool) -> list[dict[str, Any]]:
    groups = []
    for shape in shapes:
        (stock, passages), turns = _load(shape, quick), 3 if quick or shape in _LARGE else 5
        wanted = [stock(tokens[None]).logits[0].log_softmax(1) for tokens in passages]
        with tempfile.TemporaryDirectory() as folder:
            for precision in precisions or (_OF_LARGE if shape in _LARGE else PRECISIONS):
                groups.append(_measure(shape, stock, passages, wanted, precision, Path(folder), turns))
                gc.collect()
    rows = [row for group in groups for row in group]
    print("\nTokens a second. KL is the divergence from the float32 model, unless its weights are random.")
    print_table(
        ["model", "", "MB", "KL", *_WORK],
        [
            [
                r["model"],
                r["name"],
                f"{r['bytes'] / 1e6:.1f}",
                "-" if r["KL"] is None else f"{abs(r['KL']):.4f}",
            ]
            + [f"{r[work]:.1f}" for work in _WORK]
            for r in rows
        ],
    )
    print("\nOver the fastest peer (target), and the share of the bandwidth or, in prefill, the FMA peak.")
    print_table(
        ["model", "weights", *_WORK, "KL (target 1; int4 0.4; files 1.05)"],
        [_summary(*group) for group in groups if group],
    )
    return rows

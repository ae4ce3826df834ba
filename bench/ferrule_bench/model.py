"""Whole models through `model.generate`, against transformers, llama.cpp and PEFT. Weights are random."""

from __future__ import annotations

import copy
import functools
import gc
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import ferrule
from ferrule.models.summary import held_bytes
from ferrule_bench import decoders, encoders, llama_cpp_peer, model_costs
from ferrule_bench.generating import Speed, decode_speed, filled_cache, prefill_speed, take_turns
from ferrule_bench.timing import Request, print_table

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {"135M": (49152, 576, 1536, 30, 9, 3), "1.2B": (128256, 2048, 8192, 16, 32, 8)}
_PROMPT, _CONTEXTS = 512, (4096, 128)
_TARGETS = {
    ("decode, context 128", "float32"): (2.5, 1.1),
    ("decode, context 4096", "float32"): (3.5, 2),
    ("decode, context 128", "int8"): (7, 1.3),
    ("decode, context 4096", "int8"): (7, 2.5),
    ("prefill 512", "float32"): (1.4, 1.4),
    ("prefill 512", "int8"): (1.4, 1.4),
}
_CACHES = {"float32": "float32", "int8": "float16"}  # the second is llama.cpp's default
_ALLOWED_ERROR = {"float32": 0.01, "int8": 0.15}  # llama.cpp's flash attention rounds to float16


class Contenders(NamedTuple):
    stock: Any
    ours: dict[str, Any]
    theirs: dict[tuple[str, bool], llama_cpp_peer.Context]


def config_of(shape: str) -> Any:
    sizes: dict[str, Any] = dict(zip(_SIZES, SHAPES[shape], strict=True))
    return transformers.LlamaConfig(
        **sizes, max_position_embeddings=8192, tie_word_embeddings=True, eos_token_id=None
    )


@torch.no_grad()
def _load(shape: str, folder: Path) -> Contenders:
    stock: Any = transformers.LlamaForCausalLM(config_of(shape)).eval()
    ours = {
        "int8": ferrule.accelerate(copy.deepcopy(stock), "int8", _CACHES["int8"]),
        "float32": ferrule.accelerate(copy.deepcopy(stock)),
    }
    theirs: dict[tuple[str, bool], llama_cpp_peer.Context] = {}
    try:
        for precision, cache in _CACHES.items():
            model = llama_cpp_peer.Model(stock, folder, precision == "int8")
            theirs |= {
                (precision, flash): llama_cpp_peer.Context(model, cache, flash) for flash in (False, True)
            }
    except (ImportError, OSError, RuntimeError) as error:
        print(f"llama.cpp is left out: {error}")
    tokens = torch.arange(1, 9)[None]
    wanted = stock(tokens).logits[0, -1]
    answers = [("Ferrule", precision, model(tokens).logits[0, -1]) for precision, model in ours.items()]
    answers += [
        ("llama.cpp", precision, peer.feed(tokens[0].tolist())) for (precision, _), peer in theirs.items()
    ]
    for name, precision, logits in answers:
        if not (error_size := (logits - wanted).norm() / wanted.norm()) < _ALLOWED_ERROR[precision]:
            raise RuntimeError(f"{name}'s logits in {precision} are off by {error_size:.1%}")
    return Contenders(stock, ours, theirs)


def _rows(
    shape: str, work: str, speeds: dict[Any, float], limit: Callable[[str], float]
) -> list[dict[str, Any]]:
    return [
        {
            "shape": shape,
            "work": work,
            "weights": precision,
            "Ferrule": speeds[precision],
            "transformers": speeds["stock"],
            "llama.cpp": {
                f"flash {'on' if flash else 'off'}": speeds[precision, flash]
                for flash in (False, True)
                if (precision, flash) in speeds
            },
            "limit": limit(precision),
        }
        for precision in _CACHES
    ]


def _decode(shape: str, c: Contenders, length: int, turns: int) -> list[dict[str, Any]]:
    config, count = c.stock.config, 32 if shape == "135M" else 6
    speeds: dict[Any, Speed] = {
        "stock": functools.partial(decode_speed, c.stock, filled_cache(config, length), count // 3)
    }
    for precision, model in c.ours.items():
        speeds[precision] = functools.partial(decode_speed, model, filled_cache(config, length), count)
    for key, peer in c.theirs.items():
        if length == _CONTEXTS[0]:
            peer.fill(length)
        speeds[key] = functools.partial(peer.decode_speed, length, count // 2)
    medians, limits = take_turns(speeds, turns)
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * length
    return _rows(
        shape,
        f"decode, context {length}",
        medians,
        lambda p: (
            limits.bytes_a_second / (held_bytes(c.ours[p]) + cached * getattr(torch, _CACHES[p]).itemsize)
        ),
    )


def _prefill(shape: str, c: Contenders, turns: int) -> list[dict[str, Any]]:
    config, tokens = c.stock.config, torch.randint(c.stock.config.vocab_size, (1, _PROMPT))
    speeds: dict[Any, Speed] = {
        name: functools.partial(prefill_speed, model, tokens)
        for name, model in ({"stock": c.stock} | c.ours).items()
    }
    speeds |= {
        key: functools.partial(peer.prefill_speed, tokens[0].tolist()) for key, peer in c.theirs.items()
    }
    medians, limits = take_turns(speeds, turns)
    products = (
        sum(p.numel() for p in c.stock.model.layers.parameters())
        + config.num_hidden_layers * config.hidden_size * _PROMPT
    )
    return _rows(shape, f"prefill {_PROMPT}", medians, lambda _: limits.operations_a_second / (2 * products))


def _print(rows: list[dict[str, Any]]) -> None:
    table = []
    for row in sorted(
        rows, key=lambda row: (row["shape"] != "135M", list(_TARGETS).index((row["work"], row["weights"])))
    ):
        ours, peer = row["Ferrule"], max(row["llama.cpp"].values(), default=None)
        targets = _TARGETS[row["work"], row["weights"]] if row["shape"] == "135M" else (1, 1)
        table.append(
            [
                row["shape"],
                row["work"],
                row["weights"],
                f"{ours:.1f}",
                f"{row['transformers']:.1f}",
                f"{peer:.1f}" if peer else "-",
                f"{ours / row['transformers']:.2f}x ({targets[0]}x)",
                f"{ours / peer:.2f}x ({targets[1]}x)" if peer else "-",
                f"{ours / row['limit']:.0%}",
            ]
        )
    print(
        "\nTokens a second. The limit is memory bandwidth for decode, and the float32 FMA peak for prefill."
    )
    print_table(
        [
            "model",
            "work",
            "weights",
            "Ferrule",
            "transformers",
            "llama.cpp",
            "over transformers (target)",
            "over llama.cpp (target)",
            "of limit",
        ],
        table,
    )


def _adapters(turns: int) -> dict[str, Any]:
    try:
        peft = importlib.import_module("peft")
    except ImportError as error:
        print(f"\nAdapters are left out: {error}")
        return {"error": str(error)}
    config, names = config_of("135M"), [f"adapter{i}" for i in range(8)]
    lora = functools.partial(
        peft.LoraConfig, task_type="CAUSAL_LM", r=16, target_modules="all-linear", init_lora_weights=False
    )
    stock = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora(), names[0])
    for name in names[1:]:
        stock.add_adapter(name, lora())
    models = {"peft": stock.eval(), "Ferrule": ferrule.accelerate(copy.deepcopy(stock))}
    with torch.no_grad():
        logits = [model(torch.arange(8)[:, None], adapter_names=names).logits for model in models.values()]
    torch.testing.assert_close(logits[1], logits[0], rtol=0, atol=1e-3)
    speeds = {
        name: functools.partial(decode_speed, model, filled_cache(config, 128, 8), 6, 8, adapter_names=names)
        for name, model in models.items()
    }
    medians, _ = take_turns(speeds, turns)
    print_table(
        ["135M, float32, context 128", "Ferrule", "peft", "over peft (target)"],
        [
            [
                "decode, 8 rows with 8 adapters of rank 16",
                f"{medians['Ferrule']:.1f}",
                f"{medians['peft']:.1f}",
                f"{medians['Ferrule'] / medians['peft']:.2f}x (3x)",
            ]
        ],
    )
    return medians


def run(request: Request) -> dict[str, Any]:
    """`--op` takes a shape, decoders, encoders, seq2seq, start, adapters, memory or perplexity."""
    parts = (*SHAPES, "decoders", "encoders", "seq2seq", "start", "adapters", "memory", "perplexity")
    wanted = request.only or [part for part in parts if not (request.quick and part == "1.2B")]
    if unknown := set(wanted) - set(parts):
        raise ValueError(f"--op must be one of {', '.join(parts)}; got {unknown.pop()}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    rows, turns = [], 3 if request.quick else 7
    for shape in [shape for shape in SHAPES if shape in wanted]:
        with tempfile.TemporaryDirectory() as folder:
            contenders = _load(shape, Path(folder))
            for length in _CONTEXTS:
                rows += _decode(shape, contenders, length, turns if shape == "135M" else 3)
            rows += _prefill(shape, contenders, min(turns, 5) if shape == "135M" else 1)
        del contenders
        gc.collect()
    if rows:
        _print(rows)
    others: dict[str, Callable[[], Any]] = {
        "decoders": lambda: decoders.decode(turns, request.quick),
        "encoders": lambda: encoders.forward(turns, request.quick),
        "seq2seq": lambda: encoders.end_to_end(turns),
        "start": lambda: decoders.start(config_of("135M")),
        "adapters": lambda: _adapters(turns),
        "memory": lambda: model_costs.memory(config_of("135M")),
        "perplexity": lambda: model_costs.perplexity(request.quick),
    }
    return {"speeds": rows} | {name: measure() for name, measure in others.items() if name in wanted}

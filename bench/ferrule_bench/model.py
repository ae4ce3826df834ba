"""Whole models, against transformers, PEFT and other runtimes."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import transformers

import ferrule
from ferrule_bench import decoders, encoders, engine, exported, hybrids, images, llamas, model_costs, speech
from ferrule_bench.generating import decode_speed, filled_cache, take_turns
from ferrule_bench.llamas import PRECISIONS, PUBLISHED, SHAPES, config_of
from ferrule_bench.timing import Request, print_table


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
    """`--op` takes the parts below, and the shapes and precisions of Llama."""
    turns = 3 if request.quick else 7
    suite = engine.Suite(turns, request.quick)
    others: dict[str, Callable[[], Any]] = {
        **{part: functools.partial(suite.run, part) for part in ("decode", "drafts", "crowded")},
        "decoders": lambda: decoders.decode(turns, request.quick),
        "hybrids": lambda: hybrids.compare(turns, request.quick),
        "speech": lambda: speech.transcribe(turns),
        "encoders": lambda: encoders.forward(turns, request.quick),
        "encoders-int8": lambda: encoders.in_int8(turns, request.quick),
        "images": lambda: images.forward(turns, request.quick),
        "seq2seq": lambda: encoders.end_to_end(turns),
        "start": lambda: decoders.start(config_of("135M")),
        "exported": lambda: exported.decoder(turns),
        "adapters": lambda: _adapters(turns),
        "memory": lambda: model_costs.memory(config_of("135M")),
        "perplexity": lambda: model_costs.perplexity(request.quick),
    }
    parts = (*SHAPES, *PRECISIONS, *others)
    if unknown := set(request.only) - set(parts):
        raise ValueError(f"--op must be one of {', '.join(parts)}; got {unknown.pop()}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    wanted = request.only or [*others]
    shapes, precisions = ([name for name in names if name in wanted] for names in (SHAPES, PRECISIONS))
    rows = []
    if shapes or precisions or not request.only:
        shapes = shapes or list(PUBLISHED)[: 1 if request.quick else None]
        rows = llamas.compare(shapes, precisions, request.quick)
    return {"speeds": rows} | {name: measure() for name, measure in others.items() if name in wanted}

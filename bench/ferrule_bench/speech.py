"""Whisper-base in int8, against CTranslate2's, for 30 seconds of sound and 48 tokens."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import ferrule
from ferrule_bench.encoders import medians
from ferrule_bench.timing import print_table

_NAME, _TOKENS = "openai/whisper-base", 48
_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def _peer(features: Tensor, end: int) -> Callable[[], list[int]]:
    api = importlib.import_module("ctranslate2")
    with tempfile.TemporaryDirectory() as folder:
        api.converters.TransformersConverter(_NAME).convert(folder, quantization="int8", force=True)
        model = api.models.Whisper(folder, compute_type="int8", intra_threads=torch.get_num_threads())
    given = api.StorageView.from_array(features.numpy())
    # It makes half of its max_length.
    options = {"beam_size": 1, "max_length": 2 * _TOKENS, "suppress_tokens": [end]}
    return lambda: model.generate(given, [_PROMPT], **options)[0].sequences_ids[0]


@torch.no_grad()
def transcribe(turns: int) -> dict[str, float]:
    model, sound = ferrule.from_pretrained(_NAME, "int8"), torch.randn(30 * 16000) / 10
    features = hf.AutoFeatureExtractor.from_pretrained(_NAME)(
        sound, sampling_rate=16000, return_tensors="pt"
    ).input_features
    options = {"language": "en", "task": "transcribe", "min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
    calls: dict[str, Callable[[], Any]] = {"Ferrule": lambda: model.generate(features, **options)[0]}
    try:
        calls["CTranslate2"] = _peer(features, model.generation_config.eos_token_id)
    except ImportError as error:
        print(f"CTranslate2 is left out: {error}")
    for name, call in calls.items():
        if (count := len(call())) != _TOKENS:
            raise RuntimeError(f"{name} made {count} tokens, and not {_TOKENS}")
    times = medians(calls, turns)
    ours, theirs = times["Ferrule"], times.get("CTranslate2", float("nan"))
    print_table(
        ["seconds", "Ferrule", "CTranslate2", "over it (target 1.7x)"],
        [["Whisper-base, int8", f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.2f}x"]],
    )
    return times

"""ONNX Runtime GenAI in int4, on a model that its own builder converts."""

from __future__ import annotations

import importlib
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

_CAPACITY, _BATCH = 4352, 512


def _build(stock: Any, folder: Path) -> Path:
    source, built = folder / "checkpoint", folder / "onnx"
    stock.save_pretrained(source)
    transformers.BertTokenizer({"[UNK]": 0}, eos_token="[UNK]").save_pretrained(
        source
    )  # it wants one to copy
    # An accuracy level of 4 rounds the inputs to int8, which is its fastest form.
    options = ["-i", source, "-o", built, "-c", folder, "-p", "int4", "-e", "cpu", "--extra_options"]
    options += ["int4_accuracy_level=4", "hf_token=false", "shared_embeddings=true"]
    command: list[Any] = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"its builder failed: {done.stderr[-500:]}")
    return built


class Model:
    def __init__(self, stock: Any, folder: Path) -> None:
        self.api = importlib.import_module("onnxruntime_genai")
        self.api.disable_telemetry_events()
        built = _build(stock, folder)
        self.bytes = sum(file.stat().st_size for file in built.glob("model.onnx*"))
        config, session = self.api.Config(str(built)), {"intra_op_num_threads": torch.get_num_threads()}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self.model = self.api.Model(config)
        self.filled, self.length = self._generator(), 0

    def _generator(self) -> Any:
        parameters = self.api.GeneratorParams(self.model)
        parameters.set_search_options(do_sample=False, max_length=_CAPACITY, min_length=_CAPACITY)
        return self.api.Generator(self.model, parameters)

    def logits(self, tokens: Tensor) -> Tensor:
        generator = self._generator()
        generator.append_tokens(tokens.int().numpy())
        return torch.from_numpy(generator.get_output("logits"))[0]

    def fill(self, length: int) -> None:
        for part in torch.randint(3, 1000, (max(length - self.length, 0),)).int().split(_BATCH):
            if len(part):
                self.filled.append_tokens(part.numpy())
        self.length = length

    def decode_speed(self, count: int) -> float:
        self.filled.rewind_to(self.length - 1)
        self.filled.append_tokens(torch.tensor([3]).int().numpy())
        self.filled.generate_next_token()
        start = time.perf_counter()
        for _ in range(count):
            self.filled.generate_next_token()
        return count / (time.perf_counter() - start)

    def prefill_speed(self, tokens: Tensor) -> float:
        generator, start = self._generator(), time.perf_counter()
        generator.append_tokens(tokens.int().numpy())
        generator.generate_next_token()
        return len(tokens) / (time.perf_counter() - start)

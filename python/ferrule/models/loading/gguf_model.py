"""A GGUF file, as the config, the weights and the tokenizer of a transformers model."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

if importlib.util.find_spec("gguf") is None:
    raise ModuleNotFoundError("a GGUF file needs the gguf package; install Ferrule's `models` extra")

import gguf

from ferrule.models.loading import gguf_file
from ferrule.models.loading.gguf_config import make_config
from ferrule.models.loading.gguf_keys import sampling_of
from ferrule.models.loading.gguf_tokenizer import Vocabulary
from ferrule.models.loading.gguf_weights import FLOATS, values_of, weights_of


class GgufModel:
    def __init__(self, name: str, find: Callable[[str], Path]) -> None:
        """`find` gives the path of a file by its name."""
        self.path = find(name)
        with self._naming_the_file():
            self.metadata, entries = gguf_file.read(name, find)
            # Ollama keeps a vision tower in the same file.
            self.entries = {key: own for key, own in entries.items() if not key.startswith(("v.", "mm."))}
            self._check()
            size = self.entries["token_embd.weight"].shape[0]
            ropes = {key: self.entries.pop(key) for key in entries if key.startswith("rope_")}
            factors = {key: values_of(own.blocks, own.type).float() for key, own in ropes.items()}
            self.vocabulary = vocabulary = Vocabulary(self.metadata, size)
            ends = vocabulary.ends
            given = {
                "vocab_size": size,
                "tie_word_embeddings": "output.weight" not in self.entries,
                "bos_token_id": vocabulary.named("bos"),
                "pad_token_id": vocabulary.named("padding"),
                "eos_token_id": ends if ends[1:] else next(iter(ends), None),
            }
            self.config = make_config(self.metadata, given, factors, self.entries)
            self.generation = sampling_of(self.metadata) | {"suppress_tokens": vocabulary.suppressed or None}
        kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        self.config.architectures = [kind.__name__]
        self.is_quantized = any(entry.type.name not in FLOATS for entry in self.entries.values())

    @contextlib.contextmanager
    def _naming_the_file(self, part: str = "") -> Iterator[None]:
        try:
            yield
        except (ValueError, StrictDataclassError) as error:
            raise ValueError(f"{part}{self.path} cannot be loaded, since {error}") from None

    def _check(self) -> None:
        if "token_embd.weight" not in self.entries:
            raise ValueError("it is not a language model: it has no token_embd.weight")
        layers = self.metadata.get(f"{self.metadata.get('general.architecture')}.block_count")
        if type(layers) is int and layers > len(self.entries):
            raise ValueError(f"it is damaged: it counts {layers} blocks, but has {len(self.entries)} tensors")
        for kind, name in {entry.type: name for name, entry in self.entries.items()}.items():
            try:
                values_of(torch.zeros(1, 1, gguf.GGML_QUANT_SIZES[kind][1], dtype=torch.uint8), kind)
            except NotImplementedError:
                raise ValueError(f"{name} is {kind.name}, which the gguf package cannot unpack") from None

    def tokenizer(self) -> Any:
        if not self.vocabulary.tokens:
            raise ValueError(f"{self.path} has no tokenizer")
        with self._naming_the_file("the tokenizer of "):
            return self.vocabulary.tokenizer()

    def tensors(self, skeleton: Any) -> dict[str, Tensor]:
        """`skeleton` is the model, on the meta device."""
        with self._naming_the_file():
            return weights_of(self.entries, self.metadata["general.architecture"], skeleton)

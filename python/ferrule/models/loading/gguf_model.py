"""A GGUF file's tensors, as the weights of a transformers model."""

from __future__ import annotations

import contextlib
import dataclasses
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

from ferrule._torch.builtin import ops
from ferrule.models.loading import gguf_file
from ferrule.models.loading.gguf_config import make_config, sampling_of
from ferrule.models.loading.gguf_tokenizer import Vocabulary
from ferrule.models.weights.deferred import Stored, deferred
from ferrule.models.weights.formats import OF_GGUF, PANEL, of_dtype

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_WEIGHTS_AT_ONCE = 1 << 20


def _values(blocks: Tensor, kind: Any) -> Tensor:
    if kind.name in _FLOATS:
        return blocks.flatten(-2).view(_FLOATS[kind.name])
    return torch.from_numpy(gguf.dequantize(blocks.flatten(-2).numpy(), kind))


@dataclasses.dataclass
class _Matrix:
    blocks: Tensor
    type: Any
    order: Tensor | None  # of the rows

    def _blocks(self, rows: slice) -> Tensor:
        return self.blocks[rows if self.order is None else self.order[rows]]

    def read(self) -> Tensor:
        return _values(self._blocks(slice(None)), self.type)

    def pack(self, rows: slice, columns: slice) -> Stored:
        blocks, name, width = self._blocks(rows), self.type.name, gguf.GGML_QUANT_SIZES[self.type][0]
        if name in OF_GGUF and not columns.start % width and not columns.stop % width:
            return Stored(
                ops.pack_blocks(blocks[:, columns.start // width : columns.stop // width], OF_GGUF[name]),
                OF_GGUF[name],
            )
        step, data = max(_WEIGHTS_AT_ONCE // (PANEL * blocks.shape[1] * width), 1), None
        for first in range(0, len(blocks), step * PANEL):
            part = ops.pack_weight(
                _values(blocks[first : first + step * PANEL], self.type)[:, columns],
                _FLOATS.get(name, torch.int8),
            )
            data = part.new_empty(-(-len(blocks) // PANEL), *part.shape[1:]) if data is None else data
            data[first // PANEL :][:step] = part
        assert data is not None
        return Stored(data, of_dtype(data.dtype))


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
            factors = {key: _values(own.blocks, own.type).float() for key, own in ropes.items()}
            self.vocabulary = vocabulary = Vocabulary(self.metadata, size)
            ends = vocabulary.ends
            given = {
                "vocab_size": size,
                "tie_word_embeddings": "output.weight" not in self.entries,
                "bos_token_id": vocabulary.named("bos"),
                "pad_token_id": vocabulary.named("padding"),
                "eos_token_id": ends if ends[1:] else next(iter(ends), None),
            }
            self.config = make_config(self.metadata, given, factors)
            self.generation = sampling_of(self.metadata) | {"suppress_tokens": vocabulary.suppressed or None}
        kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        self.config.architectures = [kind.__name__]
        self.architecture = self.metadata["general.architecture"]
        if self.config.model_type == "llama":
            self.config.attention_bias, self.config.mlp_bias = (
                f"blk.0.{name}.bias" in self.entries for name in ("attn_q", "ffn_up")
            )
        self.is_quantized = any(entry.type.name not in _FLOATS for entry in self.entries.values())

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
                _values(torch.zeros(1, 1, gguf.GGML_QUANT_SIZES[kind][1], dtype=torch.uint8), kind)
            except NotImplementedError:
                raise ValueError(f"{name} is {kind.name}, which the gguf package cannot unpack") from None

    def tokenizer(self) -> Any:
        if not self.vocabulary.tokens:
            raise ValueError(f"{self.path} has no tokenizer")
        with self._naming_the_file("the tokenizer of "):
            return self.vocabulary.tokenizer()

    def _tensor(self, name: str, shape: torch.Size, unused: set[str]) -> Tensor:
        if name not in self.entries:
            raise ValueError(f"it lacks {name}")
        kind, stored, blocks = self.entries[name]
        if stored != shape:
            raise ValueError(f"its metadata makes {name} {list(shape)}, but that is {list(stored)}")
        unused.discard(name)
        order = None
        if self.architecture == "llama" and name.split(".")[-2] in (
            "attn_q",
            "attn_k",
        ):  # it rotates neighbours, not halves
            order = torch.arange(shape[0]).view(-1, self.config.head_dim // 2, 2).mT.flatten()
        if len(shape) == 1:
            values = _values(blocks, kind).float() - int(
                self.architecture.startswith("gemma") and "norm" in name
            )
            return values if order is None else values[order]
        each = [_Matrix(own, kind, order) for own in (blocks if len(shape) == 3 else [blocks])]
        is_plain = kind.name == "F32"
        matrices: list[Tensor] = [
            deferred(shape[-2:], torch.float32, m.read, None if is_plain else m.pack) for m in each
        ]
        return torch.stack(matrices) if len(shape) == 3 else matrices[0]

    def tensors(self, skeleton: Any) -> dict[str, Tensor]:
        """`skeleton` is the model, on the meta device."""
        number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        names, tensors, unused = (
            gguf.get_tensor_name_map(number, self.config.num_hidden_layers),
            {},
            set(self.entries),
        )
        with self._naming_the_file():
            for name, parameter in skeleton.named_parameters():
                shape, stem = (
                    parameter.shape,
                    f"blk.{name.split('.')[2]}.ffn" if parameter.ndim == 3 else None,
                )
                if stem and name.endswith("gate_up_proj"):
                    half = torch.Size((shape[0], shape[1] // 2, shape[2]))
                    tensors[name] = torch.cat(
                        [self._tensor(f"{stem}_{part}_exps.weight", half, unused) for part in ("gate", "up")],
                        1,
                    )
                else:
                    own = f"{stem}_down_exps.weight" if stem else names.get_name(name, (".weight", ".bias"))
                    tensors[name] = self._tensor(own or name, shape, unused)
            if unused:
                raise ValueError(f"it has {min(unused)[:60]}, which Ferrule cannot honour")
        return tensors

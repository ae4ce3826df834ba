"""llama.cpp on the weights of a transformers Llama, through llama-cpp-python's bindings of its C API."""

from __future__ import annotations

import copy
import ctypes
import functools
import importlib
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}
_CACHE_TYPES = {"float32": 0, "float16": 1}
_BATCH, _CAPACITY = 512, 4352


@functools.cache
def _api() -> tuple[Any, Any]:
    api = importlib.import_module("llama_cpp")
    silence = api.llama_log_callback(lambda level, text, data: None)
    api.llama_log_set(silence, None)
    api.llama_backend_init()
    return api, silence


def require() -> None:
    """Raises ImportError if it is not installed."""
    _api()


def _write_gguf(model: Any, path: Path) -> None:
    gguf, config = importlib.import_module("gguf"), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, weight in model.named_parameters():
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours)
        if "attn_q" in name or "attn_k" in name:  # it rotates neighbours, where transformers rotates halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(name, weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Model:
    """`kind` is F32, or a type of file that llama.cpp's own quantiser makes."""

    def __init__(self, stock: Any, folder: Path, kind: str) -> None:
        self.api, self.config = _api()[0], stock.config
        original, path = folder / "F32.gguf", folder / f"{kind}.gguf"
        if not original.exists():
            _write_gguf(stock, original)
        if path != original:
            settings = self.api.llama_model_quantize_default_params()
            settings.ftype = getattr(self.api, f"LLAMA_FTYPE_MOSTLY_{kind}")
            if self.api.llama_model_quantize(bytes(original), bytes(path), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp could not make {kind}")
        self.bytes = path.stat().st_size
        self.handle = self.api.llama_model_load_from_file(bytes(path), self.api.llama_model_default_params())
        if not self.handle:
            raise RuntimeError("llama.cpp could not load the model")

    def __del__(self) -> None:
        if getattr(self, "handle", None):
            self.api.llama_model_free(self.handle)

    def with_the_same_cache(self) -> Model:
        """A model that fills a cache of the same shape in a fraction of the time."""
        config = copy.deepcopy(self.config)
        config.update({"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32})
        config.num_attention_heads = config.num_key_value_heads
        with tempfile.TemporaryDirectory() as folder:
            return Model(transformers.LlamaForCausalLM(config), Path(folder), "F32")


class Context:
    def __init__(self, model: Model, cache: str, flash: bool, sequences: int = 1) -> None:
        self.model, self.api, self.options = model, model.api, (cache, flash)
        self.bytes, self.length = model.bytes, 0
        settings = self.api.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = _CAPACITY, _BATCH, _BATCH
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.type_k = settings.type_v = _CACHE_TYPES[cache]
        if sequences > 1:
            settings.n_seq_max, settings.n_ctx = sequences, sequences * _BATCH
        settings.flash_attn_type = int(flash)
        self.handle = self.api.llama_init_from_model(model.handle, settings)
        if not self.handle:
            raise RuntimeError("llama.cpp could not make a context")

    def __del__(self) -> None:
        if getattr(self, "handle", None):
            self.api.llama_free(self.handle)

    def feed(self, tokens: list[int]) -> Tensor:
        """The logits that follow."""
        for first in range(0, len(tokens), _BATCH):
            part = tokens[first : first + _BATCH]
            array = (ctypes.c_int32 * len(part))(*part)
            if self.api.llama_decode(self.handle, self.api.llama_batch_get_one(array, len(part))):
                raise RuntimeError("llama_decode failed")
        return self._floats(self.api.llama_get_logits_ith(self.handle, -1), 1)

    def _decode(self, rows: list[tuple[int, int, int, bool]]) -> Tensor:
        """Each row is a token, its position, its sequence and whether its logits are wanted."""
        batch = self.api.llama_batch_init(len(rows), 0, 1)
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        failed = self.api.llama_decode(self.handle, batch)
        self.api.llama_batch_free(batch)
        if failed:
            raise RuntimeError("llama_decode failed")
        count = sum(row[3] for row in rows)
        return self._floats(self.api.llama_get_logits(self.handle), count) if count else torch.empty(0, 1)

    def logits(self, tokens: Tensor) -> Tensor:
        self.keep(0)
        return self._decode([(token, i, 0, True) for i, token in enumerate(tokens.tolist())]).clone()

    def batch_times(self, requests: list[tuple[list[int], int]]) -> list[list[float]]:
        """When each request's tokens came. As in its server, prompts fill the room that decoding leaves."""
        self.api.llama_memory_clear(self.api.llama_get_memory(self.handle), True)
        waiting = [
            (token, i, index, i == len(prompt) - 1)
            for index, (prompt, _) in enumerate(requests)
            for i, token in enumerate(prompt)
        ]
        times: list[list[float]] = [[] for _ in requests]
        while waiting:
            rows, waiting = sorted(waiting[:_BATCH], key=lambda row: row[2:0:-1]), waiting[_BATCH:]
            tokens, now = self._decode(rows).numpy().argmax(1).tolist(), time.perf_counter()
            for token, (_, position, index, _) in zip(tokens, [row for row in rows if row[3]], strict=True):
                times[index].append(now)
                waiting[:0] = (
                    [(token, position + 1, index, True)] if len(times[index]) < requests[index][1] else []
                )
        return times

    def _floats(self, pointer: Any, rows: int) -> Tensor:
        array = ctypes.c_float * (rows * self.model.config.vocab_size)
        return torch.frombuffer(
            ctypes.cast(pointer, ctypes.POINTER(array)).contents, dtype=torch.float32
        ).view(rows, -1)

    def keep(self, length: int) -> None:
        memory = self.api.llama_get_memory(self.handle)
        self.api.llama_memory_seq_rm(memory, 0, length, -1)
        if self.api.llama_memory_seq_pos_max(memory, 0) != length - 1:
            raise RuntimeError(f"llama.cpp's cache does not hold {length} tokens")

    def fill(self, length: int) -> None:
        self.keep(0)
        self.length, donor = length, Context(self.model.with_the_same_cache(), *self.options)
        donor.feed(torch.randint(32, (length,)).tolist())
        size = self.api.llama_state_seq_get_size(donor.handle, 0)
        state = (ctypes.c_uint8 * size)()
        self.api.llama_state_seq_get_data(donor.handle, state, size, 0)
        self.api.llama_state_seq_set_data(self.handle, state, size, 0)

    def decode_speed(self, count: int) -> float:
        self.keep(self.length)
        logits, start = self.feed([1]), time.perf_counter()
        for _ in range(count):
            logits = self.feed([int(logits.numpy().argmax())])
        return count / (time.perf_counter() - start)

    def prefill_speed(self, tokens: Tensor) -> float:
        self.keep(0)
        start = time.perf_counter()
        self.feed(tokens.tolist())
        return len(tokens) / (time.perf_counter() - start)

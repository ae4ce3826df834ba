"""`ferrule serve`, for models that are not exported."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import distributed

from ferrule._run.engine import Request
from ferrule._run.folder import Folder
from ferrule._run.options import unknown
from ferrule._run.text import Text, checked
from ferrule.models import adapters, parallel
from ferrule.models.commands.ranks import ranks
from ferrule.models.conversion import accelerate
from ferrule.models.export import export, sentences
from ferrule.models.generation import requests, step
from ferrule.models.generation.decoder import Decoder
from ferrule.models.generation.engines import new_engine
from ferrule.models.loading import companions, from_pretrained
from ferrule.models.loading.checkpoint import Checkpoint
from ferrule.models.settings import use_threads
from ferrule.serving import server
from ferrule.serving.generator import Generator
from ferrule.serving.models import Options, Served, of_folder
from ferrule.serving.worker import Worker

_PAGE_SIZE = 64
_WARPERS = "temperature", "top_k", "top_p", "min_p"


class _Text(Text):
    """Through transformers' class, which may do more than a tokenizer.json says."""

    def __init__(self, tokenizer: Any) -> None:
        own = tokenizer.chat_template or {}
        super().__init__(b"", {"default": own} if isinstance(own, str) else own, tokenizer.special_tokens_map)
        self._own, self._lock = tokenizer, threading.Lock()
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self.encode("a")  # which turns off the padding and truncation of its file

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with contextlib.nullcontext() if self._backend else self._lock:
            return self._own.encode(
                checked(text, "the prompt"), add_special_tokens=add_special_tokens, verbose=False
            )

    def decode(self, tokens: Sequence[int]) -> str:
        if self._backend:
            return self._backend.decode(tokens, skip_special_tokens=False)
        return self._own.decode([t for t in tokens if t < len(self._own)], clean_up_tokenization_spaces=False)

    def name_of(self, token: int) -> str | None:
        return self._own.convert_ids_to_tokens(token)

    def token_of(self, name: str) -> int | None:
        token = self._own.convert_tokens_to_ids(name)
        return token if token is not None and self.name_of(token) == name else None

    def specials(self) -> dict[int, str]:
        added = {n: token.content for n, token in self._own.added_tokens_decoder.items() if token.special}
        return added | {n: self._own.convert_ids_to_tokens(n) for n in self._own.all_special_ids}


class _Unwatched(Decoder):
    """Nothing changes a served model."""

    def has_changed(self, has_arrivals: bool) -> bool:
        return False


class _Generator(Generator):
    def __init__(self, worker: Worker, model: Any, tokenizer: Any, options: Options) -> None:
        self._model, self._group = model, parallel.group_beside(model)
        pages = options.cache_tokens and -(-options.cache_tokens // _PAGE_SIZE)
        batching = transformers.ContinuousBatchingConfig(page_size=_PAGE_SIZE, num_blocks=pages)
        engine, decoder = new_engine(model, batching, None, self._group, _Unwatched)
        names, active = adapters.choosable(model) if options.adapter else ([], [])
        decoder.choose_among(tuple((name, name in active) for name in names))
        self.adapters = {name: step.FIRST_ADAPTER + number for number, name in enumerate(names)}
        config = {
            "eos_token_id": getattr(model.config, "eos_token_id", None)
        } | model.generation_config.to_diff_dict()
        self._rest = unknown(config)
        super().__init__(
            worker, engine, _Text(tokenizer), {k: v for k, v in config.items() if k not in self._rest}
        )

    def share(self, commands: Any) -> Any:
        return parallel.of_first_rank(self._group, commands)

    def complete(self, request: Request) -> Request:
        """transformers' processors apply those, and then also the filters, whose order matters."""
        if not (self._rest and request.max_new_tokens):
            return request
        given = {name: getattr(request, name) for name in (*_WARPERS, "max_new_tokens")}
        given |= {"do_sample": request.temperature > 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}
        made = requests.make_request(
            self._model,
            self._model.generation_config,
            [*request.prompt],
            given | {"min_new_tokens": 0},
            self.native.vocabulary,
        )
        biases = {token: request.biases.get(token, 0) + bias for token, bias in made.biases.items()}
        own = {name: getattr(made, name) for name in (*_WARPERS, "choose")}
        return dataclasses.replace(request, biases={**request.biases, **biases}, **own)


def _exported(worker: Worker, model: Any, options: Options) -> Served:
    with tempfile.TemporaryDirectory(prefix="ferrule-") as path:  # its files stay mapped
        export(model, path)
        return of_folder(worker, Folder(path, trusts_libraries=True), options)


def _load(worker: Worker, options: Options) -> list[Served]:
    (name,), is_shared = options.models, distributed.is_initialized()
    if not (server.needs_pytorch(options) or is_shared):
        return server.load_exported(worker, options)
    checkpoint = Checkpoint(name, {})
    tokenizer = checkpoint.tokenizer()
    model = from_pretrained(
        name, options.weights, options.kv_cache, tensor_parallel=is_shared, draft=options.draft
    )
    if sentences.is_classifier(model) or companions.stages_of(checkpoint):
        if options.adapter:
            raise ValueError(f"--adapter is for a first model that generates, but {name} is an encoder")
        return [_exported(worker, model, options)]
    if "init_continuous_batching" not in vars(model):
        raise ValueError(
            "ferrule serve needs a causal language model whose attention can be replaced, "
            f"a sentence-transformers model or a cross-encoder, got {type(model).__name__}"
        )
    if options.adapter:
        accelerate(adapters.load_apart(model, dict(options.adapter)))
    runners = {"generate": (generator := _Generator(worker, model, tokenizer, options))}
    numbers = {name: step.BASE if options.adapter else step.ACTIVE} | generator.adapters
    return [Served(each, runners, number) for each, number in numbers.items()]


def _lead(options: Options) -> None:
    loaded: list[Served] = []

    def load(worker: Worker, own: Options) -> list[Served]:
        loaded.extend(_load(worker, own))
        return loaded

    server.serve(options, load)
    with contextlib.suppress(RuntimeError):  # the same signal may have ended the other ranks
        loaded[0].generator.share(None)


def serve(options: Options) -> None:
    if requests.BASE in dict(options.adapter):
        raise ValueError(f"an adapter cannot be named {requests.BASE}")
    use_threads(options.threads)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with ranks() as is_shared, torch.no_grad():
        if not is_shared:
            return server.serve(options, _load)
        if len(options.models) > 1:
            raise ValueError(f"under torchrun, serve takes one model, got {len(options.models)}")
        if distributed.get_rank():
            generator = _load(Worker(), options)[0].generator
            generator.warm()
            return generator.follow()
        return _lead(options)

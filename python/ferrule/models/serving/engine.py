"""The model behind the server. transformers runs it in a process of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import signal
import threading
import types
from typing import Any

import tqdm
import transformers
from fastapi import HTTPException
from transformers.cli.serving.model_manager import ModelManager

from ferrule.models import adapters
from ferrule.models.conversion import accelerate
from ferrule.models.generation import requests
from ferrule.models.generation.manager import Manager
from ferrule.models.generation.step import context_length
from ferrule.models.loading import from_pretrained
from ferrule.models.loading.checkpoint import Checkpoint
from ferrule.models.serving.stopping import stop_at
from ferrule.models.settings import use_threads

_MOST_WAITING, _MOST_STOPS, _LONGEST_STOP = 1024, 16, 1024
_BYTES_A_TOKEN, _LEAST_BODY_BYTES = 32, 1 << 20


class _Manager(Manager):
    """With the parts of transformers' own that its server reads."""

    def __init__(self, model: Any, continuous_batching_config: Any, workload_hints: Any) -> None:
        super().__init__(model, model.generation_config, continuous_batching_config, workload_hints)
        pages = self.engine.decoder.native
        tokens = pages.page_count * pages.page_size
        cache = types.SimpleNamespace(
            can_hold_request=lambda count: count <= tokens,
            max_single_request_tokens=tokens,
            compute_free_capacity=lambda: self.engine.counts.free_pages / pages.page_count,
        )
        self.batch_processor = types.SimpleNamespace(cache=cache, scheduler=self)
        self.background_thread_status, self.logit_processor = self, types.SimpleNamespace(supported_keys={})

    active_requests = property(lambda self: range(self.engine.counts.running))
    waiting_requests = property(lambda self: range(self.engine.counts.waiting))


@dataclasses.dataclass
class Loader:
    """In place of transformers' ModelLoader."""

    name: str
    weights: str | None
    kv_cache: str | None
    adapters: dict[str, str]
    threads: int | None
    draft: str | bool | None

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        checkpoint = Checkpoint(self.name, {})
        config = checkpoint.config({})[0]
        return config, checkpoint.generation_config(config)

    def load_processor(self, model_id: str) -> Any:
        return Checkpoint(self.name, {}).tokenizer()

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server stops this process
        tqdm.tqdm.set_lock(threading.RLock())  # its own is a semaphore, which that would leak
        use_threads(self.threads)
        model = from_pretrained(self.name, self.weights, self.kv_cache, draft=self.draft)
        if "init_continuous_batching" not in vars(model):
            raise ValueError(
                "ferrule serve needs a causal language model whose attention can be replaced, got "
                f"{type(model).__name__}"
            )
        transformers.logging.disable_progress_bar()
        if self.adapters:
            adapters.choosable(accelerate(adapters.load_apart(model, self.adapters)).get_base_model())
        vars(model)["init_continuous_batching"] = functools.partial(_Manager, model)
        return model, self.load_processor(model_id)


class Engine:
    """The one engine, under the name of the base model or of an adapter."""

    def __init__(self, client: Any, model_id: str, adapter: str | None) -> None:
        self.client, self.model_id, self.adapter = client, model_id, adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self.client, name)

    def _request(self, inputs: Any, options: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """It lowers the options' limit to what the context has left, so that the answer ends for its
        length."""
        if len(self.client.pending_requests) >= _MOST_WAITING:
            raise HTTPException(429, f"{_MOST_WAITING} requests are waiting already")
        given, config = dict(options), self.client.model_config.get_text_config(decoder=True)
        stops = given.pop("stop_strings", None) or []
        stops = [stops] if isinstance(stops, str) else stops
        if not (
            isinstance(stops, list)
            and len(stops) <= _MOST_STOPS
            and all(isinstance(s, str) and 0 < len(s) <= _LONGEST_STOP for s in stops)
        ):
            raise ValueError(f"stop must be up to {_MOST_STOPS} texts of 1 to {_LONGEST_STOP} characters")
        prompt, context = requests.Prompt(inputs["input_ids"]), context_length(config)
        requests.check(prompt, given, config.vocab_size, context)
        if context:
            options["max_new_tokens"] = given["max_new_tokens"] = min(
                given["max_new_tokens"] or context, context - len(prompt)
            )
        prompt.options = given | {"adapter": self.adapter}
        return {"input_ids": prompt}, stops

    def generate_streaming(
        self, inputs: Any, options: dict[str, Any], response_parser: Any = None
    ) -> tuple[Any, Any]:
        inputs, stops = self._request(inputs, options)
        queue, streamer = self.client.generate_streaming(inputs, options, response_parser)
        return (stop_at(stops, queue, streamer) if stops else queue), streamer

    async def generate_non_streaming(
        self, inputs: Any, options: dict[str, Any]
    ) -> tuple[str, int, list[int]]:
        prompt, stops = self._request(inputs, options)
        try:
            if not stops:
                return await self.client.generate_non_streaming(prompt, options)
            queue, streamer = self.generate_streaming(inputs, options)
            tokens, put, parts = [], streamer.put_token, []

            def keep(token: int) -> None:
                tokens.append(token)
                put(token)

            streamer.put_token = keep
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(streamer.cancel)
                while (item := await queue.get()) is not None:
                    if not isinstance(item, str):
                        raise RuntimeError(item.msg)
                    parts.append(item)
            return "".join(parts), len(prompt["input_ids"]), tokens[: streamer.total_tokens]
        except RuntimeError as error:
            if self.client.is_dead:
                raise
            raise HTTPException(400 if "KV cache" in str(error) else 500, str(error)) from None


class Engines(ModelManager):
    def __init__(self, loader: Loader, state: Any) -> None:
        if taken := {loader.name, requests.BASE} & set(loader.adapters):
            raise ValueError(f"an adapter cannot be named {taken.pop()}")
        super().__init__(loader, state, force_model=loader.name)  # type: ignore[arg-type]
        client, base = super().get_engine(None), requests.BASE if loader.adapters else None
        self.names = {loader.name: Engine(client, loader.name, base)} | {
            name: Engine(client, name, name) for name in loader.adapters
        }
        context = context_length(client.model_config.get_text_config(decoder=True))
        self.most_body_bytes = _LEAST_BODY_BYTES + _BYTES_A_TOKEN * (context or 0)

    def get_engine(self, model: Any) -> Any:
        if model is not None and not (isinstance(model, str) and model in self.names):
            raise HTTPException(404, f"model must be one of {', '.join(self.names)}, got {str(model)[:200]}")
        return self.names[model or str(self.force_model)]

    def list_models(self, cache_dir: str | None = None) -> list[dict[str, Any]]:
        return [{"id": name, "object": "model", "created": 0, "owned_by": "ferrule"} for name in self.names]

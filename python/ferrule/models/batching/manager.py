"""transformers' manager, with Ferrule's pages in place of its cache."""

from __future__ import annotations

import copy
import functools
import math
import os
import random
import types
from typing import Any

import torch
import transformers
from transformers.generation.continuous_batching import continuous_api
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.requests import RequestState
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING

from ferrule.models import adapters
from ferrule.models.batching import requests
from ferrule.models.batching.step import KEY, Step, page_shapes, request_of
from ferrule.models.caches import paging
from ferrule.models.weights.calibration import vocabulary_size

# A longer step would keep the requests that are decoding waiting, and multiply no faster.
_BATCH_TOKENS, _BATCH_REQUESTS = 512, 64
_CACHE_TOKENS, _LEAST_CACHE_TOKENS, _MEMORY_SHARE, _SPARE_PAGES = 1 << 14, 1 << 12, 0.5, 1.25
_FOR_ACCELERATORS = (
    "use_cuda_graph",
    "use_async_batching",
    "cpu_offload_space",
    "default_compile_level",
    "varlen_compile_config",
    "decode_compile_config",
)
# The ledger takes every layer for one with full attention, so a window's old pages are kept and can be
# shared.
_ONE_LAYER: Any = types.SimpleNamespace(num_hidden_layers=1, _attn_implementation="ferrule")
_CPU = torch.device("cpu")
_LEDGER_ROW = torch.Size((1, 1, 1, 64)), torch.uint8, _CPU


class _Ledger(PagedAttentionCache):
    """transformers' account of who has which page. Its own tensor is a token one."""

    pages: paging.Pages
    scheduler: Any

    def __init__(self, config: Any) -> None:
        super().__init__(_ONE_LAYER, config, _CPU, {0: [_LEDGER_ROW] * 2}, torch.uint8)
        (self.allocator,) = self.cache_allocators.values()
        self.salts: dict[str | None, int] = {None: 0}

    def _shared_part(self, state: Any) -> list[int]:
        """Only prompts, since a generated token's row has other last bits, and only under one adapter."""
        request = request_of(state)
        first, *rest = state.initial_tokens[: request.prompt_length]
        return (
            [first, *rest]
            if request.adapter is None
            else [-1 - first - (self.salts.setdefault(request.adapter, len(self.salts)) << 22), *rest]
        )

    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> int:
        return super().search_prefix_match(
            request_id, self._shared_part(self.scheduler.waiting_requests[request_id])
        )

    def mark_complete_blocks(self, state: Any, complete_blocks: dict[str, int]) -> None:
        if (
            complete_blocks
            and state.request_id in self.allocator.block_table
            and state.status.name != "FINISHED"
        ):
            self.allocator.mark_complete_blocks(
                state.request_id, self._shared_part(state), *complete_blocks.values()
            )

    def perform_cache_copy(self, copy_src_and_dst: Any) -> None:
        for sources, targets in copy_src_and_dst.values():
            self.pages.copy(sources, targets)


class Manager(continuous_api.ContinuousBatchingManager):
    def __init__(self, model: Any, generation_config: Any, config: Any, hints: Any) -> None:
        for name in _FOR_ACCELERATORS:
            if getattr(config, name) not in (None, 0, (False, False)):
                raise ValueError(
                    f"continuous batching on Ferrule cannot honour {name}={getattr(config, name)!r}"
                )
        self.shapes, config = page_shapes(model), copy.deepcopy(config)
        config.max_batch_tokens = config.max_batch_tokens or _BATCH_TOKENS
        config.max_requests_per_batch = config.max_requests_per_batch or _BATCH_REQUESTS
        config.max_blocks_per_request = 0
        config.num_blocks, config.num_sectors = (
            config.num_sectors or config.num_blocks or self._page_count(config, hints),
            None,
        )
        super().__init__(model, transformers.GenerationConfig(), config, hints)
        self.generation_config, self.num_return_sequences = (
            generation_config,
            generation_config.num_return_sequences or 1,
        )
        self.logit_processor.supported_keys = {KEY: requests.Request}
        self.limits = (
            vocabulary_size(model),
            requests.context_length(model.config.get_text_config(decoder=True)),
        )
        self.adapters = functools.cache(functools.partial(adapters.choosable, model))
        self.seeds = random.Random(int(torch.randint(1 << 62, ())) if config.seed is None else config.seed)
        self._request(0, {"max_new_tokens": 1})

    def _page_count(self, config: Any, hints: Any) -> int:
        pages = _CACHE_TOKENS // config.page_size
        if hints and hints.num_requests:
            each = math.ceil(
                (hints.max_prompt_length + (hints.max_generated_length or _LEAST_CACHE_TOKENS))
                / config.page_size
            )
            pages = max(
                _SPARE_PAGES * each * min(hints.num_requests, config.max_requests_per_batch),
                _LEAST_CACHE_TOKENS / config.page_size,
            )
        memory = (
            os.sysconf("SC_PHYS_PAGES")
            * os.sysconf("SC_PAGE_SIZE")
            * (config.max_memory_percent or _MEMORY_SHARE)
        )
        return max(
            math.ceil(min(pages, memory / config.page_size / sum(shape.bytes for shape in self.shapes))), 1
        )

    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """Ferrule's attention reads pages itself."""

    def _get_batch_processor(self) -> Any:
        if self.batch_processor:
            self.batch_processor.reset()
            self.batch_processor.cache.free_all_requests(clear_ledgers=True)  # the model may have changed
            self.adapters.cache_clear()
            return self.batch_processor
        config: Any = self.continuous_batching_config
        ledger = _Ledger(config)
        ledger.pages = paging.Pages(
            self.shapes, len(ledger.cache_tensor) // ledger.allocator.bytes_per_block, config.page_size
        )
        scheduler: Any = SCHEDULER_MAPPING[config.scheduler_type]
        ledger.scheduler = scheduler(ledger, config.safety_margin, config.max_requests_per_batch)
        processor: Any = continuous_api.ContinuousBatchProcessor(
            ledger,
            _ONE_LAYER,
            self.generation_config,
            config,
            self.logit_processor,
            self.input_queue,
            self.cancel_queue,
            self.output_router,
            self.background_thread_status,
            self.model.device,
            self.model.dtype,
            ledger.scheduler,
            self.distributed_helper,
        )
        processor.inputs_and_outputs = Step(self.model, ledger.pages, ledger.allocator.block_table, self)
        return processor

    def _request(self, length: int, options: dict[str, Any]) -> requests.Request:
        name = options.get("adapter")
        if name not in (None, requests.BASE, *(self.adapters()[0] if name else ())):
            raise ValueError(
                f"adapter must be one of {', '.join([requests.BASE, *self.adapters()[0]])}, got "
                f"{str(name)[:60]}"
            )
        return requests.make_request(
            self.model, self.generation_config, length, options, self.seeds.getrandbits(64)
        )

    def add_request(
        self,
        input_ids: Any,
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: Any = None,
        **options: Any,
    ) -> str | None:
        """A bad request fails alone. It may also set `seed`, `adapter`, and the usual options of sampling."""
        options |= {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id} | getattr(
            input_ids, "options", {}
        )
        tokens, context = (
            input_ids.tolist() if hasattr(input_ids, "tolist") else list(input_ids),
            self.limits[1],
        )
        if request_id is None:
            with self._request_lock:
                request_id, self._request_counter = f"req_{self._request_counter}", self._request_counter + 1
        try:
            requests.check(tokens, options, *self.limits)
            wanted = options["max_new_tokens"] or self.generation_config.max_new_tokens or _CACHE_TOKENS
            options["max_new_tokens"] = min(wanted, context - len(tokens)) if context else wanted
            request = self._request(len(tokens), options)
        except (ValueError, TypeError) as error:
            for name in [
                request_id,
                *(f"{request_id}__child#{i}" for i in range(self.num_return_sequences - 1)),
            ]:
                self.output_router.fail_and_deliver(RequestState(name, tokens), error)
            return request_id
        return super().add_request(
            tokens,
            request_id,
            options["max_new_tokens"],
            streaming,
            record_timestamps,
            options["eos_token_id"],
            **{KEY: request},
        )

    def pause(self, release_memory: bool = False) -> Any:
        if release_memory:
            raise ValueError("continuous batching on Ferrule cannot honour release_memory=True")
        return super().pause()

    def _generation_loop_body(self, batch_processor: Any, *args: Any, **kwargs: Any) -> bool:
        # Only a request that ends lets new ones in again, which never happens if the last was cancelled.
        if not batch_processor.scheduler.active_requests:
            batch_processor.scheduler.block_new_requests = False
        return super()._generation_loop_body(batch_processor, *args, **kwargs)

    @torch.no_grad()
    def _generation_step(self) -> None:
        processor: Any = self.batch_processor
        step: Step = processor.inputs_and_outputs
        try:
            failed, error = step.run(), RuntimeError("the model's logits are not finite")
        except (RuntimeError, ValueError, IndexError, MemoryError) as raised:
            failed, error = [future.state for future in step.batch], RuntimeError(str(raised))
            step.reset()
        for state in failed:
            processor._handle_request_error(error, state)
            processor.scheduler.finish_request(state.request_id)

"""An engine with pages of its own, for a model in PyTorch."""

from __future__ import annotations

import functools
import math
from typing import Any

from ferrule._run.decoders import CACHE_TOKENS, MEMORY_SHARE
from ferrule._run.engine import Engine
from ferrule._runtime import abi
from ferrule.models import parallel
from ferrule.models.generation import step
from ferrule.models.generation.decoder import Decoder
from ferrule.models.generation.drafts import draft_of
from ferrule.models.weights.packed import held_bytes

_LEAST_CACHE_TOKENS, _SPARE_PAGES, _BATCH_REQUESTS = 1 << 12, 1.25, 64
_HYBRID_REQUESTS, _SPARE_STATES = 16, 8


def _page_count(config: Any, hints: Any, token_bytes: int, memory: float) -> int:
    pages = CACHE_TOKENS / config.page_size
    if hints and hints.num_requests:
        each = math.ceil(
            (hints.max_prompt_length + (hints.max_generated_length or _LEAST_CACHE_TOKENS)) / config.page_size
        )
        at_once = min(hints.num_requests, config.max_requests_per_batch or _BATCH_REQUESTS)
        pages = max(_SPARE_PAGES * each * at_once, _LEAST_CACHE_TOKENS / config.page_size)
    return max(math.ceil(min(pages, memory / config.page_size / max(token_bytes, 1))), 1)


def _state_count(config: Any, hints: Any, state_bytes: int, memory: float) -> int:
    """Two for each request, and some for drafts and prefixes."""
    requests = config.max_requests_per_batch or min(
        (hints and hints.num_requests) or _HYBRID_REQUESTS, _HYBRID_REQUESTS
    )
    return max(int(min(2 * requests + _SPARE_STATES, memory / max(state_bytes, 1))), 2)


def _context(model: Any) -> int:
    return step.context_length(model.config.get_text_config(decoder=True)) or 0


def new_engine(
    model: Any, config: Any, hints: Any, group: Any, kind: type[Decoder] = Decoder
) -> tuple[Engine, Decoder]:
    """Sets the number of pages in `config`, a ContinuousBatchingConfig. Each rank must call it."""
    draft = draft_of(model)
    models = [model, draft] if draft else [model]
    try:
        layouts = [*map(step.layout_of, models)]
    except step.Unpageable as reason:
        raise ValueError(f"continuous batching cannot run {type(model).__name__}, since {reason}") from None
    token_bytes = sum(shape.bytes for layout in layouts for shape in layout.shapes)
    state_bytes = sum(state.bytes for layout in layouts for state in layout.states)
    memory = (abi.limits().bytes - sum(map(held_bytes, models))) * (config.max_memory_percent or MEMORY_SHARE)
    states = parallel.of_first_rank(group, _state_count(config, hints, state_bytes, memory / 2))
    count = (
        config.num_sectors
        or config.num_blocks
        or _page_count(config, hints, token_bytes, memory - states * state_bytes)
    )
    config.num_blocks = count = parallel.of_first_rank(group, count)
    decoder, *drafts = (
        kind(m, layout, config.page_size, count, _context(m), states)
        for m, layout in zip(models, layouts, strict=True)
    )
    if group is not None:
        decoder.agree = functools.partial(parallel.on_any_rank, group)
    engine = Engine(
        decoder,
        *drafts,
        step_tokens=config.max_batch_tokens or 0,
        step_requests=config.max_requests_per_batch or 0,
        no_drafts=draft is False,
        no_sharing=not config.allow_block_sharing,
        lockstep=group is not None,
    )
    return engine, decoder

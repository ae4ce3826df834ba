"""Runs the batches that transformers' scheduler makes, each as one program."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from ferrule._torch.builtin import ops
from ferrule.models.batching.requests import Request
from ferrule.models.caches import paging
from ferrule.models.caches.room import Storage
from ferrule.models.forward import captured_of
from ferrule.models.settings import DTYPES

KEY = "request"  # in a state's logit_processor_kwargs, which outlive forks and restarts


def request_of(state: Any) -> Request:
    return state.logit_processor_kwargs[KEY]


def _integers(values: Any) -> Tensor:
    return torch.from_numpy(numpy.array(values, numpy.int64))


def _call(model: Any, batch: paging.Batch, tokens: Tensor, last: Tensor) -> Tensor:
    """The logits at `last`."""
    given = {"input_ids": tokens[None], "position_ids": batch.places[2][None], "attention_mask": batch.mask}
    keeps = model._supports_logits_to_keep()
    with paging.attending(batch):
        logits = model.forward(
            **given, use_cache=False, **({"logits_to_keep": last} if keeps else {})
        ).logits[0]
    return (logits if keeps else logits[last]).float()


def _forward(model: Any, pages: paging.Pages, tokens: Tensor, last: Tensor, *rest: Any) -> Tensor:
    return _call(model, paging.Batch(pages, *rest), tokens, last)


def _mask(model: Any) -> Tensor:
    return torch.zeros(1, 1, 1, 1, dtype=model.dtype)


@torch.no_grad()
def page_shapes(model: Any) -> list[paging.Shape]:
    """Refuses a model in which tokens meet anywhere but in plain causal attention."""
    name, config, settings = (
        type(model).__name__,
        model.config.get_text_config(decoder=True),
        model.ferrule_settings,
    )
    others = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    reasons = {
        "it has an encoder": model.config.is_encoder_decoder,
        "it is shared among ranks": settings.tensor_parallel,
        f"it has layers of {' and '.join(sorted(others))}": others,
        "it takes no position_ids": "position_ids" not in inspect.signature(model.forward).parameters,
    }
    for reason in (reason for reason, holds in reasons.items() if holds):
        raise ValueError(f"continuous batching cannot run {name}, since {reason}")

    def probe(tokens: list[int]) -> tuple[paging.Batch, Tensor]:
        zeros = _integers([0, 0])
        batch = paging.Batch(None, (zeros[None], zeros, _integers([0, 1])), zeros, _mask(model), None)
        return batch, _call(model, batch, _integers(tokens), _integers([0, 1]))

    # With no pages attention gives zeros, so a token's logits must not depend on its neighbour.
    (batch, both), (_, first), (_, second) = map(probe, ([1, 2], [1, 3], [3, 2]))
    if not batch.calls or not torch.allclose(
        both, torch.stack([first[0], second[1]]), 1e-2, 1e-2, equal_nan=True
    ):
        raise ValueError(f"continuous batching cannot run {name}, since its tokens meet outside attention")
    usual, shapes = Storage(DTYPES.get(settings.kv_cache or "", model.dtype)), []
    for index, heads, width in batch.calls:
        storage = model.ferrule_cache.get(index, usual)
        fits = all(t is None or t.shape == (heads, width) for t in (*storage.balances, storage.key_offsets))
        shapes.append(paging.Shape(heads, width, storage if fits else Storage(torch.float16)))
    return shapes


class Step:
    """It takes the place of transformers' inputs and outputs, which list every row that a batch reads."""

    compute_stream = None

    def __init__(self, model: Any, pages: paging.Pages, tables: dict[str, list[int]], manager: Any) -> None:
        self.model, self.pages, self.tables, self.mask = model, pages, tables, _mask(model)
        self.adapters, self.gives_logprobs = (
            manager.adapters,
            manager.continuous_batching_config.return_logprobs,
        )
        self.reset()

    def reset(self) -> None:
        self.batch: list[Any] = []
        self.tokens: list[int] = []
        self.logprobs: list[float] = []

    def prepare_batch_tensors(self, requests_in_batch: list[Any], **unused: Any) -> None:
        self.batch = requests_in_batch

    def prepare_batch_update(self) -> tuple[list[Any], list[int], list[float] | None]:
        return self.batch, self.tokens, self.logprobs if self.gives_logprobs else None

    def _adapter_indices(self, requests: Sequence[Request], sequences: Tensor) -> dict[str, Tensor] | None:
        if all(request.adapter is None for request in requests):
            return None
        names, active = self.adapters()
        uses = [[name in (active if r.adapter is None else [r.adapter]) for r in requests] for name in names]
        return dict(zip(names, (_integers(uses) - 1)[:, sequences], strict=True)) if names else None

    def _logits(self) -> Tensor:
        states = [future.state for future in self.batch]
        requests, counts = [*map(request_of, states)], [future.query_length for future in self.batch]
        tables = [self.tables[state.request_id] for state in states]
        longest = max(2, *map(len, tables))
        sequences = torch.from_numpy(numpy.arange(len(states)).repeat(counts))
        spans = (
            range(state.position_offset, state.position_offset + n)
            for state, n in zip(states, counts, strict=True)
        )
        places = (
            _integers([table + [0] * (longest - len(table)) for table in tables]),
            sequences,
            _integers([*itertools.chain(*spans)]),
        )
        ends = zip(itertools.accumulate(counts), self.batch, strict=True)
        arguments = (
            self.pages,
            _integers([token for state in states for token in state.tokens_to_process]),
            _integers([end - 1 for end, future in ends if future.has_new_token] or [0]),
            places,
            _integers([request.prompt_length for request in requests]),
            self.mask,
            self._adapter_indices(requests, sequences),
        )
        for state, count in zip(states, counts, strict=True):
            state.position_offset += count
        captured, function = captured_of(self.model), functools.partial(_forward, self.model)
        return captured(self.model, function, arguments, {}) if captured else function(*arguments)

    def _sample(self, states: Sequence[Any], logits: Tensor) -> None:
        requests, settings = [*map(request_of, states)], []
        for row, (state, r) in enumerate(zip(states, requests, strict=True)):
            if r.processors:
                history = _integers([state.initial_tokens + state.generated_tokens])
                logits[row] = r.processors(history, logits[row : row + 1])[0]
            settings.append((r.temperature, r.top_p, r.uniform(state.request_id, state.position_offset)))
        temperatures, top_ps, uniforms = torch.tensor(settings, dtype=torch.float32).T
        drawn = ops.sample_tokens(
            logits, temperatures, _integers([r.top_k for r in requests]), top_ps, uniforms
        )
        self.tokens, self.logprobs = (tensor.tolist() for tensor in drawn)

    def run(self) -> list[Any]:
        """Gives the states whose logits are not finite, which it drops from the batch."""
        states, logits = [future.state for future in self.batch if future.has_new_token], self._logits()
        self.tokens, self.logprobs = [], []
        if states:
            self._sample(states, logits)
        failed = [state for state, logprob in zip(states, self.logprobs, strict=True) if math.isnan(logprob)]
        if failed:
            self.batch = [
                future for future in self.batch if not any(future.state is state for state in failed)
            ]
            kept = [not math.isnan(logprob) for logprob in self.logprobs]
            self.tokens = [*itertools.compress(self.tokens, kept)]
            self.logprobs = [*itertools.compress(self.logprobs, kept)]
        return failed

"""One call of `generate` on the engine, whose pages are the buffers of the call's own cache. A hybrid's cache
stays empty, and nobody sees it.

The caller's criteria, streamer and processors see what they would in transformers' loop: a token at a time,
and no draft. Sampling takes the same numbers from PyTorch's generator."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from ferrule._run.engine import Engine, Request
from ferrule._runtime import engine_abi
from ferrule.models import private
from ferrule.models.caches import paging
from ferrule.models.caches.preallocated import KEYWORD, PreallocatedLayer, SlidingLayer
from ferrule.models.generation import processors, step
from ferrule.models.generation.decoder import Decoder

ONE_PAGE = 1 << 40  # a page size: each sequence has one, as long as its buffer


@dataclasses.dataclass
class Call:
    ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    cache: Any
    mask: Tensor | None


def _layer_for(shape: paging.Shape) -> PreallocatedLayer:
    layer = PreallocatedLayer()  # type: ignore[no-untyped-call]
    layer.storage, layer.balances, layer.key_offsets = shape.storage
    return layer


class Loop:
    def __init__(self, call: Call, layout: step.Layout) -> None:
        self.call, self.vocabulary, self.is_hybrid = (
            call,
            (vocabulary := layout.vocabulary),
            bool(layout.states),
        )
        self.own_layers = [_layer_for(shape) for shape in layout.shapes] if self.is_hybrid else None
        self.pools: list[Tensor] = []
        self.paused_at: dict[int, int] = {}  # for a hybrid's row, the length whose state was put aside
        self.ids: Any = call.ids
        self.scores: Any
        self.logits: Any
        self.scores, self.logits = (
            () if call.config.return_dict_in_generate and wanted else None
            for wanted in (call.config.output_scores, call.config.output_logits)
        )
        rows = call.ids.tolist()
        counts = [len(rows[0])] * len(rows) if call.mask is None else call.mask.sum(1).tolist()
        self.prompts = [row[len(row) - int(count) :] for row, count in zip(rows, counts, strict=True)]
        self.made: list[list[int]] = [[] for _ in rows]
        self.unfinished = torch.ones(len(rows), dtype=torch.int64)
        own = [c for c in call.criteria if type(c) in (hf.MaxLengthCriteria, hf.EosTokenCriteria)]
        self.stops = [
            t for c in own if isinstance(c, hf.EosTokenCriteria) for t in c.eos_token_id.flatten().tolist()
        ]
        longest = min([ONE_PAGE, *(c.max_length for c in own if isinstance(c, hf.MaxLengthCriteria))])
        self.limit = max(math.ceil(longest) - len(rows[0]), 1)
        self.pad = private.pad_token(call.config)
        self.pads = any(hasattr(c, "eos_token_id") for c in call.criteria)
        self.settings = processors.as_settings(call.processors, len(rows[0]), self.stops, vocabulary)
        self.is_padded = min(counts) < len(rows[0])
        has_callers_code = call.streamer is not None or len(own) < len(call.criteria)
        # What the engine cannot do by itself, to the bit.
        self.chooses = (
            self.settings is None
            or call.config.do_sample
            or (self.is_hybrid and has_callers_code and len(rows) == 1)  # a state must stop at the very token
            or self.scores is not None
            or self.logits is not None
            or bool(
                self.settings.keys()
                & (processors.WARP | (processors.READ_THE_PROMPT if self.is_padded else set()))
            )
        )
        self.is_watched = self.chooses or has_callers_code
        self.has_changed = False  # by the caller's code, and so perhaps with a hook that must see no draft

    @property
    def layers(self) -> list[Any]:
        return self.call.cache.layers if self.own_layers is None else self.own_layers

    @property
    def columns(self) -> int:
        return self.ids.shape[1] - self.call.ids.shape[1]

    def _has_ended(self, made: list[int]) -> bool:
        return len(made) == self.limit or (bool(made) and made[-1] in self.stops)

    def _add_column(self) -> None:
        """As one turn of transformers' loop."""
        self._commit(at := self.columns)
        tokens = [
            made[at] if at < len(made) and (on or not self.pads) else self.pad
            for made, on in zip(self.made, self.unfinished.tolist(), strict=True)
        ]
        self.ids = torch.cat([self.ids, (column := torch.tensor(tokens))[:, None]], 1)
        self.unfinished = self.unfinished & ~self.call.criteria(self.ids, self.scores)
        if self.call.streamer is not None:
            self.call.streamer.put(column)

    def _must_pause(self, decoder: Decoder) -> bool:
        """The caller's code may have changed the model or the cache, and then no draft counts."""
        self.has_changed |= (is_stale := decoder.is_stale())
        layers = zip(self.layers, self.buffers, strict=True)
        return (
            not self.unfinished.any()
            or is_stale
            or any(layer.may_be_shared or layer.buffer is not buffer for layer, buffer in layers)
        )

    def _choose(self, decoder: Decoder, choice: engine_abi.Choice) -> None:
        self._commit(self.columns)
        logits = processors.logits_in(choice, self.vocabulary).clone()
        scores = self.call.processors(self.ids, logits)
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        choice.token = int(
            torch.multinomial(scores.softmax(-1), 1) if self.call.config.do_sample else scores.argmax()
        )
        self.made[0].append(choice.token)
        self._add_column()
        choice.stops = self._must_pause(decoder)

    def _request(self, row: int, held: int, capacity: int, decoder: Decoder) -> Request:
        prompt, made = self.prompts[row], self.made[row]
        count = min(self.limit - len(made), 1 if self.has_changed else capacity - len(prompt) - len(made) + 1)
        if self.chooses or self.settings is None:
            settings: dict[str, Any] = {"choose": lambda choice: self._choose(decoder, choice)}
        else:
            settings = self.settings | {"stop_tokens": self.stops}
        held = len(prompt) + len(made) - 1 if made else held
        return Request(
            prompt + made,
            count,
            streams=self.is_watched,
            pages=[row],
            held=held if not self.is_hybrid or self.paused_at.get(row) == held else 0,
            state=decoder.native.states + row,
            answered=len(made),
            **settings,
        )

    def _put_aside(self, row: int, state: int, decoder: Decoder) -> None:
        self.paused_at[row] = len(self.prompts[row]) + len(self.made[row]) - 1
        for pool in () if self._has_ended(self.made[row]) else self.pools:
            pool[decoder.native.states + row] = pool[state]

    def _run_within_buffers(self, engine: Engine, decoder: Decoder, held: int, capacity: int) -> None:
        rows = [row for row, made in enumerate(self.made) if not self._has_ended(made)]
        with contextlib.closing(
            engine.outputs([self._request(row, held, capacity, decoder) for row in rows])
        ) as outputs:
            for place, output in outputs:
                self.made[rows[place]] += [] if self.chooses else output.tokens
                if output.state >= 0:
                    self._put_aside(rows[place], output.state, decoder)
                while (
                    self.is_watched
                    and not self.chooses
                    and all(len(made) > self.columns or self._has_ended(made) for made in self.made)
                ):
                    self._add_column()
                    if self._must_pause(decoder):
                        return

    def _is_over(self) -> bool:
        return not self.unfinished.any() if self.is_watched else all(map(self._has_ended, self.made))

    def _buffers(self, decoder: Decoder, dtype: torch.dtype) -> paging.Pages:
        longest = max(len(prompt) + len(made) for prompt, made in zip(self.prompts, self.made, strict=True))
        self.buffers = [
            layer.reserve(len(self.made), longest - layer.length, heads, (width, width), dtype)
            for layer, (heads, width, _) in zip(self.layers, decoder.layout.shapes, strict=True)
        ]
        return paging.Pages(self.buffers, self.pools)

    def _commit(self, count: int) -> None:
        """The cache holds the prompts, and that many of the new tokens."""
        length = max(
            len(prompt) + min(count, len(made)) for prompt, made in zip(self.prompts, self.made, strict=True)
        )
        for layer in self.layers:
            layer.length = length

    def run(self, engine: Engine, decoder: Decoder, draft: Decoder | None, dtype: torch.dtype) -> Any:
        layers, held = self.layers, 0 if self.is_hybrid else self.call.cache.get_seq_length()
        self.pools = paging.new_pools(decoder.layout.states, decoder.native.states + len(self.made))
        windows = {layer: layer.record_past for layer in layers if type(layer) is SlidingLayer}
        try:
            for layer in windows:
                layer.record_past = True  # a page drops no row
            while not self._is_over():
                decoder.use(pages := self._buffers(decoder, dtype))
                lengths = (
                    len(prompt) + len(made) for prompt, made in zip(self.prompts, self.made, strict=True)
                )
                capacity = min((each.capacity for each in pages.buffers), default=2 * max(lengths) + 256)
                if draft and not self.has_changed:
                    draft.use(draft.layout.new_pages(len(self.made), capacity, draft.native.states))
                try:
                    self._run_within_buffers(engine, decoder, held, capacity)
                finally:
                    if self.is_watched:
                        self.made = [made[: self.columns] for made in self.made]
                    elif count := max(map(len, self.made)):
                        self._commit(count - 1)
        finally:
            for layer, record_past in windows.items():
                layer.record_past = record_past
            for each in (decoder, draft) if draft else (decoder,):
                each.use(None)
        return self._result()

    def _result(self) -> Any:
        if not self.is_watched:
            longest = max(map(len, self.made))
            self.ids = torch.cat(
                [self.ids, torch.tensor([made + [self.pad] * (longest - len(made)) for made in self.made])], 1
            )
        if self.call.streamer is not None:
            self.call.streamer.end()
        if not self.call.config.return_dict_in_generate:
            return self.ids
        return hf.generation.GenerateDecoderOnlyOutput(
            sequences=self.ids, scores=self.scores, logits=self.logits, **{KEYWORD: self.call.cache}
        )

"""Exports what generation needs: `step`, which appends to a session's cache, and the engine's batches.
A hybrid gets only the second."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from ferrule._capture.export import NotExportable, Session, Variant
from ferrule._capture.nodes import Node
from ferrule._capture.record import Record
from ferrule._capture.sizes import Size, number_of
from ferrule.models.caches.preallocated import KEYWORD, PreallocatedLayer, SlidingLayer
from ferrule.models.configs import is_decoder
from ferrule.models.export import paged
from ferrule.models.export.forward import parameters_of
from ferrule.models.export.probes import Probe, Prober, agree, redrawn, tokens_for, usually
from ferrule.models.forward import CapturedForward
from ferrule.models.generation.step import context_length

_CHECKED_TOKENS = 3
_TOKENS_FOR_A_STATE = 8 * paged.PAGE_SIZE  # as in src/engine/exported.c


def _step(model: Any, options: frozenset[str], tensors: Mapping[str, Tensor], cache: Any) -> Tensor:
    """It gives `forward` what `generate` would."""
    tokens = tensors["input_ids"]
    given: dict[str, Any] = {"input_ids": tokens, KEYWORD: cache, "use_cache": True, "return_dict": True}
    if "position_ids" in options:
        start = cache.get_seq_length()
        given["position_ids"] = torch.arange(start, start + tokens.shape[1])[None].expand(tokens.shape)
    if "logits_to_keep" in options:
        given["logits_to_keep"] = 1
    return model(**given).logits[:, -1].float()


def _describe(record: Record, layers: Sequence[Any], length: Size, capacity: Size) -> Session:
    """A session drops no row, so a window only limits those that are visible."""
    symbols: dict[int, Size] = {}
    states: dict[Node, tuple[Hashable, int] | Tensor] = {}
    counts = {record.sizes.simplify(commit.arguments[0]) for commit in record.commits}
    updated = {commit.part for commit in record.commits}
    if len(counts) != 1:
        raise NotExportable("the layers of its cache do not all grow alike")
    for part, function, arguments, bound in record.reads:
        layer, own = layers[part], length if part in updated else 0
        visible = (
            record.sizes.function("min", own, layer.sliding_window - 1)
            if type(layer) is SlidingLayer
            else own
        )
        symbols |= zip(map(number_of, bound[:3]), (own, 0, visible), strict=True)
        if function is PreallocatedLayer.held:
            raise NotExportable("it reads the rows of its cache before it has added to them")
        forms = layer.buffer.forms(arguments[0], capacity, 1) if arguments else []
        for index, (node, (dims, held)) in enumerate(zip(bound[3:], forms, strict=True)):
            symbols |= zip(map(number_of, record.first_dims[node]), dims, strict=True)
            states[node] = held if isinstance(held, Tensor) else ((part, index), held)
    return Session(symbols, states, counts.pop())


class _Decoder:
    def __init__(self, model: Any, prober: Prober) -> None:
        self.model, self.prober = model, prober
        self.step = functools.partial(_step, model, frozenset(parameters_of(model)))

    def new_cache(self) -> Any:
        cache = DynamicCache(config=self.model.config)
        self.model.forward.before(self.model, (), {KEYWORD: cache})
        for layer in cache.layers:
            if type(layer) is SlidingLayer:
                layer.record_past = True
        return cache

    def run(self, tokens: Tensor, cache: Any) -> tuple[Variant, Tensor]:
        return self.prober.functions.call("step", self.step, {"input_ids": tokens}, [cache], _describe)

    def probe(self, probe: Probe) -> Variant:
        cache = self.new_cache()
        if probe.other:
            self.run(tokens_for(self.model, probe.batch, probe.other), cache)
        return self.run(tokens_for(self.model, *probe[:2]), cache)[0]

    def logits_in_pieces(self, pieces: Sequence[Tensor]) -> Tensor:
        cache = self.new_cache()
        return torch.stack([self.run(piece.contiguous(), cache)[1] for piece in pieces])

    def agrees_with_generate(self, logits_in_pieces: Callable[[Sequence[Tensor]], Tensor]) -> bool:
        """A model may prepare its inputs in a way of its own."""
        prompt = tokens_for(self.model, 1, 6)
        config = GenerationConfig(
            max_new_tokens=_CHECKED_TOKENS, return_dict_in_generate=True, output_logits=True, pad_token_id=0
        )
        own, self.model.generation_config = self.model.generation_config, config
        try:
            wanted = type(self.model).generate(self.model, prompt, attention_mask=torch.ones_like(prompt))
        finally:
            self.model.generation_config = own
        pieces = wanted.sequences.split([6] + [1] * len(wanted.logits), 1)
        with contextlib.suppress(RuntimeError):  # the model's own
            return agree(self.model, logits_in_pieces(pieces[:-1]), torch.stack(wanted.logits))
        return False


def _refusal(model: Any) -> str | None:
    if not (isinstance(model, PreTrainedModel) and model.can_generate()):
        return "it has no head that predicts the next token"
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return "only a decoder's generation is exported, and it has an encoder"
    if not is_decoder(type(model), model.config):
        return "its config says that it is no decoder"
    if KEYWORD not in parameters_of(model) or not isinstance(model.forward, CapturedForward):
        return "it keeps no KV cache"
    return None


def add(model: Any, prober: Prober, settings: dict[str, Any]) -> None:
    if refusal := _refusal(model):
        settings["refusals"]["generate"] = refusal
        return
    decoder = _Decoder(model, prober)
    is_hybrid = any(hasattr(layer, "conv_states") for layer in decoder.new_cache().layers)
    if not is_hybrid:
        prober.cover(model, decoder.probe, lambda probe: ([probe[:2]], probe.other), (0, 4, 1, 2))
    layout, run = paged.add(model, prober.functions), decoder.logits_in_pieces
    if is_hybrid:
        if isinstance(layout, str):
            raise NotExportable(f"it has recurrent layers, and {layout}")
        run = functools.partial(paged.logits_in_pieces, model, prober.functions, layout)
    if not usually(lambda: redrawn(decoder.agrees_with_generate, run)):
        raise NotExportable("its `generate` prepares each step in a way of its own")
    context = context_length(model.config.get_text_config(decoder=True))
    vocabulary = redrawn(lambda: run([tokens_for(model, 1, 5)])).shape[2]
    settings["generate"], facts = {"context": context, "vocabulary": vocabulary}, [0, 0]
    if not isinstance(layout, str):
        state_bytes = sum(state.bytes for state in layout.states)
        facts = [paged.PAGE_SIZE, layout.window, *([state_bytes] if is_hybrid else [])]
        token_bytes = sum(shape.bytes for shape in layout.shapes) + state_bytes // _TOKENS_FOR_A_STATE
        settings["generate"]["token_bytes"] = token_bytes
    prober.functions.facts["ferrule.decoder"] = torch.tensor([vocabulary, context or 0, *facts])

"""transformers' logits processors, as a request's own settings where the engine has them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy
import torch
import transformers as hf
from torch import Tensor

from ferrule._run.engine import array_at
from ferrule._runtime.engine_abi import Choice
from ferrule.models import private
from ferrule.models.method import own_method, replaces

# In the order in which the engine and transformers both apply them. Each has the attributes that it needs, by
# a request's names for them.
_KNOWN: dict[type, dict[str, str]] = {
    hf.SequenceBiasLogitsProcessor: {},
    hf.RepetitionPenaltyLogitsProcessor: {"repetition_penalty": "penalty"},
    hf.NoRepeatNGramLogitsProcessor: {"no_repeat_ngram_size": "ngram_size"},
    hf.MinLengthLogitsProcessor: {},
    hf.MinNewTokensLengthLogitsProcessor: {},
    hf.SuppressTokensLogitsProcessor: {},
    hf.SuppressTokensAtBeginLogitsProcessor: {},
    hf.TemperatureLogitsWarper: {"temperature": "temperature"},
    hf.TopKLogitsWarper: {"top_k": "top_k"},
    hf.TopPLogitsWarper: {"top_p": "top_p"},
    hf.MinPLogitsWarper: {"min_p": "min_p"},
}
_USUAL = {"filter_value": -math.inf, "min_tokens_to_keep": 1, "prompt_ignore_length": None}
_LIMITS = {"repetition_penalty": 1e6, "temperature": 1e6, "no_repeat_ngram_size": 1000}
READ_THE_PROMPT = frozenset({"repetition_penalty", "no_repeat_ngram_size"})
WARP = frozenset({"temperature", "top_k", "top_p", "min_p"})


def _add(fields: dict[str, Any], p: Any, length: int, stops: Collection[int], vocabulary: int) -> bool:
    fields |= {name: getattr(p, attribute) for name, attribute in _KNOWN[type(p)].items()}
    if isinstance(p, hf.SequenceBiasLogitsProcessor):
        biases: Any = p.sequence_bias
        fields["biases"] = {key[0]: bias for key, bias in biases.items()}
        return all(len(key) == 1 and key[0] < vocabulary and bias < 1e30 for key, bias in biases.items())
    if isinstance(p, hf.MinLengthLogitsProcessor | hf.MinNewTokensLengthLogitsProcessor):
        least = (
            p.min_length
            if isinstance(p, hf.MinLengthLogitsProcessor)
            else p.prompt_length_to_skip + p.min_new_tokens
        )
        fields["min_new_tokens"] = max(least - length, fields.get("min_new_tokens", 0))
        return {*p.eos_token_id.flatten().tolist()} == {*stops}
    if isinstance(p, hf.SuppressTokensLogitsProcessor):
        tokens = [token for token in p.suppress_tokens.tolist() if 0 <= token < vocabulary]
        fields["biases"] = fields.get("biases", {}) | dict.fromkeys(tokens, -math.inf)
    if isinstance(p, hf.SuppressTokensAtBeginLogitsProcessor):
        fields["not_first"] = p.begin_suppress_tokens.tolist()
        return bool(p.begin_index == length)
    if not all(1e-6 < fields.get(name, 1) < most for name, most in _LIMITS.items()):
        return False
    return all(getattr(p, name, usual) == usual for name, usual in _USUAL.items())


def as_settings(
    processors: Sequence[Any], length: int, stops: Collection[int], vocabulary: int
) -> dict[str, Any] | None:
    """For a prompt of that length. None if only the processors themselves will do."""
    kinds, fields = [*map(type, processors)], dict[str, Any]()
    is_known = kinds == [kind for kind in _KNOWN if kind in kinds]
    return (
        fields if is_known and all(_add(fields, p, length, stops, vocabulary) for p in processors) else None
    )


def logits_in(choice: Choice, vocabulary: int) -> Tensor:
    """A view, of [1, vocabulary]."""
    return torch.from_numpy(array_at(choice.logits, numpy.float32, 1, vocabulary))


def apply(processors: Any, vocabulary: int, choice: Choice) -> None:
    tokens, logits = (
        array_at(choice.tokens.data, numpy.int64, 1, choice.tokens.size),
        logits_in(choice, vocabulary),
    )
    logits.copy_(processors(torch.from_numpy(tokens.copy()), logits.clone()))


class _Suppressor(hf.LogitsProcessor):
    """The original searches the whole vocabulary at each step, which takes a quarter of Whisper's time."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        tokens = self.original.suppress_tokens
        return scores.index_fill(-1, tokens[(tokens >= 0) & (tokens < scores.shape[-1])], -math.inf)


@replaces(private.PROCESSORS_METHOD)
def _for_transformers_loop(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    made, kind = (
        getattr(type(model), private.PROCESSORS_METHOD)(model, *args, **kwargs),
        hf.SuppressTokensLogitsProcessor,
    )
    if not own_method(kind, "__call__"):
        return made
    return hf.LogitsProcessorList(
        _Suppressor(p) if type(p) is kind and p.suppress_tokens.dtype == torch.int64 else p for p in made
    )

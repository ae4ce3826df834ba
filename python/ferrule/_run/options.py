"""The options of an exported model's `generate`, as a request for the engine."""

from __future__ import annotations

import dataclasses
import math
import numbers
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from ferrule._run.engine import Request

# Fields of generation_config.json that change no token, or that the engine has no use for.
_IGNORED = """transformers_version _from_model_config bos_token_id pad_token_id decoder_start_token_id
use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
prefill_chunk_size output_attentions output_hidden_states output_scores output_logits
return_dict_in_generate early_stopping length_penalty low_memory renormalize_logits is_assistant
num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold assistant_lookbehind
target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size"""
# Those that it cannot honour, with the values at which they do nothing.
_OFF: dict[str, Any] = dict.fromkeys(
    [
        "num_beams",
        "num_beam_groups",
        "num_return_sequences",
        "typical_p",
        "guidance_scale",
        "encoder_repetition_penalty",
    ],
    1,
) | dict.fromkeys(["encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"], 0)


@dataclasses.dataclass(frozen=True)
class Options:
    """As in transformers' GenerationConfig, with its defaults."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int = 0
    min_length: int = 0
    eos_token_id: int | Sequence[int] = ()
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    seed: int | None = None


_KNOWN = {field.name for field in dataclasses.fields(Options)}


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and 0 <= int(value) < 1 << 62


def _check(options: Options) -> None:
    def need(name: str, holds: Any, expectation: str) -> None:
        if not holds(value := getattr(options, name)):
            raise ValueError(f"generate: {name} must be {expectation}, got {value!r}")

    for name in (
        "max_new_tokens",
        "max_length",
        "min_new_tokens",
        "min_length",
        "top_k",
        "no_repeat_ngram_size",
    ):
        need(name, lambda n: n is None or _is_count(n), "a whole number")
    for name in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens"):
        need(name, lambda ids: all(map(_is_count, numpy.ravel(ids).tolist())), "tokens")
    need("seed", lambda seed: seed is None or isinstance(seed, numbers.Integral), "an integer")
    need("temperature", lambda t: isinstance(t, numbers.Real) and 0 <= float(t) < 1e6, "0 or more")
    need("top_p", lambda p: isinstance(p, numbers.Real) and 0 < float(p) <= 1, "above 0 and up to 1")
    need("min_p", lambda p: isinstance(p, numbers.Real) and 0 <= float(p) <= 1, "from 0 to 1")
    for name in ("frequency_penalty", "presence_penalty"):
        need(name, lambda p: isinstance(p, numbers.Real) and abs(float(p)) < 1e6, "a number")
    need("repetition_penalty", lambda p: isinstance(p, numbers.Real) and 0 < float(p) < 1e6, "above 0")


def unknown(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a generation config that would change the tokens in a way that the engine cannot."""
    return {
        name: value
        for name, value in config.items()
        if not (value is None or name in _KNOWN or name in _IGNORED.split())
        and (value != _OFF[name] if name in _OFF else value)
    }


def options_of(config: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """A sampling option that the caller gives turns sampling on. None gives a field its default."""
    if any(given.get(name) is not None for name in ("temperature", "top_k", "top_p", "min_p")):
        given = {"do_sample": True, **given}
    fields = {name: value for name, value in {**config, **given}.items() if value is not None}
    misspelt = {name: fields[name] for name in (given.keys() & fields) - {*_KNOWN, *_OFF, *_IGNORED.split()}}
    for name, value in (unknown(fields) | misspelt).items():
        source = "" if name in given else f" from generation_config.json; pass {name}=None to go without"
        raise ValueError(f"generate cannot honour {name}={value!r}{source}")
    options = Options(**{name: value for name, value in fields.items() if name in _KNOWN})
    _check(options)
    return options


def _count(options: Options, prompt: int, context: int | None) -> int:
    if not 0 < prompt < (context or math.inf):
        limit = f"1 to {context - 1}" if context else "1 or more"
        raise ValueError(f"generate needs a prompt of {limit} tokens, got {prompt}")
    count = options.max_new_tokens
    if count is None and options.max_length is not None and options.max_length <= prompt:
        raise ValueError(
            f"generate: max_length is {options.max_length}, but the prompt has {prompt} tokens; "
            "give max_new_tokens"
        )
    if count is None:
        count = 128 if options.max_length is None else options.max_length - prompt
    return min(count, context - prompt) if context else count


def _tokens(ids: Any) -> list[int]:
    return numpy.ravel(ids).tolist()


def request_of(prompt: list[int], options: Options, vocabulary: int, context: int | None) -> Request:
    same = (
        "top_k",
        "top_p",
        "min_p",
        "repetition_penalty",
        "frequency_penalty",
        "presence_penalty",
        "no_repeat_ngram_size",
    )
    return Request(
        prompt,
        _count(options, len(prompt), context),
        min_new_tokens=options.min_new_tokens or max(options.min_length - len(prompt), 0),
        stop_tokens=_tokens(options.eos_token_id),
        biases={token: -math.inf for token in _tokens(options.suppress_tokens) if token < vocabulary},
        not_first=_tokens(options.begin_suppress_tokens),
        temperature=options.temperature if options.do_sample else 0,
        seed=secrets.randbits(64) if options.seed is None else int(options.seed),
        **{name: getattr(options, name) for name in same},
    )

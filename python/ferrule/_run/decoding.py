"""Generates one sequence, with the model's `step` and `sample`."""

from __future__ import annotations

import dataclasses
import math
import numbers
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy

from ferrule._run.native import Array, Programs

_PREFILL_CHUNK = 2048
# Fields of generation_config.json that change no token, or that this loop has no use for.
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
) | dict.fromkeys(
    ["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_p", "epsilon_cutoff", "eta_cutoff"], 0
)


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
    repetition_penalty: float = 1.0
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

    for name in ("max_new_tokens", "max_length", "min_new_tokens", "min_length", "top_k"):
        need(name, lambda n: n is None or _is_count(n), "a whole number")
    for name in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens"):
        need(name, lambda ids: all(map(_is_count, numpy.ravel(ids).tolist())), "tokens")
    need("seed", lambda seed: seed is None or isinstance(seed, numbers.Integral), "an integer")
    need("temperature", lambda t: isinstance(t, numbers.Real) and 0 <= float(t) < 1e6, "0 or more")
    need("top_p", lambda p: isinstance(p, numbers.Real) and 0 < float(p) <= 1, "above 0 and up to 1")
    need("repetition_penalty", lambda p: isinstance(p, numbers.Real) and 0 < float(p) < 1e6, "above 0")


def options_of(config: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """A sampling option that the caller gives turns sampling on. None gives a field its default."""
    if any(given.get(name) is not None for name in ("temperature", "top_k", "top_p")):
        given = {"do_sample": True, **given}
    fields = {name: value for name, value in {**config, **given}.items() if value is not None}
    for name, value in fields.items():
        is_off = value == _OFF[name] if name in _OFF else not value and name in config
        if not (name in _KNOWN or name in _IGNORED.split() or is_off):
            source = "" if name in given else f" from generation_config.json; pass {name}=None to go without"
            raise ValueError(f"generate cannot honour {name}={value!r}{source}")
    options = Options(**{name: value for name, value in fields.items() if name in _KNOWN})
    _check(options)
    return options


def _within(tokens: Any, logits: Array) -> list[int]:
    return [token for token in numpy.ravel(tokens).tolist() if token < len(logits)]


def _adjust(logits: Array, tokens: list[int], made: int, options: Options) -> None:
    if options.repetition_penalty != 1:
        seen, penalty = _within(tokens, logits), numpy.float32(options.repetition_penalty)
        logits[seen] = numpy.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    if made < options.min_new_tokens or (len(tokens) < options.min_length and not options.min_new_tokens):
        logits[_within(options.eos_token_id, logits)] = -math.inf
    if len(options.suppress_tokens):
        logits[_within(options.suppress_tokens, logits)] = -math.inf
    if made == 0:
        logits[_within(options.begin_suppress_tokens, logits)] = -math.inf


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


def decode(programs: Programs, prompt: Sequence[int], options: Options, context: int | None) -> Iterator[int]:
    """The new tokens, with the one that ends them. It also stops where the model's context does."""
    return _decode(programs, [*prompt], options, _count(options, len(prompt), context))


def _decode(programs: Programs, tokens: list[int], options: Options, count: int) -> Iterator[int]:
    ends = {*numpy.ravel(options.eos_token_id).tolist()}
    draws = random.Random(None if options.seed is None else int(options.seed))
    settings: dict[str, Array] = {
        "temperatures": numpy.array([options.temperature if options.do_sample else 0], numpy.float32),
        "top_ks": numpy.array([options.top_k], numpy.int64),
        "top_ps": numpy.array([options.top_p], numpy.float32),
    }
    with programs.session() as session:
        session.empty()
        pending = tokens
        for made in range(count):
            for start in range(0, len(pending), _PREFILL_CHUNK):
                chunk = numpy.array([pending[start : start + _PREFILL_CHUNK]], numpy.int64)
                logits = session.run("step", {"input_ids": chunk})
            _adjust(logits[0], tokens, made, options)
            uniforms = numpy.array([draws.random()], numpy.float32)
            drawn = session.run("sample", {"logits": logits, "uniforms": uniforms, **settings})
            if math.isnan(drawn["log_probabilities"][0]):
                raise RuntimeError(f"generate: the model's logits are not finite after {len(tokens)} tokens")
            pending = drawn["tokens"].tolist()
            tokens += pending
            yield pending[0]
            if pending[0] in ends:
                return

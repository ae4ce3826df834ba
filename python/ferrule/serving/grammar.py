"""Holds an answer to a grammar, with llguidance. A grammar is a text in its dialect of Lark."""

from __future__ import annotations

import itertools
import json
import re
import threading
from collections.abc import Collection
from typing import Any

import llguidance
import numpy

from ferrule._runtime.engine_abi import Choice
from ferrule.serving.schemas import MOST_BYTES, enforceable
from ferrule.serving.vocabulary import Vocabulary

_SPECIAL = b"\xff"  # llguidance's mark for a token that is no text
# Unbounded white space would let a model fill its answer with it.
_JSON = {"whitespace_pattern": r"[\x20\x0A\x09]{1,24}", "lenient": False, "coerce_one_of": False}
# A model that has begun an escape would otherwise have to end it as another character.
_JSON |= {"json_allow_general_unicode_escapes": True}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(enforceable(schema) | {'x-guidance': _JSON})}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Table:
    """The tokenizer as llguidance takes it. It has the answer's own bytes, whatever the kind of tokenizer."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._text = vocabulary.text
        self.tokens = [
            _SPECIAL * (token in vocabulary.specials) + vocabulary.bytes_of(token, vocabulary.anchor)
            for token in range(vocabulary.size)
        ]
        # One more token stands for all that end an answer, of which a model may have none.
        self.eos_token_id = vocabulary.size
        self.special_token_ids = [self.eos_token_id]
        self._numbers = {piece: token for token, piece in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))
        self.tokens.append(_SPECIAL + b"<end of answer>")

    def __call__(self, forced: bytes) -> list[int]:
        """The model's usual tokens, unless the tokenizer changes the text, as by a space before it."""
        usual = self._text.encode(forced.decode(errors="replace"), add_special_tokens=False)
        if max(usual, default=0) < self.eos_token_id and b"".join(self.tokens[t] for t in usual) == forced:
            return usual
        tokens = []
        while piece := next(filter(self._numbers.__contains__, self._starts(forced)), None):
            tokens.append(self._numbers[piece])
            forced = forced[len(piece) :]
        return tokens

    def _starts(self, text: bytes) -> list[bytes]:
        return [text[:length] for length in range(min(len(text), self._longest), 0, -1)]


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._lock = vocabulary, threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None

    def marker(self, text: str) -> str:
        specials = {name: token for token, name in self._vocabulary.specials.items() if name in text}
        pieces = re.split(f"({'|'.join(map(re.escape, specials))})", text) if specials else [text]
        return " ".join(f"<[{specials[own]}]>" if own in specials else literal(own) for own in pieces if own)

    def through(self, name: str, marker: str, text: str = "/(?s:.*)/") -> str:
        """A rule for a text, up to and with the marker."""
        rule = self.marker(marker)
        return f"{name}{'' if rule.startswith('<') else '[lazy]'}: {text} {rule}"

    def compile(self, grammar: str) -> llguidance.LLMatcher:
        if len(grammar) > MOST_BYTES:
            raise ValueError(f"a request's schemas may have {MOST_BYTES} bytes, got {len(grammar)}")
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = llguidance.LLTokenizer(
                    llguidance.TokenizerWrapper(_Table(self._vocabulary))
                )
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            cause = "\n".join(itertools.takewhile(lambda line: "|" not in line[:8], problems[0].splitlines()))
            raise ValueError(f"this server cannot honour the schema: {cause:.500}")
        return matcher


class Constraint:
    """The `choose` of one answer."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int, stop_tokens: Collection[int]) -> None:
        self._matcher, self._end, self._is_first = matcher.deep_copy(), vocabulary, True
        self._mask = numpy.zeros(vocabulary // 32 + 1, numpy.uint32)
        self._words, self._address = self._mask.data, self._mask.ctypes.data
        self._stops = [token for token in stop_tokens if token < vocabulary]

    def __call__(self, choice: Choice) -> None:
        matcher, words = self._matcher, self._words
        if not self._is_first:
            matcher.consume_token(choice.last_token)
        self._is_first = False
        matcher.unsafe_compute_mask_ptr(self._address, self._mask.nbytes)
        if matcher.is_error():
            raise ValueError(f"the model cannot follow the schema: {matcher.get_error():.300}")
        if matcher.is_stopped() and not self._stops:
            choice.token, choice.stops = 0, True
        may_end = words[self._end // 32] >> self._end % 32 & 1
        for token in self._stops:
            words[token // 32] = words[token // 32] & ~(1 << token % 32) | may_end << token % 32
        choice.allowed = self._address

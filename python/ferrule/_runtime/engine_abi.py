"""The structs and functions of engine.h."""

from __future__ import annotations

import ctypes as c
from typing import Any

from ferrule._runtime import abi
from ferrule._runtime.abi import List, pointer, status

UNFINISHED, STOPPED, OUT_OF_TOKENS, CANCELLED, FAILED = range(5)
NO_SCORES, MODEL_SCORES, DRAWN_SCORES = range(3)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Batch(c.Structure):
    _fields_ = _fields(
        (pointer, "ctx data"),
        (c.c_int64, "rows sequence_count wanted_count table_width"),
        (
            pointer,
            "tokens positions sequences adapters wanted tables prompt_lengths slots sources targets logits",
        ),
    )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its lists, in the order of fr_batch_arguments."""
        rows, sequences = self.rows, self.sequence_count
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("tokens", "positions", "sequences"), (rows,))
        shapes |= {"wanted": (self.wanted_count,), "tables": (sequences, self.table_width)}
        return shapes | {
            "prompt_lengths": (sequences,),
            "sources": (sequences,),
            "targets": (rows,),
            "adapters": (rows,),
        }


class Decoder(c.Structure):
    _fields_ = _fields(
        (pointer, "step data"), (c.c_int64, "vocabulary context page_size page_count window states slots")
    )


class Options(c.Structure):
    _fields_ = _fields(
        (c.c_int64, "step_tokens step_requests"),
        (pointer, "draft"),
        (c.c_bool, "no_drafts no_sharing lockstep"),
    )


class Bias(c.Structure):
    _fields_ = _fields((c.c_int64, "token"), (c.c_float, "value"))


class Choice(c.Structure):
    _fields_ = _fields(
        (pointer, "ctx data"),
        (c.c_int64, "answer"),
        (List, "tokens"),
        (pointer, "logits"),
        (c.c_int64, "token"),
        (c.c_bool, "stops"),
        (pointer, "allowed"),
    )

    @property
    def last_token(self) -> int:
        return c.c_int64.from_address(self.tokens.data + 8 * (self.tokens.size - 1)).value


class Request(c.Structure):
    _fields_ = _fields(
        (c.c_int64, "id"),
        (List, "prompt"),
        (c.c_int64, "max_new_tokens min_new_tokens"),
        (List, "stop_tokens"),
        (c.c_int64, "answers adapter"),
        (c.c_bool, "streams"),
        (List, "biases"),
        (c.c_float, "repetition_penalty frequency_penalty presence_penalty"),
        (c.c_int64, "no_repeat_ngram_size"),
        (List, "not_first"),
        (pointer, "allowed choose data"),
        (c.c_float, "temperature top_p min_p"),
        (c.c_int64, "top_k"),
        (c.c_uint64, "seed"),
        (c.c_int, "scores"),
        (c.c_int64, "alternatives"),
        (c.c_bool, "scores_prompt"),
        (List, "pages"),
        (c.c_int64, "held state answered"),
    )


class Token(c.Structure):
    _fields_ = _fields((c.c_int64, "token"), (c.c_double, "log_probability time"))


class Output(c.Structure):
    _fields_ = _fields(
        (c.c_int64, "id answer"),
        (pointer, "tokens"),
        (c.c_int64, "count shared state"),
        (c.c_int, "finish"),
        (abi.text, "error"),
    )


class Counts(c.Structure):
    _fields_ = _fields((c.c_int64, "running waiting free_pages steps rows drafted accepted restarts"))


lib = abi.declare(
    abi.lib,
    fr_decoder_new=[c.POINTER(Decoder), pointer, pointer, c.c_int64],
    fr_decoder_free=[None, pointer],
    fr_engine_new=[pointer, pointer, pointer, pointer],
    fr_engine_free=[None, pointer],
    fr_engine_add=[status, pointer, pointer, pointer],
    fr_engine_cancel=[None, pointer, c.c_int64, c.c_int64],
    fr_engine_run=[status, pointer, pointer],
    fr_engine_wake=[None, pointer],
    fr_engine_next=[c.c_bool, pointer, pointer],
    fr_engine_forget_prefixes=[None, pointer],
    fr_engine_count=[Counts, pointer],
)

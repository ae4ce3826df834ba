"""An exported model's engine, which grows when a request needs a larger cache."""

from __future__ import annotations

import os
import threading
import weakref

from ferrule._run import engine
from ferrule._run.native import HOST, Programs
from ferrule._runtime import abi
from ferrule._runtime.engine_abi import lib

CACHE_TOKENS = 1 << 14
MEMORY_SHARE = 0.5  # of what the weights leave, the most that a KV cache takes by default


class Decoder(engine.Decoder):
    host = HOST

    def __init__(self, programs: Programs, cache_tokens: int) -> None:
        with abi.context(HOST) as ctx:
            made = lib.fr_decoder_new(ctx, programs.address, cache_tokens)
            ctx.check(not made, ValueError)
        self.native = made.contents
        weakref.finalize(
            self, lambda: (lib.fr_decoder_free(made), programs)
        ).atexit = False  # which must outlive it


class Engines:
    def __init__(self, programs: Programs, draft: Programs | bool | None) -> None:
        self._models = [programs, draft] if isinstance(draft, Programs) else [programs]
        self._engine: engine.Engine
        self._no_drafts, self._lock, self._tokens = draft is False, threading.Lock(), 0
        self._process, self._inherited = os.getpid(), list[engine.Engine]()
        self.holding(1)

    def holding(self, tokens: int) -> engine.Engine:
        """The requests in an earlier one stay there."""
        if self._process != os.getpid():  # a thread that the fork left behind may have been within it
            self._inherited.append(self._engine)
            self._process, self._lock, self._tokens = os.getpid(), threading.Lock(), 0
        with self._lock:
            if tokens > self._tokens:
                size = max(CACHE_TOKENS, 1 << (tokens - 1).bit_length())
                self._engine = engine.Engine(
                    *(Decoder(model, size) for model in self._models), no_drafts=self._no_drafts
                )
                self._tokens = size
            return self._engine

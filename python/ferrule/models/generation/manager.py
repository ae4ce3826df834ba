"""The interface of transformers' ContinuousBatchingManager, over the engine."""

from __future__ import annotations

import contextlib
import copy
import itertools
import logging
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import transformers
from torch import distributed
from transformers.generation.continuous_batching.requests import GenerationOutput

from ferrule._run.engine import HEARTBEAT
from ferrule.models import parallel
from ferrule.models.generation.admission import Admission, Arrival, Cancellation, Command
from ferrule.models.generation.engines import new_engine
from ferrule.models.generation.results import Results

KEPT = "ferrule_manager"
_FOR_ACCELERATORS = (
    "use_cuda_graph",
    "use_async_batching",
    "cpu_offload_space",
    "default_compile_level",
    "varlen_compile_config",
    "decode_compile_config",
)
_log = logging.getLogger("ferrule")


class Manager:
    """Under torchrun every rank makes the same calls and gets the results. The first one's requests count."""

    warmed_up = True

    def __init__(self, model: Any, generation_config: Any, config: Any, hints: Any) -> None:
        for name in _FOR_ACCELERATORS:
            if getattr(config, name) not in (None, 0, (False, False)):
                raise ValueError(
                    f"continuous batching on Ferrule cannot honour {name}={getattr(config, name)!r}"
                )
        self.model, self.generation_config = model, generation_config
        self.continuous_batching_config = copy.deepcopy(config)
        self.num_return_sequences = generation_config.num_return_sequences or 1
        self._group = parallel.group_beside(model)
        self.engine, self._decoder = new_engine(model, self.continuous_batching_config, hints, self._group)
        self._seeds = random.Random(int(torch.randint(1 << 62, ())) if config.seed is None else config.seed)
        self._names, self._results = (f"req_{number}" for number in itertools.count()), Results()
        self._admission = Admission(
            model, generation_config, self.engine, self._decoder, self._results, config.return_logprobs
        )
        self._changed = threading.Condition()  # guards the rest
        self._commands: list[Command] = []
        self._pauses: list[int] = []  # their threads
        self._stop: str | None = None
        self._is_parked = False  # for a pause, whose end clears it
        self._has_ended = False
        self._thread: threading.Thread | None = None
        self.fatal_error: BaseException | None = None

    @property
    def is_tp_driver(self) -> bool:
        return self._group is None or distributed.get_rank(self._group) == 0

    # On the engine's thread.

    def _refresh(self) -> None:
        """The model may have changed."""
        self.engine.forget_prefixes()
        self._admission.obey([])

    def _park(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._pauses or self.is_tp_driver)
            self._is_parked = bool(self._pauses)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._is_parked)
        self._refresh()

    def _turn(self) -> bool:
        """False once it must stop."""
        with self._changed:
            if self.is_tp_driver and self.engine.is_idle:
                self._changed.wait_for(lambda: self._commands or self._stop or self._pauses, HEARTBEAT)
            commands, self._commands, stop, pauses = self._commands, [], self._stop, bool(self._pauses)
        commands, stop, pauses = parallel.of_first_rank(self._group, (commands, stop, pauses))
        if commands:
            self._admission.obey(commands)
        if pauses:
            self._park()
        elif not self.engine.is_idle:
            self.engine.advance()
        return stop != "now" and not (stop and self.engine.is_idle)

    def _run(self) -> None:
        try:
            with torch.no_grad():
                self._refresh()
                while self._turn():
                    pass
        except Exception as error:
            _log.exception("continuous batching has stopped")
            self.fatal_error = error
        finally:
            reason = RuntimeError(
                f"the manager stopped before this request ended: {self.fatal_error or 'it was asked to'}"
            )
            self.engine.abandon(reason)
            with self._changed:
                for command in self._commands if self.is_tp_driver else ():
                    if isinstance(command, Arrival):
                        self._admission.refuse(command, reason)
                self._commands, self._has_ended = [], True
                self._changed.notify_all()
            self._results.set_open(False)

    # On the callers' threads.

    def warmup(self) -> None:
        """There is nothing to do."""

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        if not self.is_running():
            self._stop, self.fatal_error, self._has_ended = None, None, False
            self._results.set_open(True)
            self._thread = threading.Thread(target=self._run, name="ferrule-engine")
            self._thread.start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """It first finishes its requests, unless `hard_stop`, or the caller is leaving for Ctrl-C."""
        with self._changed:
            if threading.get_ident() in self._pauses:
                raise RuntimeError("a manager cannot be stopped from inside a pause")
            is_interrupted = isinstance(sys.exc_info()[1], KeyboardInterrupt)
            self._stop = "now" if hard_stop or is_interrupted or self._stop == "now" else "when idle"
            self._changed.notify_all()
        self.engine.wake()
        if keep_for_next_session:
            vars(self.model)[KEPT] = self
        if block:
            self.join(0, timeout)

    def join(self, stop_trigger_time: float, timeout: float | None = None) -> None:
        try:
            if self._thread:
                self._thread.join(timeout)
        except KeyboardInterrupt:
            self.stop(block=False, hard_stop=True)
            raise

    def destroy(self) -> None:
        if vars(self.model).get(KEPT) is self:
            del vars(self.model)[KEPT]
        self.stop()

    @contextlib.contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[None]:
        """The model may be changed within it. Nothing that was computed before is shared afterwards."""
        if release_memory:
            raise ValueError("continuous batching on Ferrule cannot honour release_memory=True")
        if not self.is_running():
            raise RuntimeError("a manager cannot be paused unless it is running")
        try:
            with self._changed:
                self._pauses.append(threading.get_ident())
                self.engine.wake()
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_parked or self._has_ended)
            yield
        finally:
            with self._changed:
                self._pauses.remove(threading.get_ident())
                self._is_parked &= bool(self._pauses)
                self._changed.notify_all()

    def _command(self, command: Command) -> None:
        with self._changed:
            self._commands.append(command)
            self._changed.notify_all()
        self.engine.wake()

    def add_request(
        self,
        input_ids: Any,
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: Any = None,
        **options: Any,
    ) -> str | None:
        """A bad request fails alone. It may also set `seed`, `adapter`, and the usual options of sampling."""
        options |= {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id}
        if not isinstance(request_id, Hashable):
            raise TypeError(f"request_id must be a text, got {type(request_id).__name__}")
        options["eos_token_id"] = (
            ends.tolist() if hasattr(ends := options["eos_token_id"], "tolist") else ends
        )
        tokens = input_ids.tolist() if hasattr(input_ids, "tolist") else list(input_ids)
        with self._changed:
            if self._stop or self.fatal_error:
                raise RuntimeError("the manager has stopped, so it takes no request")
            request_id, seed = (
                next(self._names) if request_id is None else request_id,
                self._seeds.getrandbits(64),
            )
            options["seed"] = seed if options.get("seed") is None else options["seed"]
            self._command(Arrival(request_id, tokens, options, streaming, record_timestamps))
        return request_id

    def add_requests(
        self,
        inputs: Any,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **options: Any,
    ) -> list[Any]:
        with self._changed:
            return [
                self.add_request(tokens, None, max_new_tokens, streaming, record_timestamps, **options)
                for tokens in inputs
            ]

    def cancel_request(self, request_id: str) -> None:
        self._command(Cancellation(request_id))

    def get_result(
        self, request_id: str | None = None, timeout: float | None = None
    ) -> GenerationOutput | None:
        return self._results.take(request_id, timeout)

    def __iter__(self) -> Iterator[GenerationOutput]:
        return iter(self.get_result, None)

    def request_id_iter(self, request_id: str) -> Iterator[GenerationOutput]:
        while result := self.get_result(request_id):
            yield result
            if result.is_finished():
                return

    def register_result_handler(self, request_id: str, callback: Callable[[GenerationOutput], None]) -> None:
        self._results.handle(request_id, callback)


def manager_of(
    model: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> Manager:
    """In place of `init_continuous_batching`."""
    config = continuous_batching_config or transformers.ContinuousBatchingConfig()
    return vars(model).get(KEPT) or Manager(
        model, generation_config or model.generation_config, config, workload_hints
    )

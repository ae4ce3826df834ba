"""The interface of transformers' ContinuousBatchingManager, over the engine."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import logging
import math
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import distributed
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ferrule._run.engine import Engine, Output
from ferrule._runtime import abi, engine_abi
from ferrule.models import adapters, parallel
from ferrule.models.generation import requests, step
from ferrule.models.generation.decoder import Decoder
from ferrule.models.generation.drafts import draft_of
from ferrule.models.generation.results import Answers, Results
from ferrule.models.weights.packed import held_bytes

KEPT = "ferrule_manager"
_CACHE_TOKENS, _LEAST_CACHE_TOKENS, _MEMORY_SHARE, _SPARE_PAGES, _BATCH_REQUESTS = (
    1 << 14,
    1 << 12,
    0.5,
    1.25,
    64,
)
_HEARTBEAT = 1.0  # seconds, so that the other ranks' wait for the first never times out
_FOR_ACCELERATORS = (
    "use_cuda_graph",
    "use_async_batching",
    "cpu_offload_space",
    "default_compile_level",
    "varlen_compile_config",
    "decode_compile_config",
)
_log = logging.getLogger("ferrule")


class _Arrival(NamedTuple):
    name: str
    tokens: list[int]
    options: dict[str, Any]
    streams: bool
    has_times: bool


def _page_count(config: Any, hints: Any, token_bytes: int, weight_bytes: int) -> int:
    pages = _CACHE_TOKENS / config.page_size
    if hints and hints.num_requests:
        each = math.ceil(
            (hints.max_prompt_length + (hints.max_generated_length or _LEAST_CACHE_TOKENS)) / config.page_size
        )
        at_once = min(hints.num_requests, config.max_requests_per_batch or _BATCH_REQUESTS)
        pages = max(_SPARE_PAGES * each * at_once, _LEAST_CACHE_TOKENS / config.page_size)
    memory = (abi.limits().bytes - weight_bytes) * (config.max_memory_percent or _MEMORY_SHARE)
    return max(math.ceil(min(pages, memory / config.page_size / token_bytes)), 1)


def _context(model: Any) -> int:
    return step.context_length(model.config.get_text_config(decoder=True)) or 0


class Manager:
    """Under torchrun every rank makes the same calls and gets the results, and the first rank's requests count."""

    warmed_up = True

    def __init__(self, model: Any, generation_config: Any, config: Any, hints: Any) -> None:
        for name in _FOR_ACCELERATORS:
            if getattr(config, name) not in (None, 0, (False, False)):
                raise ValueError(
                    f"continuous batching on Ferrule cannot honour {name}={getattr(config, name)!r}"
                )
        self.model, self.generation_config, self.continuous_batching_config = (
            model,
            generation_config,
            copy.deepcopy(config),
        )
        self.num_return_sequences = generation_config.num_return_sequences or 1
        self._group = parallel.group_beside(model)
        self._start_engine(hints)
        requests.make_request(model, generation_config, [0], {}, self._decoder.native.vocabulary)
        self._seeds = random.Random(int(torch.randint(1 << 62, ())) if config.seed is None else config.seed)
        self._names, self._results = (f"req_{number}" for number in itertools.count()), Results()
        self._numbers: dict[str, list[int]] = {}  # the engine's, of each name that is in it
        self._choices: list[str] = []  # the adapters that requests have named, by their numbers
        self._mixes = False  # some request in the engine names its adapter
        self._changed = threading.Condition()  # guards the rest
        self._commands: list[_Arrival | str] = []  # a text cancels that request
        self._pauses: list[int] = []  # their threads
        self._stop: str | None = None
        self._is_stepping = self._was_paused = False
        self._thread: threading.Thread | None = None
        self.fatal_error: BaseException | None = None

    def _start_engine(self, hints: Any) -> None:
        model, config, draft = self.model, self.continuous_batching_config, draft_of(self.model)
        models = [model, draft] if draft else [model]
        try:
            layouts = [*map(step.layout_of, models)]
        except step.Unpageable as reason:
            raise ValueError(
                f"continuous batching cannot run {type(model).__name__}, since {reason}"
            ) from None
        token_bytes = sum(shape.bytes for layout in layouts for shape in layout.shapes)
        count = (
            config.num_sectors
            or config.num_blocks
            or _page_count(config, hints, token_bytes, sum(map(held_bytes, models)))
        )
        config.num_blocks = count = self._of_the_first_rank(count)
        self._decoder, *drafts = (
            Decoder(m, layout, config.page_size, count, _context(m))
            for m, layout in zip(models, layouts, strict=True)
        )
        self.engine = Engine(
            self._decoder,
            *drafts,
            step_tokens=config.max_batch_tokens or 0,
            step_requests=config.max_requests_per_batch or 0,
            no_drafts=draft is False,
            no_sharing=not config.allow_block_sharing,
            lockstep=self._group is not None,
        )

    def _of_the_first_rank(self, value: Any) -> Any:
        values = [value]
        if self._group is not None:
            distributed.broadcast_object_list(values, group=self._group, group_src=0)
        return values[0]

    @property
    def is_tp_driver(self) -> bool:
        return self._group is None or distributed.get_rank(self._group) == 0

    # On the engine's thread.

    def _adapter(self, name: str | None, choosable: Callable[[], tuple[list[str], list[str]]]) -> int:
        if name in (None, requests.BASE):
            return step.BASE if name and choosable()[0] else step.ACTIVE
        if name not in choosable()[0]:
            raise ValueError(
                f"adapter must be one of {', '.join([requests.BASE, *choosable()[0]])}, got {str(name)[:60]}"
            )
        self._choices += [] if name in self._choices else [name]
        return step.FIRST_ADAPTER + self._choices.index(name)

    def _deliver(self, answers: Answers, numbers: list[int], output: Output) -> None:
        answers.add(output)
        if output.finish:
            numbers.pop()
        if not numbers and self._numbers.get(answers.name) is numbers:
            del self._numbers[answers.name]

    def _admit(self, new: _Arrival, choosable: Callable[[], tuple[list[str], list[str]]]) -> None:
        decoder, has_scores = self._decoder.native, self.continuous_batching_config.return_logprobs
        answers = Answers(
            self._results,
            new.name,
            new.tokens,
            streams=new.streams,
            has_times=new.has_times,
            has_scores=has_scores,
        )
        try:
            requests.check(new.tokens, new.options, decoder.vocabulary, decoder.context)
            request = requests.make_request(
                self.model, self.generation_config, new.tokens, new.options, decoder.vocabulary
            )
            request.adapter = self._adapter(new.options.get("adapter"), choosable)
        except (ValueError, TypeError) as error:
            for answer in range(self.num_return_sequences):
                answers.give(answer, RequestStatus.FAILED, error)
            return
        request.streams, request.scores = (
            new.streams,
            engine_abi.DRAWN_SCORES if has_scores else engine_abi.NO_SCORES,
        )
        self._mixes |= request.adapter != step.ACTIVE
        numbers = self._numbers[new.name] = []
        numbers += [
            self.engine.submit(request, functools.partial(self._deliver, answers, numbers))
        ] * request.answers

    def _obey(self, commands: list[_Arrival | str]) -> None:
        choosable = functools.cache(functools.partial(adapters.choosable, self.model))
        self._mixes &= not self.engine.is_idle
        for command in commands:
            if isinstance(command, _Arrival):
                self._admit(command, choosable)
            elif command in self._numbers:
                self.engine.cancel(self._numbers[command][0])
        names, active = choosable() if self._mixes else ([], [])
        self._choices += [name for name in names if name not in self._choices]
        self._decoder.choose_among(tuple((name, name in active) for name in self._choices) if names else ())

    def _turn(self) -> bool:
        """False once it must stop."""
        with self._changed:
            self._is_stepping = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._pauses)
            if self.is_tp_driver and self.engine.is_idle:
                self._changed.wait_for(lambda: self._commands or self._stop, _HEARTBEAT)
            self._changed.wait_for(lambda: not self._pauses)
            commands, self._commands, stop, self._is_stepping = self._commands, [], self._stop, True
            was_paused, self._was_paused = self._was_paused, False
        commands, stop, was_paused = self._of_the_first_rank((commands, stop, was_paused))
        if was_paused:
            self.engine.forget_prefixes()
        if commands or was_paused:
            self._obey(commands)
        if not self.engine.is_idle:
            self.engine.advance()
        return stop != "now" and not (stop and self.engine.is_idle)

    def _run(self) -> None:
        try:
            with torch.no_grad():
                while self._turn():
                    pass
        except Exception as error:
            _log.exception("continuous batching has stopped")
            self.fatal_error = error
        finally:
            self.engine.abandon(
                RuntimeError(
                    f"the manager stopped before this request ended: {self.fatal_error or 'it was asked to'}"
                )
            )
            with self._changed:
                self._is_stepping = False
                self._changed.notify_all()
            self._results.set_open(False)

    # On the callers' threads.

    def warmup(self) -> None:
        """There is nothing to do."""

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        if not self.is_running():
            self._stop, self.fatal_error, self._was_paused = None, None, True  # the model may have changed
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
        """It first finishes the requests that it has, unless `hard_stop`, or the caller is leaving for Ctrl-C."""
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
                self._changed.wait_for(lambda: not self._is_stepping)
            yield
        finally:
            with self._changed:
                self._pauses.remove(threading.get_ident())
                self._was_paused = True
                self._changed.notify_all()

    def _command(self, command: _Arrival | str) -> None:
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
        options |= {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id} | getattr(
            input_ids, "options", {}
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
            self._command(_Arrival(request_id, tokens, options, streaming, record_timestamps))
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
        self._command(str(request_id))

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

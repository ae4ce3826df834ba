"""`ferrule generate`: its options and its conversation, and its way with an exported model."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ferrule._run.model import load_model
from ferrule._run.native import lib
from ferrule._runtime.tiers import cpu_tier

Turns = list[dict[str, str]]


@dataclasses.dataclass
class Options:
    model: str
    prompt: str | None  # None to chat at the terminal
    weights: str | None
    kv_cache: str | None
    max_new_tokens: int
    temperature: float | None
    top_p: float | None
    seed: int | None
    chat: bool
    threads: int | None
    trust_libraries: bool
    draft: str | bool | None

    def __post_init__(self) -> None:
        if (self.prompt is None and not self.chat) or self.prompt == "":
            raise ValueError("generate needs a prompt; give --prompt TEXT, or --chat to type it")
        self.sampling()

    def sampling(self) -> dict[str, Any]:
        """--top-p alone samples at a temperature of 1."""
        temperature = float(self.top_p is not None) if self.temperature is None else self.temperature
        if (
            self.max_new_tokens == 0
            or not 0 <= temperature < 1e6
            or not 0 < (1 if self.top_p is None else self.top_p) <= 1
        ):
            raise ValueError(
                "generate needs --max-new-tokens above 0, a --temperature of 0 or more and a --top-p above 0 "
                "and up to 1; "
                f"got {self.max_new_tokens}, {temperature} and {self.top_p}"
            )
        warpers = {"temperature": temperature} | ({"top_p": self.top_p, "top_k": 0} if self.top_p else {})
        return {"do_sample": temperature > 0} | (warpers if temperature else {})


def is_under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def report(times: list[float], prompt_tokens: int, threads: int) -> None:
    """`times` are that of the start, and that of each new token."""
    start, first, *later = times
    text = f"prefill {prompt_tokens} tokens at {prompt_tokens / (first - start):.0f} a second"
    text += f", decode {len(later)} at {len(later) / (later[-1] - first):.1f} a second" if later else ""
    print(f"{text}; {cpu_tier()}, {threads} threads", file=sys.stderr)


def _lines() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def converse(options: Options, answer: Callable[[str | Turns], str]) -> None:
    """`answer` gets the prompt, or with --chat the turns so far."""
    turns: Turns = []
    for text in _lines() if options.prompt is None else [options.prompt]:
        turns.append({"role": "user", "content": text})
        turns.append({"role": "assistant", "content": answer(turns if options.chat else text)})


def generate(options: Options) -> None:
    if options.weights or options.kv_cache:
        raise ValueError(f"{options.model} is exported, so give --weights and --kv-cache to `ferrule export`")
    threads = lib.fr_standalone_threads(options.threads or 0)
    model = load_model(options.model, trust_libraries=options.trust_libraries, draft=options.draft)
    chosen: dict[str, Any] = {"max_new_tokens": options.max_new_tokens, "seed": options.seed, "num_beams": 1}

    def answer(prompt: str | Turns) -> str:
        stream, pieces = model.stream(prompt, **chosen | options.sampling()), list[str]()
        times = [time.perf_counter()]
        print("" if options.chat else prompt, end="")
        for piece in stream:
            if len(stream.tokens) == len(times):
                times.append(time.perf_counter())
            print(piece, end="", flush=True)
            pieces.append(piece)
        print(flush=True)
        report(times, len(stream.prompt), threads)
        return "".join(pieces)

    converse(options, answer)

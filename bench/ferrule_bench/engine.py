"""The engine on SmolLM2's real weights, in int4 with the default options: its share of the bandwidth, its
gain from drafts, and its speed beside a busy process."""

from __future__ import annotations

import contextlib
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import ferrule
from ferrule._run.engine import Request
from ferrule._run.native import lib
from ferrule.models.weights.packed import held_bytes
from ferrule_bench import llama_cpp_peer
from ferrule_bench.generating import GREEDY, take_turns
from ferrule_bench.prompts import prompts
from ferrule_bench.timing import print_table

_CONTEXT, _STEPS, _ANSWER = 128, 32, 96
_SHARES = {"135M": 0.8, "360M": 0.85}
_GAINS = {
    "chat": (0.98, 1.5),
    "new code": (None, 2),
    "answers from a text": (1.35, None),
    "editing code": (2, 3),
}


def _name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def _timed(model: Any, tokens: list[int], count: int, stops: list[int]) -> tuple[list[int], float]:
    """An exported model's tokens, and the seconds from the first to the last."""
    ((_, output),) = model._engines.holding(1).outputs([Request(tokens, count, stop_tokens=stops)])
    times = output.scored["time"][:, 0]
    return output.tokens, float(times[-1] - times[0])


def _engine_speed(model: Any, count: int = _STEPS) -> float:
    return count / _timed(model, [*range(100, 100 + _CONTEXT)], count + 1, [])[1]


def _generate_speed(model: Any) -> float:
    """Of a whole call that goes on from a cache, so with all that `generate` does before its first token."""
    cache, options = transformers.DynamicCache(), GREEDY | {"eos_token_id": None}
    tokens = model.generate(
        torch.arange(100, 100 + _CONTEXT - _STEPS)[None], cache=cache, max_new_tokens=1, **options
    )
    start = time.perf_counter()
    model.generate(
        tokens, attention_mask=torch.ones_like(tokens), cache=cache, max_new_tokens=3 * _STEPS, **options
    )
    return 3 * _STEPS / (time.perf_counter() - start)


@contextlib.contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads(), lib.fr_standalone_threads(0)
    torch.set_num_threads(count)
    lib.fr_standalone_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        lib.fr_standalone_threads(before[1])


class Suite:
    def __init__(self, turns: int, quick: bool) -> None:
        self.turns, self.quick, self.folder = turns, quick, tempfile.TemporaryDirectory()
        self.exported, self.peer = functools.cache(self._export), functools.cache(self._convert)

    def _export(self, size: str) -> Path:
        ferrule.export(ferrule.from_pretrained(_name(size), "int4"), path := Path(self.folder.name, size))
        return path

    def _convert(self, size: str) -> Any:
        try:
            llama_cpp_peer.require()
        except ImportError as error:
            print(f"llama.cpp is left out: {error}")
            return None
        stock = transformers.AutoModelForCausalLM.from_pretrained(_name(size), dtype=torch.float32)
        with tempfile.TemporaryDirectory() as folder:
            return llama_cpp_peer.Model(stock, Path(folder), "Q4_0")

    def _peers_speed(self, size: str, length: int = _CONTEXT, count: int = _STEPS) -> Any:
        """With flash attention or without, whichever is faster."""
        contexts = [
            llama_cpp_peer.Context(model, "float16", flash)
            for flash in (False, True)
            if (model := self.peer(size))
        ]
        for context in contexts:
            context.fill(length)
        return lambda: max((context.decode_speed(count) for context in contexts), default=float("nan"))

    def decode(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for size in _SHARES:
            model = ferrule.from_pretrained(self.exported(size), draft=False)
            config = model.config
            row_bytes = (
                2
                * config.num_hidden_layers
                * config.num_key_value_heads
                * config.head_dim
                * model.dtype.itemsize
            )
            needed = held_bytes(model) + row_bytes * (_CONTEXT + _STEPS // 2)
            speeds = {
                "exported": functools.partial(
                    _engine_speed, ferrule.load_model(self.exported(size), draft=False)
                ),
                "generate": functools.partial(_generate_speed, model),
                "llama.cpp": self._peers_speed(size),
            }
            medians, limits = take_turns(speeds, self.turns, needed)
            rows.append({"model": size, "limit": limits.bytes_a_second / needed} | medians)
        print_table(
            [
                "no drafts, tokens a second",
                "exported",
                "of the bandwidth (target)",
                "generate",
                "of it",
                "llama.cpp Q4_0",
            ],
            [
                [
                    r["model"],
                    f"{r['exported']:.1f}",
                    f"{r['exported'] / r['limit']:.0%} ({_SHARES[r['model']]:.0%})",
                    f"{r['generate']:.1f}",
                    f"{r['generate'] / r['limit']:.0%}",
                    f"{r['llama.cpp']:.1f}",
                ]
                for r in rows
            ],
        )
        return rows

    def _gains(self, models: list[Any], kind: str, texts: list[str], size: str) -> dict[str, Any]:
        """Each prompt takes its turn on each model."""
        seconds, count, lengths = [0.0] * len(models), 0, []
        for text in texts:
            tokens = models[0]._tokens([{"role": "user", "content": text}])[0]
            stop = models[0].tokenizer.token_to_id("<|im_end|>")
            answers = [_timed(model, tokens, _ANSWER, [stop]) for model in models]
            if any(answer != answers[0][0] for answer, _ in answers):
                raise RuntimeError(f"drafts changed the answer to {text!r}")
            seconds = [total + own for total, (_, own) in zip(seconds, answers, strict=True)]
            count += len(answers[0][0]) - 1
            lengths.append(len(tokens) + len(answers[0][0]) // 2)
        speeds = dict(zip(("none", "copied", "model"), (count / total for total in seconds), strict=True))
        return {
            "kind": kind,
            "llama.cpp": self._peers_speed(size, int(statistics.mean(lengths)), 16)(),
        } | speeds

    def drafts(self) -> list[dict[str, Any]]:
        size = "360M" if self.quick else "1.7B"
        models = [
            ferrule.load_model(self.exported(size), draft=draft)
            for draft in (False, None, self.exported("135M"))
        ]
        rows = [
            self._gains(models, kind, texts[: 1 if self.quick else None], size)
            for kind, texts in prompts().items()
        ]
        print_table(
            [
                f"{size}, tokens a second",
                "no drafts",
                "copied, over none (target)",
                "with the 135M",
                "llama.cpp Q4_0, no drafts",
            ],
            [
                [
                    r["kind"],
                    f"{r['none']:.1f}",
                    *(
                        f"{r[name]:.1f}, {r[name] / r['none']:.2f}x" + (f" ({target}x)" if target else "")
                        for name, target in zip(("copied", "model"), _GAINS[r["kind"]], strict=True)
                    ),
                    f"{r['llama.cpp']:.1f}",
                ]
                for r in rows
            ],
        )
        return rows

    def crowded(self) -> dict[str, Any]:
        def speeds() -> dict[str, Any]:
            return {
                "exported": functools.partial(
                    _engine_speed, ferrule.load_model(folder, draft=False), 4 * _STEPS
                ),
                "generate": functools.partial(_generate_speed, model),
                "llama.cpp": self._peers_speed("135M", count=8),
            }

        folder, cores = self.exported("135M"), torch.get_num_threads()
        model = ferrule.from_pretrained(folder, draft=False)
        with _threads(max(cores - 1, 1)):
            alone = take_turns(speeds(), self.turns)[0]
        contenders = speeds()
        with _busy_process():
            beside = take_turns(contenders, self.turns)[0]
        print_table(
            [
                "135M, tokens a second",
                f"{cores} threads and a busy process",
                "one thread fewer, alone",
                "ratio (target 0.8)",
            ],
            [
                [name, f"{beside[name]:.1f}", f"{alone[name]:.1f}", f"{beside[name] / alone[name]:.2f}"]
                for name in alone
            ],
        )
        return {"beside": beside, "alone": alone}

    def run(self, part: str) -> Any:
        try:
            return getattr(self, part)()
        except OSError as error:
            print(f"\n{part} is left out, since it needs real weights: {error}")
            return str(error)

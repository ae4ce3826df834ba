"""Measures `ferrule check` by the share of small changes to the examples' kernels that it reports.

Only a change that alters a result counts. `mutant_calls.py` decides that, with none of the checker's code.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import random
import re
import shutil
import signal
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mutant_calls
import torch

from ferrule._build.builder import Build, Request
from ferrule._build.tools import BuildError
from ferrule._check import run, targets
from ferrule._check.cases import Cases, Options
from ferrule._check.progress import Progress
from ferrule._torch import private
from ferrule._torch.load import load

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
TARGET, HANG_SECONDS = 0.9, 30
SWAPS = {
    **{f" {a} ": [f" {b} " for b in others.split()] for a, others in {
        "+": "-", "-": "+", "*": "+ /", "/": "*", "%": "/", "<": "<= >", "<=": "<", ">": ">= <", ">=": ">",
        "==": "!=", "!=": "==", "&&": "||", "||": "&&", "+=": "= -=", "-=": "+=", "*=": "=",
    }.items()},
    "fr_min(": ["fr_max("], "fr_max(": ["fr_min("], "fr_vmax(": ["fr_vmin("], "fabsf(": ["("],
    "sqrtf(": ["("], "sqrt(": ["("], "logf(": ["log2f("], "isnan(": ["isinf("],
    "-INFINITY": ["0"], "work->begin": ["0"],
}  # fmt: skip
TOKENS = re.compile("|".join(map(re.escape, SWAPS)) + r"|(?<![\w.])\d+(?![\w.])")
NOT_CODE = re.compile(r'/\*.*?\*/|"[^"\n]*"|^#[^\n]*', re.S | re.M)


class Mutant(NamedTuple):
    source: Path
    start: int
    old: str
    new: str

    def text(self) -> str:
        text = self.source.read_text()
        return text[: self.start] + self.new + text[self.start + len(self.old) :]

    def __str__(self) -> str:
        lines = self.source.read_text()[: self.start].split("\n")
        place = f"{self.source.relative_to(EXAMPLES)}:{len(lines)}:{len(lines[-1]) + 1}"
        return f"{place} `{self.old.strip()}` to `{self.new.strip()}`"


def mutants_of(example: str) -> Iterator[Mutant]:
    for source in sorted((EXAMPLES / example).glob("*.c")):
        code = NOT_CODE.sub(lambda found: "#" * len(found[0]), source.read_text())
        for found in TOKENS.finditer(code):
            for new in SWAPS.get(found[0]) or [str(int(found[0]) + 1), *(["0"] if found[0] == "1" else [])]:
                yield Mutant(source, found.start(), found[0], new)


def built(example: str, mutant: Mutant | None, scratch: Path) -> Path:
    """For the portable tier alone, and barely optimised: compiling is most of the cost."""
    shutil.rmtree(scratch, ignore_errors=True)
    sources, folder = shutil.copytree(EXAMPLES / example, scratch / "sources"), scratch / "library"
    manifest = (sources / "ops.yaml").read_text()
    listed = "" if "typed_sources" in manifest else "sources: \\1"
    (sources / "ops.yaml").write_text(re.sub(r"^tiered_sources: (.*)", listed, manifest, flags=re.M))
    if mutant:
        (sources / mutant.source.name).write_text(mutant.text())
    folder.mkdir()
    Build(Request(sources / "ops.yaml"), folder).run()
    return folder


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Its result in a process of its own, or None if that crashes or hangs."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        signal.alarm(HANG_SECONDS)
        sender.send(function(*arguments))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        with contextlib.suppress(EOFError):
            return receiver.recv()
        return None
    finally:
        process.kill()
        process.join()


class Found(BaseException):
    pass


def first_finding(folder: Path) -> str:
    """The default cases of all the operators by turns, less the samples, which are large."""

    def send(message: tuple[str, Any]) -> None:
        signal.alarm(HANG_SECONDS)
        if message[0] == "finding":
            raise Found(message[1].partition(":")[0])

    options, target = Options([], [], 48, None, None, 0, HANG_SECONDS), targets.cpu(None, False)
    every = [Cases(e | {"samples": []}, options, target, Progress(send)) for e in run.entries_of(folder, [])]
    turns = sorted(
        (turn, i, name) for i, cases in enumerate(every) for turn, name in enumerate(cases.names())
    )
    try:
        for _, i, name in turns:
            every[i].options = dataclasses.replace(options, case=name)
            every[i].run()
    except Found as found:
        return str(found)
    return ""


def verdicts(example: str, count: int, seed: int, scratch: Path) -> Iterator[str]:
    def results(folder: Path) -> Any:
        return apart(lambda: mutant_calls.results(example, load(folder)))

    original = built(example, None, scratch)
    wanted, finding = results(original), apart(first_finding, original)
    if wanted is None or finding != "":
        raise SystemExit(f"{example} fails as it is: {finding or 'a crash'}")
    mutants = list(mutants_of(example))
    random.Random(f"{seed} {example}").shuffle(mutants)
    for mutant in mutants[:count]:
        try:
            folder = built(example, mutant, scratch)
        except BuildError:
            yield "do not compile"
            continue
        if mutant_calls.are_same(results(folder), wanted):
            print(f"no change {mutant}", flush=True)
            yield "change no result"
            continue
        finding = apart(first_finding, folder)
        finding = "crash or hang" if finding is None else finding
        print(
            f"caught {mutant}: {finding}" if finding else f"MISSED {mutant}",
            flush=True,
        )
        yield "missed" if finding == "" else "caught"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", default=list(mutant_calls.CALLS))
    parser.add_argument("--each", type=int, default=12, help="mutants of each example (default: 12)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["CFLAGS"] = "-Og"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a fork inherits no threads
    with private.fake_tensor_mode():  # which imports much of PyTorch, here and not in each fork
        torch.empty(1).clone()
    total: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for example in options.examples:
            counts = Counter(verdicts(example, options.each, options.seed, Path(scratch) / "mutant"))
            print(f"{example}: {', '.join(f'{n} {kind}' for kind, n in sorted(counts.items()))}", flush=True)
            total += counts
    changed = total["caught"] + total["missed"]
    share = total["caught"] / max(changed, 1)
    print(
        f"Of {total.total()} mutants, {changed} change a result. Caught: {total['caught']}, or {share:.0%}."
    )
    return int(share < TARGET)


if __name__ == "__main__":
    raise SystemExit(main())

"""Runs each operator's cases in a process of its own, so that a crash or a hang is one more finding."""

from __future__ import annotations

import json
import multiprocessing
import random
import shlex
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from ferrule import _native, _private
from ferrule._check.draw import SMALL, Drawer, Drawn, Undrawable
from ferrule._check.examine import Examination, Refused
from ferrule._check.inputs import Inputs
from ferrule._load import load
from ferrule._operator import operator_named

_MOST_ELEMENTS = 1 << 17
_REDRAWS = 100


@dataclass(frozen=True)
class Options:
    command: list[str]  # the start of a reproducer
    ops: list[str]
    cases: int
    case: int | None
    tier: str | None
    seed: int
    timeout: float


def entries_of(folder: Path, names: list[str]) -> list[dict[str, Any]]:
    """Loads a built library and gives the descriptions of the named operators, or of all."""
    load(folder)
    entries = json.loads((folder / "library.json").read_bytes())["ops"]
    for name in names:
        if not any(name in (entry["name"], entry["name"].partition("::")[2]) for entry in entries):
            raise ValueError(f"the library has no operator {name!r}")
    return [
        entry
        for entry in entries
        if not names or {entry["name"], entry["name"].partition("::")[2]} & {*names}
    ]


def draw_case(entry: dict[str, Any], seed: int, number: int, redraw: int = 0) -> tuple[Drawn, Inputs]:
    """The samples come first. After them dtypes take turns, and one case in six may be empty and one long."""
    definition = operator_named(entry["name"]).definition
    rng = random.Random(f"{seed} {entry['name']} {number}" + "'" * redraw)
    is_sample = number < len(entry["samples"])
    sizes = (0, 0, 0, *SMALL) if number % 6 == 5 and not is_sample else SMALL
    preferred, turn = {}, number
    for name, described in entry["names"].items():
        if described["choices"] and not is_sample:
            turn, index = divmod(turn, len(described["choices"]))
            preferred[name] = described["choices"][(index + number // 12) % len(described["choices"])]
    drawer = Drawer(entry, definition, rng, sizes, 1 << 28 if is_sample else _MOST_ELEMENTS)
    drawer.wants_long = number % 6 == 2
    drawn = drawer.draw(entry["samples"][number] if is_sample else {}, preferred)
    return drawn, Inputs(definition, entry, drawn, rng, rng.getrandbits(32))


def _draw_examination(entry: dict[str, Any], seed: int, number: int) -> tuple[Drawn, Examination]:
    """A kernel may have rules that no contract can state. So that most cases still run, three in four are
    drawn again while the reference refuses them."""
    op = operator_named(entry["name"])
    for redraw in range(_REDRAWS if op.definition.backends and number % 4 != 3 else 1):
        drawn, inputs = draw_case(entry, seed, number, redraw)
        examination = Examination(op, entry, inputs)
        if not op.definition.backends or not examination.reference_refuses():
            break
    return drawn, examination


def _summary(drawn: Drawn) -> str:
    return ", ".join(f"{name}={str(value).removeprefix('torch.')}" for name, value in drawn.names.items())


def _examine(
    entry: dict[str, Any], options: Options, tiers: list[str]
) -> Iterator[tuple[str, int, str, str]]:
    """Yields (kind, case, tier, text): "at" before each step, then "finding", "refused" or "ran"."""
    op = operator_named(entry["name"])
    may_refuse = not op.definition.native.steps[0] or op.definition.native.steps[2]
    for number in range(options.cases) if options.case is None else [options.case]:
        yield "at", number, tiers[-1], ""
        try:
            drawn, examination = _draw_examination(entry, options.seed, number)
        except Undrawable as error:
            yield (
                "finding",
                number,
                tiers[-1],
                f"no inputs satisfy the contract; add `samples` or `ranges` ({error})",
            )
            return
        try:
            for tier in tiers:
                yield "at", number, tier, _summary(drawn)
                _native.set_cpu_tier(tier)
                yield from (("finding", number, tier, text) for text in examination.kernel_findings())
        except Refused as error:
            excused = (
                may_refuse
                if not op.definition.reference
                else examination.reference_refuses() and op.definition.backends
            )
            yield (
                "refused" if excused else "finding",
                number,
                tier,
                f"refused inputs that the contract allows: {error}",
            )
            continue
        for findings in (examination.fake_findings(), examination.gradient_findings()):
            yield from (("finding", number, tiers[-1], text) for text in findings)
        yield "ran", number, tiers[-1], ""


def _child(pipe: Connection, entry: dict[str, Any], options: Options, tiers: list[str]) -> None:
    torch.set_num_threads(max(torch.get_num_threads(), 2))
    for event in _examine(entry, options, tiers):
        pipe.send(event)


def _check_operator(entry: dict[str, Any], options: Options, tiers: list[str]) -> bool:
    label = entry["name"].partition("::")[2]
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_child, args=(sender, entry, options, tiers))
    process.start()
    sender.close()
    kinds: set[str] = set()
    counts = {"ran": 0, "refused": 0}
    number, tier, inputs = 0, tiers[-1], ""

    def report(text: str) -> None:
        if text.partition(":")[0] not in kinds:
            kinds.add(text.partition(":")[0])
            again = [
                *options.command,
                "--op",
                label,
                "--case",
                str(number),
                "--tier",
                tier,
                "--seed",
                str(options.seed),
            ]
            print(
                f"FAIL {label}: {text}\n     with {inputs or 'no names'}\n     {shlex.join(again)}",
                flush=True,
            )

    try:
        while receiver.poll(options.timeout):
            kind, number, tier, text = receiver.recv()
            if kind == "at":
                inputs = text
            elif kind == "finding":
                report(text)
            else:
                counts[kind] += 1
        report(f"hang: no result after {options.timeout:g} s")
        process.kill()
    except EOFError:
        process.join()
        if process.exitcode:
            cause = (
                signal.Signals(-process.exitcode).name
                if process.exitcode < 0
                else f"exit status {process.exitcode}"
            )
            report(f"crash: the process ended with {cause}")
    process.join()
    if not kinds and not counts["ran"]:
        report("not checked: it refused every input; give it a contract, or `samples`")
    if not kinds:
        remarks = [f"{counts['refused']} refused"] * bool(counts["refused"])
        remarks += ["no reference, so values were not compared"] * (
            not operator_named(entry["name"]).definition.reference
        )
        print(
            f"ok   {label}: " + "; ".join([f"{counts['ran']} cases on {', '.join(tiers)}", *remarks]),
            flush=True,
        )
    return not kinds


def check(folder: Path, options: Options) -> bool:
    """Must run before this process has used PyTorch's threads, which a fork does not inherit."""
    entries = entries_of(folder, options.ops)
    available = _native.cpu_tiers()
    if options.tier and options.tier not in available:
        raise ValueError(f"this processor's tiers are {', '.join(available)}, not {options.tier!r}")
    tiered = json.loads((folder / "library.json").read_bytes())["tiered_sources"]
    capped = available[: available.index(_native.cpu_tier()) + 1]
    tiers = [options.tier] if options.tier else capped if tiered else capped[-1:]
    # Once here, not once in each child: these import much of PyTorch.
    torch.manual_seed(0)
    with _private.fake_tensor_mode():
        torch.empty(1).clone()
    passed = failed = 0
    for entry in entries:
        definition = operator_named(entry["name"]).definition
        if (
            definition.backends
            and not definition.reference
            and not {"CPU", _native.BACKENDS[-1]} & {*definition.backends}
        ):
            print(f"skip {entry['name'].partition('::')[2]}: it has no CPU kernel")
        elif _check_operator(entry, options, tiers):
            passed += 1
        else:
            failed += 1
    print(f"{passed} passed, {failed} failed")
    return not failed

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

from ferrule._check import targets
from ferrule._check.draw import ROUND, SMALL, Drawer, Drawn, Undrawable
from ferrule._check.examine import Examination, Refused
from ferrule._check.inputs import Inputs
from ferrule._check.targets import Fault, Target
from ferrule._torch import private
from ferrule._torch.definition import Definition
from ferrule._torch.load import load
from ferrule._torch.registry import operator_named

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
    device: str = "cpu"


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


def draw_case(
    entry: dict[str, Any], seed: int, number: int, redraw: int = 0, aligns: bool = False
) -> tuple[Drawn, Inputs]:
    """The samples come first. After them dtypes take turns, and one case in six may be empty and one long.

    A device's kernel often has a path of its own for round sizes at aligned addresses, which chance seldom
    finds. With `aligns`, two cases in five are for that path."""
    definition = operator_named(entry["name"]).definition
    rng = random.Random(f"{seed} {entry['name']} {number}" + "'" * redraw)
    is_sample = number < len(entry["samples"])
    aligned = aligns and number % 5 in (0, 3)
    sizes = (0, 0, 0, *SMALL) if number % 6 == 5 and not is_sample else ROUND if aligned else SMALL
    preferred, turn = {}, number
    for name, described in entry["names"].items():
        if described["choices"] and not is_sample:
            turn, index = divmod(turn, len(described["choices"]))
            preferred[name] = described["choices"][(index + number // 12) % len(described["choices"])]
    drawer = Drawer(entry, definition, rng, sizes, 1 << 28 if is_sample else _MOST_ELEMENTS)
    drawer.wants_long = number % 6 == 2
    drawn = drawer.draw(entry["samples"][number] if is_sample else {}, preferred)
    return drawn, Inputs(definition, entry, drawn, None if aligned else rng, rng.getrandbits(32))


def _draw_examination(
    entry: dict[str, Any], seed: int, number: int, target: Target = targets.CURRENT_TIER
) -> tuple[Drawn, Examination]:
    """A kernel may have rules that no contract can state. So that most cases still run, three in four are
    drawn again while the reference refuses them."""
    op = operator_named(entry["name"])
    for redraw in range(_REDRAWS if op.definition.backends and number % 4 != 3 else 1):
        drawn, inputs = draw_case(entry, seed, number, redraw, target.aligns)
        examination = Examination(op, entry, inputs, target)
        if not op.definition.backends or not examination.reference_refuses():
            break
    return drawn, examination


def _summary(drawn: Drawn) -> str:
    return ", ".join(f"{name}={str(value).removeprefix('torch.')}" for name, value in drawn.names.items())


def _examine(entry: dict[str, Any], options: Options, target: Target) -> Iterator[tuple[str, int, str, str]]:
    """Yields (kind, case, tier, text): "at" before each step, then "finding", "refused" or "ran"."""
    op = operator_named(entry["name"])
    tiers = target.variants
    may_refuse = not op.definition.native.steps[0] or op.definition.native.steps[2]
    for number in range(options.cases) if options.case is None else [options.case]:
        yield "at", number, tiers[-1], ""
        try:
            drawn, examination = _draw_examination(entry, options.seed, number, target)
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
                target.select(tier)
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


def _child(pipe: Connection, entry: dict[str, Any], options: Options, target: Target) -> None:
    torch.set_num_threads(max(torch.get_num_threads(), 2))
    event = ("at", 0, "", "")
    try:
        for event in _examine(entry, options, target):
            pipe.send(event)
    except Fault as fault:
        pipe.send(("finding", *event[1:3], str(fault)))


def _not_run(definition: Definition, target: Target) -> list[str]:
    hints = {"CUDA": " (see --device)"}
    return [
        f"its {key} kernel was not run{hints.get(key, '')}"
        for key in definition.backends
        if key not in target.backends
    ]


def _check_operator(entry: dict[str, Any], options: Options, target: Target) -> bool:
    label = entry["name"].partition("::")[2]
    definition, tiers = operator_named(entry["name"]).definition, target.variants
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=_child, args=(sender, entry, options, target)
    )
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
                *([target.option, tier] if target.option else []),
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
        remarks += ["no reference, so values were not compared"] * (not definition.reference)
        remarks += _not_run(definition, target) if options.device == "cpu" else []
        print(
            f"ok   {label}: " + "; ".join([f"{counts['ran']} cases on {', '.join(tiers)}", *remarks]),
            flush=True,
        )
    return not kinds


def simulate(folder: Path) -> targets.Simulated:
    """Loads a library that was built for the simulated device."""
    load(folder)
    description = json.loads((folder / "library.json").read_bytes())
    names = [name for entry in description["ops"] for name in (entry["name"], entry["out"]) if name]
    return targets.Simulated(folder / f"lib{description['name']}_ops.so", names)


def check(folder: Path, options: Options) -> bool:
    """Must run before this process has used PyTorch's threads, which a fork does not inherit."""
    description = json.loads((folder / "library.json").read_bytes())
    if options.device == "cpu":
        target = targets.cpu(options.tier, bool(description["tiered_sources"]))
    elif options.tier:
        raise ValueError("--tier is for --device cpu")
    else:
        target = simulate(folder) if options.device == "simulated" else targets.Gpu()
    entries = entries_of(folder, options.ops)
    # Once here, not once in each child: these import much of PyTorch.
    torch.manual_seed(0)
    with private.fake_tensor_mode():
        torch.empty(1).clone()
    passed = failed = skipped = 0
    for entry in entries:
        definition = operator_named(entry["name"]).definition
        if not target.serves(definition):
            reasons = [f"it has no {target.backends[0]} kernel", *_not_run(definition, target)]
            print(f"skip {entry['name'].partition('::')[2]}: {'; '.join(reasons)}")
            skipped += 1
        elif _check_operator(entry, options, target):
            passed += 1
        else:
            failed += 1
    for entry in description.get("aten_ops", []):
        if operator_named(entry["name"]).defined:
            print(f"skip {entry['name']}: its PrivateUse1 kernel was not run")
            skipped += 1
    print(f"{passed} passed, {failed} failed" + f", {skipped} skipped" * bool(skipped))
    if skipped and not passed and not failed:
        print("No kernel was run, so nothing has passed.")
    return not failed and bool(passed or not skipped)

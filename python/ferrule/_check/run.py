"""Runs each operator's cases in a process of its own, so that a crash or a hang is one more finding."""

from __future__ import annotations

import json
import multiprocessing
import os
import platform
import shlex
import signal
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import torch
from torch.autograd import forward_ad

from ferrule._check import hosts, sanitize, targets
from ferrule._check.cases import Cases, Options
from ferrule._check.progress import Place, Progress
from ferrule._check.targets import Fault, Target
from ferrule._runtime import tiers
from ferrule._torch import private
from ferrule._torch.definition import Definition
from ferrule._torch.load import load
from ferrule._torch.registry import operator_named


def entries_of(folder: Path, names: list[str]) -> list[dict[str, Any]]:
    """Loads a built library and gives the descriptions of the named operators, or of all."""
    defined = load(folder)._fr_library.definitions
    entries = json.loads((folder / "library.json").read_bytes())["ops"]
    entries = [entry for entry in entries if entry["name"] in defined or not entry.get("optional")]
    for name in names:
        if not any(name in (entry["name"], entry["name"].partition("::")[2]) for entry in entries):
            raise ValueError(f"the library has no operator {name!r}")
    return [
        entry
        for entry in entries
        if not names or {entry["name"], entry["name"].partition("::")[2]} & {*names}
    ]


def _child(
    pipe: Connection, errors: IO[bytes], entry: dict[str, Any], options: Options, target: Target
) -> None:
    torch.set_num_threads(max(torch.get_num_threads(), 2))
    os.dup2(errors.fileno(), 2)
    try:
        target.begin(entry, operator_named(entry["name"]).definition)
        Cases(entry, options, target, Progress(pipe.send)).run()
    except Fault as fault:
        pipe.send(("finding", str(fault)))


def _not_run(definition: Definition, target: Target) -> list[str]:
    hints = {"CUDA": " (see --device)"}
    return [
        f"its {key} kernel was not run{hints.get(key, '')}"
        for key in definition.backends
        if key not in target.backends
    ]


class _Report:
    """Prints the first finding of each kind."""

    def __init__(self, label: str, options: Options, target: Target) -> None:
        self.label, self.options, self.target = label, options, target
        self.kinds: set[str] = set()
        self.gaps: list[str] = []
        self.place, self.counts = Place(tier=target.variants[-1]), {"ran": 0, "refused": 0}

    def add(self, text: str) -> None:
        if text.partition(":")[0] in self.kinds:
            return
        self.kinds.add(text.partition(":")[0])
        again = [*self.options.command, "--op", self.label, "--case", self.place.case]
        again += ([self.target.option, self.place.tier] if self.target.option else []) + [
            "--seed",
            str(self.options.seed),
        ]
        print(
            f"FAIL {self.label}: {text}\n     with {self.place.names or 'no names'}\n     "
            f"{shlex.join(again)}",
            flush=True,
        )

    def take(self, kind: str, value: Any) -> None:
        if kind == "at":
            self.place = value
        elif kind == "finding":
            self.add(value)
        elif kind == "gap":
            self.gaps.append(value)
        else:
            self.counts[kind] += 1

    def where(self) -> str:
        return f"in the {self.place.running}" + (f", {self.place.condition}" if self.place.condition else "")

    def ended(self, status: int, errors: str) -> None:
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        crash = f"crash: the process ended with {cause}, {self.where()}"
        self.add(sanitize.finding(errors) or (cause == "SIGSEGV" and self.place.if_crash) or crash)


def _watch(entry: dict[str, Any], options: Options, target: Target, report: _Report) -> None:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryFile() as errors:
        process = multiprocessing.get_context("fork").Process(
            target=_child, args=(sender, errors, entry, options, target)
        )
        process.start()
        sender.close()
        try:
            while receiver.poll(options.timeout):
                report.take(*receiver.recv())
            if report.place.if_hang:
                report.gaps.append(report.place.if_hang)
            else:
                report.add(f"hang: no result after {options.timeout:g} s, {report.where()}")
        except EOFError:
            process.join()
        finally:
            status = process.exitcode
            process.kill()
            process.join()
        errors.seek(0)
        said = errors.read().decode(errors="replace")
    sys.stderr.write(said)
    if status:
        report.ended(status, said)


def _check_operator(entry: dict[str, Any], options: Options, target: Target) -> bool:
    definition, report = (
        operator_named(entry["name"]).definition,
        _Report(entry["name"].partition("::")[2], options, target),
    )
    _watch(entry, options, target, report)
    ran, refused = report.counts.values()
    if not report.kinds and not ran:
        reason = "it refused every input; give it a contract, or `samples`"
        report.add(f"not checked: {reason if refused or not report.gaps else report.gaps[0]}")
    if not report.kinds:
        remarks = [f"{refused} refused"] if refused else []
        if not definition.reference and target.is_pytorch:
            remarks.append("no reference, so values were not compared")
        remarks += _not_run(definition, target) if options.device == "cpu" else []
        print(
            f"ok   {report.label}: " + "; ".join([f"{ran} cases on {', '.join(target.variants)}", *remarks])
        )
        print(
            (f"     not covered: {'; '.join(dict.fromkeys(report.gaps))}\n" if report.gaps else ""),
            end="",
            flush=True,
        )
    return not report.kinds


def _not_covered(description: dict[str, Any], options: Options) -> list[str]:
    builds = description["tiers"].get(platform.machine(), {}) if description["tiered_sources"] else {}
    lacking = [name for name in builds if name not in tiers.cpu_tiers()]
    gaps = ["undefined behaviour (--sanitize)"] if not sanitize.is_active() else []
    if not options.large:
        gaps.append("2^31 elements (--large)")
    if lacking:
        gaps.append(f"{', '.join(lacking)}, which this processor lacks")
    return gaps + (
        ["races of a few instructions, which are found only on x86"] if platform.machine() != "x86_64" else []
    )


def simulate(folder: Path) -> targets.Simulated:
    """Loads a library that was built for the simulated device."""
    entries = entries_of(folder, [])
    description = json.loads((folder / "library.json").read_bytes())
    names = [name for entry in entries for name in (entry["name"], entry["out"]) if name]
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
    if not options.host:
        return _check_on(target, folder, description, options)
    with hosts.target(options.host, target.variants, folder) as host:
        return _check_on(host, folder, description, options)


def _check_on(target: Target, folder: Path, description: dict[str, Any], options: Options) -> bool:
    entries = entries_of(folder, options.ops)
    # Once here, not once in each child: these import much of PyTorch.
    torch.manual_seed(0)
    with private.fake_tensor_mode():
        torch.empty(1).clone()
    if any(operator_named(entry["name"]).definition.tangents for entry in entries):
        with forward_ad.dual_level():
            forward_ad.make_dual(torch.empty(1), torch.empty(1))
    passed = failed = skipped = 0
    for entry in entries:
        definition = operator_named(entry["name"]).definition
        if obstacle := target.obstacle(definition):
            reasons = [obstacle, *_not_run(definition, target)]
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
    if (
        passed
        and options.device == "cpu"
        and not options.host
        and (gaps := _not_covered(description, options))
    ):
        print(f"Not covered: {'; '.join(gaps)}.")
    print(f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else ""))
    if skipped and not passed and not failed:
        print("No kernel was run, so nothing has passed.")
    return not failed and bool(passed or not skipped)

"""The C glue, the fake kernel and a plain evaluator give one answer for random contracts.

FERRULE_TEST_SEEDS=100:900 tries others. CI runs this file under AddressSanitizer, with the libraries built for it."""

import os

import pytest
import torch

import ferrule
import plain_contract
from ferrule._torch import private
from ferrule._torch.signature import map_tensors
from random_manifest import PRELUDE, REPORT_SIZE, Entry, noted
from support import Project

FIRST, END = map(int, os.environ.get("FERRULE_TEST_SEEDS", "0:120").split(":"))
CASES = 12


def wanted(entry, arguments, elements=True):
    try:
        names, seen = plain_contract.check(entry, arguments, elements)
        names["Kept"] = names.get("wanted")
        return (
            names,
            seen,
            [plain_contract.describe_result(result, names) for result in entry.results.values()],
        )
    except plain_contract.Refused:
        return None


def attempt(op, arguments):
    try:
        return op(**arguments)
    except RuntimeError as error:
        if not str(error).startswith(op.__name__.removesuffix(".default") + ": ") or "wrong layout" in str(
            error
        ):
            raise
        return None


def described(tensor):
    return tensor.dtype, *(tuple(map(private.hint, numbers)) for numbers in (tensor.shape, tensor.stride()))


def assert_described(results, descriptions):
    """A size that only `prepare` knows is None, and the strides of sizes 0 and 1 mean nothing."""
    for (dtype, sizes, strides), description in zip(map(described, results), descriptions, strict=True):
        assert (dtype, len(sizes)) == (description[0], len(description[1]))
        for size, stride, right_size, right_stride in zip(sizes, strides, *description[1:], strict=True):
            assert size in (None, right_size)
            assert stride in (None, right_stride) or right_size == 1 or 0 in description[1]


def check_kernel(entry, op, arguments):
    answer = wanted(entry, arguments)
    if answer:
        names, seen, descriptions = answer
        values = [names[name] for name in entry.reported] + [t for tensors in seen.values() for t in tensors]
        report = [n for value in values if value is not None for n in noted(value)]
    results = attempt(op, arguments)
    assert (results is None) == (answer is None)
    if answer:
        assert results[0].tolist() == report + [0] * (REPORT_SIZE - len(report))
        assert_described(results[1:], descriptions)
        written = [
            arguments[name] for name, pattern in entry.patterns.items() if pattern["kind"] == "written"
        ]
        for tensor in [*results[1:], *written]:
            assert tensor.flatten().tolist() == list(range(tensor.numel()))
    return answer is not None


def check_fake(entry, op, arguments, symbolic):
    answer = wanted(entry, arguments, elements=False)
    with private.fake_tensor_mode() as mode:
        fakes = {
            name: map_tensors(lambda t: mode.from_tensor(t, static_shapes=not symbolic), value)
            for name, value in arguments.items()
        }
        results = attempt(op, fakes)
    assert (results is None) == (answer is None)
    if answer:
        assert_described(results[1:], answer[2])


@pytest.mark.parametrize("first", range(FIRST, END, 40))
def test_random_contracts(tmp_path, first):
    entries, project = [Entry(seed) for seed in range(first, first + 40)], Project(tmp_path, f"random{first}")
    manifest = "".join(f"  - {entry.manifest()}\n" for entry in entries)
    project.write("ops.yaml", f"namespace: NS\nsources: [kernel.c]\nops:\n{manifest}")
    project.write("kernel.c", PRELUDE + "".join(entry.source() for entry in entries))
    ferrule.load(project.folder)
    accepted = 0
    for entry, line in zip(entries, manifest.splitlines(), strict=True):
        op = getattr(getattr(torch.ops, project.namespace), entry.name).default
        for case in range(CASES):
            arguments = entry.draw()
            try:
                check_fake(entry, op, arguments, symbolic=case % 4 == 0)
                accepted += check_kernel(entry, op, arguments)
            except plain_contract.Unspecified:
                pass
            except Exception as error:
                shown = {name: map_tensors(described, value) for name, value in arguments.items()}
                raise AssertionError(f"{shown}\n{line}") from error
    assert 0.2 < accepted / (CASES * len(entries)) < 0.9

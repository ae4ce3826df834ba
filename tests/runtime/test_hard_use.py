"""Every built-in operator under misuse. FERRULE_TEST_CALLS sets how many valid calls each starts from."""

import random
import re
import resource
from pathlib import Path

import pytest
import torch

import ferrule
from ferrule._check.examine import Examination
from ferrule._torch.registry import operator_named
from ferrule._torch.signature import tensors
from misuse import CALLS, OVERLOADS, SEED, VAST, TightInputs, label_of, shown, spoiled, valid_call

MISUSES_OF_EACH = 30
TAKE_ANYTHING = ("ferrule::alias", "ferrule::seed")


@pytest.fixture(autouse=True)
def _little_memory():
    """An extreme integer may be a valid request for gigabytes."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.fixture(autouse=True)
def _same_tier():
    before = ferrule.cpu_tier()
    yield
    ferrule.set_cpu_tier(before)


def is_too_large(error):
    return re.search("can't allocate memory|Storage size calculation overflowed", str(error))


def is_scrambled(entry, params, values, valid):
    """Shuffled bytes of a packed int8 weight give scales near 1e38, where overflow depends on the order of sums."""
    drawn = [(v, was) for p, v, was in zip(params, values, valid, strict=True) if p.name in entry["draw"]]
    return any(
        t.dtype == torch.int8
        and t.numel()
        and not any(torch.equal(t.double(), w.double()) for w in tensors([was]))
        for value, was in drawn
        for t in tensors([value])
    )


def fault_in(op, entry, inputs, scrambled):
    """Whether the call ran, and what was wrong with it."""
    examination = Examination(op, entry, inputs)
    try:
        got = examination.outputs(examination.call, inputs.values)
    except RuntimeError as error:
        # An operator that is written in PyTorch runs out of memory in PyTorch's words.
        theirs = not op.definition.backends and is_too_large(error)
        if not theirs and not str(error).startswith(op.definition.signature.label + ": "):
            return False, f"the error does not name the operator: {error}"
        return False, inputs.changed() and f"{inputs.changed()} changed before the error: {error}"
    got = [(name, value.clone() if isinstance(value, torch.Tensor) else value) for name, value in got]
    outs = {param.name for param in op.definition.signature.arguments if param.is_out}  # these may be resized
    changed = set(inputs.changed()) - outs
    strays = [p.stray_write() for p in inputs.placed if p.name in changed]
    if any(strays):
        return True, strays
    if any(VAST in t.shape for t in tensors(inputs.values)) and not any(t.numel() for t in tensors(got)):
        return True, None  # nothing to compare, and a reference might loop over that size
    if op.definition.base:
        got = got[-len(outs) :] + got[: -len(outs)]
        inputs.values = op.definition.inputs(inputs.values)
        examination = Examination(operator_named(op.definition.base), entry, inputs)
    usable = [outcome for outcome in examination.expected if not isinstance(outcome, Exception)]
    if not usable and is_too_large(examination.expected[-1]):
        return True, None
    if not usable:
        return True, f"only the reference refused: {examination.expected[-1]!r}"
    differences = [examination.first_difference(got, outcome) for outcome in usable]
    return True, not scrambled and all(differences) and differences[0]


@pytest.mark.parametrize(("op", "entry"), OVERLOADS, ids=label_of)
def test_a_call_is_right_or_refused_with_nothing_written(op, entry, tmp_path):
    params, faults, outcomes = op.definition.signature.arguments, [], set()
    for number in range(CALLS):
        valid = valid_call(op, entry, SEED, number)
        for turn in range(MISUSES_OF_EACH):
            rng = random.Random(f"{SEED} {entry['name']} {number} {turn}")
            inputs = TightInputs(params, spoiled(rng, params, valid) if turn else valid)
            ferrule.set_cpu_tier(rng.choice(ferrule.cpu_tiers()))
            call = ", ".join(
                f"{p.name}={shown(v)}" for p, v in zip(params, inputs.values, strict=True) if v is not None
            )
            (tmp_path / "latest_call").write_text(call)  # in case it crashes
            ran, fault = fault_in(op, entry, inputs, is_scrambled(entry, params, inputs.values, valid))
            outcomes.add(ran)
            if fault:
                faults.append(f"{fault}\n    on {ferrule.cpu_tier()} with {call}")
    assert not faults, "\n".join(faults)
    assert True in outcomes and (False in outcomes or entry["name"] in TAKE_ANYTHING)

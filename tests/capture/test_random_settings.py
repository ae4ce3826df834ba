"""However a setting is held, a call after it changes gives stock's answer, in this process and in the next."""

import json

import random_settings
from programs import seeds
from support import ROOT, python

PROCESS = """
import importlib, json, sys, torch, ferrule
from ferrule._capture import store, tracer
from programs import ran_in_c

store.evict = lambda *limits: None
traces, start = [], tracer.Tracer.__init__
tracer.Tracer.__init__ = lambda *args: traces.append(1) or start(*args)

def call(fast, uses_disk):
    traces.clear()
    store.FEWEST_MODULES = 0 if uses_disk else 1 << 20
    gains = [fast(torch.ones(1)).item() for _ in range(2)]
    return {"gains": gains, "in_c": ran_in_c(fast), "traced": bool(traces)}

found, is_first = {}, sys.argv[1] == "first"
for name in sys.argv[2:]:
    module = importlib.import_module(name)
    before = call(fast := ferrule.accelerate(module.scaled()), True)
    module.change()
    # The first process stores only the old value, and the second looks for the new one there.
    found[name] = before, call(fast, False) if is_first else call(ferrule.accelerate(module.scaled()), True)
print(json.dumps(found))
"""


def test_a_changed_setting_is_seen_between_calls_and_between_processes(tmp_path):
    names = {f"setting{seed}": seed for seed in seeds(120)}
    for name, seed in names.items():
        (tmp_path / f"{name}.py").write_text(random_settings.source(seed, name))
    options = {"PYTHONPATH": f"{tmp_path}:{ROOT / 'tests/helpers'}", "FERRULE_CACHE_DIR": str(tmp_path)}
    first, second = (
        json.loads(python(PROCESS, turn, *names, **options).stdout) for turn in ("first", "second")
    )
    for name, (before, after) in (*first.items(), *second.items()):
        assert (before["gains"], after["gains"]) == ([2, 2], [3, 3]), name
    in_c = sum(before["in_c"] for before, _ in first.values())
    assert in_c > 0.6 * len(names)
    assert sum(before["in_c"] and not before["traced"] for before, _ in second.values()) > 0.9 * in_c

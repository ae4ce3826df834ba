"""However a setting is held, a call after it changes gives stock's answer, in this process and in the next."""

import importlib
import json

import torch

import ferrule
import random_settings
from ferrule._capture import store
from programs import ran_in_c, seeds
from support import python

SECOND_PROCESS = """
import importlib, json, sys, torch, ferrule
from ferrule._capture import store, tracer

store.FEWEST_MODULES, store.evict = 0, lambda *limits: None
traces, start = [], tracer.Tracer.__init__
tracer.Tracer.__init__ = lambda *args: traces.append(1) or start(*args)

def call(module):
    traces.clear()
    fast = ferrule.accelerate(module.scaled())
    return fast(torch.ones(2)).tolist(), not traces

found = {}
for name in sys.argv[1:]:
    module = importlib.import_module(name)
    before = call(module)
    module.change()
    found[name] = before, call(module)
print(json.dumps(found))
"""


def test_a_changed_setting_is_seen_between_calls_and_between_processes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(store, "FEWEST_MODULES", 0)
    monkeypatch.setattr(store, "evict", lambda *limits: None)
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    names, x, in_c = [f"setting{seed}" for seed in seeds(150)], torch.ones(2), 0
    for seed, name in zip(seeds(150), names, strict=True):
        (tmp_path / f"{name}.py").write_text(random_settings.source(seed, name))
    for name in names:
        module = importlib.import_module(name)
        fast = ferrule.accelerate(module.scaled())
        assert [fast(x).tolist() for _ in range(2)] == [[2, 2]] * 2, name
        in_c += ran_in_c(fast)
        module.change()
        with monkeypatch.context() as patch:  # so that the disk has only the old value
            patch.setattr(store, "FEWEST_MODULES", 1 << 20)
            assert [fast(x).tolist() for _ in range(2)] == [[3, 3]] * 2, name
    assert in_c > 0.6 * len(names)

    found = json.loads(python(SECOND_PROCESS, *names, PYTHONPATH=str(tmp_path)).stdout)
    for name, ((before, _), (after, _)) in found.items():
        assert (before, after) == ([2, 2], [3, 3]), name
    assert sum(is_from_disk for (_, is_from_disk), _ in found.values()) > 0.9 * in_c

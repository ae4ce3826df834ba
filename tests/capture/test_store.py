"""Traces on disk: another process uses one only if all that the call read is the same."""

import pytest
import torch

import ferrule
from ferrule._capture import store
from programs import Function
from support import ROOT, python

SCRIPT = """
import copy, os, sys, torch, transformers, ferrule
from ferrule._capture.tracer import Tracer
import tweak

torch.manual_seed(int(sys.argv[1]))
config = transformers.LlamaConfig(
    vocab_size=31, hidden_size=16, intermediate_size=16, num_hidden_layers=24, num_attention_heads=2,
    initializer_range=0.2)
traces, start = [], Tracer.__init__
Tracer.__init__ = lambda *args: traces.append(1) or start(*args)

def is_traced(change):
    stock = transformers.LlamaForCausalLM(config).eval()
    fast = ferrule.accelerate(copy.deepcopy(stock))
    for model in (stock, fast):
        model.model.layers[9].mlp.act_fn = tweak.Activation()
        exec(change)
    traces.clear()
    for length in (5, 9):
        tokens = torch.randint(31, (2, length))
        torch.testing.assert_close(fast(tokens).logits, stock(tokens).logits, rtol=0, atol=1e-3)
    assert ("LlamaForCausalLM: 1 program" in ferrule.describe(fast)) == (tweak.shift is not tweak.remembered), ferrule.describe(fast)
    return bool(traces)

for change in sys.argv[2:]:
    print(is_traced(change))
"""
TWEAK = """
import functools, os, torch
GAIN = 2

@functools.cache
def remembered():
    return GAIN

def shift():
    return float(os.environ.get("SHIFT", "0"))

class Activation(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x) * GAIN + shift()
"""
CHANGES = [
    "model.model.layers[23].self_attn.scaling = 3.0",
    "model.model.layers[3].input_layernorm = model.model.layers[2].input_layernorm",
    "tweak.GAIN = 3",
    "os.environ['SHIFT'] = '1'",
    "tweak.remembered(); tweak.shift = tweak.remembered",
    "pass",
]


@pytest.mark.slow
def test_a_stored_trace_is_used_and_is_never_stale(tmp_path):
    def traced(seed, *changes):
        done = python(
            SCRIPT,
            str(seed),
            *changes,
            PYTHONPATH=str(tmp_path),
            FERRULE_CACHE_DIR=str(tmp_path),
            PYTHONDONTWRITEBYTECODE="1",
        )
        return [line == "True" for line in done.stdout.split()]

    (tmp_path / "tweak.py").write_text(TWEAK)
    assert traced(0, "pass") == [True]
    # Other weights need no new trace. What a user's function remembers is out of sight, so the last two do.
    assert traced(1, "pass", *CHANGES) == [False] + [True] * len(CHANGES)
    (tmp_path / "tweak.py").write_text(TWEAK.replace("tanh", "relu"))
    bad_index = "import pytest; pytest.raises(IndexError, model, torch.full((2, 5), 31))"
    assert traced(2, "pass", "pass", bad_index) == [True, False, False]
    for path in tmp_path.glob("traces/*/*.trace"):
        path.write_bytes(path.read_bytes().replace(b"rsqrt", b"floor"))
    assert traced(3, "pass") == [True]


def test_the_folder_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "FEWEST_MODULES", 0)
    monkeypatch.setattr(store, "MOST_FOLDERS", 3)
    fast = ferrule.accelerate(Function(lambda self, x, n: x * n))
    for n in range(8):
        assert fast(torch.ones(1), n).item() == n
    assert len(list(tmp_path.glob("traces/*/*"))) == 3


@pytest.mark.slow
def test_a_sets_order_is_this_processes(tmp_path):
    script = """
import torch, ferrule
from ferrule._capture import store
from programs import Function, ran_in_c
store.FEWEST_MODULES = 0
columns = {name: torch.full((1,), float(len(name))) for name in ("a", "be", "sea", "deer")}
for order in (lambda self: self.names, lambda self: set(self.listed)):
    stock = Function(lambda self, d: torch.cat([d[n] * 1 for n in order(self)]), names={*columns}, listed=[*columns])
    wanted = stock(columns)
    assert torch.equal(ferrule.accelerate(stock)(columns), wanted) and ran_in_c(stock)
print(wanted)
"""
    options = {"PYTHONPATH": str(ROOT / "tests/helpers"), "FERRULE_CACHE_DIR": str(tmp_path)}
    assert len({python(script, PYTHONHASHSEED=seed, **options).stdout for seed in "12"}) == 2

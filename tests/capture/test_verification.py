"""A wrong rule is caught before its program serves a call, whatever the first call is."""

import copy

import pytest
import torch
from torch.nn import functional

import ferrule
from ferrule._capture import graph, replay
from ferrule._capture.rules import RULES
from model_support import CONFIGS, GREEDY, is_one_program, pair, prompt, stock_model
from programs import Function


def high_silu(patch):
    def rule(g, dtype, x, inplace=False):
        return g.formula("mul", [g.formula("silu", [x], torch.float32), 1.1], dtype)

    patch.setitem(RULES, functional.silu, rule)


def reversed_rotation(patch):
    def formula(g, name, operands, dtype, dims=None):
        node = right(g, name, operands, dtype, dims)
        return right(g, "neg", [node], dtype) if name == "rotate_half" else node

    right = graph.Graph.formula
    patch.setattr(graph.Graph, "formula", formula)


@pytest.mark.parametrize("plant", [high_silu, reversed_rotation])
@pytest.mark.parametrize(
    ("dtype", "weights"),
    [(torch.float32, None), (torch.bfloat16, None), (torch.float32, "int4"), (torch.bfloat16, "int8")],
)
def test_a_planted_mistake_is_caught_at_one_token(plant, dtype, weights, monkeypatch):
    stock = stock_model(initializer_range=0.02).to(dtype)
    right, wrong = (ferrule.accelerate(copy.deepcopy(stock), weights=weights) for _ in range(2))
    right(prompt(1, 1))
    assert is_one_program(right)
    plant(monkeypatch)
    with pytest.warns(UserWarning, match="Ferrule's program gave another result for"):
        wrong(prompt(1, 1))
    assert "LlamaForCausalLM: its own code" in ferrule.describe(wrong)


@pytest.mark.parametrize("name", CONFIGS)
def test_no_kind_of_step_goes_unchecked(name, caplog):
    _, fast = pair(name)
    with caplog.at_level("DEBUG", "ferrule"):
        fast.generate(prompt(), max_new_tokens=2, **GREEDY)
        fast.base_model(inputs_embeds=torch.randn(1, 1, 64), use_cache=False)
    assert is_one_program(fast) and "checked only" not in caplog.text


def test_the_first_call_gives_the_programs_result_however_long():
    fast = ferrule.accelerate(stock_model(num_hidden_layers=6, intermediate_size=1024), weights="int4")
    tokens = prompt(4, 400)
    first = fast(tokens).logits
    assert is_one_program(fast) and torch.equal(first, fast(tokens).logits)


def test_a_program_that_raises_where_the_code_does_not_is_reported(monkeypatch):
    def fail(*args):
        raise RuntimeError("a planted error")

    fast = ferrule.accelerate(Function(lambda self, x: x * 2))
    fast(torch.ones(1))
    monkeypatch.setattr(replay.Program, "__call__", fail)
    with pytest.warns(UserWarning, match="Ferrule's program raised a planted error"):
        assert fast(torch.ones(1)).item() == 2

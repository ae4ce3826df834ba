"""Random sequences of what people do to a model. Each step does what it does to a stock twin, or is refused.

FERRULE_TEST_SEEDS=100:300 tries others."""

import collections
import copy
import os
import pickle
import random
import re

import peft
import pytest
import torch
from torch import nn

import ferrule
from ferrule.models.adapters import wrapped_model
from ferrule.models.summary import latest_calls
from model_support import GREEDY, prompt, stock_model, use_every_expert, with_operators

FIRST, END = map(int, os.environ.get("FERRULE_TEST_SEEDS", "0:6").split(":"))
STEPS = 7
REFUSALS = "a packed weight cannot be changed|the model holds adapters|the model already has"
# The most relative error of a weight, and of a row of logits against stock's from the rounded weights.
ERRORS = {None: (1e-6, 1e-3), "bfloat16": (0.004, 1e-3), "int8": (0.02, 0.08), "int4": (0.2, 0.08)}
OPTIONS = [
    {},
    {"weights": "int4"},
    {"weights": "int8"},
    {"weights": "bfloat16"},
    {"weights": "int8", "activations": "int16", "kv_cache": "float16"},
    {"weights": "int4", "exclude": ["lm_head"], "kv_cache": "int8"},
]


def relative(got, wanted, dim=None):
    return float(((got - wanted).norm(dim=dim) / wanted.norm(dim=dim).clamp(min=1e-20)).max())


class Twins:
    """Each step is a method that gives a change. The change is made to `fast`, and then to `stock`."""

    def __init__(self, seed, folder):
        torch.manual_seed(seed)
        self.random, self.folder, self.options = random.Random(seed), folder, OPTIONS[seed % len(OPTIONS)]
        self.name = self.random.choice(["llama", "llama with biases", "qwen2", "gpt2", "granitemoe"])
        self.stock = stock_model(self.name, initializer_range=0.08)
        use_every_expert(self.stock)
        self.fast = copy.deepcopy(self.stock)
        self.held = {id(model): list(model.parameters()) for model in (self.stock, self.fast)}
        self.weight_error, self.logit_error = ERRORS[self.options.get("weights")]
        ferrule.accelerate(self.fast, **self.options)

    def some_name(self, rank=None):
        return self.random.choice(
            [name for name, p in self.stock.named_parameters() if rank in (None, p.ndim)]
        )

    def accelerate_again(self):
        options = self.random.choice([{}, {}, {"weights": "float16"}])
        return lambda model: ferrule.accelerate(model, **options) if model is self.fast else model

    def write_a_parameter(self):
        name = self.some_name()
        write = self.random.choice(
            [lambda p: p.mul_(-0.8), lambda p: p.data[1::2].neg_(), lambda p: setattr(p, "data", -p.data)]
        )
        return lambda model: write(model.get_parameter(name))

    def write_what_was_held(self):
        index = self.random.randrange(len(self.held[id(self.stock)]))
        return lambda model: self.held[id(model)][index].neg_()

    def write_the_state(self):
        name = self.some_name(2)
        return lambda model: model.state_dict()[name][..., ::2].mul_(-0.2)

    def load_a_state(self):
        state, share, spread = {}, self.random.choice([0.3, 1]), self.random.choice([0, 0.7])
        for name, p in self.stock.named_parameters():
            if self.random.random() < share:
                state[name] = (
                    p.flip(0) * (spread * torch.randn(p.shape[-1]) - spread**2).exp()
                    if p.ndim > 1
                    else p.flip(0)
                )
        return lambda model: model.load_state_dict(state, strict=False)

    def load_a_layer(self):
        path, _, leaf = (name := self.some_name(2)).rpartition(".")
        state = {leaf: self.stock.get_parameter(name).flip(1)}
        return lambda model: model.get_submodule(path).load_state_dict(state, strict=False)

    def call_with_other_weights(self):
        name, tokens = self.some_name(2), prompt(2, 5)
        given = {name: self.stock.get_parameter(name).flip(1)}
        return lambda model: torch.func.functional_call(model, given, (tokens,)).logits

    def deepcopy(self):
        return copy.deepcopy

    def pickle(self):
        return lambda model: pickle.loads(pickle.dumps(model))

    def save_and_load(self):
        def change(model):
            if model is self.stock:
                return model
            model.save_pretrained(self.folder, **{"save_embedding_layers": False} if is_peft else {})
            if is_peft:
                model.load_adapter(self.folder, "default")
                return model
            loaded = ferrule.from_pretrained(self.folder, kv_cache=self.options.get("kv_cache"))
            assert all(map(torch.equal, loaded.parameters(), model.parameters()))
            return loaded

        is_peft = isinstance(self.stock, peft.PeftModel)
        return change

    def add_or_merge_an_adapter(self):
        if isinstance(self.stock, peft.PeftModel):
            return lambda model: model.merge_and_unload()
        targets = self.random.choice([["q_proj", "c_attn"], ["o_proj", "down_proj", "c_proj"]])
        options = {"r": 2, "lora_alpha": 2, "init_lora_weights": False, "fan_in_fan_out": self.name == "gpt2"}
        seed, is_accelerated = self.random.randrange(100), self.random.random() < 0.7

        def change(model):
            torch.manual_seed(seed)
            config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **options)
            adapted = peft.get_peft_model(model, config).eval().requires_grad_(False)
            return ferrule.accelerate(adapted) if is_accelerated and model is self.fast else adapted

        return change

    def generate(self):
        """The stock twin scores the tokens that the fast one chose."""
        tokens, outputs = prompt(2, 5), []

        def change(model):
            if outputs:
                return model(outputs[0].sequences[:, :-1]).logits[:, 4:]
            outputs.append(
                model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3, **GREEDY)
            )
            return torch.stack(outputs[0].logits, 1)

        return change

    def take(self, step):
        """Gives whether it was allowed."""
        change = step(self)
        try:
            got = change(self.fast)
        except (RuntimeError, ValueError) as error:
            if not re.search(REFUSALS, str(error)):
                raise
            return False
        wanted = change(self.stock)
        if isinstance(got, nn.Module) and (got, wanted) != (self.fast, self.stock):
            self.held = {id(model): list(model.parameters()) for model in (got, wanted)}
            self.fast, self.stock = got, wanted
        elif step in (Twins.generate, Twins.call_with_other_weights):
            assert relative(got, wanted, -1) < self.logit_error
        return True

    def check(self):
        """Stock then takes the rounded weights, so that errors do not add up. Gives whether C ran it all."""
        state, wanted, tokens = self.fast.state_dict(), self.stock.state_dict(), prompt(2, 5)
        assert state.keys() == wanted.keys()
        assert not [key for key in state if not relative(state[key], wanted[key]) <= self.weight_error]
        self.stock.load_state_dict(state)
        got, used = with_operators(self.fast, tokens)
        assert relative(got.logits, self.stock(tokens).logits, -1) < self.logit_error
        part, latest = next(latest_calls(model := wrapped_model(self.fast)))
        return part is model and not isinstance(latest, str) and "ferrule::project" in used


ALL_STEPS = [
    Twins.accelerate_again,
    Twins.write_a_parameter,
    Twins.write_what_was_held,
    Twins.write_the_state,
    Twins.load_a_state,
    Twins.load_a_layer,
    Twins.call_with_other_weights,
    Twins.deepcopy,
    Twins.pickle,
    Twins.save_and_load,
    Twins.add_or_merge_an_adapter,
    Twins.generate,
]


@pytest.mark.filterwarnings("error:Ferrule")
@torch.no_grad()
def test_each_step_gives_stocks_result_or_is_refused(tmp_path):
    counts, allowed = collections.Counter(), set()
    for seed in range(FIRST, END):
        twins, taken = Twins(seed, tmp_path / str(seed)), []
        try:
            twins.check()
            # Two seeds in a row take every step between them.
            order = random.Random(seed // 2).sample(ALL_STEPS, len(ALL_STEPS))[seed % 2 :: 2]
            for step in [*order, *twins.random.choices(ALL_STEPS, k=STEPS - len(order))]:
                taken.append(step.__name__)
                is_allowed = twins.take(step)
                counts.update(steps=1, allowed=is_allowed, in_c=twins.check())
                allowed |= {step} if is_allowed else set()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {twins.name} with {twins.options}, after {taken}") from error
    assert counts["allowed"] >= 0.7 * counts["steps"] and counts["in_c"] >= 0.9 * counts["steps"]
    assert len(allowed) >= min(END - FIRST, len(ALL_STEPS) - 2)

"""A trace applies only while all that its call could read is as it was. What is not understood is not replayed."""

import argparse
import collections
import concurrent.futures
import contextvars
import copy
import dataclasses
import datetime
import functools
import gc
import itertools
import json
import logging
import os
import random
import sys
import threading
import time
import warnings

import numpy
import peft
import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.utils.deprecation import deprecate_kwarg

import ferrule
from model_support import GREEDY, is_one_program, pair, prompt, stock_model
from programs import Function, assert_agree, both, ran_in_c


@pytest.mark.parametrize("count", [2, 20])
def test_modules_in_a_dict_are_guarded(count):
    parts = nn.ModuleDict({f"p{i}": nn.LeakyReLU() for i in range(count)})
    fast, x = (
        ferrule.accelerate(Function(lambda self, x: self.parts.p0(self.parts["p1"](x)), parts=parts)),
        -torch.ones(2),
    )
    fast(x)
    for name, slope, wanted in (("p0", 2, -0.02), ("p1", 3, -6)):
        fast.parts[name].negative_slope = slope
        assert fast(x).tolist() == pytest.approx([wanted] * 2) and is_one_program(fast)


def test_an_iterator_is_not_frozen():
    fast = ferrule.accelerate(Function(lambda self, x: x + next(self.counter), counter=itertools.count()))
    assert [fast(torch.zeros(1)).item() for _ in range(4)] == [0, 1, 2, 3]


FACTOR = 2.0


def test_all_that_the_code_read_is_guarded(monkeypatch):
    options, shift = {"power": [2]}, 1.0

    def call(self, x):
        return functional.silu(self.layer(x)) ** options["power"][0] * FACTOR * self.gain + shift

    (stock, fast), x = both(Function(call, layer=nn.Linear(4, 4), gain=torch.randn(4))), torch.randn(3, 4)

    def set_shift(value):
        nonlocal shift
        shift = value

    for change in (
        lambda model: monkeypatch.setitem(globals(), "FACTOR", 5.0),
        lambda model: options["power"].__setitem__(0, 3),
        lambda model: set_shift(4.0),
        lambda model: model.gain.mul_(2),
        lambda model: setattr(model.gain, "data", torch.full((1,), 3.0)),
        lambda model: setattr(model, "gain", 0.5),
        lambda model: monkeypatch.setattr(functional, "silu", torch.tanh),
    ):
        before = fast(x)
        assert is_one_program(fast)
        change(stock), change(fast)
        assert_agree(stock, fast, x)
        assert not torch.allclose(before, fast(x))


class AttributeDict(dict):
    __getattr__ = dict.get


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: AttributeDict(gain=2), lambda s: s.gain, lambda s: s.update(gain=3)),
        (lambda: argparse.Namespace(gain=2), lambda s: s.gain, lambda s: setattr(s, "gain", 3)),
        (lambda: [[[[[[2] * 5000]]]]], lambda s: s[0][0][0][0][0][-1], lambda s: s[0][0][0][0][0].append(3)),
        (lambda: Slotted(2), lambda s: s.gain, lambda s: setattr(s, "gain", 3)),
        (lambda: numpy.full(2, 2.0), lambda s: float(s[0]), lambda s: s.fill(3)),
        (lambda: collections.deque([2]), lambda s: s[-1], lambda s: s.append(3)),
        (lambda: contextvars.ContextVar("gain"), lambda s: s.get(2), lambda s: s.set(3)),
        (threading.local, lambda s: getattr(s, "gain", 2), lambda s: setattr(s, "gain", 3)),
        (lambda: None, lambda s: int(os.environ.get("GAIN", "2")), lambda s: os.environ.update(GAIN="3")),
    ],
    ids=["dict", "namespace", "deep and long", "slots", "array", "deque", "context", "thread", "environment"],
)
def test_state_of_other_kinds_is_guarded(make, read, change, monkeypatch):
    monkeypatch.setenv("GAIN", "2")
    fast, x = ferrule.accelerate(Function(lambda self, x: x * read(self.state), state=make())), torch.randn(3)
    assert torch.equal(fast(x), x * 2) and is_one_program(fast)
    change(fast.state)
    assert torch.equal(fast(x), x * 3)


def test_a_scalar_that_is_replaced_by_an_equal_one():
    fast, x = (
        ferrule.accelerate(Function(lambda self, x: x * self.gain, gain=torch.tensor(2.0))),
        torch.randn(3),
    )
    fast(x)
    fast.gain = torch.tensor(2.0)
    fast(x)
    fast.gain.add_(1)
    assert torch.equal(fast(x), x * 3) and is_one_program(fast)


def test_an_argument_is_never_mistaken_for_a_weight():
    def call(self, x):
        return x - self.ref + (x is self.ref)

    stock, fast = both(Function(call, ref=torch.randn(3)))
    for is_own in (True, False, False, True, False):
        x = torch.randn(3)
        assert torch.equal(*(model(model.ref if is_own else x) for model in (fast, stock)))
        assert ran_in_c(fast) != is_own


@pytest.mark.parametrize(
    ("old", "new"), [(2, 2.0), (1, True), (0.0, -0.0), ((2,), (2.0,)), ([2], [2.0]), ({2}, {2.0})], ids=str
)
def test_an_equal_value_of_another_type_or_sign(old, new):
    def call(self, x):
        gain = max(self.gain) if isinstance(self.gain, tuple | list | set) else self.gain
        return x * gain, 1 / (x.float() * gain), (x > 0) * gain

    (stock, fast), x = both(Function(call, gain=old)), torch.tensor([200], dtype=torch.uint8)
    assert_agree(stock, fast, x)
    assert ran_in_c(fast)
    stock.gain = fast.gain = new
    assert_agree(stock, fast, x)


def test_an_equal_value_or_list_keeps_the_trace():
    def call(self, x):
        return x * self.gain * len(self.names) + (self.names is self.others)

    fast, x = ferrule.accelerate(Function(call, gain=0.5, names=["a"], others=["a"])), torch.ones(1)
    assert fast(x).item() == 0.5
    first = fast.forward.captured.latest
    fast.gain, fast.names = float("0.5"), ["a"]
    assert fast(x).item() == 0.5 and fast.forward.captured.latest is first
    fast.names.append("b")
    assert fast(x).item() == 1
    fast.names = fast.others
    assert fast(x).item() == 1.5 and ran_in_c(fast)


def test_a_layer_that_is_moved():
    stock, fast = both(nn.Sequential(collections.OrderedDict(a=nn.Linear(3, 3), b=nn.ReLU())))
    x = torch.randn(4, 3)
    assert_agree(stock, fast, x)
    for model in (stock, fast):
        layer = model.a
        del model.a
        model.a = layer
    assert_agree(stock, fast, x)
    assert is_one_program(fast)


@pytest.mark.parametrize(
    "read",
    [
        lambda: datetime.datetime.now().microsecond,
        lambda: time.perf_counter_ns() % 100003,
        functools.partial(random.random),
        lambda: next(map(random.getrandbits, [20])),
        lambda: torch.seed() % 100003,
    ],
)
def test_clocks_and_generators_are_read_at_each_call(read):
    fast = ferrule.accelerate(Function(lambda self, x: x + read()))
    assert len({fast(torch.zeros(1)).item() for _ in range(6)}) > 4 and not ran_in_c(fast)


def test_code_that_asks_for_inference_mode():
    fast = ferrule.accelerate(Function(lambda self, x: x + torch.is_inference_mode_enabled()))
    for is_on in (False, True, False, True):
        with torch.inference_mode(is_on):
            assert fast(torch.zeros(1)).item() == is_on


@torch.inference_mode()
def test_inference_mode_outlasts_an_inner_one_after_an_effect():
    def call(self, x):
        self.calls += 1
        with torch.inference_mode():
            y = x * 2
        return y.add_(x)

    fast = ferrule.accelerate(Function(call, calls=0))
    assert [fast(torch.ones(1)).item() for _ in range(3)] == [3] * 3 and fast.calls == 3


def test_turning_gradients_off_for_good_is_an_effect():
    fast = ferrule.accelerate(Function(lambda self, x: (torch.set_grad_enabled(False), x * 2)[1]))
    for is_enabled in (False, True, True):
        with torch.set_grad_enabled(is_enabled):
            fast(torch.ones(1))
            assert not torch.is_grad_enabled()


def test_a_setting_of_pytorchs_is_guarded(threads):
    def call(self, x):
        return x * torch.get_num_threads() + 10 * torch.is_grad_enabled()

    fast = ferrule.accelerate(Function(call))
    for count, is_enabled in ((1, True), (2, True), (2, False), (1, True)):
        threads(count)
        with torch.set_grad_enabled(is_enabled):
            assert fast(torch.ones(1)).item() == count + 10 * is_enabled and is_one_program(fast)


@torch.no_grad()
def test_a_size_that_a_frozen_object_keeps_is_a_plain_integer():
    sizes = []
    fast = ferrule.accelerate(Function(lambda self, x: (sizes.append(x.shape[0]), x * 2)[1]))
    gc.freeze()
    for rows in (3, 4, 5):
        fast(torch.ones(rows))
    assert sizes == [3, 4, 5] and {*map(type, sizes)} == {int}


@torch.no_grad()
def test_code_may_ask_whether_it_is_being_compiled():
    def call(self, x):
        return x + 10 * torch.compiler.is_compiling() + 100 * torch.compiler.is_exporting()

    fast, x = ferrule.accelerate(Function(call)), torch.ones(1)
    assert fast(x).item() == 1 and is_one_program(fast)
    assert torch.compile(fast, backend="eager")(x).item() == 11
    assert torch.export.export(fast, (x,)).module()(x).item() == 111
    assert fast(x).item() == 1 and is_one_program(fast)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda self, x: self.weight.requires_grad, lambda model, x: model.weight.requires_grad_()),
        (lambda self, x: x.requires_grad, lambda model, x: x.requires_grad_()),
        (lambda self, x: self.weight.grad is not None, lambda model, x: setattr(model.weight, "grad", x)),
        (
            lambda self, x: self.weight.dtype == torch.float64,
            lambda model, x: setattr(model.weight, "data", x.double()),
        ),
        (lambda self, x: getattr(x, "flag", False), lambda model, x: setattr(x, "flag", True)),
    ],
)
@torch.no_grad()
def test_what_the_code_asks_of_a_tensor(read, change):
    fast = ferrule.accelerate(Function(lambda self, x: x + read(self, x), weight=torch.zeros(1)))
    x = torch.zeros(1)
    assert fast(x).item() == 0
    change(fast, x)
    assert fast(x).item() == 1


def force(self, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(x.square().sum(), x)[0]


def test_a_call_with_gradients_of_its_own():
    stock, fast = both(Function(force))
    for _ in range(3):
        assert_agree(stock, fast, torch.randn(3))
    fast = ferrule.accelerate(Function(lambda self, x: (leaf := torch.ones(1, requires_grad=True), leaf * x)))
    for scale in (2.0, 3.0, 4.0):
        leaf, product = fast(torch.tensor([scale]))
        assert torch.autograd.grad(product, leaf)[0].item() == scale


def cholesky_or_identity(self, a):
    try:
        return torch.linalg.cholesky(a) * 2
    except RuntimeError:
        return torch.eye(2) + a


def is_positive_definite(self, a):
    try:
        torch.linalg.cholesky(a)
    except RuntimeError:
        return a * 0
    return a * 2


@pytest.mark.parametrize("function", [cholesky_or_identity, is_positive_definite])
@pytest.mark.parametrize("order", [(0, 1, 1, 0), (1, 0, 1, 0)])
def test_a_caught_error_is_a_branch(function, order):
    stock, fast = both(Function(function))
    for scale in order:
        assert_agree(stock, fast, torch.eye(2) * scale)
        assert ran_in_c(fast) == bool(scale)


def test_storing_the_same_argument_again_is_still_an_effect():
    def call(self, x):
        change, self.previous = x - self.previous, x
        return change

    fast, x = ferrule.accelerate(Function(call, previous=torch.zeros(1))), torch.ones(1)
    assert [fast(x * n if n > 1 else x).item() for n in (1, 1, 1, 3, 6)] == [1, 0, 0, 2, 3]


def test_each_effect_comes_once_a_call(capsys, caplog):
    calls = []

    def in_a_try(self, x):
        try:
            print("x", json.dumps(1))
            return x * 2
        finally:
            calls.append(1)

    for effect, count in (
        (lambda self, x: warnings.warn("x", stacklevel=1) or x * 2, lambda: len(caught)),
        (lambda self, x: print(json.dumps(x.shape[0])) or x * 2, lambda: capsys.readouterr().out.count("\n")),
        (lambda self, x: logging.getLogger("user").warning("x") or x * 2, lambda: len(caplog.records)),
        (in_a_try, lambda: len(calls) * capsys.readouterr().out.count("\n") // 4),
    ):
        fast = ferrule.accelerate(Function(effect))
        caplog.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [fast(torch.ones(1)).item() for _ in range(4)] == [2] * 4
        assert count() == 4


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, mean, var: torch.batch_norm(x, None, None, mean, var, True, 0.1, 1e-5, False),
        lambda x, mean, var: torch.native_batch_norm(x, None, None, mean, var, True, 0.1, 1e-5)[0],
        lambda x, mean, var: torch.instance_norm(x, None, None, mean, var, True, 0.1, 1e-5, False),
        lambda x, mean, var: functional.instance_norm(x, mean, var),
        lambda x, mean, var: torch.batch_norm_update_stats(x, mean, var, 0.1)[0],
    ],
)
def test_running_statistics_move_once_a_call(norm):
    stock, fast = both(
        Function(lambda self, x: norm(x, self.mean, self.var), mean=torch.zeros(3), var=torch.ones(3))
    )
    for _ in range(3):
        assert_agree(stock, fast, torch.randn(4, 3, 5))
        torch.testing.assert_close((fast.mean, fast.var), (stock.mean, stock.var))


def test_an_operator_of_unknown_purity_runs_once_a_call():
    calls = []

    @torch.library.custom_op("test_guard::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + len(calls)

    fast = ferrule.accelerate(Function(lambda self, x: x * torch.ops.test_guard.count(torch.zeros(1))))
    assert [fast(torch.ones(1)).item() for _ in range(4)] == [1, 2, 3, 4]


def test_a_logits_processor_may_call_the_model_without_its_adapter():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    stock, fast = both(peft.get_peft_model(stock_model(), config))

    def contrast(model, tokens, scores):
        with model.disable_adapter():
            return 3 * scores - 2 * model(tokens).logits[:, -1]

    tokens, options = prompt(), GREEDY | {"max_new_tokens": 6, "output_scores": True, "use_cache": False}
    got, wanted = (
        model.generate(tokens, logits_processor=[functools.partial(contrast, model)], **options)
        for model in (fast, stock)
    )
    torch.testing.assert_close(got.scores, wanted.scores, rtol=0, atol=5e-3)
    assert is_one_program(fast)


def test_a_logits_processor_may_change_the_model():
    (stock, fast), tokens = pair(), prompt()

    def sharpen(model, tokens, scores):
        model.model.layers[0].self_attn.scaling *= 2
        return scores

    got, wanted = (
        model.generate(
            tokens, logits_processor=[functools.partial(sharpen, model)], max_new_tokens=4, **GREEDY
        )
        for model in (fast, stock)
    )
    torch.testing.assert_close(got.logits, wanted.logits, rtol=0, atol=2e-3)
    assert is_one_program(fast)


def test_a_model_is_whole_after_torch_compile_has_patched_modules():
    torch.compile(nn.Linear(1, 1), backend="eager")(torch.ones(1))
    _, fast = pair()
    fast(prompt())
    assert is_one_program(fast)


def test_a_librarys_own_warning_leaves_the_model_whole():
    double = deprecate_kwarg("old", "99", "new")(lambda new: new * 2)
    fast = ferrule.accelerate(Function(lambda self, x: double(old=x)))
    with pytest.warns(FutureWarning):
        assert fast(torch.ones(1)).item() == 2 and is_one_program(fast)


def test_what_another_thread_does_during_a_trace_stays():
    def meddle(event):
        if not fast.jobs:
            fast.gain = 5
            fast.jobs.append(torch.rand(1))

    def call(self, x):
        y = self.layer(x)
        return y * self.gain * y.sum().item()

    fast = ferrule.accelerate(Function(call, layer=nn.Linear(2, 2), gain=1, jobs=[]))
    # A hook is not observed, so to the tracer it is as another thread.
    with ferrule.add_hook(before=meddle):
        fast(torch.ones(1, 2))
    assert fast.gain == 5 and len(fast.jobs) == 1 and fast.jobs[0] != torch.rand(1)


def test_threads_that_share_a_list_lose_nothing():
    def call(self, x):
        for _ in range(50):
            x = x.tanh()
        self.seen.append(x.sum().item())

    fast = ferrule.accelerate(Function(call, seen=[]))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(fast, [torch.ones(2)] * 90))
    assert len(fast.seen) == 90


class Counting:
    exits = 0

    def __enter__(self):
        pass

    def __exit__(self, *error):
        self.exits += 1


def test_an_effect_beside_an_obstacle_comes_once(capsys):
    def through_numpy(self, x):
        self.count.numpy()[0] += 1

    def on_the_way_out(self, x):
        with self.counting:
            return (x * 2).stride()

    def show(value):
        print(value)

    for call, count in (
        (through_numpy, lambda model: model.count.item()),
        (on_the_way_out, lambda model: model.counting.exits),
        (lambda self, x: show(x.stride()), lambda model: capsys.readouterr().out.count("\n")),
    ):
        fast = ferrule.accelerate(Function(call, count=torch.zeros(1), counting=Counting()))
        for _ in range(3):
            fast(torch.ones(1))
        assert count(fast) == 3


def test_a_copy_of_nested_state_in_the_result():
    fast = ferrule.accelerate(
        Function(
            lambda self, x: (x * 2, copy.deepcopy(self.outer)), outer=Slotted(argparse.Namespace(gain=2))
        )
    )
    for gain in (2, 2, 3):
        fast.outer.gain.gain = gain
        assert fast(torch.ones(1))[1].gain.gain == gain and is_one_program(fast)


def test_whether_two_arguments_are_one_list():
    fast, items = ferrule.accelerate(Function(lambda self, x, a, b: x * (2 if a is b else 3))), [1]
    assert [fast(torch.ones(1), items, other).item() for other in (items, [1], items)] == [2, 3, 2]


def test_a_debuggers_trace_function_comes_back():
    def debugger(frame, event, value):
        return None

    fast, before = ferrule.accelerate(Function(lambda self, x: x * 2)), sys.gettrace()
    sys.settrace(debugger)
    try:
        fast(torch.ones(1))
        assert sys.gettrace() is debugger and is_one_program(fast)
    finally:
        sys.settrace(before)

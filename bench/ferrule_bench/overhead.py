"""The cost of a call: a small differentiable operator on four floats."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import ferrule
from ferrule_bench.timing import Request, interleaved, print_table


def _negate(x: torch.Tensor) -> torch.Tensor:
    return torch.neg(x)


def _training(request: Request, *functions: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, float]:
    x, grad = torch.randn(4, requires_grad=True), torch.randn(4)
    names = "torch.neg", "Ferrule's wrapper", "Ferrule through torch.ops", "torch.library.custom_op"

    def step(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[], torch.Tensor]:
        return lambda: torch.autograd.grad(function(x), x, grad)[0]

    steps = dict(zip(names, map(step, (torch.neg, *functions)), strict=True))
    assert all(torch.equal(run(), -grad) for run in steps.values())
    times = interleaved(steps, 5 if request.quick else 101, 0.005)
    print_table(
        ["a call and its backward", "time", "of custom_op's (target: at most 0.8)"],
        [[name, f"{time * 1e6:.1f} us", f"{time / times[names[-1]]:.2f}"] for name, time in times.items()],
    )
    return times


def run(request: Request) -> dict[str, Any]:
    negate, raw = ferrule.load(Path(__file__).with_name("negate")).negate, torch.ops.ferrule_negate.negate
    custom = torch.library.custom_op(
        "ferrule_bench::negate", _negate, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    custom.register_autograd(lambda ctx, grad: -grad)
    x, neg = torch.randn(4), torch.neg
    contenders: dict[str, Callable[[], torch.Tensor]] = {
        "torch.neg": lambda: neg(x),
        "Ferrule's wrapper": lambda: negate(x),
        "Ferrule through torch.ops": lambda: raw(x),
        "torch.library.custom_op": lambda: custom(x),
    }
    assert all(torch.equal(function(), -x) for function in contenders.values())
    results = {}
    for name, mode in (("no_grad", torch.no_grad), ("inference_mode", torch.inference_mode)):
        with mode():
            results[name] = interleaved(contenders, 5 if request.quick else 101, 0.005)
    rows = [
        [
            route,
            *(
                f"{times[route] * 1e6:.2f} us, {times[route] / times['torch.neg']:.2f}x"
                for times in results.values()
            ),
        ]
        for route in contenders
    ]
    print_table(["route", *results], rows)
    times = results["no_grad"]
    wrapper = times["Ferrule's wrapper"]
    print(
        f"\nUnder no_grad the wrapper costs {wrapper / times['torch.neg']:.2f}x torch.neg (target: at most "
        "1.3x),"
    )
    print(
        f"and is {times['torch.library.custom_op'] / wrapper:.2f}x quicker than custom_op (target: at least "
        "3x)."
    )
    return {"seconds": results | {"training": _training(request, negate, raw, custom)}}

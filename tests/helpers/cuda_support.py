"""The device that CUDA kernels are tested on: a GPU if there is one, and otherwise the simulated one."""

import contextlib
import dataclasses
import json

import pytest
import torch

import ferrule
from ferrule._build import cache
from ferrule._check import targets
from ferrule._check.run import simulate
from ferrule._torch import bridge
from ferrule._torch.registry import operator_named
from ferrule._torch.signature import map_tensors, tensors
from numerics import same_bits

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}


class Device:
    """Runs a library's operators on CPU tensors, which it carries to the device and back."""

    def __init__(self, namespace, target):
        self.namespace, self.target, self.calls = namespace, target, 0

    def __call__(self, name, *args, **kwargs):
        op = operator_named(f"{self.namespace}::{name}")
        signature = op.definition.signature
        assert "CUDA" in op.definition.backends

        def call(values):
            positional, keywords = signature.split(values)
            return op.public(*positional, **keywords)

        self.calls += 1
        self.target.select(self.target.variants[self.calls % len(self.target.variants)])
        return self.target.run(call, signature, signature.bind(args, kwargs))

    def agrees(self, name, *args, **kwargs):
        """With the reference in float64: within one rounding, and float32's error on terms of the usual size."""
        definition = operator_named(f"{self.namespace}::{name}").definition
        signature, values = definition.signature, definition.signature.bind(args, kwargs)
        exact = [
            map_tensors(lambda t: t.double().clone() if t.is_floating_point() else t.clone(), v)
            for v in values
        ]
        before = [map_tensors(torch.clone, value) for value in values]
        pairs = list(
            zip(
                tensors(self(name, *args, **kwargs)),
                tensors(definition.call(definition.reference, exact)),
                strict=True,
            )
        )
        for param, *forms in zip(signature.arguments, values, exact, before, strict=True):
            for got, wanted, old in zip(*map(tensors, forms), strict=True):
                assert param.written or same_bits(got, old)
                pairs += [(got, wanted)] * param.written
        for got, wanted in pairs:
            if not got.is_floating_point():
                assert torch.equal(got, wanted)
                continue
            typical = wanted.nan_to_num(0, 0, 0).square().mean().sqrt().item() if got.numel() else 0
            floor = max(min(TOLERANCES[got.dtype], 1e-5) * typical, torch.finfo(got.dtype).tiny)
            torch.testing.assert_close(
                got.double(), wanted.double(), rtol=TOLERANCES[got.dtype], atol=floor, equal_nan=True
            )


@contextlib.contextmanager
def simulated(manifest):
    folder = cache.built(dataclasses.replace(cache.request_for(manifest), simulated=True))
    try:
        yield Device(json.loads((folder / "library.json").read_text())["name"], simulate(folder))
    finally:
        bridge.lib.fr_torch_intercept(None, None)


@contextlib.contextmanager
def best_device(manifest):
    if HAS_GPU:
        ferrule.load(manifest)
        yield Device(
            json.loads((ferrule.build(manifest) / "library.json").read_text())["name"], targets.Gpu()
        )
    else:
        with simulated(manifest) as device:
            yield device

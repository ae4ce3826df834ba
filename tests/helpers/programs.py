"""For tests of a module's own code as a program."""

import copy
import os

import torch
from torch import nn

import ferrule
from ferrule._capture.replay import Replay


class Function(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)


def both(module):
    return module.eval().requires_grad_(False), ferrule.accelerate(copy.deepcopy(module))


def assert_agree(stock, fast, *args):
    torch.testing.assert_close(fast(*copy.deepcopy(args)), stock(*args), rtol=1e-4, atol=1e-4, equal_nan=True)


def ran_in_c(fast):
    """Whether a program served its latest call."""
    latest = fast.forward.captured.latest
    return isinstance(latest, Replay) and bool(latest.programs)


def seeds(count):
    """`make properties` sets a longer range."""
    return range(*map(int, os.environ.get("FERRULE_TEST_SEEDS", f"0:{count}").split(":")))

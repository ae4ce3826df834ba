"""The private names of PyTorch that Ferrule uses, in one place for the day that one moves."""

# ruff: noqa: F403
import torch

if torch.__version__ < "2.10.0.dev":
    raise ImportError(f"Ferrule needs PyTorch 2.10 or newer, but this is {torch.__version__}")

from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket

from ferrule._torch.private.autograd import *
from ferrule._torch.private.compiling import *
from ferrule._torch.private.dispatch import *
from ferrule._torch.private.modes import *
from ferrule._torch.private.modules import *
from ferrule._torch.private.operators import *
from ferrule._torch.private.tensors import *

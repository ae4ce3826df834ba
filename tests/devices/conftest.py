"""A process can have one PrivateUse1 back end, and keeps it, so these tests run in processes of their own."""

import pytest
import torch

import ferrule
from support import ROOT


@pytest.fixture(scope="session")
def toy():
    ferrule.load(ROOT / "examples/backend")
    return torch.device("toy", 0)


@pytest.fixture(scope="session")
def library():
    return ferrule.load(ROOT / "tests/devices/library")


@pytest.fixture(scope="session")
def device(request):
    """The last CUDA device, which is not the current one if there are two. Without CUDA, the toy device."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.device_count() - 1)
    return request.getfixturevalue("toy")

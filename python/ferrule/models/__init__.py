"""transformers models on Ferrule's operators."""

from __future__ import annotations

import importlib.metadata
import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("ferrule.accelerate needs transformers; install Ferrule's `models` extra")

from packaging.version import Version

if Version(_found := importlib.metadata.version("transformers")).release < (5, 17):
    raise ImportError(f"ferrule.accelerate needs transformers 5.17 or newer, but this is {_found}")

from ferrule.models import old_pickles  # noqa: F401
from ferrule.models.caches.preallocated import PreallocatedCache
from ferrule.models.conversion import accelerate
from ferrule.models.loading import from_pretrained
from ferrule.models.pickling import _rebuild  # noqa: F401  # pickles name it here
from ferrule.models.summary import describe
from ferrule.models.weights import torch_export  # noqa: F401

__all__ = ["PreallocatedCache", "accelerate", "describe", "from_pretrained"]

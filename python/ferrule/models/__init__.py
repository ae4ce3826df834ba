"""transformers models on Ferrule's operators."""

from __future__ import annotations

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("ferrule.accelerate needs transformers; install Ferrule's `models` extra")

from ferrule.models.cache import PreallocatedCache
from ferrule.models.conversion import accelerate
from ferrule.models.summary import describe

__all__ = ["PreallocatedCache", "accelerate", "describe"]

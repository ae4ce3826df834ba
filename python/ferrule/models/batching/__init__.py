"""transformers' continuous batching, with its own scheduler, on Ferrule's pages and programs."""

from __future__ import annotations

from typing import Any

import transformers
from packaging.version import Version

if Version(transformers.__version__).release < (5, 27):
    raise ImportError(
        f"continuous batching needs transformers 5.27 or newer, but this is {transformers.__version__}"
    )

from ferrule.models.batching.manager import Manager


def manager_of(
    model: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> Manager:
    """In place of `init_continuous_batching`."""
    kept = getattr(model, "_cached_continuous_batching_manager", None)
    config = continuous_batching_config or transformers.ContinuousBatchingConfig()
    return kept or Manager(model, generation_config or model.generation_config, config, workload_hints)

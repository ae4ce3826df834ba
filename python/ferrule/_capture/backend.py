"""torch.compile(function, backend="ferrule")."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule._capture.arguments import Count
from ferrule._capture.captured import Captured


def compile_graph(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Dynamo guards all but the graph's arguments. A graph that needs gradients runs as it is."""
    captured = Captured()
    _ = graph.code  # or it would compile itself during the trace

    def run(*args: Any) -> Any:
        return captured(None, graph.forward, [Count(v) if type(v) is int and v >= 0 else v for v in args], {})

    return run

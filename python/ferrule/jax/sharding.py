"""A kernel sees whole arrays, or under shard_map one device's part of each."""

from __future__ import annotations

from typing import Any

import jax
from jax.sharding import PartitionSpec


def varying_axes(*arrays: Any) -> frozenset[Any]:
    """Those of the mesh along which any of them differs between devices."""
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def varying(array: Any, axes: frozenset[Any]) -> Any:
    """Without this, JAX would take one device's value for that of all, and sum no gradient."""
    missing = axes - varying_axes(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def for_a_kernel(inputs: list[Any]) -> list[Any]:
    axes = varying_axes(*inputs)
    whole = [jax.reshard(x, PartitionSpec()) if any(jax.typeof(x).sharding.spec) else x for x in inputs]
    return [varying(array, axes) for array in whole]

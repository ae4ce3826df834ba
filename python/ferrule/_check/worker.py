"""Serves calls for `ferrule check --host`, from a bundle or through libtorch.h. It runs with no Ferrule."""

from __future__ import annotations

import ctypes
import importlib.util
import io
import os
import pickle
import sys
from typing import IO, Any

import torch


def send(stream: IO[bytes], value: Any) -> None:
    torch.save(value, data := io.BytesIO())
    pickle.dump(data.getvalue(), stream)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    return torch.load(io.BytesIO(pickle.load(stream)), weights_only=False)


def _register(kind: str, path: str, library: str = "") -> None:
    if kind == "libtorch":
        ctypes.CDLL(path).start(os.fsencode(library))
        return
    spec = importlib.util.spec_from_file_location("checked_bundle", f"{path}/__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _serve(kind: str, runtime: str, *places: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a kernel may print
    sys.modules["ferrule"] = None  # type: ignore[assignment]
    _register(kind, *places)
    native = ctypes.CDLL(runtime)
    native.fr_context_new.restype = ctypes.c_void_p
    ctx = ctypes.c_void_p(native.fr_context_new(None))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, tier, state, (args, kwargs) = receive(sys.stdin.buffer)
        namespace, _, short = name.partition("::")
        short, _, overload = short.partition(".")
        native.fr_cap_tier(ctx, tier.encode())
        torch.set_rng_state(state)
        error = returned = None
        try:
            returned = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")(
                *args, **kwargs
            )
        except RuntimeError as refusal:
            error = str(refusal)
        send(replies, (error, returned, (args, kwargs)))


if __name__ == "__main__":
    _serve(*sys.argv[1:])

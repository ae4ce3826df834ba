"""Records on disk. A process uses one only if its guard holds the same values as when it was traced."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import logging
import operator
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._build.cache import cache_folder
from ferrule._capture.fingerprint import Fingerprint, Opaque
from ferrule._capture.guard import LIBRARIES, Guard
from ferrule._capture.record import Record
from ferrule._torch import private
from ferrule._torch.operator import Operator
from ferrule._torch.registry import defined_operator

_HEADER = b"Ferrule trace, version 1\n"
_FEWEST_TABLES = 500  # a smaller module is traced as quickly as it is looked up
_MOST_ENTRIES, _MOST_BYTES = 3, 64 << 20
_log = logging.getLogger("ferrule")


@functools.cache
def _own_code() -> str:
    return hashlib.sha256(
        b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].glob("*/*.py"))))
    ).hexdigest()


class _Writer(pickle.Pickler):
    numbers: dict[int, int]
    constants: set[int]

    def persistent_id(self, value: Any) -> Any:
        if type(value) is Operator:
            return value.name, value.definition.digest
        if isinstance(value, private.OpOverload | private.OpOverloadPacket):
            return str(value)
        if isinstance(value, Tensor | nn.Module) and id(value) not in self.constants:
            if id(value) not in self.numbers:
                raise Opaque("one of its tensors is out of the guard's sight")
            return self.numbers[id(value)]
        return None


class _Reader(pickle.Unpickler):
    objects: list[Any]

    def persistent_load(self, name: Any) -> Any:
        if type(name) is int:
            return self.objects[name]
        if type(name) is str:
            return operator.attrgetter(name)(torch.ops)
        op = defined_operator(name[0])
        if op is None or op.definition.digest != name[1]:
            raise Opaque(f"{name[0]} has changed")
        return op


@contextlib.contextmanager
def _only_a_cache() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pickle may raise anything, and the call can always be traced
        _log.debug("its trace is not shared through the disk, since %s", error)


class Shelf:
    """The records of one module for one form of arguments."""

    def __init__(self, watch: Callable[[], Guard], key: Hashable) -> None:
        """`guard` is for the next trace."""
        versions = [getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES]
        self.watch, self.key = watch, (key, sys.version, *map(str, versions))
        self.folder: Path | None = None
        self._start()

    def _start(self) -> None:
        self.guard = self.watch()
        with _only_a_cache():
            if len(self.guard.live) >= _FEWEST_TABLES:
                self.print = Fingerprint(self.guard, (self.key, _own_code()))
                self.folder = cache_folder() / "traces" / self.print.digest()

    def _entries(self) -> list[Path]:
        with _only_a_cache():
            return sorted(
                self.folder.glob("*.trace") if self.folder else [], key=os.path.getmtime, reverse=True
            )
        return []

    def records(self) -> Iterator[tuple[Record, Guard]]:
        for path in self._entries():
            if record := self._load(path):
                yield record, self.guard
            self._start()

    def _load(self, path: Path) -> Record | None:
        with _only_a_cache():
            data = path.read_bytes()
            if data.startswith(_HEADER) and hashlib.sha256(data).hexdigest()[:32] == path.stem:
                stream = io.BytesIO(data[len(_HEADER) :])
                log, digest = pickle.load(stream)
                self.guard.repeat(log)
                if self.print.digest() == digest:
                    reader = _Reader(stream)
                    reader.objects = self.print.objects
                    return reader.load()
        return None

    def save(self, record: Record) -> None:
        """`guard` has watched the call."""
        if self.folder is None:
            return
        with _only_a_cache():
            if self.guard.log is None:
                raise Opaque("it runs code that is in no module")
            stream = io.BytesIO()
            stream.write(_HEADER)
            pickle.dump((list(self.guard.log), self.print.digest()), stream)
            writer = _Writer(stream)
            writer.numbers, writer.constants = self.print.numbers, {id(node.detail) for node in record.folded}
            writer.dump(record)
            data = stream.getvalue()
            if len(data) > _MOST_BYTES:
                raise Opaque("it is too large")
            self.folder.mkdir(parents=True, exist_ok=True)
            for old in self._entries()[_MOST_ENTRIES - 1 :]:
                old.unlink(missing_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                file.write(data)
            Path(file.name).replace(self.folder / f"{hashlib.sha256(data).hexdigest()[:32]}.trace")

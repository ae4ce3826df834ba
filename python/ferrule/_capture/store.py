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
from torch import Tensor

from ferrule._build.cache import cache_folder
from ferrule._build.eviction import evict, mark_used
from ferrule._capture.guard import Guard
from ferrule._capture.record import Record
from ferrule._capture.understood import LIBRARIES
from ferrule._torch import private
from ferrule._torch.operator import Operator
from ferrule._torch.registry import defined_operator

_HEADER = b"Ferrule trace, version 2\n"
FEWEST_MODULES = 200  # a smaller model is traced as quickly as it is looked up
_MOST_RECORDS, _MOST_BYTES = 3, 64 << 20  # for one model and form of arguments
MOST_FOLDERS, _MOST_BYTES_IN_ALL = 64, 1 << 30
_log = logging.getLogger("ferrule")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def _own_code() -> str:
    return hashlib.sha256(
        b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
    ).hexdigest()


class _Writer(pickle.Pickler):
    numbers: dict[int, int]
    constants: set[int]
    shared: set[int]

    def persistent_id(self, value: Any) -> Any:
        if type(value) is Operator:
            return value.name, value.definition.digest
        if isinstance(value, private.OpOverload | private.OpOverloadPacket):
            return str(value)
        if id(value) in self.shared or (isinstance(value, Tensor) and id(value) not in self.constants):
            if id(value) not in self.numbers:
                raise ValueError("one of its tensors is out of the guard's sight")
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
            raise ValueError(f"{name[0]} has changed")
        return op


@contextlib.contextmanager
def _only_a_cache() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pickle may raise anything, and the call can always be traced
        _log.debug("its trace is not shared through the disk, since %s", error)


class Store:
    """The records of one module for one form of arguments."""

    def __init__(self, watch: Callable[[], Guard], key: Hashable) -> None:
        """`guard` is for the next trace."""
        self.watch, self.guard = watch, watch()
        self.folder: Path | None = None
        if self.guard.modules >= FEWEST_MODULES and not self.guard.obstacle:
            with _only_a_cache():
                versions = [getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES]
                text = repr((key, sys.version, versions, _own_code(), self.guard.digest()))
                self.folder = cache_folder() / "traces" / _digest(text.encode(errors="backslashreplace"))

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
            self.guard = self.watch()
            with _only_a_cache():
                self.guard.digest()  # which numbers its objects as the first did

    def _load(self, path: Path) -> Record | None:
        with _only_a_cache():
            data = path.read_bytes()
            if data.startswith(_HEADER) and _digest(data) == path.stem:
                stream = io.BytesIO(data[len(_HEADER) :])
                log, digest = pickle.load(stream)
                for note in log:
                    self.guard.note(*note)
                if not self.guard.obstacle and self.guard.digest() == digest:
                    reader = _Reader(stream)
                    reader.objects = self.guard.objects
                    record: Record = reader.load()
                    self.guard.close()
                    self.guard.keep(record.template.shared)
                    mark_used(path.parent)
                    return record
        return None

    def save(self, record: Record) -> None:
        """`guard` has watched the call."""
        if self.folder is None:
            return
        with _only_a_cache():
            stream = io.BytesIO()
            stream.write(_HEADER)
            pickle.dump((list(self.guard.log), self.guard.digest()), stream)
            writer = _Writer(stream)
            writer.numbers, writer.constants = self.guard.numbers, {id(node.detail) for node in record.folded}
            writer.shared = {*map(id, record.template.shared)} & writer.numbers.keys()
            writer.dump(record)
            data = stream.getvalue()
            if len(data) > _MOST_BYTES:
                raise ValueError("it is too large")
            self.folder.mkdir(parents=True, exist_ok=True)
            for old in self._entries()[_MOST_RECORDS - 1 :]:
                old.unlink(missing_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                file.write(data)
            Path(file.name).replace(self.folder / f"{_digest(data)}.trace")
            evict(self.folder.parent, MOST_FOLDERS, _MOST_BYTES_IN_ALL)

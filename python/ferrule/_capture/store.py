"""Traces on disk. A process uses one only if its guard holds the same values as when it was traced."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

from torch import Tensor

from ferrule._build.cache import cache_folder
from ferrule._build.eviction import evict, mark_used
from ferrule._capture.codec import Decoder, Encoder
from ferrule._capture.guard import Guard
from ferrule._capture.replay import Replay
from ferrule._capture.schedule import Schedule
from ferrule._capture.understood import LIBRARIES

_HEADER = b"Ferrule trace, version 3\n"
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


@contextlib.contextmanager
def _only_a_cache() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the call can always be traced
        _log.debug("its trace is not shared through the disk, since %s", error)


class Store:
    """The traces of one module for one form of arguments."""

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

    def replays(self) -> Iterator[Replay]:
        for path in self._entries():
            if replay := self._load(path):
                yield replay
            self.guard = self.watch()
            with _only_a_cache():
                self.guard.digest()  # which numbers its objects as the first did

    def _load(self, path: Path) -> Replay | None:
        """A file is the header, a line of JSON, and then the images and constants end to end."""
        with _only_a_cache():
            stream = io.BytesIO(data := path.read_bytes())
            if stream.readline() == _HEADER and _digest(data) == path.stem:
                stored = json.loads(stream.readline())
                for note in stored["notes"]:
                    self.guard.note(*note)
                if not self.guard.obstacle and self.guard.digest() == stored["digest"]:
                    decode = Decoder(
                        self.guard.objects, [*map(stream.read, stored["blobs"])], stored["nodes"]
                    )
                    schedule: Schedule = decode(stored["schedule"])
                    replay = Replay(schedule, self.guard)
                    self.guard.close()
                    self.guard.keep(schedule.record.template.shared)
                    mark_used(path.parent)
                    return replay
        return None

    def save(self, schedule: Schedule, constants: Sequence[Tensor]) -> None:
        """`guard` has watched the call."""
        if self.folder is None:
            return
        with _only_a_cache():
            stored = {"notes": [*self.guard.log], "digest": self.guard.digest()}
            encode = Encoder(self.guard.numbers, schedule.record.template.shared, constants)
            stored |= {
                "schedule": encode(schedule),
                "nodes": encode.node_table(),
                "blobs": [*map(len, encode.blobs)],
            }
            data = b"".join(
                [_HEADER, json.dumps(stored, separators=(",", ":")).encode(), b"\n", *encode.blobs]
            )
            if len(data) > _MOST_BYTES:
                raise ValueError("it is too large")
            self.folder.mkdir(parents=True, exist_ok=True)
            for old in self._entries()[_MOST_RECORDS - 1 :]:
                old.unlink(missing_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                file.write(data)
            Path(file.name).replace(self.folder / f"{_digest(data)}.trace")
            evict(self.folder.parent, MOST_FOLDERS, _MOST_BYTES_IN_ALL)

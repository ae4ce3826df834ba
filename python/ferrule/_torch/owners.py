"""Who has provided each kernel. PyTorch has one operator for a name, so only its owner may replace it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ferrule._torch.registry import lock


class Owner(NamedTuple):
    place: Path | None  # a manifest or a built folder; None for `load_inline` and `define`
    module: str | None  # that asked for it; None for a package that was imported

    def __str__(self) -> str:
        return str(self.place or f"module {self.module}")

    def may_replace(self, old: Owner, name: str) -> bool:
        """Two libraries each give their own functions, so not even one module may swap those."""
        if self.place and self.place == old.place:
            return True
        is_between_libraries = self.place and old.place and not name.startswith("aten::")
        return self.module == old.module is not None and not is_between_libraries


# For each name, the digest of the code that is loaded, and all who have loaded that same code.
_owners: dict[str, tuple[str, set[Owner]]] = {}


def calling_module() -> str | None:
    """The one that called the function that asks."""
    return sys._getframe(2).f_globals.get("__name__")


@contextlib.contextmanager
def claiming(names: Iterable[str], owner: Owner, digest: str) -> Iterator[None]:
    """Raises if one is another owner's. They become this one's if the block succeeds."""
    with lock:
        claims = {}
        for name in names:
            loaded, owners = _owners.get(name, (digest, set()))
            if loaded != digest and not any(owner.may_replace(old, name) for old in owners):
                raise RuntimeError(
                    f"{name} is already loaded from {' and '.join(sorted({*map(str, owners)}))}, so {owner} "
                    "cannot replace it. Give one of them another namespace, or restart Python."
                )
            claims[name] = digest, {owner, *owners} if loaded == digest else {owner}
        yield
        _owners.update(claims)

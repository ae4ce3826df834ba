"""Who has provided each kernel. PyTorch has one operator for a name, so only its owner may replace it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from ferrule._torch.registry import lock

# For each name, the digest of the code that is loaded, and every place that has loaded that same code.
_owners: dict[str, tuple[str, set[str]]] = {}


@contextlib.contextmanager
def claiming(names: Iterable[str], owner: str, digest: str) -> Iterator[None]:
    """Raises if one is another owner's. They become this one's if the block succeeds."""
    with lock:
        claims = {}
        for name in names:
            loaded, owners = _owners.get(name, (digest, set()))
            if loaded != digest and owner not in owners:
                raise RuntimeError(
                    f"{name} is already loaded from {' and '.join(sorted(owners))}, so {owner} cannot "
                    "replace it. Give one of them another namespace, or restart Python."
                )
            claims[name] = digest, {owner, *owners} if loaded == digest else {owner}
        yield
        _owners.update(claims)

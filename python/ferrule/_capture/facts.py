"""Facts about Python objects. One list of them says whether a trace applies, in this process or another."""

from __future__ import annotations

import array
import collections
import functools
import hashlib
import itertools
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ferrule._capture import tags
from ferrule._torch import bridge

# Values that have no parts, and whose `repr` says all.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Size}
)
_TABLE, _ENTRY, _ATTRIBUTE, _TYPE, _ANSWER, _ITEMS = range(6)  # as src/hosts/torch/facts.c numbers them
_WORDS, _UNCHECKED = 4, (1 << 64) - 1
# Attributes in which a library keeps an address, which differs in each process and changes no result.
ADDRESS_KEYS = {"_torchdynamo_wrapper_id"}


def is_same(old: Any, new: Any) -> bool:
    """The same object, or a value of the same type and bits."""
    kind = type(old)
    if old is new or kind is not type(new):
        return old is new
    if kind is tuple:
        return len(old) == len(new) and all(map(is_same, old, new))
    if kind is float:
        return struct.pack("d", old) == struct.pack("d", new)
    return kind in ATOMS and old == new and (kind not in (complex, range) or repr(old) == repr(new))


class Fact:
    """That `subject` had these `values`. This base class is for what can never change."""

    __slots__ = ("key", "subject", "values")

    def __init__(self, subject: Any, *values: Any) -> None:
        self.subject, self.values = subject, values
        self.key: Any = None

    def read(self) -> tuple[Any, ...]:
        return self.values

    def words(self) -> tuple[int, ...]:
        """For C: those of its fact, and the address of its tag."""
        return ()

    def name(self) -> str | None:
        """Of what has changed."""
        return self.key


class _Changeable(Fact):
    __slots__ = ()

    def __init__(self, subject: Any, key: Any = None) -> None:
        self.subject, self.key = subject, key
        self.values = self.read()

    def _only(self) -> int:
        return id(self.values[0]) if self.values else 0


class Table(_Changeable):
    """A dict's keys and values, in order."""

    __slots__ = ()

    def read(self) -> tuple[Any, ...]:
        return (*itertools.chain.from_iterable(dict.items(self.subject)),)

    def items(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.values[::2], self.values[1::2], strict=True)

    def words(self) -> tuple[int, ...]:
        return _TABLE, id(self.subject), 0, id(self.values), tags.of_dict(self.subject)

    def name(self) -> str | None:
        old, new = (
            {k: id(v) for k, v in pairs if type(k) is str}
            for pairs in (self.items(), dict.items(self.subject))
        )
        return next((name for name in old | new if old.get(name) != new.get(name)), None)


class Entry(_Changeable):
    """One name of a dict, such as a global. It has no value if it is absent."""

    __slots__ = ()

    def read(self) -> tuple[Any, ...]:
        return (self.subject[self.key],) if self.key in self.subject else ()

    def words(self) -> tuple[int, ...]:
        return _ENTRY, id(self.subject), id(self.key), self._only(), tags.of_dict(self.subject)


class Attribute(_Changeable):
    """A slot, or a field of one of Python's own types."""

    __slots__ = ()

    def read(self) -> tuple[Any, ...]:
        try:
            return (object.__getattribute__(self.subject, self.key),)
        except AttributeError:
            return ()

    def words(self) -> tuple[int, ...]:
        return (
            _ATTRIBUTE,
            id(self.subject),
            id(self.key),
            self._only(),
            tags.of_attribute(self.subject, self.key),
        )


class Type(_Changeable):
    __slots__ = ()

    def read(self) -> tuple[Any, ...]:
        return (type(self.subject),)

    def words(self) -> tuple[int, ...]:
        return _TYPE, id(self.subject), 0, self._only(), tags.of_type(self.subject)


class Answer(_Changeable):
    """What a function of no arguments gives, for state that is in no dict or field.

    `put` sets it again, if only this thread can have changed it."""

    __slots__ = ("ask", "put")

    def __init__(
        self, subject: Any, key: str | None, ask: Callable[[], Any], put: Callable[[Any], Any] | None = None
    ) -> None:
        self.ask, self.put = ask, put
        super().__init__(subject, key)

    def read(self) -> tuple[Any, ...]:
        return (self.ask(),)

    def words(self) -> tuple[int, ...]:
        return _ANSWER, id(self.ask), 0, self._only(), 0


class Items(_Changeable):
    """Of a list, a set, a deque or a bytearray; or an OrderedDict's keys. `base` is that type."""

    __slots__ = ("iterate",)

    def __init__(self, subject: Any, base: Any) -> None:
        self.iterate = functools.partial(base.__iter__, subject)
        super().__init__(subject)

    def read(self) -> tuple[Any, ...]:
        return (*self.iterate(),)

    def words(self) -> tuple[int, ...]:
        return _ITEMS, id(self.iterate), 0, id(self.values), 0


def _of_container(value: Any) -> Fact:
    return Table(value) if type(value) is dict else Items(value, type(value))


class Facts:
    def __init__(self) -> None:
        self.all: list[Fact] = []
        self.kept: list[Any] = []
        self._checked: list[Fact] = []
        self._words, self._tags = array.array("Q"), array.array("Q")
        self._lock = threading.Lock()
        self._hash, self._hashed = hashlib.sha256(), 0

    def _first_change(self, begin: int) -> int:
        return int(bridge.check_facts(*self._addresses, begin, len(self._checked)))

    def _changes(self, begin: int) -> Iterator[int]:
        """The places of the facts whose values are no longer the very same objects."""
        while (begin := self._first_change(begin)) < len(self._checked):
            yield begin
            begin += 1

    def close(self) -> None:
        """Call it once all are in `all`, before any check."""
        pairs = [(fact, words) for fact in self.all if (words := fact.words())]
        pairs.sort(key=lambda pair: pair[1][_WORDS])  # so that memory is read in order
        self._checked = [fact for fact, _ in pairs]
        self._words = array.array("Q", [word for _, words in pairs for word in words[:_WORDS]])
        self._tags = array.array("Q", [word for _, words in pairs for word in (words[_WORDS], _UNCHECKED)])
        self._addresses = self._words.buffer_info()[0], self._tags.buffer_info()[0]

    def hold(self) -> bool:
        first = self._first_change(0)
        if first == len(self._checked):
            return True
        with self._lock:
            return self._renew(first)

    @functools.cached_property
    def _containers(self) -> dict[int, int]:
        """The place of each plain list, set and dict."""
        return {id(f.subject): i for i, f in enumerate(self._checked) if type(f.subject) in (list, set, dict)}

    @functools.cached_property
    def _references(self) -> collections.Counter[int]:
        return collections.Counter(map(id, itertools.chain(self.kept, *(fact.values for fact in self.all))))

    def watches(self, ids: set[int]) -> bool:
        """Whether one of these is a container of the facts', perhaps as a copy that has taken one's place."""
        return not ids.isdisjoint(self._containers)

    def _is_copy(self, old: Any, new: Any) -> bool:
        place = self._containers.get(id(old))
        if place is None or type(old) is not type(new) or id(new) in self._containers:
            return False
        fact = self._checked[place]
        return all(type(v) in ATOMS for v in fact.values) and is_same(fact.values, _of_container(new).values)

    def _renew(self, first: int) -> bool:
        """Accepts equal values, and a container of them that a copy has replaced in every place."""
        renewed, copies = [], dict[int, Any]()
        replaced: collections.Counter[int] = collections.Counter()
        for place in self._changes(first):
            fact = self._checked[place]
            now = fact.read()
            if len(now) != len(fact.values):
                return False
            for old, new in zip(fact.values, now, strict=True):
                if not is_same(old, new):
                    is_dict_of_object = fact.key == "__dict__"
                    if (
                        is_dict_of_object
                        or not self._is_copy(old, new)
                        or copies.setdefault(id(old), new) is not new
                    ):
                        return False
                    replaced[id(old)] += 1
            renewed.append((place, now))
        if len({*map(id, copies.values())}) < len(copies) or any(
            self._references[old] != count for old, count in replaced.items()
        ):
            return False
        for place, now in renewed:
            self._checked[place].values, kept = now, self._checked[place].values
            self._write(place)
            del kept  # only now does C no longer point at them
        for old, new in copies.items():
            place = self._containers[id(new)] = self._containers.pop(old)
            self._references[id(new)] = self._references.pop(old)
            self._checked[place] = _of_container(new)  # `all` keeps the old one alive
            self._write(place)
        return True

    def _write(self, place: int) -> None:
        *words, tag = self._checked[place].words()
        self._words[place * _WORDS : (place + 1) * _WORDS] = array.array("Q", words)
        self._tags[2 * place : 2 * place + 2] = array.array("Q", (tag, _UNCHECKED))

    def _broken(self) -> Iterator[Fact]:
        return (fact for fact in self.all if not is_same(fact.values, fact.read()))

    def difference(self) -> str:
        """In a word, for facts that do not hold."""
        name = next(filter(None, (fact.name() for fact in self._broken())), None)
        return f"`{name}`" if name else "a list or a table"

    def can_restore(self) -> bool:
        """Any other change may be another thread's, which must stay."""
        return all(type(fact) is Answer and fact.put for fact in self._broken())

    def restore(self) -> None:
        for fact in self.all:
            if type(fact) is Answer and fact.put and not is_same(fact.values, fact.read()):
                fact.put(*fact.values)

    def digest(self, number: Callable[[Any], int], ordered: Sequence[Any]) -> str:
        """The same in another process only if its objects, which `number` counts as it meets them, are alike.

        A set's order differs in each process, and counts only for those in `ordered`."""

        def words(values: Iterable[Any]) -> list[Any]:
            return [value if type(value) in ATOMS else [number(value)] for value in values]

        lines = []
        for fact in self.all[self._hashed :]:
            values: Iterable[Any] = fact.values
            if issubclass(type(fact.subject), set | frozenset):
                is_kind = [type(v) not in ATOMS and issubclass(type(v), type) for v in values]
                values = sorted(
                    v.__qualname__ if k else repr(words([v])) for v, k in zip(values, is_kind, strict=True)
                )
            elif type(fact) is Answer and type(fact.values[0]) is tuple:  # which was made for the answer
                values = (*fact.values, *fact.values[0])
            elif type(fact) is Table and not ADDRESS_KEYS.isdisjoint(fact.subject):
                values = (part for pair in fact.items() if pair[0] not in ADDRESS_KEYS for part in pair)
            lines.append((type(fact).__name__, fact.key, words((fact.subject, *values))))
        self._hashed = len(self.all)
        self._hash.update(repr((lines, [*map(words, ordered)])).encode(errors="backslashreplace"))
        return self._hash.hexdigest()[:32]

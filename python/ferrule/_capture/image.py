"""Writes an image. The runtime says what tables and fields one has, so that they are declared only there."""

from __future__ import annotations

import array
import zlib

from ferrule._runtime.abi import lib


def _layout(kind: str) -> dict[str, list[str]]:
    lines = (line.split(": ") for line in lib.fr_image_layout().decode().split("\n"))
    return {
        head.split()[1]: rest.replace(",", "").split(" ") for head, rest in lines if head.startswith(kind)
    }


_TABLES, _CONSTANTS = _layout("table"), _layout("constant")
ROLES, RELATIONS, TERMS, NUMBERS = (
    {member.lower(): number for number, member in enumerate(_layout("enum")[name])}
    for name in ("role", "relation", "term", "number")
)


class Image:
    def __init__(self) -> None:
        self.words = {table: array.array("q") for table in _TABLES}
        self._text = bytearray(b"\0")
        self._offsets = {"": 0}
        self._rows: dict[tuple[object, ...], int] = {}

    def count(self, table: str) -> int:
        return len(self.words[table]) // len(_TABLES[table])

    def text(self, text: str) -> int:
        if text not in self._offsets:
            if "\0" in text:
                raise ValueError(f"a program's text must have no NUL character, got {text!r}")
            self._offsets[text] = len(self._text)
            self._text += text.encode(errors="backslashreplace") + b"\0"
        return self._offsets[text]

    def add(self, table: str, /, **fields: int | str) -> int:
        """Gives the row's number."""
        values = [fields.pop(name) for name in _TABLES[table]]
        assert not fields
        self.words[table].extend([self.text(value) if isinstance(value, str) else value for value in values])
        return self.count(table) - 1

    def shared(self, table: str, /, **fields: int | str) -> int:
        """The same, but an equal row is added only once."""
        key = table, *fields.items()
        if key not in self._rows:
            self._rows[key] = self.add(table, **fields)
        return self._rows[key]

    def __bytes__(self) -> bytes:
        self.words["text"] = array.array("q", self._text + bytes(-len(self._text) % 8))
        body = bytes(array.array("q", map(self.count, _TABLES))) + b"".join(self.words.values())
        magic, version = _CONSTANTS["magic"][0].encode(), int(_CONSTANTS["version"][0])
        return (
            magic + bytes(array.array("q", [version, len(magic) + 24 + len(body), zlib.crc32(body)])) + body
        )

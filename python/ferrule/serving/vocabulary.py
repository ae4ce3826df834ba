"""The bytes that each token adds to a text."""

from __future__ import annotations

import codecs
from collections.abc import Collection

from ferrule._run.text import BYTE, Text

# A byte-level tokenizer writes the printable bytes as themselves, and the rest as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary:
    def __init__(self, text: Text, size: int) -> None:
        self.text, self.size, self.specials = text, size, text.specials()
        self.anchor = next((token for token in range(size) if text.decode([token]).isalnum()), 0)

    @property
    def drops_first_space(self) -> bool:
        return self.text.decode(self.text.encode(" a", False)) == "a"

    def is_whole(self, token: int) -> bool:
        return token not in self.specials and "\ufffd" not in (self.text.decode([token]) or "\ufffd")

    def bytes_of(self, token: int, after: int | None) -> bytes:
        """`after` is a whole token, or None at the start of a text, where some tokenizers drop a space."""
        if token in self.specials:
            return self.specials[token].encode()
        before = [] if after is None else [after]
        piece = self.text.decode([*before, token])[len(self.text.decode(before)) :]
        if "\ufffd" not in piece:
            return piece.encode()
        if BYTE.fullmatch(name := self.text.name_of(token) or ""):
            return bytes([int(name[3:5], 16)])
        return bytes(map(_BYTES.__getitem__, name)) if {*name} <= _BYTES.keys() else piece.encode()


def shown(piece: bytes) -> str:
    """A token's name in OpenAI's log-probabilities."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, visible: Collection[int], continues: bool) -> None:
        """It leaves out the special tokens that are not `visible`. `continues` if some text comes before."""
        self.vocabulary, self._visible = vocabulary, visible
        self._after = vocabulary.anchor if continues else None
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def bytes_of(self, token: int) -> bytes:
        """If it came next."""
        return self.vocabulary.bytes_of(token, self._after)

    def add(self, token: int) -> str:
        own = self.vocabulary
        if token in own.specials:
            return self._utf8.decode(self.bytes_of(token)) if token in self._visible else ""
        text = self._utf8.decode(self.bytes_of(token))
        self._after = token if own.is_whole(token) else own.anchor
        return text

    def flush(self) -> str:
        """A character that was cut short is U+FFFD."""
        return self._utf8.decode(b"", True)

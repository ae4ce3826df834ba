"""Tells an answer's reasoning, content and calls apart as its text arrives."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ferrule.serving import calls

# What opens and closes a model's reasoning, at the start of its answer.
THOUGHTS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|channel|>final<|message|>": "",
}
_MOST_TRIES = 16  # of blocks in an answer that are no calls, and of closings for one block


class Part(NamedTuple):
    kind: Literal["content", "reasoning", "call", "arguments"]  # a call's text is its function's name
    text: str
    scores: Sequence[Any] = ()  # of the tokens that begin in a content's text


def joined(parts: Iterable[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def held_back(text: str, markers: Iterable[str]) -> int:
    """The length of its longest end that begins a marker."""
    longest = 0
    for marker in markers:
        place = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while place >= 0 and not marker.startswith(text[place:]):
            place = text.find(marker[0], place + 1)
        longest = longest if place < 0 else max(longest, len(text) - place)
    return longest


def _before(text: str, markers: Iterable[str]) -> int:
    """How much is sure to be neither a marker nor the white space before one."""
    return len(text[: len(text) - held_back(text, markers)].rstrip())


class Reader:
    """All is content."""

    markers: Sequence[str] = ()  # whose special tokens it must see
    is_reasoning = is_done = may_end_early = False
    _held = ""

    @property
    def held(self) -> int:
        """How much of the text comes after the part that it has just given."""
        return len(self._held)

    def read(self, text: str, is_last: bool) -> Iterator[Part]:
        if text:
            yield Part("content", text)


class Thoughts(Reader):
    """`closing` ends the reasoning that the prompt has opened, if it has."""

    def __init__(self, rest: Reader, thoughts: Mapping[str, str], closing: str | None) -> None:
        self._rest, self._thoughts, self._closing = rest, thoughts, closing
        self._is_start, self._strips = closing is None, closing is not None
        self.markers, self.may_end_early = [*rest.markers, *thoughts, *thoughts.values()], rest.may_end_early
        self.is_reasoning = closing is not None

    @property
    def held(self) -> int:
        return len(self._held) + self._rest.held

    def _start(self, is_last: bool) -> None:
        text = self._held.lstrip()
        if opening := next(filter(text.startswith, self._thoughts), None):
            self._held, self._closing, self._strips = (
                text.removeprefix(opening),
                self._thoughts[opening],
                True,
            )
        self._is_start = not (opening or is_last) and any(
            marker.startswith(text) for marker in self._thoughts
        )

    def _take(self, count: int) -> str:
        text, self._held = (
            self._held[:count].lstrip() if self._strips else self._held[:count],
            self._held[count:],
        )
        self._strips &= not text
        return text

    def read(self, text: str, is_last: bool) -> Iterator[Part]:
        self._held += text
        if self._is_start:
            self._start(is_last)
        if self._closing is not None:
            place = self._held.find(self._closing)
            if place >= 0 or is_last:
                thought = self._take(len(self._held) if place < 0 else place).rstrip()
                self._held, self._closing, self._strips = self._held[len(self._closing) :], None, True
            else:
                thought = self._take(_before(self._held, [self._closing]))
            if thought:
                yield Part("reasoning", thought)
        self.is_reasoning = self._closing is not None
        if not (self._is_start or self.is_reasoning):
            yield from self._rest.read(self._take(len(self._held)), is_last)
            self.is_done = self._rest.is_done


class ChosenCalls(Reader):
    """Calls in the model's own form. What does not read as a call stays content.
    If `are_first`, an answer that begins with content has none."""

    def __init__(
        self, schemas: calls.Schemas, blocks: Mapping[str, str], is_single: bool, are_first: bool
    ) -> None:
        self._are_first, self._tries, self._failures = are_first, 0, 0
        self._schemas, self.may_end_early = schemas, is_single
        self._blocks = {opening: closing for opening, closing in blocks.items() if opening}
        self._may_be_bare = calls.BARE in blocks
        self.markers = [*self._blocks, *filter(None, self._blocks.values()), *calls.INNER_MARKERS]
        self._held, self._tried, self._strips = "", 0, False

    def _give(self, found: list[calls.Call]) -> Iterator[Part]:
        for name, arguments in found[: 1 if self.may_end_early else None]:
            yield from (Part("call", name), Part("arguments", arguments))
        self.is_done, self._strips, self._tried, self._tries = self.may_end_early, True, 0, 0

    def _content(self, count: int) -> Iterator[Part]:
        text, self._held, self._tried, self._tries = self._held[:count], self._held[count:], 0, 0
        if text := text.lstrip() if self._strips else text:
            self._strips = False
            if self._are_first or self._failures == _MOST_TRIES:
                self._blocks = {}
            yield Part("content", text)

    def _block(self, opening: str, is_last: bool) -> list[calls.Call]:
        """Takes the one with which the text begins, if it is whole. A string in it may hold its closing."""
        start, closing = self._held.index(opening) + len(opening), self._blocks[opening]
        ender = closing or opening
        while self._tries < _MOST_TRIES and (place := self._held.find(ender, max(start, self._tried))) >= 0:
            self._tried, self._tries = place + 1, self._tries + 1
            if found := calls.parse(opening, self._held[start:place], self._schemas):
                self._held = self._held[place + len(closing) :]
                return found
        if is_last and (found := calls.parse(opening, self._held[start:], self._schemas)):
            self._held = ""
            return found
        return []

    def _waits_for_bare(self, is_last: bool) -> bool:
        text = self._held.lstrip()
        self._may_be_bare &= text[:1] in "{[" and not text.startswith(tuple(self._blocks))
        return self._may_be_bare and not is_last

    def read(self, text: str, is_last: bool) -> Iterator[Part]:
        self._held += text
        if self._waits_for_bare(is_last):
            return
        found = calls.parse(calls.BARE, self._held, self._schemas) if self._may_be_bare else []
        if found and all(name in self._schemas for name, _ in found):
            yield from self._give(found)
            return
        while not self.is_done:
            places = [(place, each) for each in self._blocks if (place := self._held.find(each)) >= 0]
            if not places:
                yield from self._content(len(self._held) if is_last else _before(self._held, self._blocks))
                return
            place, opening = min(places)
            if count := len(self._held[:place].rstrip()):
                yield from self._content(count)
            elif found := self._block(opening, is_last):
                yield from self._give(found)
            elif is_last:
                self._failures += 1
                yield from self._content(self._held.index(opening) + len(opening))
            else:
                return


class ForcedCalls(Reader):
    """Calls in the form of tools.py's grammar. Their arguments are given as they come."""

    _HEAD = re.compile(r'\{"name": ("[^"]*"), "arguments": ')

    def __init__(self) -> None:
        self._head, self._depth, self._is_inside = "", 0, False
        self._is_quoted = self._is_escaped = False

    def _follow(self, character: str) -> None:
        if self._is_quoted:
            self._is_quoted = self._is_escaped or character != '"'
            self._is_escaped = character == "\\" and not self._is_escaped
        elif character in '"{}':
            self._is_quoted = character == '"'
            self._depth += {"{": 1, "}": -1}.get(character, 0)
            self._is_inside = self._depth > 0

    def read(self, text: str, is_last: bool) -> Iterator[Part]:
        arguments = ""
        for character in text:
            if self._is_inside:
                arguments += character
                self._follow(character)
            elif found := self._HEAD.search(head := self._head + character):
                yield from [Part("arguments", arguments)] if arguments else []
                yield Part("call", json.loads(found[1]))
                self._head, self._is_inside, arguments = "", True, ""
            else:
                self._head = head
        if arguments:
            yield Part("arguments", arguments)

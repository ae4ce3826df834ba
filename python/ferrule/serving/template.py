"""A conversation as a prompt. Templates silently drop what they do not know, so each prompt is checked."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from ferrule._run.text import Text
from ferrule.serving import calls
from ferrule.serving.parts import THOUGHTS

Messages = list[dict[str, Any]]
_MARK = f"m{secrets.token_hex(4)}x"
_ID = "a1b2c3d4e"
_PROBE = {"city": "Oslo", "days": 3}
_PROBE_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "-"},
        "days": {"type": "integer", "description": "-"},
    },
    "required": ["city", "days"],
}
_HELLO: dict[str, Any] = {"role": "user", "content": "Hello"}
_CALLING: Messages = [
    {"role": "user", "content": _ID},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _ID, "type": "function", "function": {"name": _MARK, "arguments": _PROBE}}],
    },
]


def _tool(name: str, **more: Any) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {"name": name, "description": "-", "parameters": _PROBE_SCHEMA | more},
    }


def _without(message: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name != key}


def _merge_system(messages: Messages) -> Messages:
    first = [*itertools.takewhile(lambda message: message["role"] == "system", messages)]
    merged = {"role": "system", "content": "\n\n".join(message["content"] for message in first)}
    return [merged, *messages[len(first) :]] if first else messages


def _split_calls(messages: Messages) -> Messages:
    return [
        each
        for m in messages
        for each in (
            [_without(m, "tool_calls"), m | {"content": ""}] if m["content"] and "tool_calls" in m else [m]
        )
    ]


def _spell_calls(messages: Messages) -> Messages:
    def spelt(message: dict[str, Any]) -> str:
        lines = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        return "\n".join(filter(None, [message["content"], *lines]))

    return [_without(message, "tool_calls") | {"content": spelt(message)} for message in messages]


def _from_user(role: str, start: str, messages: Messages) -> Messages:
    """Joined with the user's messages beside them, since some templates need the roles to alternate."""
    result: Messages = []
    for _, group in itertools.groupby(messages, lambda message: message["role"] in (role, "user")):
        own = [*group]
        text = "\n\n".join(start * (message["role"] == role) + message["content"] for message in own)
        result += [{"role": "user", "content": text}] if any(m["role"] == role for m in own) else own
    return result


def _short_ids(messages: Messages) -> Messages:
    """Mistral's templates take nine letters and digits."""

    def short(own: dict[str, Any], key: str) -> dict[str, Any]:
        return own | {key: hashlib.sha256(own[key].encode()).hexdigest()[:9]} if key in own else own

    return [
        short(m, "tool_call_id")
        | ({"tool_calls": [short(c, "id") for c in m["tool_calls"]]} if "tool_calls" in m else {})
        for m in messages
    ]


def _as_parts(messages: Messages) -> Messages:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


_system_from_user = functools.partial(_from_user, "system", "")
_results_from_user = functools.partial(_from_user, "tool", "Result: ")
# Other ways to say the same, for a template that loses the first. The least change comes first.
_WAYS: list[tuple[Callable[[Messages], Messages], ...]] = [
    (),
    *(
        (system, _short_ids, *rest)
        for rest in [(), (_as_parts,), (_split_calls,), (_spell_calls,), (_spell_calls, _results_from_user)]
        for system in (_merge_system, _system_from_user)
    ),
]


def _marked(messages: Messages, has_tools: bool) -> tuple[Messages, Any, list[str]]:
    """With a mark for each text, call and list of tools, since a template may trim or escape them."""
    names: list[str] = []

    def mark(name: str) -> str:
        names.append(name)
        return f"{_MARK}{len(names) - 1}x"

    marked = [dict(message) for message in messages]
    for own in marked:
        own["content"] = own["content"] and mark(f"the text of a message with the role {own['role']}")
        if "tool_calls" in own:
            own["tool_calls"] = [
                call | {"function": call["function"] | {"name": mark("a tool call")}}
                for call in own["tool_calls"]
            ]
    return marked, [_tool(mark("the tools"))] if has_tools else None, names


class Template:
    def __init__(self, text: Text) -> None:
        self.text = text

    def knows(self, word: str) -> bool:
        return any(word in template for template in self.text.templates.values())

    def has_variable(self, name: str) -> bool:
        return any(name in re.findall(r"\w+", template) for template in self.text.templates.values())

    def _has(self, marker: str) -> bool:
        """In the template, or as a token."""
        return self.knows(marker) or self.text.token_of(marker[: marker.find(">") + 1] or marker) is not None

    def _probe(self, messages: Messages, **variables: Any) -> str:
        with contextlib.suppress(ValueError):
            return self.text.render(messages, **variables)
        return ""

    def warm(self) -> None:
        self._probe([_HELLO])

    def honours(self, effort: str) -> bool:
        """A template may take any effort that it does not know for its default."""
        own, other = (self._probe([_HELLO], reasoning_effort=each) for each in (effort, _MARK))
        is_named = effort in re.findall(r"\w+", own.lower())
        return self.has_variable("reasoning_effort") and bool(own) and (own != other or is_named)

    @functools.cached_property
    def thoughts(self) -> dict[str, str]:
        """Those that the model may write. Others' markers may be tokens that it must not show."""
        return {
            opening: closing
            for opening, closing in THOUGHTS.items()
            if opening == "<think>" or self._has(opening)
        }

    @functools.cached_property
    def shows_references(self) -> bool:
        return _MARK in self._probe([_HELLO], tools=[_tool("other", **{"$defs": {_MARK: _PROBE_SCHEMA}})])

    @functools.cached_property
    def _shows_empty_results(self) -> bool:
        result = {"role": "tool", "content": "", "tool_call_id": _ID, "name": _MARK}
        return self._probe([*_CALLING, result]) != self._probe(_CALLING)

    @functools.cached_property
    def _tools_in_system(self) -> bool:
        """As Phi-4's takes them."""
        return _MARK in self._probe([{"role": "system", "content": "-", "tools": _MARK}, _HELLO])

    @functools.cached_property
    def takes_tools(self) -> bool:
        return _MARK in self._probe([_HELLO], tools=[_tool(_MARK)]) or self._tools_in_system

    @functools.cached_property
    def _shows_names(self) -> bool:
        return _MARK in self._probe([_HELLO | {"name": _MARK}])

    @functools.cached_property
    def _written_call(self) -> str:
        """A call as the template writes it, with all that follows. Empty if it writes none."""
        text = self._probe(_CALLING, tools=[_tool("other")], add_generation_prompt=False).partition(_ID)[2]
        return text if _MARK in text else ""

    @functools.cached_property
    def opening(self) -> str | None:
        """That of the model's own calls, if calls.py can read them."""
        text, wanted = self._written_call, [(_MARK, json.dumps(_PROBE))]
        if not text:
            return next((opening for opening in calls.BLOCKS if opening and self._has(opening)), None)
        starts = [(text.rfind(each, 0, text.index(_MARK)), each) for each in calls.BLOCKS if each]
        starts = sorted((place + len(each), each) for place, each in starts if place >= 0)
        starts += [(found.start(), calls.BARE) for found in re.finditer(r"[\[{]", text[: text.index(_MARK)])]
        for (start, opening), end in itertools.product(starts, range(text.index(_MARK), len(text) + 1)):
            # A call with no marker that we know has only a turn's special tokens before it.
            is_marked = opening == calls.BARE and re.search(
                r"(?i)(tool|call|function)\w*\W{0,4}$", text[:start]
            )
            if not is_marked and calls.parse(opening, text[start:end], {_MARK: _PROBE_SCHEMA}) == wanted:
                return opening
        return None

    @functools.cached_property
    def blocks(self) -> dict[str, str]:
        """Those in which JSON is a call. A model may write another marker than its template does."""
        if not self.opening:
            return {calls.BARE: ""}
        return {
            key: closing
            for key, closing in calls.BLOCKS.items()
            if key == self.opening or key.endswith((">", "]"))
        }

    @property
    def has_unknown_calls(self) -> bool:
        return bool(self._written_call) and self.opening is None

    def _render(self, messages: Messages, way: Any, tools: Any, variables: Mapping[str, Any]) -> str:
        messages = functools.reduce(lambda own, change: change(own), way, messages)
        if tools and self._tools_in_system:
            has_system = messages[0]["role"] == "system"
            first = messages[0] if has_system else {"role": "system", "content": ""}
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            messages = [first | {"tools": listed}, *messages[has_system:]]
        return self.text.render(messages, **{**variables, "tools": tools or None})

    def render(self, messages: Messages, tools: Any, variables: Mapping[str, Any]) -> str:
        if any("name" in m for m in messages) and not self._shows_names:
            messages = [
                m | {"content": f"{m['name']}: {m['content']}"} if "name" in m and m["role"] != "tool" else m
                for m in messages
            ]
        if not self._shows_empty_results:
            messages = [m | {"content": m["content"] or '""'} if m["role"] == "tool" else m for m in messages]
        (marked, marked_tools, names), errors = _marked(messages, bool(tools)), []
        for way in _WAYS:
            try:
                text = self._render(marked, way, marked_tools, variables)
                kept = {*map(int, re.findall(rf"{_MARK}(\d+)x", text))}
                if lost := [name for number, name in enumerate(names) if number not in kept]:
                    raise ValueError(f"the model's chat template drops {lost[0]}")
                return self._render(messages, way, tools, variables)
            except ValueError as error:
                errors.append(error)
        raise errors[0]


def open_thought(prompt: str) -> str | None:
    """The closing of the reasoning that the prompt ends by opening."""
    return next(
        (closing for opening, closing in THOUGHTS.items() if closing and prompt.rstrip().endswith(opening)),
        None,
    )


def has_closed_thought(prompt: str) -> bool:
    """As when thinking is switched off."""
    return prompt.rstrip().endswith(tuple(filter(None, THOUGHTS.values())))

"""An exported model's tokenizer and chat template."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

_BYTE = re.compile("<0x[0-9A-F]{2}>")


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(8)
def _compiled(template: str) -> Any:
    """A template is others' code, so it runs in the sandbox. It has the names that transformers gives one."""
    from jinja2 import ext, sandbox

    class Generation(ext.Extension):
        """Marks the assistant's text, for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.datetime.now().strftime(form),
    }
    return environment.from_string(template)


class Text:
    def __init__(self, definition: bytes, template: bytes | None, special_tokens: Mapping[str, Any]) -> None:
        self._definition, self._template, self._special_tokens = definition, template, special_tokens

    def new_tokenizer(self) -> Any:
        """It neither pads nor truncates, whatever its file says."""
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._definition.decode("utf-8-sig"))
        except Exception as error:  # the library has no class of its own
            raise ValueError(
                f"tokenizer.json is damaged, or too new for the tokenizers package: {error}"
            ) from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self.new_tokenizer()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.tokenizer.encode(checked(text, "the prompt"), add_special_tokens=add_special_tokens).ids

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Up to the start of the assistant's answer."""
        import jinja2

        if self._template is None:
            raise ValueError("the model has no chat template, so give it a text")
        try:
            template = _compiled(self._template.decode("utf-8-sig"))
            return template.render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._special_tokens,
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template failed: {error}") from None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        for message in messages:
            if not (isinstance(message.get("role"), str) and isinstance(message.get("content"), str)):
                raise ValueError(
                    f"each message must have a role and a content that are texts, got {message!r:.200}"
                )
        return self.encode(self.render(messages), add_special_tokens=False)


def _pieces(tokenizer: Any, new: Iterator[int], tokens: list[int]) -> Iterator[str]:
    text, given = "", 0
    for token in new:
        tokens.append(token)
        text = tokenizer.decode(tokens)
        # A run of byte tokens is decoded as one, and one bad byte spoils it all.
        is_open = _BYTE.fullmatch(tokenizer.id_to_token(token) or "") or not tokenizer.decode([token])
        end = given if is_open else max(len(text.rstrip("\ufffd")), given)
        yield text[given:end]
        given = end
    if text[given:]:
        yield text[given:]


class Stream:
    """Gives a piece of text for each new token. It is empty while later tokens could change it. Dropping the
    stream cancels its request."""

    def __init__(self, tokenizer: Any, prompt: list[int], new: Iterator[int]) -> None:
        self.prompt, self.tokens, self._tokenizer = prompt, list[int](), tokenizer
        self._pieces = _pieces(tokenizer, new, self.tokens)

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def gap(self) -> str:
        """The space after the prompt, which some tokenizers drop from the start of the new text."""
        decode = self._tokenizer.decode
        return " " * (
            len(decode(self.prompt + self.tokens)) > len(decode(self.prompt)) + len(decode(self.tokens))
        )


def checked(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a text, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must be valid Unicode: {error}") from None
    return text

"""An exported model's tokenizer and chat template."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

BYTE = re.compile("<0x[0-9A-F]{2}>")


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(32)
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
    def __init__(
        self, definition: bytes, templates: Mapping[str, str], special_tokens: Mapping[str, Any]
    ) -> None:
        self._definition, self.templates, self.special_tokens = definition, templates, special_tokens

    @classmethod
    def of_folder(cls, folder: Path, special_tokens: Mapping[str, Any]) -> Text:
        paths = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        found = {name: folder / path for name, path in paths.items() if (folder / path).is_file()}
        templates = {name: path.read_text("utf-8-sig") for name, path in found.items()}
        return cls((folder / "tokenizer.json").read_bytes(), templates, special_tokens)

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
        # Unlike `encode`, this lets other threads run.
        texts = [checked(text, "the prompt")]
        return self.tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: Sequence[int]) -> str:
        """With the special ones."""
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def name_of(self, token: int) -> str | None:
        return self.tokenizer.id_to_token(token)

    def token_of(self, name: str) -> int | None:
        return self.tokenizer.token_to_id(name)

    def specials(self) -> dict[int, str]:
        return {
            n: token.content
            for n, token in self.tokenizer.get_added_tokens_decoder().items()
            if token.special
        }

    def template(self, has_tools: bool) -> str:
        if "default" not in self.templates:
            raise ValueError("the model has no chat template, so give it a text")
        return self.templates["tool_use" if has_tools and "tool_use" in self.templates else "default"]

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """By default, up to the start of the assistant's answer."""
        template = self.template(bool(variables.get("tools")))
        usual = {"add_generation_prompt": True, "tools": None, "documents": None, **self.special_tokens}
        try:
            return _compiled(template).render(usual | variables, messages=messages)
        except ValueError:
            raise
        except Exception as error:  # a template is others' code
            raise ValueError(f"the chat template failed: {error}") from None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        for message in messages:
            if not (isinstance(message.get("role"), str) and isinstance(message.get("content"), str)):
                raise ValueError(
                    f"each message must have a role and a content that are texts, got {message!r:.200}"
                )
        return self.encode(self.render(messages), add_special_tokens=False)


def text_after(tokenizer: Any, before: list[int], tokens: list[int]) -> str:
    """Some tokenizers drop a space from the start of a text, which these tokens are not."""
    decode, tail = tokenizer.decode, before[-4:]
    alone = decode(tail)
    first = next(([token] for token in tokens if decode([*tail, token]) != alone), [])
    text: str = decode(tokens)
    return f" {text}" if decode(tail + first) == f"{alone} {decode(first)}" else text


def _pieces(tokenizer: Any, before: list[int], new: Iterator[int], tokens: list[int]) -> Iterator[str]:
    text, given = "", 0
    for token in new:
        tokens.append(token)
        text = text_after(tokenizer, before, tokens)
        # A run of byte tokens is decoded as one, and one bad byte spoils it all.
        is_open = BYTE.fullmatch(tokenizer.id_to_token(token) or "") or not tokenizer.decode([token])
        end = given if is_open else max(len(text.rstrip("\ufffd")), given)
        yield text[given:end]
        given = end
    if text[given:]:
        yield text[given:]


class Stream:
    """Gives a piece of text for each new token. It is empty while later tokens could change it. Dropping the
    stream cancels its request."""

    def __init__(self, tokenizer: Any, prompt: list[int], new: Iterator[int], is_chat: bool) -> None:
        self.prompt, self.tokens = prompt, list[int]()
        self._pieces = _pieces(tokenizer, [] if is_chat else prompt, new, self.tokens)

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        return next(self._pieces)


def checked(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a text, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must be valid Unicode: {error}") from None
    return text

"""`load_model`, and the model that it gives."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy

from ferrule._run.decoders import Engines
from ferrule._run.encoding import Encoder
from ferrule._run.native import Array, Programs
from ferrule._run.options import options_of, request_of
from ferrule._run.text import Stream, Text, checked
from ferrule._runtime import exported

_MOST_CACHE_TOKENS = 1 << 20


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise ValueError(f"{path} is missing") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None


def _texts(texts: Iterable[str]) -> list[str]:
    return [checked(text, f"texts[{index}]") for index, text in enumerate(texts)]


class Model:
    """An exported model. Call it as the module's `forward`, with arrays. Threads may share it."""

    def __init__(self, folder: Path, trusts_libraries: bool, draft: Model | bool | None) -> None:
        self._programs = Programs(folder, trusts_libraries)
        settings = self._settings = _object(folder / exported.SETTINGS)
        if settings.get("version") != exported.VERSION:
            raise ValueError(
                f"{folder / exported.SETTINGS} is too new: it has version {settings.get('version')!r}, "
                f"and this Ferrule reads version {exported.VERSION}; upgrade Ferrule"
            )
        try:
            self._signature = exported.Signature(**settings["signature"])
            self._dtypes = {name: [*map(numpy.dtype, dtypes)] for name, dtypes in settings["inputs"].items()}
            self._refusals = dict(settings["refusals"])
            if "text" not in self._refusals:
                definition, template = (
                    (folder / "tokenizer.json").read_bytes(),
                    _read(folder / "chat_template.jinja"),
                )
                self._text = Text(definition, template, settings["special_tokens"])
            if "generate" not in self._refusals:
                self._generation_config = _object(folder / "generation_config.json")
            self._encoders = {
                name: Encoder(self._programs, self._text, name, settings[name])
                for name in ("embed", "rerank")
                if name not in self._refusals
            }
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{folder / exported.SETTINGS} is damaged, at {error}") from None
        if isinstance(draft, Model):
            self._need("generate", "take drafts")
            draft._need("generate", "draft")
        if "generate" not in self._refusals:
            self._engines = Engines(self._programs, draft._programs if isinstance(draft, Model) else draft)

    def _need(self, ability: str, action: str) -> None:
        if ability in self._refusals:
            raise ValueError(f"this model cannot {action}, since {self._refusals[ability]}")

    def _is_array(self, name: str, value: Any) -> bool:
        is_listed = name in self._dtypes and isinstance(value, list | tuple | int | float)
        return is_listed or (hasattr(value, "__array__") and not isinstance(value, float | str))

    def _array(self, name: str, value: Any) -> Array:
        """A list of numbers takes the exported dtype. An array keeps its own, on which code may depend."""
        array, dtypes = numpy.asarray(value), self._dtypes.get(name)
        if not dtypes or array.dtype in dtypes or hasattr(value, "__array__"):
            return array
        kinds = {"i": "iuf", "f": "f"}.get(array.dtype.kind, "")
        converted = array.astype(next((dtype for dtype in dtypes if dtype.kind in kinds), array.dtype))
        return converted if converted.dtype.kind == "f" or numpy.array_equal(converted, array) else array

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, given = self._signature.flatten(self._signature.bind(args, kwargs), self._is_array)
        arrays = {name: self._array(name, value) for name, value in given.items()}
        with self._programs.session() as session:
            return session.run(function, arrays)

    def __reduce__(self) -> Any:
        raise TypeError("an exported model cannot be pickled or copied; call load_model again")

    @property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`. Changes to it do not reach the model's own."""
        self._need("text", "read text")
        if "_tokenizer" not in vars(self):
            self._tokenizer = self._text.new_tokenizer()
        return self._tokenizer

    def _tokens(self, prompt: Any) -> tuple[list[int], bool]:
        """And whether the prompt is text."""
        is_chat = (
            isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(m, Mapping) for m in prompt)
        )
        if isinstance(prompt, str) or is_chat:
            self._need("text", "read text")
            if is_chat:
                self._need("chat", "chat")
            return self._text.encode_chat(prompt) if is_chat else self._text.encode(prompt), True
        tokens = numpy.asarray(prompt)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise TypeError(
                "generate: the prompt must be a text, a list of messages or a list of tokens, got "
                f"{type(prompt).__name__} of shape {tokens.shape} and dtype {tokens.dtype}"
            )
        return tokens.tolist(), False

    def _decode(self, tokens: list[int], options: Mapping[str, Any], streams: bool) -> Iterator[int]:
        settings = self._settings["generate"]
        for token in tokens:
            if not 0 <= token < settings["vocabulary"]:
                raise ValueError(
                    f"generate: a token must be from 0 to {settings['vocabulary'] - 1}, got {token}"
                )
        chosen = options_of(self._generation_config, options)
        request = request_of(tokens, chosen, settings["vocabulary"], settings["context"])
        request.streams = streams
        outputs = self._engines.holding(
            min(len(tokens) + request.max_new_tokens, _MOST_CACHE_TOKENS)
        ).outputs([request])
        return (token for _, output in outputs for token in output.tokens)

    def generate(
        self,
        prompt: str | Sequence[int] | Sequence[Mapping[str, Any]],
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> Any:
        """The new text for a text or a list of chat messages, and the new tokens for a list of tokens.

        options: in place of those in the model's generation_config.json. They are do_sample, temperature,
            top_k, top_p, min_p, seed, repetition_penalty, frequency_penalty, presence_penalty,
            no_repeat_ngram_size, eos_token_id, min_new_tokens and suppress_tokens.
        """
        self._need("generate", "generate")
        tokens, is_text = self._tokens(prompt)
        options |= {} if max_new_tokens is None else {"max_new_tokens": max_new_tokens}
        new = [*self._decode(tokens, options, False)]
        return self._text.tokenizer.decode(new) if is_text else new

    def stream(self, prompt: str | Sequence[Mapping[str, Any]], **options: Any) -> Stream:
        """`generate` for a text or messages, which gives the text as it comes."""
        self._need("generate", "generate")
        self._need("text", "read text")
        tokens, _ = self._tokens(prompt)
        return Stream(self._text.tokenizer, tokens, self._decode(tokens, options, True))

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = False,
    ) -> Array:
        """A float32 row for each text, with the model's own pooling and norm. One text gives one vector.

        prompt_name, prompt: the name of one of the model's prompts, such as "query", or a prefix.
        truncate: drop the end of a text that is too long for the model, which otherwise raises.
        """
        self._need("embed", "embed")
        settings = self._settings["embed"]
        if prompt is not None and prompt_name is not None:
            raise ValueError("embed takes a prompt or a prompt_name, not both")
        if prompt_name is not None and prompt_name not in settings["prompts"]:
            raise ValueError(
                f"embed: prompt_name must be one of {[*settings['prompts']]}, got {prompt_name!r}"
            )
        if prompt is None:
            prompt = settings["prompts"].get(prompt_name or settings["default_prompt_name"]) or ""
        ids = self._text.encode(prompt) if prompt else []
        skipped = len(ids) - bool(ids and ids[-1] in settings["special_ids"])
        items = [(prompt + text,) for text in _texts([texts] if isinstance(texts, str) else texts)]
        rows = self._encoders["embed"](items, truncate, skipped)
        return rows[0] if isinstance(texts, str) else rows

    def rerank(self, query: str, texts: Iterable[str], *, truncate: bool = False) -> Array:
        """A cross-encoder's float32 score for each text, in their order. Higher is more relevant."""
        self._need("rerank", "rerank")
        if isinstance(texts, str):
            raise TypeError("rerank: texts must be a list of texts, got one text")
        return self._encoders["rerank"]([(checked(query, "query"), text) for text in _texts(texts)], truncate)


def load_model(path: str | os.PathLike[str], *, trust_libraries: bool = False, draft: Any = None) -> Model:
    """Open a folder that `ferrule.export` wrote, with no PyTorch.

    trust_libraries: load the native code in the folder, which a model with operators of its own has.
    draft: a small exported model with the same vocabulary, or its folder, which guesses tokens so that
        generation is faster. With None, guesses are only copied from the context. False makes none.
    """
    if isinstance(draft, str | os.PathLike):
        draft = load_model(draft, trust_libraries=trust_libraries)
    if not (draft is None or draft is False or isinstance(draft, Model)):
        raise TypeError(
            f"load_model: draft must be None, False, an exported model or its folder, got {draft!r:.60}"
        )
    folder = Path(os.path.expanduser(path))
    if not os.fspath(path) or not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {os.fspath(path)!r}; `ferrule export` writes one")
    if not (folder / exported.IMAGE).exists():
        raise ValueError(
            f"{folder} is not an exported model, since {exported.IMAGE} is missing; "
            "`ferrule export` writes one"
        )
    return Model(folder, trust_libraries, draft)

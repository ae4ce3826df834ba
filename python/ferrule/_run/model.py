"""`load_model`, and the model that it gives."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy

from ferrule._run.decoders import Engines
from ferrule._run.folder import Folder
from ferrule._run.native import Array
from ferrule._run.options import options_of, request_of
from ferrule._run.text import Stream, checked, text_after

_MOST_CACHE_TOKENS = 1 << 20


def _texts(texts: Iterable[str]) -> list[str]:
    return [checked(text, f"texts[{index}]") for index, text in enumerate(texts)]


class Model:
    """An exported model. Call it as the module's `forward`, with arrays. Threads may share it."""

    def __init__(self, folder: Folder, draft: Model | bool | None) -> None:
        self._folder = folder
        if isinstance(draft, Model):
            folder.need("generate", "take drafts")
            draft._folder.need("generate", "draft")
        if "generate" not in folder.refusals:
            self._engines = Engines(
                folder.programs, draft._folder.programs if isinstance(draft, Model) else draft
            )

    def _is_array(self, name: str, value: Any) -> bool:
        is_listed = name in self._folder.dtypes and isinstance(value, list | tuple | int | float)
        return is_listed or (hasattr(value, "__array__") and not isinstance(value, float | str))

    def _array(self, name: str, value: Any) -> Array:
        """A list of numbers takes the exported dtype. An array keeps its own, on which code may depend."""
        array, dtypes = numpy.asarray(value), self._folder.dtypes.get(name)
        if not dtypes or array.dtype in dtypes or hasattr(value, "__array__"):
            return array
        kinds = {"i": "iuf", "f": "f"}.get(array.dtype.kind, "")
        converted = array.astype(next((dtype for dtype in dtypes if dtype.kind in kinds), array.dtype))
        return converted if converted.dtype.kind == "f" or numpy.array_equal(converted, array) else array

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, given = self._folder.signature.flatten(
            self._folder.signature.bind(args, kwargs), self._is_array
        )
        arrays = {name: self._array(name, value) for name, value in given.items()}
        with self._folder.programs.session() as session:
            return session.run(function, arrays)

    def __reduce__(self) -> Any:
        raise TypeError("an exported model cannot be pickled or copied; call load_model again")

    @property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`. Changes to it do not reach the model's own."""
        self._folder.need("text", "read text")
        if "_tokenizer" not in vars(self):
            self._tokenizer = self._folder.text.new_tokenizer()
        return self._tokenizer

    def _tokens(self, prompt: Any) -> tuple[list[int], bool]:
        """And whether the prompt is text."""
        is_chat = (
            isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(m, Mapping) for m in prompt)
        )
        if isinstance(prompt, str) or is_chat:
            self._folder.need("text", "read text")
            if is_chat:
                self._folder.need("chat", "chat")
            return self._folder.text.encode_chat(prompt) if is_chat else self._folder.text.encode(
                prompt
            ), True
        tokens = numpy.asarray(prompt)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise TypeError(
                "generate: the prompt must be a text, a list of messages or a list of tokens, got "
                f"{type(prompt).__name__} of shape {tokens.shape} and dtype {tokens.dtype}"
            )
        return tokens.tolist(), False

    def _decode(self, tokens: list[int], options: Mapping[str, Any], streams: bool) -> Iterator[int]:
        settings = self._folder.settings["generate"]
        for token in tokens:
            if not 0 <= token < settings["vocabulary"]:
                raise ValueError(
                    f"generate: a token must be from 0 to {settings['vocabulary'] - 1}, got {token}"
                )
        chosen = options_of(self._folder.generation_config, options)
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
        self._folder.need("generate", "generate")
        tokens, is_text = self._tokens(prompt)
        options |= {} if max_new_tokens is None else {"max_new_tokens": max_new_tokens}
        new = [*self._decode(tokens, options, False)]
        if not is_text:
            return new
        return text_after(self._folder.text.tokenizer, tokens if isinstance(prompt, str) else [], new)

    def stream(self, prompt: str | Sequence[Mapping[str, Any]], **options: Any) -> Stream:
        """`generate` for a text or messages, which gives the text as it comes."""
        self._folder.need("generate", "generate")
        self._folder.need("text", "read text")
        tokens, _ = self._tokens(prompt)
        new = self._decode(tokens, options, True)
        return Stream(self._folder.text.tokenizer, tokens, new, is_chat=not isinstance(prompt, str))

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
        self._folder.need("embed", "embed")
        encoder = self._folder.encoders["embed"]
        if prompt is not None and prompt_name is not None:
            raise ValueError("embed takes a prompt or a prompt_name, not both")
        prompt = encoder.prompt(prompt_name) if prompt is None else prompt
        rows = encoder(
            encoder.tokenize(_texts([texts] if isinstance(texts, str) else texts), truncate, "texts", prompt)
        )
        return rows[0] if isinstance(texts, str) else rows

    def rerank(self, query: str, texts: Iterable[str], *, truncate: bool = False) -> Array:
        """A cross-encoder's float32 score for each text, in their order. Higher is more relevant."""
        self._folder.need("rerank", "rerank")
        if isinstance(texts, str):
            raise TypeError("rerank: texts must be a list of texts, got one text")
        encoder, pairs = (
            self._folder.encoders["rerank"],
            [(checked(query, "query"), t) for t in _texts(texts)],
        )
        return encoder(encoder.tokenize(pairs, truncate, "texts"))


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
    return Model(Folder(path, trust_libraries), draft)

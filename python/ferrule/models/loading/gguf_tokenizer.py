"""A GGUF file's vocabulary as a tokenizer that gives llama.cpp's tokens, or is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tokenizers
import transformers
from gguf import TokenType
from tokenizers import decoders, normalizers, pre_tokenizers, processors

_PREFIX, _SPACE = "tokenizer.ggml.", "▁"
_CLITIC, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"


def _gpt_4(digits: int, marks: str = "") -> str:
    letters = r"\p{L}" + marks
    return rf"{_CLITIC}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _gpt_4o(digits: int, end: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{end}|{_LEAD}{_UPPER}+{_LOWER}*{end}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


# These begin a text with BOS by default, and take a word that is a token whole, whatever the merges say.
_LIKE_LLAMA_3, _LIKE_TEKKEN = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2", "tekken pixtral"
# For the values of `pre`, the patterns that cut a text into words, one after the other.
_SPLITS = {
    f"{_LIKE_LLAMA_3} dbrx smaug-bpe": [_gpt_4(3)],
    _LIKE_TEKKEN: [_gpt_4o(1, "")],
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan": [_gpt_4(1)],
    "qwen35": [_gpt_4(1, r"\p{M}")],
    "gpt-4o llama4": [_gpt_4o(3, f"{_CLITIC}?")],
    "gpt-2 phi-2 mpt olmo mellum gigachat trillion exaone4 granite-docling": [_GPT_2],
    "smollm starcoder refact command-r codeshell exaone minerva-7b": [r"\p{N}", _GPT_2],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}"],
    "default": [r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9]{3}"],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}"],
    "deepseek-llm": [
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+\z",
        _ASIAN,
        r"\p{N}+",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
    ],
}
# Many files name only one of the tokens that end an answer, so the others are known by their text.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"),
    *(
        "<|return|>",
        "<|call|>",
        "<eos>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
        "<end_of_utterance>",
    ),
    *(
        "<EOT>",
        "▁<EOT>",
        "[EOT]",
        "<\uff5cend▁of▁sentence\uff5c>",
        "<|fim_pad|>",
        "<|repo_name|>",
        "<|file_sep|>",
    ),
}
# The keys that would change the tokens, with the value at which they do not.
_REFUSED = {
    "remove_extra_whitespaces": False,
    "normalizer.lowercase": False,
    "metaspace.prepend_scheme": "never",
}


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any], size: int) -> None:
        """Tokens past the model's `size` are left out."""
        self._metadata, self._size = metadata, size
        self.tokens = self._list("tokens", str)[:size]
        self._types = self._list("token_type", int, len(self.tokens)) or [TokenType.NORMAL] * len(self.tokens)
        self._ids = {text: token for token, text in enumerate(self.tokens)}
        self._kind = self._get("model", "")

    def _get(self, key: str, default: Any) -> Any:
        if type(value := self._metadata.get(_PREFIX + key, default)) is not type(default):
            raise ValueError(f"{_PREFIX}{key} must be a {type(default).__name__}, got {str(value)[:60]}")
        return value

    def _list(self, key: str, kind: Any, least: int = 0) -> list[Any]:
        if (values := self._get(key, [])) and not (isinstance(values[0], kind) and len(values) >= least):
            raise ValueError(
                f"it is damaged: {_PREFIX}{key} has {len(values)} items such as {values[0]!r:.60}"
            )
        return values

    def _known(self, tokens: list[int]) -> list[int]:
        return [*dict.fromkeys(token for token in tokens if 0 <= token < self._size)]

    def named(self, name: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._kind == "llama" else {}
        return next(iter(self._known([self._get(f"{name}_token_id", usual.get(name, -1))])), None)

    @property
    def suppressed(self) -> list[int]:
        return self._known(self._list("suppress_tokens", int))

    @property
    def ends(self) -> list[int]:
        # Where answers end with <|return|>, <|end|> only ends a thought. As plain text, </s> is HTML.
        texts = _ENDS - {"<|end|>"} if "<|return|>" in self._ids else _ENDS
        found = sorted(self._ids[text] for text in texts & self._ids.keys())
        if "</s>" in self._ids and self._types[self._ids["</s>"]] == TokenType.CONTROL:
            found.append(self._ids["</s>"])
        named = [token for token in map(self.named, ("eos", "eot", "eom")) if token is not None]
        return self._known([*named, *self._list("eos_token_ids", int), *found])

    def _merges(self) -> list[tuple[str, str]]:
        if self._kind != "llama":
            pairs = [(merge[:1], *merge[1:].partition(" ")) for merge in self._list("merges", str)]
            if not pairs:
                raise ValueError(f"it lacks {_PREFIX}merges")
            merges = [(first + left, right) for first, left, _, right in pairs]
            return [pair for pair in merges if self._ids.keys() >= {*pair, "".join(pair)}]
        # SentencePiece joins the neighbours that make the token with the best score.
        scores = self._list("scores", int | float, len(self.tokens)) or [0] * len(self.tokens)
        return [
            (text[:cut], text[cut:])
            for text, _ in sorted(self._ids.items(), key=lambda item: -scores[item[1]])
            for cut in range(min(len(text), 1024) - 1, 0, -1)
            if text[:cut] in self._ids and text[cut:] in self._ids
        ]

    def _of_bytes(self, pre: str, is_like_llama_3: bool) -> Any:
        patterns = next((own for names, own in _SPLITS.items() if pre in names.split()), None)
        if not pre:
            raise ValueError(
                f"it lacks {_PREFIX}pre, which says how to cut a text into words; convert it again"
            )
        if not patterns:
            raise ValueError(f"its {_PREFIX}pre is {pre[:60]}, which Ferrule does not know")
        result = tokenizers.Tokenizer(
            tokenizers.models.BPE(self._ids, self._merges(), ignore_merges=is_like_llama_3)
        )
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        result.pre_tokenizer = pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        result.decoder = decoders.ByteLevel()
        if self._get("normalizer.nfc", False):
            result.normalizer = normalizers.NFC()
        return result

    def _of_characters(self) -> Any:
        name, leads = self._name("unknown"), self._get("add_space_prefix", self._kind == "llama")
        result = tokenizers.Tokenizer(
            tokenizers.models.BPE(self._ids, self._merges(), unk_token=name, byte_fallback=True)
        )
        result.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend(_SPACE)] * leads, normalizers.Replace(" ", _SPACE)]
        )
        steps = decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
        result.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * leads])
        return result

    def _added(self) -> list[Any]:
        """Those that are found in a text before anything else is done to it."""
        # Phi-3's take the white space after them, which no key says.
        strips = any(name in str(self._metadata.get("general.name")).lower() for name in ("phi-3", "phi3"))
        specials = {*self.ends, *map(self.named, ("bos", "padding", "unknown"))}
        return [
            tokenizers.AddedToken(
                text,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                normalized=False,
                special=token in specials or kind != TokenType.USER_DEFINED,
            )
            for token, (text, kind) in enumerate(zip(self.tokens, self._types, strict=False))
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
            or (text in _ENDS and token in specials)
        ]

    def _name(self, name: str) -> str | None:
        token = self.named(name)
        return None if token is None or token >= len(self.tokens) else self.tokens[token]

    def tokenizer(self) -> Any:
        for key, neutral in _REFUSED.items():
            if self._get(key, neutral) != neutral:
                raise ValueError(f"it has {_PREFIX}{key}, which Ferrule cannot honour")
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise ValueError(f"{_PREFIX}model must be gpt2, llama or gemma4, got {self._kind[:60]}")
        pre, bos, eos = self._get("pre", ""), self._name("bos"), self._name("eos")
        is_like_llama_3 = pre in f"{_LIKE_LLAMA_3} {_LIKE_TEKKEN}".split()
        result = self._of_bytes(pre, is_like_llama_3) if self._kind == "gpt2" else self._of_characters()
        added = self._added()
        result.add_tokens(added)
        first = (
            [bos]
            if self._get("add_bos_token", self._kind == "llama" or is_like_llama_3) or self._kind == "gemma4"
            else []
        )
        last = [eos] * self._get("add_eos_token", False)
        if None in first + last:
            raise ValueError("it adds a token to each text, but does not say which")
        # By these names, since a token's own text could read as a part of the template.
        ids = {"first": first, "last": last}
        result.post_processor = processors.TemplateProcessing(
            "first $A last",
            "first $A last first $B last",
            [
                {"id": key, "tokens": own, "ids": [self._ids[str(text)] for text in own]}
                for key, own in ids.items()
            ],
        )
        templates = {
            key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": value
            for key, value in self._metadata.items()
            if key.startswith("tokenizer.chat_template") and isinstance(value, str)
        }
        # transformers would make an ordinary token that has such a name an added one.
        names = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
        contents = {token.content for token in added}
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=result,
            chat_template=templates if templates.keys() - {"default"} else templates.get("default"),
            clean_up_tokenization_spaces=False,
            **{f"{key}_token": self._name(own) for key, own in names.items() if self._name(own) in contents},
        )

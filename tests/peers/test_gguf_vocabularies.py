"""The vocabularies in llama.cpp's source, against the tokens that it expects and those that it gives."""

import random

import gguf
import llama_cpp
import pytest

from ferrule.models.loading import gguf_file
from ferrule.models.loading.gguf_tokenizer import Vocabulary

NAMES = "command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"
BETWEEN = "\n__ggml_vocab_test__\n"
PIECES = [
    *"aZ7.,/'-<>_\t\r",
    " ",
    " ",
    "   ",
    "\n",
    "\n",
    "\n" * 40,
    "12345",
    "the",
    "Word",
    "camelCase",
    "HTTP",
]
PIECES += [
    "'s",
    "'LL",
    "é",
    "e\u0301",
    "привет",
    "中文",
    "नमस्ते",
    "ไม่",
    "🦙",
    "\u00a0",
    "▁",
    "²",
    "</p>",
    "<b>",
]


def tokenizer_of(path):
    metadata, _ = gguf_file.read(path.name, path.with_name)
    return Vocabulary(metadata, len(metadata["tokenizer.ggml.tokens"])).tokenizer()


@pytest.mark.parametrize("name", NAMES.split())
def test_the_expected_tokens(llama_cpp_source, name):
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    texts, lines = (path.with_suffix(f".gguf.{end}").read_bytes().decode() for end in ("inp", "out"))
    tokenizer, texts = tokenizer_of(path), texts.removesuffix(BETWEEN).split(BETWEEN)
    assert len(texts) > 40
    for text, line in zip(texts, lines.splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == [*map(int, line.split())], text


def with_pre(source, pre, path):
    """Its source has no vocabulary of these families, so another stands in."""
    metadata, _ = gguf_file.read(source.name, source.with_name)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in (metadata | {"tokenizer.ggml.pre": pre}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    return path


@pytest.mark.parametrize(
    ("name", "pre"),
    [("gemma-4", None), ("qwen35", None), ("refact", None)]
    + [("llama-bpe", pre) for pre in ("lfm2", "dbrx", "gpt-4o", "granite-docling")],
)
def test_random_texts_get_its_tokens(llama_cpp_source, tmp_path, name, pre):
    path, rng = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf", random.Random(0)
    path = with_pre(path, pre, tmp_path / "m.gguf") if pre else path
    ours, theirs = tokenizer_of(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    texts = ["".join(rng.choices(PIECES, k=rng.randrange(1, 7))) for _ in range(3000)]
    texts += ["a" + "\n" * count + "b" for count in range(70)]
    differ = [text for text in texts if ours.encode(text) != theirs.tokenize(text.encode(), special=True)]
    assert not differ, (len(differ), sorted(differ, key=len)[:10])

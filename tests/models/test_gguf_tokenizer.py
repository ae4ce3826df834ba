"""Small vocabularies whose tokens can be read off. tests/peers has llama.cpp's own."""

import gguf
import pytest
from tokenizers.pre_tokenizers import ByteLevel

import ferrule
from ferrule import cli
from ferrule.models.loading.checkpoint import Checkpoint
from ferrule.models.loading.gguf_tokenizer import Vocabulary
from gguf_support import small_model, write_gguf

NORMAL, UNKNOWN, CONTROL, USER, BYTE = 1, 2, 3, 4, 6
BYTES = {
    "<｜begin｜>": CONTROL,
    "<|end_of_text|>": CONTROL,
    "<|eot_id|>": CONTROL,
    "<think>": USER,
    "</s>": NORMAL,
}
BYTES |= dict.fromkeys([*sorted(ByteLevel.alphabet()), "Ġa", "12", "34", "xyz"], NORMAL)
PIECES = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<|end|>": NORMAL}
PIECES |= {f"<0x{byte:02X}>": BYTE for byte in range(256)} | dict.fromkeys(
    ["▁", *"abc", "ab", "bc", "▁a"], NORMAL
)


def keys(words, **more):
    own = {"tokens": [*words], "token_type": [*words.values()]}
    if words is BYTES:
        own |= {"model": "gpt2", "merges": ["Ġ a", "3 4", "1 2"], "bos_token_id": 0, "eos_token_id": 1}
    else:
        own |= {"model": "llama", "scores": [{"ab": -3.0, "bc": -1.0, "▁a": -2.0}.get(w, 0.0) for w in words]}
    return {f"tokenizer.ggml.{key}": value for key, value in (own | more).items()}


def pieces(metadata, text):
    tokenizer = Vocabulary(metadata, 1000).tokenizer()
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text
    return " ".join(metadata["tokenizer.ggml.tokens"][token] for token in tokenizer.encode(text))


@pytest.mark.parametrize(
    ("more", "wanted"),
    [
        ({"pre": "llama-bpe"}, "<｜begin｜> xyz 12 3 4 Ġa"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "xyz 12 3 4 Ġa"),
        ({"pre": "gpt-2", "add_eos_token": True}, "x y z 12 34 Ġa <|end_of_text|>"),
        ({"pre": "qwen2"}, "x y z 1 2 3 4 Ġa"),
    ],
)
def test_the_file_says_how_words_are_cut(more, wanted):
    assert pieces(keys(BYTES, **more), "xyz1234 a") == wanted


def test_control_tokens_need_not_be_ascii():
    assert pieces(keys(BYTES, pre="deepseek-v3"), "<｜begin｜><think> a") == "<｜begin｜> <think> Ġa"
    tokenizer = Vocabulary(keys(BYTES, pre="qwen2"), 1000).tokenizer()
    assert len(tokenizer) == len(BYTES) and tokenizer.decode([0, 3], skip_special_tokens=True) == "<think>"


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes():
    assert pieces(keys(PIECES), " abcé") == "<s> ▁ ▁a bc <0xC3> <0xA9>"
    assert pieces(keys(PIECES, add_space_prefix=False), "ab<|end|>a") == "<s> ab <|end|> a"


def test_the_end_of_a_turn_is_known_by_its_text():
    assert Vocabulary(keys(BYTES), 1000).ends == [1, 2] and Vocabulary(keys(PIECES), 1000).ends == [2, 3]
    assert Vocabulary(keys(PIECES | {"<|return|>": CONTROL}), 1000).ends == [2, len(PIECES)]


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({}, "lacks tokenizer.ggml.pre"),
        ({"pre": "new"}, "pre is new, which Ferrule does not know"),
        ({"model": "t5"}, "must be gpt2, llama or gemma4, got t5"),
        ({"pre": "qwen2", "merges": []}, "lacks tokenizer.ggml.merges"),
        ({"pre": "qwen2", "remove_extra_whitespaces": True}, "cannot honour"),
        ({"pre": "llama3", "bos_token_id": 5000}, "does not say which"),
        ({"token_type": [1]}, "damaged"),
    ],
)
def test_a_tokenizer_that_would_be_a_guess_is_refused(more, words):
    with pytest.raises(ValueError, match=words):
        Vocabulary(keys(BYTES, **more), 1000).tokenizer()


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@pytest.mark.parametrize("metadata", [keys(BYTES, pre="llama-bpe"), keys(PIECES)])
def test_a_saved_or_exported_model_keeps_the_files_tokens(tmp_path, name, metadata):
    def add(writer):
        for key, value in (metadata | {"tokenizer.chat_template": "{{ bos_token }}abc"}).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    path, text = (
        write_gguf(tmp_path / "m.gguf", name, small_model(name, vocab_size=288), change=add),
        " abc1234 <|end|>a",
    )
    own = Checkpoint(path, {}).tokenizer()
    assert cli.main(["quantize", str(path), "--weights", "int8", "-o", str(tmp_path / "saved")]) in (0, None)
    other = Checkpoint(tmp_path / "saved", {}).tokenizer()
    assert (other.encode(text), other.chat_template) == (own.encode(text), "{{ bos_token }}abc")
    loaded = ferrule.from_pretrained(path)
    assert loaded.generation_config.eos_token_id == Vocabulary(metadata, 288).ends
    if name == "llama":
        ferrule.export(loaded, tmp_path / "exported")
        assert ferrule.load_model(tmp_path / "exported").tokenizer.encode(text).ids == own.encode(text)

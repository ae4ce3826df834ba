"""GGUF files, against the gguf package's reading of them. tests/peers has llama.cpp's own."""

import random
import struct

import gguf
import numpy
import pytest
import torch

import ferrule
from ferrule.models.weights.formats import OF_GGUF
from ferrule.models.weights.packed import packed_weights
from gguf_support import CONFIGS, small_model, take_values_from, write_gguf
from model_support import assert_logits, is_one_program, prompt


def relative(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def formats(model):
    return {weight.format for _, weight in packed_weights(model)}


@pytest.mark.parametrize("name", CONFIGS)
def test_each_architecture_in_float32_and_q4_0(name, tmp_path):
    stock, tokens = small_model(name), prompt(1, 20)
    positions = {"position_ids": torch.arange(20)[None] * 50, "attention_mask": torch.ones_like(tokens)}
    loaded = ferrule.from_pretrained(write_gguf(tmp_path / "F32.gguf", name, stock))
    assert type(loaded) is type(stock)
    assert_logits(loaded(tokens, **positions).logits, stock(tokens, **positions).logits)
    loaded = ferrule.from_pretrained(write_gguf(tmp_path / "Q4_0.gguf", name, stock, "Q4_0"))
    wanted = take_values_from(tmp_path / "Q4_0.gguf", stock).state_dict()
    torch.testing.assert_close(loaded.state_dict(), wanted, rtol=0, atol=2e-7)
    assert (
        formats(loaded) == {"gguf_int4_0_v1"} and relative(loaded(tokens).logits, stock(tokens).logits) < 0.1
    )
    assert "longrope" in name or is_one_program(loaded)  # which writes its frequencies at each call
    loaded.save_pretrained(tmp_path / "saved")
    saved = ferrule.from_pretrained(tmp_path / "saved")
    if "longrope" in name:  # under older transformers, its first call alone sets an attribute
        saved(tokens)
    assert torch.equal(saved(tokens).logits, loaded(tokens).logits)


@pytest.mark.parametrize(
    "kind",
    ["Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0", "MXFP4", "IQ4_XS", "IQ2_XXS", "TQ2_0", "F16", "BF16"],
)
def test_each_type(kind, tmp_path):
    def replace(writer):
        own, name = gguf.GGMLQuantizationType[kind], "blk.1.attn_k.weight"
        width, size = gguf.GGML_QUANT_SIZES[own]
        del writer.tensors[0][name]
        # No float16 made of these bytes is large or NaN.
        writer.add_tensor(
            name,
            numpy.random.default_rng(0).integers(0, 256, (128, 256 // width * size), numpy.uint8)
            & (0x7F if kind == "MXFP4" else 0x9F),
            raw_dtype=own,
        )

    stock = small_model("llama")
    path = write_gguf(tmp_path / "model.gguf", "llama", stock, change=replace)
    layer = ferrule.from_pretrained(tmp_path, gguf_file=path.name).model.layers[1].self_attn.k_proj
    held = (OF_GGUF | {"F16": "float16", "BF16": "bfloat16"}).get(kind, "int8")
    error = relative(layer.weight + 0, take_values_from(path, stock).model.layers[1].self_attn.k_proj.weight)
    assert formats(layer) == {held} and error <= (0.006 if held == "int8" else 0)


@pytest.mark.filterwarnings("ignore:accelerate. .* arbitrary tokens")
def test_other_weights_can_be_asked_for(tmp_path):
    stock = small_model("llama")
    half, small = (write_gguf(tmp_path / f"{kind}.gguf", "llama", stock, kind) for kind in ("F16", "Q4_0"))
    assert "rotated_int4_v1" in formats(ferrule.from_pretrained(half, "int4"))
    assert formats(ferrule.from_pretrained(small, "int4")) == {"gguf_int4_0_v1"}
    assert formats(ferrule.from_pretrained(small, "int8")) == {"rotated_int8_v1"}


@pytest.fixture(scope="module")
def stock():
    return small_model("llama")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda w: w.add_string("general.architecture", "rwkv7"), "architecture must be one of .* got rwkv7"),
        (lambda w: w.add_logit_scale(2.0), "llama.logit_scale, which Ferrule cannot honour"),
        (lambda w: w.add_rope_dimension_count(32), "rope.dimension_count must be 64, got 32"),
        (lambda w: w.add_block_count(1 << 30), "counts 1073741824 blocks"),
        (lambda w: w.add_head_count(0), "head_count must be"),
        (lambda w: w.add_feed_forward_length(1 << 23), r"makes blk.0.ffn_gate.weight \[8388608, 256\]"),
        (lambda w: w.add_uint16("split.count", 2), "one of 2 parts, so its name must"),
        (lambda w: w.tensors[0].pop("blk.1.ffn_up.weight"), "lacks blk.1.ffn_up.weight"),
        (
            lambda w: w.add_tensor("blk.0.extra", numpy.ones(4, "f")),
            "blk.0.extra, which Ferrule cannot honour",
        ),
        (
            lambda w: w.add_tensor("rope_freqs.weight", numpy.arange(32, dtype="f") + 1),
            "not Llama 3's scaling",
        ),
        (
            lambda w: w.add_tensor("x", numpy.ones((1, 292), "B"), raw_dtype=gguf.GGMLQuantizationType.Q8_K),
            "x is Q8_K, which the gguf package cannot unpack",
        ),
        (lambda w: w.add_tensor("rope_factors_long.weight", numpy.ones(32, "f")), "rope_factors_long"),
        (lambda w: w.add_sampling_mirostat(2), "general.sampling.mirostat must be 0"),
    ],
)
def test_what_cannot_be_honoured_is_named(stock, tmp_path, change, words):
    with pytest.raises(ValueError, match=f"model.gguf cannot be loaded, since .*{words}"):
        ferrule.from_pretrained(write_gguf(tmp_path / "model.gguf", "llama", stock, "Q4_0", change))


def test_a_truncated_damaged_or_newer_file_is_refused(stock, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "llama", stock, "Q4_0")
    whole, huge = path.read_bytes(), struct.pack("<Q", 1 << 60)
    for data, words in [
        (b"", "must be GGUF"),
        (b"version https://git-lfs", "must be GGUF"),
        *((whole[:size], "truncated") for size in (6, 30, 1000, len(whole) // 2, len(whole) - 40)),
        (whole.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "it has blk.0.ffn_up.weight 2 times"),
        (whole[:4] + b"\4" + whole[5:], "version must be 2 or 3, got 4"),
        (whole[:4] + b"\0\0\0\3" + whole[8:], "big-endian"),
        *(
            (whole[:at] + huge + whole[at + 8 :], f"counts 1152921504606846976 {what}")
            for at, what in ((8, "tensors"), (16, "keys"), (24, "bytes"))
        ),
    ]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=words):
            ferrule.from_pretrained(path)


def test_any_damage_to_the_header_loads_or_is_refused(stock, tmp_path):
    path, rng = write_gguf(tmp_path / "model.gguf", "llama", stock, "Q4_0"), random.Random(0)
    whole, refused = path.read_bytes(), 0
    for index in range(150):
        data, path = bytearray(whole), tmp_path / f"{index}.gguf"
        data[rng.randrange(1700)] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            ferrule.from_pretrained(path)
        except ValueError as error:
            refused += 1
            assert f"{index}.gguf cannot be loaded, since" in str(error)
    assert refused > 75


def test_a_file_in_several_parts(stock, tmp_path):
    whole = ferrule.from_pretrained(write_gguf(tmp_path / "whole.gguf", "llama", stock, "Q8_0"))
    write_gguf(tmp_path / "m.gguf", "llama", stock, "Q8_0", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("m-*"))
    for loaded in (ferrule.from_pretrained(second), ferrule.from_pretrained(tmp_path, gguf_file=first.name)):
        torch.testing.assert_close(loaded.state_dict(), whole.state_dict(), rtol=0, atol=0)
    third.unlink()
    with pytest.raises(FileNotFoundError, match=third.name):
        ferrule.from_pretrained(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(ValueError, match="parts are not all of one model"):
        ferrule.from_pretrained(first)


def test_ollamas_gemma3_has_a_vision_tower_and_no_rotary_keys(tmp_path):
    def as_ollama(writer):
        for key in ("rope.freq_base", "attention.layer_norm_rms_epsilon"):
            del writer.kv_data[0][f"gemma3.{key}"]
        writer.add_uint32("gemma3.vision.block_count", 1)
        writer.add_tensor("v.blk.0.attn_q.weight", numpy.ones((4, 4), "f"))

    rope = CONFIGS["gemma3"]().rope_parameters
    rope["full_attention"] |= {"rope_type": "linear", "factor": 8.0}
    stock, tokens = small_model("gemma3", rope_parameters=rope), prompt(1, 40)
    loaded = ferrule.from_pretrained(write_gguf(tmp_path / "blob", "gemma3", stock, change=as_ollama))
    assert_logits(loaded(tokens).logits, stock(tokens).logits)


def test_the_files_sampling_is_the_default(stock, tmp_path):
    def add(writer):
        writer.add_sampling_temp(0.6), writer.add_sampling_top_k(20), writer.add_sampling_penalty_repeat(1.1)

    ferrule.from_pretrained(write_gguf(tmp_path / "m.gguf", "llama", stock, change=add)).save_pretrained(
        tmp_path / "saved"
    )
    own = ferrule.from_pretrained(tmp_path / "saved").generation_config
    assert (own.do_sample, own.temperature, own.top_k, own.repetition_penalty) == (True, 0.6, 20, 1.1)

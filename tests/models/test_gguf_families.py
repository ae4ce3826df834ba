"""GGUF files of hybrids and mixtures. tests/peers has those of llama.cpp's own converter."""

import gguf
import numpy
import pytest
import torch

import ferrule
from ferrule.models.weights.packed import packed_weights
from gguf_families import FAMILIES, metadata, small_model, write_gguf
from model_support import assert_logits, assert_same_generation, is_one_program, prompt


def formats(model):
    return {weight.format for _, weight in packed_weights(model)}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_each_family_in_float32_and_q8_0(name, tmp_path):
    stock, tokens = small_model(name), prompt(1, 20)
    loaded = ferrule.from_pretrained(write_gguf(tmp_path / "F32.gguf", name, stock))
    assert type(loaded) is type(stock) or "from a hybrid" in name
    assert_logits(loaded(tokens).logits, stock(tokens).logits)
    assert_same_generation(stock, loaded, tokens, eos_token_id=None, max_new_tokens=3)
    exact, loaded = loaded, ferrule.from_pretrained(write_gguf(tmp_path / "Q8_0.gguf", name, stock, "Q8_0"))
    torch.testing.assert_close(loaded.state_dict(), exact.state_dict(), rtol=0, atol=0.005)
    assert formats(loaded) - {"float32"} == {"gguf_int8_0_v1"}
    loaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(ferrule.from_pretrained(tmp_path / "saved")(tokens).logits, loaded(tokens).logits)


def test_gpt_osss_experts_keep_their_four_bits(tmp_path):
    stock, kind = small_model("gpt-oss", intermediate_size=64), gguf.GGMLQuantizationType.MXFP4
    loaded = ferrule.from_pretrained(write_gguf(tmp_path / "m.gguf", "gpt-oss", stock, "MXFP4"))
    got, original = (model.model.layers[1].mlp.experts for model in (loaded, stock))
    assert formats(got) == {"gguf_mxfp4_v1"}
    for name in ("gate_up_proj", "down_proj"):
        wanted = gguf.dequantize(gguf.quantize(getattr(original, name).mT.contiguous().numpy(), kind), kind)
        assert torch.equal(getattr(got, name) + 0, torch.from_numpy(wanted).mT)


def test_heads_that_share_a_block_keep_its_values(tmp_path):
    stock, tokens, kind = small_model("qwen35"), prompt(1, 20), gguf.GGMLQuantizationType.Q4_K
    blocks = numpy.random.default_rng(0).integers(0, 256, (64, 144), numpy.uint8)
    blocks[:, :4] = numpy.array([1e-4, 8e-4], "float16").view("uint8")
    key, values = "blk.0.ssm_out.weight", torch.from_numpy(gguf.dequantize(blocks, kind))
    loaded, wanted = (
        ferrule.from_pretrained(write_gguf(tmp_path / f"{index}.gguf", "qwen35", stock, more={key: own}))
        for index, own in enumerate([(blocks, kind), values])
    )
    assert "gguf_int4_k_v1" in formats(loaded)
    torch.testing.assert_close(loaded.state_dict(), wanted.state_dict(), rtol=0, atol=1e-7)
    loaded(tokens)
    got, exact = loaded(tokens).logits, wanted(tokens).logits
    assert (got - exact).norm() < 0.05 * exact.norm() and is_one_program(loaded)


@pytest.mark.parametrize(
    ("name", "keys", "idle"),
    [
        ("gemma4", {}, "blk.2.attn_k.weight"),
        (
            "qwen35",
            {
                "block_count": 4,
                "nextn_predict_layers": 1,
                "attention.recurrent_layers": None,
                "full_attention_interval": 2,
            },
            "blk.3.nextn.eh_proj.weight",
        ),
    ],
)
def test_weights_on_which_no_result_depends_are_passed_over(tmp_path, name, keys, idle):
    stock, tokens = small_model(name), prompt(1, 20)
    path = write_gguf(tmp_path / "m.gguf", name, stock, keys=keys, more={idle: torch.ones(32, 64)})
    assert_logits(ferrule.from_pretrained(path)(tokens).logits, stock(tokens).logits)


@pytest.mark.parametrize(
    ("name", "keys", "more", "words"),
    [
        ("qwen35", {"prism.hadamard.version": 1}, {}, "prism.hadamard.version, which Ferrule cannot honour"),
        ("qwen35", {"rope.dimension_sections": [3, 2, 2, 1]}, {}, "must end with 0"),
        ("qwen35", {"rope.dimension_count": 64}, {}, "dimension_count must be even and at most 32"),
        ("qwen35", {"attention.recurrent_layers": [True]}, {}, "a bool for each of 3 blocks"),
        ("qwen35", {"ssm.group_count": 3}, {}, "time_step_rank must be a multiple of 3"),
        ("qwen35", {}, {"blk.0.ssm_a": torch.ones(8)}, "ssm_a must be negative"),
        ("qwen35", {}, {"blk.0.ssm_beta_alpha.weight": torch.ones(8, 64)}, r"makes .* \[16, 64\]"),
        ("qwen35", {}, {"blk.0.ssm_beta.weight": torch.ones(8, 64)}, "lacks blk.0.ssm_alpha.weight"),
        ("qwen35moe", {"expert_weights_scale": 2.0}, {}, "expert_weights_scale, which"),
        ("qwen35moe", {}, {"blk.0.ffn_down_exps.scale": torch.ones(4)}, "ffn_down_exps.scale, which"),
        ("gemma4", {"attention.sliding_window_pattern": [False, True] * 2}, {}, "end with a false"),
        ("gemma4", {"feed_forward_length": [96, 96, 96, 192]}, {}, "must be 96 or 192"),
        ("gemma4", {"attention.causal": False}, {}, "causal must be True"),
        ("gemma4", {}, {"rope_freqs.weight": torch.full((16,), 2.0)}, "not those of proportional rope"),
        ("gemma4", {}, {"rope_freqs.weight": None}, "not those of proportional rope"),
        ("gemma4 with experts", {}, {"blk.3.attn_v.weight": torch.ones(32, 64)}, "attn_v.weight, which"),
        ("granitehybrid", {"attention.head_count_kv": [1, 2, 0]}, {}, "one size for all blocks"),
        ("granitehybrid", {"rope.dimension_count": 8}, {}, "dimension_count must be 16"),
        ("lfm2", {"attention.sliding_window": 4}, {}, "sliding_window, which"),
        ("lfm2moe", {"expert_gating_func": 1}, {}, "expert_gating_func must be 2"),
        ("gpt-oss", {"attention.sliding_window_pattern": 3}, {}, "sliding_window_pattern, which"),
        ("gpt-oss", {}, {"blk.1.ffn_up_exps.bias": None}, "lacks blk.1.ffn_up_exps.bias"),
        ("gpt-oss", {"expert_used_count": 5}, {}, "uses 5 of its 4 experts"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, name, keys, more, words):
    path = write_gguf(tmp_path / "model.gguf", name, small_model(name), keys=keys, more=more)
    with pytest.raises(ValueError, match=f"model.gguf cannot be loaded, since .*{words}"):
        ferrule.from_pretrained(path)


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4", "granitehybrid with experts", "lfm2moe", "gpt-oss"])
def test_a_key_of_another_kind_is_refused(tmp_path, name):
    stock = small_model(name)
    for index, key in enumerate(metadata(stock, name.split()[0])):
        with pytest.raises(ValueError, match="cannot be loaded, since"):
            ferrule.from_pretrained(write_gguf(tmp_path / f"{index}.gguf", name, stock, keys={key: ["a"]}))

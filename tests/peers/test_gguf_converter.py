"""GGUF files that llama.cpp's own converter wrote from small random models."""

import gguf
import pytest
import torch

import ferrule
import gguf_families
import gguf_support
from ferrule.models.weights.packed import packed_weights
from ferrule_bench import llama_cpp_peer
from ferrule_bench.llama_cpp_converter import converting, publish
from gguf_families import FAMILIES, small_model
from model_support import assert_logits, prompt


@pytest.fixture(scope="module")
def converter(llama_cpp_source):
    with converting(llama_cpp_source) as convert:
        yield convert


def by_llama_cpp(folder, stock, kind, tokens):
    return llama_cpp_peer.Context(llama_cpp_peer.Model(stock, folder, kind), "float32", False).logits(
        tokens[0]
    )


def relative(got, wanted):
    return ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median()


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("name", [*FAMILIES, *gguf_support.CONFIGS])
def test_each_architecture_gives_the_originals_logits(converter, tmp_path, name, fuses):
    stock, tokens = (small_model if name in FAMILIES else gguf_support.small_model)(name), prompt(1, 40)
    options = ["--fuse-qkv", *["--fuse-gate-up-exps"] * (name == "qwen35moe")] * fuses
    path = converter(publish(stock, tmp_path), *options)
    assert gguf.GGUFReader(path).fields["general.architecture"].contents() == name.split()[0]
    got = ferrule.from_pretrained(path)(tokens).logits
    assert_logits(got, stock(tokens).logits)
    if name in FAMILIES and not fuses:
        assert relative(got[0], by_llama_cpp(tmp_path, stock, "F32", tokens)) < 0.005


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_that_llama_cpp_rounded_is_as_near_the_original_as_there(converter, tmp_path, name):
    wide = {"hidden_size": 256, "initializer_range": 0.04} | (
        {"mamba_n_heads": 32} if "hybrid" in name else {}
    )
    stock, tokens = small_model(name, **wide), prompt(1, 40)
    converter(publish(stock, tmp_path))
    theirs, wanted = by_llama_cpp(tmp_path, stock, "Q5_K_M", tokens), stock(tokens).logits[0]
    loaded = ferrule.from_pretrained(tmp_path / "Q5_K_M.gguf")
    assert relative(loaded(tokens).logits[0], wanted) < 1.3 * relative(theirs, wanted)
    assert "int8" not in {weight.format for _, weight in packed_weights(loaded)}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_other_tests_files_have_the_converters_tensors(converter, tmp_path, name):
    stock = small_model(name)
    theirs = gguf.GGUFReader(converter(publish(stock, tmp_path))).tensors
    drafts = f"blk.{stock.config.num_hidden_layers}."
    wanted = {own.name: torch.tensor(own.data) for own in theirs if not own.name.startswith(drafts)}
    torch.testing.assert_close(gguf_families.tensors(stock, name.split()[0]), wanted)


def test_gpt_osss_experts_keep_their_four_bits(converter, tmp_path):
    stock, tokens = small_model("gpt-oss"), prompt(1, 40)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def in_mxfp4(tensors, config):
        config["quantization_config"] = {"quant_method": "mxfp4"}
        for key, weight in stock.named_parameters():
            if weight.ndim == 3:
                codes = torch.randint(16, weight.mT.shape).unflatten(-1, (-1, 32))
                scales = torch.randint(120, 123, codes.shape[:-1])
                weight.mT.copy_(
                    (torch.cat([levels, -levels])[codes] * 2.0 ** (scales[..., None] - 127)).flatten(-2)
                )
                del tensors[key]
                tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
                tensors[f"{key}_scales"] = scales.byte()

    loaded = ferrule.from_pretrained(converter(publish(stock, tmp_path, in_mxfp4)))
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert {weight.format for _, weight in packed_weights(loaded) if weight.data.ndim == 4} == {
        "gguf_mxfp4_v1"
    }
    assert relative(loaded(tokens).logits, stock(tokens).logits) < 0.03

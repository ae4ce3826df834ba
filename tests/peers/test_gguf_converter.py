"""GGUF files that llama.cpp's own converter wrote from small random models."""

import json
import subprocess
import sys

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import ferrule
import gguf_families
import gguf_support
from ferrule.models.weights.packed import packed_weights
from ferrule_bench import llama_cpp_peer
from gguf_families import FAMILIES, small_model
from model_support import assert_logits, prompt

# In a process of its own, since it brings its own gguf package. The models have no tokenizer.
CONVERTER = """
import json, sys, traceback
sys.path[:0] = sys.argv[1], sys.argv[1] + "/gguf-py"
import convert_hf_to_gguf as script

def without_words(model):
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])

def find(*args, original=script.get_model_class, **options):
    kind = original(*args, **options)
    kind.set_vocab = without_words
    return kind

script.get_model_class, answers, sys.stdout = find, sys.stdout, sys.stderr
for line in sys.stdin:
    sys.argv[1:], failure = json.loads(line), None
    try:
        script.main()
    except BaseException:
        failure = traceback.format_exc()
    print(json.dumps(failure), file=answers, flush=True)
"""


@pytest.fixture(scope="module")
def converter(llama_cpp_source):
    command, pipe = [sys.executable, "-c", CONVERTER, llama_cpp_source], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def convert(folder, *options):
            path = folder / "F32.gguf"
            arguments = [str(folder), "--outfile", str(path), "--outtype", "f32", *options]
            print(json.dumps(arguments), file=process.stdin, flush=True)
            assert not (failure := json.loads(process.stdout.readline())), failure
            return path

        yield convert


def publish(stock, folder, change=lambda tensors, config: None):
    """With what the converter expects of a published checkpoint."""
    stock.save_pretrained(folder)
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["attention" if "full" in own else "mamba" for own in config["layer_types"]]
    if config["model_type"].startswith(
        "qwen3_5"
    ):  # a block that drafts, here a copy of the one with attention
        config["mtp_num_hidden_layers"], size = 1, config["hidden_size"]
        block = {key: own for key, own in tensors.items() if ".layers.1." in key}
        tensors |= {
            "mtp.layers.0." + key.partition(".layers.1.")[2]: own.clone() for key, own in block.items()
        }
        tensors |= {
            f"mtp.{key}.weight": torch.ones(size)
            for key in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        tensors["mtp.fc.weight"] = torch.ones(size, 2 * size)
    change(tensors, config)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    words = {"model": {"vocab": [*range(config["vocab_size"])]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(words))
    return folder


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

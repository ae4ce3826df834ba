"""GPTQ, AWQ and compressed-tensors, laid out here from their descriptions. tests/peers uses their own packers."""

import json

import pytest
import safetensors.torch
import torch
import transformers as hf

import ferrule
from ferrule.models.weights.packed import packed_weights
from model_support import SIZES, is_one_program, prompt, stock_model


def words(levels):
    """Eight of the last dimension to an int32, lowest first."""
    return (levels.unflatten(-1, (-1, 8)).long() << 4 * torch.arange(8)).sum(-1).int().contiguous()


def gptq(levels, zeros, scales, groups, less=0x11111111):
    return {
        "qweight": words(levels).T,
        "qzeros": words(zeros.T) - less,
        "scales": scales.T,
        "g_idx": groups.int(),
    }


def awq(levels, zeros, scales, groups):
    levels, zeros = (
        words(t.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)) for t in (levels, zeros)
    )
    return {"qweight": levels, "qzeros": zeros, "scales": scales.T}


def compressed(levels, zeros, scales, groups):
    tensors = {
        "weight_packed": words(levels),
        "weight_scale": scales,
        "weight_shape": torch.tensor(levels.shape),
    }
    return tensors | {"weight_zero_point": words(zeros.T).T, "weight_g_idx": groups.int()}


GROUP = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "symmetric": False}}
METHODS = {
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}),
    "gptq_v2": (
        lambda *args: gptq(*args, 0),
        {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"},
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "version": "GEMM"}),
    "compressed": (
        compressed,
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": GROUP}},
    ),
}


def write(folder, stock, method, size, shuffled=False, config=None, change=bool, zero_points=(0, 16)):
    """Gives the float model that has the checkpoint's values."""
    stock.save_pretrained(folder / "float")
    floats, tensors, (lay_out, own) = (
        safetensors.torch.load_file(folder / "float/model.safetensors"),
        {},
        METHODS[method],
    )
    flips = isinstance(stock, hf.GPT2LMHeadModel)
    for name, weight in floats.items():
        if weight.ndim != 2 or not any(part in name for part in ("proj", "c_", "experts")):
            tensors[name] = weight.clone()
            continue
        outputs, inputs = (weight.T if flips else weight).shape
        groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // (size or inputs)
        shape = outputs, int(groups.max()) + 1
        levels, zeros, scales = (
            torch.randint(16, (outputs, inputs)),
            torch.randint(*zero_points, shape),
            (torch.rand(shape) / 100).half(),
        )
        values = (levels - zeros[:, groups]) * scales.float()[:, groups]
        floats[name] = (values.T if flips else values).contiguous()
        tensors |= {
            name.replace("weight", part): t.contiguous()
            for part, t in lay_out(levels, zeros, scales, groups).items()
        }
    change(tensors)
    (
        safetensors.torch.save_file(tensors, folder / "model.safetensors"),
        safetensors.torch.save_file(floats, folder / "float/model.safetensors"),
    )
    fields = json.loads((folder / "float/config.json").read_text()) | {
        "quantization_config": own | (config or {})
    }
    (folder / "config.json").write_text(json.dumps(fields))
    return type(stock).from_pretrained(folder / "float")


def check(folder, wanted, format):
    loaded, tokens = ferrule.from_pretrained(folder), prompt(2)
    torch.testing.assert_close(loaded.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    assert {weight.format for _, weight in packed_weights(loaded)} == {"float32", format}
    got, logits = loaded(tokens).logits, wanted(tokens).logits
    assert (got - logits).norm() < 0.03 * logits.norm() and is_one_program(loaded)
    loaded.save_pretrained(folder / "saved")
    assert torch.equal(ferrule.from_pretrained(folder / "saved")(tokens).logits, got)


def wide(name="llama"):
    return stock_model(name, hidden_size=128, intermediate_size=256)


@pytest.mark.parametrize(
    ("size", "format"),
    [(64, "affine_int4_g32_v1"), (128, "affine_int4_g128_v1"), (None, "affine_int4_g128_v1")],
)
@pytest.mark.parametrize("method", METHODS)
def test_the_values_stay_as_they_are_in_4_bits(tmp_path, method, size, format):
    check(tmp_path, write(tmp_path, wide("qwen2"), method, size), format)


@pytest.mark.parametrize("method", ["gptq", "compressed"])
def test_groups_out_of_order(tmp_path, method):
    check(tmp_path, write(tmp_path, wide(), method, 32, shuffled=True), "affine_int4_g32_v1")


@pytest.mark.parametrize("name", ["experts", "gpt2"])
def test_experts_and_transposed_layers(tmp_path, name):
    config = hf.MixtralConfig(**SIZES | {"intermediate_size": 96}, num_local_experts=3)
    stock = stock_model(name) if name == "gpt2" else hf.AutoModelForCausalLM.from_config(config)
    check(tmp_path, write(tmp_path, stock, "gptq", 32), "affine_int4_g32_v1")


@pytest.mark.parametrize(
    ("method", "config", "zero_points"),
    [
        ("gptq_v2", {"checkpoint_format": "gptq", "sym": True}, (8, 9)),
        ("gptq", {"checkpoint_format": "gptq_v2", "sym": True}, (8, 9)),
        ("gptq", {"meta": None, "sym": False}, (9, 10)),
        ("gptq", {"meta": None}, (1, 16)),
    ],
)
def test_gptqs_zero_points_are_read_as_they_were_meant(tmp_path, method, config, zero_points):
    wanted = write(tmp_path, wide(), method, 32, config=config, zero_points=zero_points)
    torch.testing.assert_close(
        ferrule.from_pretrained(tmp_path).state_dict(), wanted.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("weights", [None, "int4"])
def test_groups_that_32_does_not_divide_keep_their_values_in_floats(tmp_path, weights):
    wanted = write(tmp_path, wide(), "awq", 16).model.layers.state_dict()
    got = ferrule.from_pretrained(tmp_path, weights).model.layers.state_dict()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_a_method_that_only_the_text_config_names(tmp_path):
    text = SIZES | {"hidden_size": 128, "intermediate_size": 256, "model_type": "llama"}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlavaConfig(text_config=text, vision_config=vision | {"image_size": 32}, image_token_id=0)
    wanted = write(tmp_path, hf.LlavaForConditionalGeneration(config), "awq", 32)
    fields = json.loads((tmp_path / "config.json").read_text())
    fields["text_config"]["quantization_config"] = fields.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(fields))
    ferrule.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    got = ferrule.from_pretrained(tmp_path / "saved").state_dict()
    torch.testing.assert_close(got, wanted.state_dict(), rtol=0, atol=0)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("method", "config", "change", "message"),
    [
        ("gptq", {"bits": 3}, None, "bits must be 4, got 3"),
        ("gptq", {"checkpoint_format": "marlin"}, None, "checkpoint_format must be .* got marlin"),
        ("gptq", {"quant_method": "bitsandbytes"}, None, "quant_method must be .* got bitsandbytes"),
        ("gptq", {"meta": None}, None, "has a zero point of 0"),
        ("gptq", {"meta": {"quantizer": ["gptqmodel:99.0.0"]}}, None, "has a zero point of 0"),
        ("awq", {}, lambda t: t.update({f"{UP}.weight": torch.ones(2)}), "has both"),
        ("awq", {"version": "gemv"}, None, "version must be 'gemm', got gemv"),
        ("compressed", {"format": "int-quantized"}, None, "format must be 'pack-quantized'"),
        (
            "compressed",
            {"config_groups": {"0": GROUP | {"input_activations": {"num_bits": 8}}}},
            None,
            "input_activations must be absent",
        ),
        ("compressed", {}, lambda t: t.pop(f"{UP}.weight_zero_point"), "weight_zero_point is missing"),
        ("gptq", {}, lambda t: t.pop(f"{UP}.scales"), "up_proj.scales is missing"),
        ("gptq", {}, lambda t: t[f"{UP}.g_idx"].add_(1), "g_idx must be from 0 to 3, got 1 to 4"),
        (
            "awq",
            {},
            lambda t: t.update({f"{UP}.qzeros": torch.ones(2, 2).int()}),
            r"qzeros must be torch.int32 \[4, 32\]",
        ),
        (
            "awq",
            {},
            lambda t: t.update({f"{UP}.lora_A": torch.ones(2)}),
            "lora_A, which Ferrule cannot honour",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, method, config, change, message):
    write(tmp_path, wide(), method, 32, config=config, change=change or bool)
    with pytest.raises(ValueError, match=f"cannot be loaded, since .*{message}"):
        ferrule.from_pretrained(tmp_path)

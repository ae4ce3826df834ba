"""FP8 checkpoints, against the values that were stored."""

import copy
import itertools

import pytest
import safetensors.torch
import torch
import transformers as hf

import ferrule
from ferrule.models.weights.packed import packed_weights
from model_support import assert_logits, newest_transformers, prompt, stock_model

BY_ROW = {"weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"0": BY_ROW},
}
UP = "model.layers.0.mlp.up_proj.weight"


def saved(folder, config, end, block, change=lambda tensors: None):
    """Gives the model that it stands for."""
    stock, stored = stock_model(hidden_size=64, intermediate_size=96), {}
    for name, weight in stock.named_parameters():
        if name.endswith("_proj.weight"):
            starts = [range(0, n, size) for n, size in zip(weight.shape, block, strict=True)]
            levels, scales = (
                (100 * torch.randn_like(weight)).clamp(-448, 448),
                torch.rand(*map(len, starts)) / 1000,
            )
            stored |= {name: levels.to(torch.float8_e4m3fn), name + end: scales}
            weight.data = stored[name].float()
            for (i, row), (j, column) in itertools.product(*map(enumerate, starts)):
                weight.data[row : row + block[0], column : column + block[1]] *= scales[i, j]
    (own := copy.deepcopy(stock)).config.quantization_config = config
    own.save_pretrained(folder)
    change(tensors := safetensors.torch.load_file(folder / "model.safetensors") | stored)
    safetensors.torch.save_file({k: t.clone() for k, t in tensors.items()}, folder / "model.safetensors")
    return stock


@pytest.mark.parametrize(
    ("config", "end", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [40, 48]}, "_scale_inv", (40, 48)),
        ({"quant_method": "fp8"}, "_scale", (999, 999)),
        ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 999)),
        (COMPRESSED, "_scale", (1, 999)),
    ],
)
def test_each_kind_of_scale(tmp_path, config, end, block):
    stock = saved(
        tmp_path, config, end, block, lambda t: t.update({UP.replace("weight", "input_scale"): torch.ones(1)})
    )
    torch.testing.assert_close(
        ferrule.from_pretrained(tmp_path).state_dict(), stock.state_dict(), rtol=0, atol=0
    )
    assert "rotated_int8_v1" in {
        w.format for _, w in packed_weights(ferrule.from_pretrained(tmp_path, "int8"))
    }


@newest_transformers
def test_transformers_reads_the_same_values(tmp_path):
    saved(tmp_path, {"quant_method": "fp8", "weight_block_size": [16, 32]}, "_scale_inv", (16, 32))
    options = {"quantization_config": hf.FineGrainedFP8Config(dequantize=True), "dtype": torch.float32}
    theirs, tokens = hf.AutoModelForCausalLM.from_pretrained(tmp_path, **options), prompt(2)
    assert_logits(ferrule.from_pretrained(tmp_path)(tokens).logits, theirs(tokens).logits)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(f"{UP}_scale"), "must have one tensor of scales, got 0"),
        (
            lambda tensors: tensors.update({f"{UP}_scale": torch.ones(3, 2)}),
            r"its blocks, got torch.float32 \[3, 2\]",
        ),
        (
            lambda tensors: tensors.update({f"{UP}_zero_point": torch.ones(96, 1)}),
            "_zero_point, which that layer",
        ),
    ],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, change, words):
    saved(tmp_path, COMPRESSED, "_scale", (1, 999), change)
    with pytest.raises(ValueError, match=words):
        ferrule.from_pretrained(tmp_path)

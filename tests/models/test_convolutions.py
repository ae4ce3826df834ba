"""What people do to a model whose convolutions are packed."""

import copy
import pickle
import random

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import ferrule
from exported import call, without_torch
from model_support import is_one_program, newest_transformers
from programs import assert_agree, both
from support import raises


def small():
    return nn.Sequential(
        nn.Conv2d(3, 20, (3, 2), padding=1), nn.ReLU(), nn.Flatten(2), nn.Conv1d(20, 5, 3, 2)
    )


def resnet():
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2], num_labels=40)
    return hf.ResNetForImageClassification(config).eval().requires_grad_(False)


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def test_weights_keep_their_values_and_can_be_loaded():
    (stock, fast), other, x = both(small()), small(), torch.randn(2, 3, 6, 7)
    assert "1 PackedConv2d of float32, 1 PackedConv1d of float32" in ferrule.describe(fast)
    torch.testing.assert_close(dict(fast.state_dict()), dict(stock.state_dict()), rtol=0, atol=0)
    assert_agree(stock, fast, x)
    with raises("exclude"):
        fast[0].weight.mul_(2)
    fast.load_state_dict(other.state_dict())
    for own in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_agree(other, own, x)
        assert is_one_program(own)


def test_gradients_and_autocast_are_pytorchs():
    (stock, fast), x = both(small()), torch.randn(2, 3, 6, 7, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(model(x).square().sum(), x) for model in (fast, stock)))
    torch.testing.assert_close(
        *(torch.func.jvp(model, (x.detach(),), (x.detach(),)) for model in (fast, stock))
    )
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(*(transform(model)(x.detach()[:1]) for model in (fast, stock)))
    with torch.autocast("cpu"), torch.no_grad():
        torch.testing.assert_close(fast(x), stock(x))


def test_an_adapter_is_added_afterwards():
    models, x = both(small()), torch.randn(2, 3, 6, 7)
    config = peft.LoraConfig(r=2, target_modules=["0", "3"], init_lora_weights=False)
    before = models[0](x)
    stock, fast = ((torch.manual_seed(0), peft.get_peft_model(model, config))[1] for model in models)
    with torch.no_grad():
        assert_agree(stock, pickle.loads(pickle.dumps(fast)), x)
        assert_agree(stock, fast, x)
        assert error(stock(x), before) > 0.01


def test_a_layer_that_is_changed_afterwards():
    def wrapped(x, weight, bias):
        return functional.conv2d(functional.pad(x, (1, 1, 1, 1), "circular"), weight, bias)

    changes = [
        ("stride", (2, 1)),
        ("dilation", 2),
        ("padding", "valid"),
        ("padding_mode", "reflect"),
        ("_conv_forward", wrapped),
    ]
    stock, fast = both(small())
    for name, value in changes:
        assert_agree(stock, fast, torch.randn(2, 3, 9, 9))
        for model in (stock, fast):
            setattr(model[0], name, value)
        assert_agree(stock, fast, torch.randn(2, 3, 9, 9))


def test_a_weight_with_channels_last_gives_such_results():
    stock, fast = both(small()[:2].to(memory_format=torch.channels_last))
    x = torch.randn(2, 3, 6, 7)
    torch.testing.assert_close(fast(x), stock(x), check_stride=True)
    assert is_one_program(fast)


@pytest.mark.parametrize("shape", [(2, 4, 6, 7), (2, 3, 0, 7), (6, 7)])
def test_a_bad_image_raises(shape):
    _, fast = both(small())
    with pytest.raises(RuntimeError):
        fast(torch.randn(shape))


@pytest.mark.parametrize("weights", ["int8", "int4", "bfloat16"])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_rounded_and_saved(tmp_path, weights, is_calibrated):
    stock, x = resnet(), torch.randn(2, 3, 33, 40)
    options = {"calibration": torch.randn(4, 3, 32, 32)} if is_calibrated and weights != "bfloat16" else {}
    fast = ferrule.accelerate(copy.deepcopy(stock), weights, exclude=["classifier"], **options)
    got = fast(x).logits
    assert f"PackedConv2d of {weights.replace('4', '8')}" in ferrule.describe(fast) and is_one_program(fast)
    assert fast.resnet.embedder.embedder.convolution.format == "float32"  # it takes the pixels
    assert 0 < error(got, stock(x).logits) < 0.03
    fast.save_pretrained(tmp_path)
    assert torch.equal(ferrule.from_pretrained(tmp_path)(x).logits, got)


def test_a_float_checkpoint_is_packed_as_it_loads(tmp_path):
    stock, x = resnet(), torch.randn(2, 3, 33, 40)
    stock.save_pretrained(tmp_path)
    fast = ferrule.from_pretrained(tmp_path)
    torch.testing.assert_close(fast(x).logits, stock(x).logits, rtol=1e-4, atol=1e-4)
    assert "PackedConv2d" in ferrule.describe(fast)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_raw_signals_far_from_zero_are_not_rounded_away(is_calibrated):
    stock, x = (
        nn.Sequential(nn.Conv1d(32, 32, 5), nn.BatchNorm1d(32, momentum=None)),
        torch.randn(4, 32, 50) + 300,
    )
    stock(x)
    fast = ferrule.accelerate(copy.deepcopy(stock.eval()), "int8", calibration=x if is_calibrated else None)
    assert error(fast(x), stock(x)) < 0.05


def test_torch_export_and_compile():
    (stock, fast), x = both(small()), torch.randn(2, 3, 6, 7)
    assert_agree(stock, torch.export.export(fast, (x,)).module(), x)
    assert_agree(stock, torch.compile(fast, backend="aot_eager", fullgraph=True), x)
    assert_agree(stock, torch.compile(stock, backend="ferrule"), x)


def test_exported_for_images_of_any_size(tmp_path):
    stock = resnet()
    examples = [{"pixel_values": torch.randn(shape)} for shape in ((2, 3, 32, 32), (3, 3, 40, 48))]
    ferrule.export(copy.deepcopy(stock), tmp_path, examples)
    images = [torch.randn(shape) for shape in ((1, 3, 57, 31), (4, 3, 64, 64))]
    for x, got in zip(
        images, without_torch(tmp_path, *(call("__call__", pixel_values=x) for x in images)), strict=True
    ):
        torch.testing.assert_close(torch.from_numpy(got["logits"]), stock(x).logits, rtol=1e-4, atol=1e-4)


def small_detr():
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("ffn_dim", 40))
    }
    return hf.DetrForObjectDetection(
        hf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, init_std=0.2, **sizes)
    )


def small_wav2vec2():
    convolutions = {
        "conv_dim": [16, 24],
        "conv_stride": [5, 2],
        "conv_kernel": [10, 3],
        "num_conv_pos_embeddings": 8,
    }
    sizes = {
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_conv_pos_embedding_groups": 4,
    }
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**convolutions, **sizes))


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (small_detr, [(2, 3, 40, 33), (2, 3, 40, 33), (1, 3, 24, 50)]),
        pytest.param(small_wav2vec2, [(2, 300), (1, 777)], marks=newest_transformers),
    ],
)
def test_wholly_in_c(build, shapes):
    stock, fast = both(build())
    for shape in shapes:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x).logits, stock(x).logits, rtol=1e-4, atol=1e-4)
        assert is_one_program(fast)


@pytest.mark.parametrize("seed", range(12))
def test_3_by_3_kernels_over_many_channels(tier, seed):
    """These take Winograd's products, and so round otherwise than their windows do."""
    pick = random.Random(seed).choice
    channels, outputs, padding = pick([32, 80, 144]), pick([32, 50, 130]), pick([0, 1, 2])
    x, weight = (
        torch.randn(pick([2, 3]), pick([9, 10, 31]), pick([9, 16]), channels),
        torch.randn(outputs, 3, 3, channels),
    )
    packed, epilogue = (
        ferrule.ops.pack_weight(weight.flatten(1)),
        pick(["relu(x0 + x1)", "relu(x1 + x0 * 1)"]),
    )

    def stock(x):
        return torch.conv2d(x.double().movedim(3, 1), weight.double().movedim(3, 1), padding=padding).movedim(
            1, 3
        )

    def ours(x, residual):
        sides = [[3, 3], [1, 1], [padding] * 2, [padding] * 2, [1, 1]]
        return ferrule.ops.convolution(x, packed, outputs, *sides, epilogue, [], [residual])

    residual = torch.randn(stock(x).shape)
    got = ours(x, residual)
    torch.testing.assert_close(got, (stock(x) + residual).relu().float(), rtol=0, atol=2e-4)
    assert torch.equal(got[1:2], ours(x[1:2], residual[1:2]))
    x[0, 4, 4, 0], x[0, 0, 8, 3] = torch.inf, torch.nan
    spoiled = ours(x, residual)
    torch.testing.assert_close(
        spoiled, (stock(x) + residual).relu().float(), rtol=0, atol=5e-4, equal_nan=True
    )
    assert not torch.equal(spoiled[1], got[1])

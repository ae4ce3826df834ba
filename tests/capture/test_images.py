"""Convolutions and the layers around them, as programs, against PyTorch in float64."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import ferrule
from model_support import is_one_program
from programs import Function, assert_agree, both, seeds

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "error:Ferrule")


def layer(name, axes):
    return getattr(nn, f"{name}{axes}d")


def each(rng, axes, *choices):
    return tuple(rng.choice(choices) for _ in range(axes))


def convolution(rng, axes, inputs, outputs):
    groups = rng.choice([1, 1, 1, *(n for n in (2, inputs) if inputs % n == outputs % n == 0)])
    kernel, stride, dilation = (each(rng, axes, *own) for own in ((1, 2, 3, 5), (1, 1, 2), (1, 1, 2)))
    options = {"dilation": dilation, "groups": groups, "bias": rng.random() < 0.7}
    if rng.random() < 0.2:
        options |= {"padding": each(rng, axes, 0, 1), "output_padding": [rng.randrange(n) for n in stride]}
        return layer("ConvTranspose", axes)(inputs, outputs, kernel, stride, **options)
    padding = rng.choice([each(rng, axes, 0, 1, 2)] * 3 + ["same", "valid"])
    options["padding_mode"] = rng.choice(["zeros"] * 6 + ["reflect", "replicate", "circular"])
    return layer("Conv", axes)(
        inputs, outputs, kernel, 1 if padding == "same" else stride, padding, **options
    )


def norm(rng, axes, channels):
    batch_norm = layer("BatchNorm", axes)(channels, affine=rng.random() < 0.8)
    groups = rng.choice([n for n in (1, 2, 3) if channels % n == 0])
    others = nn.GroupNorm(groups, channels, 0.1), layer("InstanceNorm", axes)(channels, 0.1), nn.Identity()
    return rng.choice([batch_norm] * 3 + [*others])


def activation(rng, channels):
    kinds = (
        nn.ReLU(True),
        nn.ReLU6(),
        nn.Hardswish(),
        nn.Hardsigmoid(),
        nn.SiLU(),
        nn.GELU(),
        nn.PReLU(channels),
    )
    return rng.choice([*kinds, nn.Hardtanh(-0.5, 0.25), nn.Identity()])


def resizing(rng, axes):
    kernel, size = each(rng, axes, 2, 3), each(rng, axes, 1, 3, 7, 12)
    window = {
        "stride": rng.choice([None, 1, 2]),
        "padding": rng.randrange(2),
        "ceil_mode": rng.random() < 0.5,
    }
    mode = rng.choice(["nearest", "nearest-exact", "area", *(["linear"], ["bilinear", "bicubic"])[axes - 1]])
    corners = rng.random() < 0.5 if "linear" in mode or "cubic" in mode else None
    sides = each(rng, 2 * axes, 0, 1, 2)
    return rng.choice(
        [
            layer("MaxPool", axes)(kernel, **window),
            layer("AvgPool", axes)(kernel, count_include_pad=rng.random() < 0.5, **window),
            layer("AdaptiveAvgPool", axes)(size),
            # In float64 another input may be the nearest, but not at these factors.
            nn.Upsample(
                size if corners is not None else None, None if corners is not None else 2, mode, corners
            ),
            layer("ZeroPad", axes)(sides),
            layer("ConstantPad", axes)(each(rng, 2 * axes, -1, 0, 2), 0.5),
            layer(rng.choice(["ReflectionPad", "ReplicationPad", "CircularPad"]), axes)(sides),
        ]
    )


def summed(self, x):
    y = self.main(x)
    y += self.shortcut(x)
    return self.last(y)


def joined(self, x):
    return torch.cat([self.main(x), x * self.gate(x)], 1)


def network(rng, axes, inputs):
    layers = []
    for _ in range(rng.randint(1, 3)):
        outputs = rng.choice([inputs, inputs, 2 * inputs, 6, 16, 35])

        def same_size(inputs=inputs, outputs=outputs):
            groups = rng.choice([1, inputs if inputs == outputs else 1])
            own = layer("Conv", axes)(inputs, outputs, rng.choice([1, 3]), padding="same", groups=groups)
            return nn.Sequential(own, norm(rng, axes, outputs))

        layers += [resizing(rng, axes)] * rng.randrange(2)
        if (kind := rng.random()) < 0.55:
            layers += [
                convolution(rng, axes, inputs, outputs),
                norm(rng, axes, outputs),
                activation(rng, outputs),
            ]
        elif kind < 0.85:
            shortcut = nn.Identity() if inputs == outputs else same_size()
            layers += [Function(summed, main=same_size(), shortcut=shortcut, last=activation(rng, outputs))]
        else:
            gate = nn.Sequential(
                layer("AdaptiveAvgPool", axes)(1), layer("Conv", axes)(inputs, inputs, 1), nn.Sigmoid()
            )
            layers += [Function(joined, main=same_size(), gate=gate)]
            outputs += inputs
        inputs = outputs
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5 if "var" in name else -1, 1.5)
    return model


@pytest.mark.parametrize("seed", seeds(40))
def test_random_networks(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    axes, channels = rng.choice([1, 2, 2]), rng.choice([1, 3, 8, 18])
    stock = network(rng, axes, channels)
    exclude = [name for name, _ in stock.named_children() if rng.random() < 0.3]
    fast, exact = ferrule.accelerate(copy.deepcopy(stock), exclude=exclude), copy.deepcopy(stock).double()
    for call in range(4):
        x = torch.randn(
            rng.choice([1, 2, 3]), channels, *each(rng, axes, *((19, 24, 37), (1, 4, 9))[call == 3])
        )
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.3 else x
        try:
            wanted = stock(x)
        except (RuntimeError, ValueError):
            with pytest.raises((RuntimeError, ValueError)):
                fast(x)
            continue
        got = fast(x)
        torch.testing.assert_close(got, exact(x.double()).float(), rtol=1e-4, atol=1e-4)
        assert [got.stride(d) == wanted.stride(d) or n == 1 for d, n in enumerate(got.shape)] == [
            True
        ] * got.ndim
        assert is_one_program(fast) or call == 3 or min(got.shape[2:]) < 3, ferrule.describe(fast)


def steps_of(fast):
    listing = ferrule.describe(fast, listing=True).partition("\n\n")[2]
    return [line for line in listing.splitlines() if "(" in line]


def test_a_residual_block_is_its_convolutions_and_one_trace_serves_every_size(tier):
    def block(inputs, **options):
        return nn.Sequential(nn.Conv2d(inputs, 32, 3, bias=False, **options), nn.BatchNorm2d(32))

    main = nn.Sequential(
        nn.ZeroPad2d((0, 2, 1, 1)),
        *block(8, stride=2),
        nn.ReLU6(),
        *block(32, padding=1, groups=32),
        nn.ReLU(),
        *block(32, padding=1),
    )
    stock, fast = both(
        Function(summed, main=main, shortcut=block(8, stride=2, padding=1), last=nn.ReLU(True))
    )
    assert_agree(stock, fast, torch.randn(2, 8, 12, 9))
    first = fast.forward.captured.latest
    assert_agree(stock, fast, torch.randn(3, 8, 7, 70))
    assert is_one_program(fast) and fast.forward.captured.latest is first
    steps = steps_of(fast)
    assert sum("convolution(" in step and "epilogue='x0'" not in step for step in steps) == 4
    assert not any("relu" in step or "minimum" in step for step in steps if "evaluate_" in step)
    assert sum("assign_" in step for step in steps) <= 3, steps  # only the input and the result change layout


def test_edited_statistics_and_weights_take_effect():
    stock, fast = both(
        nn.Sequential(nn.Conv2d(4, 4, 3, groups=2), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, groups=4))
    )
    for _ in range(3):
        assert_agree(stock, fast, torch.randn(2, 4, 8, 8))
        assert is_one_program(fast)
        for model in (stock, fast):
            for tensor in (model[0].weight, model[1].running_var, model[2].weight):
                tensor *= 1.5


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area"])
def test_the_nearest_input_is_pytorchs_at_every_size(mode):
    for inputs in range(1, 60):
        x = torch.arange(float(inputs)).view(1, 1, 1, -1)
        for outputs in range(1, 100):
            got = ferrule.ops.interpolate(x.mT, (1, outputs), mode.replace("-", "_")).mT
            assert torch.equal(got, functional.interpolate(x, (1, outputs), mode=mode)), (inputs, outputs)


@pytest.mark.parametrize(
    "options", [{"scale_factor": 1.5}, {"size": 3, "mode": "bilinear", "antialias": True}]
)
def test_other_interpolations_stay_in_pytorch(options):
    stock, fast = both(Function(lambda self, x: functional.interpolate(x * 2, **options) + 1))
    for size in (7, 10):
        assert_agree(stock, fast, torch.randn(2, 3, size, size))
    assert "1 interpolate" in ferrule.describe(fast)


def test_a_nan_reaches_what_it_reaches_in_pytorch(tier):
    stock, fast = both(
        nn.Sequential(
            nn.Conv2d(3, 20, 3), nn.ReLU6(), nn.Conv2d(20, 20, 3, groups=20), nn.ReLU(), nn.MaxPool2d(2)
        )
    )
    x = torch.randn(2, 3, 16, 16)
    assert_agree(stock, fast, x)
    x[0, 1, 3, 9] = torch.nan
    assert_agree(stock, fast, x)
    assert is_one_program(fast) and 0 < fast(x).isnan().float().mean() < 0.5


def test_group_norm_far_from_zero(tier):
    x = torch.randn(2, 3000, 6) + 1e5
    wanted = functional.group_norm(x.double().mT, 2).mT
    torch.testing.assert_close(ferrule.ops.group_norm(x, 2), wanted.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(dtype):
    layers = nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 24, 3, groups=24), nn.SiLU()
    stock, fast = both(
        nn.Sequential(*layers, nn.ConvTranspose2d(24, 8, 4, 2), nn.GroupNorm(2, 8), nn.PixelShuffle(2)).to(
            dtype
        )
    )
    x = torch.randn(2, 3, 12, 12, dtype=dtype)
    got, wanted = fast(x), stock.double()(x.double())
    assert is_one_program(fast) and got.dtype == dtype
    assert (got - wanted).norm() < 2 * torch.finfo(dtype).eps * wanted.norm()


def test_images_with_no_batch():
    stock, fast = both(
        nn.Sequential(
            nn.Conv2d(3, 8, 3),
            nn.Conv2d(8, 8, 3, groups=2),
            nn.MaxPool2d(2),
            nn.Flatten(1),
            nn.Conv1d(8, 4, 2),
            nn.GLU(0),
        )
    )
    for size in (12, 15):
        assert_agree(stock, fast, torch.randn(3, size, size))
        assert is_one_program(fast)


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(3, 8, 3), nn.Conv2d(3, 3, 3, groups=3), nn.MaxPool2d(2)], ids=str
)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("writes", [False, True])
def test_each_layout_of_an_image_gets_its_own_strides(layer, order, writes):
    def call(self, x):
        y = self.layer(x)
        if writes:
            y.flatten(1).mul_(2)  # which copies if the channels are last
        return y

    (stock, fast), image = both(Function(call, layer=layer)), torch.randn(8, 8, 3)
    first, second = image.permute(2, 0, 1)[None], image[None].permute(0, 3, 1, 2)
    for x in (first, second, first.contiguous(), torch.cat([second, second]), torch.randn(2, 3, 8, 8))[
        ::order
    ] * 2:
        got, wanted = fast(x), stock(x)
        torch.testing.assert_close(got, wanted)
        assert got.stride()[1:] == wanted.stride()[1:]


def test_groups_of_one_value_raise_no_alarm():
    stock, fast = both(nn.GroupNorm(4, 4))
    assert_agree(stock, fast, torch.randn(2, 4, 1, 1))

"""Checkpoints that other projects' own code wrote. `make bench` runs this in an environment that has them."""

import copy
import importlib
import importlib.util
import sys
import types

import compressed_tensors
import pytest
import torch
from compressed_tensors import quantization

import ferrule
from ferrule.models.weights.formats import OF_GGUF
from ferrule.models.weights.packed import packed_weights
from ferrule_bench import llama_cpp_peer
from gguf_support import CONFIGS, small_model, take_values_from, write_gguf
from model_support import prompt, stock_model

SIZE = 32


def assert_near(got, wanted, tolerance):
    assert (got - wanted).norm() < tolerance * wanted.norm()


def part_of(package, module):
    """Without the package's own start-up, which needs an older transformers."""
    if package not in sys.modules:
        path = importlib.util.find_spec(package).submodule_search_locations
        vars(sys.modules.setdefault(package, types.ModuleType(package)))["__path__"] = path
    return importlib.import_module(f"{package}.{module}")


def by_gptq(linear, groups, scales, zeros):
    kind = part_of("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear
    layer = kind(4, SIZE, linear.in_features, linear.out_features, linear.bias is not None)
    layer.pack(linear, scales, zeros, groups.int())
    return layer


def by_awq(linear, groups, scales, zeros):
    kind = part_of("awq", "modules.linear.gemm").WQLinear_GEMM
    return kind.from_linear(linear, 4, SIZE, False, scales.T.contiguous(), zeros.T.contiguous())


def assert_loads_as(folder, wanted):
    loaded, tokens = ferrule.from_pretrained(folder), prompt(2)
    torch.testing.assert_close(loaded.state_dict(), wanted.state_dict(), rtol=0, atol=1e-7)
    assert {weight.format for _, weight in packed_weights(loaded)} == {"float32", "affine_int4_g32_v1"}
    assert_near(loaded(tokens).logits, wanted(tokens).logits, 0.03)


def projections(model):
    return [(name, module) for name, module in model.named_modules() if name.endswith("_proj")]


def random_scales(linear):
    return (torch.rand(linear.out_features, linear.in_features // SIZE) / 100 + 0.01).half().float()


@pytest.mark.parametrize(
    ("method", "pack", "order"),
    [("gptq", by_gptq, torch.arange), ("gptq", by_gptq, torch.randperm), ("awq", by_awq, torch.arange)],
)
def test_gptq_and_awq(tmp_path, method, pack, order):
    wanted = stock_model(hidden_size=128, intermediate_size=256)
    packed = copy.deepcopy(wanted)
    for name, linear in projections(wanted):
        groups, scales = order(linear.in_features) // SIZE, random_scales(linear)
        zeros = torch.randint(1, 16, scales.shape).float()
        linear.weight.data = (torch.randint(16, linear.weight.shape) - zeros[:, groups]) * scales[:, groups]
        packed.set_submodule(name, pack(linear, groups, scales, zeros))
    packed.config.quantization_config = {"quant_method": method, "bits": 4, "group_size": SIZE}
    packed.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, wanted)


@pytest.mark.parametrize("symmetric", [True, False])
def test_compressed_tensors(tmp_path, symmetric):
    wanted = stock_model(hidden_size=128, intermediate_size=256)
    weights = {"num_bits": 4, "strategy": "group", "group_size": SIZE, "symmetric": symmetric}
    config = {"config_groups": {"0": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    quantization.apply_quantization_config(
        packed := copy.deepcopy(wanted), quantization.QuantizationConfig(**config)
    )
    for name, linear in projections(packed):
        linear.weight_scale.data = random_scales(linear)
        linear.weight_zero_point.random_(*((0, 1) if symmetric else (-8, 8)))
        wanted.get_submodule(name).weight.data = quantization.fake_quantize(
            linear.weight, linear.weight_scale, linear.weight_zero_point, linear.quantization_scheme.weights
        )
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(packed, "pack-quantized")
    compressor.compress_model(packed)
    packed.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_loads_as(tmp_path, wanted)


def by_llama_cpp(folder, stock, kind, tokens):
    return llama_cpp_peer.Context(llama_cpp_peer.Model(stock, folder, kind), "float32", False).logits(
        tokens[0]
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_each_architecture_gives_llama_cpps_logits(tmp_path, name):
    stock, tokens = small_model(name), prompt(1, 40)
    got = ferrule.from_pretrained(write_gguf(tmp_path / "F32.gguf", name, stock))(tokens).logits[0]
    assert_near(got, by_llama_cpp(tmp_path, stock, "F32", tokens), 0.005)


@pytest.mark.parametrize("name", ["llama", "qwen3moe"])
@pytest.mark.parametrize(
    "kind",
    ["Q4_0", "Q4_1", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0", "IQ4_NL", "IQ4_XS", "Q3_K_M", "F16", "BF16"],
)
def test_each_type_that_llama_cpps_quantiser_writes(tmp_path, name, kind):
    """Its own logits have 8-bit inputs too, so ours must be about as near the file's values.
    Every expert is used, since a rounding could change which are chosen."""
    stock, tokens = small_model(name, **{"num_experts_per_tok": 3} if "moe" in name else {}), prompt(1, 40)
    write_gguf(tmp_path / "F32.gguf", name, stock)
    theirs, path = by_llama_cpp(tmp_path, stock, kind, tokens), tmp_path / f"{kind}.gguf"
    loaded, exact = ferrule.from_pretrained(path), take_values_from(path, stock)(tokens).logits[0]
    errors = [(logits - exact).norm(dim=1).median() for logits in (loaded(tokens).logits[0], theirs)]
    assert errors[0] < 1.5 * errors[1]
    kept = {format for name, format in OF_GGUF.items() if kind.startswith(name)}
    assert kept <= {weight.format for _, weight in packed_weights(loaded)}

"""What each release promised, and what users stored with it. The record scripts wrote the folders."""

import copy
import json
import shutil

import pytest
import record
import safetensors.torch
import torch
import transformers

import ferrule
from ferrule import ops
from ferrule.models.weights.packed import packed_weights
from support import ROOT, ferrulec

# The changelog has the upgrade step for each.
REMOVED = {f"ferrule.ops.{name}" for name in ("attention_block", "mlp_block", "decoder_layers")}
FORMATS = ["rotated_int8_v1", "rotated_int4_v1", "affine_int4_g32_v1", "affine_int4_g128_v1"]
FORMATS += ["gguf_int4_0_v1", "gguf_int4_k_v1"]


@pytest.fixture(scope="module", params=["0.1.0", "0.2.0", "0.3.0"])
def release(request):
    return ROOT / "tests/releases" / request.param


@pytest.fixture(scope="module")
def promised(release):
    return json.loads((release / "interface.json").read_text())


@pytest.fixture(scope="module")
def expected(release):
    return torch.load(release / "expected.pt")


def test_schemas_are_unchanged(promised):
    assert set(promised["schemas"]) - set(record.schemas()) == set()


def test_the_runtime_exports_the_same_functions(promised):
    assert set(promised["c"]) - set(record.c_symbols()) == set()


def test_commands_take_the_same_flags(promised):
    now = record.flags()
    for command, flags in promised["flags"].items():
        for flag, choices in flags.items():
            assert set(choices) <= set(now[command][flag]) and (choices or not now[command][flag]), (
                command,
                flag,
            )


def test_functions_take_the_same_calls(promised):
    now = record.python_names()
    for name, old in promised["python"].items():
        if name in REMOVED:
            continue
        before, after = old["parameters"], now[name]["parameters"]
        positional = [p for p in before if p[1] != "KEYWORD_ONLY"]
        assert after[: len(positional)] == positional and all(p in after for p in before), name
        assert all(p[2] is not None or p[1].startswith("VAR") for p in after if p not in before), name
        assert set(old["members"]) <= set(now[name]["members"]), name


def test_manifests_still_compile(release, tmp_path):
    shutil.unpack_archive(release / "manifests.tar.gz", tmp_path, filter="data")
    for manifest in ("ops/ops.yaml", "tests/zoo/ops.yaml"):
        assert ferrulec(tmp_path / manifest, "--check").stderr == ""


@pytest.mark.parametrize("index", range(len(record.DTYPES)), ids=map(str, record.DTYPES))
def test_packed_weights(expected, index, tier):
    stored, dtype = expected["packed"], record.DTYPES[index]
    packed = stored["packed"][index]
    assert torch.equal(ferrule.ops.pack_weight(stored["weight"], dtype), packed)
    torch.testing.assert_close(ferrule.ops.linear(stored["x"], packed, 21), stored["results"][index])
    rows = ferrule.ops.embedding(torch.arange(21), packed, 21, 45, torch.float32)
    torch.testing.assert_close(rows, stored["weight"], rtol=2**-8, atol=0.02 * (dtype == torch.int8))


@pytest.mark.parametrize("format", FORMATS)
def test_a_named_format(format, tier):
    tensors = safetensors.torch.load_file(ROOT / "tests/releases/0.2.0/formats.safetensors")
    own = {name.partition(".")[2]: t for name, t in tensors.items() if name.startswith(format)}
    x, packed, named = own["x"], own["packed"], (format, own.get("input_scales"))
    rows = ops.quantized_embedding(torch.tensor([0, 16]), packed, 17, x.shape[1], *named, torch.float32)
    torch.testing.assert_close(rows, own["rows"], rtol=1e-6, atol=1e-6)
    error = {"rotated_int8_v1": 0.01, "rotated_int4_v1": 0.12}.get(format, 1e-6)
    assert (rows - own["exact"]).norm() < error * rows.norm()
    # An input may round to the next level on another tier.
    assert (ops.quantized_linear(x, packed, 17, *named) - own["result"]).norm() < 0.003 * own["result"].norm()
    if "blocks" in own:
        assert torch.equal(ops.pack_blocks(own["blocks"], format), packed)
    if "levels" in own:
        assert torch.equal(ops.pack_levels(own["levels"], own["scales"], own["minimums"], format), packed)


@pytest.mark.parametrize(
    ("name", "formats"),
    [("llama", FORMATS[1:2]), ("granitemoe", FORMATS[:1]), ("formats", ["int8", *FORMATS[2:]])],
)
def test_a_checkpoint_of_version_1(name, formats, tier):
    folder = ROOT / "tests/releases/checkpoint-1"
    wanted = safetensors.torch.load_file(folder / "expected.safetensors")
    wanted |= {
        f"formats.{k}": t for k, t in safetensors.torch.load_file(folder / "formats.safetensors").items()
    }
    model = ferrule.from_pretrained(folder / name)
    assert {weight.format for _, weight in packed_weights(model)} == set(formats)
    weights = torch.cat([weight.flatten()[::7] for weight in model.state_dict().values()])
    assert torch.equal(weights, wanted[f"{name}.weights"])
    logits = model(torch.arange(1, 9)[None]).logits
    assert (logits - wanted[f"{name}.logits"]).norm() < 0.05 * logits.norm()


THIRD = ROOT / "tests/releases/0.3.0"


@pytest.fixture(scope="module")
def of_folders():
    return safetensors.torch.load_file(THIRD / "folders.safetensors")


def test_a_checkpoint_with_checksums_and_the_wider_gguf_formats(of_folders, tier):
    model = ferrule.from_pretrained(THIRD / "checkpoint")
    names = "int5_0", "int5_1", "int5_k", "int6_k", "int8_0", "mxfp4"
    assert {weight.format for _, weight in packed_weights(model)} == {
        "float16",
        *(f"gguf_{n}_v1" for n in names),
    }
    weights = torch.cat([weight.flatten()[::7] for weight in model.state_dict().values()])
    assert torch.equal(weights, of_folders["weights"])
    logits = model(torch.arange(1, 9)[None]).logits
    assert (logits - of_folders["logits"]).norm() < 0.02 * logits.norm()  # inputs are rounded to 8 bits


def test_an_exported_hybrid(of_folders):
    assert (
        ferrule.load_model(THIRD / "exported").generate([*range(1, 9)], 12)
        == of_folders["generated"].tolist()
    )


def test_onnx_nodes(of_folders):
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.disable_telemetry_events()
    ferrule.onnx.register(options := onnxruntime.SessionOptions(), "builtin")
    (y,) = onnxruntime.InferenceSession(THIRD / "nodes.onnx", options).run(
        None, {"x": of_folders["x"].numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(y), of_folders["y"], rtol=1e-5, atol=1e-5)


def test_an_exported_program(release, expected):
    stored = expected["exported"]
    x, cache = (tensor.clone() for tensor in stored["inputs"])
    torch.testing.assert_close(torch.export.load(release / "block.pt2").module()(x, cache), stored["result"])
    torch.testing.assert_close(cache, stored["cache"])


@pytest.mark.parametrize("name", ["decoder", "decoder_functional"])
def test_an_exported_program_of_the_decoders_operators(name):
    folder = ROOT / "tests/releases/0.2.0"
    inputs, results, written = torch.load(folder / "decoder.pt").values()
    got = torch.export.load(folder / f"{name}.pt2").module()(*inputs)
    torch.testing.assert_close(got, results, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(inputs[6:], written, rtol=1e-4, atol=1e-4)


def assert_within_16_bit_inputs(model, tokens, stored):
    """A last bit of a norm sends one of these inputs to the next level, so no two runs need agree closely.
    Rounding is uniform within half a level of 1 / 32767 of the largest input. So a layer's relative error has
    a deviation of its inputs' crest factor / (32767 * sqrt(12)), and the layers' errors add up."""
    config = transformers.GPT2Config(**model.config.to_dict())
    exact, crests = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), []
    exact.load_state_dict(model.state_dict())
    for layer in exact.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            layer.register_forward_pre_hook(
                lambda _, x: crests.append((x[0].abs().amax(-1) / x[0].square().mean(-1).sqrt()).mean())
            )
    wanted = exact.double().eval()(tokens).logits
    for logits in (stored, model(tokens).logits):
        assert (logits - wanted).norm() / wanted.norm() < sum(crests) / (32767 * 12**0.5)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_pickled_model_and_its_cache(release, expected, name):
    model, cache = torch.load(release / f"{name}.pickle", weights_only=False).values()
    tokens, logits, generated = expected["models"][name].values()
    # Llama's cache is int8, whose rounding is no promise.
    tolerance = 0.02 * logits.abs().max() if name == "llama" else 1e-4
    refilled = copy.deepcopy(cache)  # it keeps the centre that the release gave its int8 keys
    refilled.crop(-cache.get_seq_length())
    again = model(tokens, cache=refilled).logits
    if (release.name, name) == ("0.1.0", "gpt2"):
        assert_within_16_bit_inputs(model, tokens, logits)
    else:
        torch.testing.assert_close(again, logits, rtol=0, atol=tolerance)
    assert torch.equal(model.generate(tokens, max_new_tokens=6, do_sample=False, pad_token_id=0), generated)
    stored, fresh = (model(generated[:, 7:8], cache=each).logits for each in (cache, refilled))
    torch.testing.assert_close(stored, fresh, rtol=0, atol=tolerance)
    assert "of int8" in ferrule.describe(model)

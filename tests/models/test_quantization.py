"""Models in the named formats."""

import copy
import importlib.resources
import io
import warnings

import pytest
import torch
import transformers as hf

import ferrule
from ferrule.models.weights.packed import held_bytes, packed_weights
from model_support import (
    GREEDY,
    is_one_program,
    left_padded,
    pair,
    prompt,
    stock_model,
    use_every_expert,
    with_operators,
)
from support import raises

each_size = pytest.mark.parametrize("weights", ["int8", "int4"])


def relative(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def formats(model):
    return {weight.format for _, weight in packed_weights(model)}


def stored(model):
    return [t for _, w in packed_weights(model) for t in (w.data, w.input_scales) if t is not None]


def same_bytes(first, second):
    return all(torch.equal(a, b) for a, b in zip(stored(first), stored(second), strict=True))


@pytest.mark.parametrize("name", ["llama", "llama with biases", "qwen3", "gemma2", "granitemoe", "gpt2"])
@each_size
def test_a_model_computes_what_its_rounded_weights_say(name, weights):
    """Tied and scaled embeddings, experts, transposed weights, and widths that 64 does not divide."""
    stock, (tokens, mask) = stock_model(name, initializer_range=0.1), left_padded()
    use_every_expert(stock)
    fast = ferrule.accelerate(copy.deepcopy(stock), weights)
    assert f"rotated_{weights}_v1" in formats(fast) and all(f.startswith("rotated") for f in formats(fast))
    originals, rounded = copy.deepcopy(stock.state_dict()), fast.state_dict()
    errors = [relative(rounded[key], weight) for key, weight in originals.items()]
    assert max(errors) < (0.012 if weights == "int8" else 0.13)
    stock.load_state_dict(rounded)
    got, wanted = (model(tokens, attention_mask=mask).logits[mask == 1] for model in (fast, stock))
    errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.max() < 0.05
    _, used = with_operators(fast.generate, tokens, attention_mask=mask, max_new_tokens=3, **GREEDY)
    assert is_one_program(fast) and "ferrule::project" in used


@each_size
def test_a_sequence_depends_on_neither_the_batch_nor_the_threads(weights, threads):
    fast, tokens = pair("granitemoe", {"weights": weights})[1], prompt(5, 30)
    together = fast(tokens).logits
    threads(1)
    assert torch.equal(fast(tokens[3:4]).logits[0], together[3])


@each_size
def test_conversion_gives_the_same_bytes_and_draws_no_random_number(weights, threads):
    stock = stock_model("granitemoe")
    state = torch.get_rng_state()
    first = ferrule.accelerate(copy.deepcopy(stock), weights)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(77), threads(1)
    assert same_bytes(first, ferrule.accelerate(stock.train(), weights))


def test_conversion_shows_its_progress(capsys):
    hf.logging.enable_progress_bar()
    pair(options={"weights": "int4"})
    assert "Rounding to int4: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(("width", "head_bits"), [(192, 8.5), (256, 6.5625)])
@pytest.mark.parametrize("tied", [True, False])
def test_int4_takes_no_more_bytes_than_q4_0(width, head_bits, tied):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 2048}
    stock, fast = pair(options={"weights": "int4"}, tie_word_embeddings=tied, **sizes)
    bits = [
        p.numel() * (32 if p.ndim == 1 else head_bits if p is stock.lm_head.weight else 4.5)
        for p in stock.parameters()
    ]
    assert 0.85 * sum(bits) / 8 < held_bytes(fast) - sum(b.nbytes for b in stock.buffers()) <= sum(bits) / 8


def test_int16_activations_keep_the_released_layout():
    stock, fast = pair(options={"weights": "int8", "activations": "int16"})
    assert formats(fast) == {"int8"}
    assert torch.equal(fast.lm_head.packed, ferrule.ops.pack_weight(stock.lm_head.weight, torch.int8))


@each_size
def test_a_nan_in_a_weight_or_an_input_reaches_the_logits(weights):
    stock = stock_model(tie_word_embeddings=False)
    stock.lm_head.weight[5, 3] = torch.inf
    fast, embedded = ferrule.accelerate(stock, weights), torch.randn(2, 4, 64)
    embedded[1, 0, 9] = torch.nan
    finite = fast(inputs_embeds=embedded).logits.isfinite()
    assert not finite[1].any() and torch.equal(finite[0], (torch.arange(97) != 5).expand(4, -1))


@each_size
def test_copies_and_states_lose_nothing(weights):
    (_, fast), tokens, file = pair("granitemoe", {"weights": weights}), prompt(), io.BytesIO()
    wanted = fast(tokens).logits
    torch.save(fast, file), file.seek(0)
    fast.load_state_dict(fast.state_dict())
    for model in (fast, copy.deepcopy(fast), torch.load(file, weights_only=False)):
        assert torch.equal(model(tokens).logits, wanted)


def outlying_inputs():
    return torch.randn(200, 256) * torch.where(torch.arange(256) % 50 == 0, 30, 1)


@pytest.mark.parametrize("as_batch", [lambda x: x, lambda x: (x,), lambda x: {"input": x}])
def test_the_users_batches_lower_the_error_on_inputs_like_them(as_batch):
    stock, x = torch.nn.Sequential(torch.nn.Linear(256, 128)), outlying_inputs()
    blind = ferrule.accelerate(copy.deepcopy(stock), "int4")
    batches = (as_batch(outlying_inputs()) for _ in range(2))
    calibrated = ferrule.accelerate(copy.deepcopy(stock), "int4", calibration=batches)
    assert relative(calibrated(x), stock(x)) < 0.6 * relative(blind(x), stock(x))


@pytest.fixture
def checkpoint(tmp_path):
    """With a tokenizer of single letters."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    stock_model(max_position_embeddings=300).save_pretrained(tmp_path)
    hf.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    return tmp_path


def test_by_default_it_reads_its_own_text(checkpoint):
    def converted(**options):
        return ferrule.accelerate(hf.AutoModelForCausalLM.from_pretrained(checkpoint), "int4", **options)

    text = importlib.resources.files("ferrule.models.weights").joinpath("calibration.txt").read_text("utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        default = converted()
    assert same_bytes(default, converted(calibration=text))
    assert not same_bytes(default, converted(calibration=["Another text altogether, which is quite short."]))
    for file in checkpoint.glob("tokenizer*"):
        file.unlink()
    with pytest.warns(UserWarning, match="calibrated on arbitrary tokens, for want of a tokenizer"):
        converted()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "weights must be None or one of .*'int4'; got 'int3'"),
        ({"kv_cache": "int4"}, "kv_cache must be None or one of"),
        ({"weights": "int4", "activations": "int16"}, "activations must be None or 'int8'; got 'int16'"),
        ({"activations": "int8"}, "with weights=None, activations must be None"),
        ({"calibration": [torch.ones(1, 3).long()]}, "calibration must be batches, for integer weights"),
        ({"weights": "int4", "calibration": 5}, "calibration must be batches.*got int"),
        ({"weights": "int4", "calibration": []}, "must have a batch that reaches a linear layer"),
        ({"weights": "int4", "calibration": ["text"]}, "batch 0 raised .*not loaded from a checkpoint"),
        (
            {"weights": "int4", "calibration": [torch.ones(1, 3).long(), torch.tensor([[97]])]},
            "batch 1 raised",
        ),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, message):
    stock, tokens = stock_model(), prompt()
    wanted = stock(tokens).logits
    with pytest.raises(ValueError, match=message):
        ferrule.accelerate(stock, **options)
    assert not packed_weights(stock) and torch.equal(stock(tokens).logits, wanted)


def test_a_model_is_calibrated_once():
    with raises("load it again to calibrate it", ValueError):
        ferrule.accelerate(pair(options={"weights": "int4"})[1], "int4", calibration=[prompt()])


def tabular(features, units, offsets):
    """An MLP with a scaler folded into its first layer, and raw rows for it."""
    model = torch.nn.Sequential(torch.nn.Linear(features, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64))
    model.requires_grad_(False)[0].weight.normal_(0, features**-0.5).div_(units)
    model[0].bias -= model[0].weight @ (offsets * units)
    return model, (torch.randn(200, features) + offsets) * units


@pytest.mark.parametrize(
    ("units", "offsets"),
    [
        (torch.logspace(-2, 2, 30), torch.zeros(30)),
        (torch.ones(30), torch.full((30,), 50.0)),
        (torch.logspace(-1, 3, 30), 200.0 * (torch.arange(30) == 2)),
    ],
    ids=["units", "offsets", "a year"],
)
@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize(
    ("weights", "activations", "limit"), [("int8", None, 0.03), ("int8", "int16", 0.03), ("int4", None, 0.12)]
)
def test_a_layer_that_rounding_would_ruin_stays_wider(
    weights, activations, limit, is_calibrated, units, offsets
):
    stock, x = tabular(30, units, offsets)
    options = {"activations": activations, "calibration": [x[:100]] if is_calibrated else None}
    fast = ferrule.accelerate(copy.deepcopy(stock), weights, **options)
    assert relative(fast(x[100:]), stock(x[100:])) < limit
    assert fast[2].packed.nbytes < stock[2].weight.nbytes / 3


def test_a_batch_norm_tells_how_far_raw_inputs_lie_from_zero():
    stock = torch.nn.Sequential(torch.nn.Linear(30, 64), torch.nn.BatchNorm1d(64, momentum=None))
    stock.requires_grad_(False)(x := torch.randn(200, 30) + 100)
    assert relative(ferrule.accelerate(copy.deepcopy(stock), "int8")(x), stock.eval()(x)) < 0.02


def test_weights_beyond_float16_stay_wider():
    stock, x = tabular(30, torch.full((30,), 1e-7), torch.zeros(30))
    assert relative(ferrule.accelerate(copy.deepcopy(stock), "float16")(x), stock(x)) < 1e-3


def test_excluded_and_widened_layers_stay_so_in_a_checkpoint(tmp_path):
    stock, tokens = stock_model("llama with biases"), prompt()
    layer, sizes = stock.model.layers[1], torch.logspace(-4, 4, 64)
    layer.post_attention_layernorm.weight *= sizes
    layer.mlp.up_proj.weight /= sizes
    layer.mlp.gate_proj.weight /= sizes
    fast = ferrule.accelerate(copy.deepcopy(stock), "int8", exclude=["lm_head", "layers.0.*.?_proj"])
    fast.save_pretrained(tmp_path)
    for model in (fast, ferrule.from_pretrained(tmp_path)):
        plain = {name for name, module in model.named_modules() if type(module) is torch.nn.Linear}
        assert plain == {"lm_head", *(f"model.layers.0.self_attn.{x}_proj" for x in "qkvo")}
        assert torch.equal(model.lm_head.weight, stock.lm_head.weight)
        assert model.model.layers[1].mlp.up_proj.packed.dtype == torch.float32
        assert relative(model(tokens).logits, stock(tokens).logits) < 0.08
    with raises("exclude must name modules of the model, but none is 'head'", ValueError):
        ferrule.accelerate(stock, "int8", exclude=["head"])


def with_other_column_sizes(name="llama"):
    """Each norm's channels grow as much as the columns that they meet shrink."""
    model = stock_model(name)
    for layer in model.model.layers:
        own, sizes = layer.self_attn, torch.logspace(-1, 1, 64)[torch.randperm(64)]
        layer.input_layernorm.weight *= sizes
        for linear in (own.q_proj, own.k_proj, own.v_proj):
            linear.weight /= sizes
    return model


@each_size
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_state_with_other_column_sizes_is_rounded_as_if_afresh(weights, is_nested):
    fast, other, tokens = (
        ferrule.accelerate(with_other_column_sizes(), weights),
        with_other_column_sizes(),
        prompt(8),
    )
    wanted = other(tokens).logits
    fast(tokens)
    holder, state = (torch.nn.Sequential(m) if is_nested else m for m in (fast, other))
    holder.load_state_dict(state.state_dict())
    afresh = ferrule.accelerate(other := copy.deepcopy(other), weights)
    assert relative(fast(tokens).logits, wanted) < 1.2 * relative(afresh(tokens).logits, wanted)
    assert is_one_program(fast) and held_bytes(fast) <= 1.02 * held_bytes(afresh)


@each_size
def test_a_plain_modules_new_state_gives_the_bytes_of_a_fresh_conversion(weights):
    first, second = (
        tabular(128, units, torch.zeros(128))[0]
        for units in (torch.logspace(-1, 1, 128), torch.logspace(1, -1, 128))
    )
    fast = ferrule.accelerate(first, weights)
    fast.load_state_dict(second.state_dict())
    assert same_bytes(fast, ferrule.accelerate(second, weights))


def test_a_nearby_state_keeps_the_users_calibration():
    stock = torch.nn.Sequential(torch.nn.Linear(256, 128)).requires_grad_(False)
    fast = ferrule.accelerate(copy.deepcopy(stock), "int4", calibration=[outlying_inputs()])
    scales, x = fast[0].input_scales.clone(), outlying_inputs()
    stock[0].weight *= 1.3
    fast.load_state_dict(stock.state_dict())
    assert torch.equal(fast[0].input_scales, scales) and relative(fast(x), stock(x)) < 0.08


def test_int4_loses_least_in_the_directions_that_calibration_showed():
    stock, directions = torch.nn.Linear(512, 64).requires_grad_(False), torch.randn(8, 512)
    fast = ferrule.accelerate(
        torch.nn.Sequential(copy.deepcopy(stock)), "int4", calibration=torch.randn(300, 8) @ directions
    )
    errors = fast[0].weight - stock.weight
    assert fast[0].format == "rotated_int4_v1"
    assert (errors @ directions.T).norm() < 0.5 * (errors @ torch.randn(512, 8)).norm()

"""A change to a packed weight takes effect or raises, and what was taken before `accelerate` stays true."""

import contextlib
import copy
import gc
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrize, prune

import ferrule
from ferrule.models.weights import aliases
from ferrule.models.weights.packed import packed_weights
from model_support import CONFIGS, assert_logits, is_one_program, pair, prompt, stock_model, with_operators
from support import needs_torchscript, raises

REFUSAL = "a packed weight cannot be changed"


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).requires_grad_(False)


@pytest.fixture
def models():
    """With an input, on which the fast one has run."""
    stock, x = layers(), torch.randn(3, 8)
    fast = ferrule.accelerate(copy.deepcopy(stock))
    fast(x), fast(x)
    return stock, fast, x


def assert_same(stock, fast, x, packed=2):
    for _ in range(3):
        got, used = with_operators(fast, x)
        torch.testing.assert_close(got, stock(x))
    assert len(packed_weights(fast)) == packed and ("ferrule::project" in used or not packed)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: [p.mul_(0.5) for p in model.parameters()],
        lambda model: [p.data.mul_(0.5) for p in model.parameters()],
        lambda model: [setattr(p, "data", torch.zeros(p.shape)) for p in model.parameters()],
        lambda model: torch._foreach_mul_(list(model.parameters()), 0.5),
        lambda model: nn.utils.vector_to_parameters(torch.zeros(212), model.parameters()),
        lambda model: model.state_dict(keep_vars=True)["0.weight"].zero_(),
        lambda model: model.get_parameter("0.weight").detach()[0].zero_(),
        lambda model: model[0].reset_parameters(),
        lambda model: model.state_dict()["0.weight"].apply_(abs),
    ],
)
def test_a_write_to_a_parameter_raises(change, models):
    with raises(REFUSAL):
        change(models[1])
    assert_same(*models)


def test_a_collective_cannot_write_a_parameter(models):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with raises(REFUSAL):
            torch.distributed.broadcast(models[1][0].weight, 0)
    finally:
        torch.distributed.destroy_process_group()


def test_an_optimizer_from_before_holds_the_packed_weights():
    model = layers().requires_grad_(True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(3, 8)).sum().backward()
    ferrule.accelerate(model)
    with raises(REFUSAL):
        optimizer.step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda state: [value.mul_(0.5) for value in state.values()],
        lambda state: state["0.weight"].__setitem__((slice(2), 3), 7),
        lambda state: state["2.weight"].T.data.chunk(2)[1].zero_(),
        lambda state: torch.neg(state["0.weight"], out=state["0.weight"]),
        lambda state: torch._foreach_add_(list(state.values()), 0.25),
        lambda state: state["0.weight"].double().zero_(),
    ],
)
def test_a_write_to_the_state_takes_effect(change, mode, models):
    with mode():
        change(models[0].state_dict()), change(models[1].state_dict())
    assert_same(*models)


def test_small_writes_to_rounded_weights_add_up():
    fast = ferrule.accelerate(nn.Sequential(nn.Linear(64, 64)), "int4")
    weight = fast.state_dict()["0.weight"]
    wanted = weight + 0.05
    for _ in range(50):
        weight += 0.001
    del weight
    assert (fast[0].weight - wanted).norm() < 0.13 * wanted.norm()


def test_a_state_follows_a_load_and_is_saved_as_plain_tensors(models, tmp_path):
    state, row, other, file = models[1].state_dict(), models[1][0].weight[1], layers(), io.BytesIO()
    models[1].load_state_dict(other.state_dict())
    assert torch.equal(row, other[0].weight[1])
    torch.save(state, file), file.seek(0)
    safetensors.torch.save_file(state, tmp_path / "state")
    for copied in (torch.load(file), safetensors.torch.load_file(tmp_path / "state"), copy.deepcopy(state)):
        assert {type(value) for value in copied.values()} == {torch.Tensor}
        torch.testing.assert_close(dict(copied), dict(other.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", "gpt2", "granitemoe"])
def test_functional_call_computes_with_the_given_weights(name):
    (stock, fast), other, tokens = pair(name), stock_model(name), prompt()
    fast(tokens)
    for given in (other, ferrule.accelerate(copy.deepcopy(other))):
        got = torch.func.functional_call(fast, dict(given.named_parameters()), (tokens,))
        assert_logits(got.logits, other(tokens).logits)
    assert_logits(fast(tokens).logits, stock(tokens).logits)
    assert is_one_program(fast)


def test_functional_call_around_a_compiled_model(models):
    (_, fast, x), other = models, layers()
    compiled = torch.compile(fast, backend="eager", fullgraph=True)
    compiled(x)
    given = {f"_orig_mod.{name}": value for name, value in other.named_parameters()}
    torch.testing.assert_close(torch.func.functional_call(compiled, given, (x,)), other(x))


def test_the_gradient_of_a_weight(models):
    stock, fast, x = models
    got, wanted = (torch.autograd.grad(m.requires_grad_(True)(x).sum(), m[0].weight) for m in (fast, stock))
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus()),
        lambda layer: layer.register_parameter("weight", nn.Parameter(torch.ones(16, 8), False)),
    ],
)
def test_a_weight_that_is_replaced_is_no_longer_packed(change, models):
    stock, fast, x = models
    try:
        change(fast[0])
    except RuntimeError as error:
        assert REFUSAL in str(error)
        return
    change(stock[0])
    for model in (fast, copy.deepcopy(fast), torch.export.export(fast, (x,)).module()):
        torch.testing.assert_close(model(x), stock(x))


def test_assigned_tensors_stay_shared(models):
    (_, fast, x), other = models, layers()
    with pytest.warns(UserWarning, match="no longer packed"):
        fast.load_state_dict(other.state_dict(), assign=True)
    other[0].weight.mul_(2)
    assert_same(other, fast, x, packed=0)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()
        self.weights = [self.layers[0].weight]

    def forward(self, x):
        return self.layers(x) + self.weights[0].sum()


def test_a_list_of_weights_from_before_follows_the_model():
    fast, other, x = ferrule.accelerate(Listed()), Listed(), torch.randn(3, 8)
    for model in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), fast):
        model.load_state_dict(other.state_dict())
        torch.testing.assert_close(model(x), other(x))
        assert len(packed_weights(model)) == 2
        with raises(REFUSAL):
            model.weights[0].zero_()


@pytest.mark.parametrize(
    "take", [lambda w: w[2], lambda w: w.data, lambda w: w.detach().T, lambda w: w.detach().numpy()]
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_weight_of_which_a_view_is_held_is_not_packed(take, is_frozen):
    stock, x = layers(), torch.randn(3, 8)
    fast = copy.deepcopy(stock)
    views = [take(model[0].weight) for model in (stock, fast)]
    if is_frozen:
        gc.freeze()
    with pytest.warns(UserWarning, match="67% of the weights, such as 0.weight, are not packed"):
        ferrule.accelerate(fast)(x)
    for view in views:
        view *= 3
    assert_same(stock, fast, x, packed=1)


def test_a_model_that_shares_the_config_is_found_after_the_heap_was_frozen():
    config = CONFIGS["llama"]()
    fast, other = hf.LlamaForCausalLM(config), hf.LlamaForCausalLM(config)
    gc.freeze()
    ferrule.accelerate(fast)
    assert other.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("kind", ["array", "arrays in a dict", "bytes", "mapped array"])
def test_a_weight_whose_array_is_held_is_not_packed(kind, tmp_path):
    np.save(tmp_path / "w.npy", np.ones(128, np.float32))
    held = np.load(tmp_path / "w.npy", "c" if kind == "mapped array" else None)
    held = bytearray(held) if kind == "bytes" else held
    stock, fast, x = layers(), layers(), torch.randn(3, 8)
    stock.load_state_dict(fast.state_dict())
    fast[0].weight = nn.Parameter(torch.from_numpy(np.frombuffer(held, np.float32)).view(16, 8), False)
    fast[2].weight = nn.Parameter(torch.from_numpy(fast[2].weight.numpy().copy()), False)  # nobody holds this
    held = {"layer": (held,)} if kind == "arrays in a dict" else held
    with pytest.warns(UserWarning, match="such as 0.weight, are not packed"):
        ferrule.accelerate(fast)(x)
    np.frombuffer(held["layer"][0] if kind == "arrays in a dict" else held, np.float32)[:] = 0.25
    stock[0].weight.fill_(0.25)
    assert_same(stock, fast, x, packed=1)


def test_a_weight_that_another_model_or_process_has_is_left_as_it_is():
    model, other, x = layers(), layers(), torch.randn(3, 8)
    other[0].weight, shared = model[0].weight, model[2].weight.share_memory_().data_ptr()
    wanted = other(x)
    with pytest.warns(UserWarning, match="100% of the weights"):
        ferrule.accelerate(model, "int4", exclude=["1"])
    assert torch.equal(other(x), wanted) and model[2].weight.data_ptr() == shared


def test_loading_searches_for_no_sharers(tmp_path, monkeypatch):
    stock_model().save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    for search in ("_sharing_with_arrays", "_in_other_modules"):
        monkeypatch.setattr(aliases, search, lambda *_: pytest.fail("it searched"))
    assert len(packed_weights(ferrule.accelerate(loaded))) == 16
    assert len(packed_weights(ferrule.from_pretrained(tmp_path))) == 16


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_stores_each_weight_once(strict):
    fast, x, file = ferrule.accelerate(nn.Sequential(nn.Linear(256, 256))), torch.randn(3, 256), io.BytesIO()
    program = torch.export.export(fast, (x,), strict=strict)
    torch.export.save(program, file), file.seek(0)
    assert len(file.getvalue()) < 1.2 * 4 * 256 * 256 and b"_rebuild\n" not in file.getvalue()
    for each in (torch.export.load(file), program.run_decompositions()):
        torch.testing.assert_close(each.module()(x), fast(x))


def test_an_exported_model_may_read_a_packed_weight():
    fast, x = ferrule.accelerate(layers()), torch.randn(3, 8)
    fast.register_forward_hook(lambda module, args, y: y + module[0].weight.sum())
    torch.testing.assert_close(torch.export.export(fast, (x,)).module()(x), fast(x))


@pytest.mark.parametrize("weights", [None, "int8"])
def test_an_exported_model_follows_a_load_or_raises(weights):
    fast, x = ferrule.accelerate(layers(), weights), torch.randn(3, 8)
    exported = torch.export.export(fast, (x,)).module()
    fast.load_state_dict((other := layers()).state_dict())
    torch.testing.assert_close(fast(x), other(x), rtol=0, atol=0.03)
    with raises("quantized_linear: weight must") if weights else contextlib.nullcontext():
        torch.testing.assert_close(exported(x), other(x))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused(models):
    with raises("use torch.export"):
        torch.jit.trace(*models[1:])


def test_weights_that_were_made_from_views_are_packed():
    model, (first, second) = layers(), torch.randn(8, 24).T.split([16, 8])
    model[0].weight, model[2].weight = nn.Parameter(first), nn.Parameter(second.reshape(4, 16))
    del first, second
    assert len(packed_weights(ferrule.accelerate(model))) == 2


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_config_from_before_still_rules_the_model(is_shared, tmp_path):
    config, tokens = CONFIGS["llama"](), prompt()
    fast, others = hf.LlamaForCausalLM(config), [hf.LlamaForCausalLM(config)] if is_shared else []
    stock = copy.deepcopy(fast).eval()
    ferrule.accelerate(fast)(tokens)
    config.num_hidden_layers = stock.config.num_hidden_layers = 1
    for model in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        got, used = with_operators(model, tokens)
        assert_logits(got.logits, stock(tokens).logits)
        assert "ferrule::attention" in used and is_one_program(model)
    fast.config.rms_norm_eps = 0.5
    fast.config.save_pretrained(tmp_path)
    assert (
        config.to_dict() == fast.config.to_dict()
        and hf.AutoConfig.from_pretrained(tmp_path).rms_norm_eps == 0.5
    )
    assert all(other.config._attn_implementation == "sdpa" for other in others)


def test_tying_weights_that_were_packed_apart_raises():
    fast = pair(tie_word_embeddings=False)[1]
    fast.tie_weights()
    fast.config.tie_word_embeddings = True
    with raises(REFUSAL):
        fast.tie_weights()


def test_a_layer_that_is_converted_alone_is_unpacked_with_its_ties():
    (stock, fast), x = pair(), torch.randn(2, 64, dtype=torch.float64)
    held = fast.lm_head.float().share_memory().weight
    assert fast.lm_head.packed.is_shared() and len(packed_weights(fast)) == 16
    torch.testing.assert_close(fast.lm_head.double()(x), stock.lm_head.double()(x))
    assert held is fast.model.embed_tokens.weight is fast.lm_head.weight and len(packed_weights(fast)) == 14
    assert torch.equal(fast.model.embed_tokens(torch.arange(97)), stock.lm_head.weight)


def test_a_model_that_was_assigned_the_state_can_be_converted(models):
    (stock, fast, x), other = models, layers()
    other.load_state_dict(fast.state_dict(), assign=True)
    other.double()[0].weight.mul_(1)
    torch.testing.assert_close(other(x.double()).float(), stock(x))
    assert type(other[0].weight) is nn.Parameter

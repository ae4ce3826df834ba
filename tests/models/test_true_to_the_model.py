"""Patches, attributes and layers that are not Llama's."""

import copy

import peft
import pytest
import torch
import transformers as hf
from transformers.models.llama import modeling_llama as llama

import ferrule
from architectures import small_model
from ferrule.models.weights.packed import held_bytes
from model_support import (
    assert_generates_as_programs,
    assert_logits,
    assert_same_generation,
    is_one_program,
    left_padded,
    pair,
    prompt,
    stock_model,
    with_operators,
)

pytestmark = pytest.mark.filterwarnings("error:Ferrule")


def halved(function):
    def patch(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    return patch


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *(
            (kind, "forward")
            for kind in (
                llama.LlamaMLP,
                llama.LlamaAttention,
                llama.LlamaRMSNorm,
                torch.nn.Linear,
                torch.nn.Embedding,
            )
        ),
        (llama, "apply_rotary_pos_emb"),
        (llama, "rotate_half"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_patch_is_honoured(owner, name, when, monkeypatch):
    (stock, fast), tokens = pair(), prompt()
    unpatched = fast(tokens).logits
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, halved(getattr(owner, name)))
        fast = ferrule.accelerate(copy.deepcopy(stock)) if when == "before" else fast
        for _ in range(2):
            assert_logits(fast(tokens).logits, stock(tokens).logits)
        assert not torch.allclose(unpatched, stock(tokens).logits, atol=0.01)
    assert_logits(fast(tokens).logits, unpatched)
    assert is_one_program(fast)


def test_a_module_is_traced_again_once_its_obstacle_has_gone(monkeypatch):
    fast, tokens = pair()[1], prompt()
    with monkeypatch.context() as patches:
        patches.setattr(llama.LlamaMLP, "forward", lambda self, x: x * x.sum().item())
        for _ in range(3):
            fast(tokens)
        assert "since its code depends on the values of its results, through item" in ferrule.describe(fast)
    fast(tokens)
    assert is_one_program(fast)


def test_layers_that_say_they_are_not_causal():
    (stock, fast), tokens = pair(), prompt()
    stock.set_attn_implementation("sdpa")
    causal = fast(tokens).logits
    for layer in (*stock.model.layers, *fast.model.layers):
        layer.self_attn.is_causal = False
    assert_logits(fast(tokens).logits, stock(tokens).logits)
    assert is_one_program(fast) and not torch.allclose(causal, stock(tokens).logits, atol=0.01)


def test_a_hook_on_one_layer_leaves_the_others_programs():
    (stock, fast), seen = pair(num_hidden_layers=3), []
    fast.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: seen.append(1))
    assert_same_generation(stock, fast, *left_padded())
    assert len(seen) == 12 and "2 x LlamaDecoderLayer: 1 program" in ferrule.describe(fast)
    assert "since a PackedLinear in it has a hook" in ferrule.describe(fast)


def test_a_hook_on_operators_copies_no_cache():
    fast, cache, addresses = pair()[1], hf.DynamicCache(), set()
    fast(prompt(), past_key_values=cache)

    def note(call):
        if call.name == "ferrule::attention":
            addresses.add(call.arguments["key"].data_ptr())

    with ferrule.add_hook(note):
        fast(prompt(1, 1), past_key_values=cache)
    assert is_one_program(fast) and addresses == {layer.keys.data_ptr() for layer in cache.layers}


def test_a_call_that_fails_midway_leaves_the_caches_length():
    (stock, fast), cache, tokens, calls = pair(), hf.DynamicCache(), prompt(), []
    fast(tokens[:, :7], past_key_values=cache)

    def stop(call):
        calls.append(call.name)
        if calls.count("ferrule::attention") == 2:
            raise KeyboardInterrupt

    with ferrule.add_hook(stop), pytest.raises(KeyboardInterrupt):
        fast(tokens[:, 7:], past_key_values=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [7, 7]
    assert_logits(fast(tokens[:, 7:], past_key_values=cache).logits, stock(tokens).logits[:, 7:])


@pytest.mark.parametrize(
    "name", ["causal-gemma3_text", "causal-granitemoe", "causal-gpt_oss", "causal-nemotron_h"]
)
@pytest.mark.filterwarnings("error:accelerate")
def test_scaled_embeddings_and_experts_become_int8(name):
    stock, tokens = small_model(name), prompt(2)
    fast = copy.deepcopy(ferrule.accelerate(copy.deepcopy(stock), "int8", activations="int16"))
    assert held_bytes(fast) < 0.37 * held_bytes(stock) and fast.num_parameters() == stock.num_parameters()
    stock.load_state_dict(fast.state_dict())
    torch.testing.assert_close(fast(tokens).logits, stock(tokens).logits, rtol=0, atol=5e-3)


def test_weights_that_cannot_be_packed_are_told():
    model = torch.nn.Sequential(
        torch.nn.ConvTranspose1d(8, 8, 3, bias=False), torch.nn.Linear(8, 8, bias=False)
    )
    with pytest.warns(match="75% of the weights could not be made int8"):
        ferrule.accelerate(model, "int8")
    assert "1 ConvTranspose1d, with 75.0% of the parameters" in ferrule.describe(model)


def test_the_gradient_of_the_inputs_through_experts():
    embedded = torch.randn(1, 5, 64, requires_grad=True)
    assert_logits(
        *(
            torch.autograd.grad(model(inputs_embeds=embedded).logits.sum(), embedded)
            for model in pair("granitemoe")
        )
    )


def test_only_the_adapters_in_use_are_run():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=["q_proj"])
    stock = peft.get_peft_model(stock_model(), config, "a0")
    for index in range(1, 20):
        stock.add_adapter(f"a{index}", copy.deepcopy(config))
    fast = ferrule.accelerate(copy.deepcopy(stock.eval()))
    assert_generates_as_programs(stock, fast, prompt(3), adapter_names=["a7", "a19", "a7"])
    assert ferrule.describe(fast, listing=True).count("lora_add_(") == 2 * 2


@pytest.mark.filterwarnings("ignore:Unsupported layer")
def test_adapters_of_parameters():
    config = peft.LoraConfig(
        init_lora_weights=False, target_modules=[], target_parameters=["experts.down_proj", "q_proj.weight"]
    )
    stock, tokens = peft.get_peft_model(stock_model("granitemoe"), config).eval(), prompt()
    fast = ferrule.accelerate(copy.deepcopy(stock))
    for _ in range(3):
        assert_logits(fast(tokens).logits, stock(tokens).logits)
    with pytest.raises(RuntimeError, match="must be loaded before"):
        peft.get_peft_model(pair("granitemoe")[1], config)


@pytest.mark.filterwarnings("ignore:torch.ao.quantization", "ignore:torch.quantize_per")
def test_describe_names_layers_that_pytorch_quantised():
    stock, tokens = torch.ao.quantization.quantize_dynamic(stock_model(), {torch.nn.Linear}), prompt()
    fast = ferrule.accelerate(copy.deepcopy(stock))
    assert (fast(tokens).logits - stock(tokens).logits).norm() < 0.05 * stock(tokens).logits.norm()
    assert "15 Linear" in ferrule.describe(fast).partition("kept")[2]


def test_attention_is_ours_again_after_a_generate_that_turned_to_eager(monkeypatch):
    stock, fast = pair()
    with monkeypatch.context() as patches:  # as Whisper does for word timestamps
        patches.setattr(
            type(fast), "generate", lambda model: setattr(model.config, "_attn_implementation", "eager")
        )
        fast.generate()
    assert "ferrule::attention" in assert_generates_as_programs(stock, fast, *left_padded())[1]


def test_a_module_that_holds_a_model():
    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = small_model("masked-bert").bert, torch.nn.Linear(64, 9)

        def forward(self, features):
            features["pooled"] = self.head(self.encoder(features["ids"]).last_hidden_state.mean(1))
            return features

    stock = Pooled().eval()
    fast = ferrule.accelerate(copy.deepcopy(stock))
    for rows in (2, 3, 4, 1):
        features = {"ids": prompt(rows)}
        used = with_operators(fast, features)[1]
        assert_logits(features["pooled"], stock({"ids": features["ids"]})["pooled"])
    assert "ferrule::attention" in used and is_one_program(fast.encoder)

import copy

import pytest
import torch
import transformers as hf

import ferrule
from ferrule.models.cache import PreallocatedLayer
from support import raises

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES),
    "mistral": lambda: hf.MistralConfig(**SIZES, sliding_window=6),
    "gemma2": lambda: hf.Gemma2Config(**SIZES, head_dim=16, sliding_window=6, attn_logit_softcapping=0.5),
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=97,
        n_embd=64,
        n_layer=2,
        n_head=4,
        initializer_range=0.2,
        eos_token_id=None,
        bos_token_id=0,
    ),
}
GREEDY = {"do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}


def pair(name="llama"):
    stock = hf.AutoModelForCausalLM.from_config(CONFIGS[name](), attn_implementation="eager").eval()
    return stock, ferrule.accelerate(copy.deepcopy(stock))


def prompt(batch=1, length=11):
    return torch.randint(1, 97, (batch, length))


def assert_same_generation(stock, fast, tokens, mask=None, **options):
    options = (
        GREEDY
        | {"attention_mask": torch.ones_like(tokens) if mask is None else mask, "max_new_tokens": 12}
        | options
    )
    with ferrule.profile() as profile:
        got = fast.generate(tokens, **options)
    wanted = stock.generate(tokens, **options)
    assert torch.equal(got.sequences, wanted.sequences)
    torch.testing.assert_close(got.logits, wanted.logits, rtol=1e-3, atol=1e-3)
    return got, {row.op for row in profile.rows}


@pytest.mark.parametrize("name", CONFIGS)
def test_greedy_tokens_equal_the_stock_models(name):
    _, used = assert_same_generation(*pair(name), prompt())
    assert "ferrule::attention" in used and (name == "mistral" or "ferrule::update_cache" in used)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_left_padded_batch(name):
    mask = (torch.arange(11) >= torch.tensor([[0], [4], [9]])).long()
    assert_same_generation(*pair(name), prompt(3) * mask, mask)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=str,
)
def test_other_ways_to_generate(options):
    assert_same_generation(*pair(), prompt(1, 5).repeat(1, 3), **options)


def test_the_cache_is_written_in_place_and_grows():
    stock, fast = pair()
    got, _ = assert_same_generation(stock, fast, prompt(), max_new_tokens=270)
    layer = got.past_key_values.layers[0]
    assert type(layer) is PreallocatedLayer and layer.keys.shape[2] == 280 < layer.key_room.shape[2]
    address = layer.keys.data_ptr()
    fast(prompt(1, 1), past_key_values=got.past_key_values)
    assert layer.keys.data_ptr() == address and layer.keys.shape[2] == 281


def test_a_cache_from_the_stock_model_is_adopted_and_can_be_copied():
    (stock, fast), tokens = pair(), prompt(1, 20)
    with torch.inference_mode():
        cache = stock(tokens[:, :8]).past_key_values
        fast(tokens[:, 8:12], past_key_values=cache)
    fast(tokens[:, 12:13], past_key_values=cache)
    shallow = copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    branches = copy.deepcopy(cache), shallow
    fast(tokens[:, 13:15], past_key_values=cache)
    for branch in branches:
        fast(prompt(1, 8), past_key_values=branch)
    torch.testing.assert_close(
        fast(tokens[:, 15:], past_key_values=cache).logits, stock(tokens).logits[:, 15:], rtol=1e-3, atol=1e-3
    )


def test_an_accelerated_model_is_for_inference_only():
    _, fast = pair()
    assert ferrule.accelerate(fast) is fast and not any(p.requires_grad for p in fast.parameters())
    twin = copy.deepcopy(fast)
    assert twin.eval() is twin and len(twin(prompt(), output_hidden_states=True).hidden_states) == 3
    for model in (fast, twin):
        with raises("for inference only"):
            model.train()
    with raises("cannot honour output_attentions", ValueError):
        fast(prompt(), output_attentions=True)


def test_what_it_cannot_do_is_refused():
    stock, _ = pair()
    with raises("must be a transformers PreTrainedModel", TypeError):
        ferrule.accelerate(torch.nn.Linear(1, 1))
    with raises("weights must be None", ValueError):
        ferrule.accelerate(stock, weights="int3")
    with raises("got torch.float64 on cpu", ValueError):
        ferrule.accelerate(stock.double())
    assert stock.config._attn_implementation == "eager"


def test_a_model_that_only_runs_eagerly_is_refused():
    config = hf.SplinterConfig(vocab_size=200, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    with raises("SplinterModel does not let its attention be replaced", ValueError):
        ferrule.accelerate(hf.SplinterModel(config))


def test_a_shared_config_is_left_alone():
    config = CONFIGS["llama"]()
    first, second = hf.LlamaForCausalLM(config), hf.LlamaForCausalLM(config)
    ferrule.accelerate(first)
    assert (
        first.model.layers[0].self_attn.config is first.config
        and second.config._attn_implementation == "sdpa"
    )


def test_an_encoder_decoder_with_position_biases():
    config = hf.T5Config(
        vocab_size=97, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    stock = hf.T5ForConditionalGeneration(config).eval()
    mask = (torch.arange(11) < torch.tensor([[11], [5]])).long()
    assert (
        "ferrule::attention"
        in assert_same_generation(stock, ferrule.accelerate(copy.deepcopy(stock)), prompt(2), mask)[1]
    )


@pytest.mark.parametrize("width", [4, 12])
def test_values_of_another_width_than_the_keys(width):
    q, k, v = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 3, 8), torch.randn(1, 2, 3, width)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    torch.testing.assert_close(
        hf.AttentionInterface()["ferrule"](torch.nn.Identity(), q, k, v, None)[0], wanted
    )

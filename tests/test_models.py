import copy

import pytest
import torch
import transformers as hf
from support import raises

import ferrule
from ferrule.models.cache import PreallocatedLayer

SIZES = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": None}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES),
    "mistral": lambda: hf.MistralConfig(**SIZES, sliding_window=6),
    "gemma2": lambda: hf.Gemma2Config(**SIZES, head_dim=16, sliding_window=6, attn_logit_softcapping=0.5),
    "gpt2": lambda: hf.GPT2Config(vocab_size=97, n_embd=64, n_layer=2, n_head=4, initializer_range=0.2, eos_token_id=None, bos_token_id=0),
}
GREEDY = {"do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}


def pair(name="llama"):
    stock = hf.AutoModelForCausalLM.from_config(CONFIGS[name](), attn_implementation="eager").eval()
    return stock, ferrule.accelerate(copy.deepcopy(stock))


def prompt(batch=1, length=11):
    return torch.randint(1, 97, (batch, length))


def assert_same_generation(stock, fast, tokens, mask=None, **options):
    options = GREEDY | {"attention_mask": torch.ones_like(tokens) if mask is None else mask, "max_new_tokens": 12} | options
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


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"use_cache": False}, {"cache_implementation": "static", "disable_compile": True}, {"prompt_lookup_num_tokens": 3}], ids=str)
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
    branch = copy.deepcopy(cache)
    fast(prompt(1, 8), past_key_values=branch)
    torch.testing.assert_close(fast(tokens[:, 12:], past_key_values=cache).logits, stock(tokens).logits[:, 12:], rtol=1e-3, atol=1e-3)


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

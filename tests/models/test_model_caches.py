import copy

import pytest
import torch
import transformers as hf

import ferrule
from architectures import small_model
from ferrule.models.caches.preallocated import PreallocatedLayer
from model_support import (
    GREEDY,
    assert_logits,
    assert_same_generation,
    is_one_program,
    left_padded,
    newest_transformers,
    pair,
    prompt,
    stock_model,
)
from support import raises


def test_the_cache_is_written_in_place_and_grows():
    stock, fast = pair()
    got, _ = assert_same_generation(stock, fast, prompt(), max_new_tokens=270)
    layer = got.past_key_values.layers[0]
    assert type(layer) is PreallocatedLayer and layer.keys.shape[2] == 280 < layer.buffer.capacity
    address = layer.keys.data_ptr()
    fast(prompt(1, 1), past_key_values=got.past_key_values)
    assert layer.keys.data_ptr() == address and layer.keys.shape[2] == 281 and is_one_program(fast)


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_a_sliding_layer_drops_what_has_left_its_window(name):
    got, _ = assert_same_generation(*pair(name), *left_padded(), max_new_tokens=270)
    layer = got.past_key_values.layers[0]
    assert layer.get_seq_length() == 280 and layer.length < 30
    with raises("the window has slid past"):
        layer.crop(-30)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_a_continued_chat(name):
    stock, fast = pair(name)
    first, _ = assert_same_generation(stock, fast, prompt())
    tokens = torch.cat([first.sequences, prompt(1, 7)], 1)
    options = GREEDY | {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 5}
    assert_logits(
        fast.generate(tokens, past_key_values=first.past_key_values, **options).logits,
        stock.generate(tokens, **options).logits,
    )


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_cache_passes_between_the_stock_model_and_ours_and_can_be_copied(name):
    (stock, fast), tokens = pair(name), prompt(1, 20)
    with torch.inference_mode():
        cache = stock(tokens[:, :8]).past_key_values
        fast(tokens[:, 8:12], past_key_values=cache)
    stock(tokens[:, 12:13], past_key_values=cache)
    shallow = copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    branches = copy.deepcopy(cache), shallow
    fast(tokens[:, 13:15], past_key_values=cache)
    for branch in branches:
        fast(prompt(1, 8), past_key_values=branch)
    assert_logits(fast(tokens[:, 15:], past_key_values=cache).logits, stock(tokens).logits[:, 15:])


def assign_doubled(cache):
    for layer in cache.layers:
        layer.keys = layer.keys * 2


@pytest.mark.parametrize(
    ("change", "batch"),
    [
        (lambda cache: cache.crop(-3), 2),
        (lambda cache: cache.batch_repeat_interleave(2), 4),
        (lambda cache: cache.batch_select_indices(torch.tensor([1])), 1),
        (lambda cache: cache.reorder_cache(torch.tensor([1, 0])), 2),
        pytest.param(lambda cache: cache.reset(), 3, marks=newest_transformers),
        (assign_doubled, 2),
    ],
)
def test_the_caches_own_methods(change, batch):
    first, second, results = prompt(2), prompt(batch, 3), []
    for model in pair():
        cache = model(first).past_key_values
        change(cache)
        results.append(model(second, past_key_values=cache).logits)
    assert_logits(*results)


def test_an_int8_cache_grows_and_reorders_without_loss():
    _, fast = pair(options={"kv_cache": "int8"})
    cache = fast(prompt(2)).past_key_values
    keys, buffer = cache.layers[1].keys, cache.layers[1].buffer
    cache.reorder_cache(torch.tensor([1, 0]))
    fast(prompt(2, 300), past_key_values=cache)
    assert cache.layers[1].buffer is not buffer and torch.equal(cache.layers[1].keys[:, :, :11], keys.flip(0))


def test_a_cache_that_does_not_fit_is_refused_and_left_as_it_was():
    stock, fast = pair(options={"kv_cache": "float16"})
    cache = fast(prompt(2)).past_key_values
    with raises("the cache must hold 3 sequences", ValueError):
        fast(prompt(3, 1), past_key_values=cache)
    with raises("0 <= ids < num_embeddings"):
        fast(torch.tensor([[97], [1]]), past_key_values=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [11, 11]
    with raises("needs a DynamicCache", ValueError):
        fast(prompt(), past_key_values=hf.StaticCache(stock.config, 20))


@pytest.mark.parametrize("options", [{}, {"unknown": object()}], ids=["program", "layer by layer"])
def test_an_int8_cache_bears_keys_with_a_large_mean(options):
    stock = stock_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    for layer in stock.model.layers:
        layer.self_attn.k_proj.bias[7::8] += 400  # the channels that turn slowest
    fast, tokens, cache = (
        ferrule.accelerate(copy.deepcopy(stock), kv_cache="int8"),
        prompt(2, 20),
        hf.DynamicCache(),
    )
    fast(tokens[:, :12], past_key_values=cache, **options)
    got, wanted = fast(tokens[:, 12:], past_key_values=cache).logits, stock(tokens).logits[:, 12:]
    assert (got - wanted).norm() < 0.05 * wanted.norm()


def error_after_a_prompt(stock, fast, length, **options):
    torch.manual_seed(0)
    tokens, cache = prompt(2, 24), hf.DynamicCache()
    fast(tokens[:, :length], past_key_values=cache, **options)
    got = fast(tokens[:, length:], past_key_values=cache, **options).logits
    wanted = stock(tokens).logits[:, length:]
    return (got - wanted).norm() / wanted.norm(), cache


@pytest.mark.parametrize("options", [{}, {"unknown": object()}], ids=["program", "layer by layer"])
@pytest.mark.parametrize("length", [1, 12])
@pytest.mark.parametrize("large", ["keys", "queries", "values"])
def test_an_int8_cache_bears_outlying_channels(large, length, options):
    """The model's own results do not change, since what meets a channel shrinks as much."""
    stock = stock_model("llama")
    plain = ferrule.accelerate(copy.deepcopy(stock), kv_cache="int8")
    for layer in stock.model.layers:
        own, factor = layer.self_attn, 1 / 64 if large == "queries" else 64
        grown, shrunk = (
            (own.v_proj, own.o_proj.weight.T) if large == "values" else (own.k_proj, own.q_proj.weight)
        )
        grown.weight[1 :: own.head_dim // 2] *= factor
        shrunk[1 :: own.head_dim // 2] /= factor
    fast = ferrule.accelerate(copy.deepcopy(stock), kv_cache="int8")
    error, cache = error_after_a_prompt(stock, fast, length, **options)
    assert error < 1.5 * error_after_a_prompt(stock, plain, length, **options)[0]
    assert [layer.buffer.dtype for layer in cache.layers] == [torch.int8] * 2 and (
        options or is_one_program(fast)
    )
    kept, twin = cache.layers[0].keys, copy.deepcopy(cache)
    fast(prompt(2, 300), past_key_values=twin)
    assert torch.equal(twin.layers[0].keys[:, :, :24], kept)


@pytest.mark.parametrize("kv_cache", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize(("key_bias", "query_bias"), [(150, 40), (1e5, 1e-5)])
def test_a_layer_that_a_small_cache_would_ruin_keeps_a_wider_one(kv_cache, key_bias, query_bias):
    stock = stock_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    own = stock.model.layers[0].self_attn
    own.q_proj.weight *= min(query_bias, 1)
    own.k_proj.bias.normal_(0, key_bias), own.q_proj.bias.normal_(0, query_bias)
    fast = ferrule.accelerate(copy.deepcopy(stock), kv_cache=kv_cache)
    error, cache = error_after_a_prompt(stock, fast, 12)
    assert error < 0.03 and cache.layers[1].buffer.dtype == getattr(torch, kv_cache)
    is_wider = cache.layers[0].buffer.dtype != cache.layers[1].buffer.dtype
    assert ("but float32 in layer 0" in ferrule.describe(fast)) == is_wider
    assert is_wider == (query_bias == 40 or kv_cache == "float16")


def test_a_decoder_that_cannot_be_tried_keeps_its_own_cache():
    stock = stock_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    own = stock.model.layers[0].self_attn
    own.k_proj.bias.normal_(0, 150), own.q_proj.bias.normal_(0, 40)
    fast = copy.deepcopy(stock)
    with (
        fast.model.register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.warns(UserWarning, match="not be tried"),
    ):
        ferrule.accelerate(fast, kv_cache="int8")
    assert error_after_a_prompt(stock, fast, 12)[0] < 0.03
    assert "but float32 in layer 0, float32 in layer 1" in ferrule.describe(fast)


def test_the_attention_among_recurrent_layers_is_tried():
    fast = ferrule.accelerate(small_model("causal-jamba"), kv_cache="int8")
    assert [*fast.ferrule_cache] == [1] and fast.ferrule_cache[1].key_offsets is not None


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_unused_rows_do_not_alarm_detect_nonfinite(kv_cache):
    _, fast = pair(options={"kv_cache": kv_cache})
    torch.use_deterministic_algorithms(True)  # fills whatever torch.empty gives with NaN
    try:
        with ferrule.detect_nonfinite():
            tokens = prompt()
            watched = fast(tokens).logits
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(watched, fast(tokens).logits)


@pytest.mark.parametrize("options", [{}, {"unknown": object()}], ids=["program", "layer by layer"])
@pytest.mark.parametrize("mask", [[0, 0, 0, 1, 1, 1, 1], [1, 0, 0, 1, 1, 1, 0]], ids=["left", "holes"])
def test_padding_has_no_effect_on_an_int8_cache(options, mask):
    fast, mask = pair(options={"kv_cache": "int8"})[1], torch.tensor([mask])
    embedded = torch.randn(1, 7, 64)

    def logits(padding):
        inputs = embedded.where(mask[..., None] == 1, padding)
        arguments = {"inputs_embeds": inputs, "attention_mask": mask, "past_key_values": hf.DynamicCache()}
        return fast(**arguments, **options).logits[mask == 1]

    assert torch.equal(logits(0), logits(torch.randn(64)))
    # Where a mask hides them, a NaN times a weight of 0 is NaN, as in stock.
    assert options or mask[0, 0] or torch.equal(logits(0), logits(torch.nan))


def test_cropping_by_a_tensor():
    (stock, fast), cache, tokens = pair(), hf.DynamicCache(), prompt()
    fast(tokens, past_key_values=cache)
    cache.crop(torch.tensor(-4))
    assert_logits(fast(tokens[:, 7:], past_key_values=cache).logits, stock(tokens).logits[:, 7:])
    assert is_one_program(fast)


def test_a_smaller_cache_is_tried_again_on_a_new_state():
    fast, other = pair(options={"kv_cache": "int8"})[1], stock_model()
    for layer in other.model.layers:
        layer.self_attn.k_proj.weight[1::8] *= 64
        layer.self_attn.q_proj.weight[1::8] /= 64
    error_after_a_prompt(other, fast, 12)
    fast.load_state_dict(other.state_dict())
    afresh = ferrule.accelerate(copy.deepcopy(other), kv_cache="int8")
    assert error_after_a_prompt(other, fast, 12)[0] < 1.2 * error_after_a_prompt(other, afresh, 12)[0]
    assert is_one_program(fast)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("change", ["crop", "reorder", "edit the old", "edit the new"])
def test_keys_that_were_taken_are_not_changed_by_later_steps_and_do_not_change_them(change, name):
    tokens, results = prompt(2, 14), []
    for model in pair(name):
        cache = hf.DynamicCache(config=model.config)
        model(tokens[:, :4], past_key_values=cache)
        layer = cache.layers[0]
        keys, values = layer.keys, layer.values[:, :1]
        cache.crop(-2 * (change == "crop"))
        if change == "reorder":
            cache.reorder_cache(torch.tensor([1, 0]))
        model(tokens[:, 4:5], past_key_values=cache)
        if "edit" in change:
            (keys if "old" in change else layer.keys).mul_(3)
        results.append((model(tokens[:, 5:], past_key_values=cache).logits, keys, values, layer.keys))
    assert_logits(*results)
    assert is_one_program(model)


def test_an_int8_cache_takes_an_edit_and_is_not_changed_by_a_read():
    (stock, fast), tokens = pair(options={"kv_cache": "int8"}), prompt(2, 14)

    def logits(model, use):
        cache = model(tokens[:, :10]).past_key_values
        use(cache.layers[0].values)
        return model(tokens[:, 10:], past_key_values=cache).logits

    got, wanted = (logits(model, lambda values: values[:, :, 2:].zero_()) for model in (fast, stock))
    assert (got - wanted).norm() < 0.05 * wanted.norm()
    cache = fast(tokens[:, :10]).past_key_values
    assert torch.equal(fast(tokens[:, 10:], past_key_values=cache).logits, logits(fast, torch.sum))

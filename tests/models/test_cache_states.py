"""Caches that hold more than growing rows, against stock: static ones, and those with recurrent or compressed states."""

import copy
import pickle

import pytest
import torch
import transformers as hf

import ferrule
from architectures import small_model
from ferrule._capture import store
from ferrule._capture.captured import Captured
from model_support import assert_same_generation, is_one_program, newest_transformers, pair, with_operators

pytestmark = [newest_transformers, pytest.mark.filterwarnings("error:Ferrule")]
HELD = """keys values conv_states recurrent_states has_previous_state cumulative_length_linear compressed_states
compression_tails cumulative_length cumulative_length_int"""
KINDS = [
    "zamba2",
    "inkling_text",
    "deepseek_v32",
    "deepseek_v4",
    "llama static",
    "qwen2 static",
    "zamba2 static",
]


def models(kind):
    """Stock, accelerated, and a maker of their cache."""
    name, _, static = kind.partition(" ")
    if name in ("llama", "qwen2"):
        stock, fast = pair(name)
    else:
        stock = small_model(f"causal-{name}")
        fast = ferrule.accelerate(copy.deepcopy(stock))
    config = stock.config
    return stock, fast, lambda: hf.StaticCache(config, 16) if static else hf.DynamicCache(config=config)


def contents(cache):
    held = [{name: getattr(layer, name, None) for name in HELD.split()} for layer in cache.layers]
    return [held, getattr(cache, "linear_cache", None), cache.get_seq_length()]


def assert_near(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def assert_step(stock, fast, caches, length, batch=2):
    tokens = torch.randint(3, 97, (batch, length))
    got, wanted = (model(tokens, cache=own).logits for model, own in zip((fast, stock), caches, strict=True))
    assert is_one_program(fast)
    assert_near([got, contents(caches[0])], [wanted, contents(caches[1])])


@pytest.mark.parametrize("kind", KINDS)
def test_each_step_is_one_program_and_leaves_stocks_cache(kind):
    stock, fast, make = models(kind)
    caches = [make(), make()]
    for length in (3, 1, 1, 1, 1, 1, 2):
        assert_step(stock, fast, caches, length)
    with pytest.raises((IndexError, RuntimeError)):
        fast(torch.full((2, 1), 1000), cache=caches[0])
    for clone in (copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))):
        assert_step(stock, fast, [*map(clone, caches)], 1)
    for cache in caches:
        cache.reorder_cache(torch.tensor([1, 1]))
    assert_step(stock, fast, caches, 1)
    for cache in caches:
        cache.reset()
    for length in (3, 1):
        assert_step(stock, fast, caches, length)


@pytest.mark.parametrize("kind", ["deepseek_v32", "llama static"])
def test_cropping(kind):
    stock, fast, make = models(kind)
    caches = [make(), make()]
    for length in (6, 1, 1):
        assert_step(stock, fast, caches, length)
        for cache in caches:
            cache.crop(-1)


@pytest.mark.parametrize("kind", ["zamba2", "deepseek_v4"])
def test_a_cache_that_records_its_past_runs_its_own_code(kind):
    stock, fast, make = models(kind)
    tokens, results = torch.randint(3, 97, (2, 8)), []
    for model in (fast, stock):
        model(tokens[:, :5], cache=(cache := make()))
        cache.activate_past_recording()
        for piece in tokens[:, 5:7].split(1, 1):
            model(piece, cache=cache)
        cache.crop(-1)
        results.append([model(tokens[:, 7:], cache=cache).logits, cache.get_seq_length()])
    assert_near(*results)


@pytest.mark.parametrize("kind", ["zamba2", "deepseek_v32", "qwen2 static"])
def test_beams_with_padding(kind):
    stock, fast, _ = models(kind)
    tokens, mask = torch.randint(3, 97, (2, 5)), (torch.arange(5) >= torch.tensor([[0], [2]])).long()
    options = {"cache_implementation": "static"} if "static" in kind else {}
    assert_same_generation(stock, fast, tokens, mask, num_beams=2, max_new_tokens=5, **options)
    assert is_one_program(fast)


def test_a_models_own_class_of_cache():
    stock, fast, _ = models("minimax")
    tokens = torch.randint(3, 97, (2, 5))
    caches = [model(tokens).cache for model in (fast, stock)]
    for _ in range(3):
        tokens = torch.randint(3, 97, (2, 1))
        got, wanted = (model(tokens, cache=own) for model, own in zip((fast, stock), caches, strict=True))
        assert is_one_program(fast) and got.cache is caches[0]
        assert_near([got.logits, got.cache.linear_cache], [wanted.logits, wanted.cache.linear_cache])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_static_cache_is_written_in_place_until_it_is_full(mode):
    stock, fast, make = models("llama static")
    with mode():
        caches = [make(), make()]
        for length in (12, 1):
            assert_step(stock, fast, caches, length)
        keys, traces = caches[0].layers[0].keys, len(fast.forward.captured.replays)
        _, used = with_operators(assert_step, stock, fast, caches, 1)
        assert "ferrule::update_cache_with_indices" in used and "ferrule::index_put_" not in used
        assert caches[0].layers[0].keys is keys and len(fast.forward.captured.replays) == traces
        assert not any(node.dims == keys.shape for _, node, _ in fast.forward.captured.latest.bases)
        with pytest.raises(IndexError):
            fast(torch.ones(2, 3).long(), cache=caches[0])


def test_a_sliding_static_cache_needs_no_trace_for_each_length():
    stock, fast, make = models("qwen2 static")
    caches = [make(), make()]
    for length in (2, *[1] * 12):
        assert_step(stock, fast, caches, length)
    assert sum(map(len, fast.forward.captured.replays.values())) <= 4


class Uses(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows, cache):
        return self.function(rows, cache)


def reads_old_rows(rows, cache):
    old = cache.layers[0].keys.clone()
    return cache.update(rows, rows, 0)[0] * 2 + old


def fails_after_writing(rows, cache):
    keys = cache.update(rows, rows, 0)[0]
    return keys.flatten()[(rows.sum() > 100).long().view(1) * 10_000]


def static_cache():
    cache = hf.StaticCache(hf.LlamaConfig(num_hidden_layers=1), 8)
    cache.update(torch.ones(1, 2, 1, 4), torch.ones(1, 2, 1, 4), 0)
    return cache


def test_a_call_that_reads_rows_from_before_its_write():
    fast, caches = ferrule.accelerate(Uses(reads_old_rows)), [static_cache(), static_cache()]
    for rows in torch.randn(4, 1, 2, 1, 4):
        assert_near(fast(rows, caches[0]), reads_old_rows(rows, caches[1]))
        assert_near(*map(contents, caches))
    assert "before a write" in ferrule.describe(fast)


def test_a_call_that_fails_after_its_write_counts_it_once():
    fast, caches = ferrule.accelerate(Uses(fails_after_writing)), [static_cache(), static_cache()]
    for function, cache in zip((fast, fails_after_writing), caches, strict=True):
        for value in (2.0, 3.0):
            function(torch.full((1, 2, 1, 4), value), cache)
        assert is_one_program(fast) or function is not fast
        with pytest.raises(IndexError):
            function(torch.full((1, 2, 1, 4), 50.0), cache)
        function(torch.full((1, 2, 1, 4), 4.0), cache)
    assert_near(*map(contents, caches))


@pytest.mark.parametrize(("kv_cache", "tolerance"), [("float16", 0.01), ("int8", 0.1)])
def test_a_smaller_cache_beside_a_recurrent_state(kv_cache, tolerance):
    stock, tokens = small_model("causal-zamba2"), torch.randint(3, 97, (2, 8))
    fast, cache = (
        ferrule.accelerate(copy.deepcopy(stock), kv_cache=kv_cache),
        hf.DynamicCache(config=stock.config),
    )
    got = torch.cat([fast(piece, cache=cache).logits for piece in tokens.split([6, 1, 1], 1)], 1)
    wanted = stock(tokens).logits
    assert is_one_program(fast) and (got - wanted).norm() < tolerance * wanted.norm()


def test_an_encoder_decoder_with_a_static_cache():
    stock, tokens = small_model("seq2seq-bart"), torch.randint(3, 97, (2, 5))
    fast = ferrule.accelerate(copy.deepcopy(stock))
    assert_same_generation(
        stock, fast, tokens, cache_implementation="static", min_new_tokens=5, max_new_tokens=5
    )
    assert is_one_program(fast)


def test_a_trace_on_disk_serves_a_static_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "FEWEST_MODULES", 0)
    monkeypatch.setattr(store, "cache_folder", lambda: tmp_path)
    stock, fast, make = models("qwen2 static")
    for _ in range(2):
        caches, fast.forward.captured = [make(), make()], Captured()
        for length in (4, 1, 1, 1, 1):
            assert_step(stock, fast, caches, length)
        monkeypatch.setattr(Captured, "_trace", None)


def test_static_rows_that_come_to_share_their_memory():
    def steps(model):
        cache, logits = hf.StaticCache(config=model.config, max_cache_len=12), []
        for index, piece in enumerate(tokens.split([3] + [1] * 9, 1)):
            logits.append(model(piece, cache=cache).logits[:, -1])
            cache.layers[0].values = cache.layers[0].keys if index == 4 else cache.layers[0].values
        return torch.stack(logits)

    stock, tokens = small_model("causal-mistral"), torch.randint(3, 100, (2, 12))
    torch.testing.assert_close(
        steps(ferrule.accelerate(copy.deepcopy(stock))), steps(stock), rtol=0, atol=1e-4
    )

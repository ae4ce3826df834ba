"""Models with recurrent layers, against stock."""

import copy
import functools
import pickle

import pytest
import torch
import transformers as hf

import ferrule
from hybrids import HYBRIDS, pair
from model_support import is_one_program, newest_transformers
from support import python

pytestmark = [newest_transformers, pytest.mark.filterwarnings("error:Ferrule")]


def in_pieces(model, tokens, lengths, cache=None):
    cache = cache or hf.DynamicCache(config=model.config)
    return torch.cat([model(piece, cache=cache).logits for piece in tokens.split(lengths, 1)], 1), cache


def states(cache):
    return [
        [
            getattr(layer, name, None)
            for name in ("conv_states", "recurrent_states", "cumulative_length_linear")
        ]
        for layer in cache.layers
    ]


def assert_near(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_step_is_one_program_and_leaves_stocks_states(name):
    stock, fast = pair(name)
    for batch, lengths in [(2, [5, 1, 1, 7, 1]), (3, [70, 1, 9, 1]), (2, [2, 1])]:
        tokens = torch.randint(3, 100, (batch, sum(lengths)))
        (got, cache), (wanted, stock_cache) = (in_pieces(model, tokens, lengths) for model in (fast, stock))
        assert_near([got, states(cache)], [wanted, states(stock_cache)])
    for length, own in [(1, cache), (3, cache), (3, hf.DynamicCache(config=fast.config))]:
        with ferrule.profile() as profile:
            fast(tokens[:, :length], cache=own)
        assert is_one_program(fast)
        assert {f"ferrule::{op}" for op in HYBRIDS[name][1]} <= {row.op for row in profile.rows}


def test_beams_padding_and_a_cache_that_is_copied_or_reset():
    stock, fast = pair("qwen3_5_text")
    tokens, mask = torch.randint(3, 100, (2, 9)), (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    options = {"attention_mask": mask, "num_beams": 3, "max_new_tokens": 6, "pad_token_id": 0}
    assert torch.equal(fast.generate(tokens, **options), stock.generate(tokens, **options))
    wanted, (_, cache) = stock(tokens).logits, in_pieces(fast, tokens[:, :7], [6, 1])
    with pytest.raises(IndexError):
        fast(tokens[:, :1] + 1000, cache=cache)
    for own in (copy.deepcopy(cache), cache):
        assert_near(in_pieces(fast, tokens[:, 7:], 1, own)[0], wanted[:, 7:])
    cache.reset()
    assert_near(in_pieces(fast, tokens, [8, 1], cache)[0], wanted)


def test_a_patch_is_obeyed_before_or_after_the_trace(monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as home

    (stock, fast), tokens = pair("qwen3_5_text"), torch.randint(3, 100, (2, 9))
    before, rule = fast(tokens).logits, home.torch_chunk_gated_delta_rule
    monkeypatch.setattr(home, "l2norm", lambda x, dim, eps: x / 4)
    assert_near(fast(tokens).logits, wanted := stock(tokens).logits)
    assert (wanted - before).abs().max() > 0.01
    monkeypatch.undo()

    @functools.wraps(rule)
    def clamped(query, key, value, **options):
        return rule(query, key, value if value.shape[1] < 10 else -value, **options)

    monkeypatch.setattr(home, "torch_chunk_gated_delta_rule", clamped)
    fast = ferrule.accelerate(copy.deepcopy(stock))
    for own in (tokens, tokens.repeat(1, 2)):
        assert_near(fast(own).logits, stock(own).logits)


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
def test_bfloat16_is_as_near_float32_as_stocks(name):
    (stock, fast), tokens = pair(name, torch.bfloat16), torch.randint(3, 100, (2, 20))
    exact = copy.deepcopy(stock).float()(tokens).logits
    ours, theirs = (
        (in_pieces(m, tokens, [17, 1, 1, 1])[0] - exact).norm(dim=2).median() for m in (fast, stock)
    )
    assert ours < 1.5 * theirs and is_one_program(fast)


@pytest.mark.slow
def test_pickles_open_here_and_in_a_new_process(tmp_path):
    (stock, fast), tokens = pair("lfm2"), torch.randint(3, 100, (2, 9))
    for model in (stock, fast):
        assert_near(pickle.loads(pickle.dumps(model))(tokens).logits, stock(tokens).logits)
    (tmp_path / "model").write_bytes(pickle.dumps(fast))
    program = """import ferrule, pickle, torch
model = pickle.load(open("model", "rb"))
model(torch.ones(1, 3).long(), use_cache=False)
print(ferrule.describe(model, listing=True))"""
    assert "causal_conv1d" in python(program, cwd=tmp_path).stdout

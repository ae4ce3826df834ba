"""Hybrids in batches, with shared prefixes and drafts, and exported. Stock runs each request alone."""

import copy

import pytest
import torch
import transformers as hf

import ferrule
from exported import call, without_torch
from ferrule.models.generation.generate import latest_generation
from ferrule.models.generation.step import layout_of
from hybrids import HYBRIDS, hybrid, pair
from model_support import alone, batching, is_one_program, newest_transformers, together
from support import raises

pytestmark = [newest_transformers, pytest.mark.filterwarnings("error:Ferrule")]


def prompts(lengths=(1, 2, 5, 17, 40, 41, 60)):
    start = torch.randint(3, 100, (35,)).tolist()
    return [
        (start * (length > 35) + torch.randint(3, 100, (length,)).tolist())[:length] for length in lengths
    ]


def scored(model, inputs, count, **options):
    config = batching(return_logprobs=True, **options)
    outputs = model.generate_batch(inputs, hf.GenerationConfig(max_new_tokens=count, eos_token_id=-1), config)
    return [(output.generated_tokens, output.logprobs) for output in outputs.values()]


@pytest.mark.parametrize("name", HYBRIDS)
def test_each_request_gets_stocks_tokens_and_chances(name):
    (stock, fast), inputs = pair(name), prompts()
    for tokens, (got, chances) in zip(inputs, scored(fast, inputs, 6), strict=True):
        ids, options = torch.tensor([tokens]), {"return_dict_in_generate": True, "output_logits": True}
        wanted = stock.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=6, **options)
        assert got == wanted.sequences[0, -6:].tolist() == alone(fast, tokens, 6)
        torch.testing.assert_close(
            torch.tensor(chances), torch.cat(wanted.logits).log_softmax(1).amax(1), rtol=0, atol=2e-4
        )
    has_own_inputs = "prepare_inputs_for_generation" in vars(type(stock))
    assert is_one_program(fast) and ("on the engine" in latest_generation(fast)) != has_own_inputs


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
def test_no_bit_depends_on_the_batch_a_prefix_a_restart_or_a_draft(name):
    stock, inputs = hybrid(name), prompts()
    plain = ferrule.accelerate(copy.deepcopy(stock), "int4", draft=False)
    wanted = scored(plain, inputs, 30, max_requests_per_batch=1, allow_block_sharing=False)
    fast = ferrule.accelerate(copy.deepcopy(stock), "int4", draft=ferrule.accelerate(stock, "int8"))
    assert scored(fast, inputs, 30) == scored(fast, inputs, 30, num_blocks=14) == wanted


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_deep_model_with_rounded_inputs_is_not_taken_for_one_whose_tokens_meet(dtype):
    kinds = ["linear_attention"] * 15 + ["full_attention"]
    sizes = {"num_hidden_layers": 16, "layer_types": kinds, "linear_num_value_heads": 14, "hidden_size": 256}
    fast = ferrule.accelerate(hybrid("qwen3_5_text", **sizes).to(dtype), "int8")
    assert len(layout_of(fast).states) == 30


def test_a_later_turn_goes_on_from_a_state():
    (stock, fast), (first,) = pair("qwen3_5_text"), prompts([43])
    with fast.continuous_batching_context_manager(continuous_batching_config=batching()) as manager:
        manager.add_request(first, max_new_tokens=1)
        manager.get_result(timeout=60)
        with ferrule.profile() as profile:
            manager.add_request([*first, 5, 6], max_new_tokens=1)
            assert manager.get_result(timeout=60).generated_tokens == alone(stock, [*first, 5, 6], 1)
    rows = [row.shapes for row in profile.rows if row.op == "ferrule::packed_gated_delta_rule"]
    assert rows and all(shapes.startswith("float32[1, 5,") for shapes in rows)


def test_generate_rolls_wrong_drafts_back_and_outgrows_its_buffer(monkeypatch):
    monkeypatch.setattr("ferrule.models.caches.preallocated._LEAST_SPARE_ROWS", 4)
    stock = hybrid("qwen3_5_text")
    fast = ferrule.accelerate(copy.deepcopy(stock), draft=ferrule.accelerate(copy.deepcopy(stock), "int4"))
    tokens, mask = torch.randint(3, 100, (2, 9)), (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 40, "pad_token_id": 0}
    assert torch.equal(fast.generate(tokens, **options), stock.generate(tokens, **options))
    right, _, drafts = latest_generation(fast).split("; ")[1].split()[:3]
    assert 0 < int(right) < int(drafts)


def test_a_change_to_the_model_holds_from_the_very_token():
    class Changer:
        def __init__(self, model):
            self.model = model

        def __call__(self, ids, scores, **_):
            if ids.shape[1] == 20:
                self.model.model.layers[0].input_layernorm.eps = 3.0
            return torch.zeros(1, dtype=torch.bool)

    (stock, fast), tokens = pair("qwen3_5_text"), [5, 6, 7] * 4
    before = alone(stock, tokens, 20)
    wanted, got = (alone(m, tokens, 20, stopping_criteria=[Changer(m)]) for m in (stock, fast))
    assert got == wanted != before and "on the engine" in latest_generation(fast)


def test_a_cache_that_the_caller_sees_keeps_transformers_loop():
    stock, fast = pair("lfm2")
    got, wanted = (alone(m, [5, 6, 7], cache=hf.DynamicCache(config=m.config)) for m in (fast, stock))
    assert got == wanted and "sees a cache with recurrent states" in latest_generation(fast)


@pytest.mark.parametrize(
    ("changes", "options"), [({"mamba_proj_bias": True}, {}), ({}, {"prefill_chunk_size": 4})]
)
def test_where_stock_treats_padding_or_chunks_apart_it_keeps_its_loop(changes, options):
    stock, tokens = hybrid("jamba", **changes), torch.randint(3, 100, (2, 9))
    fast, mask = (
        ferrule.accelerate(copy.deepcopy(stock)),
        (torch.arange(9) >= torch.tensor([[0], [4]])).long(),
    )
    got, wanted = (
        m.generate(tokens, attention_mask=mask, max_new_tokens=12, **options) for m in (fast, stock)
    )
    assert torch.equal(got, wanted) and "in transformers' loop" in latest_generation(fast)


def test_a_model_with_a_vision_tower_gives_text_to_the_engine():
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = hf.Qwen3_5Config(text_config=hybrid("qwen3_5_text").config.to_dict(), vision_config=vision)
    stock = hf.Qwen3_5ForConditionalGeneration(config).eval()
    fast, (tokens,) = ferrule.accelerate(copy.deepcopy(stock)), prompts([9])
    assert alone(fast, tokens, 20) == alone(stock, tokens, 20) and "on the engine" in latest_generation(fast)


def test_a_limit_on_mamba_2s_step_holds_only_in_the_prompt_as_in_stock():
    stock, (tokens,) = hybrid("granitemoehybrid", time_step_limit=(0.0, 0.05)), prompts([9])
    fast = ferrule.accelerate(copy.deepcopy(stock))
    assert together(fast, [tokens], 20) == [alone(stock, tokens, 20)]


def test_a_patched_recurrence_is_never_batched(monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as home

    (stock, fast), (tokens,) = pair("qwen3_5_text"), prompts([9])
    before = alone(fast, tokens)
    monkeypatch.setattr(home, "l2norm", lambda x, dim, eps: x / 4)
    assert alone(fast, tokens) == alone(stock, tokens) != before
    with raises("a recurrence of the model's differs", ValueError):
        together(fast, [tokens])


@pytest.mark.slow
@pytest.mark.parametrize("name", HYBRIDS)
def test_exported(name, tmp_path):
    stock, inputs = hybrid(name), prompts((1, 7, 70, 140))
    stock.generation_config = hf.GenerationConfig(pad_token_id=0, max_new_tokens=8)
    ferrule.export(stock, tmp_path)
    inputs += [[*inputs[-1][:130], 5, 6]]
    got = without_torch(tmp_path, *(call("generate", tokens) for tokens in inputs))
    assert got == [alone(stock, tokens, 8) for tokens in inputs]

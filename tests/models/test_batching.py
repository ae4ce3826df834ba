"""`generate_batch` and continuous batching, against each request alone."""

import asyncio
import copy
import itertools
import random
import re

import peft
import pytest
import torch
import transformers as hf

import ferrule
from ferrule._capture import verification
from ferrule._runtime import abi
from ferrule.models.adapters import choosable, load_apart
from ferrule.models.weights.packed import held_bytes
from model_support import (
    CONFIGS,
    alone,
    batching,
    is_one_program,
    newest_transformers,
    pair,
    prompt,
    stock_model,
    together,
    with_operators,
)
from support import ROOT, raises

pytestmark = newest_transformers


def prompts(lengths=(1, 2, 5, 17, 40, 41, 90)):
    start = prompt(1, 35)[0].tolist()
    return [(start * (length > 35) + prompt(1, length)[0].tolist())[:length] for length in lengths]


def results(manager, ids):
    found = {}
    while len(found) < len(ids):
        result = manager.get_result(timeout=60)
        if result.is_finished():
            found[result.request_id] = result.error or result.generated_tokens
    return [found[name] for name in ids]


@pytest.mark.parametrize("name", CONFIGS)
def test_each_request_gets_the_stock_models_tokens(name):
    (stock, fast), inputs = pair(name), prompts()
    assert together(fast, inputs) == [alone(stock, tokens) for tokens in inputs] and is_one_program(fast)


@pytest.mark.parametrize("name", ["llama", "gemma2", "granitemoe"])
@pytest.mark.parametrize(("dtype", "kv_cache"), [(torch.float32, "float16"), (torch.bfloat16, None)])
def test_in_4_bits_each_gets_the_very_bits_that_it_gets_alone(name, dtype, kv_cache):
    """With 8-bit inputs a last bit changes a token. The small cache makes requests start again."""
    fast, inputs = ferrule.accelerate(stock_model(name).to(dtype), "int4", kv_cache), prompts()
    wanted = [alone(fast, tokens, 40) for tokens in inputs]
    assert together(fast, inputs, 40) == together(fast, inputs, 40, batching(num_blocks=19)) == wanted


def test_int8_pages():
    stock, inputs = stock_model(), prompts()
    for layer in stock.model.layers:
        layer.self_attn.k_proj.weight[1::8] *= 64
        layer.self_attn.q_proj.weight[1::8] /= 64
    fast, config = ferrule.accelerate(copy.deepcopy(stock), kv_cache="int8"), batching(return_logprobs=True)
    outputs, used = with_operators(fast.generate_batch, inputs, hf.GenerationConfig(max_new_tokens=5), config)
    assert "ferrule::quantized_paged_attention" in used and is_one_program(fast)
    for tokens, output in zip(inputs, outputs.values(), strict=True):
        assert together(fast, [tokens], 5) == [output.generated_tokens]
        logs = stock(torch.tensor([tokens + output.generated_tokens])).logits[0, -6:-1].log_softmax(1)
        assert (logs[range(5), output.generated_tokens] - torch.tensor(output.logprobs)).abs().max() < 0.15


def test_a_shared_prefix_is_computed_once():
    fast, (first, second) = pair("mistral")[1], prompts((40, 41))
    with fast.continuous_batching_context_manager(continuous_batching_config=batching()) as manager:
        results(manager, [manager.add_request(first, max_new_tokens=1)])
        with ferrule.profile() as profile:
            got = results(manager, [manager.add_request(second, max_new_tokens=1)])
    assert got == [alone(fast, second, 1)]
    assert {row.shapes.split("]")[0] for row in profile.rows if row.op == "ferrule::paged_attention"} == {
        "float32[9, 4, 16"
    }


def test_each_request_has_its_own_options_and_random_numbers():
    fast, inputs = pair()[1], prompts((3, 9, 20))
    options = [
        {"temperature": 0.9, "top_p": 0.8, "seed": 5},
        {"repetition_penalty": 3.0},
        {"temperature": 2, "min_p": 0.1, "seed": 1},
    ]
    with fast.continuous_batching_context_manager(continuous_batching_config=batching()) as manager:
        mixed = results(
            manager,
            [manager.add_request(t, max_new_tokens=20, **o) for t, o in zip(inputs, options, strict=True)],
        )
        assert mixed == [
            results(manager, [manager.add_request(t, max_new_tokens=20, **o)])[0]
            for t, o in zip(inputs, options, strict=True)
        ]
    assert mixed[0] != alone(fast, inputs[0], 20) and mixed[1] == alone(
        fast, inputs[1], 20, repetition_penalty=3.0
    )


def test_several_return_sequences_continue_the_same_prompt():
    (stock, fast), (tokens,) = pair(), prompts([21])
    config = hf.GenerationConfig(max_new_tokens=6, do_sample=True, top_k=0, num_return_sequences=3)
    outputs = list(fast.generate_batch([tokens], config, batching(return_logprobs=True)).values())
    assert len({tuple(output.generated_tokens) for output in outputs}) == 3
    for output in outputs:
        logs = stock(torch.tensor([tokens + output.generated_tokens])).logits[0, -7:-1].log_softmax(1)
        torch.testing.assert_close(
            torch.tensor(output.logprobs), logs[range(6), output.generated_tokens], rtol=0, atol=1e-3
        )


def test_an_adapter_for_each_request_shares_no_prefix_with_the_others():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(stock_model(), lora, "a")
    stock.add_adapter("b", lora)
    fast, (tokens,), names = (
        ferrule.accelerate(copy.deepcopy(stock.eval())),
        prompts([30]),
        ["a", "__base__", "b", None],
    )
    wanted = [alone(stock, tokens, adapter_names=[name or "a"]) for name in names]
    with fast.continuous_batching_context_manager(continuous_batching_config=batching()) as manager:
        for _ in range(2):
            assert (
                results(
                    manager, [manager.add_request(tokens, max_new_tokens=10, adapter=name) for name in names]
                )
                == wanted
            )
        assert (
            "must be one of __base__, a, b" in results(manager, [manager.add_request(tokens, adapter="c")])[0]
        )
    assert wanted[0] != wanted[1] != wanted[2] and is_one_program(fast)


def test_a_bad_request_fails_alone():
    stock = stock_model(max_position_embeddings=100, tie_word_embeddings=False)
    stock.model.embed_tokens.weight[0] = torch.nan
    fast, good = ferrule.accelerate(stock), [5, 9, 33]
    bad = {
        "one or more tokens": [],
        "from 0 to 96, got .97": [97],
        "context of 100": [1] * 100,
        "KV cache holds at most 64": [1] * 70,
        "not finite": [0],
        "filled the KV cache": [2] * 60,
    }
    got = together(
        fast, [tokens for one in bad.values() for tokens in (good, one)], 8, batching(num_blocks=8)
    )
    assert got[::2] == [alone(fast, good, 8)] * len(bad)
    for words, error in zip(bad, got[1::2], strict=True):
        assert re.search(words, error)
    assert len(together(fast, [[1] * 97], 8)[0]) == 3


def test_requests_go_on_after_cancellations_in_a_full_cache():
    fast, inputs = pair()[1], prompts((9, 10, 11, 12))
    with fast.continuous_batching_context_manager(
        continuous_batching_config=batching(num_blocks=12)
    ) as manager:
        names = [manager.add_request(tokens, max_new_tokens=80, streaming=True) for tokens in inputs]
        next(result for result in manager if len(result.generated_tokens) > 40)
        for name in names:
            manager.cancel_request(name)
        name = manager.add_request(inputs[0], max_new_tokens=5)
        result = next(
            r for r in (manager.get_result(timeout=60) for _ in itertools.count()) if r.request_id == name
        )
    assert result.generated_tokens == alone(fast, inputs[0], 5)


def test_what_cannot_be_honoured_is_refused():
    fast = pair()[1]
    with raises("cannot honour num_beams=2", ValueError):
        together(fast, [[1]], num_beams=2)
    with raises("cannot honour cpu_offload_space", ValueError):
        together(fast, [[1]], config=batching(cpu_offload_space=1.0))
    chunked = stock_model()
    chunked.config.layer_types = ["chunked_attention"] * chunked.config.num_hidden_layers
    with raises("cannot run LlamaForCausalLM, since it has layers of chunked_attention", ValueError):
        together(ferrule.accelerate(chunked), [[1]])


def saved_adapter(base, folder, **options):
    """With trained biases, if it has any."""
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=12, init_lora_weights=False, **options)
    model = peft.get_peft_model(copy.deepcopy(base), lora)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name.endswith(".bias"):
            parameter.data += torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def test_an_adapters_biases_reach_only_its_own_requests(tmp_path):
    base, (tokens,) = stock_model("llama with biases"), prompts([9])
    options = {"bias": "lora_only", "target_modules": ["q_proj", "down_proj"]}
    stocks = {name: saved_adapter(base, tmp_path / name, **options) for name in "xy"} | {"__base__": base}
    fast = load_apart(ferrule.accelerate(copy.deepcopy(base)), {name: str(tmp_path / name) for name in "xy"})
    with ferrule.accelerate(fast).continuous_batching_context_manager(
        continuous_batching_config=batching()
    ) as manager:
        got = results(
            manager, [manager.add_request(tokens, max_new_tokens=10, adapter=name) for name in stocks]
        )
    assert got == [alone(stock, tokens) for stock in stocks.values()] and is_one_program(fast)
    with raises("adapter 'default' has changed them, with bias='lora_only'", ValueError):
        choosable(ferrule.accelerate(stocks["x"]).get_base_model())


def test_an_adapter_that_changes_other_layers_of_the_base_is_refused(tmp_path):
    base = stock_model("llama with biases")
    saved_adapter(base, tmp_path, bias="all", target_modules=["q_proj"])
    with raises(
        "must leave the base model as it is, but it changes model.layers.0.self_attn.k_proj", ValueError
    ):
        load_apart(ferrule.accelerate(base), {"x": str(tmp_path)})


def scored(manager, requests):
    with manager.pause():
        names = [manager.add_request(tokens, **options) for tokens, options in requests]
    found = {result.request_id: result for result in itertools.islice(manager, len(names))}
    assert not [result.error for result in found.values() if result.error]
    return [(found[name].generated_tokens, found[name].logprobs) for name in names]


@pytest.mark.parametrize(
    ("name", "dtype", "weights", "kv_cache"),
    [
        ("llama", torch.float32, None, None),
        ("gpt2", torch.float32, "float16", "bfloat16"),
        ("gemma2", torch.bfloat16, None, None),
        ("qwen2", torch.float32, "int8", "int8"),
        ("granitemoe", torch.float32, "int4", "float16"),
        ("llama", torch.bfloat16, "int4", "int8"),
        ("formats", None, None, "float16"),
        ("adapters", torch.float32, "int8", "float16"),
    ],
)
def test_a_request_gets_the_same_bits_alone_in_a_crowd_and_with_drafts(
    name, dtype, weights, kv_cache, steady_drafts
):
    torch.manual_seed(0)
    if name == "formats":
        fast = ferrule.from_pretrained(ROOT / "tests/releases/checkpoint-1/formats", kv_cache=kv_cache)
    else:
        fast = ferrule.accelerate(
            stock_model(name if name in CONFIGS else "llama").to(dtype), weights, kv_cache
        )
    draft, size, adapters = copy.deepcopy(fast), fast.config.vocab_size, [None]
    if name == "adapters":
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=16, target_modules=["q_proj", "down_proj"], init_lora_weights=False
        )
        fast, adapters = peft.get_peft_model(fast, lora, "a"), [None, "b", "__base__"]
        fast.add_adapter("b", lora)
    draws, common = random.Random(0), torch.randint(size, (40,)).tolist()
    longest = 600 if name == "llama" else 70  # past where attention splits its keys
    requests = [
        (
            (common + torch.randint(size, (length,)).tolist())[-length if i % 2 else 0 :][:length],
            {
                "max_new_tokens": draws.randint(15, 30),
                "temperature": 0.3 * (i % 3),
                "seed": i,
                "eos_token_id": -1,
                "adapter": draws.choice(adapters),
            },
        )
        for i, length in enumerate((1, 9, 33, longest, 50, 3, 64, 41))
    ]

    def run(draft, threads, **options):
        ferrule.accelerate(fast, draft=draft)
        torch.set_num_threads(threads)
        config = batching(return_logprobs=True, **options)
        with fast.continuous_batching_context_manager(continuous_batching_config=config) as manager:
            return scored(manager, requests), manager.engine.counts

    threads = torch.get_num_threads()
    try:
        alone, counts = run(
            False, 1, max_requests_per_batch=1, max_batch_tokens=1024, allow_block_sharing=False
        )
        assert counts.drafted == counts.restarts == 0
        crowded, counts = run(False, 3, max_batch_tokens=23, page_size=4, num_blocks=(longest + 32) // 4)
        assert crowded == alone and (counts.restarts or name in ("llama", "adapters"))
        drafted, counts = run(draft, 2, max_requests_per_batch=2, page_size=16)
        assert drafted == alone and counts.accepted
    finally:
        torch.set_num_threads(threads)
    if name != "adapters":
        tokens, options = requests[3]
        assert (
            fast.generate(
                torch.tensor([tokens]),
                max_new_tokens=options["max_new_tokens"],
                eos_token_id=None,
                do_sample=False,
            )[0, len(tokens) :].tolist()
            == alone[3][0]
        )


def test_no_python_runs_between_tokens():
    fast = pair()[1]
    with fast.continuous_batching_context_manager(continuous_batching_config=batching()) as manager:
        results(manager, [manager.add_request(tokens, max_new_tokens=50) for tokens in prompts()])
        assert manager.engine.decoder.python_steps <= 3 and manager.engine.counts.steps > 30


def test_a_prefix_is_not_shared_once_the_model_has_changed(tmp_path):
    base, (tokens,) = stock_model(), prompts([40])
    stocks = {name: saved_adapter(base, tmp_path / name, target_modules="all-linear") for name in "abc"}
    fast = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "a", "a")
    fast.load_adapter(tmp_path / "b", "b")
    ferrule.accelerate(fast)

    def edit(model):
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "input_layernorm" in name:
                parameter.data *= -1

    with fast.continuous_batching_context_manager(continuous_batching_config=batching()) as manager:

        def check(stock, **options):
            for rows in (40, 8):  # the second time it is shared
                before = manager.engine.counts.rows
                assert results(manager, [manager.add_request(tokens, max_new_tokens=1, **options)]) == [
                    alone(stock, tokens, 1)
                ]
                assert manager.engine.counts.rows - before == rows
            assert results(manager, [manager.add_request(tokens, max_new_tokens=9, **options)]) == [
                alone(stock, tokens, 9)
            ]

        check(stocks["a"])
        fast.set_adapter("b", inference_mode=True)
        check(stocks["b"])
        check(stocks["a"], adapter="a")
        peft.set_peft_model_state_dict(fast, peft.load_peft_weights(tmp_path / "c"), "a")
        check(stocks["c"], adapter="a")
        edit(fast), edit(stocks["c"])
        check(stocks["c"], adapter="a")
        for model in (fast, stocks["c"]):
            model.get_base_model().model.rotary_emb.inv_freq.data *= 0.25
        check(stocks["c"], adapter="a")


def test_the_rest_of_the_managers_interface():
    fast, (first, second) = pair()[1], prompts((5, 6))
    wanted = alone(fast, first, 6)

    async def handled(manager):
        got = asyncio.Queue()
        manager.register_result_handler("handled", got.put_nowait)
        manager.add_request(first, "handled", 6, streaming=True)
        return [(await got.get()).generated_tokens for _ in range(6)]

    with fast.continuous_batching_context_manager(persistent_manager=True) as manager:
        assert asyncio.run(handled(manager)) == [wanted[: n + 1] for n in range(6)]
        with manager.pause():
            names = manager.add_requests([second, first], 6, record_timestamps=True)
            assert manager.get_result(timeout=0.05) is None
        (result,) = manager.request_id_iter(names[1])
        assert (
            result.generated_tokens == wanted
            and result.timestamps == sorted(result.timestamps)
            and len(result.timestamps) == 6
        )
    assert manager.get_result().request_id == names[0] and manager.get_result() is None
    assert fast.init_continuous_batching() is manager
    manager.start()
    manager.add_request(first, max_new_tokens=2000)
    manager.stop(hard_stop=True)
    assert "the manager stopped before" in manager.get_result().error
    fast.destroy_cached_continuous_batching_manager()
    assert fast.init_continuous_batching() is not manager


def test_processors_that_the_engine_lacks_and_its_own_penalties():
    (stock, fast), (tokens,) = pair(), prompts([9])
    plain = alone(stock, tokens, 30)
    options = {"bad_words_ids": [plain[3:5]], "repetition_penalty": 1.2}
    assert together(fast, [tokens], 30, **options) == [alone(stock, tokens, 30, **options)] != [plain]
    with fast.continuous_batching_context_manager() as manager:
        (got,) = results(manager, [manager.add_request(tokens, max_new_tokens=90, presence_penalty=1000)])
    assert len({*got}) == 90


def test_the_cache_follows_the_containers_memory(monkeypatch):
    fast = pair()[1]
    monkeypatch.setattr(abi, "limits", lambda: abi.Limits(1, held_bytes(fast) + 2 * 100 * 8 * 512))
    assert fast.init_continuous_batching(None, batching()).engine.decoder.native.page_count == 100


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.delete_adapter("b"), "one of __base__, a, got b"),
        (lambda model: model.base_model.disable_adapter_layers(), "needs plain LoRA"),
    ],
)
def test_a_request_whose_adapter_goes_fails_alone(change, words):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    (fast := peft.get_peft_model(stock_model(), lora, "a")).add_adapter("b", lora)
    with ferrule.accelerate(fast).continuous_batching_context_manager() as manager:
        with manager.pause():
            names = [manager.add_request([3, 4], max_new_tokens=1000, adapter="b")]
            names.append(manager.add_request([5], max_new_tokens=3, do_sample=torch.ones(2)))
        with manager.pause():
            change(fast)
            names.append(manager.add_request([3, 4], max_new_tokens=5, eos_token_id=torch.tensor([97])))
        lost, bad, good = results(manager, names)
    assert words in lost and "ambiguous" in bad and good == alone(fast, [3, 4], 5)


def test_lengths_and_penalties_on_the_prompt():
    (stock, fast), (tokens,) = pair(), prompts([30])
    options = {"max_length": 45, "encoder_repetition_penalty": 3.0}
    assert (
        together(fast, [tokens], None, **options)
        == [alone(stock, tokens, None, **options)]
        != [alone(stock, tokens, 15)]
    )


def test_an_answer_is_cancelled_by_its_own_name():
    config = hf.GenerationConfig(do_sample=True, num_return_sequences=3, max_new_tokens=9)
    with pair()[1].continuous_batching_context_manager(config) as manager, manager.pause():
        manager.add_request([1], 7), manager.add_request([1], "x")
        manager.cancel_request(7), manager.cancel_request("x__child#0")
    assert {result.request_id for result in manager} == {"x", "x__child#1"}


def test_the_order_of_active_adapters_changes_no_bit():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    (fast := peft.get_peft_model(stock_model(), lora, "a")).add_adapter("b", lora)
    fast.base_model.set_adapter(["b", "a"])
    requests = [([3, 4], {"max_new_tokens": 9}), ([5], {"max_new_tokens": 9, "adapter": "a"})]
    with ferrule.accelerate(fast).continuous_batching_context_manager(
        continuous_batching_config=batching(return_logprobs=True)
    ) as manager:
        assert scored(manager, requests[:1]) == scored(manager, requests)[:1]


def test_a_trace_is_never_judged_by_the_first_request(monkeypatch):
    """Some short prompts make a rounded model chaotic, so that a program and the model's own code part."""
    agree, fast = verification._agree_in_norm, pair(options={"weights": "int8"})[1]
    monkeypatch.setattr(
        verification, "_agree_in_norm", lambda got, *rest: got.shape[1] > 2 and agree(got, *rest)
    )
    together(fast, [[1, 2]], 1)
    assert is_one_program(fast)
    fast(prompt(1, 2), use_cache=False), fast(prompt(1, 5), use_cache=False)
    assert is_one_program(fast), "a later call gets another try"

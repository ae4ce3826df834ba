import copy
import gc
import pickle
import signal
import weakref

import pytest
import torch
import transformers as hf

import ferrule
from ferrule.cli import main
from ferrule.models.weights.packed import held_bytes
from model_support import (
    CONFIGS,
    assert_generates_as_programs,
    assert_logits,
    assert_same_generation,
    is_one_program,
    left_padded,
    pair,
    prompt,
    save_tokenizer,
    stock_model,
    with_operators,
)
from support import python, raises


@pytest.mark.parametrize("name", CONFIGS)
def test_programs_give_the_stock_models_tokens(name, tier):
    stock, fast = pair(name)
    assert_generates_as_programs(stock, fast, prompt())
    assert_generates_as_programs(stock, fast, *left_padded())
    assert "1 program of" in ferrule.describe(fast)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scaling(rope):
    models = pair(rope_parameters=rope | {"rope_theta": 100.0}, max_position_embeddings=16)
    assert_same_generation(*models, prompt())
    # Dynamic scaling changes the model at each step, so only its layers can be programs.
    whole = "2 x LlamaDecoderLayer" if rope["rope_type"] == "dynamic" else "LlamaForCausalLM"
    assert f"{whole}: 1 program" in ferrule.describe(models[1])


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"use_cache": False}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}],
    ids=str,
)
def test_other_ways_to_generate(name, options):
    assert_generates_as_programs(*pair(name), prompt(1, 5).repeat(1, 3), **options)


def test_sampling_draws_the_same_tokens():
    tokens, results = prompt(2), []
    for model in pair():
        torch.manual_seed(1)
        results.append(
            model.generate(tokens, do_sample=True, top_p=0.9, max_new_tokens=12, num_return_sequences=2)
        )
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_a_mask_with_holes(name):
    mask = torch.tensor([[1, 1, 0, 0, 1, 0, 1, 1], [0, 1, 1, 1, 1, 1, 0, 1]])
    assert_generates_as_programs(*pair(name), prompt(2, 8), mask)


@pytest.mark.parametrize(
    "arguments",
    [
        {"output_hidden_states": True},
        {"attention_mask": torch.randn(1, 1, 11, 11)},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]]), "use_cache": False},
        {"is_causal": False},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_unusual_arguments(arguments):
    (stock, fast), tokens = pair(), prompt()
    for _ in range(3):
        got, wanted = fast(tokens, **arguments), stock(tokens, **arguments)
        assert_logits((got.logits, got.hidden_states or ()), (wanted.logits, wanted.hidden_states or ()))
    assert is_one_program(fast)


def test_with_an_unknown_cache_the_parts_that_do_not_see_it_are_programs():
    stock, fast = pair()
    kind, tokens = type("OwnCache", (hf.StaticCache,), {}), prompt()
    got, wanted = (model(tokens, past_key_values=kind(stock.config, 16)).logits for model in (fast, stock))
    assert_logits(got, wanted)
    assert "since an argument is a OwnCache" in ferrule.describe(fast)
    assert "2 x LlamaMLP: 1 program of 2 steps" in ferrule.describe(fast)


def test_other_arguments_of_forward():
    (stock, fast), tokens = pair(), prompt(2)
    embedded = stock.model.embed_tokens(tokens)
    for call in (
        lambda model: model(inputs_embeds=embedded, labels=tokens, return_dict=False)[:2],
        lambda model: model.model(tokens, return_dict=False, use_cache=False),
    ):
        got, used = with_operators(call, fast)
        assert_logits(got, call(stock))
        assert "ferrule::project" in used


def halve(module, args, output):
    return output / 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(halve),
        lambda model: model.model.layers[1].register_forward_pre_hook(lambda module, args: (args[0] * 2,)),
        lambda model: model.model.norm.register_forward_hook(halve),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
        lambda model: setattr(model.model.layers[0].mlp, "forward", lambda x: x),
        lambda model: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
        lambda model: setattr(model.model, "layers", model.model.layers[:1]),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
        lambda model: setattr(
            model.model.layers[0].input_layernorm, "weight", torch.nn.Parameter(torch.ones(64), False)
        ),
        lambda model: model.model.layers[0].input_layernorm.weight.mul_(2),
    ],
)
def test_a_change_between_calls_is_honoured(change):
    (stock, fast), tokens = pair(), prompt()
    before = fast(tokens).logits
    change(stock), change(fast)
    assert_logits(fast(tokens).logits, stock(tokens).logits)
    assert not torch.allclose(before, stock(tokens).logits, atol=0.01)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize(
    ("weights", "kv_cache"),
    [("int8", None), ("bfloat16", None), (None, "int8"), (None, "bfloat16"), ("int8", "float16")],
)
def test_smaller_weights_and_caches_stay_close(name, weights, kv_cache):
    options = {
        "weights": weights,
        "kv_cache": kv_cache,
        "activations": "int16" if weights == "int8" else None,
    }
    (stock, fast), (tokens, mask) = pair(name, options), left_padded()
    cache, wanted = hf.DynamicCache(), stock(tokens, attention_mask=mask).logits[:, -1]
    fast(tokens[:, :10], attention_mask=mask[:, :10], past_key_values=cache)
    got, used = with_operators(fast, tokens[:, 10:], attention_mask=mask, past_key_values=cache)
    assert 1e-5 < (got.logits[:, -1] - wanted).norm() / wanted.norm() < 0.05
    assert cache.layers[1].buffer.keys.dtype == getattr(torch, kv_cache or "float32")
    assert is_one_program(fast) and ("ferrule::quantized_attention" in used) == (kv_cache == "int8")


def test_int8_weights_equal_the_stock_model_on_the_rounded_weights():
    stock, fast = pair("qwen2", {"weights": "int8", "activations": "int16"})
    stock.load_state_dict(fast.state_dict())
    tokens = prompt(2)
    torch.testing.assert_close(fast(tokens).logits, stock(tokens).logits, rtol=0, atol=5e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_a_16_bit_model_is_no_further_from_float32_than_the_stock_one(name, dtype):
    stock, tokens = stock_model(name).to(dtype), prompt(4)
    exact = copy.deepcopy(stock).float()(tokens).logits
    got = ferrule.accelerate(copy.deepcopy(stock), kv_cache="float16")(
        tokens, past_key_values=hf.DynamicCache()
    ).logits
    assert got.dtype == dtype and (got - exact).norm() < 1.2 * (stock(tokens).logits - exact).norm()


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_weights_are_held_once(name):
    stock = stock_model(name, intermediate_size=96, vocab_size=96)
    size, original = held_bytes(stock), weakref.ref(stock.model.layers[0].mlp.up_proj.weight)
    assert held_bytes(ferrule.accelerate(copy.deepcopy(stock))) == size
    assert held_bytes(ferrule.accelerate(stock, "int8")) < 0.35 * size
    gc.collect()
    assert original() is None


@pytest.mark.parametrize("name", ["llama", "llama with biases", "gpt2", "granitemoe"])
def test_save_pretrained_writes_the_original_checkpoint(name, tmp_path):
    for model, folder in zip(pair(name), "ab", strict=True):
        model.save_pretrained(tmp_path / folder)
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


@pytest.mark.parametrize("name", ["llama", "gpt2", "granitemoe"])
def test_load_state_dict_packs_the_new_weights(name):
    other, fast = stock_model(name), pair(name)[1]
    fast(prompt())
    fast.load_state_dict(other.state_dict())
    assert "ferrule::project" in assert_generates_as_programs(other, fast, prompt())[1]


def test_a_packed_weight_can_be_read_but_not_changed():
    stock, fast = pair()
    weight, original = fast.lm_head.weight, stock.lm_head.weight
    assert (weight.shape, weight.dtype) == (original.shape, original.dtype)
    assert torch.equal(weight.T, original.T) and torch.equal(torch.cat([weight.data, weight])[97:], original)
    for change in (
        lambda: weight.data.zero_(),
        lambda: weight[5].data.zero_(),
        lambda: weight.T.chunk(2)[1].zero_(),
        lambda: torch.add(original, 1, out=weight),
        lambda: weight.__setitem__(0, 1),
        lambda: torch.nn.init.normal_(weight),
        lambda: setattr(weight, "data", original),
        lambda: setattr(fast.lm_head, "weight", original),
    ):
        with raises("a packed weight cannot be changed"):
            change()
    assert torch.equal(torch.as_tensor(weight, dtype=torch.float64), original.double())
    assert weight.tolist() == original.tolist() and not weight.detach().numpy().flags.writeable
    fast.tie_weights()
    for options in ({}, {"exclude_embeddings": True}):
        assert fast.num_parameters(**options) == stock.num_parameters(**options)


def test_an_accelerated_model_is_for_inference_only():
    stock, fast = pair()
    assert ferrule.accelerate(fast) is fast and not any(p.requires_grad for p in fast.parameters())
    fast(prompt())
    for model in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert model.eval().to("cpu").float() is model and model.model.forward.model is model.model
        assert_generates_as_programs(stock, model, prompt())
        with raises("for inference only"):
            model.train()
        with raises("keeps its dtype and device"):
            model.half()
    for model in (fast, pair("gpt2")[1]):
        with raises("cannot honour output_attentions", ValueError):
            model(prompt(), output_attentions=True)


def test_the_gradient_of_the_inputs():
    embedded = torch.randn(1, 5, 64, requires_grad=True)
    got, wanted = (
        torch.autograd.grad(model(inputs_embeds=embedded).logits.sum(), embedded) for model in pair()
    )
    assert_logits(got, wanted)


def test_what_it_cannot_do_is_refused():
    stock, fast = pair()
    with raises("must be a torch.nn.Module or a pipeline, got str", TypeError):
        ferrule.accelerate("gpt2")
    with raises("weights must be None or one of 'int8'", ValueError):
        ferrule.accelerate(stock, weights="int3")
    with raises("load it again", ValueError):
        ferrule.accelerate(fast, weights="int8")
    with raises("needs torch.distributed.init_process_group"):
        ferrule.accelerate(stock, tensor_parallel=True)
    with raises("got torch.float64 on cpu", ValueError):
        ferrule.accelerate(stock.double())
    assert stock.config._attn_implementation == "eager" and "not been accelerated" in ferrule.describe(stock)


@pytest.mark.parametrize("kv_cache", [None, "float16"])
def test_whisper(kv_cache):
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 40))
    }
    config = hf.WhisperConfig(
        vocab_size=97, d_model=32, num_mel_bins=8, max_source_positions=20, init_std=0.2, pad_token_id=0, bos_token_id=1,
        eos_token_id=2, decoder_start_token_id=1, begin_suppress_tokens=None, **sizes,
    )  # fmt: skip
    stock, sound = hf.WhisperForConditionalGeneration(config).eval(), torch.randn(2, 8, 40)
    fast = ferrule.accelerate(copy.deepcopy(stock), kv_cache=kv_cache)
    got, used = with_operators(fast.generate, sound, max_new_tokens=8)
    assert torch.equal(got, stock.generate(sound, max_new_tokens=8)) and got.shape[1] > 3
    assert used >= {"ferrule::attention", "ferrule::project"} and is_one_program(fast)
    fast.set_attn_implementation("eager")  # as asking for timestamps does
    assert torch.equal(got, fast.generate(sound, max_new_tokens=8))


@pytest.fixture
def checkpoint(tmp_path):
    stock, tokenizer = stock_model(), save_tokenizer(tmp_path)
    stock.save_pretrained(tmp_path)
    return (
        tmp_path,
        tokenizer,
        tokenizer.decode(stock.generate(torch.tensor([[5, 9, 33]]), max_new_tokens=7)[0]),
    )


def test_a_pipeline(checkpoint):
    folder, tokenizer, wanted = checkpoint
    pipeline = ferrule.accelerate(hf.pipeline("text-generation", str(folder), tokenizer=tokenizer))
    got = pipeline("w5 w9 w33", max_new_tokens=7, do_sample=False)
    assert got[0]["generated_text"].replace(" ", "") == wanted.replace(" ", "") and is_one_program(
        pipeline.model
    )


def test_the_generate_command(checkpoint, capsys):
    folder, _, wanted = checkpoint
    command = ["generate", str(folder), "--prompt", "w5 w9 w33", "--max-new-tokens", "7"]
    assert main(command) == 0
    printed = capsys.readouterr()
    assert (
        printed.out.strip() == wanted
        and "prefill 3 tokens at" in printed.err
        and "decode 6 at" in printed.err
    )
    assert main([*command, "--weights", "int8"]) == 0 and "PackedLinear of int8" in capsys.readouterr().err
    assert main([*command, "--prompt", ""]) == 1 and "needs a prompt" in capsys.readouterr().err


def test_ctrl_c_ends_the_command_quietly(checkpoint, monkeypatch):
    monkeypatch.setattr(
        hf.LlamaForCausalLM, "forward", lambda *args, **kwargs: signal.raise_signal(signal.SIGINT)
    )
    assert main(["generate", str(checkpoint[0]), "--prompt", "w5"]) == 130


def test_a_model_whose_attention_cannot_be_replaced_keeps_its_own():
    config = hf.BloomConfig(vocab_size=97, hidden_size=32, n_layer=1, n_head=2, initializer_range=0.2)
    stock = hf.AutoModelForCausalLM.from_config(config).eval()
    with raises("kv_cache must be None", ValueError):
        ferrule.accelerate(stock, kv_cache="int8")
    fast = ferrule.accelerate(copy.deepcopy(stock))
    used = assert_same_generation(stock, fast, prompt())[1]
    assert (
        "ferrule::project" in used
        and "ferrule::attention" not in used
        and "the model's own" in ferrule.describe(fast)
    )


@pytest.mark.parametrize(("name", "kind"), [("mistral", hf.LlamaForCausalLM), ("qwen2", hf.Qwen2ForCausalLM)])
def test_the_window_follows_the_models_class_and_not_its_config(name, kind):
    config = CONFIGS[name](attention_bias=False, mlp_bias=False)
    config.model_type = "mine"
    stock, tokens = kind(config).eval(), prompt()
    fast = ferrule.accelerate(copy.deepcopy(stock))
    assert_logits(fast(tokens, use_cache=False).logits, stock(tokens, use_cache=False).logits)
    assert is_one_program(fast)


def test_a_layer_with_a_config_of_its_own():
    stock, tokens = stock_model("gpt2"), prompt()
    stock.transformer.h[1] = copy.deepcopy(stock.transformer.h[1])
    assert_logits(ferrule.accelerate(copy.deepcopy(stock))(tokens).logits, stock(tokens).logits)


def test_kv_cache_reaches_a_model_that_skips_its_base():
    config = hf.OPTConfig(
        vocab_size=97, hidden_size=32, ffn_dim=32, num_hidden_layers=1, num_attention_heads=2
    )
    fast = ferrule.accelerate(hf.OPTForCausalLM(config), kv_cache="int8")
    assert "ferrule::quantize_per_token" in with_operators(fast.generate, prompt(), max_new_tokens=2)[1]


def test_export_and_compile():
    (stock, fast), tokens = pair(), prompt()
    exported = torch.export.export(fast, (tokens,), {"use_cache": False}).module()
    for model in (exported, torch.compile(fast, fullgraph=True, backend="eager")):
        assert_logits(model(tokens, use_cache=False).logits, stock(tokens).logits)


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


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2"])
@pytest.mark.parametrize("count", [2, 3])
def test_a_model_wide_enough_for_threads(name, count, threads):
    sizes = {"hidden_size": 512, "intermediate_size": 1100, "vocab_size": 2003, "initializer_range": 0.05}
    threads(count)
    stock, fast = pair(name, **sizes)
    assert_same_generation(stock, fast, prompt(1, 150), max_new_tokens=4)
    assert_same_generation(stock, fast, *left_padded(), max_new_tokens=4)


def test_an_option_of_attention_that_is_not_known_is_refused():
    q, module = (
        torch.randn(1, 2, 3, 8),
        type("Unread", (torch.nn.Module,), {"forward": eval("lambda self: 0")})(),
    )
    with raises("cannot honour block_indices", ValueError):
        hf.AttentionInterface()["ferrule"](module, q, q, q, None, block_indices=torch.zeros(1))


def test_an_older_transformers_is_refused_before_anything_changes(tmp_path):
    metadata = tmp_path / "transformers-5.16.1.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: transformers\nVersion: 5.16.1\n")
    done = python("import ferrule; ferrule.accelerate(None)", check=False, PYTHONPATH=str(tmp_path))
    assert "needs transformers 5.17 or newer, but this is 5.16.1" in done.stderr

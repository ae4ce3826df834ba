import copy

import pytest
import tokenizers
import torch
import transformers as hf
from packaging.version import Version

import ferrule
from ferrule._capture.partition import function_name
from ferrule.models.adapters import wrapped_model
from ferrule.models.summary import latest_calls

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
CONFIGS = {
    "llama": lambda **more: hf.LlamaConfig(**SIZES | {"tie_word_embeddings": True} | more),
    "llama with biases": lambda **more: hf.LlamaConfig(**SIZES | more, attention_bias=True, mlp_bias=True),
    "mistral": lambda **more: hf.MistralConfig(**SIZES | more, sliding_window=6),
    "qwen2": lambda **more: hf.Qwen2Config(
        **SIZES | more, use_sliding_window=True, sliding_window=6, max_window_layers=1
    ),
    "qwen3": lambda **more: hf.Qwen3Config(**SIZES | more, head_dim=22),
    "gemma2": lambda **more: hf.Gemma2Config(
        **SIZES | more, head_dim=16, sliding_window=6, attn_logit_softcapping=0.5
    ),
    "granitemoe": lambda **more: hf.GraniteMoeConfig(
        **SIZES | {"intermediate_size": 40} | more, num_local_experts=5, num_experts_per_tok=2
    ),
    "gpt2": lambda initializer_range=0.2: hf.GPT2Config(
        vocab_size=97,
        n_embd=64,
        n_layer=2,
        n_head=4,
        initializer_range=initializer_range,
        eos_token_id=None,
        bos_token_id=0,
    ),
}
newest_transformers = pytest.mark.skipif(
    Version(hf.__version__).release < (5, 27),
    reason="older releases of transformers cannot do this themselves",
)
GREEDY = {"do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}


def stock_model(name="llama", **more):
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name](**more), attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start as ones and biases as zeros, which would hide a mix-up
            parameter.data += torch.randn_like(parameter) / 5
    return model.eval().requires_grad_(False)


def use_every_expert(model):
    """So that rounding cannot change which experts a token gets. They still come in the order of their scores."""
    for module in model.modules():
        if hasattr(module, "top_k"):
            module.top_k = model.config.num_experts_per_tok = model.config.num_local_experts


def pair(name="llama", options=None, **more):
    stock = stock_model(name, **more)
    return stock, ferrule.accelerate(copy.deepcopy(stock), **options or {})


def prompt(batch=1, length=11):
    return torch.randint(1, 97, (batch, length))


def left_padded():
    mask = (torch.arange(11) >= torch.tensor([[0], [4], [9]])).long()
    return prompt(3) * mask, mask


def with_operators(function, *args, **kwargs):
    with ferrule.profile() as profile:
        result = function(*args, **kwargs)
    return result, {row.op for row in profile.rows}


def assert_logits(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3)


def assert_same_generation(stock, fast, tokens, mask=None, **options):
    mask = torch.ones_like(tokens) if mask is None else mask
    options = GREEDY | {"attention_mask": mask, "max_new_tokens": 12} | options
    got, used = with_operators(fast.generate, tokens, **options)
    wanted = stock.generate(tokens, **options)
    assert torch.equal(got.sequences, wanted.sequences)
    assert_logits(got.logits, wanted.logits)
    return got, used


def is_one_program(model):
    """Whether its latest call was one program, with nothing in PyTorch."""
    _, latest = next(latest_calls(wrapped_model(model)))
    assert not isinstance(latest, str), latest
    assert not (work := [*map(function_name, latest.in_torch)]), work
    return len(latest.programs) == 1


def assert_generates_as_programs(stock, fast, *inputs, **options):
    got, used = assert_same_generation(stock, fast, *inputs, **options)
    assert is_one_program(fast)
    return got, used


def save_tokenizer(folder):
    """Its words are w0 to w96."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(97)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} w1 {% endfor %}"
    tokenizer.save_pretrained(folder)
    return tokenizer


def alone(model, tokens, count=10, **options):
    ids = torch.tensor([tokens])
    return model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, pad_token_id=0, **options
    )[0, len(tokens) :].tolist()


def batching(**options):
    return hf.ContinuousBatchingConfig(**{"page_size": 8, "max_batch_tokens": 32} | options)


def together(model, inputs, count=10, config=None, **options):
    outputs = model.generate_batch(
        inputs, hf.GenerationConfig(max_new_tokens=count, **options), config or batching()
    )
    return [output.error or output.generated_tokens for output in outputs.values()]

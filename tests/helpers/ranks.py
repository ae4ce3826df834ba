"""What each process of test_tensor_parallel.py runs."""

import copy
import sys
from pathlib import Path

import torch
import transformers as hf
from torch import distributed

import ferrule
from ferrule.models.private import HAS_BATCHING
from ferrule.models.weights.packed import held_bytes
from gguf_support import small_model, write_gguf
from model_support import SIZES, assert_logits, assert_same_generation, left_padded, prompt, stock_model
from support import raises

GEMMA_3N = {"head_dim": 16, "intermediate_size": [96, 96], "num_kv_shared_layers": 0, "pad_token_id": 0}
GEMMA_3N |= {
    "activation_sparsity_pattern": [0.95, 0.0],
    "layer_types": ["sliding_attention", "full_attention"],
}
GEMMA_3N |= {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}

distributed.init_process_group("gloo")
torch.manual_seed(0)
for name, more, share in [
    ("llama", {}, 0.56),
    ("llama with biases", {}, 0.56),
    ("mistral", {}, 0.56),
    ("qwen2", {"num_key_value_heads": 1}, 0.62),
    ("qwen3", {"num_attention_heads": 9, "num_key_value_heads": 3}, 0.65),
]:
    stock = stock_model(name, **more)
    fast = ferrule.accelerate(copy.deepcopy(stock), tensor_parallel=True)
    used = assert_same_generation(stock, fast, *left_padded())[1]
    assert "ferrule::project" in used and "ForCausalLM: 5 programs" in ferrule.describe(fast), (
        ferrule.describe(fast)
    )
    assert "ferrule::get_masked_input_and_mask" in used
    assert held_bytes(fast) < share * held_bytes(stock)
    tokens = prompt(2)
    assert_logits(*(model(tokens, output_hidden_states=True).hidden_states for model in (fast, stock)))

assert_same_generation(stock, fast, prompt(), num_beams=2)
small = ferrule.accelerate(copy.deepcopy(stock), "int8", "int8", tensor_parallel=True)
assert (small(tokens).logits - stock(tokens).logits).norm() < 0.05 * stock(tokens).logits.norm()
wide = stock_model(hidden_size=256, intermediate_size=600, initializer_range=0.03)
errors = [
    (
        ferrule.accelerate(copy.deepcopy(wide), "int4", tensor_parallel=shared)(tokens).logits
        - wide(tokens).logits
    ).norm()
    for shared in (True, False)
]
assert errors[0] < 1.2 * errors[1] < 0.3 * wide(tokens).logits.norm(), errors

folder = Path(sys.argv[1])
if distributed.get_rank() == 0:
    stock_model(hidden_size=512, intermediate_size=1024, initializer_range=0.03).save_pretrained(
        folder / "float"
    )
    ferrule.from_pretrained(folder / "float", "int4").save_pretrained(folder / "int4")
    write_gguf(folder / "Q4_0.gguf", "llama", small_model("llama"), "Q4_0")
distributed.barrier()
for name, most in (("float", 1e-5), ("int4", 0.03), ("Q4_0.gguf", 0.03)):
    whole, share = (
        ferrule.from_pretrained(folder / name, tensor_parallel=shared) for shared in (False, True)
    )
    assert (share(tokens).logits - whole(tokens).logits).norm() < most * whole(tokens).logits.norm(), name
    assert held_bytes(share) < 0.6 * held_bytes(whole), name

for shared in (False, True):
    with ferrule.profile() as profile:
        ferrule.from_pretrained(folder / "float", "int4", tensor_parallel=shared)
    for op, whole in (
        ("quantize_with_feedback", "[1024, 512]"),
        ("matmul", "[128, 1024]"),
    ):  # a weight; its inputs
        shapes = " ".join(row.shapes for row in profile.rows if row.op == f"ferrule::{op}")
        assert (whole in shapes) != shared, "only a model that is not shared may read a whole MLP"

torch.manual_seed(distributed.get_rank())
sampled = fast.generate(tokens, do_sample=True, max_new_tokens=8)
torch.manual_seed(0)
assert torch.equal(sampled, stock.generate(tokens, do_sample=True, max_new_tokens=8))

for config, most in (
    (hf.Phi3Config(**SIZES, pad_token_id=0), 0.56),  # fused layers, whose outputs are gathered
    (hf.Olmo2Config(**SIZES, pad_token_id=0), 0.56),  # a norm over all the heads
    (hf.Gemma3nTextConfig(**SIZES | GEMMA_3N), 0.9),  # its first MLP takes a mean over its columns
    (hf.Gemma3TextConfig(**SIZES, head_dim=16, sliding_window=6), 0.62),
    (hf.Qwen3MoeConfig(**SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16), 0.8),
):
    other = (
        hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    )
    shared = ferrule.accelerate(copy.deepcopy(other), tensor_parallel=True)
    assert_same_generation(other, shared, prompt())
    assert held_bytes(shared) < most * held_bytes(other), (
        config.model_type,
        held_bytes(shared) / held_bytes(other),
    )


def check_the_engine():
    inputs = [prompt(1, length)[0].tolist() * 3 for length in (1, 5, 30)]
    wanted = [
        stock.generate(torch.tensor([one]), max_new_tokens=30, pad_token_id=0)[0, len(one) :].tolist()
        for one in inputs
    ]
    for draft in (None, copy.deepcopy(stock)):
        ferrule.accelerate(fast, draft=draft)
        outputs = fast.generate_batch(inputs, hf.GenerationConfig(max_new_tokens=30))
        assert [output.generated_tokens for output in outputs.values()] == wanted
        assert fast.generate(torch.tensor(inputs[1:2]), max_new_tokens=30)[0, 15:].tolist() == wanted[1]
        assert "on the engine" in ferrule.describe(fast)

    biased = stock_model("llama with biases")
    shared = ferrule.accelerate(copy.deepcopy(biased), tensor_parallel=True)
    config = hf.ContinuousBatchingConfig(page_size=8)
    with shared.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        for _ in range(2):
            manager.add_request(inputs[2], max_new_tokens=5)
            assert (
                manager.get_result().generated_tokens
                == biased.generate(torch.tensor(inputs[2:]), max_new_tokens=5)[0, -5:].tolist()
            )
            for model in (biased, shared):  # only the first rank has this bias
                if (bias := model.model.layers[0].self_attn.o_proj.bias) is not None:
                    bias.data *= -1
        for _ in range(2):
            with manager.pause():
                assert_logits(shared(tokens).logits, biased(tokens).logits)


if HAS_BATCHING:
    check_the_engine()

with raises("the same input_ids", ValueError):
    fast(torch.tensor([[distributed.get_rank()]]))
with raises("input_ids must be from 0 to 96", IndexError):
    fast(torch.tensor([[97]]))
with raises("each rank has only a part"):
    fast.save_pretrained("unused")
with raises("num_attention_heads must be at least the 2 ranks, got 1", ValueError):
    ferrule.accelerate(stock_model(num_attention_heads=1, num_key_value_heads=1), tensor_parallel=True)
with raises("tensor_parallel needs a model with a tp_plan", ValueError):
    ferrule.accelerate(stock_model("gpt2"), tensor_parallel=True)
print(f"rank {distributed.get_rank()} agrees")
distributed.destroy_process_group()

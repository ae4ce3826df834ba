import copy

import peft
import pytest
import torch

import ferrule
from model_support import (
    assert_logits,
    assert_same_generation,
    is_one_program,
    left_padded,
    prompt,
    stock_model,
    with_operators,
)
from support import raises

CONFIGS = {
    "a": {"r": 8, "lora_alpha": 4, "target_modules": "all-linear"},
    "b": {"r": 8, "lora_alpha": 4, "target_modules": "all-linear"},
    "c": {"r": 3, "lora_alpha": 2, "target_modules": ["q_proj", "down_proj", "c_attn"], "use_rslora": True},
}


def config(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)


def adapted(name="llama"):
    model = peft.get_peft_model(stock_model(name), config(**CONFIGS["a"]), "a")
    for other in "bc":
        model.add_adapter(other, config(**CONFIGS[other]))
    return model.eval().requires_grad_(False)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_a_mixed_batch_matches_pefts(name, options):
    stock = adapted(name)
    fast = ferrule.accelerate(copy.deepcopy(stock))
    for names in (["b", "__base__", "a"], ["c", "a", "c"]):
        used = assert_same_generation(stock, fast, *left_padded(), adapter_names=names, **options)[1]
        assert "ferrule::lora_add_" in used and is_one_program(fast)
    assert "LoRA layer" in ferrule.describe(fast)


def double_b(model):
    for name, parameter in model.named_parameters():
        if "lora_B.a" in name:
            parameter.data = parameter.data * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_adapter("c"),
        lambda model: model.base_model.set_adapter(["a", "b"]),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.model.model.layers[0].mlp.up_proj.scale_layer(3),
        lambda model: model.model.model.layers[0].mlp.up_proj.lora_A["a"].weight.mul_(3),
        double_b,
    ],
)
@torch.no_grad()
def test_pefts_own_controls_still_work(change):
    stock, tokens = adapted(), prompt(2)
    fast = copy.deepcopy(ferrule.accelerate(copy.deepcopy(stock)))
    before = fast(tokens).logits
    change(stock), change(fast)
    assert_logits(fast(tokens).logits, stock(tokens).logits)
    assert not torch.allclose(before, stock(tokens).logits, atol=0.01)


def test_adapters_load_onto_an_accelerated_model_and_save_from_it(tmp_path):
    torch.manual_seed(3)
    stock = adapted()
    ferrule.accelerate(copy.deepcopy(stock)).save_pretrained(tmp_path, save_embedding_layers=False)
    torch.manual_seed(3)
    fast = peft.PeftModel.from_pretrained(ferrule.accelerate(stock_model()), tmp_path / "a", "a")
    assert_same_generation(stock, fast, prompt())
    ferrule.accelerate(fast).load_adapter(tmp_path / "c", "c")
    assert "ferrule::lora_add_" in assert_same_generation(stock, fast, prompt(2), adapter_names=["c", "a"])[1]


def test_other_kinds_of_lora_are_left_to_peft():
    stock = peft.get_peft_model(stock_model(), config(**CONFIGS["a"], use_dora=True)).eval()
    fast, tokens = ferrule.accelerate(copy.deepcopy(stock)), prompt()
    got, used = with_operators(fast, tokens)
    assert_logits(got.logits, stock(tokens).logits)
    assert "ferrule::lora_add_" not in used


def test_what_cannot_be_done_is_refused():
    fast = ferrule.accelerate(adapted())
    with raises("non-existing adapter", ValueError):
        fast(prompt(), adapter_names=["d"])
    with raises("a packed weight cannot be changed"):
        fast.merge_and_unload()
    with raises("for inference only"):
        fast.train()


def test_an_adapter_of_tied_tokens_loads_onto_an_accelerated_model(tmp_path):
    base, tokens = stock_model(), prompt()
    fast = ferrule.accelerate(copy.deepcopy(base))
    stock = peft.get_peft_model(
        base, config(target_modules=["q_proj"], trainable_token_indices=[1, 2, 3])
    ).eval()
    stock.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_logits(peft.PeftModel.from_pretrained(fast, tmp_path)(tokens).logits, stock(tokens).logits)

"""Pickles every kind of object that the installed release can put in a pickle: record_pickles.py FOLDER"""

import io
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers as hf
from torch import distributed, nn

import ferrule
import ferrule.models

SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "eos_token_id": None}
TOKENS = torch.arange(1, 10)[None]


def causal(kind=hf.LlamaConfig, **more):
    return hf.AutoModelForCausalLM.from_config(kind(**SIZES | more)).eval()


def speaking(model, cache=None):
    """The first call is traced and the second is a program, as most calls are."""
    model(TOKENS)
    sample = {"model": model, "input": TOKENS, "output": model(TOKENS).logits}
    sample["cache"] = model(TOKENS[:, :-1], cache=cache, use_cache=True).cache
    return sample


def computing(model, x, call=None):
    (call or model)(x)
    return {"model": model, "input": x, "output": (call or model)(x)[0]}


def with_own_forward(model):
    model.forward = model.forward
    return model


def shared(is_packed):
    """A layer whose class has been patched is not packed."""
    model = causal()
    with mock.patch.object(nn.Linear, "forward"), mock.patch.object(nn.Embedding, "forward"):
        model = model if is_packed else ferrule.accelerate(model, tensor_parallel=True)
    return ferrule.accelerate(model, tensor_parallel=True)


def of_every_release():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, r=2)
    yield "lora", speaking(ferrule.accelerate(peft.get_peft_model(causal(), lora), "int8"))
    model = ferrule.accelerate(causal(hf.MistralConfig, sliding_window=4), "float16", "int8")
    yield "sliding", speaking(model, ferrule.models.PreallocatedCache(config=model.config))
    yield "shared", speaking(shared(True))
    model = ferrule.accelerate(causal(tie_word_embeddings=True), kv_cache="float16")
    yield "base", computing(model.model, TOKENS)
    yield "part", computing(model.model.layers[0].mlp, torch.randn(3, 16))
    yield "norm", computing(model.model.norm, torch.randn(3, 16))
    yield "weight", {"weight": model.lm_head.weight, "values": model.lm_head.weight.clone()}
    yield "method", {"generate": model.generate, "tokens": model.generate(TOKENS, max_new_tokens=4)}
    yield "functions", {name: getattr(ferrule.models, name) for name in ferrule.models.__all__}


def since_0_2():
    yield "int4", speaking(ferrule.accelerate(causal(tie_word_embeddings=True), "int4", "int8"))
    experts = causal(hf.GraniteMoeConfig, num_local_experts=2, num_experts_per_tok=1)
    yield "experts", speaking(ferrule.accelerate(experts, "int8"))
    yield "scaled_embedding", speaking(ferrule.accelerate(causal(hf.Gemma3TextConfig, head_dim=8), "int8"))
    yield "shared_unpacked", speaking(shared(False))
    yield "own_forward", speaking(ferrule.accelerate(with_own_forward(causal()), kv_cache="float16"))
    with tempfile.TemporaryDirectory() as folder:
        ferrule.accelerate(causal(), "int8").save_pretrained(folder)
        yield "loaded", speaking(ferrule.from_pretrained(folder))
    plain = nn.Sequential(nn.Sequential(nn.Linear(8, 16), nn.GELU()), nn.Linear(16, 4))
    yield "plain", computing(ferrule.accelerate(plain, "int8"), torch.randn(3, 8))
    layers = ferrule.accelerate(nn.ModuleList([nn.Linear(8, 4)]))
    yield "container", computing(layers, torch.randn(3, 8), layers[0])


def since_0_3():
    layers = {
        "num_hidden_layers": 2,
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
    }
    yield "hybrid", speaking(ferrule.accelerate(causal(hf.Lfm2Config, **layers), "int8"))
    yield "excluded", speaking(ferrule.accelerate(causal(), "int4", exclude=["lm_head"]))
    for dims, kind in ((1, nn.Conv1d), (2, nn.Conv2d)):
        model = ferrule.accelerate(nn.Sequential(kind(4, 6, 3, padding=1), nn.ReLU()))
        yield f"convolution_{dims}d", computing(model, torch.randn(2, 4, *[5] * dims))
    weight = next(ferrule.accelerate(nn.Linear(8, 4), "int8").parameters())
    yield "parameter", {"weight": weight, "values": weight.clone()}


def main(folder):
    torch.manual_seed(0)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    makers = [of_every_release, since_0_2, since_0_3][: int(ferrule.__version__.split(".")[1])]
    with zipfile.ZipFile(folder / "pickles.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for name, sample in (item for maker in makers for item in maker()):
            if "model" in sample:
                sample["state"] = {
                    key: t.flatten()[::7].clone() for key, t in sample["model"].state_dict().items()
                }
            torch.save(sample, file := io.BytesIO())
            archive.writestr(name, file.getvalue())
    distributed.destroy_process_group()


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))

"""Wrote formats.safetensors and the `formats` checkpoint, with 0.2.0: record_formats.py FOLDER CHECKPOINT

The values of the four formats that keep others' values come from the gguf package or from their definition."""

import sys
from pathlib import Path

import gguf
import safetensors.torch
import torch
import transformers as hf

import ferrule
from ferrule import ops
from ferrule.models.deferred import Stored
from ferrule.models.layers import packable_layers

# Format: the type in GGUF, and how many float16 lead a block.
BLOCKS = {"gguf_int4_0_v1": ("Q4_0", 1), "gguf_int4_k_v1": ("Q4_K", 2)}


def rotated(format, outputs, inputs):
    source = {"weight": torch.randn(outputs, inputs).bfloat16() / 8, "input_scales": torch.rand(inputs) + 0.5}
    return source | {"packed": ops.quantize_weight(source["weight"], format, source["input_scales"])}


def affine(format, outputs, inputs):
    groups = torch.arange(inputs) // (32 if "g32" in format else 128)
    levels = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    scales = torch.randint(1, 9, (outputs, int(groups[-1]) + 1)) / 256
    minimums = -scales * torch.randint(6, 10, scales.shape)
    return {"levels": levels, "scales": scales, "minimums": minimums} | {
        "weight": levels * scales[:, groups] + minimums[:, groups],
        "packed": ops.pack_levels(levels, scales, minimums, format),
    }


def blocks(format, outputs, inputs):
    name, halves = BLOCKS[format]
    width, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
    data = torch.randint(256, (outputs, inputs // width, size), dtype=torch.uint8)
    scales = torch.tensor([1 / 32] if halves == 1 else [1 / 2048, 1 / 256]) * torch.rand(*data.shape[:2], 1)
    data[..., : 2 * halves] = scales.half().view(torch.uint8)
    weight = torch.from_numpy(gguf.dequantize(data.flatten(1).numpy(), kind))
    return {"blocks": data, "weight": weight, "packed": ops.pack_blocks(data, format)}


# Where a format allows it, the inputs are not a whole number of spans.
FORMATS = {
    "rotated_int8_v1": (rotated, 300),
    "rotated_int4_v1": (rotated, 300),
    "affine_int4_g32_v1": (affine, 77),
    "affine_int4_g128_v1": (affine, 170),
    "gguf_int4_0_v1": (blocks, 288),
    "gguf_int4_k_v1": (blocks, 512),
}


def weights(folder):
    tensors = {}
    for format, (make, inputs) in FORMATS.items():
        own = make(format, 17, inputs) | {"x": torch.randn(2, inputs)}
        named = format, own.get("input_scales")
        own["result"] = ops.quantized_linear(own["x"], own["packed"], 17, *named)
        own["rows"] = ops.quantized_embedding(
            torch.tensor([0, 16]), own["packed"], 17, inputs, *named, torch.float32
        )
        tensors |= {f"{format}.{name}": t for name, t in own.items() if name != "weight" or make is rotated}
        tensors[f"{format}.exact"] = own["weight"][[0, 16]].float()
    safetensors.torch.save_file(tensors, folder / "formats.safetensors")


def checkpoint(folder):
    """In shards. Layers have each of the formats that only loading gives, and the rest layout 1's int8."""
    sizes = {"vocab_size": 24, "hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "eos_token_id": None}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=True, initializer_range=0.1))
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    layers = attention.q_proj, attention.k_proj, mlp.gate_proj, mlp.up_proj
    for layer, format in zip(layers, list(FORMATS)[2:], strict=True):
        order = torch.randperm(256).int() if "g32" in format else None
        packed = FORMATS[format][0](format, *layer.weight.shape)["packed"]
        packable_layers([layer], [])[0]._replace(Stored(packed, format, None, order))
    ferrule.accelerate(model, "int8", activations="int16").save_pretrained(folder, max_shard_size="20KB")
    expected = {
        "weights": torch.cat([weight.flatten()[::7] for weight in model.state_dict().values()]),
        "logits": model(torch.arange(1, 9)[None]).logits,
    }
    safetensors.torch.save_file(expected, folder.with_suffix(".safetensors"))


if __name__ == "__main__":
    torch.manual_seed(0)
    weights(Path(sys.argv[1]))
    checkpoint(Path(sys.argv[2]))

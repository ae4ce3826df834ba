"""Stores a checkpoint, an exported model and ONNX nodes, as the installed release writes them: record_folders.py FOLDER

What each must give comes from stock code in float64."""

import copy
import sys
from pathlib import Path

import gguf
import onnx
import safetensors.torch
import torch
import transformers as hf

import ferrule
from ferrule import ops
from ferrule.models.weights.deferred import Stored
from ferrule.models.weights.formats import OF_GGUF

SIZES = {"vocab_size": 24, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"eos_token_id": None, "tie_word_embeddings": True}
TOKENS = torch.arange(1, 9)[None]
# The types that 0.2.0 did not keep: the bytes of a block that are float16 factors, and their size.
FACTORS = {"Q5_0": (slice(2), 1e-2), "Q5_1": (slice(4), 4e-3), "Q5_K": (slice(4), 1e-4)}
FACTORS |= {"Q6_K": (slice(208, 210), 1e-4), "Q8_0": (slice(2), 1e-3), "MXFP4": (None, None)}


def random_blocks(name, outputs, inputs):
    """With the values that the gguf package reads from them."""
    width, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
    blocks, (place, scale) = (
        torch.randint(256, (outputs, inputs // width, size), dtype=torch.uint8),
        FACTORS[name],
    )
    if place:
        blocks[..., place] = (
            (scale * torch.randn(blocks[..., place][..., ::2].shape)).half().view(torch.uint8)
        )
    else:
        blocks[..., 0].random_(119, 122)
    return blocks, torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), kind))


def checkpoint(folder):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, hidden_size=256, head_dim=16, num_hidden_layers=1))
    stock, attention, mlp = copy.deepcopy(model), "model.layers.0.self_attn", "model.layers.0.mlp"
    paths = [f"{attention}.{part}_proj" for part in "oqkv"] + [
        f"{mlp}.{part}_proj" for part in ("down", "up")
    ]
    stock.double().load_state_dict(ferrule.accelerate(model, "float16").state_dict())
    for path, name in zip(paths, FACTORS, strict=True):
        layer = model.get_submodule(path)
        blocks, values = random_blocks(name, *layer.weight.shape)
        stock.get_submodule(path).weight.copy_(values)
        layer.packed_parameters["weight"].source.replace(
            Stored(ops.pack_blocks(blocks, OF_GGUF[name]), OF_GGUF[name])
        )
    model.save_pretrained(folder, max_shard_size="20KB")
    weights = torch.cat([weight.flatten()[::7] for weight in stock.state_dict().values()])
    return {"weights": weights.float(), "logits": stock(TOKENS).logits.float()}


def exported(folder):
    """A hybrid has both kinds of state that the engine keeps."""
    layers = {
        "num_hidden_layers": 2,
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
    }
    stock = hf.Lfm2ForCausalLM(hf.Lfm2Config(**SIZES, **layers, hidden_size=16, initializer_range=0.5)).eval()
    ferrule.export(stock, folder)
    return {"generated": stock.double().generate(TOKENS, max_new_tokens=12, do_sample=False)[0, 8:].clone()}


class Nodes(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.norm, self.packed = (
            torch.nn.Buffer(torch.randn(32)),
            torch.nn.Buffer(ops.pack_weight(weight, torch.float32)),
        )

    def forward(self, x):
        return ops.linear(ops.rms_norm(x, self.norm, 0.1), self.packed, 5)


def nodes(path):
    model, x = Nodes(weight := torch.randn(5, 32)).eval(), torch.randn(4, 32)
    ferrule.onnx.export(model, (x[:3],), path, dynamic_shapes={"x": {0: "rows"}}, external_data=False)
    graph = onnx.load(path)
    for node in graph.graph.node:  # which name this checkout's files
        del node.metadata_props[:]
    onnx.save(graph, path)
    y = torch.rms_norm(x.double(), [32], model.norm.double(), 0.1) @ weight.double().T
    return {"x": x, "y": y.float()}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.manual_seed(0)
    with torch.no_grad():
        expected = checkpoint(root / "checkpoint") | exported(root / "exported") | nodes(root / "nodes.onnx")
    safetensors.torch.save_file(expected, root / "folders.safetensors")

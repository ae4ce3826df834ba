"""Wrote image-1/. Those files must keep opening, so this is never run again on that folder.

Each `expected` is float32, from stock code in float64, on the stored weights. tests/c/model_test.c has the same inputs."""

import copy
import shutil
import sys
import types
from pathlib import Path

import torch
import transformers as hf

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

import ferrule
from exported import sentence_folder
from ferrule._capture.assembler import Assembler
from ferrule._capture.image import NUMBERS, Image
from ferrule._capture.layout import Layout
from ferrule._capture.lowering import Step
from ferrule._capture.sizes import Sizes
from ferrule._torch.registry import builtin
from model_support import stock_model

TOKENS = torch.tensor([[5, 9, 2, 7, 1, 8], [3, 3, 6, 4, 0, 0]])
MASK = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
SMALL = {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def expect(folder, tensor):
    (folder / "expected").write_bytes(tensor.float().numpy().tobytes())


def decoders(root):
    stock = stock_model("mistral", **SMALL)
    for name, options in (("decoder", {}), ("rounded", {"weights": "int8", "kv_cache": "int8"})):
        fast, wide = ferrule.accelerate(copy.deepcopy(stock), **options), copy.deepcopy(stock).double()
        ferrule.export(fast, root / name)
        wide.load_state_dict(fast.state_dict())
        expect(root / name, wide(TOKENS).logits)


def encoder(root):
    config = hf.BertConfig(
        **SMALL | {"vocab_size": 97}, num_attention_heads=2, max_position_embeddings=16, type_vocab_size=1
    )
    config.initializer_range = 0.2
    stock = hf.BertModel(config, add_pooling_layer=False).eval().requires_grad_(False)
    model = ferrule.from_pretrained(sentence_folder(root / "source", stock))
    ferrule.export(model, root / "encoder")
    shutil.rmtree(root / "source")
    states = stock.double()(TOKENS, attention_mask=MASK).last_hidden_state
    expect(root / "encoder", torch.nn.functional.normalize((states * MASK[..., None]).sum(1)))


def custom(root):
    demo = ferrule.load(Path(__file__).parents[2] / "examples/scale_rows")

    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.weight = torch.nn.Embedding(10, 4), torch.nn.Parameter(torch.randn(4))

        def forward(self, input_ids):
            return demo.scale_rows(self.table(input_ids), self.weight).cumsum(1)

    stock = Scaled().requires_grad_(False)
    ferrule.export(stock, root / "custom", [TOKENS])
    shutil.rmtree(root / "custom/libraries")  # each processor builds its own
    expect(root / "custom", (stock.table(TOKENS).double() * stock.weight).cumsum(1))


def recurrent(root):
    """step(x) replaces a value h with h / 2 + x, and gives that. It then looks up its argument `id` in h."""
    image, sizes = Image(), Sizes()
    for _ in NUMBERS:
        sizes.symbol(0, 0)
    width = sizes.symbol(3, 0)
    x, old, new, result = (Layout.of_new("", torch.float32, (width,)) for _ in range(4))
    index, found = Layout.of_new("", torch.int64, ()), Layout.of_new("", torch.float32, (1,))
    steps = [
        Step(builtin("evaluate_"), [new, [old, x], "x0 / 2 + x1", None], []),
        Step(builtin("take_rows"), [new.reshape((width, 1)), index], [found]),
        Step(builtin("assign_"), [result, new], []),
    ]
    state = image.add("states", axis=-1)
    lowering = types.SimpleNamespace(
        steps=steps, checks=[], results=[result], layout=lambda own: own, intermediates=lambda: [found.buffer]
    )
    assembler = Assembler(image, sizes, lambda symbol: symbol)
    inputs = {
        x: ("argument", "x"),
        index: ("argument", "id"),
        old: ("old_value", state),
        new: ("new_value", state),
    }
    assembler.add_steps(lowering, inputs, ["h"])
    assembler.finish(len(sizes.atoms), "step", '{"tensor": 0}', 1)
    (root / "recurrent").mkdir()
    (root / "recurrent/programs.ferrule").write_bytes(bytes(image))


if __name__ == "__main__":
    torch.manual_seed(0)
    for record in (decoders, encoder, custom, recurrent):
        record(Path(sys.argv[1]))

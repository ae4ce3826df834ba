"""Wrote checkpoint-1, the sample of the first format of `save_pretrained`. A new version gets a folder of its own."""

import sys
from pathlib import Path

import safetensors.torch
import torch

import ferrule
from model_support import stock_model

folder, expected = Path(sys.argv[1]), {}
torch.manual_seed(0)
for name, weights in (("llama", "int4"), ("granitemoe", "int8")):
    model = ferrule.accelerate(stock_model(name, num_hidden_layers=1, initializer_range=0.05), weights)
    model.save_pretrained(folder / name)
    expected[f"{name}.weights"] = torch.cat([weight.flatten()[::7] for weight in model.state_dict().values()])
    expected[f"{name}.logits"] = model(torch.arange(1, 9)[None]).logits
safetensors.torch.save_file(expected, folder / "expected.safetensors")

"""Reads, edits and compares the folders of saved models."""

import functools
import json
import os
import shutil
import subprocess
import sys
import textwrap

import safetensors.torch
import torch

from model_support import prompt

NAMES = ["llama", "llama with biases", "gemma2", "gpt2", "granitemoe"]
UP = "model.layers.0.mlp.up_proj.weight"
SMALL = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}


def same_logits(first, second):
    tokens = prompt(2)
    return torch.equal(first(tokens).logits, second(tokens).logits)


def python(program, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
    )
    return done.stdout + done.stderr


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def rewrite(folder, change):
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        tensors, metadata = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
    change(tensors, metadata)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata)


def contents(folder):
    """What a reader finds."""
    paths = [path for path in folder.rglob("*") if path.is_file() and ".ferrule-" not in str(path)]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def states_when_killed(action, folder, monkeypatch):
    """Copies of the folder, as it is before each rename or removal."""
    copies = []

    def after_a_copy(function, *args, **kwargs):
        copies.append(shutil.copytree(folder, folder.with_name(f"killed{len(copies)}"), symlinks=True))
        return function(*args, **kwargs)

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, functools.partial(after_a_copy, getattr(os, name)))
        action()
    return copies

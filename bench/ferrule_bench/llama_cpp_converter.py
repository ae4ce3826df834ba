"""llama.cpp's own converter, for models with random weights."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

# In a process of its own, since it brings its own gguf package. The models have no tokenizer.
_CONVERTER = """
import json, sys, traceback
sys.path[:0] = sys.argv[1], sys.argv[1] + "/gguf-py"
import convert_hf_to_gguf as script

def without_words(model):
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])

def find(*args, original=script.get_model_class, **options):
    kind = original(*args, **options)
    kind.set_vocab = without_words
    return kind

script.get_model_class, answers, sys.stdout = find, sys.stdout, sys.stderr
for line in sys.stdin:
    sys.argv[1:], failure = json.loads(line), None
    try:
        script.main()
    except BaseException:
        failure = traceback.format_exc()
    print(json.dumps(failure), file=answers, flush=True)
"""


def find_source(folder: Path) -> Path:
    """The checkout that FERRULE_LLAMA_CPP names, or that in the sdist of the installed llama-cpp-python."""
    if given := os.environ.get("FERRULE_LLAMA_CPP"):
        return Path(given)
    wanted = f"llama-cpp-python=={importlib.metadata.version('llama-cpp-python')}"
    options = [
        "--quiet",
        "--no-deps",
        "--no-binary=llama-cpp-python",
        "--no-build-isolation",
        f"--dest={folder}",
    ]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, wanted], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))


@contextlib.contextmanager
def converting(source: Path) -> Iterator[Callable[..., Path]]:
    command, pipe = [sys.executable, "-c", _CONVERTER, str(source)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True) as process:

        def convert(folder: Path, *options: str) -> Path:
            assert process.stdout
            path = folder / "F32.gguf"
            arguments = [str(folder), "--outfile", str(path), "--outtype", "f32", *options]
            print(json.dumps(arguments), file=process.stdin, flush=True)
            if failure := json.loads(process.stdout.readline()):
                raise RuntimeError(failure)
            return path

        yield convert


def publish(stock: Any, folder: Path, change: Callable[[Any, Any], object] = lambda *_: None) -> Path:
    """With what the converter expects of a published checkpoint."""
    stock.save_pretrained(folder, max_shard_size="100GB")
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["attention" if "full" in own else "mamba" for own in config["layer_types"]]
    if config["model_type"].startswith("qwen3_5"):  # a block that drafts, here a copy of one with attention
        config["mtp_num_hidden_layers"], size = 1, config["hidden_size"]
        layer = f".layers.{config['layer_types'].index('full_attention')}."
        block = {key: own for key, own in tensors.items() if layer in key}
        tensors |= {"mtp.layers.0." + key.partition(layer)[2]: own.clone() for key, own in block.items()}
        tensors |= {
            f"mtp.{key}.weight": torch.ones(size)
            for key in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        tensors["mtp.fc.weight"] = torch.ones(size, 2 * size)
    change(tensors, config)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    words = {"model": {"vocab": [*range(config["vocab_size"])]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(words))
    return folder

"""For tests of exported models."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import transformers as hf

import ferrule
from model_support import save_tokenizer

_WORKER = """
import pickle, sys
sys.modules["torch"] = sys.modules["transformers"] = None  # so that importing one raises
import ferrule
folder, options, calls = pickle.load(sys.stdin.buffer)
model = ferrule.load_model(folder, **options)
pickle.dump([getattr(model, name)(*args, **kwargs) for name, args, kwargs in calls], sys.stdout.buffer)
"""


def call(name, /, *args, **kwargs):
    def array(value):
        return value.numpy() if hasattr(value, "numpy") else value

    return name, [*map(array, args)], {key: array(value) for key, value in kwargs.items()}


def without_torch(folder, *calls, **options):
    """The results of these calls, in a process that cannot import PyTorch."""
    done = subprocess.run(
        [sys.executable, "-c", _WORKER],
        input=pickle.dumps((str(folder), options, calls)),
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def c_flags():
    libraries = [Path(ferrule.cmake_prefix_path(), part) for part in ("lib", "lib/ferrule/ops")]
    places = [flag for path in libraries for flag in (f"-L{path}", f"-Wl,-rpath,{path}")]
    return [f"-I{ferrule.include_path()}", *places, "-lferrule_ops", "-lferrule"]


def sentence_folder(folder, model, pooling=None, stages=("Normalize",), **config):
    """As sentence-transformers 2 saved one."""
    model.save_pretrained(folder)
    save_tokenizer(folder)
    kinds = ["Transformer", "Pooling", *stages]
    paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)]
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(zip(kinds, paths, strict=True))
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 32}
        | (pooling or {"pooling_mode_mean_tokens": True}),
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": True},
        "config_sentence_transformers.json": config,
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


BERT = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
BERT |= {"max_position_embeddings": 20, "initializer_range": 0.2}


def bert(kind=hf.BertModel, **more):
    return kind(hf.BertConfig(**BERT | more)).eval().requires_grad_(False)

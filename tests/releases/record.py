"""Stores what the installed release promises, for every later commit to be held to: record.py FOLDER"""

import argparse
import inspect
import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import ferrule
import ferrule.cli
import ferrule.models

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def python_names():
    """For each public name: a function's parameters, and otherwise the public attributes."""
    found = {}
    for module in (ferrule, ferrule.ops, ferrule.compat, ferrule.models):
        for name in module.__all__:
            value = getattr(module, name)
            members = (
                [*vars(value), *vars(value).get("__annotations__", ())] if inspect.isclass(value) else []
            )
            found[f"{module.__name__}.{name}"] = {
                "parameters": parameters(value) if inspect.isfunction(value) else [],
                "members": sorted({member for member in members if not member.startswith("_")}),
            }
    return found


def schemas():
    ferrule.compat.install()
    namespaces = ("ferrule", *ferrule.compat.NAMESPACES)
    return sorted(str(s) for s in torch._C._jit_get_all_schemas() if s.name.partition("::")[0] in namespaces)


def flags():
    """For each command: its flags, with the choices of each."""
    (commands,) = (a for a in ferrule.cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        name: {
            flag: sorted(a.choices or ()) for a in parser._actions for flag in a.option_strings or [a.metavar]
        }
        for name, parser in commands.choices.items()
    }


def c_symbols():
    library = Path(ferrule.cmake_prefix_path(), "lib/libferrule.so")
    return subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True).split()


def interface():
    return {"python": python_names(), "schemas": schemas(), "flags": flags(), "c": c_symbols()}


def packed_weights():
    """Neither size is a whole number of panels or groups."""
    weight, x = torch.randn(21, 45), torch.randn(3, 45)
    packed = [ferrule.ops.pack_weight(weight, dtype) for dtype in DTYPES]
    return {
        "weight": weight,
        "x": x,
        "packed": packed,
        "results": [ferrule.ops.linear(x, p, 21) for p in packed],
    }


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.Buffer(torch.randn(32))
        self.packed = torch.nn.Buffer(ferrule.ops.pack_weight(torch.randn(32, 32) / 4, torch.int8))

    def forward(self, x, cache):
        rows = ferrule.ops.linear(ferrule.ops.rms_norm(x, self.norm, 1e-6), self.packed, 32).unflatten(
            -1, (2, 16)
        )
        ferrule.ops.update_cache(rows, cache, 1)
        return ferrule.ops.attention(ferrule.ops.hadamard_transform(rows), cache, cache, 1, is_causal=True)


def export(folder):
    x, cache = torch.randn(1, 3, 32), torch.randn(1, 8, 2, 16)
    sizes = ({1: torch.export.Dim("tokens", max=7)}, None)
    block = Block()
    program = torch.export.export(block, (x, cache.clone()), dynamic_shapes=sizes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "block.pt2")
    x, written = torch.randn(1, 5, 32), cache.clone()
    return {"inputs": (x, cache), "result": block(x, written), "cache": written}


def pickle_models(folder):
    """One takes the fused path, and the other has every other kind of packed layer."""
    common = {"vocab_size": 50, "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
    common |= {
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": None,
        "max_position_embeddings": 32,
    }
    configs = transformers.LlamaConfig(**common, intermediate_size=40), transformers.GPT2Config(**common)
    tokens, expected = torch.randint(1, 50, (1, 7)), {}
    for config, kv_cache in zip(configs, ("int8", None), strict=True):
        model = ferrule.accelerate(transformers.AutoModelForCausalLM.from_config(config), "int8", kv_cache)
        generated = model.generate(tokens, max_new_tokens=6, do_sample=False, pad_token_id=0)
        output = model(tokens)
        torch.save({"model": model, "cache": output.cache}, folder / f"{config.model_type}.pickle")
        expected[config.model_type] = {"tokens": tokens, "logits": output.logits, "generated": generated}
    return expected


def main(folder):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    expected = {"packed": packed_weights(), "exported": export(folder), "models": pickle_models(folder)}
    torch.save(expected, folder / "expected.pt")
    lines = [
        f"{json.dumps(key)}: "
        + json.dumps(part, indent=0 if key == "schemas" else None).replace("}, ", "},\n")
        for key, part in interface().items()
    ]
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""The manual's examples with a model. A folder with a small one stands for each name on the hub."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy
import peft
import pytest
import torch
import transformers as hf

import ferrule
from exported import bert, c_flags, sentence_folder
from ferrule.cli import main
from gguf_support import small_model, write_gguf
from manual import blocks, commands
from model_support import newest_transformers, prompt, save_tokenizer, stock_model
from server_support import serving
from support import ROOT, run

pytestmark = newest_transformers
NAMES = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture
def stock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = stock_model()
    model.generation_config.max_new_tokens = 6
    for name in NAMES:
        model.save_pretrained(name), save_tokenizer(name)
    return model


def executed(code, **names):
    names |= {"ferrule": ferrule, "torch": torch}
    exec(code, names)
    return names


def is_accelerated(model):
    with ferrule.profile() as profile:
        model(prompt())
    return any("attention" in row.op for row in profile.rows)


def test_loading_and_accelerating(stock):
    write_gguf("model-Q4_K_M.gguf", "llama", small_model("llama"), "Q4_0")
    examples = (
        blocks("README", "python")[1:] + blocks("checkpoints", "python") + blocks("models", "python")[:1]
    )
    for code in [*examples, *blocks("quantization", "python")[0].splitlines()]:
        loaded = hf.AutoModelForCausalLM.from_pretrained(NAMES[0])
        code = re.sub(r'"[A-Z][a-z ]+\."', '"w3 w4 w5"', code)  # in words that this tokenizer knows
        assert is_accelerated(
            executed(code, model=loaded, name=NAMES[0], batch={"input_ids": prompt()})["model"]
        )


def test_programs(stock):
    names, x = (
        executed(blocks("programs", "python")[0], model=stock, function=lambda x: x.exp() * 2),
        torch.ones(3),
    )
    assert is_accelerated(names["model"]) and torch.allclose(names["function"](x), x.exp() * 2)


def test_adapters(stock, capsys):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    (stock := peft.get_peft_model(stock, lora, "french")).add_adapter("sql", lora)
    stock.eval().save_pretrained("adapters")
    base, batch = hf.AutoModelForCausalLM.from_pretrained(NAMES[0]), {"input_ids": prompt(3)}
    *setup, last = blocks("models", "python")[1].splitlines()
    names = executed("\n".join(setup), PeftModel=peft.PeftModel, base=base, batch=batch)
    assert torch.equal(eval(last, names), eval(last, {"model": stock, "batch": batch}))


@pytest.mark.slow
def test_exporting(stock, capsys):
    _, export, _, generate, _, compile_, in_c = commands("exporting")
    assert main(shlex.split(export)[1:]) == 0 and main(shlex.split(generate)[1:]) == 0
    compile_ = re.sub(r"\$\(.*\)", shlex.join(c_flags()), compile_).replace("examples", f"{ROOT}/examples")
    tokens = run("bash", "-ec", f"{compile_}; {in_c}").stdout.split()
    assert [*map(int, tokens)] == ferrule.load_model("smol").generate([5, 9, 2], 8, eos_token_id=None)
    config = hf.BertConfig(
        vocab_size=97, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, num_labels=1
    )
    sentence_folder(Path("sentence-transformers/all-MiniLM-L6-v2"), hf.BertModel(config))
    hf.BertForSequenceClassification(config).save_pretrained(name := "cross-encoder/ms-marco-MiniLM-L6-v2")
    save_tokenizer(name)
    names = executed("".join(blocks("exporting", "python")), numpy=numpy)
    shapes = [names[name].shape for name in ("logits", "vectors", "scores", "y")]
    assert shapes == [(1, 3, 97), (2, 32), (2,), (100, 4)] and "w" in capsys.readouterr().out


@pytest.mark.slow
def test_generating_from_the_shell(stock):
    for line in commands("models"):
        words = [sys.executable, "-m", *shlex.split(line, comments=True)]
        assert "w" in subprocess.run(words, input="w3\n", capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_several_processes(stock, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import ferrule, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({NAMES[0]!r})
tokens = torch.arange(5)[None]
wanted = model(tokens).logits
{blocks("models", "python")[2]}
print("agrees:", torch.allclose(model(tokens).logits, wanted, atol=1e-3))
""")
    options = (
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    said = run(
        sys.executable, "-m", "torch.distributed.run", *options, "script.py", GLOO_SOCKET_IFNAME="lo"
    ).stdout
    assert said.count("True") == 2


@pytest.mark.slow
def test_serving(stock, tmp_path, capsys):
    _, export, _, *encoders, serve = map(shlex.split, commands("serving"))
    chat, rag, batching = blocks("serving", "python")
    sentence_folder(Path(encoders[0][2]), bert())
    bert(hf.BertForSequenceClassification, num_labels=1).save_pretrained(encoders[1][2])
    save_tokenizer(encoders[1][2])
    assert [main(command[1:]) for command in (export, *encoders)] == [0, 0, 0]
    with serving(*serve[2:], log=tmp_path / "log") as (_, client):
        for code in (chat, rag):
            capsys.readouterr()
            executed(code.replace("http://127.0.0.1:8000/v1", str(client.base_url)))
            assert "w" in capsys.readouterr().out
    assert (tmp_path / "log").read_text().count("\n") == 1
    names = executed(batching, prompts=prompt(2).tolist(), GenerationConfig=hf.GenerationConfig)
    assert [len(output.generated_tokens) for output in names["outputs"].values()] == [64, 64]


@pytest.mark.slow
def test_the_engine(stock, tmp_path, capsys):
    model = executed(blocks("engine", "python")[0], batch={"input_ids": prompt()})["model"]
    assert "on the engine" in capsys.readouterr().out
    ferrule.export(model, "smol")
    (tmp_path / "main.c").write_text(f"""
#include <ferrule/engine.h>
#include <stdio.h>
int main(void) {{
    fr_context *ctx = fr_context_new(fr_standalone_host());
    fr_model *model = fr_model_open(ctx, "smol", (const fr_library *[]){{ferrule_library(), NULL}}, 0);
    {blocks("engine", "c")[0]}
    for (int i = 0; i < output.count; i++) printf("%d ", (int)output.tokens[i].token);
}}
""")
    run("cc", "main.c", *c_flags(), "-o", "main")
    wanted = ferrule.load_model("smol").generate(
        [5, 9, 2], 8, temperature=0.7, top_k=0, seed=1, eos_token_id=None
    )
    assert [*map(int, run("./main").stdout.split())] == wanted

"""`ferrule quantize` and `ferrule generate`."""

import functools
import io
import json
import os
import sys
from unittest import mock

import pytest
import torch
import transformers as hf

import ferrule
from ferrule.cli import main
from model_support import save_tokenizer, stock_model
from saved_folders import (
    SMALL,
    contents,
    same_logits,
    states_when_killed,
)

pytestmark = pytest.mark.filterwarnings("ignore:accelerate. .* arbitrary tokens")


@pytest.fixture
def checkpoint(tmp_path):
    stock_model().save_pretrained(tmp_path / "model"), save_tokenizer(tmp_path / "model")
    return tmp_path / "model"


def run(capsys, *words):
    status = main([*map(str, words)])
    printed = capsys.readouterr()
    return printed.out.strip() if status == 0 else f"failed: {printed.err}"


def test_the_quantize_command(checkpoint, tmp_path, capsys):
    text, out = tmp_path / "text.txt", tmp_path / "a folder" / "out"
    text.write_text("\r\n".join(f"w{i}" for i in range(90)), "utf-8-sig")
    for _ in range(2):
        assert "MB of weights in" in run(capsys, "quantize", checkpoint, "-o", out, "--calibration", text)
    assert same_logits(
        ferrule.from_pretrained(out),
        ferrule.from_pretrained(checkpoint, "int4", calibration=text.read_text("utf-8-sig")),
    )
    assert run(capsys, "generate", out, "--prompt", "w5", "--max-new-tokens", 3).count("w") == 4
    assert "nothing was written" in run(capsys, "quantize", checkpoint, "-o", checkpoint)
    text.write_text("w1 w2", "utf-16")
    assert "must be text in UTF-8" in run(capsys, "quantize", checkpoint, "-o", out, "--calibration", text)


def test_quantize_keeps_a_sentence_models_stages_and_nothing_of_an_earlier_result(
    checkpoint, tmp_path, capsys
):
    encoder, out = tmp_path / "encoder", tmp_path / "out"
    hf.BertModel(hf.BertConfig(**SMALL)).save_pretrained(encoder), save_tokenizer(encoder)
    (encoder / "chat_template.jinja").unlink()
    stages = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in stages.items()
    ]
    (encoder / "modules.json").write_text(json.dumps(modules))
    files = "1_Pooling/config.json", "2_Dense/model.safetensors", "sentence_bert_config.json"
    for name in (*files, "config_sentence_transformers.json"):
        (encoder / name).parent.mkdir(exist_ok=True), (encoder / name).write_text(name)
    for source in (checkpoint, encoder, checkpoint):
        assert "MB of weights in" in run(capsys, "quantize", source, "-o", out, "--weights", "int8")
        assert sorted(os.listdir(out)) == sorted(os.listdir(source))
        assert source == checkpoint or all((out / name).read_text() == name for name in files)
    (encoder / "modules.json").write_text(json.dumps([*modules, {"path": "", "type": "custom.Stage"}]))
    assert "got custom.Stage" in run(capsys, "quantize", encoder, "-o", out)


def test_quantize_copies_a_tokenizer_that_it_cannot_load(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        hf.AutoTokenizer, "from_pretrained", mock.Mock(side_effect=ImportError("no tiktoken"))
    )
    for source in (checkpoint, out := tmp_path / "out"):
        assert "MB of weights in" in run(capsys, "quantize", source, "-o", out, "--weights", "float16")
        assert (out / "tokenizer.json").read_bytes() == (checkpoint / "tokenizer.json").read_bytes()


def test_quantize_can_be_run_again_after_a_kill(checkpoint, tmp_path, capsys, monkeypatch):
    (out := tmp_path / "out").mkdir()
    command = functools.partial(run, capsys, "quantize", checkpoint, "--weights", "float16", "-o")
    copies = states_when_killed(lambda: command(out), out, monkeypatch)
    assert all(contents(each) in ({}, contents(out)) for each in copies)
    for each in copies[::5]:
        assert "MB of weights in" in command(each) and sorted(os.listdir(each)) == sorted(os.listdir(out))


def test_generate_samples_with_a_seed_on_the_given_threads(checkpoint, capsys, threads):
    command = "generate", checkpoint, "--prompt", "w5 w9", "--max-new-tokens", 12, "--threads", 1
    first, again, other = (run(capsys, *command, "--top-p", 0.9, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other and torch.get_num_threads() == 1
    assert run(capsys, *command, "--top-p", 1e-6) == run(capsys, *command)
    assert "--top-p above 0 and up to 1" in run(capsys, *command, "--top-p", 2)


def test_a_chat_remembers_its_turns(checkpoint, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("w5 w9\r\n\nw7\n"))
    command = "generate", checkpoint, "--chat", "--max-new-tokens", 4
    first, second = run(capsys, *command).splitlines()
    assert run(capsys, *command, "--prompt", "w5 w9").split() == first.split()
    assert run(capsys, *command, "--prompt", f"w5 w9 w1 {first} w1 w7").split() == second.split()


def test_generate_runs_an_encoder_decoder_and_names_what_it_cannot_run(tmp_path, capsys):
    sizes = {"vocab_size": 97, "d_model": 32, "d_ff": 32, "num_layers": 1, "tie_word_embeddings": False}
    t5 = hf.T5ForConditionalGeneration(
        hf.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    ).eval()
    bert = hf.BertForMaskedLM(hf.BertConfig(vocab_size=97, hidden_size=12, num_hidden_layers=1))
    for model, name in ((t5, "t5"), (bert, "bert")):
        model.save_pretrained(tmp_path / name)
        tokenizer = save_tokenizer(tmp_path / name)
    wanted = tokenizer.decode(t5.generate(torch.tensor([[5, 9]]), max_new_tokens=5)[0, 1:])
    assert run(capsys, "generate", tmp_path / "t5", "--prompt", "w5 w9", "--max-new-tokens", 5) == wanted
    (tmp_path / "empty").mkdir(), stock_model().save_pretrained(tmp_path / "mute")
    for name, words in {
        "bert": "BertForMaskedLM, which cannot write text",
        "absent": "there is no folder or file",
        "empty": "it has no config.json",
        "mute": "tokenizer",
        "t5/model.safetensors": "name its folder",
    }.items():
        assert words in run(capsys, "generate", tmp_path / name, "--prompt", "w5")

"""`from_pretrained`, `save_pretrained` and the commands that use them."""

import copy
import io
import json
import subprocess
import sys
import textwrap

import pytest
import safetensors.torch
import torch
import transformers as hf

import ferrule
from ferrule.cli import main
from ferrule.models import saving
from ferrule.models.packed import packed_weights
from model_support import is_whole, pair, prompt, save_tokenizer, stock_model
from support import raises

pytestmark = pytest.mark.filterwarnings("ignore:accelerate. .* arbitrary tokens")
NAMES = ["llama", "llama with biases", "gemma2", "gpt2", "granitemoe"]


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


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("weights", "dtype"), [(None, torch.float32), ("int4", torch.float32), ("int8", "auto")]
)
def test_it_gives_what_accelerate_gives(name, weights, dtype, tmp_path):
    stock_model(name).bfloat16().save_pretrained(tmp_path, max_shard_size="60KB")
    loaded = ferrule.from_pretrained(tmp_path, weights, "float16", dtype=dtype)
    wanted = ferrule.accelerate(
        hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype), weights, "float16"
    )
    assert type(loaded) is type(wanted) and same_logits(loaded, wanted) and is_whole(loaded)
    assert {type(p) for p in loaded.parameters()} == {torch.nn.Parameter}


def test_it_loads_the_checkpoints_own_architecture_and_shows_progress(tmp_path, capsys):
    stock = hf.BertForMaskedLM(
        hf.BertConfig(vocab_size=97, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    ).eval()
    stock.config.architectures = ["BertForMaskedLM"]
    stock.config.save_pretrained(tmp_path), torch.save(stock.state_dict(), tmp_path / "pytorch_model.bin")
    hf.logging.enable_progress_bar()
    with torch.inference_mode():
        loaded = ferrule.from_pretrained(str(tmp_path))
    tokens = prompt()
    assert "Packing: 100%" in capsys.readouterr().err
    torch.testing.assert_close(loaded(tokens).logits, stock(tokens).logits, rtol=0, atol=1e-4)
    rounded = ferrule.from_pretrained(tmp_path, "int8")
    rounded.save_pretrained(tmp_path / "int8")
    assert same_logits(ferrule.from_pretrained(tmp_path / "int8"), rounded)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_anonymous_memory_stays_within_the_result_and_one_float_layer(name, tmp_path):
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 2048 if name == "granitemoe" else 10240,
        "num_hidden_layers": 8,
    }
    stock = stock_model(name, **sizes)
    layer = sum(p.nbytes for p in stock.model.layers[0].parameters())
    (
        stock.bfloat16().save_pretrained(tmp_path / "large"),
        stock_model(name).save_pretrained(tmp_path / "small"),
    )
    program = """
        import re, sys, threading, time, torch, ferrule
        from ferrule.models.summary import held_bytes
        def anonymous():
            return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
        def watch():
            while True:
                seen.append(anonymous()), time.sleep(0.001)
        ferrule.from_pretrained(sys.argv[1] + "/small", "int4")
        seen = [anonymous()]
        threading.Thread(target=watch, daemon=True).start()
        result = held_bytes(ferrule.from_pretrained(sys.argv[1] + "/large", "int4", dtype=torch.float32))
        print(max(seen) - seen[0] - result)
    """
    assert 0 <= int(python(program, tmp_path).split()[0]) < layer


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "options",
    [{"weights": "int4"}, {"weights": "int8", "activations": "int16"}, {"weights": "float16"}],
    ids=str,
)
def test_a_saved_model_is_mapped_with_no_conversion(name, options, tmp_path, monkeypatch):
    fast = pair(name, options)[1]
    fast.save_pretrained(tmp_path, max_shard_size="30KB" if name == "gemma2" else "1GB")
    with ferrule.profile() as profile:
        models = ferrule.from_pretrained(tmp_path), hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not {row.op for row in profile.rows} & {"ferrule::quantize_weight", "ferrule::pack_weight"}
    for loaded in models:
        assert (
            same_logits(loaded, fast)
            and is_whole(loaded)
            and loaded.num_parameters() == fast.num_parameters()
        )
        for _, weight in packed_weights(loaded):
            assert weight.data.nbytes % 64 or weight.data.data_ptr() % 64 == 0
    models[0].save_pretrained(tmp_path)  # over the files that it maps
    assert same_logits(models[0], ferrule.from_pretrained(tmp_path, kv_cache=None)) and same_logits(
        copy.deepcopy(models[1]), fast
    )
    assert not list(tmp_path.glob("*index*")) and not list(tmp_path.glob(".*"))


def test_a_saved_model_takes_another_head_cache_or_dtype(tmp_path):
    fast, tokens = pair(options={"weights": "int4"})[1], prompt()
    fast.save_pretrained(tmp_path)
    assert torch.equal(hf.AutoModel.from_pretrained(tmp_path)(tokens)[0], fast.model(tokens)[0])
    loaded = ferrule.from_pretrained(tmp_path, "int4", "int8", dtype=torch.bfloat16)
    assert loaded(tokens).logits.dtype == torch.bfloat16 and "cache of int8" in ferrule.describe(loaded)
    with raises("was saved with weights='int4'", ValueError):
        ferrule.from_pretrained(tmp_path, "int8")


@pytest.mark.slow
def test_without_ferrule_a_saved_model_does_not_load(tmp_path):
    pair("granitemoe", {"weights": "int4"})[1].save_pretrained(tmp_path)
    program = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]); print('it', 'loaded')"
    printed = python(program, tmp_path)
    assert "it loaded" not in printed and "RuntimeError" in printed and "ferrule" in printed


def test_a_save_that_fails_leaves_what_was_there(tmp_path, monkeypatch):
    first, second = (pair(options={"weights": "int4"})[1] for _ in range(2))
    first.save_pretrained(tmp_path / "old")
    with raises("cannot honour variant", ValueError):
        second.save_pretrained(tmp_path / "old", variant="x")

    def fill_the_disk(path, *args):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(saving, "_write_safetensors", fill_the_disk)
    for name in ("old", "new"):
        with raises("No space left", OSError):
            second.save_pretrained(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert same_logits(ferrule.from_pretrained(tmp_path / "old"), first)


def rewrite(folder, change):
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        tensors, metadata = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
    change(tensors, metadata)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata)


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda f: edit_config(f, lambda c: c["quantization_config"].update(version=2)),
            "has version 2; upgrade",
        ),
        (lambda f: edit_config(f, lambda c: c.update(intermediate_size=91)), "the config makes"),
        (
            lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]),
            "truncated or damaged",
        ),
        (lambda f: rewrite(f, lambda t, m: t.pop(f"{UP}.packed")), "packed' is missing"),
        (lambda f: rewrite(f, lambda t, m: t.pop(f"{UP}.input_scales")), "input_scales' is missing"),
        (lambda f: rewrite(f, lambda t, m: t.pop(UP)), f"lacks .*{UP}"),
        (lambda f: rewrite(f, lambda t, m: t.pop("model.norm.weight")), "lacks .*model.norm.weight"),
        (lambda f: rewrite(f, lambda t, m: m.pop("ferrule")), "must hold Ferrule's packed weights"),
        (
            lambda f: rewrite(f, lambda t, m: m.update(ferrule=m["ferrule"].replace("_v1", "_v9"))),
            "too new.*a later release",
        ),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path, damage, words):
    pair(options={"weights": "int4"})[1].save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=words):
        ferrule.from_pretrained(tmp_path)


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

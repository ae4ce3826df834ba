"""`from_pretrained`, `save_pretrained` and the commands that use them."""

import copy
import functools
import io
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers as hf

import ferrule
from ferrule.cli import main
from ferrule.models import saving
from ferrule.models.weights.packed import PackedParameter, packed_weights
from model_support import assert_logits, is_one_program, pair, prompt, save_tokenizer, stock_model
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
    assert type(loaded) is type(wanted) and same_logits(loaded, wanted) and is_one_program(loaded)
    assert {type(p) for p in loaded.parameters()} == {torch.nn.Parameter, PackedParameter}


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
        from ferrule.models.weights.packed import held_bytes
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
    [
        {"weights": "int4"},
        pytest.param({"weights": "int8", "activations": "int16"}, marks=pytest.mark.slow),
        pytest.param({"weights": "float16"}, marks=pytest.mark.slow),
    ],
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
            and is_one_program(loaded)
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

    monkeypatch.setattr(saving, "write_tensors", fill_the_disk)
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


def edit_facts(**changes):
    def edit(tensors, metadata):
        facts = json.loads(metadata["ferrule"])
        metadata["ferrule"] = json.dumps(facts | {UP: facts[UP] | changes})

    return edit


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
        (
            lambda f: rewrite(f, lambda t, m: t[f"{UP}.packed"][0, 20].add_(1)),
            "packed does not match its checksum",
        ),
        (lambda f: rewrite(f, lambda t, m: t["model.norm.weight"][3].neg_()), "norm.weight does not match"),
        (lambda f: rewrite(f, edit_facts(parts=["packed"])), "its parts leave out its input_scales"),
        (lambda f: rewrite(f, edit_facts(home=UP.replace("up", "gate"))), "a header is damaged"),
        (lambda f: rewrite(f, edit_facts(home="absent")), "'absent' is missing"),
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


@pytest.mark.parametrize("load", [ferrule.from_pretrained, hf.AutoModelForCausalLM.from_pretrained])
def test_shards_of_two_saves_are_refused(tmp_path, load):
    for name in "ab":
        pair(options={"weights": "float16"})[1].save_pretrained(tmp_path / name, max_shard_size="70KB")
    shutil.copy(max((tmp_path / "b").glob("model-*")), tmp_path / "a")
    with raises("come from different saves", ValueError):
        load(tmp_path / "a")


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_a_loaded_model_is_the_same_program(name, tmp_path):
    stock_model(name).save_pretrained(tmp_path)
    fast, tokens = ferrule.from_pretrained(tmp_path, "int4", dtype=torch.bfloat16), prompt()
    fast.save_pretrained(tmp_path, max_shard_size="8KB")
    models = fast, ferrule.from_pretrained(tmp_path)
    logits = [[model(tokens).logits for _ in range(2)] for model in models]
    steps = [re.search(r"program of (\d+) steps", ferrule.describe(model))[1] for model in models]
    assert steps[0] == steps[1] and torch.equal(logits[0][1], logits[1][1])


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


@pytest.mark.parametrize("sizes", [("70KB", "70KB"), ("1GB", "70KB"), ("70KB", "1GB")], ids=str)
def test_a_save_that_is_killed_leaves_the_old_model_or_the_new(tmp_path, monkeypatch, sizes):
    models, folder = [pair(options={"weights": "float16"})[1] for _ in range(2)], tmp_path / "model"
    models[0].save_pretrained(folder, max_shard_size=sizes[0])
    (folder / "README.md").write_text("mine")
    save = functools.partial(models[1].save_pretrained, max_shard_size=sizes[1])
    old, copies = contents(folder), states_when_killed(lambda: save(folder), folder, monkeypatch)
    is_new = [[old, contents(folder)].index(contents(each)) for each in copies]
    for index in (is_new.index(1) - 1, is_new.index(1)):
        assert same_logits(hf.AutoModelForCausalLM.from_pretrained(copies[index]), models[is_new[index]])
    for each in copies[::3]:
        save(each)
        assert contents(each) == contents(folder) and len(os.listdir(each)) == len(contents(each))
        assert not any(path.is_symlink() for path in each.iterdir())


def test_with_no_symbolic_links_a_mixture_has_no_config(tmp_path, monkeypatch):
    models, folder = [pair(options={"weights": "float16"})[1] for _ in range(2)], tmp_path / "model"
    models[0].save_pretrained(folder, max_shard_size="70KB")
    monkeypatch.setattr(os, "symlink", mock.Mock(side_effect=PermissionError))
    old, copies = (
        contents(folder),
        states_when_killed(lambda: models[1].save_pretrained(folder), folder, monkeypatch),
    )
    assert all(
        contents(each) in (old, contents(folder)) or not (each / "config.json").exists() for each in copies
    )
    assert same_logits(ferrule.from_pretrained(folder), models[1])


def test_saves_to_one_folder_take_turns(tmp_path):
    models = [pair(options={"weights": "float16"})[1] for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: model.save_pretrained(tmp_path / "new", max_shard_size="70KB"), models))
    loaded = ferrule.from_pretrained(tmp_path / "new")
    assert any(same_logits(loaded, model) for model in models) and os.listdir(tmp_path) == ["new"]


def in_fp8(tensors, metadata):
    tensors[f"{UP}_scale"] = tensors[UP].abs().max() / 448
    tensors[UP] = (tensors[UP] / tensors[f"{UP}_scale"]).to(torch.float8_e4m3fn)


def adding(name, tensor):
    return lambda tensors, metadata: tensors.update({name: tensor})


@pytest.mark.parametrize(
    ("change", "file", "words"),
    [
        (in_fp8, "hf_quant_config.json", "its hf_quant_config.json names a method"),
        (in_fp8, None, f"it has {UP}_scale, which that layer"),
        (adding(UP, torch.ones(90, 64, dtype=torch.int8)), None, "is torch.int8, and no quantization_config"),
        (adding(UP.replace("weight", "bias"), torch.ones(90)), None, "up_proj.bias, which that layer"),
        (adding("model.layers.1.self_attn.q_norm.weight", torch.ones(16)), None, "q_norm.weight, which that"),
        (adding("model.norm.bias", torch.ones(64)), None, "model.norm.bias, which that layer"),
        (adding("unused", torch.ones(1)), "adapter_config.json", "holds an adapter beside its model"),
    ],
)
def test_what_would_change_the_model_is_never_dropped(tmp_path, change, file, words):
    stock_model().save_pretrained(tmp_path), rewrite(tmp_path, change)
    if file:
        (tmp_path / file).write_text("{}")
    with raises(words, ValueError):
        ferrule.from_pretrained(tmp_path)


def test_another_head_is_named_and_constants_are_passed_over(tmp_path):
    stock, tokens = stock_model("gpt2"), prompt()
    stock.config.architectures = ["GPT2LMHeadModel"]
    stock.config.save_pretrained(tmp_path)
    more = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    tensors = stock.transformer.state_dict() | more | {"score.weight": torch.ones(2, 64)}
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    with pytest.warns(UserWarning, match="1 tensors of .* such as score.weight"):
        assert_logits(ferrule.from_pretrained(tmp_path)(tokens).logits, stock(tokens).logits)


def test_the_weights_file_that_the_config_names_is_the_one_read(tmp_path):
    (stock := stock_model()).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    stock_model().save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(transformers_weights="tuned.safetensors"))
    assert_logits(ferrule.from_pretrained(tmp_path)(tokens := prompt()).logits, stock(tokens).logits)


SMALL = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}


@pytest.mark.parametrize("has_pooler", [True, False])
def test_an_encoder_whose_config_names_a_head_that_it_lacks(tmp_path, has_pooler):
    stock, tokens = hf.MPNetModel(hf.MPNetConfig(**SMALL), has_pooler).eval(), prompt()
    stock.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(architectures=["MPNetForMaskedLM"]))
    assert_logits(ferrule.from_pretrained(tmp_path)(tokens).to_tuple(), stock(tokens).to_tuple())
    (rounded := ferrule.from_pretrained(tmp_path, "int8")).save_pretrained(tmp_path / "int8")
    assert_logits(ferrule.from_pretrained(tmp_path / "int8")(tokens).to_tuple(), rounded(tokens).to_tuple())


def test_a_pooler_without_weights_stays(tmp_path):
    config = hf.SwinConfig(image_size=8, embed_dim=8, depths=[1], num_heads=[1], window_size=2)
    (stock := hf.SwinModel(config).eval()).save_pretrained(tmp_path)
    pixels = torch.randn(1, 3, 8, 8)
    assert_logits(ferrule.from_pretrained(tmp_path)(pixels).pooler_output, stock(pixels).pooler_output)


def test_a_weight_that_only_training_uses_may_be_absent(tmp_path):
    sizes = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
    stock, sound = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **sizes)).eval(), torch.randn(1, 64)
    stock.save_pretrained(tmp_path), rewrite(tmp_path, lambda t, m: t.pop("wav2vec2.masked_spec_embed"))
    assert_logits(ferrule.from_pretrained(tmp_path)(sound).logits, stock(sound).logits)


def test_a_calibration_text_of_numbers(tmp_path):
    digits = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("0123456789 ")}, []))
    stock_model().save_pretrained(tmp_path)
    (tokenizer := hf.PreTrainedTokenizerFast(tokenizer_object=digits)).save_pretrained(tmp_path)
    text = " ".join(map(str, range(40)))
    batches = text, tokenizer(text, return_tensors="pt").input_ids
    assert same_logits(*(ferrule.from_pretrained(tmp_path, "int4", calibration=batch) for batch in batches))
    with raises("no vocabulary for the text", ValueError):
        ferrule.from_pretrained(tmp_path, "int4", calibration="no digits here")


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

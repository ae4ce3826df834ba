"""`save_pretrained`, and the loading of what it wrote."""

import copy
import functools
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers as hf

import ferrule
from ferrule.models import saving
from ferrule.models.weights.packed import packed_weights
from model_support import is_one_program, pair, prompt, stock_model
from saved_folders import (
    NAMES,
    UP,
    contents,
    edit_config,
    python,
    rewrite,
    same_logits,
    states_when_killed,
)
from support import raises

pytestmark = pytest.mark.filterwarnings("ignore:accelerate. .* arbitrary tokens")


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

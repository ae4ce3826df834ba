"""The pickles of each release, and today's, which must outlive today's layout of the code."""

import copy
import io
import pickle
import pickletools
import zipfile

import peft
import pytest
import torch
from torch import distributed

import ferrule
from ferrule.models import old_pickles, pickling
from ferrule.models.summary import latest_calls
from model_support import pair, prompt, stock_model
from support import ROOT, raises

FOLDER = ROOT / "tests/releases"
REBUILD = "ferrule.models _rebuild"
OLD_NAMES = {f"ferrule.{path} {name}" for path, names in old_pickles.NAMES.items() for name in names}
NOT_TAKEN_APART = {("0.1.0", "lora"), ("0.1.0", "base"), ("0.1.0", "norm")}
NOT_TAKEN_APART |= {("0.2.0", "lora"), ("0.2.0", "container")}
SAMPLES = [
    (path.parent.name, name)
    for path in sorted(FOLDER.glob("*/pickles.zip"))
    for name in zipfile.ZipFile(path).namelist()
]


def stored(release, name):
    return zipfile.ZipFile(FOLDER / release / "pickles.zip").read(name)


def load(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def dump(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def our_names(data):
    """torch.save uses protocol 2, in which each class and function is a GLOBAL."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    code = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return {text for op, text, _ in pickletools.genops(code) if op.name == "GLOBAL" and "ferrule" in text}


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def assert_near(got, wanted):
    """An input may round to the next level on another tier, and so may a row of an int8 cache."""
    assert (got - wanted).norm() < 0.03 * wanted.norm()


@torch.no_grad()
def check(sample):
    if "weight" in sample:
        assert torch.equal(sample["weight"], sample["values"])
    elif "generate" in sample:
        assert torch.equal(sample["generate"](sample["tokens"][:, :-4], max_new_tokens=4), sample["tokens"])
    else:
        model, x = sample["model"], sample["input"]
        state = {key: t.flatten()[::7] for key, t in model.state_dict().items()}
        torch.testing.assert_close(state, sample["state"], rtol=0, atol=0)
        call = model[0] if isinstance(model, torch.nn.ModuleList) else model
        if "cache" not in sample:
            return assert_near(call(x)[0], sample["output"])
        assert_near(model(x).logits, sample["output"])
        last = model(x[:, -1:], cache=copy.deepcopy(sample["cache"])).logits
        assert_near(last, sample["output"][:, -1:])
        with raises("for inference only"):
            model.train()


@pytest.mark.parametrize(("release", "name"), SAMPLES)
def test_a_releases_pickle_opens_and_is_pickled_again_in_todays_form(release, name):
    sample = load(data := stored(release, name))
    assert our_names(data) <= OLD_NAMES | {REBUILD}
    if name == "functions":
        assert sample == {key: getattr(ferrule.models, key) for key in sample}
        return
    check(sample)
    again = dump(sample)
    assert our_names(again) - {REBUILD} <= (OLD_NAMES if (release, name) in NOT_TAKEN_APART else set())
    check(load(again))


@pytest.mark.parametrize(("release", "name"), [("0.1.0", "sliding"), ("0.2.0", "int4")])
def test_it_runs_as_a_program_and_can_be_saved(release, name, tmp_path):
    sample = load(stored(release, name))
    model, tokens = sample["model"], sample["input"]
    logits = [model(tokens).logits for _ in range(2)][-1]
    assert next(latest_calls(model))[1].programs
    model.save_pretrained(tmp_path)
    assert_near(ferrule.from_pretrained(tmp_path, kv_cache="int8")(tokens).logits, logits)


def test_todays_pickles_name_one_function():
    model = ferrule.accelerate(peft.get_peft_model(stock_model(), peft.LoraConfig(r=2)), "int8", "int8")
    layers = ferrule.accelerate(torch.nn.ModuleList([torch.nn.Linear(2, 2)]))
    assert our_names(dump([model, model(prompt(), use_cache=True), layers])) == {REBUILD}


def double(module, args, output):
    return 2 * output


@pytest.mark.parametrize("again", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_ties_and_the_users_hooks(again):
    fast, tokens = pair(options={"weights": "int8"})[1], prompt()
    fast.lm_head.register_forward_hook(double)
    copied = again(fast)
    assert copied.lm_head.packed is copied.model.embed_tokens.packed is not fast.lm_head.packed
    assert copied.num_parameters() == fast.num_parameters()
    assert_near(copied(tokens).logits, fast(tokens).logits)


def test_a_newer_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "VERSION", newer := pickling.VERSION + 1)
        data = pickle.dumps(ferrule.accelerate(torch.nn.Linear(2, 2)))
    with raises(f"this one has version {newer}; upgrade Ferrule", pickle.UnpicklingError):
        pickle.loads(data)

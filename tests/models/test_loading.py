"""`from_pretrained`, on transformers' checkpoints."""

import pytest
import tokenizers
import torch
import transformers as hf

import ferrule
from ferrule.models.weights.packed import PackedParameter
from model_support import assert_logits, is_one_program, prompt, stock_model
from saved_folders import NAMES, SMALL, UP, edit_config, python, rewrite, same_logits
from support import raises

pytestmark = pytest.mark.filterwarnings("ignore:accelerate. .* arbitrary tokens")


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
    as_zip = torch.__version__ >= "2.15"  # the newest releases refuse the older form
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=as_zip)
    with pytest.warns(UserWarning, match="1 tensors of .* such as score.weight"):
        assert_logits(ferrule.from_pretrained(tmp_path)(tokens).logits, stock(tokens).logits)


def test_the_weights_file_that_the_config_names_is_the_one_read(tmp_path):
    (stock := stock_model()).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    stock_model().save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(transformers_weights="tuned.safetensors"))
    assert_logits(ferrule.from_pretrained(tmp_path)(tokens := prompt()).logits, stock(tokens).logits)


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

"""Published checkpoints, accelerated against stock. `make checkpoints` downloads and runs them."""

import copy
import importlib
import os

import pytest
import torch
import transformers as hf

import ferrule
from model_support import GREEDY, is_one_program

pytestmark = [
    pytest.mark.skipif(not os.environ.get("FERRULE_TEST_CHECKPOINTS"), reason="downloads models"),
    pytest.mark.filterwarnings("error:Ferrule"),
]
TEXTS = [
    "The tide comes in twice a day because",
    "Translate to German: where is the nearest station, please?",
]


@torch.no_grad()
def assert_like_stock(stock, run):
    wanted = run(stock)
    fast = ferrule.accelerate(copy.deepcopy(stock))
    for _ in range(2):
        torch.testing.assert_close(run(fast), wanted, rtol=0, atol=2e-3)
    return fast


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", hf.AutoModelForCausalLM),
        ("google/flan-t5-small", hf.AutoModelForSeq2SeqLM),
    ],
)
def test_generation(name, kind):
    batch = hf.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, padding_side="left", return_tensors="pt"
    )
    stock = kind.from_pretrained(name, dtype=torch.float32)
    assert is_one_program(
        assert_like_stock(stock, lambda model: model.generate(**batch, max_new_tokens=16, **GREEDY).logits)
    )


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "kind", "in_int8", "in_int4"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM, 0.003, 0.09),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", hf.AutoModelForCausalLM, 0.004, 0.06),
        ("google/flan-t5-small", hf.AutoModelForSeq2SeqLM, 0.002, 0.06),
    ],
)
@pytest.mark.filterwarnings("error:accelerate")
def test_integer_weights_stay_near(name, kind, in_int8, in_int4):
    text = importlib.import_module("pydoc_data.topics").topics["execmodel"]
    tokens = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :512]
    stock = kind.from_pretrained(name, dtype=torch.float32)
    inputs = {"input_ids": tokens} | ({"labels": tokens} if stock.config.is_encoder_decoder else {})
    wanted = stock(**inputs).logits.log_softmax(2)
    for weights, most in (("int8", in_int8), ("int4", in_int4)):
        got = ferrule.accelerate(copy.deepcopy(stock), weights)(**inputs).logits.log_softmax(2)
        assert (wanted.exp() * (wanted - got)).sum(2).mean() < most, weights


@pytest.mark.filterwarnings("error:export")
@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_a_decoder_exports_with_the_default_options(weights, tmp_path):
    ferrule.export(ferrule.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", weights), tmp_path)
    assert "token_bytes" in (tmp_path / "ferrule.json").read_text()
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in ferrule.load_model(tmp_path).generate(question, max_new_tokens=12)


def test_a_sentence_transformer():
    stock = pytest.importorskip("sentence_transformers").SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2"
    )
    fast = assert_like_stock(stock, lambda model: model.encode(TEXTS, convert_to_tensor=True))
    assert "BertModel: 1 program" in ferrule.describe(fast)


@pytest.mark.parametrize("options", [{}, {"return_token_timestamps": True}], ids=str)
def test_whisper(options):
    stock, sound = (
        hf.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny"),
        torch.randn(1, 80, 3000) / 3,
    )

    def run(model):
        output = model.generate(
            sound,
            language="en",
            max_new_tokens=12,
            return_dict_in_generate=True,
            output_logits=True,
            **options,
        )
        return output["sequences"], output["logits"]

    fast = assert_like_stock(stock, run)
    fast.generate(sound, language="en", max_new_tokens=4)
    assert is_one_program(fast) and is_one_program(fast.model.encoder)
    assert "attention  replaced" in ferrule.describe(fast)


@pytest.mark.parametrize(
    ("name", "kind", "shape"),
    [
        ("google/vit-base-patch16-224", hf.AutoModelForImageClassification, (1, 3, 224, 224)),
        ("microsoft/resnet-50", hf.AutoModelForImageClassification, (2, 3, 224, 190)),
        ("facebook/detr-resnet-50", hf.AutoModelForObjectDetection, (1, 3, 250, 333)),
        ("facebook/wav2vec2-base-960h", hf.AutoModelForCTC, (1, 30000)),
    ],
)
def test_images_and_sound(name, kind, shape):
    if "detr" in name:
        pytest.importorskip("timm")
    stock, x = kind.from_pretrained(name), torch.randn(shape)
    fast = assert_like_stock(stock, lambda model: model(x).logits)
    assert is_one_program(fast), ferrule.describe(fast)

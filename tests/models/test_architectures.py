"""Each architecture, accelerated, against stock. `make sweep` runs them all, and `make test` a spread."""

import copy
import json
import os

import pytest
import torch
import transformers as hf

import architectures
import ferrule
from architectures import NotBuilt, small_model, stock_code, trials
from exported import call, without_torch
from ferrule._capture.partition import function_name
from ferrule.models.summary import latest_calls
from model_support import newest_transformers

ONE_PROGRAM = """causal-gemma3_text causal-phi3 causal-gpt_neox causal-granitemoe causal-deepseek_v3 causal-gpt_oss
causal-cohere2 masked-bert masked-modernbert seq2seq-bart seq2seq-t5 image-vit image-mobilenet_v2"""
SPREAD = f"{ONE_PROGRAM} causal-minimax causal-mamba"
EXPORTED = "causal-gemma3_text causal-granitemoe causal-opt masked-modernbert masked-rembert seq2seq-t5"
EVERYTHING = bool(os.environ.get("FERRULE_TEST_SWEEP"))


def obstacles(model):
    """What its latest call left to PyTorch."""
    _, latest = next(latest_calls(model))
    if isinstance(latest, str):
        return {latest}
    return {*map(function_name, latest.in_torch)}


def assert_like_stock(name, **options):
    """Gives the obstacles of all its calls."""
    stock, wanted = small_model(name, **options), {}
    runs = trials(name, stock)
    for label, run in runs.items():
        try:
            with stock_code():
                torch.manual_seed(0)
                wanted[label] = run(copy.deepcopy(stock))
                assert wanted[label].isfinite().all() and wanted[label].std() > 0, "its logits tell nothing"
        except NotBuilt:
            if label == "forward" or not EVERYTHING:
                raise
    fast, found = ferrule.accelerate(stock), set()
    for label, logits in wanted.items():
        torch.manual_seed(0)
        tolerance = 2e-4 * logits.abs().max().item()
        torch.testing.assert_close(
            runs[label](fast), logits, rtol=0, atol=tolerance, msg=f"{label}: {{}}".format
        )
        found |= obstacles(fast)
    return found


@pytest.mark.parametrize("name", architectures.NAMES if EVERYTHING else SPREAD.split())
@pytest.mark.filterwarnings("ignore", "error:Ferrule")
def test_stocks_logits(name, request, record_property):
    if name == "causal-rwkv":
        reason = "its first call writes its own weights, which is refused"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=RuntimeError, strict=True))
    try:
        found = assert_like_stock(name)
    except NotBuilt as reason:
        (pytest.skip if EVERYTHING else pytest.fail)(f"cannot be built small: {reason}")
    record_property("architecture", (name, "; ".join(sorted(found))))
    assert not found or name not in ONE_PROGRAM.split(), found


def stock_calls(name, stock):
    """Calls at sizes that no export has tried, each with a function that compares its result with stock's."""
    kind, calls = name.partition("-")[0], []
    has_decoder = kind == "seq2seq" and stock.config.is_encoder_decoder

    def add(mask=None, **inputs):
        inputs |= {"decoder_input_ids": inputs["input_ids"][:, :6]} if has_decoder else {}
        inputs |= {} if mask is None else {"attention_mask": mask}
        wanted = stock(**inputs).logits
        assert wanted.isfinite().all() and wanted.std() > 0, "its logits tell nothing"
        kept = slice(None) if mask is None or has_decoder else mask.bool()
        tolerance = 2e-4 * wanted.abs().max().item()

        def compare(got):
            torch.testing.assert_close(
                torch.from_numpy(got["logits"])[kept], wanted[kept], rtol=0, atol=tolerance
            )

        calls.append((call("__call__", **inputs), compare))

    tokens = torch.randint(3, architectures.VOCABULARY, (3, 13))
    mask = (torch.arange(13) < torch.tensor([[13], [7], [2]])).long()
    add(input_ids=tokens)
    add(mask, input_ids=tokens)
    add(mask.flip(1), input_ids=tokens)
    add(mask[:1, :9], input_ids=tokens[:1, :9])
    if kind == "causal":
        stock.generation_config = hf.GenerationConfig(pad_token_id=0, max_new_tokens=8)
        wanted = stock.generate(
            tokens[:1], attention_mask=mask[:1], return_dict_in_generate=True, output_logits=True
        )

        def compare(got):
            for token, own, logits in zip(got, wanted.sequences[0, 13:], wanted.logits, strict=True):
                assert logits[0, token] >= logits.max() - 2e-4 * logits.abs().max()
                if token != own:  # a near tie
                    break

        calls.append((call("generate", tokens[0].tolist()), compare))
    return calls


@pytest.mark.parametrize(
    "name", [n for n in architectures.NAMES if not n.startswith("image")] if EVERYTHING else EXPORTED.split()
)
@pytest.mark.filterwarnings("ignore", "error:Ferrule")
@pytest.mark.slow
def test_exported(name, tmp_path, record_property):
    try:
        stock = small_model(name)
        with stock_code():
            calls = stock_calls(name, stock)
    except NotBuilt as reason:
        (pytest.skip if EVERYTHING else pytest.fail)(f"cannot be built small: {reason}")
    try:
        ferrule.export(stock, tmp_path)
        refusal = json.loads((tmp_path / "ferrule.json").read_bytes())["refusals"].get("generate")
    except ValueError as error:
        assert EVERYTHING and "cannot be exported, since" in str(error), error
        record_property("export", (name, str(error).partition("since ")[2]))
        return
    calls = [pair for pair in calls if pair[0][0] != "generate" or not refusal]
    for (_, compare), got in zip(calls, without_torch(tmp_path, *(own for own, _ in calls)), strict=True):
        compare(got)
    record_property("export", (name, refusal if name.startswith("causal") else None))


@pytest.mark.slow
@newest_transformers
def test_a_model_whose_result_needs_its_cache_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match="its result changes with use_cache"):
        ferrule.export(small_model("seq2seq-fsmt"), tmp_path)


@newest_transformers
@pytest.mark.slow
def test_attention_that_chooses_blocks_of_keys():
    assert_like_stock("causal-minimax_m3_vl_text", layer_types=["indexed_attention"] * 3, index_n_heads=2)


@newest_transformers
@pytest.mark.slow
def test_a_model_that_adds_to_its_mask():
    assert_like_stock("causal-deepseek_v4")


def test_a_mask_that_is_broadcast_over_the_keys():
    assert_like_stock("causal-minimax", sliding_window=6)
    q, mask = torch.randn(1, 2, 3, 8), torch.randn(1, 1, 3, 1)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, q, q, mask).transpose(1, 2)
    torch.testing.assert_close(
        hf.AttentionInterface()["ferrule"](torch.nn.Identity(), q, q, q, mask)[0], wanted
    )

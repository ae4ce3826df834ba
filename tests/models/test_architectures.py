"""Each architecture, accelerated, against stock. `make sweep` runs them all, and `make test` a spread."""

import copy
import os

import pytest
import torch
import transformers as hf

import architectures
import ferrule
from architectures import NotBuilt, small_model, stock_code, trials
from ferrule._capture.partition import function_name
from ferrule.models.summary import latest_calls
from model_support import newest_transformers

ONE_PROGRAM = """causal-gemma3_text causal-phi3 causal-gpt_neox causal-granitemoe causal-deepseek_v3 causal-gpt_oss
causal-cohere2 masked-bert masked-modernbert seq2seq-bart seq2seq-t5"""
SPREAD = f"{ONE_PROGRAM} image-vit causal-minimax causal-mamba"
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
    record_property("architecture", (name, sorted(found)))
    assert not found or name not in ONE_PROGRAM.split(), found
    assert "conv2d" in found or name != "image-vit"


@newest_transformers
def test_attention_that_chooses_blocks_of_keys():
    assert_like_stock("causal-minimax_m3_vl_text", layer_types=["indexed_attention"] * 3, index_n_heads=2)


@newest_transformers
def test_a_model_that_adds_to_its_mask():
    assert_like_stock("causal-deepseek_v4")


def test_a_mask_that_is_broadcast_over_the_keys():
    assert_like_stock("causal-minimax", sliding_window=6)
    q, mask = torch.randn(1, 2, 3, 8), torch.randn(1, 1, 3, 1)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, q, q, mask).transpose(1, 2)
    torch.testing.assert_close(
        hf.AttentionInterface()["ferrule"](torch.nn.Identity(), q, q, q, mask)[0], wanted
    )

"""Each architecture, accelerated, against stock. `make sweep` runs them all, and `make test` a spread."""

import copy
import os

import pytest
import torch

import architectures
import ferrule
from architectures import NotBuilt, small_model, stock_code, trials

SPREAD = """causal-gemma3_text causal-phi3 causal-gpt_neox causal-granitemoe causal-deepseek_v3 causal-gpt_oss
causal-minimax causal-cohere2 causal-mamba masked-bert masked-modernbert seq2seq-bart seq2seq-t5 image-vit"""
EVERYTHING = bool(os.environ.get("FERRULE_TEST_SWEEP"))


def assert_like_stock(name, **options):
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
    fast = ferrule.accelerate(stock)
    for label, logits in wanted.items():
        torch.manual_seed(0)
        tolerance = 2e-4 * logits.abs().max().item()
        torch.testing.assert_close(runs[label](fast), logits, rtol=0, atol=tolerance, msg=f"{label}: {{}}".format)
    return fast


@pytest.mark.parametrize("name", architectures.NAMES if EVERYTHING else SPREAD.split())
@pytest.mark.filterwarnings("ignore")
def test_stocks_logits(name):
    try:
        assert_like_stock(name)
    except NotBuilt as reason:
        (pytest.skip if EVERYTHING else pytest.fail)(f"cannot be built small: {reason}")


def test_attention_that_chooses_blocks_of_keys():
    assert_like_stock("causal-minimax_m3_vl_text", layer_types=["indexed_attention"] * 3)


def test_a_mask_that_is_broadcast_over_the_keys():
    assert_like_stock("causal-minimax", sliding_window=6)

"""PyTorch's attention and encoder layers, where they take their native fast paths."""

import pytest
import torch
from torch import nn

from model_support import is_one_program
from programs import Function, both

pytestmark = pytest.mark.filterwarnings("error:Ferrule", "ignore:.*nested.tensor")


def masks(batch, length):
    """The last sequence is all padding, for which those paths give NaN."""
    padding = torch.arange(length) >= torch.tensor([length, 2, 0])[:batch, None]
    causal = torch.ones(length, length).triu(1).bool()
    return [(None, None), (None, padding), (causal, None), (causal, padding)]


def assert_same(stock, fast, *args):
    torch.testing.assert_close(
        fast(*args), stock(*args), rtol=1e-4, atol=1e-4, equal_nan=True, check_stride=True
    )
    assert is_one_program(fast)


def randomised(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.4)
    return layer.eval()


@torch.no_grad()
@pytest.mark.parametrize("options", [{"need_weights": False}, {}, {"average_attn_weights": False}])
def test_attention(options):
    def call(self, x, mask, padding):
        return self.layer(x, x, x, padding, attn_mask=mask, **options)

    stock, fast = both(Function(call, layer=randomised(nn.MultiheadAttention(8, 2, batch_first=True))))
    for batch, length in ((2, 4), (3, 6)):
        for given in masks(batch, length):
            assert_same(stock, fast, torch.randn(batch, length, 8), *given)


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu", "layer_norm_eps": 0.1}])
def test_an_encoder(options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    encoder = randomised(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    stock, fast = both(Function(lambda self, *args: self.layer(*args, is_causal=False), layer=encoder))
    for batch, length in ((2, 4), (3, 6)):
        for given in masks(batch, length):
            assert_same(stock, fast, torch.randn(batch, length, 8), *given)
    soft = torch.randn(4, 4).relu().fill_diagonal_(0)  # which that path takes for booleans
    assert_same(stock, fast, torch.randn(2, 4, 8), soft)

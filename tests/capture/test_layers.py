"""PyTorch's recurrent layers and its multi-head attention, as programs."""

import copy
import random

import pytest
import torch
from torch import nn

import ferrule
from model_support import is_one_program
from programs import Function, assert_agree, both, seeds

pytestmark = pytest.mark.filterwarnings("error:Ferrule")


def calling(layer, **options):
    return both(Function(lambda self, *args: self.layer(*args, **options), layer=layer))


@pytest.mark.parametrize("seed", seeds(12))
def test_random_recurrent_layers(seed):
    rng, kind = random.Random(seed), (nn.LSTM, nn.GRU)[seed % 2]
    width, depth = rng.choice([1, 16, 37]), rng.randint(1, 3)
    flags = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    stock, fast = calling(kind(5, width, depth, **flags))
    for length, batch in ((6, 2), (1, 3), (20, 1)):
        x = torch.randn(batch, length, 5) if flags["batch_first"] else torch.randn(length, batch, 5)
        h, c = (torch.randn(depth * (1 + flags["bidirectional"]), batch, width) for _ in range(2))
        for given in ([x], [x, (h, c) if kind is nn.LSTM else h]):
            assert_agree(stock, fast, *given)
            assert is_one_program(fast), ferrule.describe(fast)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize("bias", [False, True])
def test_cells(kind, bias):
    stock, fast = both(Function(lambda self, x: self.cell(x * 2, self.cell(x)), cell=kind(3, 20, bias)))
    for shape in ((5, 3), (1, 3), (3,)):
        assert_agree(stock, fast, torch.randn(shape))
        assert is_one_program(fast), ferrule.describe(fast)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("layer", [nn.LSTM(5, 8, proj_size=3), nn.RNN(5, 8)], ids=str)
def test_other_recurrent_layers_stay_in_pytorch(layer):
    stock, fast = calling(layer)
    for length in (4, 7):
        assert_agree(stock, fast, torch.randn(length, 2, 5))
    assert "PyTorch runs" in ferrule.describe(fast)


@pytest.mark.parametrize("seed", seeds(20))
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_random_attention(seed):
    rng = random.Random(seed)
    heads, key_width, batch_first = rng.choice([1, 3]), rng.choice([24, 24, 10]), rng.random() < 0.5
    layer = nn.MultiheadAttention(
        24, heads, bias=rng.random() < 0.7, kdim=key_width, vdim=key_width, batch_first=batch_first
    )
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    need_weights, is_padded, is_mean = (rng.random() < 0.5 for _ in range(3))
    mask_kind = rng.choice([None, "bool", "float", "heads", "causal"])

    def call(self, query, key, padding, mask):
        return self.layer(query, key, key * 2, padding, need_weights, mask, is_mean, mask_kind == "causal")

    stock, fast = both(Function(call, layer=layer))
    for batch, queries, keys in ((2, 5, 7), (1, 1, 3), (3, 9, 9)):
        query, key = torch.randn(queries, batch, 24), torch.randn(keys, batch, key_width)
        query, key = (x.transpose(0, 1).contiguous() if batch_first else x for x in (query, key))
        padding = torch.arange(keys) >= torch.randint(1, keys + 1, (batch, 1)) if is_padded else None
        later = torch.ones(queries, keys, dtype=torch.bool).triu(1)
        masks = {
            "bool": later,
            "causal": later,
            "float": torch.randn(queries, keys),
            "heads": torch.randn(batch * heads, queries, keys),
        }
        assert_agree(stock, fast, query, key, padding, masks.get(mask_kind))
        assert is_one_program(fast), ferrule.describe(fast)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_row_that_sees_no_key_is_as_in_pytorch(need_weights):
    stock, fast = both(
        Function(
            lambda self, x, padding: self.layer(x, x, x, padding, need_weights),
            layer=nn.MultiheadAttention(8, 2),
        )
    )
    for lengths in ([[4], [2]], [[4], [0]]):
        assert_agree(stock, fast, torch.randn(4, 2, 8), torch.arange(4) >= torch.tensor(lengths))
        assert is_one_program(fast)


def test_attention_with_more_keys_of_its_own_stays_in_pytorch():
    stock, fast = calling(nn.MultiheadAttention(8, 2, add_zero_attn=True), need_weights=False)
    for length in (4, 6):
        assert_agree(stock, fast, *(torch.randn(length, 2, 8) for _ in range(3)))
    assert "PyTorch runs" in ferrule.describe(fast)


def rotated(self, x, angles):
    turns = torch.polar(torch.ones_like(angles), angles) * 0.5
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[None, :, None].to(x.device)).flatten(3) + x


def test_complex_rotary():
    stock, fast = both(Function(rotated))
    for length in (5, 1, 9):
        assert_agree(stock, fast, torch.randn(2, length, 3, 8), torch.randn(length, 4) * 30)
        assert is_one_program(fast)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z * z,
        lambda z: (z * 1j).real,
        lambda z: torch.view_as_real(z.mul_(z)),
        lambda z: torch.view_as_real(z.to(torch.complex128) * 2),
        lambda z: torch.view_as_real((z * z)[z.abs() > 1]),
    ],
)
def test_other_complex_arithmetic_is_pytorchs(function):
    stock, fast = both(Function(lambda self, x: (function(torch.view_as_complex(y := x * 2)), y + 1)))
    for length in (5, 3):
        assert_agree(stock, fast, torch.randn(length, 4, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.unfold(1, 3, 2) * 2,
        lambda x: x.unfold(-1, 2, 1).sum(-1),
        lambda x: x.std(1, keepdim=True) + x.std(-1, correction=0)[..., None],
        lambda x: torch.linalg.vector_norm(x, dim=(0, 2)) + torch.linalg.vector_norm(x, 1, (0, 2)),
        lambda x: (x * 100).masked_fill(x[..., :1] > 0, -torch.inf).logsumexp(-1),
        lambda x: torch.einsum("...qd,...kd->...qk", x, x + 1),
        lambda x: x.movedim(0, -1) * 2,
        lambda x: nn.functional.batch_norm(x.flatten(0, 1)[None], None, None, training=True),
    ],
)
def test_functions_of_models(function):
    stock, fast = both(Function(lambda self, x: function(x)))
    for shape in ((2, 7, 5), (3, 4, 20)):
        assert_agree(stock, fast, torch.randn(shape))
        assert is_one_program(fast)


@pytest.mark.parametrize("dim", [0, 1, 2, None, -2])
def test_weight_norm(dim):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3), dim=dim)
    nn.init.normal_(layer.parametrizations.weight.original0)
    stock, fast = calling(layer)
    assert_agree(stock, fast, torch.randn(2, 4, 9))
    assert dim == -2 or is_one_program(fast)


@torch.no_grad()
def test_an_encoder_with_pytorchs_fast_path_off():
    stock, fast = calling(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2))
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        for length in (4, 6):
            assert_agree(stock, fast, torch.randn(2, length, 8))
            assert is_one_program(fast)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_both_results_of_attention_in_one_step_pass_their_check():
    class Joined(nn.MultiheadAttention):
        def forward(self, x):
            return torch.cat([own.flatten() for own in super().forward(x, x, x, average_attn_weights=False)])

    stock, x = Joined(64, 4).eval().requires_grad_(False), torch.randn(5, 2, 64)
    fast = ferrule.accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(fast(x), stock(x))
    assert is_one_program(fast)

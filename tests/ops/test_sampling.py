import pytest
import torch
import transformers as hf

from ferrule import ops
from support import raises


def sample(logits, temperature=1.0, top_k=0, top_p=1.0, uniforms=(0.5,)):
    uniforms = torch.as_tensor(uniforms)
    temperatures, top_ks, top_ps = (
        torch.tensor(value).expand(len(uniforms)) for value in (temperature, top_k, top_p)
    )
    return ops.sample_tokens(logits.expand(len(uniforms), -1), temperatures, top_ks, top_ps, uniforms)


@pytest.mark.parametrize("size", [1, 37, 1000])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.6, 20, 1.0), (1.5, 0, 0.7), (0.8, 50, 0.9), (1.0, 5000, 0.0)],
)
def test_draws_follow_transformers_own_warpers(tier, size, temperature, top_k, top_p):
    scores = logits = 3 * torch.randn(1, size)
    for warper in (
        hf.TemperatureLogitsWarper(temperature),
        hf.TopKLogitsWarper(top_k or size),
        hf.TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    wanted = scores[0].softmax(0)
    tokens, logs = sample(logits, temperature, top_k, top_p, torch.linspace(0, 1, 500))
    assert (tokens.bincount(minlength=size) / 500 - wanted).abs().max() < 3 / 500
    torch.testing.assert_close(logs, wanted[tokens].log(), rtol=0, atol=1e-4)


def test_greedy_rows_ties_and_rows_that_are_not_finite(tier):
    inf = torch.inf
    assert sample(torch.tensor([-inf, 2, 2, 1]), 0.0, 3, 0.1)[0] == 1
    assert sample(torch.tensor([-inf, 2, 2, 1, -inf]), 1.0, 1, 1.0, [0, 1.0])[0].tolist() == [1, 2]
    assert sample(torch.tensor([0.0, 5]), 1e-40, uniforms=[0.0])[0] == 1
    for row in ([1, torch.nan], [1, inf], [-inf, -inf]):
        token, log = sample(torch.tensor(row))
        assert token == 0 and log.isnan()
    for options in ({"temperature": -1.0}, {"top_p": torch.nan}, {"uniforms": [2.0]}):
        with raises("must be from 0 to"):
            sample(torch.ones(3), **options)

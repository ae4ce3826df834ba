"""The ported operators, against PyTorch's own."""

import sys

import pytest
import torch
from torch.nn import functional

import ferrule
from support import ROOT, cli, compiled, raises, run

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba", "cross_entropy", "nms", "adamw"])
def test_it_passes_the_check_and_can_be_timed(name):
    assert cli("check", EXAMPLES / name, "--cases=12").stdout.endswith(" passed, 0 failed\n")
    table = cli("bench", EXAMPLES / name, "--quick", TORCHDYNAMO_DISABLE="1").stdout
    assert "compiled us" in table and "was not timed" not in table and "disagrees" not in table


@pytest.mark.slow
def test_a_mamba_block_has_the_gradients_of_a_plain_recurrence():
    ops = ferrule.load(EXAMPLES / "mamba")
    shapes = (2, 3, 37), (3, 4), (3,), (2, 3, 37), (3, 5), (2, 37, 5), (2, 37, 5), (3,)
    inputs = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def ours(x, weight, bias, delta, A, B, C, D):
        return ops.selective_scan(ops.causal_conv1d(x, weight, bias, True), delta, -A, B, C, D)[0]

    def plain(x, weight, bias, delta, A, B, C, D):
        u, h, ys = (
            functional.silu(functional.conv1d(x, weight[:, None], bias, padding=3, groups=3)[..., :37]),
            0,
            [],
        )
        for t in range(37):
            h = (-delta[..., t, None] * A).exp() * h + (delta * u)[..., t, None] * B[:, None, t]
            ys.append((h * C[:, None, t]).sum(2) + D * u[..., t])
        return torch.stack(ys, 2)

    for function in (ours, compiled(ours, "aot_eager")):
        got, wanted = function(*inputs), plain(*inputs)
        torch.testing.assert_close(
            *([y, *torch.autograd.grad(y.square().sum(), inputs)] for y in (got, wanted))
        )
    torch.testing.assert_close(
        *(torch.func.grad(lambda x, f=f: f(x, *inputs[1:]).square().sum())(inputs[0]) for f in (ours, plain))
    )
    singles = [x.detach().float() for x in inputs]
    with torch.autocast("cpu", torch.bfloat16):
        assert (narrow := ours(*singles)).dtype == torch.bfloat16
    assert (narrow - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_cross_entropy(reduction):
    ops, logits, target = (
        ferrule.load(EXAMPLES / "cross_entropy"),
        30 * torch.randn(9, 70),
        torch.randint(70, (9,)),
    )
    target[2], logits[3, 5 + (target[3] == 5)] = -100, -torch.inf
    losses = [
        ops.cross_entropy(logits.requires_grad_(), target, reduction)[0],
        functional.cross_entropy(logits, target, reduction=reduction),
    ]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss.sum(), logits)] for loss in losses))
    with raises('reduction in ("none", "sum", "mean") fails (reduction = "avg")'):
        ops.cross_entropy(logits, target, "avg")


def test_nms():
    nms, boxes = (
        ferrule.load(EXAMPLES / "nms").nms,
        torch.tensor([[0, 0, 4, 4], [1, 0, 5, 4], [2, 0, 6, 4], [9, 9, 9, 9.0]]),
    )
    assert nms(boxes, torch.tensor([0.9, 0.8, 0.7, 0.9]), 0.5).tolist() == [0, 3, 2]
    assert nms(boxes, torch.tensor([0.1, 0.8, 0.7, 0.0]), 0.5).tolist() == [1, 3]
    with raises("each box must be x1, y1, x2, y2"):
        nms(boxes.flip(1), boxes[:, 0], 0.5)


def test_adamw_follows_pytorchs():
    adamw_, params = (
        ferrule.load(EXAMPLES / "adamw").adamw_,
        [torch.randn(shape) for shape in ((3, 4), (), (40000,), (0, 2))],
    )
    twins, (means, squares) = (
        [p.clone() for p in params],
        ([torch.zeros_like(p) for p in params] for _ in range(2)),
    )
    optimizer = torch.optim.AdamW(twins, lr=0.1)
    for step in range(1, 5):
        for twin in twins:
            twin.grad = torch.randn_like(twin)
        optimizer.step()
        adamw_(params, [twin.grad for twin in twins], means, squares, step, lr=0.1)
    torch.testing.assert_close(params, twins)


@pytest.mark.slow
def test_the_demo_runs_with_no_network(tmp_path):
    said = run(
        sys.executable, ROOT / "examples/demo.py", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path)
    ).stdout
    assert "RANDOM WEIGHTS" in said and said.count("tokens a second") == 4 and "tokens agree with" in said

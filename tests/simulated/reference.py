import torch


def row_sums(x, plant=0):
    return x.double().sum(1)


def transpose(x, plant=0):
    return x.T


def histogram(x, plant=0):
    return torch.bincount(x.long(), minlength=8)


def warp_facts(x, plant=0):
    lane = torch.arange(32)
    bits = (1 << lane)[None]
    facts = [
        x[lane // 8 * 8 + 3],
        torch.where(lane % 16 >= 2, x.roll(2), x),
        torch.where(lane % 4 < 3, x.roll(-1), x),
        x[lane ^ 5],
        ((x > 0) * bits).sum().expand(32),
        ((x > 1).any() + 2 * (x > -2).all()).expand(32),
        ((x == x[:, None]) * bits).sum(1),
        torch.where(lane % 2 == 0, x[::2].sum(), x[1::2].max()),
        x.flip(0),
        (x < 0).sum().expand(32),
    ]
    return torch.stack([fact.int() for fact in facts])


def square_(x, plant=0):
    x.copy_(x * x + x)

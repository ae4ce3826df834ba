"""Functions of two integer matrices of one shape, each of which is wholly a program."""

import torch
from torch.nn import functional


def odd(y):
    return y | 1


def with_columns(x, y, part):
    x, y = (own[:, :1].repeat(1, 8) * torch.arange(8, dtype=own.dtype) for own in (x, y))
    x[:, part] = y[:, part]
    return x


def rows(x):
    return torch.arange(x.shape[0])


def written(x, change):
    x = x.clone()
    change(x)
    return x


def indices(y, size):
    return y.long() % size


CASES = {
    "arithmetic": lambda x, y: (x + y, x - y, x * y, -x, x.abs(), 3 - x, x**2, x.relu(), x.add(y, alpha=3)),
    "division": lambda x, y: (x // odd(y), x % odd(y), x.fmod(odd(y)), x.div(odd(y), rounding_mode="trunc")),
    "reflected": lambda x, y: (100 // odd(y), 100 % odd(y), 5 & x, 5 | x, 5 ^ x),
    "true division": lambda x, y: (x / 7, x * 0.5, x > 0.5),
    "comparisons": lambda x, y: (x > y, x >= 3, x < y, x <= y, x == y, x != y, x.sign()),
    "extremes": lambda x, y: (x.maximum(y), torch.min(x, y), x.max(other=y), x.clamp(2, 90), x.clamp_min(y)),
    "bits": lambda x, y: (x & y, x | y, x ^ y, ~x, (x > 0) ^ (y > 0), (x > 0) + (y > 0), (x > 0) * y),
    "logic": lambda x, y: (x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not(), x.bool()),
    "choice": lambda x, y: (torch.where(x > y, x, 7), x.masked_fill(y > 3, 2.9), x.where(y < 0, y)),
    "a tensor of no dimensions": lambda x, y: (x + y.long().sum(), x > y.long().sum() * 100, x.max() - y),
    "sizes": lambda x, y: (x + x.shape[1], x < x.shape[0], x.float() / x.shape[1], x.half() > x.shape[1]),
    "order": lambda x, y: (*x.long().cummax(1), torch.searchsorted(x.long().cummax(1)[0], y.contiguous())),
    "rows by index": lambda x, y: (
        x.long().scatter_add(1, y.long() % 2 * (x.shape[1] - 1), x.long()),
        x.index_copy(0, torch.tensor([0]), x[-1:]),
    ),
    "identity": lambda x, y: (torch.eye(*x.shape, dtype=x.dtype), (x > y)._is_all_true()),
    "tensors of sizes": lambda x, y: (torch.tensor(x.shape[1]), torch.tensor([x.shape[0], 2]) * 1.5),
    "conversions": lambda x, y: (x.int(), x.to(torch.uint8), x.short(), x.long(), ((x % 50) / 3).long()),
    "fills": lambda x, y: (
        torch.ones_like(x),
        x.new_full((x.shape[1],), x.shape[0]),
        written(x, torch.Tensor.zero_),
    ),
    "ranges": lambda x, y: (
        torch.arange(2, 9 + x.shape[1], 3),
        torch.arange(x.shape[1], 0, -2),
        rows(x).float(),
    ),
    "sums": lambda x, y: (x.sum(), x.sum(0), (x > 0).sum(1, True), x.sum((0, 1), dtype=torch.int32)),
    "a mean": lambda x, y: (x % 9).mean(1, dtype=torch.float32),
    "any and all": lambda x, y: (x.any(), x.all(1), (x > y).any(0), (x > 0).float().all(), x[:, 1:].any()),
    "the largest": lambda x, y: (x.max(), x.min(), x.amax(0), x.amin(1), *x.max(1), *x.min(0, True)),
    "its place": lambda x, y: (x.argmax(), x.argmin(1), x.float().argmin(0), x.float().argmax()),
    "cumulative sums": lambda x, y: (
        x.cumsum(1),
        (x > 0).cumsum(0),
        x.cumsum(1, dtype=torch.int16),
        (x % 9).float().cumsum(0),
    ),
    "differences": lambda x, y: (x.diff(prepend=y[:, :1]), x.diff(dim=0, append=y)),
    "triangles": lambda x, y: (
        x.tril(),
        x.triu(1),
        (x > 0).tril(x.shape[1] - x.shape[0]),
        x.float().triu(-1),
    ),
    "moves": lambda x, y: (
        x.flip(1),
        x.flip(0, 1),
        x.roll(1, 1),
        functional.pad(x, (1, 2), value=3),
        torch.cat([x, y > 0]),
    ),
    "splits": lambda x, y: [part + 1 for part in x.tensor_split([1, 50], 1)],
    "steps": lambda x, y: [
        with_columns(x, y, slice(*part)) for part in [(0, None, 2), (1, 50, 3), (-1, None, 2), (8, 9, 2)]
    ],
    "a row each": lambda x, y: x[rows(x), indices(y[:, 0], x.shape[1]) - x.shape[1]],
    "rows": lambda x, y: (
        x[indices(y, x.shape[0])],
        x[:, indices(y[0], x.shape[1])],
        x[[0, -1]],
        x[None, ..., [0]],
    ),
    "indices apart": lambda x, y: torch.stack([x, y], 1)[rows(x)[:, None], :, indices(y, x.shape[1])],
    "an index and a number": lambda x, y: torch.stack([x, y], 1)[0, :, indices(y, x.shape[1])],
    "selection": lambda x, y: (
        x.index_select(1, indices(y[0], x.shape[1])),
        x.gather(1, indices(y[:1], x.shape[1])),
    ),
    "scatter": lambda x, y: x.scatter(1, indices(y[:, :1], x.shape[1]), 5),
    "one hot": lambda x, y: functional.one_hot(indices(x, 5), 5),
    "assignment": lambda x, y: (
        written(x, lambda z: z.__setitem__((slice(None), 0), 4)),
        written(x, lambda z: z.__setitem__(y > 0, 9)),
        written(x, lambda z: z[:1].copy_(y[:1] > 0)),
    ),
    "in place": lambda x, y: written(x, lambda z: z.add_(y).mul_(3).clamp_(max=100).tril_().bitwise_xor_(y)),
    "products": lambda x, y: (
        torch.outer((x[0] % 9).float(), y[:, 0] % 9),
        torch.einsum("ij,kj->ki", (x % 9).float(), (y % 9).float()),
        torch.einsum("ij,ik->ikj", (x % 9).float(), (y % 9).float()),
    ),
}

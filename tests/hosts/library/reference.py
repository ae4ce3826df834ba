import torch

from ferrule import uniform


def copy(x):
    return x.clone()


def deal(x, hands, with_rest):
    each = x.shape[0] // hands
    return [x[i * each : (i + 1) * each] for i in range(hands)], x[hands * each :] if with_rest else None


def head(x, count):
    return x[:count]


def padded(x, count):
    if x.shape[0] > 100:  # a branch on a size, which ONNX cannot keep
        return torch.cat([x, x.new_zeros(count - x.shape[0])])
    return torch.nn.functional.pad(x, (0, count - x.shape[0]))


def sum_into(totals, terms):
    for total, term in zip(totals, terms, strict=True):
        if term is not None:
            total.add_(term)


def rotate(z):
    return z * 1j


def noise_(x, *, generator=None):
    x.add_(uniform(x.shape, generator))


def doubled(x):
    total = torch.ops.hosted.copy(x)
    torch.ops.hosted.sum_into([total], [x])
    return total

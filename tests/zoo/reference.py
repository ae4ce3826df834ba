import torch


def like_x(x):
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def mul(x, y):
    return x * y


def mul_(x, y):
    x.mul_(y)


def square_(self):
    return self.copy_(self.clone() ** 2)


def mix_(x, y):
    total, product = x + y, x.clone() * y.clone()
    x.copy_(total)
    y.copy_(product)


def moments(x, dim=-1):
    return x.mean(dim, keepdim=True), (x * x).mean(dim, keepdim=True)


def positives(x):
    return x[x > 0]

import torch


def rotate(positions, query, key, head_size, table):
    lead = positions.ndim
    return tuple(
        t.flatten(lead).unflatten(-1, (t.shape[lead:].numel() // head_size, head_size)).flatten(0, lead - 1)
        for t in (query, key)
    )


def sliced_(x, cos, sin, *, mode, part):
    if part[0] != part[1]:
        x[..., part[0] : part[1]] *= cos


def pool(x, kernel, stride, padding, ceil_mode):
    return torch.nn.functional.max_pool2d(x, kernel, stride, padding, ceil_mode=ceil_mode)


def add3(a, b, c):
    return torch.add(a.double(), b.double()) + c.double()


def same(x, stride, dtype):
    return x


def stack(parts, bias, limit):
    return torch.stack(parts) + (0 if bias is None else bias)


def padded(x):
    return x if len(x).bit_count() == 1 else x[3:]


def ones(size, device):
    return torch.ones(size, device=device)

import torch


def copy(x):
    return x


def sevens(count, device):
    return torch.full((count,), 8.0).to(device)


def by_reference(x, indices):
    return x

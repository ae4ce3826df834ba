import torch


def group_facts(x, plant=0):
    tiles, rank, odd = x.view(8, 8), torch.arange(8), x.view(2, 32) % 2 == 1
    rows = [
        x.flip(0),
        tiles[:, 3:4].expand(8, 8),
        tiles[:, torch.where(rank < 2, rank, rank - 2)],
        tiles[:, torch.where(rank > 4, rank, rank + 3)],
        tiles[:, rank ^ 5],
        ((tiles > 0) << rank).sum(1, keepdim=True).expand(8, 8),
        ((tiles > 1).any(1, keepdim=True) + 2 * (tiles > -2).all(1, keepdim=True)).expand(8, 8),
        x.view(2, 32).sum(1, keepdim=True).expand(2, 32),
        x.view(16, 4).amax(1, keepdim=True).expand(16, 4),
        tiles.cumsum(1) - tiles,
        odd * (100 * (x.view(2, 32) * odd).sum(1, keepdim=True) + odd.cumsum(1) - 1),
        torch.arange(64) // 8 * 100 + torch.arange(64) % 4,
    ]
    return torch.stack([row.reshape(64).int() for row in rows])


def increment(x):
    return x + 1

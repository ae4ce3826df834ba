"""Trains the same two-layer network on the CPU and on the toy device."""

from pathlib import Path

import torch

import ferrule


def train(device: str) -> list[float]:
    torch.manual_seed(0)
    x = torch.randn(64, 4)
    x, y = x.to(device), (x[:, :1] * x[:, 1:2]).to(device)
    network = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, foreach=False)
    losses = []
    for _ in range(200):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(network(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    ferrule.load(Path(__file__).parent)
    for name in ("cpu", "toy"):
        history = train(name)
        print(f"{name}: the loss goes from {history[0]:.4f} to {history[-1]:.4f}")

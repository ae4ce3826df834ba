from torch import Tensor


def add(x: Tensor, y: Tensor, alpha: float = 1.0) -> Tensor:
    return x + alpha * y

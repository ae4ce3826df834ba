from torch import Tensor


def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


def softsign_backward(grad: Tensor, x: Tensor) -> Tensor:
    return grad / (1 + x.abs()) ** 2

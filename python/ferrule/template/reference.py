from torch import Tensor


def scale_rows(x: Tensor, weight: Tensor, alpha: float = 1.0) -> Tensor:
    return x * weight * alpha

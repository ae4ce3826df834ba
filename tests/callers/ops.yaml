# Kernels and tasks that call the built-in operators.
namespace: callers
sources: [kernels.c]
ops:
  - func: products(Tensor a, Tensor b, str caller) -> Tensor
    tensors:
      a: float32[B, M, K]
      b: float32[B, L, N]
      return: float32[B, M, N]
    require:
      - caller in ("kernel", "job", "task")
    dispatch: {CPU: products_cpu}
  - func: by_name(Tensor x, str name, int count) -> Tensor
    dispatch: {CPU: by_name_cpu}

# yaml-language-server: $schema=.ferrule/ops.schema.json
namespace: NAME
sources: [kernels.c] # or `tiered_sources`, to compile it once for each CPU tier
ops:
  - func: scale_rows(Tensor x, Tensor weight, float alpha=1.0) -> Tensor
    doc: Multiply each row of x by weight and alpha.
    types:
      T: [float32]
    tensors:
      x: T[..., D]
      weight: T[D]
      return: T[..., D]
    dispatch:
      CPU: scale_rows_cpu
    backward:
      x: scale_rows(grad, weight, alpha)
      weight: grad * x * alpha
    vmap: one_call
    reference: reference.py:scale_rows
    samples:
      - {...: [256], D: 1024}

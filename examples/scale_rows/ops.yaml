namespace: demo
sources: [scale.c]
ops:
  - func: scale_rows(Tensor x, Tensor weight, float alpha=1.0) -> Tensor
    doc: Multiply each row of x by weight and alpha.
    types:
      T: [float32]
    tensors:
      x: T[..., D]
      weight: T[D]
      return: T[..., D]
    require:
      - alpha > 0
    dispatch:
      CPU: scale_rows_cpu
    backward:
      x: scale_rows(grad, weight, alpha)
      weight: grad * x * alpha
    jax_backward:
      weight: grad * x * alpha
    vmap: one_call
    reference: reference.py:scale_rows

  - func: append(Tensor(a!) cache, Tensor rows, SymInt start) -> ()
    tensors:
      cache: float32[L, D]
      rows: float32[S, D]
    require:
      - start >= 0
      - start + S <= L
    dispatch:
      CPU: append_cpu

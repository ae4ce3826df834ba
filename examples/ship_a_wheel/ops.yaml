namespace: softsign
tiered_sources: [softsign.c] # the wheel holds a kernel for each CPU tier
ops:
  - func: softsign(Tensor x) -> Tensor
    doc: x / (1 + |x|).
    tensors:
      x, return: float32[...]
    dispatch:
      CPU: softsign_cpu
    backward: {x: "softsign_backward(grad, x)"}
    vmap: one_call
    reference: reference.py:softsign

  - func: softsign_backward(Tensor grad, Tensor x) -> Tensor
    tensors:
      grad, x, return: float32[...]
    dispatch:
      CPU: softsign_backward_cpu
    vmap: one_call
    reference: reference.py:softsign_backward

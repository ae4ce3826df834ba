namespace: cuda_add
sources: [add.c, add.cu]
ops:
  - func: add(Tensor x, Tensor y, float alpha=1.0) -> Tensor
    doc: x + alpha * y, with a kernel for each device.
    tensors:
      x, y, return: float32[...]
    dispatch:
      CPU: add_cpu
      CUDA: add_cuda
    backward: {x: grad, y: grad * alpha}
    vmap: one_call
    reference: reference.py:add

# A back end for a made-up device, "toy", with just enough of ATen to train a two-layer network.
namespace: toy
backend: toy
sources: [driver.c, kernels.c]
allocator: {allocate: toy_allocate, release: toy_release}

# PyTorch has these operators' schemas and derivatives. A kernel for `mm.out` also serves `mm`.
supported:
  - _copy_from
  - _local_scalar_dense
  - func: fill_.Scalar
    tensors: {self: &floats "float32[...]"}
  - func: add.out
    tensors:
      self, other, out: *floats
  - func: mm.out
    tensors:
      self: float32[M, K]
      mat2: float32[K, N]
      out: float32[M, N]
  - func: relu
    tensors:
      self, return: *floats
  - func: threshold_backward
    tensors:
      grad_output, self, return: *floats
  - func: mse_loss
    tensors:
      self, target: *floats
      return: float32[]
    require: &mean [reduction == 1]
  - func: mse_loss_backward
    tensors:
      grad_output: float32[]
      self, target, return: *floats
    require: *mean

# PyTorch would take `linear` apart. This device does it in one kernel, so it brings the gradients too.
autograd:
  - func: linear
    tensors:
      input: float32[M, K]
      weight: float32[N, K]
      bias: float32[N]
      return: float32[M, N]
    backward:
      input: grad.mm(weight)
      weight: grad.t().mm(input)
      bias: grad.new_ones(1, M).mm(grad).view(N)

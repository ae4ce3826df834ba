# Ordinary CUDA, which the simulated device must pass. A `plant` other than 0 turns on a fault.
namespace: simulated
sources: [kernels.cu]
ops:
  - func: row_sums(Tensor x, int plant=0) -> Tensor
    types: {T: [float32, float16, bfloat16]}
    tensors:
      x: T[M, N]
      return: float32[M]
    ranges: &none {plant: [0, 0]}
    dispatch: {CUDA: row_sums_cuda}
    reference: reference.py:row_sums
    backward:
      x: grad[:, None].expand(M, N)
  - func: transpose(Tensor x, int plant=0) -> Tensor
    tensors:
      x: float32[M, N]
      return: float32[N, M]
    ranges: *none
    dispatch: {CUDA: transpose_cuda}
    reference: reference.py:transpose
  - func: histogram(Tensor x, int plant=0) -> Tensor
    tensors:
      x: int32[N]
      return: int32[8]
    require: [0 <= x < 8]
    ranges: *none
    dispatch: {CUDA: histogram_cuda}
    reference: reference.py:histogram
  - func: warp_facts(Tensor x, int plant=0) -> Tensor
    tensors:
      x: int32[32]
      return: int32[10, 32]
    ranges: {plant: [0, 0], x: [-2, 2]}
    dispatch: {CUDA: warp_facts_cuda}
    reference: reference.py:warp_facts
  - func: square_(Tensor(a!) x, int plant=0) -> ()
    types: {T: [float16, bfloat16]}
    tensors:
      x: T[N, 2]
    ranges: *none
    dispatch: {CUDA: square_cuda}
    reference: reference.py:square_

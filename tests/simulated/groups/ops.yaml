# Cooperative groups, a typed .cu file, and launches of any size. A `plant` other than 0 turns on a fault.
namespace: groups
sources: [groups.cu, launches.cu]
typed_sources: {T: [typed.cu]}
ops:
  - func: group_facts(Tensor x, int plant=0) -> Tensor
    tensors:
      x: int32[64]
      return: int32[12, 64]
    ranges: {plant: [0, 0], x: [-2, 2]}
    dispatch: {CUDA: group_facts_cuda}
    reference: reference.py:group_facts
  - func: launch(Tensor x, int[3] grid, int[3] block, int dynamic, int allowed, int kernel) -> ()
    tensors:
      x: float32[1]
    dispatch: {CUDA: launch_cuda}
  - func: increment(Tensor x) -> Tensor
    types: {T: [float16, bfloat16]}
    tensors:
      x, return: T[N]
    dispatch: {CUDA: increment_cuda, CPU: increment_cpu}
    reference: reference.py:increment

# One C kernel serves the toy device and CUDA, and reaches their memory only through fr_copy.
namespace: on_device
sources: [kernels.c]
ops:
  - func: scale(Tensor x, Tensor y) -> Tensor
    doc: x * y on the CPU, and ten times that on a device.
    tensors:
      x, y, return: float32[N]
    out: true
    autocast: float32
    dispatch:
      CPU, CUDA, PrivateUse1: scale
    backward:
      x: scale(grad, y)
  - func: lower(Tensor x) -> int
    doc: The bytes in an element of x.
    autocast: lower
    dispatch: {CompositeExplicitAutograd: dtype_of}
  - func: mixed(Tensor first, Tensor second) -> Tensor
    doc: A copy of `first`.
    device_check: NoCheck
    tensors:
      first, second, return: float32[N]
    out: true
    dispatch:
      CUDA, PrivateUse1: mixed
  - func: fill_(Tensor(a!) x, Tensor value) -> ()
    device_check: NoCheck
    dispatch:
      CUDA, PrivateUse1: fill
  - func: where(Tensor? a=None, Tensor? b=None, Device? device=None) -> (int kind, int index, int current, int stream, int stream_id)
    device_check: NoCheck
    dispatch: {CompositeExplicitAutograd: where}
  - func: copy(Tensor x) -> Tensor
    tensors:
      x, return: float32[N]
    dispatch: {CPU: refuse_copy}
    reference: reference.py:copy
  - func: sevens(int count, Device device) -> Tensor
    doc: The kernel gives sevens, and the reference eights.
    tensors:
      return: float32[count]
    dispatch: {CPU: sevens}
    reference: reference.py:sevens
  - func: positive(Tensor x) -> Tensor
    tensors: &positive
      x: float32[N]
      return: float32[Kept]
    prepare: count_positive
    dispatch:
      CPU, CUDA, PrivateUse1: keep_positive
  - func: first_two(Tensor x) -> Tensor
    tensors: *positive
    prepare:
      CUDA, PrivateUse1: count_two
    dispatch:
      CUDA, PrivateUse1: keep_first
  - func: mark_(Tensor(a!) x, Tensor indices, Tensor? ends=None) -> ()
    types: {I: [int64, int32]}
    tensors:
      x: float32[N]
      indices, ends: I[K] strided
    require:
      - 0 <= indices < N
      - indices <= ends
    dispatch:
      CUDA, PrivateUse1: mark
  - func: trusting(Tensor indices) -> ()
    require: [indices >= 0]
    element_check: NoCheck
    dispatch:
      CPU, CUDA, PrivateUse1: trusting
  - func: by_reference(Tensor x, Tensor indices) -> Tensor
    tensors:
      x, return: float32[N]
      indices: int64[N|1]
    require: [0 <= indices < N]
    element_check: NoCheck
    reference: reference.py:by_reference
  - func: through_scratch(Tensor x, int extra=0) -> Tensor
    tensors:
      x, return: float32[N]
    dispatch: {CompositeExplicitAutograd: through_scratch}
  - func: count_calls(Tensor x, bool fail=False) -> (int instance, int calls)
    dispatch: {CompositeExplicitAutograd: count_calls}
  - func: large(Tensor x, int count) -> Tensor
    tensors:
      return: uint8[count]
    out: true
    dispatch:
      CUDA, PrivateUse1: large

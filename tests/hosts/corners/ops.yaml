# Declarations that a host could easily take the wrong way.
namespace: corners
sources: [kernels.c]
ops:
  - func: times(Tensor x, Tensor factor) -> Tensor
    tensors: {"x, factor, return": "float32[N]"}
    dispatch: {CPU: times_cpu}
    backward: {x: "torch.ops.corners.times.default(grad, factor)"}

  - func: times.number(Tensor x, float factor) -> Tensor
    tensors: {"x, return": "float32[N]"}
    dispatch: {CPU: times_number_cpu}
    backward: {x: "torch.ops.corners.times.number(grad, factor)"}

  - func: counted(Tensor x) -> Tensor
    doc: Each call gives a larger number.
    tags: [nondeterministic_seeded]
    tensors: {"x, return": "float32[1]"}
    dispatch: {CPU: counted_cpu}

  - func: both(Tensor x) -> (Tensor first, Tensor second)
    tensors: {"x, first, second": "float32[N]"}
    dispatch: {CPU: both_cpu}
    backward: {x: grad_first + grad_second}
    jax_backward: {x: grad_first}

  - func: promoted(Tensor x, Tensor other) -> Tensor
    types: {T: "promote(x, other)"}
    tensors: {x: "any[...]", other: "any[]", return: "T[...]"}
    dispatch: {CPU: promoted_cpu}
    vmap: one_call

  - func: pixels_(Tensor(a!) x) -> ()
    tensors: {x: "float32[N, C, H, W] channels_last nocopy"}
    dispatch: {CPU: pixels_cpu}

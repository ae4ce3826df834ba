# What a host must carry, beyond the zoo's values and the example's plain calls.
namespace: hosted
sources: [kernels.c]
ops:
  - func: copy(Tensor x) -> Tensor
    types: {T: any}
    tensors: {"x, return": "T[...]"}
    dispatch: {CPU: copy_cpu}
    backward: {x: "torch.ops.hosted.copy(grad)"}
    vmap: one_call
    reference: reference.py:copy
    out: true

  - func: addresses(Tensor x, Tensor(a!) y) -> Tensor
    doc: Where the kernel found x and y, and its tier.
    tensors:
      x: float32[*_] strided
      y: float32[*_]
      return: uint32[6]
    dispatch: {CPU: addresses_cpu}

  - func: ranks(Tensor x) -> Tensor
    doc: Each element is the rank that the kernel saw.
    tensors: {"x, return": "float32[...]"}
    dispatch: {CPU: ranks_cpu}
    vmap: one_call

  - func: meet(Tensor(a!) flags, int seconds) -> ()
    doc: Sets flags[0], and waits for someone else to set flags[1].
    tensors: {flags: "int32[2] nocopy"}
    dispatch: {CPU: meet_cpu}

  - func: threads_seen(Tensor x) -> Tensor
    doc: The ids of two threads that ran parts at once, and half of x[0] as each of them computes it.
    tensors: {x: "float32[1]", return: "int32[2, 2]"}
    dispatch: {CPU: threads_seen_cpu}

  - func: describe(Tensor x, Scalar[] values, str text, int[2] pair=3, float real=0.1, bool? flag=None, ScalarType kind=half) -> Tensor
    doc: The arguments, as the bytes of a text.
    tensors: {return: "uint8[256] zeroed"}
    dispatch: {CPU: describe_cpu}

  - func: pick(Scalar[] values, int index) -> (Scalar, Scalar[])
    require: [0 <= index < len(values)]
    dispatch: {CompositeExplicitAutograd: pick_any}

  - func: deal(Tensor x, SymInt hands, bool with_rest) -> (Tensor[] dealt, Tensor? rest)
    tensors:
      x: float32[N]
      dealt: float32[N // hands] times hands
      rest: float32[N % hands] if with_rest
    require: [hands > 0]
    dispatch: {CPU: deal_cpu}
    jax_backward:
      x: jnp.concatenate([*grad_dealt, jnp.zeros(N % hands) if grad_rest is None else grad_rest])
    reference: reference.py:deal

  - func: head(Tensor x, SymInt count) -> Tensor
    tensors: {x: "float32[N]", return: "float32[count]"}
    require: [0 <= count <= N]
    dispatch: {CPU: head_cpu}
    backward: {x: "padded(grad, N)"}
    reference: reference.py:head

  - func: padded(Tensor x, SymInt count) -> Tensor
    tensors: {x: "float32[N]", return: "float32[count] zeroed"}
    require: [count >= N]
    dispatch: {CPU: padded_cpu}
    backward: {x: "head(grad, N)"}
    reference: reference.py:padded

  - func: sum_into(Tensor(a!)[] totals, Tensor?[] terms) -> ()
    tensors: {"totals, terms": "each float32[N]"}
    dispatch: {CPU: sum_into_cpu}
    jax_backward:
      totals, terms: grad, grad
    reference: reference.py:sum_into

  - func: rotate(Tensor z) -> Tensor
    doc: z * i
    tensors: {"z, return": "complex64[N]"}
    dispatch: {CPU: rotate_cpu}
    backward: {z: "rotate(rotate(rotate(grad)))"}
    reference: reference.py:rotate

  - func: squares(Tensor x) -> (Tensor y, Tensor twice, Tensor again)
    doc: x * x, 2 * x and x.
    tensors: {"x, y, twice, again": "float32[N]"}
    dispatch: {CPU: squares_cpu}
    jax_backward: {x: grad_y * twice}
    output_differentiability: {twice: false}

  - func: noise_(Tensor(a!) x, *, Generator? generator=None) -> ()
    tensors: {x: "float32[N]"}
    dispatch: {CPU: noise_cpu}
    reference: reference.py:noise_

  - func: doubled(Tensor x) -> Tensor
    tensors: {"x, return": "float32[N]"}
    reference: reference.py:doubled

namespace: norms
doc: RMSNorm and its neighbours in a transformer, for every host.
typed_sources:
  T: [norms.c]
tiered_sources: [norms.c]
layers: layers.py
types:
  T: [float32, float64, bfloat16, float16]
ops:
  - func: rms_norm(Tensor x, Tensor weight, float eps=1e-6) -> Tensor
    tensors:
      x, return: T[..., D]
      weight: T[D]
    require: [D > 0, eps >= 0]
    dispatch: {CPU: rms_norm_cpu}
    backward: # calls of declared operators, so JAX can use it too
      x, weight: rms_norm_backward(grad, x, weight, eps)
    vmap: one_call
    reference: reference.py:rms_norm
    samples:
      - {...: [512], D: 4096, T: float32}

  - func: rms_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps) -> (Tensor grad_x, Tensor grad_weight)
    borrows: rms_norm
    dispatch: {CPU: rms_norm_backward_cpu}
    reference: reference.py:rms_norm_backward

  - func: add_(Tensor(a!) residual, Tensor x, Scalar alpha=1) -> ()
    doc: residual += alpha * x
    tensors:
      residual, x: T[...]
    dispatch: {CPU: add_cpu}
    backward: {residual: grad, x: grad * alpha}
    jax_backward: {x: grad * alpha} # arithmetic follows each framework's own rules
    reference: reference.py:add_

  - func: dropout(Tensor x, Scalar p=0.5, *, Generator? generator=None) -> Tensor
    tensors:
      x, return: T[...]
    require: [0 <= p < 1]
    dispatch: {CPU: dropout_cpu}
    reference: reference.py:dropout

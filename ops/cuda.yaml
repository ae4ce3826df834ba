# What ferrule.load_cuda_kernels() builds. Waiting for a copy of the indices would stall the stream, so these
# kernels check elements themselves.
extends: ops.yaml
sources:
  - attention/attention.cu
  - attention/cache.cu
  - attention/decode.cu
  - hadamard/hadamard.cu
  - linear/norm.cu
  - lora/lora.cu
  - lora/tiles.cu
  - lora/tokens.cu
  - rotary/rotary.cu
  - vocabulary/mask.cu
ops:
  - {op: attention, dispatch: {CUDA: attention_cuda}, element_check: NoCheck}
  - {op: cached_attention, dispatch: {CUDA: cached_attention_cuda}, element_check: NoCheck}
  - {op: quantized_attention, dispatch: {CUDA: quantized_attention_cuda}, element_check: NoCheck}
  - {op: update_cache, dispatch: {CUDA: update_cache_cuda}}
  - {op: update_cache_with_indices, dispatch: {CUDA: update_cache_with_indices_cuda}, element_check: NoCheck}
  - {op: update_cross_attn_cache, dispatch: {CUDA: update_cross_attn_cache_cuda}}
  - {op: rotary_embedding, dispatch: {CUDA: rotary_embedding_cuda}, element_check: NoCheck}
  - {op: rotary_embedding_, dispatch: {CUDA: rotary_embedding_in_place_cuda}, element_check: NoCheck}
  - {op: partial_rotary_mul_, dispatch: {CUDA: partial_rotary_mul_in_place_cuda}}
  - {op: partial_rotary_mul, dispatch: {CUDA: partial_rotary_mul_cuda}}
  - {op: partial_rotary_mul_backward, dispatch: {CUDA: partial_rotary_mul_backward_cuda}}
  - {op: bgmv_shrink, dispatch: {CUDA: bgmv_shrink_cuda}, element_check: NoCheck}
  - {op: bgmv_expand, dispatch: {CUDA: bgmv_expand_cuda}, element_check: NoCheck}
  - {op: sgmv_shrink, dispatch: {CUDA: sgmv_shrink_cuda}, element_check: NoCheck}
  - {op: sgmv_expand, dispatch: {CUDA: sgmv_expand_cuda}, element_check: NoCheck}
  - {op: lora_add_, dispatch: {CUDA: lora_add_cuda}, element_check: NoCheck}
  - {op: hadamard_transform, dispatch: {CUDA: hadamard_transform_cuda}}
  - {op: get_masked_input_and_mask, dispatch: {CUDA: get_masked_input_and_mask_cuda}}
  - {op: rms_norm, dispatch: {CUDA: rms_norm_cuda}}

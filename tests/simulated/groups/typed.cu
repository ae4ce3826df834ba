#include "groups.h"

#include <ferrule/cuda.cuh>

/* These are not static, and have the same names in the builds for float16 and bfloat16. */
template <int step> __host__ __device__ __attribute__((noinline)) fr_element add(fr_element x) {
    return fr_narrow(fr_widen(x) + step);
}

template <int step> __global__ void add_to_each(const fr_element *x, fr_tensor out, int64_t count) {
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) fr_store(&out, i, fr_widen(add<step>(x[i])));
}

fr_status increment_cuda(fr_context *ctx, const groups_increment_args *a) {
    return FR_LAUNCH(ctx, add_to_each<1>, 1, 32, 0, (const fr_element *)a->x.data, a->out, a->N);
}

fr_status increment_cpu(fr_context *, const groups_increment_args *a) {
    for (int64_t i = 0; i < a->N; i++)
        ((fr_element *)a->out.data)[i] = add<1>(((const fr_element *)a->x.data)[i]);
    return FR_OK;
}

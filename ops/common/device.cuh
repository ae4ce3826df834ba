/* What the CUDA kernels share: wide loads and stores of any float dtype, sums across threads, and grids.
 *
 * A kernel takes its main dtype, and the N elements that a thread moves at once, as template parameters.
 * N fills 16 bytes where sizes and addresses allow it, and is 1 otherwise. */
#ifndef FERRULE_OPS_DEVICE_CUH
#define FERRULE_OPS_DEVICE_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <ferrule/cuda.cuh>
#include <math.h>
#include <string.h>

#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")

enum { WARP = 32, THREADS = 256 };
#define WHOLE_WARP 0xFFFFFFFFu

FR_HOST_DEVICE static constexpr int bytes_in(fr_dtype dtype) {
    return dtype == FR_FLOAT32 ? 4 : dtype == FR_INT8 ? 1 : 2;
}
FR_HOST_DEVICE static constexpr int lanes_in(fr_dtype dtype) { return 16 / bytes_in(dtype); }

/* Calls function<dtype>(...) with a constant. */
#define WITH_FLOAT(dtype, function, ...)                                                                     \
    ((dtype) == FR_FLOAT32    ? function<FR_FLOAT32>(__VA_ARGS__)                                            \
     : (dtype) == FR_BFLOAT16 ? function<FR_BFLOAT16>(__VA_ARGS__)                                           \
                              : function<FR_FLOAT16>(__VA_ARGS__))

/* N elements as they lie in memory. Widening is a separate step, so that several loads can be in flight. */
template <int N> struct packed { uint32_t words[N]; };

template <int BYTES> DEVICE void read_words(const void *from, uint32_t *words) {
    if constexpr (BYTES >= 16) {
        UNROLL
        for (int i = 0; i < BYTES / 16; i++) {
            const uint4 v = ((const uint4 *)from)[i];
            words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
        }
    } else if constexpr (BYTES == 8) {
        const uint2 v = *(const uint2 *)from;
        words[0] = v.x, words[1] = v.y;
    } else {
        words[0] = BYTES == 4   ? *(const uint32_t *)from
                   : BYTES == 2 ? *(const uint16_t *)from
                                : *(const uint8_t *)from;
    }
}

template <int BYTES> DEVICE void write_words(void *to, const uint32_t *words) {
    if constexpr (BYTES >= 16) {
        UNROLL
        for (int i = 0; i < BYTES / 16; i++)
            ((uint4 *)to)[i] = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
    } else if constexpr (BYTES == 8) {
        *(uint2 *)to = make_uint2(words[0], words[1]);
    } else if constexpr (BYTES == 4) {
        *(uint32_t *)to = words[0];
    } else {
        *(uint16_t *)to = (uint16_t)words[0];
    }
}

/* Zeros unless `wanted`. The dtype is a float's or int8. */
template <int N> DEVICE packed<N> fetch(const void *data, int64_t index, fr_dtype dtype, bool wanted = true) {
    packed<N> v = {};
    if (wanted && dtype == FR_FLOAT32) read_words<4 * N>((const float *)data + index, v.words);
    if (wanted && bytes_in(dtype) == 2) read_words<2 * N>((const uint16_t *)data + index, v.words);
    if (wanted && dtype == FR_INT8) read_words<N>((const int8_t *)data + index, v.words);
    return v;
}

template <int N> DEVICE void widen(const packed<N> &v, fr_dtype dtype, float *to) {
    if (dtype == FR_FLOAT32) {
        UNROLL
        for (int i = 0; i < N; i++) to[i] = __uint_as_float(v.words[i]);
    } else if (dtype == FR_BFLOAT16) {
        UNROLL
        for (int i = 0; i < N; i++)
            to[i] = __uint_as_float(i % 2 ? v.words[i / 2] & 0xFFFF0000u : v.words[i / 2] << 16);
    } else {
        UNROLL
        for (int i = 0; i < N; i++)
            to[i] = __half2float(__ushort_as_half((uint16_t)(v.words[i / 2] >> i % 2 * 16)));
    }
}

template <int N> DEVICE void load(const void *data, int64_t index, fr_dtype dtype, float *to) {
    widen(fetch<N>(data, index, dtype), dtype, to);
}

DEVICE float load_one(const void *data, int64_t index, fr_dtype dtype) {
    float value;
    load<1>(data, index, dtype, &value);
    return value;
}

DEVICE uint32_t narrow_pair(float low, float high, fr_dtype dtype) {
    uint32_t word;
    if (dtype == FR_BFLOAT16) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
        memcpy(&word, &pair, sizeof word);
    } else {
        const __half2 pair = __floats2half2_rn(low, high);
        memcpy(&word, &pair, sizeof word);
    }
    return word;
}

template <int N> DEVICE void store(void *data, int64_t index, fr_dtype dtype, const float *from) {
    uint32_t words[N];
    if (dtype == FR_FLOAT32) {
        UNROLL
        for (int i = 0; i < N; i++) words[i] = __float_as_uint(from[i]);
        write_words<4 * N>((float *)data + index, words);
    } else {
        UNROLL
        for (int i = 0; i < N; i += 2) words[i / 2] = narrow_pair(from[i], from[N > 1 ? i + 1 : i], dtype);
        write_words<2 * N>((uint16_t *)data + index, words);
    }
}

DEVICE void store_one(void *data, int64_t index, fr_dtype dtype, float value) {
    store<1>(data, index, dtype, &value);
}

/* An int64 or int32 tensor. Its data is NULL if it is absent. */
struct integers {
    const void *data;
    bool wide;
};

static inline integers integers_of(const fr_tensor *t) { return {t->data, t->dtype == FR_INT64}; }

DEVICE int64_t integer_at(integers list, int64_t index) {
    return list.wide ? ((const int64_t *)list.data)[index] : ((const int32_t *)list.data)[index];
}

/* A GPU has no instruction to divide, and a few divisions take longer than a thread's share of the memory. */
struct divisor {
    int64_t value;
    uint64_t reciprocal;
};

static inline divisor divisor_of(int64_t value) { return {value, UINT64_MAX / (uint64_t)fr_max(value, 1)}; }

/* For a number that is not negative. The estimate is at most one too small. */
DEVICE int64_t quotient(int64_t number, divisor d) {
    const int64_t estimate = (int64_t)__umul64hi((uint64_t)number, d.reciprocal);
    return estimate + (number - estimate * d.value >= d.value);
}

/* Gives the remainder, and leaves the quotient: the next index of a position, last dimension first. */
DEVICE int64_t split_off(int64_t *number, divisor d) {
    const int64_t whole = *number;
    *number = quotient(whole, d);
    return whole - *number * d.value;
}

/* Whether every row of `t` starts where `count` elements can be moved at once. */
static inline bool is_aligned(const fr_tensor *t, int count) {
    if (fr_numel(t) == 0) return true;
    bool aligned = (uintptr_t)t->data % fr_min(16, count * fr_dtype_size(t->dtype)) == 0;
    for (int d = 0; d < t->rank - 1; d++) aligned &= t->sizes[d] == 1 || t->strides[d] % count == 0;
    return aligned;
}

/* The rows of a tensor whose last dimension is dense, as groups of `inner` rows. */
struct rows {
    const void *data;
    divisor inner;
    int64_t inner_stride, outer_stride;
};

/* Rows that take more than two strides to reach are copied first. */
static inline fr_status rows_of(fr_context *ctx, const fr_tensor *t, rows *found) {
    int64_t sizes[FR_MAX_RANK] = {1}, strides[FR_MAX_RANK] = {0};
    int count = 0;
    for (int d = t->rank - 2; d >= 0; d--) {
        if (t->sizes[d] == 1) continue;
        if (count > 0 && t->strides[d] == sizes[count - 1] * strides[count - 1])
            sizes[count - 1] *= t->sizes[d];
        else
            sizes[count] = t->sizes[d], strides[count++] = t->strides[d];
    }
    *found = {t->data, divisor_of(sizes[0]), strides[0], strides[1]};
    if (count <= 2) return FR_OK;
    const fr_tensor *dense = fr_allocate(ctx, t->dtype, fr_shape(t));
    return dense && fr_copy(ctx, dense, t) == FR_OK ? rows_of(ctx, dense, found) : FR_ERROR;
}

DEVICE int64_t row_start(const rows &r, int64_t row) {
    const int64_t inner = split_off(&row, r.inner);
    return row * r.outer_stride + inner * r.inner_stride;
}

/* Sums each of COUNT values over each aligned run of `lanes` threads, a power of two up to a warp. */
template <int COUNT = 1> DEVICE void sum_lanes(float *values, int lanes) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        UNROLL
        for (int i = 0; i < COUNT; i++) values[i] += __shfl_xor_sync(WHOLE_WARP, values[i], distance);
    }
}

/* The same over threadIdx.x, whose range is a power of two. The whole block must call it, once. */
template <int COUNT> DEVICE void sum_over_x(float *values) {
    __shared__ float partial[COUNT][WARP];
    sum_lanes<COUNT>(values, min((int)blockDim.x, (int)WARP));
    if (blockDim.x <= WARP) return;
    const unsigned warps = blockDim.x / WARP, first = threadIdx.y * warps, lane = threadIdx.x % WARP;
    UNROLL
    for (int i = 0; i < COUNT; i++)
        if (lane == 0) partial[i][first + threadIdx.x / WARP] = values[i];
    __syncthreads();
    UNROLL
    for (int i = 0; i < COUNT; i++) values[i] = partial[i][first + (lane & (warps - 1))];
    sum_lanes<COUNT>(values, warps);
}

/* The least power of two that covers `wanted`, up to `most`. */
static inline int lanes_for(int64_t wanted, int most) {
    int lanes = 1;
    while (lanes < wanted && lanes < most) lanes *= 2;
    return lanes;
}

/* One item for each `per_block` of a block. Past CUDA's limit the count is 0, which fails the launch. */
static inline unsigned blocks_for(int64_t items, int64_t per_block) {
    const int64_t blocks = fr_ceil_div(items, per_block);
    return blocks > INT32_MAX ? 0 : (unsigned)blocks;
}

DEVICE int64_t thread_number() { return (int64_t)blockIdx.x * blockDim.x + threadIdx.x; }

/* Tensor cores read 11 bits of a float32's 24. What is left over goes through them again. */
DEVICE float tf32_remainder(float value) {
    return isfinite(value) ? value - __uint_as_float(__float_as_uint(value) & 0xFFFFE000u) : 0;
}

/* What multiplies a remainder. That may be 0, which would turn an infinity into NaN. */
DEVICE float finite_part(float value) { return isfinite(value) ? value : 0; }

struct device_facts {
    int multiprocessors, shared_bytes;
    bool has_mma; /* in the code that was built for it, which may be an older GPU's */
};

template <int UNUSED> __global__ void built_for() {}

static inline fr_status find_facts(fr_context *ctx, void *memory) {
    device_facts *facts = (device_facts *)memory;
    const int index = ctx->device.index;
    cudaFuncAttributes built;
    FR_TRY(FR_CUDA(ctx, cudaFuncGetAttributes(&built, built_for<0>)));
    facts->has_mma = built.ptxVersion >= 80;
    FR_TRY(
        FR_CUDA(ctx, cudaDeviceGetAttribute(&facts->multiprocessors, cudaDevAttrMultiProcessorCount, index)));
    return FR_CUDA(
        ctx, cudaDeviceGetAttribute(&facts->shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
}

static inline const device_facts *facts_of(fr_context *ctx) {
    static const fr_state state = {sizeof(device_facts), find_facts, false, NULL};
    return (const device_facts *)fr_device_state(ctx, &state);
}

#endif

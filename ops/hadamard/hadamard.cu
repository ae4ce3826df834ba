/* The fast Hadamard transform. A block takes a piece of whole transforms through shared memory, up to five
 * stages a pass, so memory is read and written once. A transform too long for that takes its later stages
 * through a buffer in global memory. */
#include "ferrule.h"

#include "../common/device.cuh"
#include "williamson.h"

/* A thread loads and stores RUN elements at once, and does their first three stages. */
enum { RUN = 8, RUNS_AT_ONCE = 4, RADIX = 32, PIECE = 4096, LONG_PIECE = 8192 };

template <typename real> struct transform {
    rows x;
    void *out;
    fr_dtype x_dtype, out_dtype;
    int64_t count;
    divisor row;            /* the elements in a row of x, or 0 if x is contiguous */
    int piece, span, order; /* a span is a Sylvester block */
    real before, after;     /* the scale goes first if it shrinks, so that no sum overflows needlessly */
    bool inverse, wide;
};

/* Gaps that keep the threads of every pass on different banks. Offsets with no bit in common can be added. */
template <typename index> FR_HOST_DEVICE static inline index padded(index i) {
    return i + (i >> 5) * 4 + (i >> 8) * 8;
}

template <int COUNT, typename real> DEVICE void butterflies(real *v, int span = COUNT) {
    UNROLL
    for (int distance = 1; distance < COUNT; distance *= 2) {
        if (distance >= span) return;
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            if (i & distance) continue;
            const real a = v[i], b = v[i + distance];
            v[i] = a + b, v[i + distance] = a - b;
        }
    }
}

/* The stages from `distance` to COUNT times that, for one of the groups that they fall into. */
template <int COUNT, bool PADDED, typename real, typename index>
DEVICE void pass(real *data, index group, index distance) {
    const index low = group & (distance - 1), first = (group - low) * COUNT + low;
    real v[COUNT], *start = data + (PADDED ? padded(first) : first);
    UNROLL
    for (int i = 0; i < COUNT; i++) v[i] = start[PADDED ? padded(i * distance) : i * distance];
    butterflies<COUNT>(v);
    UNROLL
    for (int i = 0; i < COUNT; i++) start[PADDED ? padded(i * distance) : i * distance] = v[i];
}

/* Four inputs have only eight sums up to sign. Written this way, the compiler finds each of them once. */
template <int ORDER, bool INVERSE, bool PADDED, typename real, typename index>
DEVICE void mix_column(real *data, index column, index span) {
    const index low = column & (span - 1), first = (column - low) * ORDER + low;
    real v[ORDER];
    UNROLL
    for (int i = 0; i < ORDER; i++) v[i] = data[PADDED ? padded(first + i * span) : first + i * span];
    UNROLL
    for (int row = 0; row < ORDER; row++) {
        real sum = 0;
        UNROLL
        for (int i = 0; i < ORDER; i += 4) {
            bool minus[4];
            UNROLL
            for (int j = 0; j < 4; j++)
                minus[j] = INVERSE ? is_negative(ORDER, i + j, row) : is_negative(ORDER, row, i + j);
            const real a = minus[0] == minus[1] ? v[i] + v[i + 1] : v[i] - v[i + 1],
                       b = minus[2] == minus[3] ? v[i + 2] + v[i + 3] : v[i + 2] - v[i + 3];
            const real four = minus[0] == minus[2] ? a + b : a - b;
            sum = i == 0 ? (minus[0] ? -four : four) : minus[0] ? sum - four : sum + four;
        }
        data[PADDED ? padded(first + row * span) : first + row * span] = sum;
    }
}

template <bool PADDED, typename real, typename index>
DEVICE void mix(real *data, index column, index span, int order, bool inverse) {
    if (order == 12)
        (inverse ? mix_column<12, true, PADDED>(data, column, span)
                 : mix_column<12, false, PADDED>(data, column, span));
    if (order == 20)
        (inverse ? mix_column<20, true, PADDED>(data, column, span)
                 : mix_column<20, false, PADDED>(data, column, span));
    if (order == 28)
        (inverse ? mix_column<28, true, PADDED>(data, column, span)
                 : mix_column<28, false, PADDED>(data, column, span));
}

template <typename real> struct alignas(16) run { real v[RUN]; };

template <typename real> DEVICE int64_t source_of(const transform<real> &job, int64_t element) {
    if (job.row.value == 0) return element;
    const int64_t column = split_off(&element, job.row);
    return row_start(job.x, element) + column;
}

template <typename real> DEVICE void start_run(const transform<real> &job, run<real> r, real *to) {
    UNROLL
    for (int i = 0; i < RUN; i++) r.v[i] *= job.before;
    butterflies<RUN>(r.v, job.span);
    *(run<real> *)to = r;
}

template <typename real>
DEVICE void load_piece(const transform<real> &job, int64_t first, int count, real *piece) {
    const int step = blockDim.x * RUN;
    if constexpr (sizeof(real) == 4) {
        for (int at = threadIdx.x * RUN; job.wide && at < count; at += RUNS_AT_ONCE * step) {
            packed<RUN> fetched[RUNS_AT_ONCE];
            UNROLL
            for (int i = 0; i < RUNS_AT_ONCE; i++)
                fetched[i] = fetch<RUN>(job.x.data, source_of(job, first + at + i * step), job.x_dtype,
                                        at + i * step < count);
            UNROLL
            for (int i = 0; i < RUNS_AT_ONCE; i++) {
                run<real> r;
                widen(fetched[i], job.x_dtype, r.v);
                if (at + i * step < count) start_run(job, r, piece + padded(at + i * step));
            }
        }
    }
    for (int at = threadIdx.x * RUN; !job.wide && at < count; at += step) {
        run<real> r = {};
        UNROLL
        for (int i = 0; i < RUN; i++) {
            if (at + i >= count) break;
            const int64_t source = source_of(job, first + at + i);
            r.v[i] = sizeof(real) == 8 ? ((const real *)job.x.data)[source]
                                       : load_one(job.x.data, source, job.x_dtype);
        }
        start_run(job, r, piece + padded(at));
    }
}

template <typename real>
DEVICE void store_piece(const transform<real> &job, int64_t first, int count, const real *piece) {
    if constexpr (sizeof(real) == 4) {
        for (int at = threadIdx.x * RUN; job.wide && at < count; at += blockDim.x * RUN) {
            run<real> r = *(const run<real> *)(piece + padded(at));
            UNROLL
            for (int i = 0; i < RUN; i++) r.v[i] *= job.after;
            store<RUN>(job.out, first + at, job.out_dtype, r.v);
        }
    }
    for (int at = threadIdx.x; !job.wide && at < count; at += blockDim.x) {
        const real value = piece[padded(at)] * job.after;
        if (sizeof(real) == 8)
            ((real *)job.out)[first + at] = value;
        else
            store_one(job.out, first + at, job.out_dtype, (float)value);
    }
}

template <int COUNT, typename real> DEVICE void pass_over_piece(real *piece, int count, int distance) {
    for (int group = threadIdx.x; group < count / COUNT; group += blockDim.x)
        pass<COUNT, true>(piece, group, distance);
}

template <typename real, bool MIXES>
static __global__ void __launch_bounds__(512) transform_pieces(const transform<real> job) {
    extern __shared__ uint4 shared[];
    real *piece = (real *)shared;
    const int64_t first = (int64_t)blockIdx.x * job.piece;
    const int count = (int)fr_min(job.piece, job.count - first);
    load_piece(job, first, count, piece);
    __syncthreads();
    UNROLL
    for (int distance = RUN; distance <= RUN * RADIX * RADIX; distance *= RADIX) {
        const int left = job.span / distance;
        if (left < 2) break;
        if (left >= 32) pass_over_piece<32>(piece, count, distance);
        if (left == 16) pass_over_piece<16>(piece, count, distance);
        if (left == 8) pass_over_piece<8>(piece, count, distance);
        if (left == 4) pass_over_piece<4>(piece, count, distance);
        if (left == 2) pass_over_piece<2>(piece, count, distance);
        __syncthreads();
    }
    if (MIXES) {
        for (int column = threadIdx.x; column * job.order < count; column += blockDim.x)
            mix<true>(piece, column, job.span, job.order, job.inverse);
        __syncthreads();
    }
    store_piece(job, first, count, piece);
}

template <typename real, int COUNT>
static __global__ void pass_over_buffer(real *data, int64_t groups, int64_t distance) {
    if (thread_number() < groups) pass<COUNT, false>(data, thread_number(), distance);
}

template <typename real>
static __global__ void __launch_bounds__(THREADS)
    mix_buffer(real *data, int64_t columns, int64_t span, int order, bool inverse) {
    if (thread_number() < columns) mix<false>(data, thread_number(), span, order, inverse);
}

template <typename real>
static fr_status launch_pieces(fr_context *ctx, const transform<real> &job, int most_shared) {
    void (*kernel)(transform<real>) =
        job.order > 1 ? transform_pieces<real, true> : transform_pieces<real, false>;
    const int bytes = padded(job.piece) * (int)sizeof(real);
    /* Always the most, so that calls on other threads do not lower it. */
    if (bytes > 48 << 10)
        FR_TRY(FR_CUDA(
            ctx, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared)));
    const int threads = (int)fr_min(fr_round_up(fr_ceil_div(job.piece, RUN * RUNS_AT_ONCE), WARP), 512);
    return FR_LAUNCH(ctx, kernel, blocks_for(job.count, job.piece), threads, bytes, job);
}

template <typename real>
static fr_status launch_long(fr_context *ctx, const ferrule_hadamard_transform_args *a, transform<real> job,
                             int most_shared) {
    const fr_tensor *buffer = fr_allocate(ctx, sizeof(real) == 8 ? FR_FLOAT64 : FR_FLOAT32, a->Shape);
    if (!buffer) return FR_ERROR;
    const int order = job.order;
    const int64_t span = a->Length / order;
    job.out = buffer->data, job.out_dtype = buffer->dtype;
    job.order = 1;
    job.piece = job.span = (int)fr_min(span, LONG_PIECE * 4 / sizeof(real));
    FR_TRY(launch_pieces(ctx, job, most_shared));
    real *data = (real *)buffer->data;
    for (int64_t distance = job.span, radix; distance < span; distance *= radix) {
        radix = span / distance >= 8 ? 8 : 2;
        FR_TRY(FR_LAUNCH(ctx, (radix == 8 ? pass_over_buffer<real, 8> : pass_over_buffer<real, 2>),
                         blocks_for(job.count / radix, THREADS), THREADS, 0, data, job.count / radix,
                         distance));
    }
    if (order > 1)
        FR_TRY(FR_LAUNCH(ctx, mix_buffer<real>, blocks_for(job.count / order, THREADS), THREADS, 0, data,
                         job.count / order, span, order, a->inverse));
    return fr_copy(ctx, &a->out, buffer);
}

template <typename real> static fr_status launch(fr_context *ctx, const ferrule_hadamard_transform_args *a) {
    const device_facts *facts = facts_of(ctx);
    if (!facts) return FR_ERROR;
    const int64_t length = a->Length;
    const real scale = (real)(a->has_scale ? a->scale : 1 / sqrt((double)length));
    const bool shrinks = scale >= -1 && scale <= 1;
    transform<real> job = {};
    FR_TRY(rows_of(ctx, &a->x, &job.x));
    job.out = a->out.data;
    job.x_dtype = job.out_dtype = a->T;
    job.count = fr_numel(&a->x);
    const bool dense = fr_is_contiguous(&a->x);
    job.row = divisor_of(dense ? 0 : a->N);
    job.order = williamson_order(length);
    job.before = shrinks ? scale : 1, job.after = shrinks ? 1 : scale;
    job.inverse = a->inverse;
    job.wide = sizeof(real) == 4 && (dense ? job.count : a->N) % RUN == 0 && (uintptr_t)job.out % 16 == 0 &&
               (dense ? (uintptr_t)job.x.data % 16 == 0 : is_aligned(&a->x, RUN));
    if (padded(length) > facts->shared_bytes / (int64_t)sizeof(real))
        return launch_long(ctx, a, job, facts->shared_bytes);
    job.span = (int)(length / job.order);
    job.piece = (int)(length * (length % RUN ? fr_round_up(PIECE / length, RUN) : fr_max(PIECE / length, 1)));
    return launch_pieces(ctx, job, facts->shared_bytes);
}

fr_status hadamard_transform_cuda(fr_context *ctx, const ferrule_hadamard_transform_args *a) {
    if (fr_numel(&a->x) == 0) return FR_OK;
    return a->T == FR_FLOAT64 ? launch<double>(ctx, a) : launch<float>(ctx, a);
}

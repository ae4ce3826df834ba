/* Every rotation as one kernel. A thread rotates N pairs of a head, or copies 2N elements that lie outside
 * the rotated part. Tokens have two dimensions, of which the first may be 1. */
#include "ferrule.h"

#include "../common/device.cuh"

/* HALVES and NEIGHBOURS have a cosine for each pair, and TABLES one for each element. */
enum pairing { HALVES, NEIGHBOURS, TABLES };

struct heads {
    void *data;
    int64_t outer, inner, head;
};

struct rotation {
    heads from[2], to[2], cos, sin; /* the query's heads come first, then the key's */
    int64_t tokens, query_heads, head_size, start, width;
    divisor inner_tokens, all_heads, items; /* items of a head */
    fr_dtype table_dtype;
    bool backwards;

    /* With positions, those pick the tables' rows. */
    integers positions;
    int64_t table_rows;
    fr_reporter reporter;
};

static heads heads_of(const fr_tensor *t) {
    if (fr_numel(t) == 0) return {};
    return {t->data, t->rank == 4 ? t->strides[0] : 0, t->strides[t->rank - 3], t->strides[t->rank - 2]};
}

DEVICE int64_t head_start(const heads &h, int64_t outer, int64_t inner, int64_t head) {
    return outer * h.outer + inner * h.inner + head * h.head;
}

template <fr_dtype T, int N>
DEVICE void copy_rest(const rotation &job, const void *from, int64_t source, void *to, int64_t target,
                      int64_t item) {
    UNROLL
    for (int i = 0; i < 2; i++) {
        int64_t d = (2 * item + i) * N;
        if (d >= job.start) d += job.width;
        if (d >= job.head_size) return;
        write_words<N * bytes_in(T)>((char *)to + (target + d) * bytes_in(T),
                                     fetch<N>(from, source + d, T).words);
    }
}

template <fr_dtype T, int N, pairing P>
static __global__ void __launch_bounds__(THREADS) rotate(const rotation job) {
    int64_t token = thread_number();
    const int64_t item = split_off(&token, job.items);
    int64_t head = split_off(&token, job.all_heads), outer = token;
    if (token >= job.tokens) return;
    const int64_t inner = split_off(&outer, job.inner_tokens);
    const bool is_key = head >= job.query_heads;
    if (is_key) head -= job.query_heads;
    const heads from = is_key ? job.from[1] : job.from[0], to = is_key ? job.to[1] : job.to[0];
    const int64_t source = head_start(from, outer, inner, head), target = head_start(to, outer, inner, head);
    const int64_t half = job.width / 2, pair = item * N;
    if (pair >= half) return copy_rest<T, N>(job, from.data, source, to.data, target, item - half / N);

    const int64_t first = job.start + (P == HALVES ? pair : 2 * pair),
                  second = first + (P == HALVES ? half : N);
    const packed<N> low = fetch<N>(from.data, source + first, T),
                    high = fetch<N>(from.data, source + second, T);
    const fr_dtype table = job.table_dtype == FR_FLOAT32 ? FR_FLOAT32 : T;
    float x[2 * N], y[2 * N], c[2 * N], s[2 * N];
    bool known = true;
    if constexpr (P == TABLES) {
        UNROLL
        for (int i = 0; i < 2 * N; i += N) {
            load<N>(job.cos.data, head_start(job.cos, outer, inner, head) + 2 * pair + i, table, c + i);
            load<N>(job.sin.data, head_start(job.sin, outer, inner, head) + 2 * pair + i, table, s + i);
        }
    } else {
        const int64_t position = integer_at(job.positions, token);
        known = position >= 0 && position < job.table_rows;
        if (!known && head == 0 && item == 0) fr_report_element(job.reporter, token, position);
        const packed<N> cosines = fetch<N>(job.cos.data, position * job.cos.inner + pair, table, known),
                        sines = fetch<N>(job.cos.data, position * job.cos.inner + half + pair, table, known);
        widen(cosines, table, c);
        widen(sines, table, s);
    }
    widen(low, T, x);
    widen(high, T, x + N);
    UNROLL
    for (int i = 0; i < N; i++) {
        const int a = P == HALVES ? i : 2 * i, b = P == HALVES ? N + i : 2 * i + 1;
        const int of_a = P == TABLES ? a : i, of_b = P == TABLES ? b : i;
        y[a] = known ? x[a] * c[of_a] + x[b] * (job.backwards ? s[of_b] : -s[of_a]) : NAN;
        y[b] = known ? x[b] * c[of_b] + x[a] * (job.backwards ? -s[of_a] : s[of_b]) : NAN;
    }
    store<N>(to.data, target + first, T, y);
    store<N>(to.data, target + second, T, y + N);
}

template <fr_dtype T, int N>
static fr_status launch_with(fr_context *ctx, rotation job, pairing p, bool in_place) {
    job.items =
        divisor_of(job.width / 2 / N + (in_place ? 0 : fr_ceil_div(job.head_size - job.width, 2 * N)));
    const int64_t threads = job.tokens * job.all_heads.value * job.items.value;
    void (*kernel)(rotation) = p == HALVES       ? rotate<T, N, HALVES>
                               : p == NEIGHBOURS ? rotate<T, N, NEIGHBOURS>
                                                 : rotate<T, N, TABLES>;
    return threads ? FR_LAUNCH(ctx, kernel, blocks_for(threads, THREADS), THREADS, 0, job) : FR_OK;
}

/* `tensors` are the query and key, their results, and the two tables. */
template <fr_dtype T>
static fr_status launch(fr_context *ctx, rotation job, pairing p, const fr_tensor *const (&tensors)[6]) {
    constexpr int N = lanes_in(T);
    bool wide = job.head_size % N == 0 && job.start % N == 0 && job.width % (2 * N) == 0;
    for (const fr_tensor *t : tensors) wide &= is_aligned(t, N);
    for (int i = 0; i < 2; i++) job.from[i] = heads_of(tensors[i]), job.to[i] = heads_of(tensors[2 + i]);
    job.table_dtype = tensors[4]->dtype;
    return (wide ? launch_with<T, N> : launch_with<T, 1>)(ctx, job, p, tensors[0] == tensors[2]);
}

template <typename arguments>
static fr_status embed(fr_context *ctx, const arguments *a, const fr_tensor *query_out,
                       const fr_tensor *key_out) {
    rotation job = {};
    job.tokens = fr_numel(&a->positions);
    job.inner_tokens = divisor_of(a->Tokens.data[a->Tokens.size - 1]);
    job.query_heads = a->Hq;
    job.all_heads = divisor_of(a->Hq + a->Hkv);
    job.head_size = a->head_size, job.start = a->rope_dim_offset, job.width = a->R;
    job.cos = {a->cos_sin_cache.data, 0, a->cos_sin_cache.strides[0], 0};
    job.backwards = a->inverse;
    job.positions = integers_of(&a->positions);
    job.table_rows = a->P;
    FR_TRY(fr_reporter_for(ctx, "0 <= positions < P", &job.reporter));
    const fr_tensor *const tensors[] = {&a->query, &a->key,           query_out,
                                        key_out,   &a->cos_sin_cache, &a->cos_sin_cache};
    return WITH_FLOAT(a->T, launch, ctx, job, a->is_neox ? HALVES : NEIGHBOURS, tensors);
}

fr_status rotary_embedding_cuda(fr_context *ctx, const ferrule_rotary_embedding_args *a) {
    /* The results' tokens are one dimension. Here they get the inputs' two. */
    fr_tensor results[] = {a->query_out, a->key_out};
    int64_t sizes[2][4], strides[2][4];
    for (int i = 0; i < 2; i++) {
        const int64_t inner = a->Tokens.data[a->Tokens.size - 1];
        memcpy(sizes[i] + 1, results[i].sizes, 3 * sizeof(int64_t));
        memcpy(strides[i] + 1, results[i].strides, 3 * sizeof(int64_t));
        sizes[i][0] = a->Tokens.size == 2 ? a->Tokens.data[0] : 1, sizes[i][1] = inner;
        strides[i][0] = inner * strides[i][1];
        results[i].rank = 4, results[i].sizes = sizes[i], results[i].strides = strides[i];
    }
    return embed(ctx, a, &results[0], &results[1]);
}

fr_status rotary_embedding_in_place_cuda(fr_context *ctx, const ferrule_rotary_embedding__args *a) {
    return embed(ctx, a, &a->query, &a->key);
}

template <typename arguments>
static fr_status multiply(fr_context *ctx, const arguments *a, const fr_tensor *from, const fr_tensor *to,
                          bool backwards) {
    rotation job = {};
    job.tokens = a->B * a->S;
    job.inner_tokens = divisor_of(a->S);
    job.query_heads = a->N;
    job.all_heads = divisor_of(a->N);
    job.head_size = a->D, job.start = a->start, job.width = a->end - a->start;
    job.cos = heads_of(&a->cos), job.sin = heads_of(&a->sin);
    job.backwards = backwards;
    const fr_tensor none = {}, *const tensors[] = {from, &none, to, &none, &a->cos, &a->sin};
    return WITH_FLOAT(a->T, launch, ctx, job, TABLES, tensors);
}

fr_status partial_rotary_mul_in_place_cuda(fr_context *ctx, const ferrule_partial_rotary_mul__args *a) {
    return multiply(ctx, a, &a->x, &a->x, false);
}

fr_status partial_rotary_mul_cuda(fr_context *ctx, const ferrule_partial_rotary_mul_args *a) {
    return multiply(ctx, a, &a->x, &a->out, false);
}

fr_status partial_rotary_mul_backward_cuda(fr_context *ctx,
                                           const ferrule_partial_rotary_mul_backward_args *a) {
    return multiply(ctx, a, &a->grad_output, &a->out, true);
}

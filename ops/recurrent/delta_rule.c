/* A column of the state meets no other, so a strip of them stays in the cache through every token. */
#include "ferrule.h"

#include "pieces.h"
#include "strips.h"

#include <math.h>
#include <string.h>

typedef ferrule_gated_delta_rule_args arguments;

typedef struct job {
    const arguments *a;
    chains chains;
    int64_t padded, room; /* K, and a worker's floats */
    float *work;
} job;

/* For each row of the state. */
typedef struct token {
    float *query, *key, *decay;
} token;

static void read_row(const job *j, const void *row, float factor, float *to) {
    widen_row(row, j->a->T, j->a->K, to);
    if (j->a->normalize) {
        fr_vf squares = {0};
        for (int64_t k = 0; k < j->padded; k += FR_LANES)
            squares = fr_vfma(fr_vload(to + k), fr_vload(to + k), squares);
        factor /= sqrtf(fr_vsum(squares) + 1e-6f);
    }
    for (int64_t k = 0; k < j->padded; k += FR_LANES) fr_vstore(to + k, fr_vload(to + k) * factor);
}

static void read_token(const job *j, int64_t batch, int64_t t, int64_t head, token to) {
    const arguments *a = j->a;
    const int64_t shared = head / (a->H / a->Hk);
    const float *gate = row_at(&a->gate, batch, t, head);
    read_row(j, row_at(&a->query, batch, t, shared), 1 / sqrtf((float)a->K), to.query);
    read_row(j, row_at(&a->key, batch, t, shared), 1, to.key);
    const fr_vf first = fr_vexp(fr_vsplat(gate[0]));
    for (int64_t k = 0; k < j->padded; k += FR_LANES)
        fr_vstore(to.decay + k, a->G == 1 ? first : fr_vexp(load_within(gate, k, FR_FLOAT32, a->K)));
}

/* One pass ends a token and begins the next: it adds `delta` and sums the result, then decays the state and
 * sums what it recalls for the next key. */
FR_INLINE void pass(bool ends, bool begins, int64_t rows, token now, token next, const strip delta,
                    strip *state, strip result, strip recalled) {
    EACH_VECTOR result[v] = recalled[v] = fr_vsplat(0);
    for (int64_t k = 0; k < rows; k++) {
        EACH_VECTOR {
            fr_vf s = state[k][v];
            if (ends) {
                s = fr_vfma(fr_vsplat(now.key[k]), delta[v], s);
                result[v] = fr_vfma(fr_vsplat(now.query[k]), s, result[v]);
            }
            if (begins) {
                s *= next.decay[k];
                recalled[v] = fr_vfma(fr_vsplat(next.key[k]), s, recalled[v]);
            }
            state[k][v] = s;
        }
    }
}

static void run_strip(const job *j, const piece *p, int64_t head, int64_t first, float *work) {
    const arguments *a = j->a;
    const int64_t count = fr_min(STRIP, a->V - first), rows = a->K, batch = p->batch;
    strip *state = (strip *)work, delta = {{0}}, result, recalled = {{0}};
    token tokens[2];
    for (int64_t i = 0; i < 2; i++) {
        float *own = work + (STRIP + 3 * i) * j->padded;
        tokens[i] = (token){own, own + j->padded, own + 2 * j->padded};
    }
    if (p->source >= 0)
        for (int64_t k = 0; k < rows; k++)
            load_strip((float *)row_at(&a->state, p->source, head, k) + first, FR_FLOAT32, count, state[k]);
    else if (p->source == NO_STATE)
        memset(state, 0, (size_t)rows * sizeof *state);
    if (p->begin < p->end) {
        const token next = tokens[p->begin % 2];
        read_token(j, batch, p->begin, head, next);
        pass(false, true, rows, next, next, delta, state, result, recalled);
    }
    const int64_t offset = first * fr_dtype_size(a->T);
    for (int64_t t = p->begin; t < p->end; t++) {
        const token now = tokens[t % 2], next = tokens[1 - t % 2];
        const float beta = *(const float *)row_at(&a->beta, batch, t, head);
        load_strip((char *)row_at(&a->value, batch, t, head) + offset, a->T, count, delta);
        EACH_VECTOR delta[v] = (delta[v] - recalled[v]) * beta;
        if (t + 1 < p->end) {
            read_token(j, batch, t + 1, head, next);
            pass(true, true, rows, now, next, delta, state, result, recalled);
        } else {
            pass(true, false, rows, now, next, delta, state, result, recalled);
        }
        store_strip(result, count, (char *)row_at(&a->y, batch, t, head) + offset, a->T);
    }
    const intptr_t ahead = distance_to(&a->state, p->source, &a->final_state, p->target) + a->K * a->V * 4;
    for (int64_t k = 0; p->target >= 0 && k < rows; k++)
        EACH_VECTOR store_state((float *)row_at(&a->final_state, p->target, head, k) + first + v * FR_LANES,
                                count - v * FR_LANES, state[k][v], ahead);
}

static void run_strips(void *data, int64_t begin, int64_t end, int worker) {
    const job *j = data;
    const int64_t strips = fr_ceil_div(j->a->V, STRIP), heads = j->a->H;
    for (int64_t i = begin; i < end; i++)
        EACH_PIECE (p, j->chains, i / strips / heads)
            run_strip(j, p, i / strips % heads, i % strips * STRIP, j->work + worker * j->room);
    fr_end_streams();
}

static fr_status run(fr_context *ctx, const arguments *a, chains all) {
    const int64_t padded = fr_round_up(a->K, FR_LANES);
    job j = {a, all, padded, (STRIP + 6) * padded, NULL};
    if (!all.pieces || !(j.work = fr_scratch(ctx, fr_threads(ctx) * j.room, sizeof(float)))) return FR_ERROR;
    fr_parallel_for(ctx, all.count * a->H * fr_ceil_div(a->V, STRIP), grain_of(all.tokens, a->K * STRIP),
                    run_strips, &j);
    return FR_OK;
}

fr_status gated_delta_rule_cpu(fr_context *ctx, const arguments *a) {
    return run(ctx, a, whole_sequences(ctx, a->B, a->L, &a->state));
}

fr_status packed_gated_delta_rule_cpu(fr_context *ctx, const ferrule_packed_gated_delta_rule_args *a) {
    const arguments own = {IN_POOL(a),
                           .query = a->query,
                           .key = a->key,
                           .value = a->value,
                           .gate = a->gate,
                           .beta = a->beta,
                           .normalize = a->normalize,
                           .Hk = a->Hk,
                           .H = a->H,
                           .K = a->K,
                           .V = a->V,
                           .G = a->G};
    return run(ctx, &own, PACKED_SEQUENCES(ctx, a));
}

/* The fast Hadamard transform. A piece of whole blocks is copied to scratch memory and transformed there as
 * one flat array, since a butterfly never crosses a block's edge. Butterflies go from short distances to
 * long, so the result is the same on every tier.
 *
 * Lengths here count floats. Float64 is `wide`: an element takes two, and only arithmetic knows. */
#include "ferrule.h"

#include "../common/floats.h"
#include "../common/stream.h"
#include "williamson.h"

#include <fenv.h>
#include <ferrule/half.h>
#include <math.h>
#include <string.h>

enum { RADIX = 8, RUN = RADIX * FR_LANES, PIECE = 4096, MOST_ORDER = 28 };

typedef struct job {
    const fr_tensor *x, *out;
    double scale;
    int64_t unit;                               /* floats in an element */
    int64_t span;                               /* floats in a Sylvester block */
    int order;                                  /* Sylvester blocks that a Williamson matrix mixes, or 1 */
    int64_t piece, row;                         /* in elements */
    uint16_t picks[MOST_ORDER][MOST_ORDER / 4]; /* in bytes */
    bool streams;
    float *scratch;
    int64_t buffer; /* a worker has two */
} job;

FR_INLINE fr_vf add(bool wide, fr_vf a, fr_vf b) { return wide ? (fr_vf)((fr_vd)a + (fr_vd)b) : a + b; }
FR_INLINE fr_vf subtract(bool wide, fr_vf a, fr_vf b) { return wide ? (fr_vf)((fr_vd)a - (fr_vd)b) : a - b; }

FR_INLINE fr_vf butterflies_within(bool wide, fr_vf v, int distance) {
    fr_vi negated = (fr_viota() & distance) != 0;
    if (!wide && FR_FUSED) return fr_vfma(v, fr_vfrom_int(negated | 1), fr_vswap(v, distance));
    if (wide) negated &= (fr_viota() & 1) != 0;
    return add(wide, (fr_vf)((fr_vi)v ^ (negated & INT32_MIN)), fr_vswap(v, distance));
}

FR_INLINE void butterflies_across(bool wide, fr_vf v[], int count, int64_t most) {
    FR_UNROLL
    for (int stage = 0; stage < 3; stage++) {
        const int distance = 1 << stage;
        FR_UNROLL
        for (int i = 0; i < count; i++) {
            if (distance >= count || distance >= most || (i & distance)) continue;
            fr_vf a = v[i], b = v[i + distance];
            v[i] = add(wide, a, b);
            v[i + distance] = subtract(wide, a, b);
        }
    }
}

/* Every distance below RUN, or below `span`. */
FR_INLINE void first_pass(bool wide, const float *from, float *to, int64_t count, int64_t span) {
    for (int64_t at = 0; at < count; at += RUN) {
        fr_vf v[RADIX];
        FR_UNROLL
        for (int i = 0; i < RADIX; i++) {
            v[i] = fr_vload(from + at + i * FR_LANES);
            FR_UNROLL
            for (int stage = wide; stage < FR_LANES_LOG2; stage++)
                if (1 << stage < span) v[i] = butterflies_within(wide, v[i], 1 << stage);
        }
        butterflies_across(wide, v, RADIX, span / FR_LANES);
        FR_UNROLL
        for (int i = 0; i < RADIX; i++) fr_vstore(to + at + i * FR_LANES, v[i]);
    }
}

/* Memory that is needed soon. The passes in scratch memory would leave the bus idle, so they fetch it. */
typedef struct upcoming {
    const char *input, *output; /* the second is NULL if it is streamed */
    int64_t done, bytes, pace;
} upcoming;

FR_INLINE void fetch_some(upcoming *next, int64_t bytes) {
    if (next->done >= next->bytes) return;
    prefetch_bytes(next->input + next->done, bytes);
    if (next->output) prefetch_bytes(next->output + next->done, bytes);
    next->done += bytes;
}

/* Where a pass streams its scaled results. With no `to`, it leaves them in place. */
typedef struct ending {
    float *to;
    float scale;
} ending;

FR_INLINE void pass(bool wide, int radix, float *data, int64_t count, int64_t distance, upcoming *soon,
                    ending end) {
    upcoming next = *soon;
    for (int64_t block = 0; block < count; block += radix * distance) {
        for (int64_t at = block; at < block + distance; at += FR_LANES) {
            fetch_some(&next, next.pace);
            fr_vf v[RADIX];
            EACH (i, radix) v[i] = fr_vload(data + at + i * distance);
            butterflies_across(wide, v, radix, radix);
            if (!wide && end.to) {
                EACH (i, radix) fr_vstream(end.to + at + i * distance, v[i] * end.scale);
            } else {
                EACH (i, radix) fr_vstore(data + at + i * distance, v[i]);
            }
        }
    }
    *soon = next;
}

/* Every distance from `distance` to below `span`. The last pass takes `end`. */
FR_INLINE void passes(bool wide, float *data, int64_t count, int64_t distance, int64_t span, upcoming *soon,
                      ending end) {
    for (; distance < span; distance *= RADIX) {
        if (span >= 8 * distance)
            pass(wide, 8, data, count, distance, soon, span == 8 * distance ? end : (ending){0});
        else if (span == 4 * distance)
            pass(wide, 4, data, count, distance, soon, end);
        else
            pass(wide, 2, data, count, distance, soon, end);
    }
}

/* Four inputs have only 16 signed sums, so each output picks one for every four inputs. */
static void choose_picks(job *j, bool transposed) {
    for (int row = 0; row < j->order; row++)
        for (int column = 0; column < j->order; column++)
            if (transposed ? is_negative(j->order, column, row) : is_negative(j->order, row, column))
                j->picks[row][column / 4] |= (uint16_t)(2 * sizeof(fr_vf) << column % 4);
}

/* The 16 signed sums of four inputs, `span` apart. */
FR_INLINE void sum_with_every_sign(bool wide, const float *first, int64_t span, fr_vf sums[][2], int half) {
    fr_vf signed_pairs[2][4];
    FR_UNROLL
    for (int i = 0; i < 2; i++) {
        fr_vf a = fr_vload(first + 2 * i * span), b = fr_vload(first + (2 * i + 1) * span);
        signed_pairs[i][0] = add(wide, a, b);
        signed_pairs[i][1] = subtract(wide, b, a);
        signed_pairs[i][2] = subtract(wide, a, b);
        signed_pairs[i][3] = subtract(wide, fr_vsplat(0), signed_pairs[i][0]);
    }
    FR_UNROLL
    for (int signs = 0; signs < 16; signs++)
        sums[signs][half] = add(wide, signed_pairs[0][signs % 4], signed_pairs[1][signs / 4]);
}

/* Two vectors at a time, to use up a cache line before the other rows, which share its set, push it out. A
 * shorter span spills into the next one, which is written later. */
FR_INLINE void mix(bool wide, const job *j, const float *from, float *to, int64_t count, upcoming next) {
    const int64_t span = j->span, order = j->order, fours = order / 4;
    for (int64_t block = 0; block < count; block += order * span) {
        for (int64_t at = block; at < block + span; at += PAIR) {
            fr_vf sums[MOST_ORDER / 4][16][2];
            for (int64_t four = 0; four < fours; four++) {
                fetch_some(&next, 8 * PAIR);
                FR_UNROLL
                for (int half = 0; half < 2; half++)
                    sum_with_every_sign(wide, from + at + 4 * four * span + half * FR_LANES, span, sums[four],
                                        half);
            }
            for (int row = 0; row < order; row++) {
                const uint16_t *picks = j->picks[row];
                fr_vf totals[2];
                FR_UNROLL
                for (int half = 0; half < 2; half++) {
#define PICKED(four) (*(const fr_vf *)((const char *)&sums[four][0][half] + picks[four]))
                    totals[half] = add(wide, add(wide, PICKED(0), PICKED(1)), PICKED(2));
                    if (fours > 3) totals[half] = add(wide, totals[half], add(wide, PICKED(3), PICKED(4)));
                    if (fours > 5) totals[half] = add(wide, totals[half], add(wide, PICKED(5), PICKED(6)));
#undef PICKED
                }
                store_pair(to, at + row * span, FR_FLOAT32, totals);
            }
        }
    }
}

FR_INLINE void transform(bool wide, const job *j, const char *x, char *out, int64_t elements, float *work) {
    const fr_dtype dtype = j->x->dtype;
    const int64_t count = elements * j->unit, size = fr_dtype_size(dtype);
    upcoming soon = {x + elements * size, j->streams ? NULL : out, 0, fr_min(elements * size, 32 * PIECE),
                     j->order > 1 ? 64 : 2 * RUN};
    /* A pass streams a vector to each of several lines, so a vector must be a whole one. */
    const bool ends_in_a_pass =
        j->streams && sizeof(fr_vf) == 64 && j->order == 1 && j->span > RUN && j->span <= PIECE;
    for (int64_t at = 0; at < count; at += PIECE) {
        int64_t part = fr_min(PIECE, count - at);
        const float *from = work + at;
        if (size >= 4 && part % RUN == 0) {
            from = (const float *)x + at;
        } else {
            memset(work + at + part / RUN * RUN, 0, (RUN + FR_LANES) * sizeof(float));
            widen_row(x + at / j->unit * size, wide ? FR_FLOAT32 : dtype, part, work + at);
        }
        if (j->span >= RUN)
            first_pass(wide, from, work + at, part, RUN);
        else
            first_pass(wide, from, work + at, part, j->span);
        passes(wide, work + at, part, RUN, fr_min(j->span, PIECE), &soon,
               (ending){ends_in_a_pass ? (float *)out + at : NULL, (float)j->scale});
    }
    if (ends_in_a_pass) return;
    passes(wide, work, count, PIECE, j->span, &soon, (ending){0});
    if (j->order > 1) {
        memset(work + count, 0, 2 * sizeof(fr_vf));
        mix(wide, j, work, work + j->buffer, count, soon);
        work += j->buffer;
    }
    for (int64_t at = 0; j->streams && at < count; at += FR_LANES)
        fr_vstream((float *)out + at, fr_vload(work + at) * (float)j->scale);
    if (!wide && !j->streams) narrow_row(work, count, (float)j->scale, out, dtype);
    for (int64_t at = 0; wide && at < count; at += FR_LANES)
        fr_vstore_some(out, at, FR_FLOAT32, count - at, (fr_vf)((fr_vd)fr_vload(work + at) * j->scale));
}

static __attribute__((noinline)) void transform_piece(const job *j, const char *x, char *out,
                                                      int64_t elements, float *work) {
    if (j->unit == 2)
        transform(true, j, x, out, elements, work);
    else
        transform(false, j, x, out, elements, work);
}

/* The processor's own flag costs nothing to keep. */
static bool has_overflowed(void) { return fetestexcept(FE_OVERFLOW) && feclearexcept(FE_OVERFLOW) == 0; }

/* Sums can overflow though the scaled results would not. Such a block is first divided by a power of two. */
static void mend_overflows(const job *j, const char *x, char *out, int64_t elements, float *work) {
    const fr_dtype dtype = j->x->dtype;
    const int64_t length = j->order * j->span / j->unit, size = fr_dtype_size(dtype);
    const double headroom = ldexp(2, ilogb((double)length));
    job shrunk = *j;
    shrunk.scale *= headroom;
    if (dtype == FR_FLOAT16 || fabs(j->scale) >= 1) return;
    for (; elements > 0; elements -= length, x += length * size, out += length * size) {
        transform_piece(j, x, out, length, work);
        if (!has_overflowed()) continue;
        for (int64_t i = 0; i < length; i++)
            if (dtype == FR_FLOAT64)
                ((double *)out)[i] = ((const double *)x)[i] / headroom;
            else
                fr_store_float(out, i, dtype, fr_load_float(x, i, dtype) / (float)headroom);
        transform_piece(&shrunk, out, out, length, work);
        has_overflowed();
    }
}

static void transform_blocks(void *data, int64_t begin, int64_t end, int worker) {
    const job *j = data;
    const int64_t length = j->order * j->span / j->unit;
    float *work = j->scratch + worker * j->buffer * (j->order > 1 ? 2 : 1);
    for (int64_t at = begin * length, count; at < end * length; at += count) {
        count = fr_min(fr_min(j->piece, end * length - at), j->row - at % j->row);
        const char *x = fr_at(j->x, fr_offset(j->x, j->x->rank - 1, at / j->row) + at % j->row);
        transform_piece(j, x, fr_at(j->out, at), count, work);
        if (has_overflowed()) mend_overflows(j, x, fr_at(j->out, at), count, work);
    }
    if (j->streams) fr_end_streams();
}

fr_status hadamard_transform_cpu(fr_context *ctx, const ferrule_hadamard_transform_args *a) {
    const int64_t elements = fr_numel(&a->x), length = a->Length;
    if (elements == 0) return FR_OK;
    job j = {.x = &a->x, .out = &a->out, .unit = a->T == FR_FLOAT64 ? 2 : 1};
    j.order = williamson_order(length);
    j.span = length / j.order * j.unit;
    j.scale = a->has_scale ? a->scale : j.unit == 2 ? 1 / sqrt((double)length) : 1 / sqrtf((float)length);
    j.row = fr_is_contiguous(&a->x) ? elements : a->N;
    j.piece = fr_min(fr_max(PIECE / j.unit / length, 1) * length, elements);
    j.buffer = fr_round_up(j.piece * j.unit, RUN) + 2 * RUN;
    j.streams = is_worth_streaming(&a->out) && length % 16 == 0;
    if (j.order > 1) choose_picks(&j, a->inverse);
    int64_t blocks = elements / length, workers = fr_min(fr_threads(ctx), blocks);
    j.scratch = fr_scratch(ctx, workers * (j.order > 1 ? 2 : 1), j.buffer * (int64_t)sizeof(float));
    if (!j.scratch) return FR_ERROR;
    fr_parallel_for(ctx, blocks, 4 * PIECE / length, transform_blocks, &j);
    return FR_OK;
}

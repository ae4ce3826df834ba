/* The inner loops of decode. A tile is FR_LANES keys, each at an offset of its own, against up to
 * ROWS_AT_ONCE query rows held in registers. Every `dtype` and `rows` here is a constant once inlined. */
#ifndef FERRULE_ATTENTION_DECODE_TILES_H
#define FERRULE_ATTENTION_DECODE_TILES_H

#include "../common/floats.h"

enum { ROWS_AT_ONCE = 4 };

FR_INLINE void prefetch_elements(const char *first, int64_t count, fr_dtype dtype) {
    FR_UNROLL
    for (int64_t line = 0; line < count * fr_vwidth(dtype); line += 64) __builtin_prefetch(first + line);
}

typedef struct tile {
    const char *first;
    const int64_t *offsets; /* of each key, in bytes */
    int64_t width;          /* a multiple of every step that the loops take */
    /* The rows to prefetch meanwhile, in the same form. */
    const char *upcoming;
    const int64_t *upcoming_offsets;
} tile;

FR_INLINE void find_rows(tile t, int lane, int count, const char *first[], const char *upcoming[]) {
    FR_UNROLL
    for (int i = 0; i < count; i++) {
        first[i] = t.first + t.offsets[lane + i];
        upcoming[i] = t.upcoming + t.upcoming_offsets[lane + i];
    }
}

/* scores[r * stride] = queries[r] . key, for each key of the tile. */
FR_INLINE void score_tile(tile keys, fr_dtype dtype, int rows, const float *queries, fr_vf *scores,
                          int64_t stride) {
    const int at_once = rows <= 2 || FR_REGISTERS > 16 ? 4 : 2;
    fr_vf partial[ROWS_AT_ONCE][FR_LANES];
    for (int lane = 0; lane < FR_LANES; lane += at_once) {
        const char *first[4], *upcoming[4];
        find_rows(keys, lane, at_once, first, upcoming);
        fr_vf sums[ROWS_AT_ONCE][4] = {{{0}}};
        const float *q = queries;
        int64_t d = 0;
        do {
            fr_vf k[4][2];
            FR_UNROLL
            for (int i = 0; i < at_once; i++) {
                prefetch_elements(upcoming[i] + d * fr_vwidth(dtype), PAIR, dtype);
                load_pair(first[i], d, dtype, k[i]);
            }
            FR_UNROLL
            for (int half = 0; half < 2; half++) {
                FR_UNROLL
                for (int r = 0; r < rows; r++) {
                    fr_vf part = fr_vin_register(fr_vload(q + (half * rows + r) * FR_LANES));
                    FR_UNROLL
                    for (int i = 0; i < at_once; i++) sums[r][i] = fr_vfma(part, k[i][half], sums[r][i]);
                }
            }
            q += rows * PAIR;
        } while ((d += PAIR) < keys.width);
        FR_UNROLL
        for (int r = 0; r < rows; r++) {
            FR_UNROLL
            for (int i = 0; i < at_once; i++) partial[r][lane + i] = sums[r][i];
        }
    }
    FR_UNROLL
    for (int r = 0; r < rows; r++) scores[r * stride] = fr_vsum_each(partial[r]);
}

#ifdef FR_BYTE_DOT
enum { INT8_STEP = 4 * FR_LANES };
FR_INLINE fr_vi load_integers(const char *p) { return fr_vload_int(p); }
FR_INLINE fr_vi dot_integers(fr_vi sum, fr_vi query, fr_vi key) { return fr_vdot_bytes(sum, query, key); }
#else
enum { INT8_STEP = 2 * FR_LANES };
FR_INLINE fr_vi load_integers(const char *p) { return fr_vload_i8_pairs((const int8_t *)p); }
FR_INLINE fr_vi dot_integers(fr_vi sum, fr_vi query, fr_vi key) { return fr_vdot_pairs(sum, query, key); }
#endif

/* The same for int8, exactly. The scores are left as integers. */
FR_INLINE void score_integer_tile(tile keys, int rows, const float *queries, fr_vf *scores, int64_t stride) {
    const int at_once = rows <= 2 || FR_REGISTERS > 16 ? 4 : 2;
    fr_vi partial[ROWS_AT_ONCE][FR_LANES];
    for (int lane = 0; lane < FR_LANES; lane += at_once) {
        const char *first[4], *upcoming[4];
        find_rows(keys, lane, at_once, first, upcoming);
        fr_vi sums[ROWS_AT_ONCE][4] = {{{0}}};
        const float *q = queries;
        int64_t d = 0;
        do {
            fr_vi k[4];
            if (d % 64 == 0) {
                FR_UNROLL
                for (int i = 0; i < at_once; i++) __builtin_prefetch(upcoming[i] + d);
            }
            FR_UNROLL
            for (int i = 0; i < at_once; i++) k[i] = load_integers(first[i] + d);
            FR_UNROLL
            for (int r = 0; r < rows; r++) {
                fr_vi part = (fr_vi)fr_vin_register(fr_vload(q + r * FR_LANES));
                FR_UNROLL
                for (int i = 0; i < at_once; i++) sums[r][i] = dot_integers(sums[r][i], part, k[i]);
            }
            q += rows * FR_LANES;
        } while ((d += INT8_STEP) < keys.width);
        FR_UNROLL
        for (int r = 0; r < rows; r++) {
            FR_UNROLL
            for (int i = 0; i < at_once; i++) partial[r][lane + i] = sums[r][i];
        }
    }
    FR_UNROLL
    for (int r = 0; r < rows; r++) scores[r * stride] = (fr_vf)fr_vsum_each_int(partial[r]);
}

/* One vector of load_pair, for loops with no register to spare for the other. */
FR_INLINE fr_vf load_half_of_pair(const char *pair, fr_dtype dtype, int half) {
    if (dtype != FR_BFLOAT16) return fr_vload_as(pair, half * FR_LANES, dtype);
    const fr_vu bits = (fr_vu)fr_vload_int(pair);
    return (fr_vf)(half ? bits & 0xFFFF0000 : bits << 16);
}

/* `vectors` vectors of each value. Of those and the weights, whichever are fewer stay in registers. */
FR_INLINE void weigh_columns(tile t, fr_dtype dtype, int rows, int vectors, float *sums,
                             const float *weights) {
    fr_vf sum[ROWS_AT_ONCE][4];
    FR_UNROLL
    for (int n = 0; n < rows * vectors; n++) sum[n % rows][n / rows] = fr_vload(sums + n * FR_LANES);
    FR_UNROLL
    for (int lane = 0; lane < FR_LANES; lane++) {
        const char *row = t.first + ((const int64_t *)fr_opaque(t.offsets))[lane];
        fr_vf w[ROWS_AT_ONCE], x[4];
        prefetch_elements(t.upcoming + ((const int64_t *)fr_opaque(t.upcoming_offsets))[lane],
                          vectors * FR_LANES, dtype);
        FR_UNROLL
        for (int n = 0; n < rows * vectors; n++) {
            const int r = rows <= vectors ? n % rows : n / vectors,
                      v = rows <= vectors ? n / rows : n % vectors;
            if (v == 0) w[r] = fr_vsplat(weights[r * FR_LANES + lane]);
            if (r == 0) {
                if (rows == 3 && dtype == FR_BFLOAT16) row = fr_opaque(row); /* load it again */
                x[v] = load_half_of_pair(row + v / 2 * PAIR * fr_vwidth(dtype), dtype, v % 2);
                if (rows > 1) x[v] = fr_vin_register(x[v]);
            }
            sum[r][v] = fr_vin_register(fr_vfma(w[r], x[v], sum[r][v]));
        }
    }
    FR_UNROLL
    for (int n = 0; n < rows * vectors; n++) fr_vstore(sums + n * FR_LANES, sum[n % rows][n / rows]);
}

/* sums[r] += weights[r * stride][i] * value i, over the values of the tile. */
FR_INLINE void weigh_tile(tile t, fr_dtype dtype, int rows, float *sums, const fr_vf *weights,
                          int64_t stride) {
    float near[ROWS_AT_ONCE][FR_LANES]; /* at constant offsets, which saves address registers */
    FR_UNROLL
    for (int r = 0; r < rows; r++) fr_vstore(near[r], weights[r * stride]);
    const int64_t size = fr_vwidth(dtype);
    for (; (rows <= 3 || FR_REGISTERS > 16) && t.width >= 2 * PAIR;
         t.width -= 2 * PAIR, t.first += 2 * PAIR * size, t.upcoming += 2 * PAIR * size,
         sums += rows * 2 * PAIR)
        weigh_columns(t, dtype, rows, 4, sums, fr_opaque(near));
    for (; t.width > 0;
         t.width -= PAIR, t.first += PAIR * size, t.upcoming += PAIR * size, sums += rows * PAIR)
        weigh_columns(t, dtype, rows, 2, sums, fr_opaque(near));
}

#endif

/* A worker takes some whole groups of one image through three passes: means, variances and results. */
#include "ferrule.h"

#include "strips.h"

#include <math.h>

enum { PIXELS_IN_FLOAT = 64 /* after which a sum goes on in double */ };

typedef struct job {
    const ferrule_group_norm_args *a;
    int64_t slab, slabs; /* the channels that a worker takes, and how many such an image has */
    char *scratch;
    int64_t scratch_bytes;
} job;

/* Each has a value for each channel of the slab. A mean is the sum of two floats. */
typedef struct statistics {
    double *totals;
    float *means, *rests, *scales;
} statistics;

static statistics carve_statistics(uintptr_t base, int64_t channels, int64_t *used) {
    const int64_t padded = fr_round_up(channels, FR_LANES);
    statistics s;
    s.totals = carve(base, used, padded * 8), s.means = carve(base, used, padded * 4);
    s.rests = carve(base, used, padded * 4), s.scales = carve(base, used, padded * 4);
    return s;
}

FR_INLINE fr_vf centred(fr_dtype dtype, const void *x, int64_t row, int64_t c, int64_t count,
                        const statistics *s) {
    return fr_vload_some(x, row + c, dtype, count - c) - fr_vload(s->means + c) - fr_vload(s->rests + c);
}

/* Leaves in each channel's total the mean, over its group, of the centred values or of their squares. */
FR_INLINE void average(fr_dtype dtype, bool squares, const ferrule_group_norm_args *a, const void *x,
                       int64_t count, const statistics *s) {
    const int64_t channels = a->x.sizes[2];
    for (int64_t c = 0; c < fr_round_up(count, FR_LANES); c++) s->totals[c] = 0;
    for (int64_t first = 0; first < a->P; first += PIXELS_IN_FLOAT) {
        for (int64_t c = 0; c < count; c += FR_LANES) {
            fr_vf sum = {0};
            for (int64_t pixel = first; pixel < fr_min(first + PIXELS_IN_FLOAT, a->P); pixel++) {
                const fr_vf v = centred(dtype, x, pixel * channels, c, count, s);
                sum += squares ? v * v : v;
            }
            EACH (lane, FR_LANES) s->totals[c + lane] += sum[lane];
        }
    }
    for (double *group = s->totals; group < s->totals + count; group += a->Each) {
        double sum = 0;
        for (int64_t c = 0; c < a->Each; c++) sum += group[c];
        for (int64_t c = 0; c < a->Each; c++) group[c] = sum / (double)a->P / (double)a->Each;
    }
}

FR_INLINE void normalize(fr_dtype dtype, const job *j, int64_t image, int64_t first, const statistics *s) {
    const ferrule_group_norm_args *a = j->a;
    const int64_t channels = a->x.sizes[2], count = fr_min(j->slab, channels - first),
                  origin = image * a->P * channels + first;
    const void *x = fr_at(&a->x, origin);
    for (int64_t c = 0; c < fr_round_up(count, FR_LANES); c++) s->means[c] = s->rests[c] = s->scales[c] = 0;
    /* About the group's first value, so that a mean far above the spread loses nothing. */
    for (int64_t c = 0; c < count; c++) s->means[c] = fr_load_float(x, c - c % a->Each, dtype);
    average(dtype, false, a, x, count, s);
    for (int64_t c = 0; c < count; c++) {
        const double mean = s->means[c] + s->totals[c];
        s->means[c] = (float)mean, s->rests[c] = (float)(mean - s->means[c]);
    }
    average(dtype, true, a, x, count, s);
    for (int64_t c = 0; c < count; c++)
        s->scales[c] = (float)(1 / sqrt(s->totals[c] + a->eps)) *
                       (fr_present(&a->weight) ? fr_load_float(a->weight.data, first + c, a->U) : 1);
    for (int64_t row = 0; row < a->P * channels; row += channels)
        for (int64_t c = 0; c < count; c += FR_LANES) {
            fr_vf v = centred(dtype, x, row, c, count, s) * fr_vload(s->scales + c);
            if (fr_present(&a->bias)) v += fr_vload_some(a->bias.data, first + c, a->U, count - c);
            fr_vstore_some(a->out.data, origin + row + c, dtype, count - c, v);
        }
}

static void normalize_slabs(void *data, int64_t begin, int64_t end, int worker) {
    const job *j = data;
    const statistics s =
        carve_statistics((uintptr_t)(j->scratch + worker * j->scratch_bytes), j->slab, &(int64_t){0});
    for (int64_t index = begin; index < end; index++)
        WITH_FLOAT(j->a->T, normalize, j, index / j->slabs, index % j->slabs * j->slab, &s);
}

fr_status group_norm_cpu(fr_context *ctx, const ferrule_group_norm_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    const int workers = workers_for(ctx, (double)fr_numel(&a->x), TAPS_PER_WORKER);
    const int64_t groups = fr_max(fr_ceil_div(a->groups, fr_ceil_div(workers, a->B)), FR_LANES / a->Each);
    job j = {a, groups * a->Each, fr_ceil_div(a->groups, groups), NULL, 0};
    carve_statistics(0, j.slab, &j.scratch_bytes);
    j.scratch = fr_scratch(ctx, workers, j.scratch_bytes);
    if (!j.scratch) return FR_ERROR;
    parallel_among(ctx, a->B * j.slabs, workers, normalize_slabs, &j);
    return FR_OK;
}

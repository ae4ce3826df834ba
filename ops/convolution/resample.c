/* Pooling and interpolation. Both read, along each axis, a run of inputs that a table gives for each output.
 */
#include "ferrule.h"

#include "../common/windows.h"
#include "strips.h"

#include <math.h>

enum { MOST_WEIGHTS = 4 };

typedef enum reduction { WEIGHTED, MEAN, LARGEST } reduction;

typedef struct run {
    int64_t first, count;
    float weights[MOST_WEIGHTS]; /* for a mean, the first is what its sum is divided by */
} run;

typedef struct job {
    const fr_tensor *x, *out;
    reduction how;
    run *runs[2];
    int64_t steps[2], blocks;
} job;

FR_INLINE fr_vf combine(reduction how, fr_vf total, fr_vf value, const run *r, int64_t i) {
    if (how == LARGEST) return fr_vselect((value > total) | ~(value <= INFINITY), value, total);
    return how == MEAN ? total + value : fr_vfma(value, fr_vsplat(r->weights[i]), total);
}

FR_INLINE void write_block(fr_dtype dtype, reduction how, const job *j, const strip *s, int64_t first) {
    const int64_t height = j->x->sizes[1], width = j->x->sizes[2], channels = j->x->sizes[3],
                  count = fr_min(BLOCK, channels - first);
    const fr_vf start = fr_vsplat(how == LARGEST ? -INFINITY : -0.0f);
    const run *down = &j->runs[0][s->row];
    for (int64_t column = s->first; column < s->end; column++) {
        const run *across = &j->runs[1][column];
        fr_vf totals[BLOCK_VECTORS], row[BLOCK_VECTORS];
        EACH (v, BLOCK_VECTORS) totals[v] = start;
        for (int64_t i = 0; i < down->count; i++) {
            const int64_t pixel = (s->image * height + down->first + i * j->steps[0]) * width + across->first;
            EACH (v, BLOCK_VECTORS) row[v] = start;
            for (int64_t k = 0; k < across->count; k++) {
                const void *from = (const char *)j->x->data +
                                   ((pixel + k * j->steps[1]) * channels + first) * fr_vwidth(dtype);
                EACH (v, BLOCK_VECTORS)
                    row[v] = combine(how, row[v], load_within(from, v * FR_LANES, dtype, count), across, k);
            }
            EACH (v, BLOCK_VECTORS) totals[v] = combine(how, totals[v], row[v], down, i);
        }
        EACH (v, BLOCK_VECTORS)
            if (v * FR_LANES < count)
                fr_vstore_some(j->out->data, (s->pixel + column) * channels + first + v * FR_LANES, dtype,
                               count - v * FR_LANES,
                               how == MEAN ? totals[v] / (down->weights[0] * across->weights[0]) : totals[v]);
    }
}

static void write_blocks(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const job *j = data;
    for (int64_t index = begin; index < end; index++) {
        const strip s = strip_of(j->out, index / j->blocks);
        const int64_t first = index % j->blocks * BLOCK;
        if (j->how == LARGEST)
            WITH_FLOAT(j->x->dtype, write_block, LARGEST, j, &s, first);
        else if (j->how == MEAN)
            WITH_FLOAT(j->x->dtype, write_block, MEAN, j, &s, first);
        else
            WITH_FLOAT(j->x->dtype, write_block, WEIGHTED, j, &s, first);
    }
}

static fr_status allocate_runs(fr_context *ctx, job *j) {
    j->runs[0] = fr_scratch(ctx, j->out->sizes[1] + j->out->sizes[2], sizeof(run));
    if (!j->runs[0]) return FR_ERROR;
    j->runs[1] = j->runs[0] + j->out->sizes[1];
    return FR_OK;
}

static fr_status write_all(fr_context *ctx, job *j) {
    j->blocks = fr_ceil_div(j->x->sizes[3], BLOCK);
    const int workers = workers_for(ctx, (double)fr_numel(j->x) + (double)fr_numel(j->out), TAPS_PER_WORKER);
    parallel_among(ctx, count_strips(j->out) * j->blocks, workers, write_blocks, j);
    return FR_OK;
}

fr_status pool_cpu(fr_context *ctx, const ferrule_pool_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    const windows w = WINDOWS_OF(a);
    job j = {&a->x, &a->out, a->how == FERRULE_POOL_HOW_MAX ? LARGEST : MEAN,
             .steps = {w.down.dilation, w.across.dilation}};
    FR_TRY(allocate_runs(ctx, &j));
    for (int axis = 0; axis < 2; axis++) {
        const window_axis *along = axis ? &w.across : &w.down;
        for (int64_t i = 0; i < along->outputs; i++) {
            const taps own = taps_of(along, i);
            const int64_t count = own.end - own.first,
                          padded = taps_before(along, along->inputs + along->padding - own.start);
            j.runs[axis][i] = (run){count ? own.start + own.first * along->dilation : 0,
                                    count,
                                    {(float)(a->how == FERRULE_POOL_HOW_PADDED_MEAN ? padded : count)}};
        }
    }
    return write_all(ctx, &j);
}

/* Taps past an edge read the edge. */
static run weighted_run(int64_t first, const float *weights, int count, int64_t inputs) {
    run own = {.first = fr_min(fr_max(first, 0), inputs - 1)};
    for (int i = 0; i < count; i++) {
        own.count = fr_min(fr_max(first + i, 0), inputs - 1) - own.first + 1;
        own.weights[own.count - 1] += weights[i];
    }
    return own;
}

static float cubic(float distance) {
    const float a = -0.75f;
    return distance <= 1 ? ((a + 2) * distance - (a + 3)) * distance * distance + 1
                         : ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
}

/* Positions are float32, as PyTorch's are, since that decides which input is the nearest. */
static run run_of(const ferrule_interpolate_args *a, int64_t output, int64_t inputs, int64_t outputs) {
    if (a->mode == FERRULE_INTERPOLATE_MODE_AREA) {
        const int64_t first = output * inputs / outputs, end = fr_ceil_div((output + 1) * inputs, outputs);
        return (run){first, end - first, {(float)(end - first)}};
    }
    if (inputs == outputs) return (run){output, 1, {1}};
    const float scale = !a->align_corners ? (float)inputs / (float)outputs
                        : outputs > 1     ? (float)(inputs - 1) / (float)(outputs - 1)
                                          : 0;
    if (a->mode == FERRULE_INTERPOLATE_MODE_NEAREST)
        return weighted_run((int64_t)((float)output * scale), (float[]){1}, 1, inputs);
    const float centre = ((float)output + 0.5f) * scale;
    if (a->mode == FERRULE_INTERPOLATE_MODE_NEAREST_EXACT)
        return weighted_run((int64_t)centre, (float[]){1}, 1, inputs);
    const float at = a->align_corners ? (float)output * scale : centre - 0.5f, t = at - floorf(at);
    if (a->mode == FERRULE_INTERPOLATE_MODE_LINEAR)
        return weighted_run((int64_t)floorf(at), (float[]){1 - t, t}, 2, inputs);
    return weighted_run((int64_t)floorf(at) - 1,
                        (float[]){cubic(t + 1), cubic(t), cubic(1 - t), cubic(2 - t)}, 4, inputs);
}

fr_status interpolate_cpu(fr_context *ctx, const ferrule_interpolate_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    job j = {&a->x, &a->out, a->mode == FERRULE_INTERPOLATE_MODE_AREA ? MEAN : WEIGHTED, .steps = {1, 1}};
    FR_TRY(allocate_runs(ctx, &j));
    for (int axis = 0; axis < 2; axis++)
        for (int64_t i = 0; i < a->size.data[axis]; i++)
            j.runs[axis][i] = run_of(a, i, a->x.sizes[1 + axis], a->size.data[axis]);
    return write_all(ctx, &j);
}

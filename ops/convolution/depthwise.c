/* Each channel has a kernel of its own. A block of channels goes along a strip with its weights in the first
 * cache. */
#include "ferrule.h"

#include "../common/windows.h"
#include "../formula/affine.h"
#include "strips.h"

enum { PIXELS = FR_REGISTERS > 16 ? 4 : 2 /* that share each load of a weight */ };

typedef struct planned {
    bytecode epilogue;
    affine affine;
    bool is_affine;
} planned;

typedef struct job {
    const ferrule_depthwise_convolution_args *a;
    const planned *plan;
    windows w;
    int64_t taps, work_size;
    float *weights; /* [block][tap][BLOCK] */
    float *work;    /* for each worker: a strip's sums, the epilogue's vectors and its slots */
} job;

/* Channels first.. of a strip. */
typedef struct block {
    int64_t first, count, origin; /* the last is its place in x at the image's first pixel */
    const float *weights;
    taps down;
    fr_vf bias[BLOCK_VECTORS], scale[BLOCK_VECTORS], shift[BLOCK_VECTORS];
} block;

/* The pixels have the same taps. Only a lone vector may be partial. */
FR_INLINE void convolve(fr_dtype dtype, int pixels, int vectors, const job *j, const block *b, taps across,
                        fr_vf sums[PIXELS][BLOCK_VECTORS]) {
    const windows *w = &j->w;
    const int64_t count = vectors == 1 ? b->count : FR_LANES, apart = w->across.stride * w->channels,
                  step = w->across.dilation * w->channels;
    const void *x = j->a->x.data;
    EACH (p, pixels)
        EACH (v, vectors) sums[p][v] = b->bias[v];
    for (int64_t row = b->down.first; row < b->down.end; row++) {
        const float *weights = b->weights + (row * w->across.kernel + across.first) * BLOCK;
        int64_t at =
            b->origin + across.first * step +
            ((b->down.start + row * w->down.dilation) * w->across.inputs + across.start) * w->channels;
        for (int64_t tap = across.first; tap < across.end; tap++, weights += BLOCK, at += step) {
            EACH (v, vectors) {
                const fr_vf weight = fr_vin_register(fr_vload(weights + v * FR_LANES));
                EACH (p, pixels)
                    sums[p][v] = fr_vfma(fr_vload_some(x, at + p * apart + v * FR_LANES, dtype, count),
                                         weight, sums[p][v]);
            }
        }
    }
}

FR_INLINE void write_pixels(fr_dtype dtype, int pixels, int vectors, const job *j, const block *b,
                            taps across, int64_t pixel, float *kept) {
    fr_vf sums[PIXELS][BLOCK_VECTORS];
    convolve(dtype, pixels, vectors, j, b, across, sums);
    if (!j->plan->is_affine) {
        EACH (p, pixels)
            EACH (v, vectors) fr_vstore(kept + p * BLOCK + v * FR_LANES, sums[p][v]);
        return;
    }
    const fr_vf low = fr_vsplat(j->plan->affine.low), high = fr_vsplat(j->plan->affine.high);
    void *out = j->a->out.data;
    const int64_t channels = j->w.channels, at = pixel * channels + b->first;
    EACH (p, pixels)
        EACH (v, vectors)
            fr_vstore_some(out, at + p * channels + v * FR_LANES, dtype, vectors == 1 ? b->count : FR_LANES,
                           clamped(sums[p][v] * b->scale[v] + b->shift[v], low, high));
}

static void run_epilogue(const job *j, const block *b, const strip *s, float *work) {
    const ferrule_depthwise_convolution_args *a = j->a;
    lines inputs[MOST_FORMULA_INPUTS] = {{work, BLOCK, false}};
    work += STRIP_PIXELS * BLOCK;
    for (int64_t i = 0; i < a->vectors.size; i++, work += BLOCK) {
        widen_row(fr_at(&a->vectors.data[i], b->first), a->V, b->count, work);
        inputs[1 + i] = (lines){work, 0, false};
    }
    const lines result = run_formula(&j->plan->epilogue, inputs, s->end - s->first, b->count, work, NULL, 0);
    for (int64_t column = s->first; column < s->end; column++)
        for (int64_t c = 0; c < b->count; c += FR_LANES)
            fr_vstore_some(a->out.data, (s->pixel + column) * a->C + b->first + c, a->T, b->count - c,
                           fr_vload(result.data + (column - s->first) * result.pitch + c * !result.uniform));
}

FR_INLINE int64_t write_block(fr_dtype dtype, int vectors, const job *j, const strip *s, int64_t first,
                              float *work) {
    const windows *w = &j->w;
    block b;
    b.first = first, b.count = fr_min(vectors * FR_LANES, w->channels - first);
    b.origin = s->image * w->down.inputs * w->across.inputs * w->channels + first;
    b.weights = j->weights + first / BLOCK * j->taps * BLOCK + first % BLOCK;
    b.down = taps_of(&w->down, s->row);
    EACH (v, vectors) {
        const int64_t own = first + v * FR_LANES, left = w->channels - own;
        b.bias[v] = load_or(&j->a->bias, own, left, 0);
        b.scale[v] = load_or(j->plan->affine.scale, own, left, 1);
        b.shift[v] = load_or(j->plan->affine.shift, own, left, -0.0f);
    }
    for (int64_t column = s->first; column < s->end;) {
        const taps across = taps_of(&w->across, column);
        float *kept = work + (column - s->first) * BLOCK;
        if (across.first == 0 && column + PIXELS <= s->end &&
            taps_of(&w->across, column + PIXELS - 1).end == w->across.kernel) {
            write_pixels(dtype, PIXELS, vectors, j, &b, across, s->pixel + column, kept);
            column += PIXELS;
        } else {
            write_pixels(dtype, 1, vectors, j, &b, across, s->pixel + column++, kept);
        }
    }
    if (!j->plan->is_affine) run_epilogue(j, &b, s, work);
    return b.count;
}

FR_INLINE void write_strip(fr_dtype dtype, const job *j, const strip *s, float *work) {
    for (int64_t first = 0; first < j->w.channels;) {
        const int64_t left = j->w.channels - first;
        first += left >= BLOCK          ? write_block(dtype, BLOCK_VECTORS, j, s, first, work)
                 : left >= 2 * FR_LANES ? write_block(dtype, 2, j, s, first, work)
                                        : write_block(dtype, 1, j, s, first, work);
    }
}

static void write_strips(void *data, int64_t begin, int64_t end, int worker) {
    const job *j = data;
    for (int64_t index = begin; index < end; index++) {
        const strip s = strip_of(&j->a->out, index);
        WITH_FLOAT(j->a->T, write_strip, j, &s, j->work + worker * j->work_size);
    }
}

FR_INLINE void transpose_weights(fr_dtype dtype, const job *j) {
    for (int64_t c = 0; c < j->a->C; c += FR_LANES) {
        float *to = j->weights + c / BLOCK * j->taps * BLOCK + c % BLOCK;
        for (int64_t tap = 0; tap < j->taps; tap += FR_LANES) {
            fr_vf square[FR_LANES];
            EACH (lane, FR_LANES)
                square[lane] =
                    c + lane < j->a->C
                        ? fr_vload_some(j->a->weight.data, (c + lane) * j->taps + tap, dtype, j->taps - tap)
                        : fr_vsplat(0);
            fr_vtranspose(square);
            for (int64_t i = 0; i < fr_min(FR_LANES, j->taps - tap); i++)
                fr_vstore(to + (tap + i) * BLOCK, square[i]);
        }
    }
}

fr_status plan_depthwise(fr_context *ctx, ferrule_depthwise_convolution_args *a) {
    planned *plan = fr_scratch(ctx, 1, sizeof *plan);
    if (!plan) return FR_ERROR;
    a->planned = plan;
    FR_TRY(parse_epilogue(ctx, a->epilogue, 1 + a->vectors.size, &plan->epilogue));
    plan->affine = (affine){0};
    plan->is_affine = find_affine(&plan->epilogue, a->vectors, (fr_tensors){NULL, 0}, &plan->affine);
    return FR_OK;
}

fr_status depthwise_convolution_cpu(fr_context *ctx, const ferrule_depthwise_convolution_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    job j = {.a = a, .plan = a->planned, .w = WINDOWS_OF(a), .taps = fr_product(a->kernel_size)};
    const int workers = workers_for(ctx, (double)fr_numel(&a->out) * (double)j.taps, TAPS_PER_WORKER);
    j.work_size = ((1 + j.plan->epilogue.slots) * STRIP_PIXELS + a->vectors.size) * BLOCK;
    j.weights = fr_scratch(ctx, fr_round_up(a->C, BLOCK), j.taps * (int64_t)sizeof(float));
    j.work = j.weights ? fr_scratch(ctx, workers * j.work_size, sizeof(float)) : NULL;
    if (!j.work) return FR_ERROR;
    WITH_FLOAT(a->T, transpose_weights, &j);
    parallel_among(ctx, count_strips(&a->out), workers, write_strips, &j);
    return FR_OK;
}

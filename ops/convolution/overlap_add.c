/* The second half of a transposed convolution. Each output gathers its terms, so that none is written twice.
 */
#include "ferrule.h"

#include "../common/windows.h"
#include "strips.h"

#include <string.h>

typedef struct job {
    const ferrule_overlap_add_args *a;
    windows w;
    float *lines; /* one for each worker */
    int64_t line_size;
} job;

/* The input whose tap lands on this output, or -1. */
static int64_t source_of(const window_axis *along, int64_t output, int64_t tap) {
    const int64_t distance = output + along->padding - tap * along->dilation;
    return distance >= 0 && distance % along->stride == 0 && distance / along->stride < along->inputs
               ? distance / along->stride
               : -1;
}

static void add_tap(const ferrule_overlap_add_args *a, int64_t pixel, int64_t tap, float *line) {
    for (int64_t g = 0; g < a->G; g++, line += a->N) {
        const int64_t at = ((pixel * a->G + g) * a->x.sizes[4] + tap) * a->N;
        for (int64_t c = 0; c < a->N; c += FR_LANES)
            fr_vstore(line + c, fr_vload(line + c) + fr_vload_some(a->x.data, at + c, FR_FLOAT32, a->N - c));
    }
}

static void write_strips(void *data, int64_t begin, int64_t end, int worker) {
    const job *j = data;
    const ferrule_overlap_add_args *a = j->a;
    const int64_t channels = a->G * a->N;
    float *line = j->lines + worker * j->line_size;
    for (int64_t index = begin; index < end; index++) {
        const strip s = strip_of(&a->out, index);
        for (int64_t column = s.first; column < s.end; column++) {
            memset(line, 0, (size_t)j->line_size * sizeof *line);
            if (fr_present(&a->bias)) widen_row(a->bias.data, a->bias.dtype, channels, line);
            for (int64_t down = 0; down < j->w.down.kernel; down++) {
                const int64_t row = source_of(&j->w.down, s.row, down);
                for (int64_t across = 0; row >= 0 && across < j->w.across.kernel; across++) {
                    const int64_t own = source_of(&j->w.across, column, across);
                    if (own >= 0)
                        add_tap(a, (s.image * a->H + row) * a->W + own, down * j->w.across.kernel + across,
                                line);
                }
            }
            narrow_row(line, channels, 1, fr_at(&a->out, (s.pixel + column) * channels), a->out.dtype);
        }
    }
}

fr_status overlap_add_cpu(fr_context *ctx, const ferrule_overlap_add_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    const int workers =
        workers_for(ctx, (double)fr_numel(&a->out) + (double)fr_numel(&a->x), TAPS_PER_WORKER);
    job j = {a, WINDOWS_OF(a), .line_size = fr_round_up(a->G * a->N, FR_LANES) + FR_LANES};
    j.lines = fr_scratch(ctx, j.line_size, workers * (int64_t)sizeof(float));
    if (!j.lines) return FR_ERROR;
    parallel_among(ctx, count_strips(&a->out), workers, write_strips, &j);
    return FR_OK;
}

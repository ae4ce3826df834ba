/* What a projection does for a convolution. It gathers each row from a window. And since images outgrow the
 * caches while their rows are short, it fetches what the next pass will read. */
#include "pass.h"

#include <string.h>

static bool is_pointwise(const window_axis *along) {
    return along->kernel == 1 && along->stride == 1 && along->inputs == along->outputs;
}

/* The last vector overlaps the one before, since a partial load is slow without masks. */
FR_INLINE void widen_taps(fr_dtype dtype, const void *from, int64_t count, float *to) {
    const int64_t last = count - FR_LANES;
    for (int64_t i = 0; i < last; i += FR_LANES) fr_vstore(to + i, fr_vload_as(from, i, dtype));
    if (last >= 0)
        fr_vstore(to + last, fr_vload_as(from, last, dtype));
    else
        widen_row_of(dtype, from, count, to);
}

rows gather_window(const pass *s, int64_t pixel, float *line) {
    const windows *w = s->p->windows;
    if (is_pointwise(&w->down) && is_pointwise(&w->across)) return rows_after(s->x, pixel * w->channels);
    const int64_t row = pixel / w->across.outputs, image = row / w->down.outputs, kernel = w->across.kernel,
                  each = s->p->window_channels, bytes = fr_vwidth(s->x.dtype);
    const taps down = taps_of(&w->down, row - image * w->down.outputs),
               across = taps_of(&w->across, pixel - row * w->across.outputs);
    /* The taps that lie side by side. */
    const int64_t run = w->across.dilation == 1 && each == w->channels ? across.end - across.first : 1;
    if (down.end - down.first < w->down.kernel || across.end - across.first < kernel)
        memset(line, 0, (size_t)s->p->inputs * sizeof *line);
    for (int64_t i = down.first; i < down.end; i++) {
        const int64_t start =
            (image * w->down.inputs + down.start + i * w->down.dilation) * w->across.inputs + across.start;
        for (int64_t k = across.first; k < across.end; k += run)
            WITH_FLOAT(s->x.dtype, widen_taps,
                       (const char *)s->x.data + (start + k * w->across.dilation) * w->channels * bytes,
                       run * each, line + (i * kernel + k) * each);
    }
    return (rows){line, FR_FLOAT32};
}

static int64_t last_input(const window_axis *along, int64_t output) {
    const int64_t last = output * along->stride - along->padding + (along->kernel - 1) * along->dilation;
    return fr_min(fr_max(last, 0), along->inputs - 1);
}

const char *last_of_window(const pass *s, int64_t pixel) {
    const windows *w = s->p->windows;
    const int64_t row = pixel / w->across.outputs,
                  own = row / w->down.outputs * w->down.inputs + last_input(&w->down, row % w->down.outputs);
    return rows_after(s->x, (own * w->across.inputs + last_input(&w->across, pixel % w->across.outputs)) *
                                w->channels)
        .data;
}

void prefetch_images(stream *next) {
    for (int64_t i = 0; i < next->lines_for_each_tile && next->at < next->bytes; i++, next->at += 64)
        __builtin_prefetch(next->first + next->at, 0, 2);
}

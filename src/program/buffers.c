/* Gives each of a program's buffers its memory. */
#include "../runtime/geometry.h"
#include "../runtime/text.h"
#include "instance.h"

enum { ALIGNMENT = 64 };

fr_status find_view(const fr_instance *self, fr_context *ctx, int64_t number, fr_tensor *t) {
    *t = (fr_tensor){0};
    if (number < 0) return FR_OK;
    const fr_program_view *v = &self->program->steps.views[number];
    const buffer *b = &self->buffers[v->buffer];
    const int64_t bytes = describe_view(self, number, t), offset = bytes ? self->lists[v->geometry] : 0;
    const int64_t size = fr_dtype_size(t->dtype);
    if (size == 0 || bytes < 0 || bytes > b->bytes || offset < 0 || offset > (b->bytes - bytes) / size)
        return fr_fail(ctx, "a program's view %lld does not lie within its buffer", (long long)number);
    t->data = b->data + offset * size;
    t->handle = b->handle;
    return FR_OK;
}

static fr_status take_input(fr_instance *self, fr_context *ctx, int64_t number, fr_tensor given) {
    fr_tensor wanted;
    const int64_t bytes = describe_view(self, number, &wanted);
    give_address(&given);
    self->buffers[number] = (buffer){given.data, given.handle, bytes, 0};
    if (given.dtype == wanted.dtype && given.device.type == FR_DEVICE_CPU && given.data && bytes >= 0 &&
        same_ints(fr_shape(&given), fr_shape(&wanted)) &&
        (bytes == 0 || (given.strides ? same_strides(&given, &wanted) : fr_is_contiguous(&wanted))))
        return FR_OK;
    char first[256], second[256];
    fr_fail(ctx,
            "a program's input %lld must be %s on the CPU, with the strides that it was made for; got %s",
            (long long)number, show_tensor(first, sizeof first, &wanted),
            show_tensor(second, sizeof second, &given));
    return fr_classify(ctx, FR_FAILURE_PATTERN, NULL);
}

static fr_status size_buffer(fr_instance *self, fr_context *ctx, int64_t number, fr_tensor *t) {
    const int64_t bytes = self->buffers[number].bytes = describe_view(self, number, t);
    if (bytes >= 0 && bytes < INT64_MAX >> 20) return FR_OK;
    return fr_fail(ctx, "a program's buffer %lld has a negative size, or is too large", (long long)number);
}

/* Each intermediate takes the lowest gap that it fits, among those that are alive when it begins. */
static fr_status lay_out_arena(fr_instance *self, context *run) {
    const fr_program *p = &self->program->steps;
    const int64_t first = p->input_count + p->result_count;
    buffer *all = self->buffers + first;
    int64_t *alive = take(run, p->intermediate_count, sizeof *alive), count = 0; /* by offset */
    if (!alive) return FR_ERROR;
    snapshot sizes = {0, self->layout.samples};
    self->layout.count = -1;
    self->arena_bytes = 0;
    for (int64_t i = 0; i < p->intermediate_count; i++) {
        FR_TRY(size_buffer(self, &run->base, first + i, &(fr_tensor){0}));
        sample_lists(self, &sizes, p->views[first + i].geometry + 1, 2 * p->views[first + i].rank);
        int64_t kept = 0, at = 0, offset = 0;
        for (int64_t j = 0; j < count; j++)
            if (p->lifetimes[alive[j]].last >= p->lifetimes[i].first) alive[kept++] = alive[j];
        for (; at < kept && offset + all[i].bytes > all[alive[at]].offset; at++)
            offset = fr_round_up(all[alive[at]].offset + all[alive[at]].bytes, ALIGNMENT);
        for (int64_t j = kept; j > at; j--) alive[j] = alive[j - 1];
        alive[at] = i;
        count = kept + 1;
        all[i].offset = offset;
        self->arena_bytes = fr_max(self->arena_bytes, offset + all[i].bytes);
    }
    self->layout = sizes;
    return FR_OK;
}

fr_status place_buffers(fr_instance *self, context *caller, context *run, const fr_tensor *inputs,
                        fr_tensor *results) {
    const fr_program *p = &self->program->steps;
    for (int64_t i = 0; i < self->unchanged_from; i++) FR_TRY(take_input(self, &caller->base, i, inputs[i]));
    for (int64_t i = 0, number = p->input_count; i < p->result_count; i++, number++) {
        fr_tensor *t = &results[i];
        FR_TRY(size_buffer(self, &caller->base, number, t));
        /* The caller keeps it past the next run. */
        int64_t *geometry = take(caller, 2 * (int64_t)t->rank, sizeof *geometry);
        if (!geometry) return FR_ERROR;
        t->sizes = __builtin_memcpy(geometry, t->sizes, 2 * (size_t)t->rank * sizeof *geometry);
        t->strides = geometry + t->rank;
        FR_TRY(allocate_tensor(caller, t));
        self->buffers[number].data = t->data;
        self->buffers[number].handle = t->handle;
    }
    char *memory = is_current(self, &self->layout) || lay_out_arena(self, run) == FR_OK
                       ? fr_scratch(&run->base, self->arena_bytes, 1)
                       : NULL;
    if (!memory) return pass_error(caller, run);
    for (buffer *b = self->buffers + p->input_count + p->result_count; b < self->buffers + buffer_count(p);
         b++)
        b->data = memory + b->offset;
    return FR_OK;
}

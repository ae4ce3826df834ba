/* Makes an instance, and computes its sizes. */
#include "lookahead.h"

#include "../runtime/geometry.h"

#include <stdlib.h>

static void *zeros(int64_t count, size_t size) { return calloc((size_t)count + 1, size); }

fr_instance *new_instance(fr_context *ctx, const program *whole, bool binds) {
    const fr_program *p = &whole->steps;
    fr_instance *self = malloc(sizeof *self);
    if (self)
        *self = (fr_instance){.program = whole,
                              .terms = zeros(p->term_count + p->list_size, sizeof *self->terms),
                              .varies = zeros(p->term_count, sizeof *self->varies),
                              .buffers = zeros(buffer_count(p), sizeof *self->buffers),
                              .layout = {-1, zeros(p->term_count, sizeof *self->layout.samples)},
                              .unchanged_from = p->input_count,
                              .steps = binds ? zeros(p->step_count, sizeof *self->steps) : NULL};
    if (!self || !self->terms || !self->varies || !self->buffers || !self->layout.samples ||
        (binds && !(self->steps && list_reads(self)))) {
        fr_instance_free(self);
        fr_fail(ctx, "out of memory for a program of %lld steps", (long long)p->step_count);
        return NULL;
    }
    self->lists = self->terms + p->term_count;
    for (int64_t i = 0; i < p->term_count; i++) {
        const fr_term t = p->terms[i];
        self->varies[i] =
            t.kind >= FR_TERM_ADD ? self->varies[t.a] || self->varies[t.b] : t.kind == FR_TERM_GIVEN;
    }
    return self;
}

fr_instance *fr_instance_new(fr_context *ctx, const fr_image *image, int64_t index) {
    if (index >= 0 && index < image->counts[TABLE_programs])
        return new_instance(ctx, &image->linked[index], true);
    fr_fail(ctx, "the image has %lld programs, and so no program %lld",
            (long long)image->counts[TABLE_programs], (long long)index);
    return NULL;
}

void fr_instance_free(fr_instance *self) {
    if (!self) return;
    for (int64_t i = 0; self->steps && i < self->program->steps.step_count; i++) unbind(&self->steps[i].call);
    free(self->terms), free(self->varies), free(self->buffers), free(self->layout.samples), free(self->steps);
    free(self->reads), free(self);
}

fr_status compute_terms(fr_context *ctx, fr_instance *self, const int64_t *numbers) {
    const fr_program *p = &self->program->steps;
    int64_t *terms = self->terms;
    for (int64_t i = 0; i < p->term_count; i++) {
        const fr_term t = p->terms[i];
        const int64_t a = t.kind >= FR_TERM_ADD ? terms[t.a] : t.a,
                      b = t.kind >= FR_TERM_ADD ? terms[t.b] : 0;
        switch (t.kind) {
        case FR_TERM_NUMBER: terms[i] = a; break;
        case FR_TERM_GIVEN: terms[i] = numbers[a]; break;
        case FR_TERM_ADD: terms[i] = fr_add(ctx, a, b); break;
        case FR_TERM_MUL: terms[i] = fr_mul(ctx, a, b); break;
        case FR_TERM_FLOOR_DIV: terms[i] = fr_floor_div(ctx, a, b); break;
        default: terms[i] = (t.kind == FR_TERM_MIN ? fr_min : fr_max)(a, b);
        }
    }
    for (int64_t i = 0; i < p->list_size; i++) self->lists[i] = terms[p->lists[i]];
    if (!ctx->fault) return FR_OK;
    ctx->fault = 0;
    fr_fail(ctx, "a program's size overflows 64 bits, or divides by zero");
    return fr_classify(ctx, FR_FAILURE_CONDITION, NULL);
}

fr_status check_conditions(fr_context *ctx, const fr_instance *self) {
    const program *p = self->program;
    for (int64_t i = 0; i < p->row->conditions; i++) {
        const row_conditions *c = &p->conditions[i];
        const int64_t value = self->terms[c->term];
        if (c->relation == RELATION_at_least ? value >= 0 : (value == 0) == (c->relation == RELATION_equal))
            continue;
        fr_fail(ctx, "%s", p->text + c->text);
        return fr_classify(ctx, FR_FAILURE_CONDITION, NULL);
    }
    return FR_OK;
}

int64_t describe_view(const fr_instance *self, int64_t number, fr_tensor *t) {
    const fr_program_view *v = &self->program->steps.views[number];
    const int64_t *sizes = self->lists + v->geometry + 1;
    *t = (fr_tensor){NULL, (fr_dtype)v->dtype, (int32_t)v->rank, sizes, sizes + v->rank, {FR_DEVICE_CPU, -1},
                     NULL};
    for (int64_t i = 0; i < 2 * v->rank; i++)
        if (sizes[i] < 0) return -1;
    return span_bytes(t);
}

void sample_term(const fr_instance *self, snapshot *s, int64_t term) {
    if (!self->varies[term]) return;
    for (int64_t i = 0; i < s->count; i++)
        if (s->samples[i].term == term) return;
    s->samples[s->count++] = (struct sample){term, self->terms[term]};
}

void sample_lists(const fr_instance *self, snapshot *s, int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; i++) sample_term(self, s, self->program->steps.lists[i]);
}

/* Binds a program's steps to their sizes, and calls them. */
#include "../runtime/geometry.h"
#include "instance.h"

#include <string.h>

/* A step's arguments as values, and the places of its results. */
typedef struct resolved {
    fr_value in[FR_MAX_PARAMS];
    fr_tensor places[FR_MAX_PARAMS];
} resolved;

static fr_status resolve_value(const fr_instance *self, context *step, const char *type, fr_value *value) {
    if (value->absent) return FR_OK;
    if (type[0] == FR_TYPE_TENSOR) return find_view(self, &step->base, value->integer, &value->tensor);
    if (type[0] == FR_TYPE_INT) value->integer = self->terms[value->integer];
    if (type[0] == FR_TYPE_LIST && type[1] == FR_TYPE_INT)
        value->ints = (fr_ints){self->lists + value->ints.size + 1, self->lists[value->ints.size]};
    if (!is_tensor_list(type)) return FR_OK;
    const fr_ints views = value->ints;
    fr_tensor *list = take(step, views.size, sizeof *list);
    for (int64_t i = 0; list && i < views.size; i++)
        FR_TRY(find_view(self, &step->base, views.data[i], &list[i]));
    value->tensors = (fr_tensors){list, views.size};
    return list ? FR_OK : FR_ERROR;
}

static fr_status resolve(const fr_instance *self, context *step, const fr_program_step *s, resolved *r) {
    for (int i = 0; i < s->op->argument_count; i++) {
        r->in[i] = s->arguments[i];
        FR_TRY(resolve_value(self, step, without_optional(s->op->arguments[i].type), &r->in[i]));
    }
    for (int i = 0; i < s->op->result_count; i++)
        FR_TRY(find_view(self, &step->base, s->results[i], &r->places[i]));
    return FR_OK;
}

static void sample_view(const fr_instance *self, snapshot *sizes, int64_t number) {
    if (number < 0) return;
    const fr_program_view *v = &self->program->steps.views[number];
    sample_lists(self, sizes, v->geometry + 1, 2 * v->rank);
}

/* All that a binding depends on. An offset is not among it, so a cache's next row needs no new one. */
static void sample_step(const fr_instance *self, snapshot *sizes, const fr_program_step *s) {
    sizes->count = 0;
    for (int i = 0; i < s->op->argument_count; i++) {
        const fr_value *value = &s->arguments[i];
        const char *type = without_optional(s->op->arguments[i].type);
        const fr_ints views = views_in(value, type);
        for (int64_t j = 0; j < views.size; j++) sample_view(self, sizes, views.data[j]);
        if (value->absent) continue;
        if (type[0] == FR_TYPE_INT) sample_term(self, sizes, value->integer);
        if (type[0] == FR_TYPE_LIST && type[1] == FR_TYPE_INT)
            sample_lists(self, sizes, value->ints.size + 1, self->lists[value->ints.size]);
    }
    for (int i = 0; i < s->op->result_count; i++) sample_view(self, sizes, s->results[i]);
}

static slot slot_of(const fr_instance *self, int64_t view, fr_tensor *seen, fr_tensor *given) {
    const fr_program_view *v = &self->program->steps.views[view];
    seen->handle = NULL;
    if (given) given->handle = NULL;
    return (slot){seen,
                  given,
                  &self->buffers[v->buffer],
                  &self->lists[v->geometry],
                  describe_view(self, view, &(fr_tensor){0}),
                  fr_dtype_size((fr_dtype)v->dtype)};
}

/* False if there is no memory, or if a write may overlap another operand, which depends on the offsets. */
static bool make_slots(const fr_instance *self, const fr_program_step *s, bound_step *bound) {
    binding *b = &bound->call;
    bound->slot_count = b->operand_count + s->op->result_count;
    slot *next = bound->slots = arena_take(&b->memory, (size_t)bound->slot_count * sizeof *next, 8);
    if (!next) return false;
    const operand *o = b->operands;
    for (int i = 0; i < s->op->argument_count; i++) {
        const fr_ints views = views_in(&s->arguments[i], without_optional(s->op->arguments[i].type));
        for (const int64_t *view = views.data; view < views.data + views.size; view++) {
            if (*view < 0) continue;
            o->given->handle = NULL;
            *next++ = slot_of(self, *view, o->seen, s->op->check_elements ? o->given : NULL);
            o++;
        }
    }
    for (int i = 0; i < s->op->result_count; i++)
        *next++ = slot_of(self, s->results[i], bound_result(b, i), NULL);
    for (int64_t i = 0; i < b->operand_count; i++)
        for (int64_t j = 0; is_written(&b->operands[i]) && j < b->operand_count; j++)
            if (i != j && bound->slots[i].buffer == bound->slots[j].buffer) return false;
    return true;
}

static fr_status bind_step(const fr_instance *self, context *step, int64_t index, snapshot *sizes) {
    const fr_program_step *s = &self->program->steps.steps[index];
    bound_step *bound = &self->steps[index];
    resolved r;
    unbind(&bound->call);
    bound->sizes.count = -1;
    FR_TRY(resolve(self, step, s, &r));
    FR_TRY(bind_call(&step->base, &bound->call, s->op, r.in, r.places));
    if (bound->call.op && !make_slots(self, s, bound)) unbind(&bound->call);
    sample_step(self, sizes, s);
    const size_t bytes = (size_t)sizes->count * sizeof *sizes->samples;
    void *kept = arena_take(&bound->call.memory, bytes, 8);
    if (kept) bound->sizes = (snapshot){sizes->count, memcpy(kept, sizes->samples, bytes)};
    return FR_OK;
}

fr_status bind_steps(fr_instance *self, context *run) {
    const program *p = self->program;
    const char *tier;
    FR_TRY(fr_current_tier_name(&run->base, &tier));
    const int threads = thread_count(&run->base);
    for (int64_t i = 0; (tier != self->tier || threads != self->threads) && i < p->steps.step_count; i++)
        self->steps[i].sizes.count = -1;
    self->tier = tier, self->threads = threads;
    snapshot sizes = {0, take(run, p->steps.term_count, sizeof *sizes.samples)};
    if (!sizes.samples) return FR_ERROR;
    /* A step that follows a check may never be reached, so it fails only when it is. */
    const int64_t certain = p->row->checks ? p->checks[0].step : p->steps.step_count;
    context step;
    context_start(&step, run->host);
    for (int64_t i = 0; i < p->steps.step_count; i++) {
        if (is_current(self, &self->steps[i].sizes)) continue;
        const bool fails = bind_step(self, &step, i, &sizes) != FR_OK && i < certain;
        if (fails) pass_error(run, &step);
        fr_context_clear(&step.base);
        if (fails) return FR_ERROR;
    }
    return FR_OK;
}

static bool point_slots(const bound_step *bound) {
    for (const slot *s = bound->slots; s < bound->slots + bound->slot_count; s++) {
        int64_t offset = 0;
        if (s->bytes && (__builtin_mul_overflow(*s->offset, s->element_bytes, &offset) || offset < 0 ||
                         offset > s->buffer->bytes - s->bytes))
            return false;
        s->seen->data = s->buffer->data + offset;
        if (s->given) s->given->data = s->seen->data;
    }
    return true;
}

fr_status call_step(const fr_instance *self, context *step, int64_t index) {
    const bound_step *bound = self->steps ? &self->steps[index] : NULL;
    if (bound && bound->call.op && !atomic_load_explicit(&active_hooks, memory_order_relaxed) &&
        point_slots(bound))
        return run_bound(&step->base, &bound->call);
    const fr_program_step *s = &self->program->steps.steps[index];
    resolved r;
    fr_value out[FR_MAX_PARAMS];
    FR_TRY(resolve(self, step, s, &r));
    const fr_tensors places = {r.places, s->op->result_count};
    FR_TRY(fr_call_into(&step->base, s->op, r.in, s->op->argument_count, places, out));
    for (int i = 0; i < s->op->result_count; i++)
        if (s->results[i] >= 0 && out[i].tensor.data != r.places[i].data)
            FR_TRY(fr_copy(&step->base, &r.places[i], &out[i].tensor));
    return FR_OK;
}

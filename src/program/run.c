/* Runs a program's steps and checks in order, on a team of the host's threads. */
#include "lookahead.h"

#include <time.h>

enum { NANOSECONDS_BETWEEN_LOOKS = 10 * 1000 * 1000 };

typedef struct run {
    context context; /* owns the arena */
    lookahead progress;
    fr_status status;
} run;

static int64_t now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &t);
    return t.tv_sec * (int64_t)1000000000 + t.tv_nsec;
}

/* The traced code branched on this value. */
static fr_status check_value(const fr_instance *self, fr_context *ctx, const row_checks *check) {
    fr_tensor t;
    FR_TRY(find_view(self, ctx, check->view, &t));
    const int64_t value = t.dtype == FR_BOOL ? *(const uint8_t *)t.data != 0 : *(const int64_t *)t.data;
    if (value == self->terms[check->term]) return FR_OK;
    fr_fail(ctx, "%s", self->program->text + check->text);
    return fr_classify(ctx, FR_FAILURE_CONDITION, NULL);
}

static fr_status run_in_order(lookahead *progress, context *step) {
    const fr_instance *self = progress->instance;
    const program *p = self->program;
    const fr_host *host = step->host;
    int64_t looked = now();
    for (int64_t i = 0, check = 0;; i++) {
        for (; check < p->row->checks && p->checks[check].step == i; check++)
            FR_TRY(check_value(self, &step->base, &p->checks[check]));
        if (i == p->steps.step_count) return FR_OK;
        atomic_store_explicit(&progress->step, i, memory_order_relaxed);
        FR_TRY(call_step(self, step, i));
        if (host->check_interrupt && now() - looked >= NANOSECONDS_BETWEEN_LOOKS) {
            FR_TRY(host->check_interrupt(&step->base));
            looked = now();
        }
        fr_context_clear(&step->base);
    }
}

static void lead(const fr_host *host, void *data) {
    run *r = data;
    context step;
    context_start(&step, host);
    r->status = run_in_order(&r->progress, &step);
    if (r->status != FR_OK) pass_error(&r->context, &step);
    fr_context_clear(&step.base);
}

fr_status run_instance(fr_context *ctx, fr_instance *self, const fr_tensor *inputs, fr_tensor *results) {
    context *caller = context_of(ctx);
    run r;
    r.progress = (lookahead){0, self};
    context_start(&r.context, caller->host);
    r.status = place_buffers(self, caller, &r.context, inputs, results);
    if (r.status == FR_OK) {
        if (self->steps) r.status = bind_steps(self, &r.context);
        if (r.status == FR_OK) with_team(caller->host, (team_work){lead, fetch_ahead, &r, &r.progress});
        if (r.status != FR_OK) pass_error(caller, &r.context);
    }
    fr_context_clear(&r.context.base);
    return r.status;
}

fr_status fr_instance_run(fr_context *ctx, fr_instance *self, fr_ints numbers, fr_tensors inputs,
                          fr_tensors *results) {
    const fr_program *p = &self->program->steps;
    if (numbers.size != p->number_count || inputs.size != p->input_count)
        return fr_fail(ctx, "a program takes %lld numbers and %lld tensors, got %lld and %lld",
                       (long long)p->number_count, (long long)p->input_count, (long long)numbers.size,
                       (long long)inputs.size);
    fr_tensor *made = take(context_of(ctx), p->result_count, sizeof *made);
    if (!made) return FR_ERROR;
    FR_TRY(compute_terms(ctx, self, numbers.data));
    FR_TRY(check_conditions(ctx, self));
    FR_TRY(run_instance(ctx, self, inputs.data, made));
    *results = (fr_tensors){made, p->result_count};
    return FR_OK;
}

fr_status fr_run_program(fr_context *ctx, const fr_program *p, const int64_t *numbers,
                         const fr_tensor *inputs, fr_tensor *results) {
    static const row_programs no_conditions;
    const program whole = {.steps = *p, .row = &no_conditions};
    fr_instance *self = new_instance(ctx, &whole, false);
    const fr_status status = self && compute_terms(ctx, self, numbers) == FR_OK
                                 ? run_instance(ctx, self, inputs, results)
                                 : FR_ERROR;
    fr_instance_free(self);
    return status;
}

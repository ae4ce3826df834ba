/* Replays a program: computes its sizes, lays out its buffers, and calls its steps. */
#include "frame.h"
#include "geometry.h"
#include "text.h"

#include <ferrule/program.h>
#include <time.h>

enum { ALIGNMENT = 64, NANOSECONDS_BETWEEN_LOOKS = 10 * 1000 * 1000 };

typedef struct buffer {
    char *data;
    void *handle;
    int64_t bytes;
} buffer;

typedef struct run {
    context *caller;
    const fr_program *program;
    int64_t *terms, *lists;
    buffer *buffers;
    fr_status status;
} run;

static fr_status compute_terms(run *r, const int64_t *numbers) {
    const fr_program *p = r->program;
    fr_context *ctx = &r->caller->base;
    for (int64_t i = 0; i < p->term_count; i++) {
        const fr_term t = p->terms[i];
        const int64_t a = t.kind >= FR_TERM_ADD ? r->terms[t.a] : t.a,
                      b = t.kind >= FR_TERM_ADD ? r->terms[t.b] : 0;
        switch (t.kind) {
        case FR_TERM_NUMBER: r->terms[i] = a; break;
        case FR_TERM_GIVEN: r->terms[i] = numbers[a]; break;
        case FR_TERM_ADD: r->terms[i] = fr_add(ctx, a, b); break;
        case FR_TERM_MUL: r->terms[i] = fr_mul(ctx, a, b); break;
        case FR_TERM_FLOOR_DIV: r->terms[i] = fr_floor_div(ctx, a, b); break;
        default: r->terms[i] = (t.kind == FR_TERM_MIN ? fr_min : fr_max)(a, b);
        }
    }
    for (int64_t i = 0; i < p->list_size; i++) r->lists[i] = r->terms[p->lists[i]];
    if (!ctx->fault) return FR_OK;
    ctx->fault = 0;
    return fr_fail(ctx, "a program's size overflows 64 bits, or divides by zero");
}

/* All but its data. Gives its bytes, or -1 if it makes no sense. */
static int64_t describe_view(const run *r, int64_t number, fr_tensor *t) {
    const fr_program_view *v = &r->program->views[number];
    const int64_t *sizes = r->lists + v->geometry + 1;
    *t = (fr_tensor){NULL, (fr_dtype)v->dtype, (int32_t)v->rank, sizes, sizes + v->rank, {FR_DEVICE_CPU, -1},
                     NULL};
    for (int64_t i = 0; i < 2 * v->rank; i++)
        if (sizes[i] < 0) return -1;
    return span_bytes(t);
}

static fr_status find_view(const run *r, fr_context *ctx, int64_t number, fr_tensor *t) {
    *t = (fr_tensor){0};
    if (number < 0) return FR_OK;
    const fr_program_view *v = &r->program->views[number];
    const buffer *b = &r->buffers[v->buffer];
    const int64_t bytes = describe_view(r, number, t), offset = bytes ? r->lists[v->geometry] : 0;
    const int64_t size = fr_dtype_size(t->dtype);
    if (size == 0 || bytes < 0 || bytes > b->bytes || offset < 0 || offset > (b->bytes - bytes) / size)
        return fr_fail(ctx, "a program's view %lld does not lie within its buffer", (long long)number);
    t->data = b->data + offset * size;
    t->handle = b->handle;
    return FR_OK;
}

static fr_status take_input(run *r, int64_t number, fr_tensor given) {
    fr_tensor wanted;
    const int64_t bytes = describe_view(r, number, &wanted);
    give_address(&given);
    r->buffers[number] = (buffer){given.data, given.handle, bytes};
    if (given.dtype == wanted.dtype && given.device.type == FR_DEVICE_CPU &&
        same_ints(fr_shape(&given), fr_shape(&wanted)) && (bytes == 0 || same_strides(&given, &wanted)))
        return FR_OK;
    char first[256], second[256];
    fr_fail(&r->caller->base,
            "a program's input %lld must be %s on the CPU, with the strides that it was made for; got %s",
            (long long)number, show_tensor(first, sizeof first, &wanted),
            show_tensor(second, sizeof second, &given));
    return fr_classify(&r->caller->base, FR_FAILURE_PATTERN, NULL);
}

static fr_status size_buffer(run *r, int64_t number, fr_tensor *t) {
    r->buffers[number] = (buffer){.bytes = describe_view(r, number, t)};
    if (r->buffers[number].bytes >= 0 && r->buffers[number].bytes < INT64_MAX >> 20) return FR_OK;
    return fr_fail(&r->caller->base, "a program's buffer %lld has a negative size, or is too large",
                   (long long)number);
}

/* Each intermediate takes the lowest gap that it fits, among those that are alive when it begins. */
static fr_status lay_out_arena(run *r) {
    const fr_program *p = r->program;
    const int64_t first = p->input_count + p->result_count;
    int64_t *offsets = take(r->caller, 2 * p->intermediate_count, sizeof *offsets), size = 0, count = 0;
    if (!offsets) return FR_ERROR;
    int64_t *alive = offsets + p->intermediate_count; /* by offset */
    for (int64_t i = 0; i < p->intermediate_count; i++) {
        FR_TRY(size_buffer(r, first + i, &(fr_tensor){0}));
        const int64_t bytes = r->buffers[first + i].bytes;
        int64_t kept = 0, at = 0;
        for (int64_t j = 0; j < count; j++)
            if (p->lifetimes[alive[j]].last >= p->lifetimes[i].first) alive[kept++] = alive[j];
        for (offsets[i] = 0; at < kept && offsets[i] + bytes > offsets[alive[at]]; at++)
            offsets[i] = fr_round_up(offsets[alive[at]] + r->buffers[first + alive[at]].bytes, ALIGNMENT);
        for (int64_t j = kept; j > at; j--) alive[j] = alive[j - 1];
        alive[at] = i;
        count = kept + 1;
        size = fr_max(size, offsets[i] + bytes);
    }
    char *memory = fr_scratch(&r->caller->base, size, 1);
    for (int64_t i = 0; memory && i < p->intermediate_count; i++)
        r->buffers[first + i].data = memory + offsets[i];
    return memory ? FR_OK : FR_ERROR;
}

static fr_status resolve(const run *r, context *step, const char *type, fr_value *value) {
    if (value->absent) return FR_OK;
    if (type[0] == FR_TYPE_TENSOR) return find_view(r, &step->base, value->integer, &value->tensor);
    if (type[0] == FR_TYPE_INT) value->integer = r->terms[value->integer];
    if (type[0] == FR_TYPE_LIST && type[1] == FR_TYPE_INT)
        value->ints = (fr_ints){r->lists + value->ints.size + 1, r->lists[value->ints.size]};
    if (!is_tensor_list(type)) return FR_OK;
    const fr_ints views = value->ints;
    fr_tensor *list = take(step, views.size, sizeof *list);
    for (int64_t i = 0; list && i < views.size; i++)
        FR_TRY(find_view(r, &step->base, views.data[i], &list[i]));
    value->tensors = (fr_tensors){list, views.size};
    return list ? FR_OK : FR_ERROR;
}

static fr_status run_step(const run *r, context *step, const fr_program_step *s) {
    const fr_op *op = s->op;
    fr_value in[FR_MAX_PARAMS], out[FR_MAX_PARAMS];
    fr_tensor places[FR_MAX_PARAMS];
    for (int i = 0; i < op->argument_count; i++) {
        in[i] = s->arguments[i];
        FR_TRY(resolve(r, step, without_optional(op->arguments[i].type), &in[i]));
    }
    for (int i = 0; i < op->result_count; i++) FR_TRY(find_view(r, &step->base, s->results[i], &places[i]));
    FR_TRY(call_into(&step->base, op, in, op->argument_count, places, out));
    for (int i = 0; i < op->result_count; i++)
        if (s->results[i] >= 0 && out[i].tensor.data != places[i].data)
            FR_TRY(fr_copy(&step->base, &places[i], &out[i].tensor));
    return FR_OK;
}

static int64_t now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &t);
    return t.tv_sec * (int64_t)1000000000 + t.tv_nsec;
}

static void run_steps(const fr_host *host, void *data) {
    run *r = data;
    context step;
    context_start(&step, host);
    int64_t looked = now();
    for (int64_t i = 0; i < r->program->step_count && r->status == FR_OK; i++) {
        r->status = run_step(r, &step, &r->program->steps[i]);
        if (r->status == FR_OK && host->check_interrupt && now() - looked >= NANOSECONDS_BETWEEN_LOOKS) {
            r->status = host->check_interrupt(&step.base);
            looked = now();
        }
        if (r->status != FR_OK) pass_error(r->caller, &step);
        fr_context_clear(&step.base);
    }
}

fr_status fr_run_program(fr_context *ctx, const fr_program *p, const int64_t *numbers,
                         const fr_tensor *inputs, fr_tensor *results) {
    run r = {.caller = context_of(ctx), .program = p};
    r.terms = take(r.caller, p->term_count + p->list_size, sizeof *r.terms);
    r.buffers = take(r.caller, p->input_count + p->result_count + p->intermediate_count, sizeof *r.buffers);
    if (!r.terms || !r.buffers) return FR_ERROR;
    r.lists = r.terms + p->term_count;
    FR_TRY(compute_terms(&r, numbers));
    for (int64_t i = 0; i < p->input_count; i++) FR_TRY(take_input(&r, i, inputs[i]));
    for (int64_t i = 0, number = p->input_count; i < p->result_count; i++, number++) {
        FR_TRY(size_buffer(&r, number, &results[i]));
        FR_TRY(allocate_tensor(r.caller, &results[i]));
        r.buffers[number].data = results[i].data;
        r.buffers[number].handle = results[i].handle;
    }
    FR_TRY(lay_out_arena(&r));
    with_team(r.caller->host, run_steps, &r);
    return r.status;
}

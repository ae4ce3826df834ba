/* Finds the program that was made for a call, and runs it on a session's state. */
#include "../runtime/geometry.h"
#include "../runtime/text.h"
#include "folder.h"
#include "instance.h"
#include "state.h"

#include <stdlib.h>
#include <string.h>

enum { LEAST_SPARE_ROWS = 256, MOST_ARGUMENTS = 1024 };

/* A program's instance, and its inputs. */
typedef struct variant {
    fr_instance *instance;
    fr_tensor *inputs;
    int64_t *numbers;
} variant;

struct fr_session {
    const fr_model *model;
    int64_t length, capacity;
    state *states;
    variant *variants;
};

fr_session *fr_session_new(fr_context *ctx, const fr_model *model) {
    const int64_t *counts = model->image->counts;
    fr_session *s = malloc(sizeof *s);
    if (s)
        *s = (fr_session){.model = model,
                          .states = calloc((size_t)counts[TABLE_states] + 1, sizeof *s->states),
                          .variants = calloc((size_t)counts[TABLE_programs] + 1, sizeof *s->variants)};
    if (s && s->states && s->variants) return s;
    fr_session_free(s);
    fr_fail(ctx, "out of memory for a session");
    return NULL;
}

static void release_variant(variant *v) {
    fr_instance_free(v->instance);
    free(v->inputs), free(v->numbers);
    *v = (variant){0};
}

void fr_session_free(fr_session *s) {
    if (!s) return;
    const int64_t *counts = s->model->image->counts;
    for (int64_t i = 0; s->states && i < counts[TABLE_states]; i++) release_state(&s->states[i]);
    for (int64_t i = 0; s->variants && i < counts[TABLE_programs]; i++) release_variant(&s->variants[i]);
    free(s->states), free(s->variants), free(s);
}

void set_pools(fr_session *s, int64_t pages, int64_t states) { s->capacity = pages, s->length = states; }

int64_t fr_session_length(const fr_session *s) { return s->length; }

fr_status fr_session_roll_back(fr_context *ctx, fr_session *s, int64_t length) {
    const fr_image *image = s->model->image;
    if (length < 0 || length > s->length)
        return fr_fail(ctx, "a session of length %lld cannot roll back to %lld", (long long)s->length,
                       (long long)length);
    for (int64_t i = 0; i < image->counts[TABLE_states]; i++)
        if (!can_roll_back(&s->states[i], length))
            return fr_fail(ctx, "the session cannot roll back to %lld, since a later call replaced a value",
                           (long long)length);
    for (int64_t i = 0; i < image->counts[TABLE_states]; i++)
        if (image->states[i].axis < 0) roll_back_value(&s->states[i], length);
    s->length = length;
    return FR_OK;
}

typedef struct call {
    context *caller;
    const char *function;
    fr_named_tensor *arguments; /* with strides */
    int64_t count;
} call;

static const fr_tensor *argument_named(const call *c, const char *name) {
    for (int64_t i = 0; i < c->count; i++)
        if (strcmp(c->arguments[i].name, name) == 0) return &c->arguments[i].tensor;
    return NULL;
}

static const char *name_of(const program *p, int64_t index) { return p->text + p->buffers[index].source; }

static bool has_names(const program *p, const call *c) {
    bool has = p->argument_count == c->count && strcmp(p->text + p->row->function, c->function) == 0;
    for (int64_t i = 0; has && i < c->count; i++) has = argument_named(c, name_of(p, i)) != NULL;
    return has;
}

static fr_status outside(fr_context *ctx) { return fr_classify(ctx, FR_FAILURE_CONDITION, NULL); }

/* Programs take contiguous tensors, and none was traced on an empty one. */
static fr_status take_argument(const call *c, fr_named_tensor *given) {
    fr_context *ctx = &c->caller->base;
    fr_tensor *t = &given->tensor, source = *t;
    if (!given->name) return fr_fail(ctx, "an argument has no name");
    bool is_tensor = fr_dtype_size(t->dtype) > 0 && is_below(t->rank, FR_MAX_RANK + 1) &&
                     (t->sizes || !t->rank) && t->device.type == FR_DEVICE_CPU;
    for (int d = 0; is_tensor && d < t->rank; d++) {
        if (t->sizes[d] == 0) return fr_fail(ctx, "%s must not be empty", given->name);
        is_tensor = t->sizes[d] > 0 && (!t->strides || t->strides[d] >= 0);
    }
    if (!is_tensor || !t->data || (uintptr_t)t->data % (uintptr_t)fr_min(fr_dtype_size(t->dtype), 8))
        return fr_fail(ctx, "%s must be a tensor on the CPU, with a dtype, sizes and aligned data",
                       given->name);
    const bool is_dense = !t->strides || fr_is_contiguous(t);
    FR_TRY(lay_out(ctx, given->name, t, source.dtype, fr_shape(&source), FR_CONTIGUOUS, FR_NO_INTS));
    if (is_dense) {
        t->data = source.data;
        return FR_OK;
    }
    FR_TRY(allocate_tensor(c->caller, t));
    return copy_tensor(ctx, t, &source);
}

static fr_status start_variant(fr_context *ctx, const program *p, variant *v) {
    if (v->instance) return FR_OK;
    *v = (variant){new_instance(ctx, p, true), calloc((size_t)p->steps.input_count + 1, sizeof *v->inputs),
                   calloc((size_t)p->steps.number_count + FIRST_SIZE, sizeof *v->numbers)};
    if (v->instance && v->inputs && v->numbers) return FR_OK;
    release_variant(v);
    fr_fail(ctx, "out of memory for a program");
    return FR_ERROR;
}

static fr_status give_numbers(const call *c, const program *p, variant *v) {
    fr_context *ctx = &c->caller->base;
    int64_t count = FIRST_SIZE;
    for (int64_t i = 0; i < p->argument_count; i++) {
        const fr_program_view *wanted = &p->steps.views[i];
        const fr_tensor *t = argument_named(c, name_of(p, i));
        char got[256];
        if (t->dtype != wanted->dtype || t->rank != wanted->rank) {
            fr_fail(ctx, "%s is %s of rank %lld, got %s", name_of(p, i),
                    fr_dtype_name((fr_dtype)wanted->dtype), (long long)wanted->rank,
                    show_tensor(got, sizeof got, t));
            return outside(ctx);
        }
        NEED(ctx, count + t->rank <= p->steps.number_count, "a program has too few numbers");
        for (int d = 0; d < t->rank; d++) v->numbers[count++] = t->sizes[d];
        v->inputs[i] = *t;
    }
    return FR_OK;
}

/* Gives the length after the call. The capacity that it needs is among the numbers. */
static fr_status size_call(const fr_session *s, const call *c, const program *p, variant *v,
                           int64_t *length) {
    fr_context *ctx = &c->caller->base;
    FR_TRY(give_numbers(c, p, v));
    v->numbers[NUMBER_length] = s->length, v->numbers[NUMBER_capacity] = s->capacity;
    FR_TRY(compute_terms(ctx, v->instance, v->numbers));
    const int64_t appended = v->instance->terms[p->row->appended];
    NEED(ctx, is_below(appended, INT64_MAX / 4 - s->length), "a program appends too many rows");
    *length = s->length + appended;
    if (*length > s->capacity) {
        v->numbers[NUMBER_capacity] = *length + fr_max(*length / 2, LEAST_SPARE_ROWS);
        FR_TRY(compute_terms(ctx, v->instance, v->numbers));
    }
    FR_TRY(check_conditions(ctx, v->instance));
    for (int64_t i = 0; i < p->argument_count; i++) {
        fr_tensor wanted;
        describe_view(v->instance, i, &wanted);
        if (same_ints(fr_shape(&wanted), fr_shape(&v->inputs[i]))) continue;
        char sizes[256];
        fr_fail(ctx, "%s is %s", name_of(p, i), show_tensor(sizes, sizeof sizes, &wanted));
        return outside(ctx);
    }
    return FR_OK;
}

static fr_status give_state(fr_context *ctx, fr_session *s, const program *p, variant *v) {
    const fr_model *model = s->model;
    for (int64_t i = p->argument_count; i < v->instance->unchanged_from; i++) {
        const row_buffers *b = &p->buffers[i];
        fr_tensor *t = &v->inputs[i];
        const int64_t bytes = describe_view(v->instance, i, t);
        NEED(ctx, bytes >= 0, "a state or a weight has no size");
        if (b->role == ROLE_weight) {
            t->data = (void *)model->weights[b->source];
            NEED(ctx,
                 bytes <= model->image->weights[b->source].bytes &&
                     ((uintptr_t)t->data & (uintptr_t)(fr_min(fr_dtype_size(t->dtype), 8) - 1)) == 0,
                 "a weight does not fit its buffer");
        } else if (b->role == ROLE_rows) {
            FR_TRY(read_rows(ctx, &s->states[b->source], (int)model->image->states[b->source].axis, s->length,
                             t));
        } else {
            FR_TRY(read_replaced(ctx, &s->states[b->source], b->role == ROLE_new_value, t));
        }
    }
    return FR_OK;
}

static fr_status run_variant(fr_session *s, const call *c, const program *p, variant *v,
                             fr_results *results) {
    fr_context *ctx = &c->caller->base;
    int64_t length = 0;
    FR_TRY(start_variant(ctx, p, v));
    FR_TRY(size_call(s, c, p, v, &length));
    FR_TRY(give_state(ctx, s, p, v));
    const int64_t count = p->steps.result_count;
    fr_tensor *made = take(c->caller, count, sizeof *made);
    fr_named_tensor *named = made ? take(c->caller, count, sizeof *named) : NULL;
    if (!named) return FR_ERROR;
    FR_TRY(run_instance(ctx, v->instance, v->inputs, made));
    for (int64_t i = 0; i < count; i++) NEED(ctx, fr_is_contiguous(&made[i]), "a result is not contiguous");
    v->instance->unchanged_from = p->first_weight;
    for (int64_t i = p->argument_count; i < p->first_weight; i++)
        if (p->buffers[i].role == ROLE_new_value)
            commit_value(&s->states[p->buffers[i].source], s->length, length);
    s->length = length, s->capacity = v->numbers[NUMBER_capacity];
    for (int64_t i = 0; i < count; i++)
        named[i] = (fr_named_tensor){name_of(p, p->steps.input_count + i), made[i]};
    *results = (fr_results){named, count, p->text + p->row->form};
    return FR_OK;
}

static void add_once(text *list, const char *separator, const char *item) {
    if (!strstr(list->data, item)) text_add(list, "%s%s", list->length ? separator : "", item);
}

static fr_status refuse_names(const fr_image *image, const call *c) {
    char forms[640], given[256];
    text list = text_in(forms, sizeof forms), own = text_in(given, sizeof given);
    for (int64_t i = 0; i < c->count; i++) text_add(&own, "%s%s", i ? ", " : "", c->arguments[i].name);
    for (const program *p = image->linked; p < image->linked + image->counts[TABLE_programs]; p++) {
        char room[256];
        text form = text_in(room, sizeof room);
        text_add(&form, "%s(", p->text + p->row->function);
        for (int64_t i = 0; i < p->argument_count; i++) text_add(&form, "%s%s", i ? ", " : "", name_of(p, i));
        text_add(&form, ")");
        add_once(&list, ", ", room);
    }
    fr_fail(&c->caller->base, "%s(%s) was not exported; the model has %s", c->function, given, forms);
    return outside(&c->caller->base);
}

static fr_status refuse_call(const call *c, const char *reasons) {
    char given[256];
    text own = text_in(given, sizeof given);
    for (int64_t i = 0; i < c->count; i++) {
        text_add(&own, "%s%s: ", i ? ", " : "", c->arguments[i].name);
        text_add_tensor(&own, &c->arguments[i].tensor);
    }
    fr_fail(&c->caller->base, "%s(%s) is outside what was exported, which is for calls where %s", c->function,
            given, reasons);
    return outside(&c->caller->base);
}

fr_status fr_session_run(fr_context *ctx, fr_session *s, const char *function,
                         const fr_named_tensor *arguments, int64_t count, fr_results *results) {
    if (!function || !is_below(count, MOST_ARGUMENTS + 1) || (count && !arguments))
        return fr_fail(ctx, "a call must name its function, and have 0 to %d arguments", MOST_ARGUMENTS);
    const call c = {context_of(ctx), function, take(context_of(ctx), count, sizeof *arguments), count};
    if (!c.arguments) return FR_ERROR;
    for (int64_t i = 0; i < count; i++) {
        c.arguments[i] = arguments[i];
        FR_TRY(take_argument(&c, &c.arguments[i]));
    }
    const fr_image *image = s->model->image;
    char room[640];
    text reasons = text_in(room, sizeof room);
    for (int64_t i = 0; i < image->counts[TABLE_programs]; i++) {
        if (!has_names(&image->linked[i], &c)) continue;
        if (run_variant(s, &c, &image->linked[i], &s->variants[i], results) == FR_OK) return FR_OK;
        if (fr_failure_of(ctx).kind != FR_FAILURE_CONDITION) return FR_ERROR;
        add_once(&reasons, "; or where ", fr_error(ctx));
    }
    return reasons.length ? refuse_call(&c, room) : refuse_names(image, &c);
}

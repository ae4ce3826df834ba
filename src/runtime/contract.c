/* The parts of contract checking that every library shares: lists, results and the messages.
 * Fake kernels run the same code, so a clause fails in the same words eagerly and under tracing. */
#include "context.h"
#include "frame.h"
#include "geometry.h"
#include "text.h"

#include <string.h>

static fr_ints ints_of(const fr_named *named) {
    if (named->type[0] == FR_TYPE_TENSOR) return fr_shape(named->value);
    if (named->type[0] == FR_TYPE_INT) return (fr_ints){named->value, 1};
    if (named->type[0] == FR_TYPE_SCALAR) return (fr_ints){&((const fr_scalar *)named->value)->integer, 1};
    return strcmp(named->type, "[i") == 0 ? *(const fr_ints *)named->value : FR_NO_INTS;
}

static bool any_unknown(const fr_context *ctx, const fr_named *values) {
    for (; ctx->tracing && values->name; values++)
        if (fr_contains(ints_of(values), FR_UNKNOWN)) return true;
    return false;
}

static void add_value(text *out, const fr_named *named) {
    const void *value = named->value;
    switch (named->type[0]) {
    case FR_TYPE_INT: text_add(out, "%lld", (long long)*(const int64_t *)value); break;
    case FR_TYPE_FLOAT: text_add_real(out, *(const double *)value); break;
    case FR_TYPE_SCALAR: text_add_real(out, ((const fr_scalar *)value)->real); break;
    case FR_TYPE_BOOL: text_add(out, *(const bool *)value ? "True" : "False"); break;
    case FR_TYPE_STRING:
        text_add(out, "\"%s\"", *(const char *const *)value ? *(const char *const *)value : "");
        break;
    case FR_TYPE_DTYPE: text_add(out, "%s", fr_dtype_name(*(const fr_dtype *)value)); break;
    case FR_TYPE_TENSOR: text_add_tensor(out, value); break;
    case FR_TYPE_OPTIONAL: text_add(out, *(const bool *)value ? "given" : "None"); break;
    default: text_add_ints(out, ints_of(named));
    }
}

static fr_status refuse(fr_context *ctx, const char *clause, const fr_named *values) {
    static const char *const faults[] = {
        [0] = "fails",
        [FR_FAULT_OVERFLOW] = "overflows 64 bits",
        [FR_FAULT_DIVISION] = "divides by zero",
        [FR_FAULT_INDEX] = "indexes past the end of a list",
        [FR_FAULT_LENGTHS] = "combines lists of different lengths",
        [FR_FAULT_BROADCAST] = "has shapes that do not broadcast",
        [FR_FAULT_PROMOTION] = "has dtypes with no common type",
    };
    uint8_t fault = ctx->fault;
    ctx->fault = 0;
    if (fault == FR_FAULT_MEMORY) return FR_ERROR;
    if (fault == FR_FAULT_ABSENT) return FR_OK;
    if (any_unknown(ctx, values) && fault != FR_FAULT_PROMOTION) return FR_OK;
    const char *message = values->name && values->type[0] == FR_NAMED_MESSAGE ? (values++)->name : NULL;
    char buffer[MESSAGE_SIZE];
    text out = text_in(buffer, sizeof buffer);
    if (message && !fault)
        text_add(&out, "%s", message);
    else
        text_add(&out, "%s %s", clause, faults[fault]);
    for (const fr_named *named = values; named->name; named++) {
        text_add(&out, "%s%s = ", named == values ? " (" : ", ", named->name);
        add_value(&out, named);
    }
    fr_fail(ctx, "%s%s", buffer, values->name ? ")" : "");
    return fr_classify(ctx, FR_FAILURE_CLAUSE, clause);
}

static int64_t *new_ints(fr_context *ctx, int64_t count, fr_ints *list) {
    int64_t *data = take(context_of(ctx), count, sizeof *data);
    if (!data) fr_faulted(ctx, FR_FAULT_MEMORY);
    *list = (fr_ints){data, data ? count : 0};
    return data;
}

static fr_status settle(fr_context *ctx, const char *clause, const char *type, void *value,
                        const fr_named *values) {
    if (ctx->fault == FR_FAULT_ABSENT) {
        ctx->fault = 0;
        memset(value, 0, field_size(type));
        return FR_OK;
    }
    if (ctx->fault) FR_TRY(refuse(ctx, clause, values));
    if (!any_unknown(ctx, values)) return FR_OK;
    if (type[0] == FR_TYPE_INT) *(int64_t *)value = FR_UNKNOWN;
    if (type[0] == FR_TYPE_LIST) {
        fr_ints *list = value;
        int64_t *data = new_ints(ctx, list->size, list);
        if (!data) return FR_ERROR;
        for (int64_t i = 0; i < list->size; i++) data[i] = FR_UNKNOWN;
    }
    return FR_OK;
}

static fr_status mismatch(const fr_match *m, const char *format, va_list values) {
    char name[128], expected[512], got[256];
    text out = text_in(expected, sizeof expected);
    text_add_list(&out, format, values);
    fr_fail(m->ctx, "%s must have %s to match %s, got %s", show_name(name, sizeof name, m->name, m->element),
            expected, m->pattern, show_tensor(got, sizeof got, m->tensor));
    return fr_classify(m->ctx, FR_FAILURE_PATTERN, m->name);
}

/* `choices` ends with FR_DTYPE_END. FR_NO_DTYPE in it is a variable of an absent tensor. */
static fr_status match_choice(const fr_match *m, const char *name, const fr_dtype *choices) {
    for (const fr_dtype *choice = choices; *choice != FR_DTYPE_END; choice++)
        if (*choice == m->tensor->dtype) return FR_OK;
    char buffer[400];
    text out = text_in(buffer, sizeof buffer);
    uint64_t listed = 1u << FR_NO_DTYPE;
    for (; *choices != FR_DTYPE_END; choices++) {
        if (!(listed >> *choices & 1))
            text_add(&out, "%s%s", out.length ? " or " : "", fr_dtype_name(*choices));
        listed |= UINT64_C(1) << *choices;
    }
    return fr_mismatch(m, "dtype %s (%s)", buffer, name);
}

static fr_status match_run(const fr_match *m, int64_t first, int64_t count, fr_ints expected,
                           const char *name) {
    bool same = count == expected.size;
    for (int64_t i = 0; same && i < count; i++) {
        int64_t got = m->tensor->sizes[first + i];
        same = got == expected.data[i] || fr_unknown(m->ctx, got) || fr_unknown(m->ctx, expected.data[i]);
    }
    char buffer[256];
    return same ? FR_OK
                : fr_mismatch(m, "sizes %s from dimension %lld (%s)",
                              show_ints(buffer, sizeof buffer, expected), (long long)first, name);
}

static fr_status match_broadcast(const fr_match *m, fr_ints shape) {
    const fr_tensor *t = m->tensor;
    bool fits = t->rank <= shape.size && shape.size <= FR_MAX_RANK;
    for (int64_t d = 0; fits && d < shape.size; d++) {
        int64_t own = d - (shape.size - t->rank), got = own < 0 ? 1 : t->sizes[own], wanted = shape.data[d];
        fits = (wanted >= 0 && (got == 1 || got == wanted)) || fr_unknown(m->ctx, got) ||
               fr_unknown(m->ctx, wanted);
    }
    char buffer[256];
    return fits ? FR_OK
                : fr_mismatch(m, "sizes that broadcast to %s", show_ints(buffer, sizeof buffer, shape));
}

static int64_t apply(fr_context *ctx, fr_operator operation, int64_t a, int64_t b) {
    switch (operation) {
    case FR_ADD: return fr_add(ctx, a, b);
    case FR_SUB: return fr_sub(ctx, a, b);
    case FR_MUL: return fr_mul(ctx, a, b);
    case FR_FLOOR_DIV: return fr_floor_div(ctx, a, b);
    case FR_MOD: return fr_mod(ctx, a, b);
    case FR_CDIV: return fr_cdiv(ctx, a, b);
    case FR_MIN: return fr_min(a, b);
    case FR_MAX: return fr_max(a, b);
    case FR_EQ: return a == b;
    case FR_NE: return a != b;
    case FR_LT: return a < b;
    case FR_LE: return a <= b;
    case FR_GT: return a > b;
    default: return a >= b;
    }
}

static fr_ints each(fr_context *ctx, fr_operator operation, fr_ints a, fr_ints b, int scalars) {
    static const int64_t untrue = 0;
    if (!scalars && a.size != b.size) {
        if (operation != FR_EQ) fr_faulted(ctx, FR_FAULT_LENGTHS);
        return (fr_ints){&untrue, 1};
    }
    fr_ints result;
    int64_t *data = new_ints(ctx, scalars & 1 ? b.size : a.size, &result);
    for (int64_t i = 0; i < result.size; i++)
        data[i] = apply(ctx, operation, a.data[scalars & 1 ? 0 : i], b.data[scalars & 2 ? 0 : i]);
    return result;
}

static fr_ints join(fr_context *ctx, const fr_ints *parts, int count) {
    int64_t total = 0;
    for (int i = 0; i < count; i++) total += parts[i].size;
    fr_ints result;
    int64_t *data = new_ints(ctx, total, &result);
    for (int i = 0; data && i < count; i++)
        for (int64_t j = 0; j < parts[i].size; j++) *data++ = parts[i].data[j];
    return result;
}

static fr_ints broadcast(fr_context *ctx, fr_ints a, fr_ints b) {
    fr_ints result;
    int64_t *data = new_ints(ctx, fr_max(a.size, b.size), &result);
    for (int64_t back = 1; back <= result.size; back++) {
        int64_t x = back <= a.size ? a.data[a.size - back] : 1,
                y = back <= b.size ? b.data[b.size - back] : 1;
        if (x != y && x != 1 && y != 1) fr_faulted(ctx, FR_FAULT_BROADCAST);
        data[result.size - back] = x == 1 ? y : x;
    }
    return result;
}

fr_status lay_out(fr_context *ctx, const char *name, fr_tensor *result, fr_dtype dtype, fr_ints sizes,
                  fr_layout layout, fr_ints strides) {
    char shown[256];
    if (fr_dtype_size(dtype) == 0) return fr_fail(ctx, "%s has no dtype", name);
    if (sizes.size < 0 || sizes.size > FR_MAX_RANK)
        return fr_fail(ctx, "%s would have rank %lld; the limit is %d", name, (long long)sizes.size,
                       FR_MAX_RANK);
    bool strided = layout == FR_STRIDED;
    if (strided && strides.size != sizes.size)
        return fr_fail(ctx, "%s needs %lld strides, got %s", name, (long long)sizes.size,
                       show_ints(shown, sizeof shown, strides));
    for (int64_t d = 0; d < sizes.size; d++)
        if (sizes.data[d] < 0 && !fr_unknown(ctx, sizes.data[d]))
            return fr_fail(ctx, "%s would have a negative size: %s", name,
                           show_ints(shown, sizeof shown, sizes));
    if (ctx->tracing && (fr_contains(sizes, FR_UNKNOWN) || fr_contains(strides, FR_UNKNOWN))) return FR_OK;

    int64_t *own = take(context_of(ctx), 2 * sizes.size, sizeof *own);
    if (!own) return FR_ERROR;
    for (int64_t d = 0; d < sizes.size; d++) {
        if (strided && strides.data[d] < 0)
            return fr_fail(ctx, "%s would have a negative stride: %s", name,
                           show_ints(shown, sizeof shown, strides));
        own[d] = sizes.data[d];
        own[sizes.size + d] = strided ? strides.data[d] : 0;
    }
    *result = (fr_tensor){.dtype = dtype,
                          .rank = (int32_t)sizes.size,
                          .sizes = own,
                          .strides = own + sizes.size,
                          .device = ctx->device};
    if ((!strided && !dense_strides(sizes, layout, own + sizes.size)) || span_bytes(result) < 0)
        return fr_fail(ctx, "%s would be too large: %s", name, show_ints(shown, sizeof shown, sizes));
    if (strided && overlaps_itself(result)) {
        char steps[256];
        return fr_fail(ctx, "%s would overlap itself: sizes %s, strides %s", name,
                       show_ints(shown, sizeof shown, sizes), show_ints(steps, sizeof steps, strides));
    }
    return FR_OK;
}

static fr_status describe(fr_context *ctx, const char *name, fr_tensor *result, fr_dtype dtype, fr_ints sizes,
                          fr_layout layout, fr_ints strides) {
    if (ctx->fault == FR_FAULT_MEMORY) return FR_ERROR;
    if (lay_out(ctx, name, result, dtype, sizes, layout, strides) == FR_OK) return FR_OK;
    return fr_classify(ctx, FR_FAILURE_PATTERN, name);
}

/* The fake kernels use the same rule: see `like` in the Python module that generated code imports. */
static fr_layout layout_like(const fr_tensor *t) {
    for (int d = 0; d < t->rank; d++)
        if (t->sizes[d] == FR_UNKNOWN || t->strides[d] == FR_UNKNOWN) return FR_CONTIGUOUS;
    return !fr_is_contiguous(t) && has_layout(t, FR_CHANNELS_LAST) ? FR_CHANNELS_LAST : FR_CONTIGUOUS;
}

static fr_tensor *new_list(fr_context *ctx, const char *name, int64_t count, fr_tensors *list) {
    enum { MOST_TENSORS = 1 << 20 };
    if (fr_unknown(ctx, count)) count = 0;
    if (count < 0 || count > MOST_TENSORS) {
        fr_fail(ctx, "%s must have from 0 to %d tensors, but would have %lld", name, MOST_TENSORS,
                (long long)count);
        fr_classify(ctx, FR_FAILURE_PATTERN, name);
        return NULL;
    }
    fr_tensor *items = take(context_of(ctx), count, sizeof *items);
    if (items) *list = (fr_tensors){memset(items, 0, (size_t)count * sizeof *items), count};
    return items;
}

const fr_contract_services contract_services = {
    .refuse = refuse,
    .settle = settle,
    .mismatch = mismatch,
    .match_choice = match_choice,
    .match_run = match_run,
    .match_broadcast = match_broadcast,
    .each = each,
    .join = join,
    .broadcast = broadcast,
    .promote = promote_tensors,
    .view = request_view,
    .describe = describe,
    .layout_like = layout_like,
    .elements = integer_elements,
    .reals = real_elements,
    .part = take_part,
    .new_list = new_list,
};

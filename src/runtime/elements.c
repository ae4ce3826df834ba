/* Gives a clause the elements of a tensor, or of a part of one. */
#include "context.h"
#include "geometry.h"
#include "text.h"

static fr_status refuse_subscript(fr_context *ctx, const char *source, const char *problem,
                                  const fr_tensor *t) {
    char got[256];
    ctx->fault = 0;
    fr_fail(ctx, "%s %s %s", source, problem, show_tensor(got, sizeof got, t));
    return fr_classify(ctx, FR_FAILURE_CLAUSE, source);
}

fr_status take_part(fr_context *ctx, const char *source, fr_tensor *t, const fr_subscript *subscripts,
                    int count) {
    int named = 0;
    for (int i = 0; i < count; i++) named += subscripts[i].kind != FR_SUBSCRIPT_ELLIPSIS;
    if (ctx->fault) return refuse_subscript(ctx, source, "has an index that cannot be computed, for", t);
    if (named > t->rank) return refuse_subscript(ctx, source, "has too many indices for", t);
    int64_t *sizes = take(context_of(ctx), 2 * (int64_t)t->rank, sizeof *sizes), offset = 0;
    if (!sizes) return FR_ERROR;
    int64_t *strides = sizes + t->rank;
    int rank = 0, passed = t->rank - named;
    for (int d = 0, i = 0; d < t->rank; d++) {
        if (i < count && subscripts[i].kind == FR_SUBSCRIPT_ELLIPSIS && passed-- == 0) i++;
        const fr_subscript s = i < count && subscripts[i].kind != FR_SUBSCRIPT_ELLIPSIS
                                   ? subscripts[i++]
                                   : (fr_subscript){FR_SUBSCRIPT_SLICE, 0, INT64_MAX};
        const int64_t size = t->sizes[d], end = s.end < 0 ? s.end + size : fr_min(s.end, size);
        int64_t begin = s.begin < 0 ? s.begin + size : s.begin;
        if (s.kind == FR_SUBSCRIPT_SLICE) {
            begin = fr_min(fr_max(begin, 0), size);
            sizes[rank] = end > begin ? end - begin : 0;
            strides[rank++] = t->strides[d];
        } else if (begin < 0 || begin >= size) {
            return refuse_subscript(ctx, source, "is out of range for", t);
        }
        if (begin < size && fr_numel(t)) offset += begin * t->strides[d];
    }
    if (t->data) t->data = fr_at(t, offset);
    t->rank = rank, t->sizes = sizes, t->strides = strides;
    return FR_OK;
}

/* As contiguous `dtype`. The tensor must have the sizes of `like`. */
static const void *elements_as(fr_context *ctx, const char *name, const fr_tensor *t, const fr_tensor *like,
                               fr_dtype dtype) {
    char got[256], wanted[256];
    if ((dtype == FR_INT64 && t->dtype >= FR_UINT64) || !same_ints(fr_shape(t), fr_shape(like))) {
        fr_fail(ctx, "%s must be %s tensor of sizes %s, got %s", name, dtype == FR_INT64 ? "an integer" : "a",
                show_ints(wanted, sizeof wanted, fr_shape(like)), show_tensor(got, sizeof got, t));
        return NULL;
    }
    fr_tensor readable = *t;
    const char *reader = "a clause on its elements; with `element_check: NoCheck` the kernel guards them";
    if (copy_to_host(context_of(ctx), name, reader, FR_CONTIGUOUS, &readable) != FR_OK) return NULL;
    t = &readable;
    if (!t->data) {
        fr_fail(ctx, "%s has no data", name);
        return NULL;
    }
    if (t->dtype == dtype && fr_is_contiguous(t)) return t->data;
    int64_t strides[FR_MAX_RANK];
    dense_strides(fr_shape(t), FR_CONTIGUOUS, strides);
    fr_tensor wide = {fr_scratch(ctx, fr_numel(t), 8), dtype, t->rank, t->sizes, strides, t->device, NULL};
    return wide.data && copy_tensor(ctx, &wide, t) == FR_OK ? wide.data : NULL;
}

const int64_t *integer_elements(fr_context *ctx, const char *name, const fr_tensor *t,
                                const fr_tensor *like) {
    return elements_as(ctx, name, t, like, FR_INT64);
}

const double *real_elements(fr_context *ctx, const char *name, const fr_tensor *t, const fr_tensor *like) {
    return elements_as(ctx, name, t, like, FR_FLOAT64);
}

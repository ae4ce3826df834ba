/* What generated glue is written in. Kernel authors need none of it. */
#ifndef FERRULE_GLUE_H
#define FERRULE_GLUE_H

#include <ferrule/library.h>

/* While tracing, a size or integer that has no value yet. A check that depends on one passes. */
#define FR_UNKNOWN INT64_MIN

/* Arithmetic never traps: it leaves one of these in ctx->fault, and the statement around it refuses. */
typedef enum fr_fault {
    FR_FAULT_OVERFLOW = 1,
    FR_FAULT_DIVISION = 2,
    FR_FAULT_INDEX = 3,
    FR_FAULT_LENGTHS = 4,
    FR_FAULT_BROADCAST = 5,
    FR_FAULT_PROMOTION = 6,
    FR_FAULT_MEMORY = 7,
    FR_FAULT_ABSENT = 8 /* not an error: the statement needed an absent optional, and is skipped */
} fr_fault;

typedef enum fr_operator {
    FR_ADD = 0,
    FR_SUB = 1,
    FR_MUL = 2,
    FR_FLOOR_DIV = 3,
    FR_MOD = 4,
    FR_CDIV = 5,
    FR_MIN = 6,
    FR_MAX = 7,
    FR_EQ = 8,
    FR_NE = 9,
    FR_LT = 10,
    FR_LE = 11,
    FR_GT = 12,
    FR_GE = 13
} fr_operator;

/* A value that a message quotes. A list of them ends with a NULL name. */
typedef struct fr_named {
    const char *name;
    const char *type; /* as in fr_param; a tensor stands for its shape */
    const void *value;
} fr_named;

/* Since version 2. If the first value has this type, its name is the author's message for the clause. */
enum { FR_NAMED_MESSAGE = 'm' };

/* One tensor being held against its pattern. */
typedef struct fr_match {
    fr_context *ctx;
    const char *name;
    int64_t element; /* its place in a Tensor[], or -1 */
    const char *pattern;
    const fr_tensor *tensor;
} fr_match;

/* How the kernel is to see an argument. A list with NULL data is a step left out. */
typedef struct fr_view {
    fr_ints reshaped;
    fr_ints expanded;
    fr_dtype dtype;
    bool materialise; /* the layout applies after expanding, not before */
} fr_view;

/* One item between the brackets of `t[0, 1:, ...]`. */
typedef struct fr_subscript {
    enum { FR_SUBSCRIPT_INDEX, FR_SUBSCRIPT_SLICE, FR_SUBSCRIPT_ELLIPSIS } kind;
    int64_t begin, end;
} fr_subscript;

typedef struct fr_contract_services {
    fr_status (*refuse)(fr_context *ctx, const char *clause, const fr_named *values);
    fr_status (*settle)(fr_context *ctx, const char *clause, const char *type, void *value,
                        const fr_named *values);
    fr_status (*mismatch)(const fr_match *m, const char *format, va_list values);
    fr_status (*match_choice)(const fr_match *m, const char *name, const fr_dtype *choices);
    fr_status (*match_run)(const fr_match *m, int64_t first, int64_t count, fr_ints expected,
                           const char *name);
    fr_status (*match_broadcast)(const fr_match *m, fr_ints shape);
    fr_ints (*each)(fr_context *ctx, fr_operator operation, fr_ints a, fr_ints b, int scalars);
    fr_ints (*join)(fr_context *ctx, const fr_ints *parts, int count);
    fr_ints (*broadcast)(fr_context *ctx, fr_ints a, fr_ints b);
    fr_dtype (*promote)(fr_context *ctx, const fr_tensor *tensors, int count);
    fr_status (*view)(fr_context *ctx, const fr_tensor *argument, const fr_view *view);
    fr_status (*describe)(fr_context *ctx, const char *name, fr_tensor *result, fr_dtype dtype, fr_ints sizes,
                          fr_layout layout, fr_ints strides);
    fr_layout (*layout_like)(const fr_tensor *t);
    const int64_t *(*elements)(fr_context *ctx, const char *name, const fr_tensor *t, const fr_tensor *like);
    /* Since version 2. */
    const double *(*reals)(fr_context *ctx, const char *name, const fr_tensor *t, const fr_tensor *like);
    fr_status (*part)(fr_context *ctx, const char *text, fr_tensor *t, const fr_subscript *subscripts,
                      int count);
    fr_tensor *(*new_list)(fr_context *ctx, const char *name, int64_t count, fr_tensors *list);
} fr_contract_services;

#define FR_CONTRACT (ctx->services->contract)
#define FR_NO_INTS ((fr_ints){NULL, 0})
#define FR_END                                                                                               \
    { NULL, NULL, NULL }

/* Statements. The trailing arguments are the fr_named values that a failure quotes. */

#define FR_REQUIRE(condition, clause, ...)                                                                   \
    do {                                                                                                     \
        if (!(condition) || ctx->fault) FR_TRY(FR_CONTRACT->refuse(ctx, clause, (fr_named[]){__VA_ARGS__})); \
    } while (0)

#define FR_LET(target, type, value, clause, ...)                                                             \
    FR_LET_MAYBE(target, (bool){0}, type, value, clause, __VA_ARGS__)

#define FR_LET_MAYBE(target, present, type, value, clause, ...)                                              \
    do {                                                                                                     \
        (target) = (value);                                                                                  \
        (present) = ctx->fault != FR_FAULT_ABSENT;                                                           \
        if (ctx->fault || ctx->tracing)                                                                      \
            FR_TRY(FR_CONTRACT->settle(ctx, clause, type, &(target), (fr_named[]){__VA_ARGS__}));            \
    } while (0)

/* Expressions. */

static inline int64_t fr_faulted(fr_context *ctx, fr_fault fault) {
    if (!ctx->fault) ctx->fault = (uint8_t)fault;
    return 0;
}

/* Absence outranks the other faults, since C evaluates operands in any order. */
static inline void fr_need(fr_context *ctx, bool present) {
    if (!present && ctx->fault != FR_FAULT_MEMORY) ctx->fault = FR_FAULT_ABSENT;
}

#define FR_NEEDS(present, value) (fr_need(ctx, present), (value))

static inline int64_t fr_add(fr_context *ctx, int64_t a, int64_t b) {
    return __builtin_add_overflow(a, b, &a) ? fr_faulted(ctx, FR_FAULT_OVERFLOW) : a;
}

static inline int64_t fr_sub(fr_context *ctx, int64_t a, int64_t b) {
    return __builtin_sub_overflow(a, b, &a) ? fr_faulted(ctx, FR_FAULT_OVERFLOW) : a;
}

static inline int64_t fr_mul(fr_context *ctx, int64_t a, int64_t b) {
    return __builtin_mul_overflow(a, b, &a) ? fr_faulted(ctx, FR_FAULT_OVERFLOW) : a;
}

/* Division floors, as in Python; C's truncates. */
static inline int64_t fr_floor_div(fr_context *ctx, int64_t a, int64_t b) {
    if (b == 0) return fr_faulted(ctx, FR_FAULT_DIVISION);
    if (b == -1) return fr_sub(ctx, 0, a);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t fr_mod(fr_context *ctx, int64_t a, int64_t b) {
    if (b == 0) return fr_faulted(ctx, FR_FAULT_DIVISION);
    int64_t rest = b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline int64_t fr_cdiv(fr_context *ctx, int64_t a, int64_t b) {
    return fr_floor_div(ctx, a, b) + (fr_mod(ctx, a, b) != 0);
}

static inline bool fr_is_pow2(int64_t a) { return a > 0 && (a & (a - 1)) == 0; }

static inline int64_t fr_index(fr_context *ctx, fr_ints list, int64_t index) {
    if (index < -list.size || index >= list.size) return fr_faulted(ctx, FR_FAULT_INDEX);
    return list.data[index < 0 ? index + list.size : index];
}

static inline fr_ints fr_sublist(fr_ints list, int64_t begin, int64_t end) {
    begin = begin < 0 ? fr_max(begin + list.size, 0) : fr_min(begin, list.size);
    end = end < 0 ? end + list.size : fr_min(end, list.size);
    return begin < end ? (fr_ints){list.data + begin, end - begin} : (fr_ints){list.data, 0};
}

static inline int64_t fr_prod(fr_context *ctx, fr_ints list) {
    int64_t product = 1;
    for (int64_t i = 0; i < list.size; i++) product = fr_mul(ctx, product, list.data[i]);
    return product;
}

static inline int64_t fr_sum(fr_context *ctx, fr_ints list) {
    int64_t sum = 0;
    for (int64_t i = 0; i < list.size; i++) sum = fr_add(ctx, sum, list.data[i]);
    return sum;
}

static inline fr_status fr_sum_elements(fr_context *ctx, const char *name, const fr_tensor *t, int64_t *sum) {
    const int64_t *each = ctx->services->contract->elements(ctx, name, t, t);
    if (!each) return FR_ERROR;
    for (int64_t i = 0, count = fr_numel(t); i < count; i++)
        if (__builtin_add_overflow(*sum, each[i], sum) || *sum == FR_UNKNOWN)
            return fr_fail(ctx, "%s overflows 64 bits", name);
    return FR_OK;
}

static inline int64_t fr_extreme(fr_context *ctx, fr_operator which, fr_ints list) {
    int64_t best = fr_index(ctx, list, 0);
    for (int64_t i = 1; i < list.size; i++) best = (which == FR_MIN ? fr_min : fr_max)(best, list.data[i]);
    return best;
}

static inline bool fr_all(fr_ints truths) {
    for (int64_t i = 0; i < truths.size; i++)
        if (!truths.data[i]) return false;
    return true;
}

static inline bool fr_contains(fr_ints list, int64_t value) {
    for (int64_t i = 0; i < list.size; i++)
        if (list.data[i] == value) return true;
    return false;
}

static inline bool fr_same_text(const char *a, const char *b) {
    return a && b && __builtin_strcmp(a, b) == 0;
}

/* Element by element. Bit 0 of `scalars` says that a is one number for every element, and bit 1 that b is. */
static inline fr_ints fr_each(fr_context *ctx, fr_operator operation, fr_ints a, fr_ints b, int scalars) {
    return FR_CONTRACT->each(ctx, operation, a, b, scalars);
}

/* The lists end to end, in memory that lasts for the call. */
#define FR_CONCAT(count, ...) FR_CONTRACT->join(ctx, (const fr_ints[]){__VA_ARGS__}, count)

static inline fr_ints fr_slice(const fr_tensor *t, int64_t first, int64_t count) {
    return (fr_ints){count ? t->sizes + first : t->sizes, count};
}

/* Patterns. */

FR_PRINTF(2, 3) static inline fr_status fr_mismatch(const fr_match *m, const char *format, ...) {
    va_list values;
    va_start(values, format);
    m->ctx->services->contract->mismatch(m, format, values);
    va_end(values);
    return FR_ERROR;
}

static inline bool fr_unknown(const fr_context *ctx, int64_t value) {
    return ctx->tracing && value == FR_UNKNOWN;
}

static inline fr_status fr_match_dtype(const fr_match *m, fr_dtype dtype) {
    return m->tensor->dtype == dtype ? FR_OK : fr_mismatch(m, "dtype %s", fr_dtype_name(dtype));
}

static inline fr_status fr_match_rank(const fr_match *m, int64_t rank) {
    return m->tensor->rank == rank ? FR_OK : fr_mismatch(m, "rank %lld", (long long)rank);
}

static inline fr_status fr_match_least_rank(const fr_match *m, int64_t rank) {
    return m->tensor->rank >= rank ? FR_OK : fr_mismatch(m, "rank %lld or more", (long long)rank);
}

static inline fr_status fr_match_size(const fr_match *m, int64_t dim, int64_t size, bool or_one,
                                      const char *name) {
    int64_t got = m->tensor->sizes[dim];
    if (got == size || (or_one && got == 1 && size >= 0) || fr_unknown(m->ctx, got) ||
        fr_unknown(m->ctx, size))
        return FR_OK;
    return fr_mismatch(m, "size %lld%s in dimension %lld (%s)", (long long)size,
                       or_one && size >= 0 ? " or 1" : "", (long long)dim, name);
}

/* Binds `quotient` so that quotient * factor is the size. */
static inline fr_status fr_match_factor(const fr_match *m, int64_t dim, int64_t factor, int64_t *quotient,
                                        const char *name) {
    int64_t got = m->tensor->sizes[dim];
    *quotient = FR_UNKNOWN;
    if (fr_unknown(m->ctx, got) || fr_unknown(m->ctx, factor)) return FR_OK;
    if (factor <= 0) return fr_mismatch(m, "a positive factor in %s, not %lld", name, (long long)factor);
    if (got % factor)
        return fr_mismatch(m, "a multiple of %lld in dimension %lld (%s)", (long long)factor, (long long)dim,
                           name);
    *quotient = got / factor;
    return FR_OK;
}

/* The same, so that quotient * factor + offset is the size. */
static inline fr_status fr_match_offset(const fr_match *m, int64_t dim, int64_t factor, int64_t offset,
                                        int64_t *quotient, const char *name) {
    int64_t got = m->tensor->sizes[dim], rest;
    *quotient = FR_UNKNOWN;
    if (fr_unknown(m->ctx, got) || fr_unknown(m->ctx, factor)) return FR_OK;
    if (factor <= 0) return fr_mismatch(m, "a positive factor in %s, not %lld", name, (long long)factor);
    if (__builtin_sub_overflow(got, offset, &rest) || rest < 0 || rest % factor)
        return fr_mismatch(m, "a size of the form %s in dimension %lld", name, (long long)dim);
    *quotient = rest / factor;
    return FR_OK;
}

/* Wraps a negative `axis`. */
static inline fr_status fr_match_axis(const fr_match *m, int64_t *axis, const char *name) {
    int64_t rank = m->tensor->rank, wrapped = *axis < 0 ? *axis + rank : *axis;
    if (wrapped < 0 || wrapped >= rank)
        return fr_mismatch(m, "a dimension numbered %s = %lld", name, (long long)*axis);
    *axis = wrapped;
    return FR_OK;
}

/* Devices. */

static inline fr_backend fr_backend_of(fr_device device) {
    switch (device.type) {
    case FR_DEVICE_CPU: return FR_BACKEND_CPU;
    case FR_DEVICE_CUDA: return FR_BACKEND_CUDA;
    case FR_DEVICE_PRIVATE_USE1: return FR_BACKEND_PRIVATE_USE1;
    default: return FR_BACKEND_COMPOSITE;
    }
}

/* A library has its own copy of the CUDA runtime, so nobody else would see that a launch had failed. */
#define FR_LAUNCH_CHECK                                                                                      \
    int cudaGetLastError(void);                                                                              \
    const char *cudaGetErrorName(int error), *cudaGetErrorString(int error);                                 \
    static inline fr_status fr_launched(fr_context *ctx, fr_kernel kernel, const void *args) {               \
        if (ctx->device.type == FR_DEVICE_CUDA) (void)cudaGetLastError();                                    \
        fr_status status = kernel(ctx, args);                                                                \
        int error = ctx->device.type == FR_DEVICE_CUDA ? cudaGetLastError() : 0;                             \
        return error                                                                                         \
                   ? fr_fail(ctx, "CUDA reports %s: %s", cudaGetErrorName(error), cudaGetErrorString(error)) \
                   : status;                                                                                 \
    }

/* Tier selection. A kernel may be defined in a plain or in a tiered source. Each tier's name has a weak
 * definition that forwards to the plain name; a tiered source replaces it, and the linker drops it.
 * Each dtype of a typed source has a name in the same way. */

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define FR_FALLBACK(name, kernel, args_type)                                                                 \
    __attribute__((visibility("hidden"))) fr_status name(fr_context *ctx, args_type *a);                     \
    __attribute__((weak)) fr_status name(fr_context *ctx, args_type *a) { return kernel(ctx, a); }
/* NOLINTEND(bugprone-macro-parentheses) */

#define FR_TIER_FALLBACK(constant, suffix, flags, kernel)                                                    \
    FR_FALLBACK(kernel##_##suffix, kernel, kernel##_fr_args)

/* The last that fits, since a later runtime may name a tier that this library has never heard of. */
#define FR_TIER_CASE(constant, suffix, flags, kernel)                                                        \
    if ((int)ctx->tier >= (constant)) best = kernel##_##suffix;

#define FR_TIERED_KERNEL(kernel, args_type)                                                                  \
    typedef args_type kernel##_fr_args;                                                                      \
    FR_TIERS(FR_TIER_FALLBACK, kernel)                                                                       \
    static fr_status kernel##_fr_select(fr_context *ctx, kernel##_fr_args *args) {                           \
        fr_status (*best)(fr_context *, kernel##_fr_args *) = kernel##_portable;                             \
        FR_TIERS(FR_TIER_CASE, kernel)                                                                       \
        return best(ctx, args);                                                                              \
    }

#endif

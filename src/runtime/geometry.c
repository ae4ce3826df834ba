#include "geometry.h"

bool same_ints(fr_ints a, fr_ints b) {
    if (a.size != b.size) return false;
    for (int64_t i = 0; i < a.size; i++)
        if (a.data[i] != b.data[i]) return false;
    return true;
}

static bool is_empty(fr_ints sizes) {
    for (int64_t d = 0; d < sizes.size; d++)
        if (sizes.data[d] == 0) return true;
    return false;
}

bool same_strides(const fr_tensor *a, const fr_tensor *b) {
    for (int d = 0; d < a->rank; d++)
        if (a->sizes[d] != 1 && a->strides[d] != b->strides[d]) return is_empty(fr_shape(a));
    return true;
}

int64_t span_bytes(const fr_tensor *t) {
    if (is_empty(fr_shape(t))) return 0;
    int64_t span = 1, count = 1, reach;
    for (int d = 0; d < t->rank; d++)
        if (__builtin_mul_overflow(count, t->sizes[d], &count) ||
            __builtin_mul_overflow(t->sizes[d] - 1, t->strides[d], &reach) ||
            __builtin_add_overflow(span, reach, &span))
            return -1;
    /* The margin keeps sums of two spans in range. */
    return __builtin_mul_overflow(span, fr_dtype_size(t->dtype), &span) || span > INT64_MAX / 8 ? -1 : span;
}

/* Channels are the third dimension from the end, or the second of five. */
static int64_t channel_dimension(int64_t rank) { return rank == 3 ? 0 : rank == 4 || rank == 5 ? 1 : -1; }

bool dense_strides(fr_ints sizes, fr_layout layout, int64_t *strides) {
    int64_t channel = layout == FR_CHANNELS_LAST ? channel_dimension(sizes.size) : -1, step = 1;
    bool fits = true;
    if (channel >= 0) {
        strides[channel] = 1;
        step = fr_max(sizes.data[channel], 1);
    }
    for (int64_t d = sizes.size - 1; d >= 0; d--) {
        if (d == channel) continue;
        strides[d] = step;
        fits &= !__builtin_mul_overflow(step, fr_max(sizes.data[d], 1), &step);
    }
    return fits;
}

bool has_layout(const fr_tensor *t, fr_layout layout) {
    if (layout == FR_STRIDED) return true;
    if (layout == FR_CONTIGUOUS) return fr_is_contiguous(t);
    if (layout == FR_DENSE_LAST)
        return t->rank == 0 || t->strides[t->rank - 1] == 1 || t->sizes[t->rank - 1] == 1 ||
               is_empty(fr_shape(t));
    int64_t strides[FR_MAX_RANK];
    dense_strides(fr_shape(t), layout, strides);
    return same_strides(t, &(fr_tensor){.strides = strides});
}

bool reshape_strides(const fr_tensor *t, fr_ints sizes, int64_t *strides) {
    if (is_empty(sizes)) return dense_strides(sizes, FR_CONTIGUOUS, strides);
    /* From the right, new dimensions eat into a run of evenly spaced elements, which old ones extend. */
    int64_t left = 1, step = 1;
    int old = t->rank - 1;
    for (int64_t d = sizes.size - 1; d >= 0; d--) {
        for (; left % sizes.data[d] != 0; old--) {
            if (old < 0) return false;
            if (t->sizes[old] == 1) continue;
            if (left == 1) step = t->strides[old];
            if (t->strides[old] != step * left) return false;
            left *= t->sizes[old];
        }
        strides[d] = step;
        step *= sizes.data[d];
        left /= sizes.data[d];
    }
    return true;
}

void expand_strides(const fr_tensor *t, fr_ints sizes, int64_t *strides) {
    for (int64_t d = 0; d < sizes.size; d++) {
        int64_t old = d - (sizes.size - t->rank);
        strides[d] = old >= 0 && t->sizes[old] == sizes.data[d] ? t->strides[old] : 0;
    }
}

void give_address(fr_tensor *t) {
    static _Alignas(64) char nowhere[64];
    if (!t->data && fr_present(t) && is_empty(fr_shape(t))) t->data = nowhere;
}

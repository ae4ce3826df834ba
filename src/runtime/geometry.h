/* Facts about sizes and strides. Nothing here reads data or allocates. */
#ifndef FERRULE_RUNTIME_GEOMETRY_H
#define FERRULE_RUNTIME_GEOMETRY_H

#include <ferrule/library.h>

bool same_ints(fr_ints a, fr_ints b);

/* Whether two tensors of equal sizes step through memory alike. */
bool same_strides(const fr_tensor *a, const fr_tensor *b);

/* From the first byte to just past the last, or -1 if that or the element count overflows. */
int64_t span_bytes(const fr_tensor *t);

/* Only FR_CHANNELS_LAST differs from contiguous. Returns false if a stride overflows. */
bool dense_strides(fr_ints sizes, fr_layout layout, int64_t *strides);

bool has_layout(const fr_tensor *t, fr_layout layout);

/* Finds the strides that show `t` with `sizes`, of the same element count, or returns false. */
bool reshape_strides(const fr_tensor *t, fr_ints sizes, int64_t *strides);

void expand_strides(const fr_tensor *t, fr_ints sizes, int64_t *strides);

/* Points an empty tensor somewhere, so that NULL data always means an absent tensor. */
void give_address(fr_tensor *t);

/* overlap.c. Exact, except that a search too long for a call's budget answers true. */
bool overlaps_itself(const fr_tensor *t);
bool overlap(const fr_tensor *a, const fr_tensor *b);

int64_t common_divisor(int64_t a, int64_t b);

#endif

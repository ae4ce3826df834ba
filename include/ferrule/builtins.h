/* The built-in operators, for kernels and their tasks: ferrule_matmul_call(ctx, &a, &b, &product).
 * The runtime finds each by its name, so the library links nothing. */
#ifndef FERRULE_BUILTINS_H
#define FERRULE_BUILTINS_H

#define FR_CALLS_BY_NAME
#include "ferrule_calls.h"
#undef FR_CALLS_BY_NAME

/* t[index], as a view that borrows t's sizes and strides. */
static inline fr_tensor fr_subtensor(const fr_tensor *t, int64_t index) {
    fr_tensor part = *t;
    part.data = fr_at(t, index * t->strides[0]);
    part.rank--, part.sizes++, part.strides++;
    return part;
}

#endif

/* A call whose contract has been checked and whose plan has been made, to be run on any data. */
#ifndef FERRULE_RUNTIME_BINDING_H
#define FERRULE_RUNTIME_BINDING_H

#include "frame.h"

typedef struct binding {
    const fr_op *op; /* NULL if the call must take the whole path */
    arena memory;
    fr_tier tier;
    fr_value *in;
    char *args;
    operand *operands;
    int64_t operand_count;
} binding;

/* No tensor needs data, and none that is written may overlap another. The binding points into `in`'s sizes,
 * strides and texts. Only a call that copies nothing, and whose results fit their places, is bound. */
fr_status bind_call(fr_context *ctx, binding *b, const fr_op *op, const fr_value *in,
                    const fr_tensor *places);

static inline fr_tensor *bound_result(const binding *b, int index) {
    return (fr_tensor *)(b->args + b->op->results[index].offset);
}

/* Once each operand and result has its data. It checks elements, and runs no hooks. */
fr_status run_bound(fr_context *ctx, const binding *b);

void unbind(binding *b);

#endif

/* The commonest epilogues, which a kernel applies as it stores its sums: x0 * scale + shift + residual, then
 * a clamp. Each part may be missing. The bits are those that the interpreter gives. */
#ifndef FERRULE_FORMULA_AFFINE_H
#define FERRULE_FORMULA_AFFINE_H

#include "formula.h"

#include <ferrule/vec.h>
#include <math.h>

typedef struct affine {
    const fr_tensor *scale, *shift, *residual; /* each may be NULL */
    bool clamps;
    float low, high;
} affine;

/* If `*at` is this operation of a value and one of the tensors, steps to the value and gives the tensor. */
static inline const fr_tensor *peel_tensor(const bytecode *f, int *at, operation wanted, fr_tensors among,
                                           int64_t first_input) {
    const instruction *own = &f->code[*at];
    for (int side = 0; own->operation == wanted && side < 2; side++) {
        const instruction *other = &f->code[own->operands[side]];
        const int64_t index = other->operands[0] - first_input;
        if (other->operation != OP_INPUT || index < 0 || index >= among.size) continue;
        *at = own->operands[!side];
        return &among.data[index];
    }
    return NULL;
}

static inline float peel_bound(const bytecode *f, int *at, operation wanted, float otherwise) {
    const instruction *own = &f->code[*at];
    if (own->operation != wanted) return otherwise;
    const instruction *bound = &f->code[own->operands[1]];
    if (bound->operation != OP_NUMBER || isnan(bound->number)) return otherwise;
    *at = own->operands[0];
    return bound->number;
}

/* The formula's inputs are x0, the vectors and the residuals. */
static inline bool find_affine(const bytecode *f, fr_tensors vectors, fr_tensors residuals, affine *found) {
    int at = f->result;
    affine own = {.high = peel_bound(f, &at, OP_MINIMUM, INFINITY)};
    if (f->code[at].operation == OP_RELU)
        at = f->code[at].operands[0];
    else
        own.low = peel_bound(f, &at, OP_MAXIMUM, -INFINITY);
    own.clamps = at != f->result;
    own.residual = peel_tensor(f, &at, OP_ADD, residuals, 1 + vectors.size);
    own.shift = peel_tensor(f, &at, OP_ADD, vectors, 1);
    own.scale = peel_tensor(f, &at, OP_MUL, vectors, 1);
    if (f->code[at].operation != OP_INPUT || f->code[at].operands[0] != 0) return false;
    *found = own;
    return true;
}

/* With no vector, it is what changes no bit. */
FR_INLINE fr_vf load_or(const fr_tensor *vector, int64_t first, int64_t count, float otherwise) {
    return vector && vector->data ? fr_vload_some(vector->data, first, vector->dtype, count)
                                  : fr_vsplat(otherwise);
}

FR_INLINE fr_vf clamped(fr_vf v, fr_vf low, fr_vf high) { return fr_vmin(high, fr_vmax(low, v)); }

#endif

#ifndef FERRULE_LINEAR_NORM_H
#define FERRULE_LINEAR_NORM_H

#include "../common/floats.h"

#include <ferrule/tier.h>

#define normalize_row FR_TIERED(normalize_row)

/* RMS normalisation of one row, in place if `to` is `from`. */
void normalize_row(const void *from, fr_dtype from_dtype, const fr_tensor *weight, float eps, void *to,
                   fr_dtype to_dtype);

#endif

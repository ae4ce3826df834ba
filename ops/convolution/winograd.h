/* Winograd's F(2x2, 3x3): 16 products make a square of four pixels, where windows need 36. */
#ifndef FERRULE_CONVOLUTION_WINOGRAD_H
#define FERRULE_CONVOLUTION_WINOGRAD_H

#include "../linear/projection.h"

#define suits_winograd FR_TIERED(suits_winograd)
#define run_winograd FR_TIERED(run_winograd)

/* It does not depend on the number of images, so neither do an image's bits. */
bool suits_winograd(const projection *p, fr_dtype x);

/* For a projection that has been started. Its differences turn an infinity into NaN, so the result counts
 * only if every sum was finite. */
fr_status run_winograd(fr_context *ctx, const projection *p, int64_t images, const float *x, rows residual,
                       rows out, bool *is_finite);

#endif

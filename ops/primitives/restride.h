#ifndef FERRULE_OPS_RESTRIDE_H
#define FERRULE_OPS_RESTRIDE_H

#include <ferrule/kernel.h>

/* fr_copy between tensors of one dtype, with a vectorised path for transposes. */
#define restride FR_TIERED(restride)
fr_status restride(fr_context *ctx, const fr_tensor *to, const fr_tensor *from);

#endif

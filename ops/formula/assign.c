#include "ferrule.h"

fr_status assign_cpu(fr_context *ctx, const ferrule_assign__args *a) { return fr_copy(ctx, &a->out, &a->x); }

#include "ferrule.h"

fr_status lookup_seed_cpu(fr_context *ctx, const ferrule_lookup_seed_args *a) {
    (void)ctx;
    int64_t index = a->index < 0 ? a->index + a->N : a->index;
    *(int64_t *)a->out.data = fr_index_at(&a->seeds, index * a->seeds.strides[0]);
    return FR_OK;
}

#include "ferrule.h"

#include <ferrule/half.h>
#include <math.h>
#include <string.h>

enum { MOST_CHOSEN = 256 };

static bool outranks(float a, float b) { return a > b || (isnan(a) && !isnan(b)); }

/* By insertion, since k is small and few elements pass the last of those kept. */
static void choose(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_top_k_args *a = data;
    const int64_t size = fr_dtype_size(a->T);
    for (int64_t row = begin; row < end; row++) {
        const char *x = fr_at(&a->x, fr_offset(&a->x, a->x.rank - 1, row));
        int64_t *indices = (int64_t *)a->indices.data + row * a->k, kept = 0;
        float best[MOST_CHOSEN];
        for (int64_t i = 0; i < a->N; i++) {
            const float value = fr_load_float(x, i, a->T);
            int64_t at = kept;
            for (; at > 0 && outranks(value, best[at - 1]); at--)
                if (at < a->k) best[at] = best[at - 1], indices[at] = indices[at - 1];
            if (at < a->k) best[at] = value, indices[at] = i;
            kept += kept < a->k;
        }
        for (int64_t i = 0; i < kept; i++)
            memcpy(fr_at(&a->values, row * a->k + i), x + indices[i] * size, (size_t)size);
    }
}

fr_status top_k_cpu(fr_context *ctx, const ferrule_top_k_args *a) {
    if (a->k > 0) fr_parallel_for(ctx, fr_product(a->ellipsis), 4096 / a->N, choose, (void *)a);
    return FR_OK;
}

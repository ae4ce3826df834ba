#include "ferrule.h"

/* Written for the compiler to vectorise. An id is in a range if its unsigned distance from the start is below
 * the range's size, once the range is cut to the ids that the type can hold. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define MASK_IDS(name, type, largest)                                                                        \
    static void name(void *data, int64_t begin, int64_t end, int worker) {                                   \
        (void)worker;                                                                                        \
        const ferrule_get_masked_input_and_mask_args *a = data;                                              \
        const type *restrict ids = a->input.data;                                                            \
        type *restrict rows = a->masked_input.data;                                                          \
        uint8_t *restrict mask = a->mask.data;                                                               \
        const type start = (type)fr_min(a->org_vocab_start_index, largest),                                  \
                   size = (type)fr_min(a->org_vocab_end_index, largest) - start,                             \
                   added_start = (type)fr_min(a->added_vocab_start_index, largest),                          \
                   added_size = (type)fr_min(a->added_vocab_end_index, largest) - added_start,               \
                   added_row = (type)a->FirstAddedRow;                                                       \
        for (int64_t i = begin; i < end; i++) {                                                              \
            type original = ids[i] - start, added = ids[i] - added_start;                                    \
            type is_original = -(type)(original < size), is_added = -(type)(added < added_size);             \
            rows[i] = (original & is_original) | ((added + added_row) & is_added);                           \
            mask[i] = (uint8_t)((is_original | is_added) + 1);                                               \
        }                                                                                                    \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

MASK_IDS(mask_int32, uint32_t, INT64_C(1) << 31)
MASK_IDS(mask_int64, uint64_t, INT64_MAX)

fr_status get_masked_input_and_mask_cpu(fr_context *ctx, const ferrule_get_masked_input_and_mask_args *a) {
    fr_parallel_for(ctx, fr_numel(&a->input), 1 << 14, a->I == FR_INT32 ? mask_int32 : mask_int64, (void *)a);
    return FR_OK;
}

#include "ferrule.h"

#include "../common/device.cuh"

struct shard {
    int64_t start, end, added_start, added_end, added_row;
};

template <typename type, int N> struct alignas(sizeof(type) * N) several { type items[N]; };

/* The last thread takes what is left of a count that N does not divide, one id at a time. */
template <typename id, int N>
DEVICE void mask_ids(const shard &s, const id *ids, id *rows, bool *mask, int64_t first) {
    several<id, N> v = *(const several<id, N> *)(ids + first);
    several<bool, N> outside;
    UNROLL
    for (int i = 0; i < N; i++) {
        const int64_t token = v.items[i];
        const bool original = token >= s.start && token < s.end,
                   added = token >= s.added_start && token < s.added_end;
        v.items[i] = (id)(original ? token - s.start : added ? token - s.added_start + s.added_row : 0);
        outside.items[i] = !original && !added;
    }
    *(several<id, N> *)(rows + first) = v;
    *(several<bool, N> *)(mask + first) = outside;
}

template <typename id, int N>
static __global__ void mask_vocabulary(const shard s, const id *ids, id *rows, bool *mask, int64_t count) {
    int64_t first = thread_number() * N;
    if (first + N <= count) return mask_ids<id, N>(s, ids, rows, mask, first);
    for (; first < count; first++) mask_ids<id, 1>(s, ids, rows, mask, first);
}

template <typename id>
static fr_status launch(fr_context *ctx, const ferrule_get_masked_input_and_mask_args *a) {
    constexpr int N = 16 / sizeof(id);
    const int64_t count = fr_numel(&a->input);
    const bool wide =
        ((uintptr_t)a->input.data | (uintptr_t)a->masked_input.data | (uintptr_t)a->mask.data) % 16 == 0;
    const shard s = {a->org_vocab_start_index, a->org_vocab_end_index, a->added_vocab_start_index,
                     a->added_vocab_end_index, a->FirstAddedRow};
    return FR_LAUNCH(ctx, (wide ? mask_vocabulary<id, N> : mask_vocabulary<id, 1>),
                     blocks_for(count, THREADS * (wide ? N : 1)), THREADS, 0, s, (const id *)a->input.data,
                     (id *)a->masked_input.data, (bool *)a->mask.data, count);
}

fr_status get_masked_input_and_mask_cuda(fr_context *ctx, const ferrule_get_masked_input_and_mask_args *a) {
    if (fr_numel(&a->input) == 0) return FR_OK;
    return a->I == FR_INT32 ? launch<int32_t>(ctx, a) : launch<int64_t>(ctx, a);
}

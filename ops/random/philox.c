/* Inductor's CPU random streams. Element i has the Philox4x32-10 block with counter i to itself. */
#include "ferrule.h"

#include <ferrule/vec.h>

enum { ROUNDS = 10, BLOCK = 256, BLOCKS_PER_THREAD = 16, VECTORS = 2, STRIDE = VECTORS * FR_LANES };

/* Each 32-bit word has a 64-bit lane, whose upper half is ignored, so that no round needs a shuffle. */
typedef struct round_keys {
    fr_vwide first[ROUNDS], second[ROUNDS];
} round_keys;

static round_keys keys_for(const fr_tensor *seed) {
    round_keys keys;
    for (uint32_t round = 0; round < ROUNDS; round++) {
        keys.first[round] = (fr_vwide){0} + ((uint32_t)fr_index_at(seed, 0) + round * 0x9E3779B9u);
        keys.second[round] = (fr_vwide){0} + (uint32_t)(round * 0xBB67AE85u);
    }
    return keys;
}

FR_INLINE fr_vu join_halves(fr_vwide even, fr_vwide odd) { return (fr_vu)((even & UINT32_MAX) | odd << 32); }

/* The first two words for STRIDE elements from `index`. A round is a chain, so several go side by side. */
FR_INLINE void philox(const round_keys *keys, int64_t index, fr_vu first[VECTORS], fr_vu second[VECTORS]) {
    const fr_vwide zero = {0}, m0 = zero + 0xD2511F53u, m1 = zero + 0xCD9E8D57u;
    fr_vwide c0[2 * VECTORS], c1[2 * VECTORS], c2[2 * VECTORS], c3[2 * VECTORS];
    /* The first round is written out, since three of its words are zero. */
    FR_UNROLL
    for (int i = 0; i < 2 * VECTORS; i++) {
        c3[i] =
            fr_vmul_wide((fr_vwide)((fr_vu)fr_viota() + (uint32_t)(index + i / 2 * FR_LANES + i % 2)), m0);
        c0[i] = keys->first[0], c1[i] = zero, c2[i] = c3[i] >> 32;
    }
    FR_UNROLL
    for (int round = 1; round < ROUNDS; round++) {
        FR_UNROLL
        for (int i = 0; i < 2 * VECTORS; i++) {
            fr_vwide p = fr_vmul_wide(c0[i], m0), q = fr_vmul_wide(c2[i], m1);
            c0[i] = q >> 32 ^ (c1[i] ^ keys->first[round]);
            c2[i] = p >> 32 ^ (c3[i] ^ keys->second[round]);
            c1[i] = q;
            c3[i] = p;
        }
    }
    FR_UNROLL
    for (int v = 0; v < VECTORS; v++) {
        first[v] = join_halves(c0[2 * v], c0[2 * v + 1]);
        second[v] = join_halves(c1[2 * v], c1[2 * v + 1]);
    }
}

static void fill_block(const round_keys *keys, int64_t index, int64_t count, uint32_t *firsts,
                       uint32_t *seconds) {
    for (int64_t i = 0; i < count; i += STRIDE) {
        fr_vu first[VECTORS], second[VECTORS];
        philox(fr_opaque(keys), index + i, first, second);
        FR_UNROLL
        for (int v = 0; v < VECTORS; v++) {
            fr_vstore_int(firsts + i + v * FR_LANES, (fr_vi)first[v]);
            fr_vstore_int(seconds + i + v * FR_LANES, (fr_vi)second[v]);
        }
    }
}

/* The factor is just below 2^-31, so that the largest word stays below 1. */
FR_INLINE fr_vf uniform(fr_vi word) { return fr_vfrom_int(word & INT32_MAX) * 0x1.fffffep-32f; }

static void uniform_blocks(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_random_args *a = data;
    round_keys keys = keys_for(&a->seed);
    float *out = a->out.data;
    int64_t stop = fr_min(end * BLOCK, fr_numel(&a->out));
    for (int64_t i = begin * BLOCK; i < stop; i += STRIDE) {
        fr_vu first[VECTORS], unused[VECTORS];
        philox(fr_opaque(&keys), i, first, unused);
        FR_UNROLL
        for (int64_t v = 0; v < VECTORS; v++)
            if (i + v * FR_LANES < stop)
                fr_vstore_some(out, i + v * FR_LANES, FR_FLOAT32, stop - i - v * FR_LANES,
                               uniform((fr_vi)first[v]));
    }
}

/* Box and Muller's transform, in loops of its own: one chain from counter to result is too long to overlap.
 */
static void normal_blocks(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_random_args *a = data;
    round_keys keys = keys_for(&a->seed);
    _Alignas(64) uint32_t firsts[BLOCK], seconds[BLOCK];
    _Alignas(64) float values[BLOCK];
    for (int64_t block = begin, total = fr_numel(&a->out); block < end; block++) {
        int64_t count = fr_min(BLOCK, total - block * BLOCK);
        float *out = (float *)a->out.data + block * BLOCK;
        fill_block(&keys, block * BLOCK, count, firsts, seconds);
        for (int64_t i = 0; i < count; i += FR_LANES)
            fr_vstore(values + i, fr_vlog_normal(1.0f - uniform(fr_vload_int(firsts + i))));
        for (int64_t i = 0; i < count; i += FR_LANES) {
            fr_vf radius = fr_vsqrt(-2.0f * fr_vload(values + i));
            fr_vstore(values + i, radius * fr_vcos_turns(1.0f - uniform(fr_vload_int(seconds + i))));
        }
        __builtin_memcpy(out, values, (size_t)count * sizeof(float));
    }
}

static void integer_blocks(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    __extension__ typedef unsigned __int128 product;
    const ferrule_randint_args *a = data;
    round_keys keys = keys_for(&a->seed);
    _Alignas(64) uint32_t firsts[BLOCK], seconds[BLOCK];
    uint64_t low = (uint64_t)a->low, span = (uint64_t)a->high - low, reciprocal = UINT64_MAX / span;
    for (int64_t block = begin, total = fr_numel(&a->out); block < end; block++) {
        int64_t count = fr_min(BLOCK, total - block * BLOCK);
        uint64_t *out = (uint64_t *)a->out.data + block * BLOCK;
        fill_block(&keys, block * BLOCK, count, firsts, seconds);
        for (int64_t i = 0; i < count; i++) {
            /* The estimated quotient is short by at most one. */
            uint64_t bits = firsts[i] | (uint64_t)seconds[i] << 32;
            uint64_t rest = bits - (uint64_t)((product)bits * reciprocal >> 64) * span;
            out[i] = low + (rest >= span ? rest - span : rest);
        }
    }
}

fr_status random_cpu(fr_context *ctx, const ferrule_random_args *a) {
    fr_parallel_for(ctx, fr_ceil_div(fr_numel(&a->out), BLOCK), BLOCKS_PER_THREAD,
                    a->mode == FERRULE_RANDOM_MODE_RAND ? uniform_blocks : normal_blocks, (void *)a);
    return FR_OK;
}

fr_status randint_cpu(fr_context *ctx, const ferrule_randint_args *a) {
    fr_parallel_for(ctx, fr_ceil_div(fr_numel(&a->out), BLOCK), BLOCKS_PER_THREAD, integer_blocks, (void *)a);
    return FR_OK;
}

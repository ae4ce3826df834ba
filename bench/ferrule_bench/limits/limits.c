#include "ferrule_limits.h"

#include <ferrule/vec.h>

/* An odd number of runs in a stretch keeps the streams out of each other's cache sets. */
enum { STREAMS = 8, RUN = 256, STRETCH = 257 * RUN, CHAINS = FR_REGISTERS * 3 / 4 };

static void keep(fr_vf value) { __asm__ volatile("" : : "m"(value)); }

static void read_blocks(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    fr_vi seen = {0};
    for (int64_t block = begin; block < end; block++) {
        for (int64_t offset = 0; offset < STRETCH; offset += RUN) {
            for (int stream = 0; stream < STREAMS; stream++) {
                const char *run = (const char *)data + (block * STREAMS + stream) * STRETCH + offset;
                for (int i = 0; i < RUN; i += 64) __builtin_prefetch(run + RUN + i);
                for (int i = 0; i < RUN; i += 4 * FR_LANES) seen |= fr_vload_int(run + i);
            }
        }
    }
    keep((fr_vf)seen);
}

fr_status read_cpu(fr_context *ctx, const ferrule_limits_read_args *a) {
    int64_t block = (int64_t)STREAMS * STRETCH;
    if (a->N % block) return fr_fail(ctx, "data must be a multiple of %lld bytes", (long long)block);
    fr_parallel_for(ctx, a->N / block, 1, read_blocks, a->data.data);
    return FR_OK;
}

static void run_chains(void *data, int64_t begin, int64_t end, int worker) {
    (void)begin, (void)end;
    fr_vf chains[CHAINS], factor = fr_vsplat(0.5f + 1e-3f * (float)worker);
    FR_UNROLL
    for (int i = 0; i < CHAINS; i++) chains[i] = fr_vsplat((float)i);
    for (int64_t round = *(const int64_t *)data; round > 0; round--) {
        FR_UNROLL
        for (int i = 0; i < CHAINS; i++) chains[i] = fr_vfma(chains[i], factor, factor);
    }
    FR_UNROLL
    for (int i = 0; i < CHAINS; i++) keep(chains[i]);
}

fr_status multiply_add_cpu(fr_context *ctx, const ferrule_limits_multiply_add_args *a) {
    int threads = fr_threads(ctx);
    fr_parallel_for(ctx, threads, 1, run_chains, (void *)&a->rounds);
    fr_result(ctx, 0)->integer = a->rounds * threads * CHAINS * FR_LANES * 2;
    return FR_OK;
}

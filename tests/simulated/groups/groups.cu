#include "groups.h"

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <ferrule/cuda.cuh>

namespace cg = cooperative_groups;

static __device__ void wait_for(cg::thread_group group) { group.sync(); }

static __global__ void find_facts(const int *x, int (*out)[64], int plant) {
    __shared__ int row[64];
    const cg::thread_block block = cg::this_thread_block();
    const cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);
    const auto tile = cg::tiled_partition<8>(block);
    const int i = block.thread_rank(), own = x[cg::this_grid().thread_rank()];
    row[i] = own;
    if (plant == 1)
        cg::sync(warp);
    else
        wait_for(block);
    out[0][i] = row[63 - i];
    out[1][i] = tile.shfl(make_int4(0, 0, 0, own), 3).w;
    out[2][i] = tile.shfl_up(own, 2);
    out[3][i] = tile.shfl_down(own, 3);
    out[4][i] = (int)tile.shfl_xor((double)own, 5);
    if (plant == 2 && i == 9) block.sync();
    out[5][i] = tile.ballot(own > 0);
    out[6][i] = tile.any(own > 1) + 2 * tile.all(own > -2);
    out[7][i] = cg::reduce(warp, own, cg::plus<int>());
    out[8][i] = cg::reduce(cg::tiled_partition<4>(tile), own, cg::greater<int>());
    out[9][i] = cg::exclusive_scan(tile, own);
    out[10][i] = 0;
    if (own % 2) {
        const cg::coalesced_group odd = cg::coalesced_threads();
        out[10][i] = 100 * cg::reduce(odd, own, cg::plus<int>()) + odd.thread_rank();
    }
    out[11][i] = tile.meta_group_rank() * 100 + cg::tiled_partition(block, plant == 3 ? 6 : 4).thread_rank();
    if (plant == 4) cg::this_grid().sync();
}

fr_status group_facts_cuda(fr_context *ctx, const groups_group_facts_args *a) {
    return FR_LAUNCH(ctx, find_facts, 1, dim3(16, 2, 2), 0, (const int *)a->x.data, (int(*)[64])a->out.data,
                     (int)a->plant);
}

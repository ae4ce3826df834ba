/* The groups themselves. One is a whole block, or a mask of a warp's lanes. */
#ifndef FERRULE_SIMULATED_GROUPS_CUH
#define FERRULE_SIMULATED_GROUPS_CUH

#include "threads.cuh"

namespace cooperative_groups {

FR_SIM_INLINE unsigned fr_sim_rank() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

class thread_group {
  public:
    unsigned fr_sim_mask; /* 0 for the block */

    FR_SIM_INLINE void sync(int line = __builtin_LINE()) const {
        fr_sim_mask ? __syncwarp(fr_sim_mask) : __syncthreads(line);
    }
    unsigned long long thread_rank() const {
        return fr_sim_mask ? __builtin_popcount(fr_sim_mask & ((1u << fr_sim_rank() % 32) - 1))
                           : fr_sim_rank();
    }
    unsigned long long num_threads() const {
        return fr_sim_mask ? __builtin_popcount(fr_sim_mask) : blockDim.x * blockDim.y * blockDim.z;
    }
    unsigned long long size() const { return num_threads(); }

  protected:
    explicit thread_group(unsigned mask) : fr_sim_mask(mask) {}
};

class thread_block : public thread_group {
  public:
    static FR_SIM_INLINE void sync(int line = __builtin_LINE()) { __syncthreads(line); }
    static unsigned thread_rank() { return fr_sim_rank(); }
    static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
    static unsigned size() { return num_threads(); }
    static dim3 group_index() { return blockIdx; }
    static dim3 thread_index() { return threadIdx; }
    static dim3 dim_threads() { return blockDim; }
    static dim3 group_dim() { return blockDim; }

  private:
    thread_block() : thread_group(0) {}
    friend thread_block this_thread_block();
};

inline thread_block this_thread_block() { return thread_block(); }

/* What tiles and coalesced groups share. Ranks and ballots count the group's own lanes. */
class fr_sim_lanes : public thread_group {
  public:
    fr_sim_lanes(unsigned mask, unsigned place, unsigned count)
        : thread_group(mask), place(place), count(count) {}

    unsigned thread_rank() const { return (unsigned)thread_group::thread_rank(); }
    unsigned num_threads() const { return (unsigned)thread_group::num_threads(); }
    unsigned size() const { return num_threads(); }
    unsigned meta_group_rank() const { return place; }
    unsigned meta_group_size() const { return count; }

    template <typename type> FR_SIM_INLINE type shfl(type value, int rank) const {
        static_assert(sizeof value <= 32 && std::is_trivially_copyable<type>::value,
                      "a group shuffles trivially copyable values of at most 32 bytes");
        uint64_t words[(sizeof value + 7) / 8] = {};
        __builtin_memcpy(words, (const void *)&value, sizeof value);
        const int lane = __builtin_ctz(fr_sim_from((unsigned)rank % size()));
        for (uint64_t &word : words) word = __shfl_sync(fr_sim_mask, word, lane);
        __builtin_memcpy((void *)&value, words, sizeof value);
        return value;
    }
    template <typename type> FR_SIM_INLINE type shfl_up(type value, unsigned delta) const {
        return shfl(value, thread_rank() - (delta <= thread_rank() ? delta : 0));
    }
    template <typename type> FR_SIM_INLINE type shfl_down(type value, unsigned delta) const {
        return shfl(value, thread_rank() + (delta < size() - thread_rank() ? delta : 0));
    }

    FR_SIM_INLINE int any(int holds) const { return __any_sync(fr_sim_mask, holds); }
    FR_SIM_INLINE int all(int holds) const { return __all_sync(fr_sim_mask, holds); }
    FR_SIM_INLINE unsigned ballot(int holds) const { return by_rank(__ballot_sync(fr_sim_mask, holds)); }
    template <typename type> FR_SIM_INLINE unsigned match_any(type value) const {
        return by_rank(__match_any_sync(fr_sim_mask, value));
    }
    template <typename type> FR_SIM_INLINE unsigned match_all(type value, int &agree) const {
        agree = __match_any_sync(fr_sim_mask, value) == fr_sim_mask;
        return agree ? by_rank(fr_sim_mask) : 0;
    }

    /* The lanes of this rank and above. */
    unsigned fr_sim_from(unsigned rank) const {
        unsigned lanes = fr_sim_mask;
        for (; rank && lanes; rank--) lanes &= lanes - 1;
        return lanes;
    }

  private:
    unsigned place, count;

    unsigned by_rank(unsigned lanes) const {
        unsigned ranks = 0;
        for (unsigned left = fr_sim_mask, rank = 0; left; left &= left - 1, rank++)
            ranks |= (lanes >> __builtin_ctz(left) & 1) << rank;
        return ranks;
    }
};

class coalesced_group : public fr_sim_lanes {
  public:
    explicit coalesced_group(const fr_sim_lanes &lanes) : fr_sim_lanes(lanes) {}
};

template <unsigned width, typename parent = void> class thread_block_tile : public fr_sim_lanes {
    static_assert(width && !(width & (width - 1)), "a tile's size must be a power of two");
    static_assert(width <= 32, "cannot simulate: a tile of more than 32 threads");

  public:
    explicit thread_block_tile(const fr_sim_lanes &lanes) : fr_sim_lanes(lanes) {}
    template <typename other>
    thread_block_tile(const thread_block_tile<width, other> &tile) : fr_sim_lanes(tile) {}

    static constexpr unsigned num_threads() { return width; }
    static constexpr unsigned size() { return width; }

    /* Past the tile's edge these do as the warp's own, which differs from a coalesced group. */
    template <typename type> FR_SIM_INLINE type shfl_up(type value, unsigned delta) const {
        return fr_sim_lanes::shfl_up(value, delta % 32);
    }
    template <typename type> FR_SIM_INLINE type shfl_down(type value, unsigned delta) const {
        return fr_sim_lanes::shfl_down(value, delta % 32);
    }
    template <typename type> FR_SIM_INLINE type shfl_xor(type value, unsigned bits) const {
        if (bits >= width) fr_sim_stop("bad shuffle: shfl_xor reaches outside its tile");
        return shfl(value, thread_rank() ^ bits);
    }
};

FR_SIM_INLINE fr_sim_lanes fr_sim_tile_of(const thread_group &whole, unsigned width) {
    if (width == 0 || width > 32 || (width & (width - 1)))
        fr_sim_stop("bad partition: a tile's size must be a power of two up to 32");
    const unsigned place = (unsigned)whole.thread_rank() / width,
                   count = ((unsigned)whole.size() + width - 1) / width;
    if (!whole.fr_sim_mask) return {~0u >> (32 - width) << place * width % 32, place, count};
    const fr_sim_lanes all(whole.fr_sim_mask, 0, 1);
    return {all.fr_sim_from(place * width) & ~all.fr_sim_from((place + 1) * width), place, count};
}

template <unsigned width, typename parent>
FR_SIM_INLINE thread_block_tile<width, parent> tiled_partition(const parent &whole) {
    if (whole.size() % width) fr_sim_stop("bad partition: the tile's size does not divide its parent's");
    return thread_block_tile<width, parent>(fr_sim_tile_of(whole, width));
}

FR_SIM_INLINE coalesced_group tiled_partition(const thread_group &whole, unsigned width) {
    return coalesced_group(fr_sim_tile_of(whole, width));
}

inline thread_block_tile<1> this_thread() { return tiled_partition<1>(this_thread_block()); }

FR_SIM_INLINE coalesced_group coalesced_threads(int line = __builtin_LINE()) {
    return coalesced_group({__activemask(line), 0, 1});
}

class grid_group {
  public:
    static unsigned long long block_rank() {
        return ((unsigned long long)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    }
    static unsigned long long num_blocks() { return (unsigned long long)gridDim.x * gridDim.y * gridDim.z; }
    static unsigned long long thread_rank() { return block_rank() * thread_block::size() + fr_sim_rank(); }
    static unsigned long long num_threads() { return num_blocks() * thread_block::size(); }
    static unsigned long long size() { return num_threads(); }
    static dim3 block_index() { return blockIdx; }
    static dim3 dim_blocks() { return gridDim; }
    static dim3 group_dim() { return gridDim; }
    static FR_SIM_INLINE void sync(int = 0) {
        fr_sim_stop("cannot simulate: a grid's sync(), since blocks run one after another");
    }
};

inline grid_group this_grid() { return grid_group(); }

template <typename group> FR_SIM_INLINE void sync(const group &g, int line = __builtin_LINE()) {
    g.sync(line);
}
template <typename group> auto thread_rank(const group &g) { return g.thread_rank(); }
template <typename group> auto group_size(const group &g) { return g.size(); }

} // namespace cooperative_groups

#endif

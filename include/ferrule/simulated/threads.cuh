/* How simulated threads meet: indices, barriers, warp shuffles and votes, fences and atomics. */
#ifndef FERRULE_SIMULATED_THREADS_CUH
#define FERRULE_SIMULATED_THREADS_CUH

#include "intrinsics.cuh"

/* The scheduler sets these as it switches threads, so each thread sees constants. */
extern "C" __attribute__((visibility("hidden"))) const uint3 threadIdx, blockIdx;
extern "C" __attribute__((visibility("hidden"))) const dim3 blockDim, gridDim;
constexpr int warpSize = 32;

/* Inlined, so that a finding has the caller's line. */
#define FR_SIM_INLINE inline __attribute__((always_inline))

FR_SIM_INLINE void __syncthreads(int line = __builtin_LINE()) { fr_sim_barrier(0, line); }
FR_SIM_INLINE int __syncthreads_count(int holds, int line = __builtin_LINE()) {
    return fr_sim_barrier(holds, line);
}
FR_SIM_INLINE int __syncthreads_or(int holds, int line = __builtin_LINE()) {
    return fr_sim_barrier(holds, line) > 0;
}
FR_SIM_INLINE int __syncthreads_and(int holds, int line = __builtin_LINE()) {
    return !fr_sim_barrier(!holds, line);
}

FR_SIM_INLINE void __syncwarp(unsigned mask = ~0u) { fr_sim_warp(FR_SIM_SYNCWARP, mask, 0, 0, warpSize); }

FR_SIM_INLINE unsigned __activemask(int line = __builtin_LINE()) {
    return (unsigned)fr_sim_warp(FR_SIM_ACTIVE, ~0u, 0, line, warpSize);
}

FR_SIM_INLINE unsigned __ballot_sync(unsigned mask, int holds) {
    return (unsigned)fr_sim_warp(FR_SIM_BALLOT, mask, holds != 0, 0, warpSize);
}
FR_SIM_INLINE int __any_sync(unsigned mask, int holds) { return __ballot_sync(mask, holds) != 0; }
FR_SIM_INLINE int __all_sync(unsigned mask, int holds) { return __ballot_sync(mask, !holds) == 0; }

template <typename type> FR_SIM_INLINE unsigned __match_any_sync(unsigned mask, type value) {
    return (unsigned)fr_sim_warp(FR_SIM_MATCH, mask, fr_sim_cast<uint64_t>(value), 0, warpSize);
}

#define FR_SIM_SHUFFLE_AS(name, kind)                                                                        \
    template <typename type>                                                                                 \
    FR_SIM_INLINE type name(unsigned mask, type value, int operand, int width = warpSize) {                  \
        static_assert(sizeof value <= 8, "a shuffle moves at most 8 bytes");                                 \
        return fr_sim_cast<type>(fr_sim_warp(kind, mask, fr_sim_cast<uint64_t>(value), operand, width));     \
    }
FR_SIM_SHUFFLE_AS(__shfl_sync, FR_SIM_SHUFFLE)
FR_SIM_SHUFFLE_AS(__shfl_up_sync, FR_SIM_SHUFFLE_UP)
FR_SIM_SHUFFLE_AS(__shfl_down_sync, FR_SIM_SHUFFLE_DOWN)
FR_SIM_SHUFFLE_AS(__shfl_xor_sync, FR_SIM_SHUFFLE_XOR)

#define FR_SIM_REDUCE(name, combined)                                                                        \
    template <typename type> type name(unsigned mask, type value) {                                          \
        unsigned lanes = __ballot_sync(mask, 1);                                                             \
        type a = __shfl_sync(mask, value, __builtin_ctz(lanes));                                             \
        while (lanes &= lanes - 1) {                                                                         \
            const type b = __shfl_sync(mask, value, __builtin_ctz(lanes));                                   \
            a = combined;                                                                                    \
        }                                                                                                    \
        return a;                                                                                            \
    }
FR_SIM_REDUCE(__reduce_add_sync, a + b)
FR_SIM_REDUCE(__reduce_min_sync, min(a, b))
FR_SIM_REDUCE(__reduce_max_sync, max(a, b))
FR_SIM_REDUCE(__reduce_and_sync, a &b)
FR_SIM_REDUCE(__reduce_or_sync, a | b)
FR_SIM_REDUCE(__reduce_xor_sync, a ^ b)

inline void __threadfence() { fr_sim_fence(); }
inline void __threadfence_block() { fr_sim_fence(); }
inline void __threadfence_system() { fr_sim_fence(); }
inline void __nanosleep(unsigned) { fr_sim_yield(); }
FR_SIM_INLINE void __trap() { fr_sim_stop("trap: the kernel called __trap()"); }

/* Threads switch only inside the simulator's functions, and an unwatched function calls none. */
#define FR_SIM_UNWATCHED __attribute__((no_sanitize("thread"), noinline))
template <typename type> FR_SIM_UNWATCHED type fr_sim_peek(const type *address) { return *address; }
template <typename type> FR_SIM_UNWATCHED void fr_sim_poke(type *address, type value) { *address = value; }

template <typename type> using fr_sim_same = typename std::enable_if<true, type>::type;

#define FR_SIM_ATOMIC(name, updated, ...)                                                                    \
    template <typename type>                                                                                 \
    FR_SIM_INLINE type name(type *address, ##__VA_ARGS__, fr_sim_same<type> value) {                         \
        fr_sim_before_atomic(address, sizeof *address);                                                      \
        const type old = fr_sim_peek(address);                                                               \
        fr_sim_poke<type>(address, updated);                                                                 \
        return old;                                                                                          \
    }
FR_SIM_ATOMIC(atomicAdd, old + value)
FR_SIM_ATOMIC(atomicSub, old - value)
FR_SIM_ATOMIC(atomicExch, value)
FR_SIM_ATOMIC(atomicMin, value < old ? value : old)
FR_SIM_ATOMIC(atomicMax, value > old ? value : old)
FR_SIM_ATOMIC(atomicAnd, old &value)
FR_SIM_ATOMIC(atomicOr, old | value)
FR_SIM_ATOMIC(atomicXor, old ^ value)
FR_SIM_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
FR_SIM_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
FR_SIM_ATOMIC(atomicCAS, old == expected ? value : old, fr_sim_same<type> expected)

#endif

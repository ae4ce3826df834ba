/* Reductions and scans over a tile or a coalesced group. */
#ifndef FERRULE_SIMULATED_GROUP_SUMS_CUH
#define FERRULE_SIMULATED_GROUP_SUMS_CUH

#include "groups.cuh"

namespace cooperative_groups {

#define FR_SIM_OPERATOR(name, result)                                                                        \
    template <typename type> struct name {                                                                   \
        type operator()(type a, type b) const { return result; }                                             \
    };
FR_SIM_OPERATOR(plus, a + b)
FR_SIM_OPERATOR(less, b < a ? b : a)
FR_SIM_OPERATOR(greater, a < b ? b : a)
FR_SIM_OPERATOR(bit_and, (a) & (b))
FR_SIM_OPERATOR(bit_or, a | b)
FR_SIM_OPERATOR(bit_xor, a ^ b)

template <typename type, typename operation = plus<type>>
FR_SIM_INLINE type inclusive_scan(const fr_sim_lanes &group, type value, operation combine = {}) {
    for (unsigned delta = 1; delta < group.size(); delta *= 2) {
        const type earlier = group.shfl_up(value, delta);
        if (delta <= group.thread_rank()) value = combine(value, earlier);
    }
    return value;
}

/* As in CUDA, the first thread gets a zero, whatever the operation. */
template <typename type, typename operation = plus<type>>
FR_SIM_INLINE type exclusive_scan(const fr_sim_lanes &group, type value, operation combine = {}) {
    const type earlier = group.shfl_up(inclusive_scan(group, value, combine), 1);
    return group.thread_rank() ? earlier : type{};
}

template <typename type, typename operation>
FR_SIM_INLINE type reduce(const fr_sim_lanes &group, type value, operation combine) {
    return group.shfl(inclusive_scan(group, value, combine), group.size() - 1);
}

} // namespace cooperative_groups

#endif

#ifndef FERRULE_SIMULATED_FP16_H
#define FERRULE_SIMULATED_FP16_H

#include "half_types.cuh"

typedef fr_sim_half<FR_FLOAT16> __half, half;
typedef fr_sim_half2<FR_FLOAT16> __half2, half2;
FR_SIM_CONVERSIONS(half, __half, __half2)

#endif

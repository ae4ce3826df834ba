#ifndef FERRULE_SIMULATED_BF16_H
#define FERRULE_SIMULATED_BF16_H

#include "cuda_fp16.h"

typedef fr_sim_half<FR_BFLOAT16> __nv_bfloat16, nv_bfloat16;
typedef fr_sim_half2<FR_BFLOAT16> __nv_bfloat162, nv_bfloat162;
FR_SIM_CONVERSIONS(bfloat16, __nv_bfloat16, __nv_bfloat162)

#endif

#ifndef FERRULE_SIMULATED_GROUPS_REDUCE_H
#define FERRULE_SIMULATED_GROUPS_REDUCE_H

#include "../group_sums.cuh"

#endif

/* Cooperative groups, over the simulator's barriers and shuffles. */
#ifndef FERRULE_SIMULATED_COOPERATIVE_GROUPS_H
#define FERRULE_SIMULATED_COOPERATIVE_GROUPS_H

#include "groups.cuh"

#endif

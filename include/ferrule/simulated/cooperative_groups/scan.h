#ifndef FERRULE_SIMULATED_GROUPS_SCAN_H
#define FERRULE_SIMULATED_GROUPS_SCAN_H

#include "../group_sums.cuh"

#endif

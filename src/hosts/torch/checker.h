/* What `ferrule check` watches a kernel's state with. */
#ifndef FERRULE_TORCH_CHECKER_H
#define FERRULE_TORCH_CHECKER_H

#include "bridge.h"

/* schedule.c. Two threads call this at once, as workers 0 and 1, after `prepare_lockstep`. */
void prepare_lockstep(void);
void run_as_one_of_two(int worker, void (*run)(void *data, int worker), void *data);

/* float_mode.c. Puts back a mode from `float_mode`, and remembers if that was needed. */
uint64_t float_mode(void);
void restore_float_mode(uint64_t mode);

/* Whether the thread's mode has changed since the last call, or a worker's while it ran. Puts it back. */
FR_EXPORT bool fr_torch_float_mode_was_left(void);

/* While this is on, the kernels of the next two calls wait for each other, and then run in lockstep. */
FR_EXPORT void fr_torch_pair_callers(bool is_on);

#endif

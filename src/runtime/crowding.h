/* How many of a team's threads have a core to themselves. Times are in nanoseconds. */
#ifndef FERRULE_RUNTIME_CROWDING_H
#define FERRULE_RUNTIME_CROWDING_H

#include <stdbool.h>
#include <stdint.h>

typedef struct crowding {
    int absent;          /* threads that stay out, until `until` */
    int64_t until, wait; /* the second is how long they stayed out last */
    int64_t taken, lost; /* in this window */
    bool was_crowded;
} crowding;

int threads_to_use(crowding *c, int size, int64_t now);

/* `lost` is the sum of the times for which its threads had no core. */
void note_run(crowding *c, int64_t taken, int64_t lost, int64_t now);

#endif

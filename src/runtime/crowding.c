/* A thread that shares its core keeps the whole team waiting, for a time slice at each loop. So a team that
 * loses time that way shrinks, and tries its full size again after longer and longer waits. */
#include "crowding.h"

#include <ferrule/tensor.h>

#define MILLISECONDS INT64_C(1000000)
#define WINDOW (20 * MILLISECONDS)
#define SHORTEST_WAIT (125 * MILLISECONDS)
#define LONGEST_WAIT (4000 * MILLISECONDS)

int threads_to_use(crowding *c, int size, int64_t now) {
    if (c->absent && now >= c->until) *c = (crowding){.wait = c->wait, .was_crowded = true};
    return (int)fr_max(size - c->absent, 1);
}

void note_run(crowding *c, int64_t taken, int64_t lost, int64_t now) {
    c->taken += taken, c->lost += lost;
    if (c->taken < WINDOW) return;
    const bool is_crowded = 4 * c->lost > c->taken;
    /* One bad window may be another process that ran for a moment. */
    if (is_crowded && c->was_crowded) {
        c->absent += (int)fr_max((c->lost + c->taken / 4) / c->taken, 1);
        c->wait = fr_min(fr_max(2 * c->wait, SHORTEST_WAIT), LONGEST_WAIT);
        c->until = now + c->wait;
    } else if (!is_crowded && !c->absent) {
        c->wait /= 2;
    }
    c->was_crowded = is_crowded, c->taken = c->lost = 0;
}

/* A team on a simulated machine, where a step is many times slower once two threads share a core. */
#include "../../src/runtime/crowding.h"
#include "support.h"

#define MILLISECOND INT64_C(1000000)

/* The work that it does in those seconds, over what the free cores could. */
static double run_for(crowding *c, int64_t *now, int64_t seconds, int size, int free_cores) {
    const int64_t work = 8 * MILLISECOND, end = *now + 1000 * seconds * MILLISECOND;
    int64_t steps = 0;
    for (; *now < end; steps++) {
        const int used = threads_to_use(c, size, *now), sharing = (int)fr_max(used - free_cores, 0);
        const int64_t taken = work / used * (sharing ? 12 : 1);
        note_run(c, taken, taken * sharing / 2, *now += taken);
    }
    return (double)(steps * work) / (double)(1000 * seconds * MILLISECOND * fr_min(size, free_cores));
}

int main(void) {
    const int cases[][2] = {{2, 1}, {8, 7}, {16, 9}};
    for (int i = 0; i < COUNT(cases); i++) {
        const int size = cases[i][0];
        crowding c = {0};
        int64_t now = 1;
        EXPECT(run_for(&c, &now, 10, size, size) > 0.999);
        note_run(&c, 30 * MILLISECOND, 30 * MILLISECOND, now);
        EXPECT_THAT(run_for(&c, &now, 1, size, size) > 0.999, "one hiccup must change nothing");
        EXPECT(run_for(&c, &now, 20, size, cases[i][1]) > 0.9);
        run_for(&c, &now, 5, size, size);
        EXPECT_THAT(run_for(&c, &now, 1, size, size) > 0.999, "it must grow again");
    }
    return finish();
}

/* Where threads wait for each other: barriers, and a warp's shuffles, votes and matrix products. */
#include "simulator.h"

#include <ferrule/half.h>

/* What a shuffle gets from a lane that takes no part: NaN in every float format. */
#define POISON UINT64_MAX

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define EACH_LANE(lane, mask)                                                                                \
    for (unsigned lane##_left = (mask), lane;                                                                \
         lane##_left && (lane = (unsigned)__builtin_ctz(lane##_left), true); lane##_left &= lane##_left - 1)
/* NOLINTEND(bugprone-macro-parentheses) */

int fr_sim_barrier(int predicate, int line) {
    if (current) current->value = predicate != 0, current->operand = line;
    wait_as(AT_BARRIER, CALLER);
    return current ? (int)current->result : 0;
}

static uint64_t join_collective(fr_sim_collective kind, unsigned mask, uint64_t value, int operand, int width,
                                const void *place) {
    thread *t = current;
    if (t && (width < 1 || width > WARP || (width & (width - 1))))
        report(place, "bad shuffle: its width must be a power of two up to 32, got %d", width);
    if (t && !(mask >> t->number % WARP & 1))
        report(place, "bad shuffle: lane %d calls with the mask 0x%08x, which leaves it out",
               t->number % WARP, mask);
    if (t) t->collective = kind, t->mask = mask, t->value = value, t->operand = operand, t->width = width;
    wait_as(AT_COLLECTIVE, place);
    return t ? t->result : 0;
}

uint64_t fr_sim_warp(fr_sim_collective kind, unsigned mask, uint64_t value, int operand, int width) {
    return join_collective(kind, mask, value, operand, width, CALLER);
}

static float as_tf32(float value) { return fr_float_from_bits(fr_float_bits(value) & 0xFFFFE000u); }

void fr_sim_mma_tf32(float *c, float a0, float a1, float a2, float a3, float b0, float b1) {
    thread *t = current;
    if (t) {
        t->a[0] = as_tf32(a0), t->a[1] = as_tf32(a1), t->a[2] = as_tf32(a2), t->a[3] = as_tf32(a3);
        t->b[0] = as_tf32(b0), t->b[1] = as_tf32(b1);
        t->c = c;
    }
    join_collective(FR_SIM_MMA, ~0u, 0, 0, WARP, CALLER);
}

void fr_sim_yield(void) {
    if (current) wait_as(YIELDED, CALLER);
}

void fr_sim_fence(void) { running.last_fence = ++running.now; }

static void multiply(const thread *lanes, unsigned lane) {
    const thread *row = &lanes[lane / 4 * 4];
    for (unsigned i = 0; i < 4; i++) {
        const thread *column = &lanes[(lane % 4 * 2 + i % 2) * 4];
        double sum = lanes[lane].c[i];
        for (int k = 0; k < 8; k++) sum += (double)row[k % 4].a[k / 4 * 2 + i / 2] * column[k % 4].b[k / 4];
        lanes[lane].c[i] = (float)sum;
    }
}

/* A lane whose source lies outside its own run of `width` lanes keeps its value. */
static unsigned source_of(const thread *t, unsigned lane) {
    const unsigned width = (unsigned)t->width, operand = (unsigned)t->operand % WARP, place = lane % width;
    switch (t->collective) {
    case FR_SIM_SHUFFLE: return lane - place + operand % width;
    case FR_SIM_SHUFFLE_UP: return place >= operand ? lane - operand : lane;
    case FR_SIM_SHUFFLE_DOWN: return place + operand < width ? lane + operand : lane;
    default: return (lane ^ operand) < lane - place + width ? lane ^ operand : lane;
    }
}

static uint64_t result_for(const thread *lanes, unsigned lane, unsigned group) {
    const thread *t = &lanes[lane];
    unsigned found = 0;
    switch (t->collective) {
    case FR_SIM_MMA: multiply(lanes, lane); return 0;
    case FR_SIM_SYNCWARP:
    case FR_SIM_ACTIVE: return group;
    case FR_SIM_BALLOT:
    case FR_SIM_MATCH:
        EACH_LANE (other, group)
            found |= (unsigned)(lanes[other].value == (t->collective == FR_SIM_BALLOT ? 1 : t->value))
                     << other;
        return found;
    default: found = source_of(t, lane); return group >> found & 1 ? lanes[found].value : POISON;
    }
}

static void meet(int warp, unsigned group, unsigned alive) {
    thread *lanes = &threads[warp * WARP];
    uint64_t known[WARP] = {0};
    running.now++;
    if (group == alive) {
        running.warp_met[warp] = running.now;
        return;
    }
    EACH_LANE (lane, group)
        for (unsigned other = 0; other < WARP; other++) {
            const uint64_t when = group >> other & 1 ? running.now : lanes[lane].met[other];
            if (when > known[other]) known[other] = when;
        }
    EACH_LANE (lane, group) __builtin_memcpy(lanes[lane].met, known, sizeof known);
}

static bool waits_with(const thread *a, const thread *b) {
    return a->collective == b->collective && a->mask == b->mask &&
           (a->collective != FR_SIM_ACTIVE || a->operand == b->operand);
}

bool complete_collectives(int warp) {
    thread *lanes = &threads[warp * WARP];
    unsigned waiting = 0, alive = 0;
    for (int lane = 0; lane < WARP && warp * WARP + lane < running.thread_count; lane++) {
        waiting |= (unsigned)(lanes[lane].state == AT_COLLECTIVE) << lane;
        alive |= (unsigned)(lanes[lane].state != EXITED) << lane;
    }
    bool completed = false;
    while (waiting) {
        thread *first = &lanes[__builtin_ctz(waiting)];
        unsigned group = 0;
        EACH_LANE (lane, waiting) group |= (unsigned)waits_with(first, &lanes[lane]) << lane;
        waiting &= ~group;
        if (first->collective != FR_SIM_ACTIVE && group != (first->mask & alive)) continue;
        current = first;
        if (first->collective == FR_SIM_MMA && group != ~0u)
            report(first->place, "missed barrier: a matrix product needs all 32 lanes, but has 0x%08x",
                   group);
        EACH_LANE (lane, group) lanes[lane].result = result_for(lanes, lane, group);
        EACH_LANE (lane, group) lanes[lane].state = READY;
        if (first->collective != FR_SIM_ACTIVE) meet(warp, group, alive);
        completed = true;
    }
    return completed;
}

bool complete_barrier(void) {
    uint64_t count = 0;
    for (const thread *t = threads; t < threads + running.thread_count; t++) {
        if (t->state != AT_BARRIER || t->operand != threads->operand) return false;
        count += t->value;
    }
    for (thread *t = threads; t < threads + running.thread_count; t++) t->state = READY, t->result = count;
    running.last_barrier = ++running.now;
    return true;
}

static const thread *first_in(thread_state state) {
    for (const thread *t = threads; t < threads + running.thread_count; t++)
        if (t->state == state) return t;
    return NULL;
}

static bool keeps_waiting(const thread *waiter, const thread *t) {
    if (waiter->state == AT_BARRIER) return t->state != AT_BARRIER || t->operand != waiter->operand;
    return t->number / WARP == waiter->number / WARP && (waiter->mask >> t->number % WARP & 1) &&
           t->state != EXITED && (t->state != AT_COLLECTIVE || !waits_with(waiter, t));
}

/* For when no thread can go on. That is well if all have exited. */
void report_deadlock(void) {
    const thread *waiter = first_in(AT_COLLECTIVE), *other = threads;
    if (!waiter) waiter = first_in(AT_BARRIER);
    if (!waiter) return;
    while (other < threads + running.thread_count - 1 && !keeps_waiting(waiter, other)) other++;
    const char *what =
        waiter->state == AT_BARRIER ? "this __syncthreads()" : "this shuffle, vote or __syncwarp()";
    current = &threads[waiter->number];
    if (other->state == EXITED)
        report(waiter->place, "missed barrier: thread %d exits without reaching %s", other->number, what);
    report(waiter->place, "missed barrier: thread %d waits at {%lx} instead of reaching %s", other->number,
           (unsigned long)offset_in_library(other->place), what);
}

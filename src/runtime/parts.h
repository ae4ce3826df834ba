/* A parallel loop whose parts any thread may claim.
 *
 * Nobody waits for a thread, only for a part that was claimed, so it ends even if no other thread comes. */
#ifndef FERRULE_RUNTIME_PARTS_H
#define FERRULE_RUNTIME_PARTS_H

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

enum { SPINS = 1 << 12, YIELDS = 1 << 12, NAP_NANOSECONDS = 50000 };
enum { PART_BITS = 16, MOST_PARTS = (1 << PART_BITS) - 1 };

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the counters have cache lines to themselves */
typedef struct parts {
    _Alignas(64) atomic_uint claims; /* their count, and below it the next to claim */
    void (*run)(void *data, int worker);
    void *data;
    _Alignas(64) atomic_int finished;
} parts;

static inline int64_t nanoseconds_of(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

/* The longer the wait, the less it takes from other threads. Gives how long it slept. */
static inline int64_t wait_a_little(unsigned *turns) {
    if (*turns < SPINS) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    } else if (*turns < SPINS + YIELDS) {
        sched_yield();
    } else {
        const int64_t start = nanoseconds_of(CLOCK_MONOTONIC);
        nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
        return nanoseconds_of(CLOCK_MONOTONIC) - start;
    }
    ++*turns;
    return 0;
}

static inline bool has_unclaimed(unsigned claims) { return (claims & MOST_PARTS) < claims >> PART_BITS; }

static inline bool do_a_part(parts *p) {
    unsigned claims = atomic_load_explicit(&p->claims, memory_order_relaxed);
    if (!has_unclaimed(claims)) return false;
    if (atomic_compare_exchange_strong(&p->claims, &claims, claims + 1)) {
        p->run(p->data, (int)(claims & MOST_PARTS));
        atomic_fetch_add_explicit(&p->finished, 1, memory_order_release);
    }
    return true;
}

/* The caller does part 0, and any that are left. `announce` may be NULL. Gives how long it slept. */
static inline int64_t share_parts(parts *p, int count, void (*run)(void *data, int worker), void *data,
                                  void (*announce)(void)) {
    p->run = run, p->data = data;
    atomic_store_explicit(&p->finished, 1, memory_order_relaxed);
    atomic_store_explicit(&p->claims, (unsigned)count << PART_BITS | 1, memory_order_release);
    if (announce) announce();
    run(data, 0);
    int64_t slept = 0;
    for (unsigned turns = 0; atomic_load_explicit(&p->finished, memory_order_acquire) < count;)
        if (!do_a_part(p)) slept += wait_a_little(&turns);
    return slept;
}

#endif

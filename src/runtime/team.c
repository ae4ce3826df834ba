/* Keeps the host's threads for the length of a program, so that a parallel loop costs no fork.
 *
 * The leader posts a loop, and any thread claims its parts. Nobody waits for a thread, only for a part that
 * was claimed, so it works on a host that runs its workers one after another. */
#include "context.h"

#include <pthread.h>
#include <sched.h>
#include <time.h>

enum { SPINS = 1 << 12, YIELDS = 1 << 12, NAP_NANOSECONDS = 50000, PART_BITS = 16 };

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the counters have cache lines to themselves */
typedef struct team {
    fr_host host;
    pthread_t caller;
    int size;
    bool busy;
    void (*lead)(const fr_host *host, void *data);
    void *lead_data;
    _Alignas(64) atomic_uint parts; /* their count, and below it the next to claim */
    void (*run)(void *data, int worker);
    void *data;
    atomic_bool led, dismissed;
    _Alignas(64) atomic_int finished;
} team;

static _Thread_local team *led_here;

/* The longer the wait, the less it takes from other threads. */
static void wait_a_little(unsigned *turns) {
    if (*turns < SPINS) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    } else if (*turns < SPINS + YIELDS) {
        sched_yield();
    } else {
        nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
        return;
    }
    ++*turns;
}

static bool do_a_part(team *t) {
    unsigned parts = atomic_load_explicit(&t->parts, memory_order_relaxed);
    const unsigned next = parts & ((1u << PART_BITS) - 1);
    if (next >= parts >> PART_BITS) return false;
    if (atomic_compare_exchange_strong(&t->parts, &parts, parts + 1)) {
        t->run(t->data, (int)next);
        atomic_fetch_add_explicit(&t->finished, 1, memory_order_release);
    }
    return true;
}

static int team_size(void) { return led_here && !led_here->busy ? led_here->size : 1; }

static void share(int workers, void (*run)(void *data, int worker), void *data) {
    team *t = led_here;
    t->busy = true;
    t->run = run, t->data = data;
    atomic_store_explicit(&t->finished, 1, memory_order_relaxed);
    atomic_store_explicit(&t->parts, (unsigned)workers << PART_BITS | 1, memory_order_release);
    run(data, 0);
    for (unsigned turns = 0; atomic_load_explicit(&t->finished, memory_order_acquire) < workers;)
        if (!do_a_part(t)) wait_a_little(&turns);
    t->busy = false;
}

static void take_the_lead(team *t) {
    team *outer = led_here;
    led_here = t;
    t->lead(&t->host, t->lead_data);
    led_here = outer;
    atomic_store(&t->dismissed, true);
}

/* The caller leads, since hooks and signals belong to its thread. */
static void join(void *data, int worker) {
    (void)worker;
    team *t = data;
    if (pthread_equal(pthread_self(), t->caller) && !atomic_exchange(&t->led, true)) take_the_lead(t);
    for (unsigned turns = 0; !atomic_load_explicit(&t->dismissed, memory_order_relaxed);) {
        if (do_a_part(t))
            turns = 0;
        else if (turns < SPINS + YIELDS || atomic_load(&t->led))
            wait_a_little(&turns);
        else
            return;
    }
}

void with_team(const fr_host *host, void (*lead)(const fr_host *host, void *data), void *data) {
    team t = {.caller = pthread_self(), .lead = lead, .lead_data = data};
    t.size = (int)fr_min(fr_max(host->threads(), 1), (1 << PART_BITS) - 1);
    __builtin_memcpy(&t.host, host, host->size < sizeof t.host ? host->size : sizeof t.host);
    t.host.size = sizeof t.host;
    t.host.threads = team_size, t.host.parallel = share;
    t.host.will_write =
        NULL; /* announcing each cache at each step would cost a hundredth of a small model's time */
    if (t.size > 1) host->parallel(t.size, join, &t);
    if (!atomic_exchange(&t.led, true)) take_the_lead(&t);
}

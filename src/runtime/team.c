/* Keeps the host's threads for the length of a program, so that a parallel loop costs no fork. */
#include "context.h"
#include "parts.h"

#include <pthread.h>

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding) */
typedef struct team {
    parts loop;
    fr_host host;
    pthread_t caller;
    int size;
    team_work work;
    atomic_int idlers;
    atomic_bool led, dismissed;
    _Alignas(64) bool busy; /* only the leader's, so on a cache line of its own */
} team;

static _Thread_local team *led_here;

static int team_size(void) { return led_here && !led_here->busy ? led_here->size : 1; }

static void share(int workers, void (*run)(void *data, int worker), void *data) {
    team *t = led_here;
    t->busy = true;
    share_parts(&t->loop, workers, run, data, NULL);
    t->busy = false;
}

static void take_the_lead(team *t) {
    team *outer = led_here;
    led_here = t;
    t->work.lead(&t->host, t->work.lead_data);
    led_here = outer;
    atomic_store(&t->dismissed, true);
}

/* The caller leads, since hooks and signals belong to its thread. */
static void join(void *data, int worker) {
    (void)worker;
    team *t = data;
    if (pthread_equal(pthread_self(), t->caller) && !atomic_exchange(&t->led, true)) take_the_lead(t);
    idler self = {.index = atomic_fetch_add(&t->idlers, 1), .count = t->size - 1};
    for (unsigned turns = 0; !atomic_load_explicit(&t->dismissed, memory_order_relaxed);) {
        if (do_a_part(&t->loop))
            turns = 0, self.has_worked = true;
        else if (t->work.fill_time(t->work.fill_data, &self))
            continue;
        else if (turns < SPINS + YIELDS || atomic_load(&t->led))
            wait_a_little(&turns);
        else
            return;
    }
}

void with_team(const fr_host *host, team_work work) {
    team t = {.caller = pthread_self(), .work = work};
    t.size = (int)fr_min(fr_max(host->threads(), 1), MOST_PARTS);
    __builtin_memcpy(&t.host, host, host->size < sizeof t.host ? host->size : sizeof t.host);
    t.host.size = sizeof t.host;
    t.host.threads = team_size, t.host.parallel = share;
    t.host.will_write =
        NULL; /* announcing each cache at each step would cost a hundredth of a small model's time */
    if (t.size > 1) host->parallel(t.size, join, &t);
    if (!atomic_exchange(&t.led, true)) take_the_lead(&t);
}

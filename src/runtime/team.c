/* Keeps the host's threads for the length of a program, so that a parallel loop costs no fork. */
#include "context.h"
#include "crowding.h"
#include "parts.h"

#include <pthread.h>

/* A run is watched for lost time only after one so long that the watching costs nothing. Starting and
 * dismissing a team may take as long again with no loss. */
enum { LEAST_WATCHED_NANOSECONDS = 200000 };

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding) */
typedef struct team {
    parts loop;
    fr_host host;
    pthread_t caller;
    int size, present; /* kernels plan for the first, so that their bits never depend on the second */
    bool is_watched;
    atomic_int_fast64_t lost;
    team_work work;
    atomic_int idlers;
    atomic_bool led, dismissed;
    _Alignas(64) bool busy; /* only the leader's, so on a cache line of its own */
    int64_t slept, led_for;
} team;

static _Thread_local team *led_here;

static int team_size(void) { return led_here && !led_here->busy ? led_here->size : 1; }

/* Of the wall clock, less what this thread has run. */
static int64_t time_off(const team *t) {
    return t->is_watched ? nanoseconds_of(CLOCK_MONOTONIC) - nanoseconds_of(CLOCK_THREAD_CPUTIME_ID) : 0;
}

static void share(int workers, void (*run)(void *data, int worker), void *data) {
    team *t = led_here;
    t->busy = true;
    t->slept += share_parts(&t->loop, workers, run, data, NULL);
    t->busy = false;
}

int threads_present(const fr_host *host) {
    return host->parallel == share && team_size() > 1 ? led_here->present : (int)fr_max(host->threads(), 1);
}

static void take_the_lead(team *t) {
    team *outer = led_here;
    const int64_t off = time_off(t), start = nanoseconds_of(CLOCK_MONOTONIC);
    led_here = t;
    t->work.lead(&t->host, t->work.lead_data);
    led_here = outer;
    atomic_store(&t->dismissed, true);
    t->led_for = nanoseconds_of(CLOCK_MONOTONIC) - start;
    atomic_fetch_add(&t->lost, time_off(t) - off - t->slept);
}

/* The caller leads, since hooks and signals belong to its thread. */
static void join(void *data, int worker) {
    (void)worker;
    team *t = data;
    if (pthread_equal(pthread_self(), t->caller) && !atomic_exchange(&t->led, true)) take_the_lead(t);
    if (atomic_load(&t->dismissed)) return;
    idler self = {.index = atomic_fetch_add(&t->idlers, 1), .count = t->present - 1};
    int64_t off = time_off(t);
    for (unsigned turns = 0; !atomic_load_explicit(&t->dismissed, memory_order_relaxed);) {
        if (do_a_part(&t->loop))
            turns = 0, self.has_worked = true;
        else if (t->work.fill_time(t->work.fill_data, &self))
            continue;
        else if (turns < SPINS + YIELDS || atomic_load(&t->led))
            off += wait_a_little(&turns);
        else
            break;
    }
    atomic_fetch_add(&t->lost, time_off(t) - off);
}

static int allowed_cores(void) {
    static atomic_int cores;
    if (!atomic_load_explicit(&cores, memory_order_relaxed))
        atomic_store(&cores, (int)fr_read_limits("").cores);
    return atomic_load_explicit(&cores, memory_order_relaxed);
}

void with_team(const fr_host *host, team_work work) {
    static _Thread_local crowding crowd;
    static _Thread_local int64_t latest; /* how long this thread's latest run took */
    const int64_t start = nanoseconds_of(CLOCK_MONOTONIC);
    team t = {.caller = pthread_self(), .work = work};
    t.size = (int)fr_min(fr_max(host->threads(), 1), MOST_PARTS);
    t.present = threads_to_use(&crowd, (int)fr_min(t.size, allowed_cores()), start);
    t.is_watched = t.present > 1 && latest >= LEAST_WATCHED_NANOSECONDS;
    __builtin_memcpy(&t.host, host, host->size < sizeof t.host ? host->size : sizeof t.host);
    t.host.size = sizeof t.host;
    t.host.threads = team_size, t.host.parallel = share;
    /* Announcing each cache at each step would cost a hundredth of a small model's time. */
    t.host.will_write = NULL;
    if (t.present > 1) host->parallel(t.present, join, &t);
    if (!atomic_exchange(&t.led, true)) take_the_lead(&t);
    latest = nanoseconds_of(CLOCK_MONOTONIC) - start;
    if (t.is_watched)
        note_run(&crowd, latest, t.lost + fr_max(latest - t.led_for - LEAST_WATCHED_NANOSECONDS, 0),
                 start + latest);
}

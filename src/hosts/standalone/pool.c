/* Threads that wait a millisecond or so for the next loop, and then sleep. */
#include "../../runtime/parts.h"
#include "standalone.h"

#include <pthread.h>
#include <signal.h>

static parts loop;
static atomic_flag is_busy = ATOMIC_FLAG_INIT;
static int helpers; /* belongs to whoever has set `is_busy` */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static pthread_once_t fork_once = PTHREAD_ONCE_INIT;

static void *help(void *unused) {
    (void)unused;
    for (unsigned turns = 0;;) {
        if (do_a_part(&loop)) {
            turns = 0;
        } else if (turns < SPINS + YIELDS) {
            wait_a_little(&turns);
        } else {
            pthread_mutex_lock(&lock);
            while (!has_unclaimed(atomic_load(&loop.claims))) pthread_cond_wait(&posted, &lock);
            pthread_mutex_unlock(&lock);
        }
    }
    return NULL;
}

static void wake(void) {
    pthread_mutex_lock(&lock);
    pthread_cond_broadcast(&posted);
    pthread_mutex_unlock(&lock);
}

/* A child has none of its parent's threads. */
static void start_afresh(void) {
    helpers = 0;
    atomic_store(&loop.claims, 0);
    atomic_flag_clear(&is_busy);
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&posted, NULL);
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, start_afresh); }

/* With too few, the caller does more of the parts. Signals are for the program's own threads. */
static void start_helpers(int count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; helpers < count && pthread_create(&thread, NULL, help, NULL) == 0; helpers++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void pool_parallel(int workers, void (*run)(void *data, int worker), void *data) {
    pthread_once(&fork_once, watch_forks);
    if (workers < 2 || workers > MOST_THREADS || atomic_flag_test_and_set(&is_busy)) {
        for (int worker = 0; worker < workers; worker++) run(data, worker);
        return;
    }
    if (helpers < workers - 1) start_helpers(workers - 1);
    share_parts(&loop, workers, run, data, wake);
    atomic_flag_clear(&is_busy);
}

/* Threads for `ferrule check`. Each schedule is one that a host may really use, so a right kernel gives the
 * same result under all. Two workers in lockstep each run one instruction at a time, which makes a race of a
 * few instructions certain. That needs x86's trap flag; elsewhere they only start together. */
#define _GNU_SOURCE
#include "checker.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <ucontext.h>

enum { MOST_STEPS = 2000, SPINS = 4000 }; /* a step takes about 10 microseconds */

static int thread_count;
static fr_schedule schedule;
static sem_t arrivals[2];
static atomic_int steps_left;
static _Thread_local __attribute__((tls_model("initial-exec"))) int own_worker;

typedef struct team {
    void (*run)(void *data, int worker);
    void *data;
} team;

static void meet(int worker) {
    sem_post(&arrivals[!worker]);
    for (int spin = 0; spin < SPINS; spin++)
        if (sem_trywait(&arrivals[worker]) == 0) return;
    while (sem_wait(&arrivals[worker]) != 0) continue;
}

#ifdef __x86_64__
static void step(int signal, siginfo_t *information, void *context) {
    (void)signal, (void)information;
    enum { TRAP_FLAG = 0x100 };
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *next = unbox_pointer((boxed)registers[REG_RIP]);
    const int saved = errno;
    /* A system call may wait for the other worker, or block this signal. */
    const bool goes_on = atomic_fetch_sub(&steps_left, 1) > 0 && !(next[0] == 0x0F && next[1] == 0x05);
    registers[REG_EFL] = goes_on ? registers[REG_EFL] | TRAP_FLAG : registers[REG_EFL] & ~TRAP_FLAG;
    if (goes_on) {
        meet(own_worker);
    } else {
        atomic_store(&steps_left, 0);
        sem_post(&arrivals[!own_worker]);
    }
    errno = saved;
}

static void start_stepping(void) {
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = step, .sa_flags = SA_SIGINFO}, NULL);
    __asm__ volatile("int3" ::: "memory");
}
#else
static void start_stepping(void) { meet(own_worker); }
#endif

static void do_nothing(void *data, int64_t begin, int64_t end, int worker) {
    (void)data, (void)begin, (void)end, (void)worker;
}

/* A thread's first loop allocates the runtime's thread-local storage, which would put it out of step. */
static void warm_up(void) {
    fr_context_storage storage;
    fr_context *ctx = fr_context_init(&storage, &torch_host);
    fr_parallel_for(ctx, 1, 1, do_nothing, NULL);
    fr_context_clear(ctx);
}

static void *run_stepped(void *data) {
    const team *t = data;
    warm_up();
    start_stepping();
    t->run(t->data, own_worker);
    /* Stops both, and keeps what is left for the call's next loop. */
    const int left = atomic_exchange(&steps_left, 0);
    return unbox_pointer((boxed)fr_max(left, 0));
}

static void *run_second(void *data) {
    own_worker = 1;
    return run_stepped(data);
}

static bool run_in_lockstep(team t) {
    pthread_t second;
    void *left = NULL;
    for (int worker = 0; worker < 2; worker++) sem_init(&arrivals[worker], 0, 0);
    if (pthread_create(&second, NULL, run_second, &t) != 0) return false;
    const boxed first_left = box_pointer(run_stepped(&t));
    pthread_join(second, &left);
    atomic_store(&steps_left, (int)(first_left + box_pointer(left)));
    return true;
}

void scheduled_parallel(int workers, void (*run)(void *data, int worker), void *data) {
    if (schedule == FR_LOCKSTEP && workers == 2 && run_in_lockstep((team){run, data})) return;
    const uint64_t mode = float_mode();
    for (int i = 0; i < workers; i++) {
        run(data, schedule == FR_IN_REVERSE ? workers - 1 - i : i);
        restore_float_mode(mode); /* a real worker is a thread that the kernel cannot reach again */
    }
}

void prepare_lockstep(void) {
    for (int worker = 0; worker < 2; worker++) sem_init(&arrivals[worker], 0, 0);
    atomic_store(&steps_left, 2 * MOST_STEPS);
}

void run_as_one_of_two(int worker, void (*run)(void *data, int worker), void *data) {
    own_worker = worker;
    run_stepped(&(team){run, data});
    own_worker = 0;
}

int scheduled_threads(void) { return thread_count; }

void fr_torch_schedule(int threads, fr_schedule order) {
    thread_count = threads;
    schedule = order;
    atomic_store(&steps_left, 2 * MOST_STEPS);
}

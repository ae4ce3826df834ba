/* Runs a grid. A warp goes as far as it can before the next one starts, which is the order that shows a
 * missing barrier soonest. */
#undef _FORTIFY_SOURCE /* its longjmp refuses to change stacks */
#include "simulator.h"

#include <sys/mman.h>
#include <ucontext.h>

enum { STACK = 256 << 10, FENCE = 64 << 10, SLOT = STACK + FENCE };

launch running = {.now = 1};
thread threads[MOST_THREADS], *current;
uint3 threadIdx, blockIdx, blockDim, gridDim;

/* swapcontext makes a system call, so a context serves only to reach a new stack for the first time. */
typedef struct fiber {
    jmp_buf start, resume;
    bool made, started;
} fiber;

static fiber fibers[MOST_THREADS];
static char *stacks;
static jmp_buf scheduler, launcher;
static void (*kernel_body)(const void *);
static const void *kernel_arguments;
static int order;
static uint64_t random_state;

void fr_simulator_order(int chosen) { order = chosen; }

bool is_on_a_stack(uintptr_t address) { return address - (uintptr_t)stacks < (size_t)MOST_THREADS * SLOT; }

static void run_fiber(void) {
    if (_setjmp(fibers[current->number].start) == 0) _longjmp(scheduler, 1);
    kernel_body(kernel_arguments);
    current->state = EXITED;
    _longjmp(scheduler, 1);
}

static bool make_fiber(int number) {
    if (!stacks) {
        void *memory = mmap(NULL, (size_t)MOST_THREADS * SLOT, PROT_NONE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED) return false;
        stacks = memory;
    }
    ucontext_t context;
    char *stack = stacks + (size_t)number * SLOT + FENCE;
    if (mprotect(stack, STACK, PROT_READ | PROT_WRITE) != 0 || getcontext(&context) != 0) return false;
    /* Stacks that all ended on a page's edge would fight over a few sets of the CPU's cache. */
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK - (size_t)number % 64 * 320};
    context.uc_link = NULL;
    makecontext(&context, run_fiber, 0);
    current = &threads[number];
    current->number = number;
    if (_setjmp(scheduler) == 0) setcontext(&context);
    current = NULL;
    return fibers[number].made = true;
}

void wait_as(thread_state state, const void *place) {
    if (!current) {
        report(place, "device code on the host: only a kernel's threads can wait for each other");
        return;
    }
    current->state = state;
    current->place = place;
    if (_setjmp(fibers[current->number].resume) == 0) _longjmp(scheduler, 1);
}

void end_launch(void) { _longjmp(launcher, 1); }

static __attribute__((noinline)) void resume(thread *t) {
    fiber *f = &fibers[t->number];
    const bool started = f->started;
    f->started = true;
    current = t;
    threadIdx = t->index;
    if (_setjmp(scheduler) == 0) _longjmp(started ? f->resume : f->start, 1);
}

/* A walk through 0..count-1 in the chosen order: a stride that shares no factor with the count. */
typedef struct walk {
    uint64_t at, stride, count;
} walk;

static uint64_t next_random(void) {
    random_state = random_state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return random_state >> 33;
}

static bool are_coprime(uint64_t a, uint64_t b) { return b == 0 ? a == 1 : are_coprime(b, a % b); }

static walk walk_through(uint64_t count) {
    if (order == 0 || order == 1) return (walk){order ? 0 : count - 1, order ? count - 1 : 1, count};
    walk w = {next_random() % count, next_random() % count, count};
    while (!are_coprime(count, w.stride)) w.stride++;
    return w;
}

static uint64_t step(walk *w) { return w->at = (w->at + w->stride) % w->count; }

/* Says whether any of its threads has yielded, and so will go on later. */
static bool run_warp(int warp) {
    thread *lanes = &threads[warp * WARP];
    const int count = (int)fr_min(WARP, running.thread_count - warp * WARP);
    for (int lane = 0; lane < count; lane++)
        if (lanes[lane].state == YIELDED) lanes[lane].state = READY;
    do {
        walk w = walk_through((uint64_t)count);
        for (int i = 0; i < count; i++) {
            thread *t = &lanes[step(&w)];
            if (t->state == READY) resume(t);
        }
    } while (complete_collectives(warp));
    for (int lane = 0; lane < count; lane++)
        if (lanes[lane].state == YIELDED) return true;
    return false;
}

static uint3 index_in(uint3 extent, uint64_t number) {
    return (uint3){(unsigned)(number % extent.x), (unsigned)(number / extent.x % extent.y),
                   (unsigned)(number / extent.x / extent.y)};
}

static void run_block(void) {
    const int warps = (int)fr_ceil_div(running.thread_count, WARP);
    running.static_bytes = 0;
    running.block_began = running.last_barrier = ++running.now;
    for (int i = 0; i < running.thread_count; i++) {
        threads[i].state = READY;
        fibers[i].started = false;
    }
    for (bool goes_on = true; goes_on;) {
        goes_on = false;
        walk w = walk_through((uint64_t)warps);
        for (int i = 0; i < warps; i++) goes_on |= run_warp((int)step(&w));
        goes_on = goes_on || complete_barrier();
    }
    report_deadlock();
}

static __attribute__((noinline)) void run_blocks(void) {
    const uint64_t blocks = (uint64_t)gridDim.x * gridDim.y * gridDim.z;
    walk w = walk_through(blocks);
    for (uint64_t i = 0; i < blocks; i++) {
        blockIdx = index_in(gridDim, step(&w));
        run_block();
    }
}

void run_grid(void (*body)(const void *), const void *arguments) {
    for (int i = 0; i < running.thread_count; i++) {
        if (!fibers[i].made && !make_fiber(i)) {
            report(CALLER, "cannot simulate: there is no memory for the threads' stacks");
            return;
        }
        threads[i].index = index_in(blockDim, (uint64_t)i);
    }
    kernel_body = body;
    kernel_arguments = arguments;
    random_state = (uint64_t)order;
    running.began = ++running.now;
    if (_setjmp(launcher) == 0) run_blocks();
    current = NULL;
}

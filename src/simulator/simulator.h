/* The simulated GPU, which is linked into a library whose CUDA sources the host's compiler has built.
 *
 * Blocks run one after another, and a block's threads are fibers that switch where they would wait. The
 * sources are compiled with ThreadSanitizer's instrumentation, but its calls arrive here, so every load and
 * store is checked. It serves one calling thread. */
#ifndef FERRULE_SIMULATOR_H
#define FERRULE_SIMULATOR_H

#include <ferrule/host.h>
#include <ferrule/simulated/cuda_runtime_api.h>
#include <setjmp.h>

enum { WARP = 32, MOST_THREADS = 1024, STATIC_SHARED = 48 << 10, MOST_SHARED = 163 << 10 };

#define CALLER __builtin_return_address(0)

#define PAST_LIMITS "launch past CUDA's limits: "
#define HOW_TO_ALIGN                                                                                         \
    "A tensor may start at any element, and a row at any multiple of its length: test the address, and go "  \
    "element by element where it fails. Declare shared memory with __align__"

/* What the checker calls. */

FR_EXPORT const fr_host *fr_simulator_host(const fr_host *cpu);

/* fr_call, for a context of that host. If the operator has a CUDA kernel, the CPU's tensors count as its. */
FR_EXPORT fr_status fr_simulator_call(fr_context *ctx, const fr_op *op, const fr_value *in, int count,
                                      fr_value *out);

/* 0 runs blocks and threads first to last, 1 last to first, and any other number seeds a shuffle. */
FR_EXPORT void fr_simulator_order(int order);

/* Takes the first finding since the last time, or gives NULL. A place in the code is written {offset}. */
FR_EXPORT const char *fr_simulator_finding(void);

/* findings.c. In a kernel this ends the launch, and does not return. */
FR_PRINTF(2, 3) void report(const void *place, const char *format, ...);
const char *pending_finding(void);
bool is_in_library(uintptr_t address);
uintptr_t offset_in_library(const void *place);

/* scheduler.c */

typedef enum thread_state { READY, YIELDED, AT_BARRIER, AT_COLLECTIVE, EXITED } thread_state;

typedef struct thread {
    thread_state state;
    int number;
    uint3 index;
    const void *place; /* where it waits */

    /* What it waits with. */
    fr_sim_collective collective;
    unsigned mask;
    int operand, width; /* a barrier's operand is its line */
    uint64_t value, result;
    float a[4], b[2], *c;

    uint64_t met[WARP]; /* when it was last in step with each lane of its warp */
} thread;

/* The clock ticks at each meeting of threads. A write is ordered before a read if they met in between. */
typedef struct launch {
    const char *name;
    int thread_count;
    size_t shared_bytes, static_bytes, most_shared; /* dynamic; what the block has declared; of both */
    uint64_t now, began, block_began, last_barrier, last_fence, warp_met[MOST_THREADS / WARP];
} launch;

extern launch running;
extern thread threads[MOST_THREADS], *current; /* NULL in host code */
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

void run_grid(void (*body)(const void *), const void *arguments);
void wait_as(thread_state state, const void *place);
_Noreturn void end_launch(void);
bool is_on_a_stack(uintptr_t address);

/* collectives.c. Each lets waiting threads go on if it can, and says whether it did. */
bool complete_collectives(int warp);
bool complete_barrier(void);
void report_deadlock(void);

/* memory.c */

typedef enum memory_kind { GLOBAL, PINNED, SHARED } memory_kind;

typedef struct region {
    struct region *next;
    uintptr_t begin;
    size_t bytes;
    const char *name; /* NULL for a tensor that the call allocated */
    const void *owner;
    memory_kind kind;
    uint64_t *writes;   /* for each byte, when it was last written and by which thread; NULL if none was */
    uint64_t last_used; /* of shared memory */
} region;

bool map_region(const void *owner, const char *name, const void *begin, size_t bytes, memory_kind kind);
bool unmap_regions(const void *owner);
region *find_region(uintptr_t address, size_t bytes);

typedef enum access { READ = 0, WRITE = 1, SYNCHRONISES = 2 } access;
void check_access(const volatile void *address, size_t bytes, unsigned how, const void *place);

/* shared.c */
bool is_shared(uintptr_t address);
/* The variable that is nearest, poisoned if the block has not used it yet. */
region *shared_variable(uintptr_t address, const void *place);

/* limits.c. A kernel is known by its body, which may be NULL for "any". */
void allow_shared(void (*body)(const void *), int bytes);
void check_launch(const struct cudaDeviceProp *device, void (*body)(const void *), unsigned most_threads,
                  uint3 grid, uint3 block, size_t shared_bytes, const void *place);
void count_static_shared(size_t bytes, const void *place);

/* runtime.c */
extern struct CUstream_st *const current_stream;

#endif

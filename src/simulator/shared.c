/* Shared memory. Each declaration has a slot of its own, with room around it for stray accesses to land in,
 * and every block finds it full of NaNs. */
#include "simulator.h"

#include <string.h>
#include <sys/mman.h>

enum { SLOT = 512 << 10, MARGIN = 128 << 10, SLOTS = 4096 };

static char *slots;
static region variables[SLOTS]; /* the first is the dynamic memory, and is the only one with an owner */
static size_t used = 1;

static char *start_of(size_t slot) { return slots + slot * SLOT + MARGIN; }

void *fr_sim_shared(const char *name, size_t bytes) {
    if (!slots) {
        void *memory = mmap(NULL, (size_t)SLOTS * SLOT, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        slots = memory == MAP_FAILED ? NULL : memory;
        variables[0] = (region){
            .begin = (uintptr_t)slots + MARGIN, .name = "dynamic memory", .owner = variables, .kind = SHARED};
    }
    if (bytes > STATIC_SHARED)
        report(CALLER,
               PAST_LIMITS "__shared__ %s has %zu bytes, and the most is %d; use dynamic shared memory", name,
               bytes, STATIC_SHARED);
    if (!slots || used == SLOTS) report(CALLER, "cannot simulate: there is no room for __shared__ %s", name);
    if (pending_finding()) return NULL;
    if (bytes == 0) return start_of(0);
    variables[used] =
        (region){.begin = (uintptr_t)start_of(used), .bytes = bytes, .name = name, .kind = SHARED};
    return start_of(used++);
}

bool is_shared(uintptr_t address) { return slots && address - (uintptr_t)slots < used * SLOT; }

region *shared_variable(uintptr_t address, const void *place) {
    const size_t slot = (address - (uintptr_t)slots) / SLOT;
    region *variable = &variables[slot];
    if (variable->last_used == running.block_began) return variable;
    if (slot == 0)
        variable->bytes = running.shared_bytes;
    else
        count_static_shared(variable->bytes, place);
    memset(start_of(slot), 0xFF, variable->bytes);
    variable->last_used = running.block_began;
    return variable;
}

/* Called at the declaration, so that the poison comes before even a write that the compiler left unwatched.
 */
bool fr_sim_use_shared(const volatile void *variable) {
    return current && shared_variable((uintptr_t)variable, CALLER);
}

/* CUDA's limits on a launch. To pass one is a finding, whatever the host code then does with the error. */
#include "simulator.h"

enum { MOST_ALLOWANCES = 4096 };

/* Dynamic shared memory that a kernel has asked for. The first is for those known only by an address. */
static struct allowance {
    void (*body)(const void *);
    int bytes;
} allowances[MOST_ALLOWANCES];

static struct allowance *allowance_of(void (*body)(const void *)) {
    int i = 1;
    while (i < MOST_ALLOWANCES && allowances[i].body && allowances[i].body != body) i++;
    return body && i < MOST_ALLOWANCES ? &allowances[i] : allowances;
}

void allow_shared(void (*body)(const void *), int bytes) {
    struct allowance *own = allowance_of(body);
    *own = (struct allowance){body, own == allowances ? (int)fr_max(own->bytes, bytes) : bytes};
}

static bool is_within(uint3 extent, const int limits[3]) {
    return extent.x <= (unsigned)limits[0] && extent.y <= (unsigned)limits[1] &&
           extent.z <= (unsigned)limits[2];
}

void check_launch(const struct cudaDeviceProp *device, void (*body)(const void *), unsigned most_threads,
                  uint3 grid, uint3 block, size_t shared_bytes, const void *place) {
    const struct allowance *own = allowance_of(body);
    const int asked = own->body ? own->bytes : (int)fr_max(allowances->bytes, STATIC_SHARED);
    const unsigned count = block.x * block.y * block.z;
    running.most_shared = own->body || allowances->bytes ? MOST_SHARED : STATIC_SHARED;
    if (!is_within(grid, device->maxGridSize))
        report(place,
               PAST_LIMITS
               "%s has a grid of (%u, %u, %u), and the most is (%d, %d, %d); put the long dimension in "
               "x, or cap the grid and loop in the kernel",
               running.name, grid.x, grid.y, grid.z, device->maxGridSize[0], device->maxGridSize[1],
               device->maxGridSize[2]);
    else if (!is_within(block, device->maxThreadsDim) || count > MOST_THREADS)
        report(place,
               PAST_LIMITS
               "%s has a block of (%u, %u, %u), and the most is %d threads, %d in z; cap the block and "
               "loop in the kernel",
               running.name, block.x, block.y, block.z, MOST_THREADS, device->maxThreadsDim[2]);
    else if (count > most_threads)
        report(place, PAST_LIMITS "%s has a block of %u threads, and its __launch_bounds__ allow %u",
               running.name, count, most_threads);
    else if (shared_bytes > (size_t)asked)
        report(place,
               PAST_LIMITS
               "%s has %zu bytes of dynamic shared memory, and may have %d; work in tiles, or ask for "
               "up to %d with cudaFuncSetAttribute",
               running.name, shared_bytes, asked, MOST_SHARED);
}

void count_static_shared(size_t bytes, const void *place) {
    running.static_bytes += bytes;
    if (running.static_bytes > STATIC_SHARED)
        report(place,
               PAST_LIMITS
               "the __shared__ variables have %zu bytes, and the most is %d; use dynamic shared memory",
               running.static_bytes, STATIC_SHARED);
    if (running.static_bytes + running.shared_bytes > running.most_shared)
        report(place,
               PAST_LIMITS
               "static and dynamic shared memory have %zu bytes together, and may have %zu; work in "
               "tiles, or ask for up to %d with cudaFuncSetAttribute",
               running.static_bytes + running.shared_bytes, running.most_shared, MOST_SHARED);
}

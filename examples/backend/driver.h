/* Stands in for a vendor's driver. As with a real device, the host faults if it reads one of its addresses.
 */
#ifndef TOY_DRIVER_H
#define TOY_DRIVER_H

#include <ferrule/tensor.h>

/* Turns a device address into the one at which the device itself finds the memory, and back. */
static inline void *toy_translate(const void *address) {
    return (void *)((uintptr_t)address ^ (uintptr_t)1 << 54); /* NOLINT(performance-no-int-to-ptr) */
}

#endif

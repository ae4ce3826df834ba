/* For `ferrule check`: a rounding direction or a flush to zero that is left on changes all later arithmetic
 * on that thread. */
#include "checker.h"

#include <stdatomic.h>

#if defined(__x86_64__)
enum { STATUS_BITS = 0x3F };

uint64_t float_mode(void) {
    uint32_t vectors = 0;
    uint16_t x87 = 0;
    __asm__ volatile("stmxcsr %0; fnstcw %1" : "=m"(vectors), "=m"(x87));
    return (uint64_t)x87 << 32 | (vectors & ~(uint32_t)STATUS_BITS);
}

static void set_mode(uint64_t mode) {
    const uint32_t vectors = (uint32_t)mode;
    const uint16_t x87 = (uint16_t)(mode >> 32);
    __asm__ volatile("ldmxcsr %0; fnclex; fldcw %1" : : "m"(vectors), "m"(x87));
}
#elif defined(__aarch64__)
uint64_t float_mode(void) {
    uint64_t mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
uint64_t float_mode(void) { return 0; }

static void set_mode(uint64_t mode) { (void)mode; }
#endif

static atomic_bool was_left;

void restore_float_mode(uint64_t mode) {
    if (float_mode() == mode) return;
    set_mode(mode);
    atomic_store(&was_left, true);
}

bool fr_torch_float_mode_was_left(void) {
    static uint64_t usual;
    static bool is_known;
    if (!is_known) usual = float_mode(), is_known = true;
    restore_float_mode(usual);
    return atomic_exchange(&was_left, false);
}

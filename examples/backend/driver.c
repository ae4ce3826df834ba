#include "driver.h"

#include "toy.h"

#include <stdlib.h>

void *toy_allocate(int64_t bytes) {
    void *memory = bytes <= 1 << 30 ? malloc((size_t)bytes) : NULL;
    return memory ? toy_translate(memory) : NULL; /* NOLINT(clang-analyzer-unix.Malloc) */
}

void toy_release(void *memory) { free(toy_translate(memory)); }

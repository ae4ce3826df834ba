/* Stores that go past the caches. They save reading each line before it is overwritten, but whoever uses the
 * result must fetch it from memory, so they are for results too large to have stayed in a cache. */
#ifndef FERRULE_COMMON_STREAM_H
#define FERRULE_COMMON_STREAM_H

#include <ferrule/vec.h>

#if FR_LANES > 4 && defined(__AVX2__)
enum { CAN_STREAM = 1 };
#else
enum { CAN_STREAM = 0 };
#endif

enum { STREAMED_BYTES = 8 << 20 };

/* Stream whole cache lines only: one that is written both ways is many times slower. */
FR_INLINE bool is_worth_streaming(const fr_tensor *result) {
    return CAN_STREAM && result->dtype == FR_FLOAT32 && fr_numel(result) >= STREAMED_BYTES / 4 &&
           (uintptr_t)result->data % 64 == 0;
}

#endif

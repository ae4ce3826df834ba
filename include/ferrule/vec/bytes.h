/* Partial loads and stores for tiers with no byte mask. Include <ferrule/vec.h> instead. */
#ifndef FERRULE_VEC_BYTES_H
#define FERRULE_VEC_BYTES_H

/* In pieces of constant size: a call to memcpy would make the caller spill its registers. */
FR_INLINE void fr_move_few_bytes(char *to, const char *from, int64_t count) {
    FR_UNROLL
    for (int bit = FR_LANES_LOG2 + 2; bit >= 0; bit--) {
        int64_t done = count & -(INT64_C(2) << bit);
        if (count >> bit & 1)
            __builtin_memcpy(to + done % (4 * FR_LANES), from + done % (4 * FR_LANES), (size_t)1 << bit);
    }
}

FR_INLINE fr_vi fr_vload_bytes(const void *p, int64_t count) {
    fr_vi v[2] = {{0}}; /* the second only shows the compiler that every piece is in bounds */
    fr_move_few_bytes((char *)v, (const char *)p, count);
    return v[0];
}

FR_INLINE void fr_vstore_bytes(void *p, fr_vi v, int64_t count) {
    fr_vi both[2] = {v};
    fr_move_few_bytes((char *)p, (const char *)both, count);
}

#endif

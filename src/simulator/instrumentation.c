/* The functions that -fsanitize=thread and -fsanitize=alignment make the compiler call. */
#include "simulator.h"

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses) */
#define DEFINE(result, name, parameters)                                                                     \
    result name parameters;                                                                                  \
    result name parameters

#define ACCESS(name, bytes, how)                                                                             \
    DEFINE(void, __tsan_##name##bytes, (void *address)) { check_access(address, bytes, how, CALLER); }

#define ACCESSES(bytes)                                                                                      \
    ACCESS(read, bytes, READ)                                                                                \
    ACCESS(write, bytes, WRITE)                                                                              \
    ACCESS(unaligned_read, bytes, READ)                                                                      \
    ACCESS(unaligned_write, bytes, WRITE)                                                                    \
    ACCESS(volatile_read, bytes, READ | SYNCHRONISES)                                                        \
    ACCESS(volatile_write, bytes, WRITE | SYNCHRONISES)                                                      \
    ACCESS(unaligned_volatile_read, bytes, READ | SYNCHRONISES)                                              \
    ACCESS(unaligned_volatile_write, bytes, WRITE | SYNCHRONISES)

ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)

DEFINE(void, __tsan_read_range, (void *address, size_t bytes)) { check_access(address, bytes, READ, CALLER); }
DEFINE(void, __tsan_write_range, (void *address, size_t bytes)) {
    check_access(address, bytes, WRITE, CALLER);
}
DEFINE(void *, __tsan_memcpy, (void *to, const void *from, size_t bytes)) {
    return fr_sim_memcpy(to, from, bytes);
}
DEFINE(void *, __tsan_memmove, (void *to, const void *from, size_t bytes)) {
    return fr_sim_memcpy(to, from, bytes);
}
DEFINE(void *, __tsan_memset, (void *to, int byte, size_t bytes)) { return fr_sim_memset(to, byte, bytes); }

/* The simulator has no use for what these tell it. */
DEFINE(void, __tsan_init, (void)) {}
DEFINE(void, __tsan_func_entry, (void *caller)) { (void)caller; }
DEFINE(void, __tsan_func_exit, (void)) {}
DEFINE(void, __tsan_vptr_read, (void *table)) { (void)table; }
DEFINE(void, __tsan_vptr_update, (void *table, void *value)) { (void)table, (void)value; }

/* Host code's own atomics, as in the C++ library. All get the strictest order. */
#define UPDATE(bits, name, builtin)                                                                          \
    DEFINE(uint##bits##_t, __tsan_atomic##bits##_##name, (uint##bits##_t * address, uint##bits##_t value)) { \
        return builtin(address, value, __ATOMIC_SEQ_CST);                                                    \
    }

#define EXCHANGE(bits, name)                                                                                 \
    DEFINE(int, __tsan_atomic##bits##_##name,                                                                \
           (uint##bits##_t * address, uint##bits##_t * old, uint##bits##_t value)) {                         \
        return __atomic_compare_exchange_n(address, old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);  \
    }

#define ATOMICS(bits)                                                                                        \
    DEFINE(uint##bits##_t, __tsan_atomic##bits##_load, (const uint##bits##_t *address)) {                    \
        return __atomic_load_n(address, __ATOMIC_SEQ_CST);                                                   \
    }                                                                                                        \
    DEFINE(uint##bits##_t, __tsan_atomic##bits##_compare_exchange_val,                                       \
           (uint##bits##_t * address, uint##bits##_t old, uint##bits##_t value)) {                           \
        return __sync_val_compare_and_swap(address, old, value);                                             \
    }                                                                                                        \
    UPDATE(bits, store, __atomic_exchange_n)                                                                 \
    UPDATE(bits, exchange, __atomic_exchange_n)                                                              \
    UPDATE(bits, fetch_add, __atomic_fetch_add)                                                              \
    UPDATE(bits, fetch_sub, __atomic_fetch_sub)                                                              \
    UPDATE(bits, fetch_and, __atomic_fetch_and)                                                              \
    UPDATE(bits, fetch_or, __atomic_fetch_or)                                                                \
    UPDATE(bits, fetch_xor, __atomic_fetch_xor)                                                              \
    EXCHANGE(bits, compare_exchange_strong)                                                                  \
    EXCHANGE(bits, compare_exchange_weak)

ATOMICS(8)
ATOMICS(16)
ATOMICS(32)
ATOMICS(64)

DEFINE(void, __tsan_atomic_thread_fence, (void)) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

typedef struct mismatch {
    const char *file;
    uint32_t line, column;
    const void *type;
    unsigned char log_alignment;
} mismatch;

/* A CPU forgives what a GPU does not. */
DEFINE(void, __ubsan_handle_type_mismatch_v1, (const mismatch *found, void *address)) {
    if (current)
        report(CALLER, "misaligned access: the address %p is not a multiple of %d. " HOW_TO_ALIGN, address,
               1 << found->log_alignment);
}

DEFINE(void, __ubsan_handle_alignment_assumption, (void)) {
    if (current)
        report(CALLER,
               "misaligned access: an address lacks the alignment that the code assumes. " HOW_TO_ALIGN);
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses) */
